"""`repack(map=)`, `stats` and `export`."""

import json
import tarfile

import numpy as np
import pytest
import torch
from builders import noise
from judges import flip_tensor, hashes, hold, in_order, run, same, same_batches
from safetensors.torch import load, load_file

import loaders
import wds_tools

COUNT = 9


def video(number):
    return (noise(number, 3, 2 + number, 2) * (1 + number) + 100).bfloat16().float()


def write(dest, ids=None, **options):
    options = {"time_axis": {"video": 1}, "span": 3, "shard_size": "20kB", "references": {"prompt": "p"}} | options
    with wds_tools.DatasetWriter(dest, **options) as writer:
        rows = [writer.share("p", {"emb": torch.tensor([[row + 1.0], [0]])}, {"text": f"é{row}"}) for row in range(2)]
        for number, clip in enumerate(ids or [f"a/c{number}" for number in range(COUNT)]):
            writer.write(clip, {"video": video(number)}, {"number": number, "prompt": rows[number % 2]})
    return dest


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """Shrunk, without clip 1, and with a val split."""
    dest = write(tmp_path_factory.mktemp("leaving") / "d", shrink=True)
    with wds_tools.edit(dest) as change:
        change.drop(clips=["a/c1"])
        change.split({"val": 0.25})
    return dest


def numbers(dest, split="train"):
    return wds_tools.open_dataset(dest).clips(split)["number"].to_pylist()


def halve(tensors, meta):
    if meta["number"] == 4:
        return None
    return {"video": tensors["video"][:, 1:] / 2}, meta | {"steps": tensors["video"].shape[1]}


@pytest.mark.parametrize("workers", [1, 2])
def test_map_is_given_whole_original_clips_and_keeps_splits_and_shared_rows(edited, tmp_path, workers):
    wds_tools.repack(edited, tmp_path / "d", map=halve, workers=workers)
    assert wds_tools.validate(tmp_path / "d", workers=1).ok
    for split in ("train", "val"):
        kept = [number for number in numbers(edited, split) if number != 4]
        batches = in_order(tmp_path / "d", loaders.Windows(join=["prompt"]), split=split)
        for number, batch in zip(kept, batches, strict=True):
            same(batch["video"][0], video(number)[:, 1:] / 2)
            assert batch["meta"][0]["steps"] == 2 + number and batch["prompt.emb"][0, 0] == 1 + number % 2


