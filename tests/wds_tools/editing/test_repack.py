import json

import builders
import pytest
import torch
from judges import flip_tensor, hashes, in_order, read_tars, run, same_batches
from small_datasets import contents, ids, write, write_texts

import loaders
import wds_tools


def version(dest):
    return json.loads((dest / "dataset.json").read_text())["format_version"]


def test_every_layout_comes_through_byte_for_byte(tmp_path):
    for name, (source, options) in builders.every_layout(tmp_path).items():
        wds_tools.convert(source, tmp_path / name, workers=1, **options)
        wds_tools.repack(tmp_path / name, tmp_path / f"{name}2", workers=1)
        assert hashes(tmp_path / f"{name}2", "*.tar") == hashes(tmp_path / name, "*.tar"), name


def test_every_layout_merges_with_a_copy_of_itself_and_keeps_its_batches(tmp_path):
    for name, (source, options) in builders.every_layout(tmp_path).items():
        one, two, both = (tmp_path / f"{name}{suffix}" for suffix in "123")
        for dest in (one, two):
            wds_tools.convert(source, dest, workers=1, **options)
        assert "more than one of the datasets" in run("repack", one, two, both, "--workers", 1)
        recipe = loaders.AudioText(tokenizer=lambda text: [1]) if name == "audio-manifest" else None
        want = in_order(one, recipe)
        got = in_order(both, recipe)
        assert len(got) == 2 * len(want)
        for table in one.glob("shared/*"):
            assert hashes(both / "shared" / table.name) == hashes(table), name
        same_batches(got[: len(want)], want)


def test_edits_are_baked_into_plain_tars(tmp_path):
    dest = write(tmp_path / "d")
    with wds_tools.edit(dest) as change:
        change.add_tensors(write_texts(tmp_path / "texts"))
        change.add_columns({"film": [0, 1, 2], "score": [0.5, 1.5, 2.5]}, on="film")
        change.drop(clips=["c4"], columns=["film"])
        change.split({"val": 0.3})
    run("repack", dest, tmp_path / "out", "--span", 5, "--shard-size", "10kB", "--workers", 2)
    assert contents(tmp_path / "out") == contents(dest) and version(tmp_path / "out") == 1
    held_out = read_tars(tmp_path / "out", "val").values()
    assert [int(each["safetensors"]["text"][0]) for each in held_out] == ids(dest, "val")


def test_a_shuffle_follows_its_seed_and_parts_give_the_same_tars(tmp_path):
    dest = write(tmp_path / "d", range(20))
    run("repack", dest, tmp_path / "a", "--shuffle", 0)
    run("repack", dest, tmp_path / "b", "--shuffle", 1)
    for part in ("0/2", "1/2"):
        run("repack", dest, tmp_path / "c", "--shuffle", 0, "--part", part)
    run("commit", tmp_path / "c")
    assert hashes(tmp_path / "a") == hashes(tmp_path / "c")
    assert ids(tmp_path / "b") != ids(tmp_path / "a") != sorted(ids(tmp_path / "a")) == list(range(20))


def prompted(dest, numbers, ranks=1, **options):
    for rank in range(ranks):
        with wds_tools.DatasetWriter(dest, rank=rank, world_size=ranks, **options) as writer:
            null = writer.share("prompts", {"emb": torch.zeros(2)})
            for number in numbers[rank::ranks]:
                own = writer.share("prompts", {"emb": torch.full((2,), float(number))})
                writer.write(f"c{number}", {"x": torch.ones(1)}, {"prompts": [own, null]})
    return dest


def prompts_of(dest):
    table = loaders.ShardDataset(dest).shared("prompts")
    batches = in_order(dest)
    found = {each["clip"][0]: [int(table[row]["emb"][0]) for row in each["meta"][0]["prompts"]] for each in batches}
    return found, len(table)


