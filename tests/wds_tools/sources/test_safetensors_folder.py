import builders
import pytest
import torch
from judges import convert, hashes, in_order, run, same, stack

import loaders
import wds_tools


def test_whole_clips_come_with_their_metadata(tmp_path):
    made = builders.folder(tmp_path)
    (made.source / "set.0/take 0.json").write_bytes('{"camera": "çà", "score": 1}'.encode("utf-16"))
    (batch,) = in_order(convert(made, time_axis=builders.FOLDER_TIME, span=4), batch_size=4)
    clips = [made.clips[name] for name in sorted(made.clips)]
    same(
        batch,
        {
            "video": stack([clip["video"] for clip in clips], axis=1),
            "style": torch.stack([clip["style"] for clip in clips]),
        },
    )
    assert batch["clip"] == sorted(made.clips) and batch["mask"].sum(1).tolist() == [9, 6, 2, 12]
    assert batch["meta"][0] == {"camera": "0", "text": "about set.0/take 0", "json_camera": "çà", "score": 1}


def test_random_starts_cover_every_window_that_fits(tmp_path):
    made = builders.folder(tmp_path, [9])
    dataset, starts = loaders.ShardDataset(convert(made, time_axis=["video=1"]), loaders.Windows(3, 2)), set()
    for epoch in range(40):
        dataset.set_epoch(epoch)
        (batch,) = dataset
        starts.add(start := batch["start"].item())
        same(batch["video"][0], made.clips[batch["clip"][0]]["video"][:, start : start + 3])
    assert starts == {0, 2, 4, 6} and dataset.fetch(batch["clip"][0], start=5)["start"].item() == 5


def test_clutter_and_links_change_nothing(tmp_path):
    made = builders.folder(tmp_path)
    clean = hashes(convert(made, "clean"), "*.tar")
    for name in ("set.0/._take 0.safetensors", ".DS_Store", "x.safetensors.tmp"):
        (made.source / name).write_text("clutter")
    (made.source / "set.1").rename(tmp_path / "elsewhere")
    for link, target in {"set.1": tmp_path / "elsewhere", "latest": "set.0", "set.0/loop": ".."}.items():
        (made.source / link).symlink_to(target)
    assert hashes(convert(made), "*.tar") == clean
    (made.source / "gone.safetensors").symlink_to("nowhere")
    assert "gone.safetensors: there is no such file" in run("convert", made.source, tmp_path / "d", status=1)


def test_a_clip_keeps_its_split_when_others_are_added(tmp_path):
    few, many = (convert(builders.folder(tmp_path / str(n), [1] * n), val_fraction=0.3) for n in (30, 60))
    few, many = (set(wds_tools.open_dataset(dest).clips("val")["clip"].to_pylist()) for dest in (few, many))
    assert few == {clip for clip in many if int(clip.split()[-1]) < 30} and 8 <= len(many) <= 30


@pytest.mark.parametrize(
    "axes, status, message",
    [(["video=7"], 1, "no axis 7"), (["video=1", "sound=1:causal4"], 1, "causal4 needs 33"), (["video"], 2, "video=1")],
)
def test_a_time_axis_that_does_not_fit_is_refused(tmp_path, axes, status, message):
    options = [word for axis in axes for word in ("--time-axis", axis)]
    assert message in run("convert", builders.folder(tmp_path).source, tmp_path / "d", *options, status=status)


def test_windows_need_a_time_axis(tmp_path):
    with pytest.raises(ValueError, match="--time-axis"):
        loaders.ShardDataset(convert(builders.folder(tmp_path)), loaders.Windows(2))


def test_files_that_another_layout_would_use_are_named(tmp_path):
    builders.save(tmp_path / "s/a_wan_te.safetensors", {"varlen_t5_bfloat16": torch.ones(1)})
    torch.save(torch.ones(1), tmp_path / "s/a.pt")
    output = run("convert", tmp_path / "s", tmp_path / "d")
    assert "--layout musubi" in output and "not read: a.pt" in output
