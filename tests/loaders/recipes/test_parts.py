"""Parts, and the keywords of Windows that shape time. Values are judged by plain slicing of what was written."""

import itertools
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import trainer_caches
from hypothesis import given, settings
from hypothesis import strategies as st
from judges import flip_tensor, same, same_batches
from stand_in import LateLink

import loaders
import wds_tools
from loaders import parts
from loaders.delivery import device

CLIPS = 18
TIME = {"video": "1:causal4:rate=16", "actions": "0:causal4", "audio": "0:rate=32"}


def steps_of(number):
    return 1 + number * 5 % 17


def tensors_of(number):
    steps = steps_of(number)
    frames = 4 * steps - 3
    video = (100.0 * number + torch.arange(steps)).view(1, -1, 1).expand(2, -1, 2 + number % 2).contiguous()
    actions = (1000 * number + torch.arange(frames - (number % 3 == 1))).view(-1, 1).expand(-1, 3).contiguous()
    texts = {"long": torch.full((4 + number % 3, 2), number + 0.5), "short": torch.full((2, 2), number + 0.25)}
    return {"video": video, "actions": actions, "audio": torch.arange(2 * frames, dtype=torch.float16)} | texts


def meta_of(number):
    cuts = [cut for cut in (9, 3) if cut < steps_of(number)]
    timed = {"said": [number % 4, (number + 1) % 4], "words": ["a", "b"], "from": [1, 5], "to": [5, 8]}
    return timed | {"cuts": cuts, "speaker": number % 4, "loser": str((number + 2) % CLIPS), "title": f"t{number}"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """By span."""
    datasets = {span: tmp_path_factory.mktemp("parts") / "d" for span in (None, 1, 4)}
    for span, dest in datasets.items():
        with wds_tools.DatasetWriter(dest, time_axis=TIME, span=span, references={"said": "lines"}) as writer:
            for row in range(4):
                writer.share("lines", {"emb": torch.full((1 + row, 2), row + 1.0)}, {"text": f"line {row}"})
            for number in range(CLIPS):
                writer.write(number, tensors_of(number), meta_of(number))
    return datasets


def video_at(number, steps, pad):
    video = tensors_of(number)["video"]
    return torch.stack(
        [video[:, t] if 0 <= t < video.shape[1] else torch.full_like(video[:, 0], pad) for t in steps], 1
    )


def grouped(name, number, steps, pad):
    """[steps, k], where the first step has a quarter of the others' items."""
    items = tensors_of(number)[name]
    each = 1 if name == "actions" else 2
    rows = []
    for step in steps:
        places = [each * (4 * step - 3) + slot if step else slot // 4 for slot in range(4 * each)]
        is_real = [0 <= step < steps_of(number) and place < len(items) for place in places]
        blank = torch.full(items.shape[1:], pad, dtype=items.dtype)
        rows.append(torch.stack([items[place] if real else blank for place, real in zip(places, is_real, strict=True)]))
    return torch.stack(rows)


def check_example(batch, place, recipe, is_packed):
    number, start, pad = int(batch["clip"][place]), int(batch["start"][place]), recipe.pad_value
    fitting = [length for length in recipe.length if (length - 1) * recipe.step < steps_of(number)]
    length = batch["video"][place].shape[1]
    if not recipe.cuts:
        wanted = max(fitting, default=recipe.length[0])
        assert length == (min(wanted, -(-steps_of(number) // recipe.step)) if is_packed else wanted)
    steps = range(start, start + length * recipe.step, recipe.step)
    assert not recipe.cuts or not any(start < cut <= steps[-1] for cut in meta_of(number)["cuts"])
    same(batch["video"][place], video_at(number, steps, pad))
    for name in ("actions", "audio"):
        same(batch[name][place], grouped(name, number, steps, pad))

    history = [start - 2, start - 1, start + 9]
    same(batch["history"][place], video_at(number, history, pad))
    same(batch["done"][place], grouped("actions", number, [start - 1], pad))
    assert batch["history_mask"][place].tolist() == [0 <= step < steps_of(number) for step in history]
    memory = batch["memory_steps"][place].tolist()
    real = sorted({step for step in memory if 0 <= step < start})
    assert memory == [-1] * (3 - min(start, 3)) + real
    same(batch["memory"][place], video_at(number, memory, pad))

    other, other_start = int(batch["prompt.clip"][place]), int(batch["prompt.start"][place])
    assert other != number and other % 4 == number % 4
    prompt = batch["prompt.video"][place]
    same(prompt, video_at(other, range(other_start, other_start + prompt.shape[1]), 0))

    covered = set(range(start, steps[-1] + 1 if fitting else steps_of(number)))
    overlaps = [len(covered & set(range(1, 5))), len(covered & set(range(5, 8)))]
    entry = overlaps.index(max(overlaps)) if any(overlaps) else None
    assert batch["word"][place] == (None if entry is None else "ab"[entry])
    row = None if entry is None else meta_of(number)["said"][entry]
    assert (batch["line_found"][place], batch["line.text"][place]) == (
        row is not None,
        "" if row is None else f"line {row}",
    )
    assert batch["line.emb"][place].sum() == (0 if row is None else 2 * (row + 1) ** 2)


def everything(length=(3,), **options):
    add = {
        "history": parts.Steps("video", [-2, -1, 9]),
        "done": parts.Steps("actions", [-1]),
        "memory": parts.Steps("video", before=3),
        "prompt": parts.Partner(loaders.Windows(2, tensors=["video"]), same="speaker"),
        "word": parts.During("words", starts="from", stops="to"),
        "line": parts.During("said", starts="from", stops="to"),
        "seed": parts.Seed(),
    }
    read = ["video", "actions", "audio"]
    return loaders.Windows(length, tensors=read, aligned=read[1:], add=add, pad={"line.emb": None}, **options)


@settings(max_examples=20)
@pytest.mark.filterwarnings("ignore:Left out")
@given(
    span=st.sampled_from([None, 1, 4]),
    options=st.fixed_dictionaries(
        {
            "length": st.sampled_from([(3,), (1, 4, 6), (2, 5)]),
            "step": st.integers(1, 2),
            "stride": st.integers(1, 2),
            "pad_value": st.sampled_from([0, -1]),
            "cuts": st.sampled_from([None, "cuts"]),
            "every": st.sampled_from([None, 6]),
        }
    ),
    is_packed=st.booleans(),
    workers=st.sampled_from([0, 0, 0, 2]),
    stop=st.integers(1, 3),
)
def test_each_value_is_a_slice_of_the_source_through_a_resume(stored, span, options, is_packed, workers, stop):
    recipe = everything(**options)
    grouping = {"pack": True, "max_tokens": 20} if is_packed else {"bucket": True}

    def make(size):
        return loaders.Loader(
            loaders.ShardDataset(stored[span], recipe, batch_size=size, **grouping), num_workers=workers
        )

    first, second = make(3), make(2)
    batches = list(itertools.islice(first, stop))
    second.load_state_dict(first.state_dict())
    batches += second
    assert sorted(key for batch in batches for key in batch["__key__"]) == sorted(
        first.dataset.examples()["key"].to_pylist()
    )
    for batch in batches:
        for place in range(len(batch["clip"])):
            check_example(batch, place, recipe, is_packed)


def test_parts_are_the_same_on_a_device_in_fetch_and_as_a_map(stored, monkeypatch):
    monkeypatch.setitem(device.LINKS, "cpu", LateLink)
    dataset = loaders.ShardDataset(stored[4], everything(pad_value=-1), bucket=True, batch_size=3)
    want = list(dataset)
    dataset.set_epoch(0)
    same_batches(loaders.Loader(dataset, device="cpu"), want)
    dataset.set_epoch(0)
    same(dataset.fetch(want[1]["clip"]), want[1])
    assert dataset.fetch(3, **{"prompt.start": 0})["prompt.start"] == 0
    item = dataset.as_map()[int(want[1]["clip"][0])]
    same(item["history"], want[1]["history"][0])
    assert "prompt.meta" not in item and item["prompt.clip"] == want[1]["prompt.clip"][0]


def test_a_span_that_the_window_and_its_history_share_is_read_once(stored):
    recipe = loaders.Windows(2, tensors=["video"], add={"history": parts.Steps("video", [-1, 0])})
    loader = loaders.Loader(loaders.ShardDataset(stored[None], recipe))
    list(loader)
    assert loader.stats()["bytes_read"] == sum(tensors_of(number)["video"].nbytes for number in range(CLIPS))


def test_a_pack_counts_the_tokens_that_were_drawn(stored):
    add = {"prompt": parts.Partner(loaders.Windows(tensors=["video", "long"]), same="speaker")}
    add |= {"text": parts.OneOf(["long", "short"]), "history": parts.Steps("video", [-1])}
    count = ["prompt", "prompt.long", "text", "history", "actions", "said.emb"]
    recipe = loaders.Windows(3, tensors=["video", "actions"], join="said", add=add, count=count)
    for batch in loaders.ShardDataset(stored[4], recipe, pack=True, max_tokens=120, batch_size=8):
        along_time = [[each.shape[1] for each in batch[key]] for key in ("video", "prompt.video", "history")]
        along_axis_0 = [list(map(len, batch[key])) for key in ("prompt.long", "text", "actions", "said.emb")]
        assert batch["cu_seqlens"].diff().tolist() == list(map(sum, zip(*along_time, *along_axis_0, strict=True)))
        assert batch["cu_seqlens"][-1] <= 120


def test_one_of_draws_each_choice_and_a_dropped_part_is_empty(stored):
    add = {"text": parts.OneOf(["long", "short"]), "word": parts.OneOf("words"), "line": parts.OneOf("said")}
    add |= {
        "name": parts.OneOf(["title", "loser"]),
        "other": parts.Partner(loaders.Windows(2, tensors=["video"]), id="loser"),
    }
    recipe = loaders.Windows(1, tensors=["video"], add=add, pad={"line.emb": None}, dropout={"other": 0.5, "text": 0.2})
    dataset = loaders.ShardDataset(stored[4], recipe, bucket=True, batch_size=5)
    seen = set()
    for batch in itertools.chain.from_iterable([dataset] * 30):
        for place, number in enumerate(map(int, batch["clip"])):
            text = batch["text"][place][batch["text_mask"][place]]
            choices = (
                [text[:0]] if batch["text_dropped"][place] else [tensors_of(number)[name] for name in ("long", "short")]
            )
            assert any(torch.equal(text, choice) for choice in choices)
            is_dropped = bool(batch["other_dropped"][place])
            assert batch["other.clip"][place] == ("" if is_dropped else meta_of(number)["loser"])
            assert bool(batch["other.mask"][place].any()) != is_dropped and not (
                is_dropped and batch["other.video"][place].any()
            )
            if number == 3:
                seen |= {len(text), batch["word"][place], batch["name"][place], batch["line.text"][place]}
    assert seen == {0, 2, 4, "a", "b", "t3", "5", "line 3", "line 0"}


def test_a_damaged_partner_is_skipped_like_any_damage(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in range(4):
            writer.write(number, {"x": torch.full((2,), number)}, {"loser": (number + 1) % 4})
    flip_tensor(tmp_path / "d/train/000000.tar", 3)
    recipe = loaders.Windows(add={"b": parts.Partner(loaders.Windows(), id="loser")})
    with pytest.warns(UserWarning, match="damaged"):
        (batch,) = loaders.ShardDataset(tmp_path / "d", recipe, batch_size=4, shuffle=False, skip_bad=2)
    assert batch["__filler__"].tolist() == [False, False, True, True] and batch["b.x"][:, 0].tolist() == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "meta, options, message",
    [
        ({"cuts": [2, 7]}, {"cuts": "cuts"}, "Clip odd has a cut at step 7"),
        ({}, {"cuts": "shots"}, "no metadata column 'shots'"),
        (
            {"to": [2, 3]},
            {"add": {"w": parts.During("words", starts="from", stops="to")}},
            "Clip odd has 1 words but 2",
        ),
        (
            {"from": [3]},
            {"add": {"w": parts.During("words", starts="from", stops="to")}},
            "Clip odd .* from step 3 to 2",
        ),
        ({}, {"add": {"w": parts.During("loser", starts="from", stops="to")}}, "loser must hold lists"),
        ({"loser": "gone"}, {"add": {"b": parts.Partner(loaders.Windows(), id="loser")}}, "clip odd is 'gone'"),
        ({"loser": None}, {"add": {"b": parts.Partner(loaders.Windows(), id="loser")}}, "clip odd is None"),
        ({}, {"add": {"b": parts.Partner(loaders.Windows(), same="voice")}}, "no metadata column 'voice'"),
        ({"words": []}, {"add": {"w": parts.OneOf("words")}}, "Clip odd has no words"),
        ({}, {"add": {"h": parts.Steps("vidoe", [-1])}}, "no tensor 'vidoe'"),
        ({}, {"add": {"h": parts.Steps("text", [-1])}}, "text has no time axis"),
        ({}, {"add": {"mask": parts.Seed()}}, "cannot be named 'mask'"),
    ],
)
def test_bad_input_is_refused_when_the_dataset_is_made(tmp_path, meta, options, message):
    good = {"cuts": [2], "words": ["a"], "from": [0], "to": [2], "loser": "fine"}
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis={"video": 0}) as writer:
        for clip, own in (("fine", good), ("odd", good | meta)):
            writer.write(clip, {"video": torch.ones(6), "text": torch.ones(2)}, own)
    with pytest.raises((ValueError, wds_tools.DataError), match=message):
        loaders.ShardDataset(tmp_path / "d", loaders.Windows(2, **options))


def test_a_trainers_recipe_takes_parts_and_regularisation_images(tmp_path):
    @dataclass(frozen=True)
    class Shouted(parts.Part):
        def plan(self, host, window):
            return {host.name: [text.upper() for text in host.table.values("caption", window.clips)]}

    trainer_caches.sd_scripts(tmp_path / "s/train")
    trainer_caches.sd_scripts(tmp_path / "s/reg", count=2)
    wds_tools.convert(tmp_path / "s", tmp_path / "d", workers=1)
    recipe = loaders.SdLatents(
        regularisation="reg", prior_loss_weight=0.5, add={"captions": Shouted(), "seed": parts.Seed()}
    )
    batches = list(loaders.ShardDataset(tmp_path / "d", recipe, bucket=True, batch_size=3))
    seen = Counter(
        (clip.partition("/")[0], weight)
        for batch in batches
        for clip, weight in zip(batch["clip"], batch["loss_weights"].tolist(), strict=True)
    )
    assert seen.keys() == {("train", 1), ("reg", 0.5)} and len(set(seen.values())) == 1
    assert all(text.isupper() for batch in batches for text in batch["captions"]) and "seed" in batches[0]
