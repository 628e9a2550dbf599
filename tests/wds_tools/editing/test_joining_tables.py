"""`add --update`, `--on THEIRS=OURS`, splits from a list or a filter, and shared tables that come with tensors."""

import json

import pyarrow as pa
import pytest
import small_datasets
import torch
from judges import in_order, read_tars, run

import loaders
import wds_tools
from wds_tools.editing.path_keys import rows_by_path


def column(dest, name, split="train"):
    clips = wds_tools.open_dataset(dest).clips(split)
    return dict(zip(clips["clip"].to_pylist(), clips[name].to_pylist(), strict=True))


def matched(ours, theirs):
    return rows_by_path(pa.array(ours, pa.large_string()), pa.array(theirs, pa.large_string()), "t.csv").to_pylist()


@pytest.mark.parametrize(
    "ours, theirs, rows",
    [
        (["abc", "d.e", None, "abc"], ["videos/d.e.mp4", None, "/data/videos/abc.MP4"], [2, 0, None, 2]),
        (["a/x", "b/x", "x"], ["v\\b\\x.mp4", "v/x.mp4", "v/a/x.mp4"], [2, 0, 1]),
        (["a/x", "b/y"], ["y.mp4", "x.mp4", "z.mp4"], [1, 0]),
        (["raw/x.mp4", "raw/y.mp4"], ["y"], [None, 0]),
        (["x.mp4"], ["videos/x.mp4"], [0]),
        (["latents/x", "latents/y"], ["videos/y.mp4"], [None, 0]),
        (["x", "x.mp4", "y"], ["x.mp4", "v/y.mp4"], [None, 0, 1]),
        (["x", "y"], ["x", "other/y"], [0, None]),
        (["cats/1", "dogs/2"], ["cats/1.mp4", "birds/2.mp4"], [0, None]),
        (["take", "v.cam0"], ["take.1", "v.cam1"], [None, None]),
    ],
)
def test_a_path_matches_without_its_folders_and_extension(ours, theirs, rows):
    assert matched(ours, theirs) == rows


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (["a/x", "b/x"], ["x.mp4"]),
        (["x"], ["a/x.mp4", "b/x.mp4"]),
        (["x"], ["x.mp4", "x.wav"]),
        (["l/x"], ["a/x", "b/x"]),
    ],
)
def test_a_path_that_could_be_another_clips_is_refused(ours, theirs):
    with pytest.raises(wds_tools.DataError, match="not certain which"):
        matched(ours, theirs)


def test_a_publishers_table_joins_as_it_is_and_is_updated_in_part(tmp_path):
    dest = small_datasets.write(tmp_path / "d", range(4))
    (tmp_path / "all.csv").write_text("video,score,tag\nvideos/c0.mp4,1,a\nvideos/c1.mp4,2,b\nvideos/c2.mp4,3,c\n")
    assert "--on video=clip" in run("add", dest, "--columns", tmp_path / "all.csv", status=1)
    run("add", dest, "--columns", tmp_path / "all.csv", "--on", "video=clip")
    with wds_tools.DatasetWriter(dest, append=True) as writer:
        writer.write("c4", {"video": small_datasets.video(4)}, {"score": 5, "film": 1})
    run("drop", dest, "--where", "score == 3")

    (tmp_path / "some.csv").write_text("clip,score,tag,film,new\nc1,2.5,7,9,x\nc3,,8,1,y\n")
    assert "--update" in run("add", dest, "--columns", tmp_path / "some.csv", status=2)
    assert "in 2 clips" in run("add", dest, "--columns", tmp_path / "some.csv", "--update")
    run("repack", dest, tmp_path / "again")
    for each in (dest, tmp_path / "again"):
        assert column(each, "score") == {"c0": 1, "c1": 2.5, "c3": None, "c4": 5}
        assert column(each, "tag") == {"c0": "a", "c1": "7", "c3": "8", "c4": None}
        assert column(each, "film") == {"c0": 0, "c1": 9, "c3": 1, "c4": 1}
        assert column(each, "new") == {"c0": None, "c1": "x", "c3": "y", "c4": None}

    (tmp_path / "bad.csv").write_text("clip,score\nc0,high\n")
    assert "score is text there" in run("add", dest, "--columns", tmp_path / "bad.csv", "--update", status=1)
    assert "Pass one" in run("add", dest, "--columns", tmp_path / "some.csv", "--update", "--replace", status=2)


def test_an_update_that_joins_a_held_out_group_is_held_out(tmp_path):
    dest = small_datasets.write(tmp_path / "d")
    run("split", dest, "val", "--where", "film == 0", "--group-by", "film")
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": ["c7"], "film": [0]}, update=True)
    assert small_datasets.ids(dest, "val") == [0, 1, 2, 7]


def test_a_list_or_a_filter_holds_out_whole_groups_and_appends_follow(tmp_path):
    dest = small_datasets.write(tmp_path / "d", range(11))
    (tmp_path / "ids.txt").write_text("videos/c9.mp4\nmissing\n")
    said = run("split", dest, "val", "--clips", tmp_path / "ids.txt", "--group-by", "film")
    assert "1 for having the film" in said and "1 id matched no clip" in said
    small_datasets.write(dest, [11, 12], append=True)
    assert small_datasets.ids(dest, "val") == [9, 10, 11]

    run("split", dest, "test", "--where", "film >= 3")
    assert (small_datasets.ids(dest, "test"), small_datasets.ids(dest, "val")) == ([12], [9, 10, 11])
    with wds_tools.edit(dest) as change:
        change.split({"test": ["c10"], "val": 0.34})
    assert small_datasets.ids(dest, "test") == [9, 10, 11, 12]
    assert len(set(column(dest, "film", "val").values())) == 1 and len(small_datasets.ids(dest)) == 6
    run("validate", dest)


