"""Each kind of edit: what it gives, what it refuses, and what the other commands make of it."""

import datetime as dt
import json
import os
import re
import shutil

import builders
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from judges import convert, flip, hashes, in_order, read_tars, run, same
from small_datasets import contents, ids, video, write, write_texts

import loaders
import wds_tools


@pytest.fixture
def dest(tmp_path):
    return write(tmp_path / "d")


def column(dest, name, split="train"):
    return wds_tools.open_dataset(dest).clips(split)[name].to_pylist()


def refused(dest, *command, status):
    before = hashes(dest)
    output = run(command[0], dest, *command[1:], status=status)
    assert hashes(dest) == before
    return output


SAVED = {
    "plain.csv": b"clip,score,note\nc0,0.5,M\xc3\xbcller\nc2,1,\nzz,3,x\n",
    "excel.csv": "Scores;;\r\n\r\nClip;score;note\r\nc0;0,5;Müller\r\n;;\r\n c2 ;1;\r\nzz;3;x\r\n".encode("cp1252"),
    "unicode.txt": 'clip\tscore\tnote\r\nc0\t0.5\t"Müller"\r\nc2\t1\r\nzz\t3\tx\r\n'.encode("utf-16"),
    "pandas.csv": ",clip,score,note\n0,c0,5e-01,Müller\n1,c2,1.0,\n2,zz,nan,x\n".encode("utf-8-sig"),
    "r.csv": '"","clip","score","note"\n"1","c0",0.5,"Müller"\n"2","c2",1,""\n"3","zz",3,"x"\n'.encode(),
    "commas.csv": 'clip,score,note\nc0,0.5,Müller\nc2,1,\nzz,3,"x, ""y"""\n'.encode(),
    "joined.csv": "\ufeffclip,score,note\nc0,0.5,Müller\n\ufeffclip,score,note\nc2,1,\nzz,3,x".encode(),
    "lines.jsonl": b'{"clip":"c0","score":0.5,"note":"M\\u00fcller"}\n\n{"clip":"c2","score":1,"note":NaN}\n{"clip":7}',
    "array.json": '[{"clip":"c0","score":0.5,"note":"Müller"},{"clip":"c2","score":1},{"clip":"zz"}]'.encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_score_file_gives_the_same_columns_however_it_was_saved(dest, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    before = hashes(dest, "*.tar")
    output = run("add", dest, "--columns", tmp_path / name)
    assert "to 2 clips" in output and "10 clips without a row" in output and "1 row without a clip" in output
    assert column(dest, "score")[:4] == [0.5, None, 1.0, None] and column(dest, "note")[:3] == ["Müller", None, None]
    assert ids(dest, where=[("score", ">", 0.6)]) == [2] and hashes(dest, "*.tar") == before


@pytest.mark.parametrize("form", ["dict", "table", "parquet", "folder"])
def test_values_of_any_type_come_back_and_one_row_may_serve_many_clips(dest, tmp_path, form):
    values = {"film": [3, 0], "day": [dt.date(2020, 1, 2), None], "tags": [["a"], []], "ok": [True, False]}
    data = values | {"size": np.array([2, 1], np.float32)}
    if form != "dict":
        data = pa.table(data)
    if form in ("parquet", "folder"):
        os.mkdir(tmp_path / "scores")
        pq.write_table(data, tmp_path / "scores/0.parquet", row_group_size=1)
        data = tmp_path / ("scores" if form == "folder" else "scores/0.parquet")
    with wds_tools.edit(dest) as change:
        change.add_columns(data, on="film")
    metas = [batch["meta"][0] for batch in in_order(dest)]
    assert metas[10] == {"film": 3, "day": dt.date(2020, 1, 2), "tags": ["a"], "ok": True, "size": 2.0}
    assert [meta["tags"] for meta in metas] == [[]] * 3 + [None] * 6 + [["a"]] * 3


def test_ids_that_look_like_numbers_stay_text(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for clip in ("007", "7", "1e3"):
            writer.write(clip, {"x": torch.ones(1)})
    (tmp_path / "s.csv").write_text("clip,score\n007,1\n1e3,2\n")
    run("add", tmp_path / "d", "--columns", tmp_path / "s.csv")
    with wds_tools.edit(tmp_path / "d") as change:
        change.add_columns({"clip": [7], "other": [3]})
    assert column(tmp_path / "d", "score") == [1, None, 2] and column(tmp_path / "d", "other") == [None, 3, None]


@pytest.mark.parametrize(
    ("text", "flags", "status", "message"),
    [
        ("clip,score\nc1,1\nc2,2\nc1,3\n", [], 1, "line 2 and line 4: clip 'c1' is repeated"),
        ("clip,score\nclip_1,1\n", [], 1, "clip_1"),
        ("name,score\nc1,1\n", [], 1, "header with the columns clip"),
        ("clip,score\nc1,1,5\n", [], 1, "line 2"),
        ("clip\nc1\n", [], 1, "no column to add"),
        ("clip,film\nc1,1\n", [], 2, "--replace"),
        ("movie,score\n1,1\n", ["--on", "movie"], 2, "no column 'movie'"),
    ],
)
def test_a_bad_score_file_changes_nothing_and_says_why(dest, tmp_path, text, flags, status, message):
    (tmp_path / "s.csv").write_text(text)
    assert message in refused(dest, "add", "--columns", tmp_path / "s.csv", *flags, status=status)


def test_a_cell_that_keeps_a_column_from_being_numbers_is_named(dest, tmp_path):
    (tmp_path / "s.csv").write_text("clip,score,code\nc0,0.5,007\nc1,n/a,x\nc2,1,3\n")
    output = run("add", dest, "--columns", tmp_path / "s.csv")
    assert "score was added as text, because line 3 has 'n/a'" in output and output.count("Warning") == 1
    assert "'n/a'" in refused(dest, "drop", "--where", "score < 0.7", status=2)


def test_replace_replaces_all_of_a_column(dest):
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": ["c1"], "film": ["one"], "new": [1]}, replace=True)
    assert column(dest, "film") == [None, "one"] + [None] * 10


@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        (["score < 2"], [2, 3]),
        (["score != 1"], [1, 3]),
        (["score not in [1]"], [1]),
        (["score not in [1]", "score != null"], [1, 3]),
        (["score == null"], [0, 1, 2]),
        (["score >= 1", "lang == de"], [0, 2, 3]),
        (['lang in ["de", "fr"]'], [2, 3]),
        (["clip = c3"], [0, 1, 2]),
        (["lang == __import__('os')"], [0, 1, 2, 3]),
    ],
)
def test_drop_takes_the_clips_that_match_and_null_fails_every_comparison(tmp_path, conditions, left):
    dest = write(tmp_path / "d", range(4))
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": ["c0", "c1", "c2"], "score": [0, 1, 2], "lang": ["fr", "de", "en"]})
    run("drop", dest, *(word for condition in conditions for word in ("--where", condition)))
    assert ids(dest) == left and wds_tools.open_dataset(dest).revision == (2 if len(left) == 4 else 3)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("list.txt", b"c1\r\n\r\n c2 \r\ngone\r\n"),
        ("list.txt", "c1\nc2\ngone".encode("utf-16")),
        ("list.csv", b'"c1",\nc2,\ngone,\n'),
        ("list.csv", b"reason;Clip\nblurry;c1\n;c2\n;gone\n;c1\n"),
        ("list.json", b'["c1", "c2", "gone"]'),
        ("list.jsonl", b'{"clip": "c1"}\n{"clip": "c2"}\n{"clip": "gone"}\n'),
    ],
)
def test_a_blocklist_works_as_people_save_it(dest, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert "1 id matched no clip, such as gone" in run("drop", dest, "--clips", tmp_path / name)
    assert ids(dest) == [0, *range(3, 12)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["drop"], "Say what"),
        (["drop", "--where", "film >= 0"], "would leave none"),
        (["drop", "--where", "flim > 1"], "flim"),
        (["drop", "--where", "film > 1 and film < 3"], "once for each"),
        (["drop", "--columns", "flim"], "only: film"),
        (["drop", "--tensors", "video"], "no tensor"),
        (["split", "val=0.01"], "move nothing"),
        (["split", "val=0.5", "test=0.5"], "leave train empty"),
        (["split", "val=20"], "below 1"),
        (["split", "train=0.5"], "cannot take"),
        (["split", "../x=0.5"], "cannot name"),
        (["revert", 2], "revisions 1 to 1"),
    ],
)
def test_a_wrong_edit_changes_nothing(dest, command, message):
    assert message in refused(dest, *command, status=2)