class FailsAt:
    """Its settings lie in files, so that it stays the same function."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, tensors, meta):
        if meta["number"] == 7 and not (self.folder / "mended").exists():
            raise KeyError("fps")
        with open(self.folder / "calls", "a") as file:
            file.write("x")
        return tensors, meta


def test_an_exception_in_map_names_the_clip_and_the_same_call_goes_on(tmp_path):
    source = write(tmp_path / "s")
    options = {"map": FailsAt(tmp_path), "workers": 1, "shard_size": "8kB"}
    with pytest.raises(wds_tools.DataError, match=r"a/c7.*map raised KeyError: 'fps'.*test_map_and_export.py"):
        wds_tools.repack(source, tmp_path / "d", **options)
    (tmp_path / "mended").touch()
    wds_tools.repack(source, tmp_path / "d", **options)
    assert len((tmp_path / "calls").read_text()) < 7 + COUNT
    same_batches(in_order(tmp_path / "d"), in_order(source))


def test_a_changed_function_is_not_mixed_with_the_one_before(tmp_path):
    def scaling(factor, stop_at):
        return lambda tensors, meta: ({"video": tensors["video"] * factor}, {"x": 1 / (meta["number"] - stop_at)})

    source = write(tmp_path / "s")
    with pytest.raises(wds_tools.DataError, match="ZeroDivisionError"):
        wds_tools.repack(source, tmp_path / "d", map=scaling(2, 7), workers=1, shard_size="8kB")
    wds_tools.repack(source, tmp_path / "d", map=scaling(4, -1), workers=1, shard_size="8kB")
    hold(in_order(tmp_path / "d"), [{"video": video(number)[None] * 4} for number in range(COUNT)])


def test_map_must_return_a_pair(edited, tmp_path):
    with pytest.raises(ValueError, match=r"must return \(tensors, meta\)"):
        wds_tools.repack(edited, tmp_path / "d", map=lambda tensors, meta: tensors, workers=1)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("split", ["train", "val"])
def test_stats_are_those_of_the_clips_that_a_loader_gives(edited, split, axis):
    values = torch.cat([video(number) for number in numbers(edited, split)], 1).double().movedim(axis, 0).flatten(1)
    found = wds_tools.stats(edited, "video", axis, split, workers=2)
    assert found.count == values.shape[1]
    np.testing.assert_allclose(found.mean, values.mean(1), rtol=1e-12)
    np.testing.assert_allclose(found.std, values.std(1, correction=0), rtol=1e-9)
    assert (found.min.tolist(), found.max.tolist()) == (values.amin(1).tolist(), values.amax(1).tolist())


def test_stats_count_trimmed_zeros_and_refuse_the_time_axis_and_damage(edited, tmp_path):
    found = json.loads(run("stats", edited, "emb", "--split", "shared/p", "--json"))
    assert (found["count"], found["mean"]) == (2, [1.5, 0])
    assert "time axis" in run("stats", edited, "video", "--axis", "1", status=2)
    flip_tensor(min(write(tmp_path / "d").glob("train/*.tar")))
    assert "checksum" in run("stats", tmp_path / "d", "video", status=1)


def test_exported_files_are_whole_clips_with_edits_original_types_and_shared_rows(edited, tmp_path):
    run("export", edited, tmp_path / "out")
    for split in ("train", "val"):
        assert len(list((tmp_path / "out" / split).rglob("*.safetensors"))) == len(numbers(edited, split))
        for number in numbers(edited, split):
            stem = tmp_path / "out" / split / f"a/c{number}"
            want = {"video": video(number), "prompt.emb": torch.tensor([[1.0 + number % 2], [0]])}
            same(load_file(f"{stem}.safetensors"), want)
            same(
                json.loads(stem.with_suffix(".json").read_bytes()), {"number": number, "prompt.text": f"é{number % 2}"}
            )


def test_exported_tars_have_the_same_two_members(edited, tmp_path):
    run("export", edited, tmp_path / "out", "--to", "webdataset")
    with tarfile.open(tmp_path / "out/train/000000.tar") as tar:
        members = [tar.extractfile(each).read() for each in tar if each.name.endswith(".safetensors")]
        assert len(tar.getnames()) == 2 * len(members)
    hold(map(load, members), [{"video": video(number)} for number in numbers(edited)])


@pytest.mark.parametrize("to", ["files", "webdataset"])
def test_an_export_to_a_store_converts_back_into_an_equal_dataset(edited, tmp_path, bucket, to):
    wds_tools.export(edited, f"{bucket}/out", to, workers=2)
    wds_tools.convert(f"{bucket}/out", tmp_path / "back", workers=1)
    for split in ("train", "val"):
        want = in_order(edited, loaders.Windows(2, join=["prompt"], random_start=False), split=split)
        got = in_order(tmp_path / "back", loaders.Windows(2, random_start=False), split=split)
        hold(got, [{name: batch[name] for name in ("clip", "start", "video", "prompt.emb")} for batch in want])


@pytest.mark.parametrize("to", ["files", "webdataset"])
def test_an_export_that_stopped_goes_on_and_is_no_source_until_then(tmp_path, to):
    source = write(tmp_path / "s")
    run("export", source, tmp_path / "whole", "--to", to)
    shard = max(source.glob("train/*.tar"))
    flip_tensor(shard)
    run("export", source, tmp_path / "out", "--to", to, "--workers", 1, status=1)
    assert "not finished" in run("convert", tmp_path / "out", tmp_path / "back", status=1)
    flip_tensor(shard)
    run("export", source, tmp_path / "out", "--to", to)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "whole")


@pytest.mark.parametrize("clip", ["../up", "/etc/x", "a/../../b", "a\\..\\b", "..", "x" * 300])
def test_an_id_that_would_leave_the_destination_is_refused_before_anything_is_written(tmp_path, clip):
    source = write(tmp_path / "s", ["fine", clip])
    assert "--to webdataset" in run("export", source, tmp_path / "in/out", status=1)
    assert not list(tmp_path.glob("in/**/*.*"))
    run("export", source, tmp_path / "tars", "--to", "webdataset")
    with tarfile.open(tmp_path / "tars/train/000000.tar") as tar:
        assert not any(name.startswith("/") or ".." in name.split("/") for name in tar.getnames())


def test_an_export_writes_over_nothing(edited, tmp_path):
    before = hashes(edited)
    for dest in (edited, edited / "inside", edited.parent):
        assert "never written to" in run("export", edited, dest, status=2)
    (tmp_path / "notes.txt").write_text("mine")
    assert "not empty" in run("export", edited, tmp_path, status=2)
    assert hashes(edited) == before