def test_shared_rows_are_renumbered_merged_and_left_out_with_their_clips(tmp_path):
    declared = {"references": {"prompts": "prompts"}}
    one, two = prompted(tmp_path / "a", [1, 2, 3, 4], 3, **declared), prompted(tmp_path / "b", [5, 6], **declared)
    assert version(one) == 2
    wds_tools.repack([one, two], tmp_path / "out", where=[("clip", "!=", "c2")])
    assert prompts_of(tmp_path / "out") == ({f"c{n}": [n, 0] for n in (1, 3, 4, 5, 6)}, 6)
    assert version(tmp_path / "out") == 1 and wds_tools.validate(tmp_path / "out").ok


def test_rows_that_nothing_is_declared_to_refer_to_keep_their_numbers(tmp_path):
    one, two = prompted(tmp_path / "a", [1, 2], 3), prompted(tmp_path / "b", [5, 6])
    wds_tools.repack(one, tmp_path / "out")
    assert prompts_of(tmp_path / "out") == prompts_of(one) and version(tmp_path / "out") == 1
    assert "references=" in run("repack", one, two, tmp_path / "both", status=1)


def test_what_disagrees_or_is_damaged_is_refused(tmp_path, rows):
    dest, out = write(tmp_path / "d"), tmp_path / "out"
    assert "different layouts" in run("repack", dest, rows.dest, out, status=1)
    assert "only one has text" in run("repack", dest, write_texts(tmp_path / "t"), out, status=1)
    assert "disagree on video" in run("repack", dest, write_texts(tmp_path / "v", name="video"), out, status=1)
    with wds_tools.edit(write(tmp_path / "e")) as change:
        change.add_columns({"clip": ["c0"], "film": ["one"]}, replace=True)
    assert "column film" in run("repack", dest, tmp_path / "e", out, status=1)
    assert "only once" in run("repack", dest, dest, out, status=2)
    assert "is an input" in run("repack", dest, dest, "--overwrite", status=2)
    assert "No clip matches" in run("repack", dest, out, "--where", "film > 9", status=2) and not out.exists()
    key = flip_tensor(f"{dest}/train/000000.tar")
    assert key in run("repack", dest, out, status=1)
    with pytest.raises(wds_tools.DataError, match="no dataset"):
        wds_tools.open_dataset(out)
    assert "Skipped 1" in run("repack", dest, out, "--skip-bad") and ids(out) == list(range(1, 12))


def test_a_dropped_references_name_can_be_used_for_something_else(tmp_path):
    dest = prompted(tmp_path / "a", [1, 2], references={"prompts": "prompts"})
    with wds_tools.edit(dest) as change:
        change.drop(columns=["prompts"])
        change.add_columns({"clip": ["c1"], "prompts": [77]})
    wds_tools.repack(dest, tmp_path / "out")
    assert contents(tmp_path / "out")["c1"]["prompts"] == 77


def test_shared_tables_with_other_tensors_are_not_merged(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "b", references={"prompts": "prompts"}) as writer:
        writer.write("c9", {"x": torch.ones(1)}, {"prompts": [writer.share("prompts", {"t5": torch.ones(2)})]})
    one = prompted(tmp_path / "a", [1], references={"prompts": "prompts"})
    assert "emb in shared/prompts" in run("repack", one, tmp_path / "b", tmp_path / "out", status=1)


def test_appends_to_a_repacked_dataset_know_its_added_time_axes(tmp_path):
    dest = write(tmp_path / "d", [0])
    with wds_tools.DatasetWriter(tmp_path / "poses", time_axis={"pose": 1}) as writer:
        writer.write("c0", {"pose": torch.ones(2, 5)})
    run("add", dest, "--tensors", tmp_path / "poses")
    run("repack", dest, tmp_path / "out")
    with wds_tools.DatasetWriter(tmp_path / "out", append=True) as writer:
        writer.write("c1", {"video": torch.ones(2, 7), "pose": torch.ones(2, 7)})
    assert in_order(tmp_path / "out", loaders.Windows(3), batch_size=2)[0]["pose"].shape == (2, 2, 3)