@pytest.mark.parametrize(
    "splits, said",
    [
        ({"val": ["c0"], "test": ["c1"]}, "and for another"),
        ({"val": ["c0", "c3"]}, "train empty"),
        ("val", "Say which"),
    ],
)
def test_a_split_that_cannot_be_meant_is_refused(tmp_path, splits, said):
    dest = small_datasets.write(tmp_path / "d", range(6))
    with pytest.raises((ValueError, wds_tools.DataError), match=said), wds_tools.edit(dest) as change:
        change.split(splits, group_by="film")


def write_t5(dest, numbers, *, offset=0, has_tensor=False, **options):
    """Each pair of clips shares a row, whose values are the pair's number plus `offset`."""
    with wds_tools.DatasetWriter(dest, references={"t5": "rows"}, **options) as writer:
        rows = {}
        for number in numbers:
            pair = number // 2
            if pair not in rows:
                rows[pair] = writer.share("rows", {"emb": torch.full((2,), pair + offset + 0.0)}, {"says": f"p{pair}"})
            writer.write(f"c{number}", {"length": torch.tensor(number)} if has_tensor else {}, {"t5": rows[pair]})
    return dest


def embeddings(dest, **options):
    batches = in_order(dest, loaders.Windows(join=["t5"]), **options)
    return {batch["clip"][0]: int(batch["t5.emb"][0, 0]) for batch in batches}


def pairs(numbers, offset=0):
    return {f"c{number}": number // 2 + offset for number in numbers}


@pytest.mark.parametrize("has_tensor", [False, True])
def test_shared_tables_come_along_and_grow_with_the_dataset(tmp_path, has_tensor):
    dest = small_datasets.write(tmp_path / "d", range(6))
    t5 = write_t5(tmp_path / "t5", reversed(range(6)), has_tensor=has_tensor, shrink=True)
    run("add", dest, "--tensors", t5)
    assert embeddings(dest) == pairs(range(6))
    assert json.loads((tmp_path / "d/dataset.json").read_text())["format_version"] == 3

    small_datasets.write(dest, range(6, 10), append=True)
    assert "append them to the dataset" in run(
        "add", dest, "--tensors", write_t5(tmp_path / "x", range(6, 10)), status=2
    )
    write_t5(t5, range(6, 10), has_tensor=has_tensor, append=True)
    run("add", dest, "--tensors", t5)
    with wds_tools.DatasetWriter(dest, append=True, references={"t5": "rows"}) as writer:
        row = writer.share("rows", {"emb": torch.full((2,), 5.0)}, {"says": "p5"})
        writer.write("c10", {"video": small_datasets.video(10), "length": torch.tensor(10)}, {"t5": row})
    for index in (tmp_path / "d").glob("index/**/*.parquet"):
        index.unlink()
    run("index", dest)
    run("copy", dest, tmp_path / "copy")
    run("validate", tmp_path / "copy")
    assert embeddings(tmp_path / "copy") == pairs(range(11))
    assert embeddings(dest, revision=2) == pairs(range(6))

    with wds_tools.edit(dest) as change:
        change.drop(clips=["c2", "c3", "c10"])
    run("repack", dest, tmp_path / "clean")
    assert embeddings(tmp_path / "clean") == pairs([0, 1, *range(4, 10)])
    assert sorted(row["json"]["meta"]["says"] for row in read_tars(tmp_path / "clean", "shared/rows").values()) == [
        "p0",
        "p2",
        "p3",
        "p4",
    ]


def test_a_replaced_or_reverted_table_is_gone_and_cannot_be_appended_to(tmp_path):
    dest = small_datasets.write(tmp_path / "d", range(4))
    run("add", dest, "--tensors", write_t5(tmp_path / "old", range(4)))
    run("add", dest, "--tensors", write_t5(tmp_path / "new", range(4), offset=10), "--replace")
    assert embeddings(dest) == pairs(range(4), 10)
    with pytest.raises(ValueError, match="Since an edit, t5 refers to shared/rows_"):
        write_t5(dest, [4], append=True)
    run("repack", dest, tmp_path / "one")
    assert wds_tools.open_dataset(tmp_path / "one").table_names == ["train", "shared/rows_"]
    run("revert", dest, 1)
    assert wds_tools.open_dataset(dest).table_names == ["train"]
    run("validate", dest)


def test_a_table_that_ranks_wrote_keeps_its_numbers(tmp_path):
    dest = small_datasets.write(tmp_path / "d", range(6))
    for rank, numbers in enumerate([range(2), range(2, 6)]):
        write_t5(tmp_path / "t5", numbers, rank=rank, world_size=2, job="t5")
    run("add", dest, "--tensors", tmp_path / "t5")
    assert embeddings(dest) == pairs(range(6))
    run("validate", dest)


def test_references_in_the_tars_stay_and_every_clip_needs_a_row(tmp_path):
    dest = write_t5(tmp_path / "d", range(4), has_tensor=True)
    other = write_t5(tmp_path / "other", range(4), offset=1)
    assert "--columns t5" in run("add", dest, "--tensors", other, "--replace", status=2)
    more = small_datasets.write(tmp_path / "more", range(6))
    assert "no t5 for 2 clips" in run("add", more, "--tensors", other, status=1)
