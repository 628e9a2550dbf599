"""A causal main tensor, and tensors that keep pace with it at their own rates."""

import json

import pytest
import safetensors.torch
import torch
from judges import run

import loaders
import wds_tools

TIME = {"video": "0:causal4:rate=fps", "audio": "0:rate=25", "actions": "0:causal4"}


def clip(steps, fps, surplus=0, lacks_action=False):
    frames = 4 * steps - 3
    audio = torch.arange(int(frames * 25 / fps) + surplus)
    return {"video": torch.arange(steps), "audio": audio, "actions": torch.arange(frames - lacks_action)}


@pytest.mark.parametrize("span", [None, 1, 4])
@pytest.mark.parametrize("fps, surplus", [(16, 0), (16, 7), (16, -7), (30000 / 1001, -2), (12.5, 1)])
def test_every_window_has_the_audio_of_its_frames_and_nothing_is_lost(tmp_path, span, fps, surplus):
    tensors = clip(9, fps, surplus, lacks_action=surplus < 0)
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis=TIME, span=span) as writer:
        writer.write("c", tensors, {"fps": fps})
    run("validate", tmp_path / "d")
    run("repack", tmp_path / "d", tmp_path / "r", "--span", 2)
    for dest in ("d", "r"):
        for batch in loaders.ShardDataset(tmp_path / dest, loaders.Windows(2, random_start=False)):
            start = int(batch["start"])
            first, end = (max(4 * step - 3, 0) for step in (start, start + 2))
            audio_end = None if start == 7 else int(end * 25 / fps)
            assert batch["audio"][0].tolist() == tensors["audio"][int(first * 25 / fps) : audio_end].tolist()
            assert batch["actions"][0].tolist() == tensors["actions"][first:end].tolist()
        assert loaders.ShardDataset(tmp_path / dest).fetch("c")["audio"][0].tolist() == tensors["audio"].tolist()
        assert json.loads((tmp_path / dest / "dataset.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    "time_axis, tensors, fps, message",
    [
        (TIME, clip(9, 16, 8), 16, "by one step at most"),
        (TIME, clip(9, 16), None, "its fps is None"),
        (TIME, clip(9, 16), 0, "its fps is 0"),
        ({"video": "0:causal4", "audio": 0}, clip(9, 16), 16, "rate="),
        (TIME, clip(9, 16) | {"actions": torch.arange(31)}, 16, "causal4 needs 33"),
    ],
)
def test_a_clip_that_does_not_fit_is_refused_by_name(tmp_path, time_axis, tensors, fps, message):
    with pytest.raises(wds_tools.DataError, match=f"'odd'.*{message}"):  # noqa: SIM117
        with wds_tools.DatasetWriter(tmp_path / "d", time_axis=time_axis) as writer:
            writer.write("odd", tensors, {"fps": fps})


@pytest.mark.parametrize(
    "time_axis",
    [{"v": 0, "a": "0:rate=25"}, {"v": "0:rate=0"}, {"v": "0:rate=-3"}, {"v": "0:rate=8", "a": "0:causal2:rate=4"}],
)
def test_rules_that_cannot_hold_are_refused(tmp_path, time_axis):
    with pytest.raises(ValueError, match="rate"):
        wds_tools.DatasetWriter(tmp_path / "d", time_axis=time_axis)


def test_converting_appending_after_an_edit_and_inspecting_keep_the_rates(tmp_path):
    (tmp_path / "source").mkdir()
    safetensors.torch.save_file(clip(9, 16), tmp_path / "source/a.safetensors")
    (tmp_path / "source/a.json").write_text('{"fps": 16}')
    rules = [word for name, rule in TIME.items() for word in ("--time-axis", f"{name}={rule}")]
    run("convert", tmp_path / "source", tmp_path / "d", "--span", 4, *rules)
    run("validate", tmp_path / "d", "--against", tmp_path / "source")
    run("drop", tmp_path / "d", "--tensors", "actions")
    run("repack", tmp_path / "d", tmp_path / "r")
    with wds_tools.DatasetWriter(tmp_path / "r", append=True) as writer:
        writer.write("b", {name: clip(5, 8)[name] for name in ("video", "audio")}, {"fps": 8})
    assert loaders.ShardDataset(tmp_path / "r", loaders.Windows(1)).fetch("b", start=1)["audio"][0, 0] == 25 // 8

    shown = run("inspect", tmp_path / "d", "a")
    assert "span 0-9" in shown and "int64 [51]" in shown and "3 spans" in shown
    assert "causal4, 16 frames a second" in shown and "25 items a second" in shown
