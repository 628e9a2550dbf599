"""Appends after edits: the new clips keep their own values, and join their groups."""

import json
import shutil
from pathlib import Path

import builders
import numpy as np
import pytest
import torch
import trainer_caches
from judges import REPOSITORY, hashes, in_order, read_tars, run
from small_datasets import contents, ids, video, write, write_texts

import loaders
import wds_tools
from wds_tools.dataset import index_cache

FROZEN = REPOSITORY / "tests/frozen"


def append(dest, number, meta, split="train", **tensors):
    with wds_tools.DatasetWriter(dest, append=True) as writer:
        writer.write(f"c{number}", {"video": video(number)} | tensors, meta, split=split)


def column(dest, name, split="train", **options):
    return wds_tools.open_dataset(dest, **options).clips(split)[name].to_pylist()


def films(dest):
    return {split: set(column(dest, "film", split)) for split in wds_tools.open_dataset(dest).splits}


def add(dest, replace=False, **columns):
    with wds_tools.edit(dest) as change:
        change.add_columns(columns, replace=replace)


def grown(dest):
    """What tests/frozen/version-3 holds."""
    write(dest, range(6))
    run("split", dest, "val=0.5", "--group-by", "film")
    append(dest, 6, {"film": 0, "score": 0.5})
    append(dest, 7, {"film": 1, "note": "late"})
    return dest


def test_the_frozen_dataset_with_later_columns_opens_and_is_written_alike(tmp_path):
    frozen = FROZEN / "version-3/grown"
    assert contents(frozen) == json.loads((FROZEN / "version-3/expected.json").read_text())
    assert wds_tools.validate(frozen, workers=1).ok
    assert hashes(grown(tmp_path / "d"), "*.tar") == hashes(frozen, "*.tar")


def test_an_append_brings_new_columns_and_every_command_knows_them(tmp_path):
    dest = grown(tmp_path / "d")
    want = contents(dest)
    assert (want["c6"]["score"], want["c7"]["note"]) == (0.5, "late") and "score" not in want["c7"]
    assert json.loads((dest / "dataset.json").read_text())["format_version"] == 3
    assert wds_tools.open_dataset(dest, revision=3).clips().column_names[3:] == ["film", "score"]
    assert read_tars(dest)["c6__000000-000002"]["json"]["meta"] == {"film": 0, "score": 0.5}
    before = hashes(dest)
    shutil.rmtree(dest / "index")
    run("index", dest)
    assert hashes(dest) == before and "0 warnings" in run("validate", dest, "--values")
    run("repack", dest, tmp_path / "packed")
    assert contents(tmp_path / "packed") == want
    run("revert", dest, 2)
    assert wds_tools.open_dataset(dest).clips().column_names[3:] == ["film"]


@pytest.mark.parametrize(
    ("added", "own", "want"),
    [([1.5, 2.5], [3, 4.5], [1.5, 2.5, 3, 4.5]), ([1, 2], [3.5, None], [1, 2, 3.5, None]), (["a", "b"], [3, 4], None)],
)
def test_appended_clips_keep_their_values_of_an_added_column(tmp_path, added, own, want):
    dest = write(tmp_path / "d", range(2))
    add(dest, clip=["c0", "c1"], score=added)
    for number, score in enumerate(own, 2):
        append(dest, number, {"score": score})
    assert [batch["meta"][0]["score"] for batch in in_order(dest)] == (want or added + own)
    add(dest, replace=True, clip=["c0"], score=[9])
    assert column(dest, "score") == [9, None, None, None]


def test_a_replaced_column_keeps_its_new_type_while_no_appended_clip_has_a_value(tmp_path):
    dest = write(tmp_path / "d", [0])
    add(dest, replace=True, clip=["c0"], film=["one"])
    append(dest, 1, {})
    assert column(dest, "film") == ["one", None]


def test_appended_clips_keep_their_own_tensor_with_the_added_ones_time_axis(tmp_path):
    dest = write(tmp_path / "d", [0])
    with wds_tools.DatasetWriter(tmp_path / "poses", time_axis={"pose": 1}) as writer:
        writer.write("c0", {"pose": -video(0)})
    run("add", dest, "--tensors", tmp_path / "poses")
    append(dest, 1, {}, pose=-video(1))
    (batch,) = in_order(dest, loaders.Windows(2), batch_size=2)
    assert torch.equal(batch["pose"], -batch["video"])


