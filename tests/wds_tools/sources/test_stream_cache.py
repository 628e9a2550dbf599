import os
import random
from collections import Counter

import builders
import pytest
import torch
from judges import convert, in_order, run, same, stack

import loaders
import wds_tools

SPANS = {"c0": range(4), "c1": range(5), "c2": range(2), "c3": range(7)}


def expected(made, batch, latents=30, audio=170):
    draws = list(zip(batch["clip"], batch["span_start"].tolist(), batch["start_frame"].tolist(), strict=True))
    frames = [made.clips[clip][m] for clip, _, m in draws]
    want = {name: stack([frame[name] for frame in frames]) for name in ("anchor", "hidden", "tags")}
    want["hidden_mask"] = stack([torch.ones(len(frame["tags"]), dtype=torch.bool) for frame in frames])
    want["ref"] = stack([made.clips[clip]["duv"][:, 5 * j :][:, :latents] for clip, j, _ in draws], 4, axis=3)
    want["audio"] = torch.stack([made.silence[..., :audio]] * len(draws))
    want["stream_start"] = torch.tensor([j == m for _, j, m in draws])
    if "x" in batch:
        want["x"] = torch.stack([made.clips[clip]["target"][:, 5 * j :][:, :latents] for clip, j, _ in draws])
    return want


def held_out(names, count, seed=0):
    names = sorted(names)
    random.Random(seed).shuffle(names)
    return sorted(names[:count])


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_equal_the_source_and_cover_the_listed_spans(stream, workers):
    seen = {}
    for split in ("train", "val"):
        batches = list(
            loaders.Loader(loaders.ShardDataset(stream.dest, split=split, batch_size=3), num_workers=workers)
        )
        for batch in batches:
            same(batch, expected(stream, batch))
            assert "x" in batch
        seen[split] = Counter(clip for batch in batches for clip in batch["clip"])
    assert list(seen["val"]) == held_out(SPANS, 1)
    assert seen["train"] + seen["val"] == {clip: len(spans) for clip, spans in SPANS.items()}


def test_start_frames_are_drawn_as_specified(tmp_path):
    dest = convert(builders.stream_cache(tmp_path, (13,), (1, 1, 1)), val_clips=0)
    dataset, seen = loaders.ShardDataset(dest, loaders.StreamSpans(0.3), batch_size=8, shuffle=False), Counter()
    for epoch in range(600):
        dataset.set_epoch(epoch)
        batch = dataset.fetch("c0__000035-000065")
        seen[batch["span_start"].item(), batch["start_frame"].item()] += 1 / 600
    chances = {(m, m): 0.1 for m in (0, 3, 6)} | {(7, m): 0.7 / 3 for m in (0, 3, 6)}
    assert seen == pytest.approx(chances, abs=0.06)


def test_longer_windows_keep_clear_of_flags_and_fetch_takes_any_span(tmp_path):
    made = builders.stream_cache(tmp_path, frame=(2, 2, 2))
    dest = convert(made, val_clips=0)
    (batch,) = in_order(dest, loaders.StreamSpans(0, latents=37), batch_size=99)
    same(batch, expected(made, batch, 37, 207))
    assert Counter(batch["clip"]) == {"c0": 2, "c1": 4, "c3": 5}
    dataset = loaders.ShardDataset(dest)
    fetched = dataset.fetch("c1", span_start=12, start_frame=9, latents=40, with_target=False)
    same(
        fetched, expected(made, fetched, 40, 207) | {"__key__": ["c1__000060-000100"], "span_start": torch.tensor([12])}
    )
    assert dataset.clips().to_pylist()[1]["start_frames"] == [0, 3, 6, 9, 18] and "x" not in fetched
    assert dataset.examples()["start"].to_pylist() == [5 * j for spans in SPANS.values() for j in spans]
    for draws, message in [({"span_start": 15}, "do not fit"), ({"start_frame": 12}, "one of"), ({"spam": 1}, "spam")]:
        with pytest.raises(ValueError, match=message):
            dataset.fetch("c1", **draws)


def test_unusable_clips_are_reported_and_evaluation_clips_ignore_the_lists(tmp_path):
    made = builders.stream_cache(tmp_path, frame=(2, 2, 2))
    made.clips["unlisted"] = builders.stream_clip(made.source, "unlisted", 8, (2, 2, 2), target=False)
    (made.source / "c2/anchorn_c00.safetensors").unlink()
    output = run("convert", made.source, tmp_path / "d", "--val-clips", 2, "--seed", 3)
    assert "start frame 0 at --res native: c2" in output and "no stream: c4" in output and "10 dropped" in output
    assert f"val: {', '.join(held_out(['c0', 'c1', 'c3'], 2, 3))}" in output
    (batch,) = in_order(tmp_path / "d", loaders.StreamSpans(with_target=False), split="eval", batch_size=3)
    same(batch, expected(made, batch))
    with pytest.raises(ValueError, match="with_target=False"):
        in_order(tmp_path / "d", split="eval")


def test_skipping_a_damaged_clip_holds_out_the_same_others(tmp_path):
    made = builders.stream_cache(tmp_path, (7,) * 8, (1, 1, 1))
    val = held_out(made.clips, 3)
    damaged = min(made.clips.keys() - set(val))
    os.truncate(made.source / damaged / "stream.safetensors", 300)
    assert f"{damaged}/stream.safetensors: it is cut off" in run("convert", made.source, tmp_path / "d", status=1)
    dest = convert(made, val_clips=3, skip_bad=True)
    assert wds_tools.open_dataset(dest).clips("val")["clip"].to_pylist() == val