def test_a_dry_run_says_what_it_would_do(dest):
    assert "Dropped 3 clips" in refused(dest, "drop", "--where", "film == 1", "--dry-run", status=0)


def test_a_step_that_fails_leaves_no_trace_and_later_steps_see_earlier_ones(dest):
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": ["c0"], "bad": [True]})
        with pytest.raises(ValueError, match="no column"):
            change.drop(clips=["c5"], columns=["nothing"])
        change.drop(where=[("bad", "==", True)], columns=["bad"])
    assert ids(dest) == list(range(1, 12)) and in_order(dest)[0]["meta"] == [{"film": 0}]
    assert wds_tools.open_dataset(dest).revision == 2


def test_an_edit_refuses_to_commit_over_one_that_came_between(dest):
    with pytest.raises(wds_tools.DataError, match="Another writer"), wds_tools.edit(dest) as slow:
        slow.drop(clips=["c0"])
        run("drop", dest, "--where", "clip == c1")
    assert ids(dest) == [0, *range(2, 12)]


def test_a_split_depends_on_groups_and_the_seed_and_not_on_the_order(tmp_path):
    def held_out(name, numbers, seed):
        dest = write(tmp_path / name, numbers)
        assert "still see" in run("split", dest, "val=0.2", "test=0.1", "--group-by", "film", "--seed", seed)
        return [sorted(ids(dest, split)) for split in ("val", "test")]

    val, test = held_out("a", range(30), 0)
    assert (len(val), len(test), len({number // 3 for number in val + test})) == (6, 3, 3)
    assert held_out("b", reversed(range(30)), 0) == [val, test] != held_out("c", range(30), 1)


def test_a_moved_clip_keeps_its_draws(dest):
    def starts(*splits):
        batches = [batch for split in splits for batch in in_order(dest, loaders.Windows(2), split=split)]
        return {batch["clip"][0]: batch["start"].item() for batch in batches}

    before = starts("train")
    run("split", dest, "val=0.5")
    assert starts("train", "val") == before and len(set(before.values())) > 1


def test_an_added_timed_tensor_with_other_spans_follows_the_window(dest, tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "poses", time_axis={"pose": 1}, span=3, shard_size="9kB") as writer:
        for number in reversed(range(14)):
            writer.write(f"c{number}", {"pose": -video(number)}, split="val" if number % 2 else "train")
    assert "Left out 2 clips" in run("add", dest, "--tensors", tmp_path / "poses")
    assert set(hashes(f"{dest}/added").values()) <= set(hashes(tmp_path / "poses").values())
    shutil.rmtree(tmp_path / "poses")
    for batch in loaders.Loader(loaders.ShardDataset(dest, loaders.Windows(3), batch_size=4), num_workers=2):
        same(batch["pose"], -batch["video"])
    run("drop", dest, "--tensors", "video")
    same(loaders.ShardDataset(dest, loaders.Windows(2)).fetch("c4", start=2)["pose"][0], -video(4)[:, 2:4])
    run("validate", dest, "--values")


def test_tensors_that_do_not_fit_are_refused(dest, tmp_path):
    def add(source, status=1):
        return refused(dest, "add", "--tensors", source, status=status)

    assert "no text for 1 clip, such as c11" in add(write_texts(tmp_path / "few", range(11)))
    assert "several clips with one id" in add(write_texts(tmp_path / "twice", [*range(12), 3]))
    assert "--replace" in add(write_texts(tmp_path / "same", name="video"), status=2)
    assert "one item for each of its steps" in refused(
        dest, "add", "--tensors", tmp_path / "same", "--replace", status=2
    )
    with wds_tools.DatasetWriter(tmp_path / "short", time_axis={"pose": 1}) as writer:
        for number in range(12):
            writer.write(f"c{number}", {"pose": video(number, 4 if number == 7 else 5)})
    assert "such as c7: 4 against 5" in add(tmp_path / "short")
    flip(f"{write_texts(tmp_path / 'damaged')}/train/000001.tar", 1600)
    assert "000001.tar is damaged" in add(tmp_path / "damaged")


def test_appended_clips_lack_what_was_added_until_it_is_topped_up(dest, tmp_path):
    with wds_tools.edit(dest) as change:
        change.add_tensors(write_texts(tmp_path / "texts"))
        change.add_columns({"film": [0, 4], "score": [1, 2]}, on="film")
        change.drop(clips=["c2"])
    write(dest, range(14), append=True)
    assert "text is missing from 2 clips" in run("validate", dest) and column(dest, "score")[-1] is None
    with pytest.raises((wds_tools.DataError, ValueError), match="text"):
        in_order(dest, batch_size=20)
    other = write_texts(tmp_path / "other", range(14), offset=50)
    assert "--replace" in refused(dest, "add", "--tensors", other, status=2)
    run("add", dest, "--tensors", write_texts(tmp_path / "rest", [12, 13]))
    assert [each["text"][0] for each in contents(dest).values()] == [0, 1, *range(3, 14)]
    run("add", dest, "--tensors", other, "--replace")
    assert [each["text"][0] for each in contents(dest).values()] == [50, 51, *range(53, 64)]


def test_convert_appends_after_edits_and_a_dropped_clip_stays_dropped(tmp_path):
    made = builders.rows(tmp_path, 4)
    dest = convert(made)
    with wds_tools.edit(dest) as change:
        change.drop(clips=["r1"])
        change.add_columns({"clip": ["r0"], "score": [1]})
    run("validate", dest, "--against", made.source)
    builders.rows(tmp_path, 2, first=4)
    assert "already has 4 clips" in run("convert", made.source, dest, "--append")
    assert ids(dest) == [0, 2, 3, 4, 5]
    run("revert", dest, 2)
    assert ids(dest) == [0, 2, 3]
    run("convert", made.source, dest, "--append")
    assert ids(dest) == [0, 2, 3, 4, 5] and wds_tools.validate(dest).ok
    assert "revision 3 (reverted)\n  Appended 2 clips to train." in run("log", dest)


def test_a_bad_value_is_no_longer_reported_once_its_clip_is_dropped(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in range(3):
            writer.write(f"c{number}", {"x": torch.tensor([1.0, float("nan") if number == 1 else 2.0])})
    assert "NaN" in run("validate", tmp_path / "d", "--values", status=1)
    run("drop", tmp_path / "d", "--where", "clip == c1")
    run("validate", tmp_path / "d", "--values")


def test_the_other_commands_know_edits(tmp_path, bucket):
    dest = write(f"{bucket}/d")
    run("copy", dest, tmp_path / "copy")
    with wds_tools.edit(dest) as change:
        change.add_tensors(write_texts(tmp_path / "texts"))
        change.add_columns({"clip": ["c3"], "<b>score": [7]})
        change.drop(clips=["c0"])
        change.split({"val": 0.3})
    want, copy = contents(dest), tmp_path / "copy"
    run("copy", dest, copy)
    before = hashes(copy)
    shutil.rmtree(copy / "index")
    run("index", copy)
    assert contents(copy) == want and hashes(copy) == before and len(want) == 11
    facts = json.loads(run("inspect", copy, "--json", "--html", tmp_path / "page.html"))
    assert [facts["splits"][name]["clips"] for name in ("train", "val")] == [8, 3] and facts["added_tensors"] == [
        "text"
    ]
    assert "<b>score" not in (tmp_path / "page.html").read_text()
    sample = json.loads(run("inspect", copy, "c3", "--json"))
    assert sample["meta"]["<b>score"] == 7 and list(sample["tensors"]) == ["video", "text"]
    assert len(read_tars(copy, "added/1")) == 12
    for path in ("added/1/000000.tar", "edits/000002.parquet"):
        flip(copy / path, 200)
        assert path in run("validate", copy, status=1)
    with pytest.raises(wds_tools.DataError, match="000002.parquet"):
        contents(copy)


def test_adopted_tars_take_columns_drops_and_splits(tmp_path):
    run("index", f"{write_texts(tmp_path / 't')}/train/*.tar", tmp_path / "adopted")
    keys = column(tmp_path / "adopted", "clip")
    with wds_tools.edit(tmp_path / "adopted") as change:
        change.add_columns({"clip": keys, "score": range(12)})
        change.drop(where=[("score", "<", 4)])
        change.split({"val": 0.25})
    found = [
        batch["safetensors"][0]["text"][0]
        for split in ("train", "val")
        for batch in in_order(tmp_path / "adopted", split=split)
    ]
    assert sorted(found) == list(range(4, 12)) and wds_tools.validate(tmp_path / "adopted").ok


def test_edits_and_appends_keep_a_readme_that_somebody_wrote(dest):
    with open(f"{dest}/README.md", "a") as card:
        card.write("Licence: ours")
    before = hashes(dest)["README.md"]
    run("split", dest, "val=0.5")
    write(dest, [20], append=True)
    assert hashes(dest)["README.md"] == before


def test_text_in_a_column_of_mixed_types_is_compared_as_text(dest):
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": ["c0", "c1", "c2"], "label": ["cat", "dog", 0]})
    assert ids(dest, where=[("label", "==", '"dog"')]) == [1]
    run("drop", dest, "--where", "label != cat")
    assert ids(dest)[:2] == [0, 3]


def test_a_revert_undoes_the_earlier_steps_of_its_block(dest):
    with wds_tools.edit(dest) as change:
        change.drop(clips=["c0"])
        change.revert(1)
    assert ids(dest) == list(range(12))


def test_a_file_that_names_its_clips_otherwise_is_told_the_way_out(rows, tmp_path):
    dest, scores = shutil.copytree(rows.dest, tmp_path / "dest"), tmp_path / "scores.csv"
    scores.write_text("file,score\nr1,0.1\n")
    assert re.search("begins with 'file,score'.* --on", run("add", dest, "--columns", scores, status=1))
    assert "--on THEIRS=OURS" in run("add", dest, "--columns", scores, "--on", "file", status=2)
    scores.write_text("clip,score\nr1,0.1\n")
    run("add", dest, "--columns", scores)
    assert "Dropped 1 clip where score < 0.3," in run("drop", dest, "--where", "score<0.3")