def test_a_dropped_tensor_stays_dropped_and_a_replaced_one_does_not_hide_later_ones(tmp_path):
    dest = write(tmp_path / "d", [0])
    run("add", dest, "--tensors", write_texts(tmp_path / "first", [0]))
    run("drop", dest, "--tensors", "text")
    append(dest, 1, {}, text=torch.zeros(3))
    assert "text" not in contents(dest)["c1"]
    run("add", dest, "--tensors", write_texts(tmp_path / "second", [0, 1], offset=10))
    append(dest, 2, {}, text=torch.full((3,), 7.0))
    assert [clip["text"][0] for clip in contents(dest).values()] == [10, 11, 7]


@pytest.fixture
def split(tmp_path):
    """A dataset of four films, and the one that is held out."""
    dest = write(tmp_path / "d")
    run("split", dest, "val=0.25", "--group-by", "film")
    return dest, films(dest)["val"].pop()


def test_a_split_that_comes_between_the_ranks_of_an_append_holds_their_clips_out(tmp_path):
    dest = write(tmp_path / "d", range(0, 12, 3))
    write(dest, range(1, 12, 3), append=True, rank=0, world_size=2)
    run("split", dest, "val=0.25", "--group-by", "film")
    write(dest, range(2, 12, 3), append=True, rank=1, world_size=2)
    assert len(ids(dest, "val")) == 3 and len(films(dest)["val"]) == 1


@pytest.mark.parametrize("between", ["drop its clips", "drop the column", "repack", "forget the field"])
def test_a_group_stays_held_out(split, tmp_path, between):
    dest, held = split
    if between == "repack":
        run("repack", dest, dest := tmp_path / "packed")
    elif between == "forget the field":  # as the second release wrote it
        manifest = json.loads(Path(dest, "dataset.json").read_text())
        del manifest["edits"][0]["group_by"]
        Path(dest, "dataset.json").write_text(json.dumps(manifest))
    else:
        run("drop", dest, *(["--columns", "film"] if between == "drop the column" else ["--where", f"film == {held}"]))
    append(dest, 50, {"film": held})
    append(dest, 51, {"film": 99})
    assert ids(dest, "val")[-1] == 50 and ids(dest)[-1] == 51


def test_a_clip_whose_group_is_unknown_or_in_train_is_refused(split):
    dest, held = split
    with pytest.raises(wds_tools.DataError, match="no film.*revert that split"):
        append(dest, 50, {})
    with pytest.raises(wds_tools.DataError, match="meant for val.*is in train"):
        append(dest, 50, {"film": (held + 1) % 4}, "val")


