"""A repack or an export is a new dataset, but the source that it came from goes on growing."""

import json

import builders
import numpy as np
import pytest
from judges import in_order, run

import loaders
import wds_tools

ITEMS = [{"name": f"t{n}", "video": np.full((2, 9), n, np.float32), "film": f"f{n // 2}"} for n in range(8)]


def clips(location):
    dataset = wds_tools.open_dataset(location)
    return {split: sorted(dataset.clips(split)["clip"].to_pylist()) for split in dataset.splits}


def add_text(change, tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "texts") as writer:
        for item in ITEMS[:6]:
            writer.write(item["name"], {"text": np.ones(3, np.float32)})
    change.add_tensors(tmp_path / "texts")


EDITS = {
    "nothing more": lambda change, _: None,
    "a column": lambda change, _: change.add_columns({"clip": ["t1"], "score": [0.5]}),
    "another value": lambda change, _: change.add_columns({"clip": ["t1"], "film": ["other"]}, update=True),
    "a dropped column": lambda change, _: change.drop(columns=["film"]),
    "a tensor": add_text,
}


def edited(tmp_path, edit="nothing more"):
    """t0 is dropped, and the film of t4 and t5 held out."""
    wds_tools.convert(ITEMS[:6], tmp_path / "a", id="name", time_axis={"video": 1}, span=4)
    with wds_tools.edit(tmp_path / "a") as change:
        change.drop(where=[("clip", "==", "t0")])
        change.split({"val": ["t4"]}, group_by="film")
        EDITS[edit](change, tmp_path)
    return tmp_path / "a"


@pytest.mark.parametrize("options", [{}, {"shrink": True}, {"span": 2, "shuffle": 1}], ids=str)
@pytest.mark.parametrize("edit", EDITS)
def test_the_grown_source_adds_only_its_new_clips_after_any_number_of_repacks(tmp_path, edit, options):
    wds_tools.repack(edited(tmp_path, edit), tmp_path / "b", workers=1, **options)
    wds_tools.repack(tmp_path / "b", tmp_path / "c", workers=1)
    run("copy", tmp_path / "c", tmp_path / "d")
    assert "2 clips, 6 samples, among others in 1 shard" in run("inspect", tmp_path / "a")
    report = wds_tools.validate(tmp_path / "d", against=ITEMS[:6], workers=1)
    assert "before a repack" in str(report)
    assert "Passed over" in str(wds_tools.convert(ITEMS, tmp_path / "d", append=True))
    assert clips(tmp_path / "d") == {"train": ["t1", "t2", "t3", "t6", "t7"], "val": ["t4", "t5"]}


def test_no_layout_gets_a_dropped_clip_or_its_shared_rows_back(tmp_path):
    for name, (source, options) in builders.every_layout(tmp_path).items():
        first, second = tmp_path / name, tmp_path / f"{name}2"
        wds_tools.convert(source, first, workers=1, **options)
        ids = clips(first)["train"]
        with wds_tools.edit(first) as change:
            change.drop(where=[("clip", "==", ids[0])])
            change.add_columns({"clip": [ids[-1]], "rating": [0.5]})
        wds_tools.repack(first, second, workers=1)
        assert "Nothing is new" in str(wds_tools.convert(source, second, append=True, workers=1)), name
        assert wds_tools.validate(second, against=source, workers=1).ok


def test_captions_keep_their_clips_when_a_repack_has_left_some_out_and_the_source_has_grown(tmp_path):
    source, options = builders.every_layout(tmp_path)["latent-table"]
    wds_tools.convert(source, tmp_path / "a1", workers=1, **options)
    ids = clips(tmp_path / "a1")["train"]
    with wds_tools.edit(tmp_path / "a1") as change:
        change.drop(where=[("clip", "==", ids[0])])
    wds_tools.repack(tmp_path / "a1", tmp_path / "a2", where=[("clip", "==", ids[-1])], workers=1)
    assert len(wds_tools.open_dataset(tmp_path / "a2").table("shared/captions")) < 5
    wds_tools.convert(source, tmp_path / "a2", append=True, workers=1)

    def captions(location):
        dataset = wds_tools.open_dataset(location)
        shared = dataset.table("shared/captions")
        rows = dataset.clips("train").to_pylist()
        return {row["clip"]: shared.meta(row["caption_ids"] or []) for row in rows}

    assert captions(tmp_path / "a2") == captions(tmp_path / "a1")


def test_a_mended_clip_may_take_the_id_of_a_dropped_one_and_a_changed_one_is_still_refused(tmp_path):
    wds_tools.repack(edited(tmp_path, "a column"), tmp_path / "b", workers=1)
    mended, changed = (item | {"video": item["video"] + 9} for item in ITEMS[:2])
    wds_tools.convert([mended], tmp_path / "b", append=True)
    assert "t0" in clips(tmp_path / "b")["train"]
    with pytest.raises(wds_tools.DataError, match=r"t1 differs .*: score is None in the source but 0\.5 stored\. An"):
        wds_tools.convert([changed], tmp_path / "b", append=True)


def test_what_a_filter_left_out_can_be_appended(tmp_path):
    wds_tools.repack(edited(tmp_path, "a column"), tmp_path / "b", where=[("film", "!=", "f1")], workers=1)
    wds_tools.convert(ITEMS[:6], tmp_path / "b", append=True)
    assert clips(tmp_path / "b")["train"] == ["t1", "t2", "t3"]


def test_an_overwrite_and_a_later_repack_with_append_remember_too(tmp_path):
    source = edited(tmp_path, "a column")
    wds_tools.convert(ITEMS[7:], tmp_path / "b", id="name")
    wds_tools.repack(source, tmp_path / "b", overwrite=True, workers=1)
    wds_tools.convert(ITEMS, source, append=True)
    with wds_tools.edit(source) as change:
        change.drop(where=[("clip", "==", "t6")])
    wds_tools.repack(source, tmp_path / "b", append=True, workers=1)
    assert "Nothing is new" in str(wds_tools.convert(ITEMS, tmp_path / "b", append=True))
    assert clips(tmp_path / "b")["train"] == ["t1", "t2", "t3", "t7"]


def test_a_damaged_or_misplaced_record_is_refused(tmp_path):
    wds_tools.repack(edited(tmp_path), tmp_path / "b", workers=1)
    (tmp_path / "b/edits/former-1.parquet").write_bytes(b"other")
    with pytest.raises(wds_tools.DataError, match=r"former-1\.parquet is damaged"):
        wds_tools.validate(tmp_path / "b", quick=True)
    manifest = json.loads((tmp_path / "b/dataset.json").read_text())
    manifest["former_clips"][0]["path"] = "../a/dataset.json"
    (tmp_path / "b/dataset.json").write_text(json.dumps(manifest))
    with pytest.raises(wds_tools.DataError, match="a path of former_clips"):
        wds_tools.open_dataset(tmp_path / "b")


@pytest.mark.parametrize("to", ["files", "webdataset"])
def test_an_export_that_is_converted_back_still_holds_its_groups_out(tmp_path, to):
    wds_tools.export(edited(tmp_path), tmp_path / "plain", to, workers=1)
    wds_tools.convert(tmp_path / "plain", tmp_path / "b", workers=1)
    with wds_tools.DatasetWriter(tmp_path / "b", append=True) as writer:
        writer.write("sequel", {"video": ITEMS[0]["video"]}, {"film": "f2"})
    assert clips(tmp_path / "b")["val"] == ["sequel", "t4", "t5"]
    assert len(in_order(tmp_path / "b", loaders.Windows(4), split="val")) == 3