def test_a_new_value_of_the_grouping_takes_a_clip_to_its_group(split):
    dest, held = split
    stray = ids(dest)[0]
    add(dest, replace=True, clip=[f"c{n}" for n in range(12)], film=[held if n == stray else n // 3 for n in range(12)])
    assert stray in ids(dest, "val") and held not in films(dest)["train"]


def test_a_merge_holds_out_what_either_dataset_does(split, tmp_path):
    dest, held = split
    run("repack", dest, write(tmp_path / "more"), tmp_path / "both")
    assert held not in films(tmp_path / "both")["train"] and len(ids(tmp_path / "both", "val")) == 6


def test_a_plain_split_keeps_a_videos_windows_together_also_when_more_are_converted(tmp_path):
    def cache(start):
        for stem in "abcdef":
            trainer_caches.musubi_video(tmp_path / "cache", stem, start)

    cache(0), cache(5)
    run("convert", tmp_path / "cache", tmp_path / "d")
    assert "2 groups of stem" in run("split", tmp_path / "d", "val=0.34")
    cache(10)
    assert "Held out 2 appended clips" in run("convert", tmp_path / "cache", tmp_path / "d", "--append")
    val = column(tmp_path / "d", "stem", "val")
    assert len(val) == 6 and not set(val) & set(column(tmp_path / "d", "stem"))


@pytest.mark.parametrize(("new", "flags"), [([20], []), ([], []), ([20], ["--where", "film > 5"])])
def test_repack_append_follows_drops_and_splits_and_undoes_none(tmp_path, new, flags):
    dest, packed = write(tmp_path / "d"), tmp_path / "packed"
    run("repack", dest, packed, "--span", 3)
    run("drop", packed, "--where", "clip == c0")
    run("drop", dest, "--where", "clip == c1")
    run("split", dest, "val=0.3")
    write(dest, new, append=True)
    run("repack", dest, packed, "--append", *flags)
    assert contents(packed) == {clip: values for clip, values in contents(dest).items() if clip != "c0"}
    assert "Nothing is new" in run("repack", dest, packed, "--append", *flags)


def test_repack_append_spares_another_sources_clip_with_a_dropped_id(tmp_path):
    dest, packed = write(tmp_path / "d", [0, 1]), tmp_path / "packed"
    run("repack", write(tmp_path / "other", [1], offset=9), packed)
    run("drop", dest, "--where", "clip == c1")
    run("repack", dest, packed, "--append")
    assert ids(packed) == [1, 0]


@pytest.mark.parametrize(("text", "stays"), [("a secret", False), ("", True)])
def test_a_repack_keeps_the_first_shared_row_of_a_dropped_clip_only_if_it_is_the_null_prompt(tmp_path, text, stays):
    with wds_tools.DatasetWriter(tmp_path / "d", references={"prompt": "prompts"}) as writer:
        for number, caption in enumerate([text, "a cat"]):
            row = writer.share("prompts", {"emb": torch.ones(1)}, {"text": caption})
            writer.write(number, {"x": torch.ones(1)}, {"prompt": row})
    run("drop", tmp_path / "d", "--where", "clip == 0")
    run("repack", tmp_path / "d", tmp_path / "out")
    rows = [row["text"] for row in loaders.ShardDataset(tmp_path / "out").shared("prompts")]
    assert rows == [text] * stays + ["a cat"] and column(tmp_path / "out", "prompt") == [int(stays)]


def test_the_index_files_of_many_small_appends_are_joined(tmp_path):
    dest = write(tmp_path / "d", [0])
    for number in range(1, 26):
        append(dest, number, {"late": 1} if number > 15 else {})
    files = wds_tools.open_dataset(dest).manifest.tables["train"].fewest_index_files()
    assert [file.path[11:-8] for file in files] == ["-1-12", "-13-24", ".25", ".26"]
    assert [ids(dest, revision=revision) for revision in (13, 26)] == [list(range(13)), list(range(26))]
    want = contents(dest)
    for name in ("train.3.parquet", "train-13-24.parquet"):
        Path(dest, "index", name).unlink()
        assert name in run("validate", dest, "--quick", status=1)
        run("index", dest)
    run("copy", dest, tmp_path / "copy")
    assert contents(tmp_path / "copy") == want and column(dest, "late") == [None] * 16 + [1] * 10


def test_appends_and_edits_leave_at_most_two_of_each_decoded_index(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "MAPPED_FROM_SAMPLES", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    dest = write(tmp_path / "d")
    for number in range(5):
        write(dest, [20 + number], append=True)
        run("drop", dest, "--where", f"clip == c{number}")
        assert len(ids(dest)) == 12
    assert len(list(tmp_path.glob("home/**/*.arrow"))) == 4  # the written index, and the one without the drops


def test_a_cache_is_private_and_fills_again_after_it_was_cleared(tmp_path):
    (tmp_path / "cache/tensors").mkdir(parents=True, mode=0o755)
    loader = loaders.Loader(loaders.ShardDataset(write(tmp_path / "d"), cache_dir=tmp_path / "cache"))
    for _ in range(2):
        list(loader)
        assert (tmp_path / "cache/tensors").stat().st_mode & 0o77 == 0 and list(tmp_path.glob("cache/*/*/*-*"))
        shutil.rmtree(tmp_path / "cache")


@pytest.mark.parametrize("count", [1, 30])
def test_a_run_whose_dataset_was_overwritten_is_told_so_and_skips_nothing(tmp_path, count):
    dataset = loaders.ShardDataset(write(tmp_path / "d"), skip_bad=100)
    write(tmp_path / "d", range(count), offset=7, overwrite=True)
    with pytest.raises(wds_tools.DataError, match="replaced by an overwrite"):
        list(dataset)


def test_fetch_takes_a_draw_for_each_clip(tmp_path, stream):
    dataset = loaders.ShardDataset(write(tmp_path / "d"), loaders.Windows(2))
    for starts in ([3, 1], np.array([3, 1]), torch.tensor([3, 1])):
        batch = dataset.fetch(["c1", "c2"], start=starts)
        assert torch.equal(batch["video"], torch.stack([video(1)[:, 3:5], video(2)[:, 1:3]]))
    with pytest.raises(ValueError, match="3 values for 2 clips"):
        dataset.fetch(["c1", "c2"], start=[1, 2, 3])
    with pytest.raises(ValueError, match="from 0 to 3"):
        dataset.fetch(["c1", "c2"], start=[1, 4])
    spans = loaders.ShardDataset(stream.dest)
    batch = spans.fetch(spans.clips()["clip"].to_pylist()[:2], span_start=[1, 0], start_frame=0)
    assert batch["span_start"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("condition", "want"),
    [(("tags", "!=", None), [0]), (("tags", "==", None), [1, 2]), (("flag", "not in", ["bad"]), [1, 2])],
)
def test_where_means_the_same_to_the_loader_to_repack_and_to_drop(tmp_path, condition, want):
    dest = write(tmp_path / "d", range(3))
    add(dest, clip=["c0", "c1"], tags=[["a"], None], flag=["bad", "good"])
    wds_tools.repack(dest, tmp_path / "out", where=[condition])
    assert ids(dest, where=[condition]) == ids(tmp_path / "out") == want
    with wds_tools.edit(dest) as change:
        change.drop(where=[condition])
    assert ids(dest) == sorted({0, 1, 2} - set(want))


def test_a_latent_table_is_split_by_its_videos(tmp_path):
    run("convert", builders.latent_table(tmp_path).source, tmp_path / "d")
    assert " of source_file" in run("split", tmp_path / "d", "test=0.4")
    assert not set(column(tmp_path / "d", "source_file")) & set(column(tmp_path / "d", "source_file", "test"))


def test_a_group_that_one_append_writes_to_two_splits_is_held_out(split):
    dest, held_out = split
    with wds_tools.DatasetWriter(dest, append=True) as writer:
        writer.write("c20", {"video": video(20)}, {"film": 9})
        writer.write("c21", {"video": video(21)}, {"film": 9}, split="val")
    assert films(dest)["val"] == {held_out, 9}
    assert 9 not in films(dest)["train"]


def test_repack_append_holds_out_the_destinations_own_clips_of_a_group(split, tmp_path):
    source, held_out = split
    dest = write(tmp_path / "other", [20])
    append(dest, 21, {"film": held_out})
    run("repack", source, dest, "--append")
    assert held_out not in films(dest)["train"]
    assert "c21" in column(dest, "clip", "val")


def test_repack_append_refuses_a_val_clip_of_a_group_that_is_in_train(split, tmp_path):
    dest, _ = split
    source = write(tmp_path / "other", [20])
    append(source, 21, {"film": min(films(dest)["train"])}, split="val")
    assert "is in train" in run("repack", source, dest, "--append", status=1)


def test_a_merge_holds_out_the_copies_of_held_out_clips(tmp_path):
    one = write(tmp_path / "one")
    other = write(tmp_path / "other")
    run("split", one, "val=0.25")
    run("repack", one, other, tmp_path / "both")
    assert sorted(column(tmp_path / "both", "clip", "val")) == sorted(2 * column(one, "clip", "val"))


def test_repack_append_knows_shared_rows_whose_numbers_a_drop_has_moved(tmp_path):
    def prompted(numbers, **options):
        with wds_tools.DatasetWriter(tmp_path / "s", references={"prompt": "prompts"}, **options) as writer:
            for number in numbers:
                row = writer.share("prompts", {"embedding": video(number)}, {"text": f"p{number}"})
                writer.write(f"c{number}", {"video": video(number)}, {"prompt": row})

    prompted(range(3))
    run("repack", tmp_path / "s", tmp_path / "d")
    run("drop", tmp_path / "s", "--where", "clip == c1")
    prompted([3], append=True)
    run("repack", tmp_path / "s", tmp_path / "d", "--append")
    assert column(tmp_path / "d", "clip") == ["c0", "c2", "c3"]
    texts = column(tmp_path / "d", "text", "shared/prompts")
    assert [texts[row] for row in column(tmp_path / "d", "prompt")] == ["p0", "p2", "p3"]


def test_repack_append_teaches_a_grouping_though_nothing_is_new(split, tmp_path):
    source, held_out = split
    dest = tmp_path / "copy"
    run("repack", source, dest)
    manifest = json.loads((dest / "dataset.json").read_text())
    del manifest["group_by"]  # as the second release wrote it
    (dest / "dataset.json").write_text(json.dumps(manifest))
    run("repack", source, dest, "--append")
    append(dest, 20, {"film": held_out})
    assert "c20" in column(dest, "clip", "val")
    run("log", dest)
    run("validate", dest)
