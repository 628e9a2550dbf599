import json
import os

import builders
import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from builders import noise
from judges import convert, hashes, in_order, run, same, stack

import loaders
import wds_tools


def expected(rows, length=512):
    texts = [row["text_embedding"] for row in rows]
    return {
        "clip": [row["id"] for row in rows],
        "vae_latent": torch.stack([row["vae_latent"] for row in rows]),
        "text_embedding": stack(texts, length),
        "text_attention_mask": stack([torch.ones(len(text)) for text in texts], length),
        "info_list": [{"id": r["id"], "caption": r["caption"], "fps": r["fps"], "prompt": r["caption"]} for r in rows],
    }


@pytest.mark.parametrize("length", [512, 3, None])
def test_text_is_padded_or_cut(rows, length):
    for number, batch in enumerate(in_order(rows.dest, loaders.TensorRows(length), batch_size=4)):
        same(batch, expected(rows.rows[4 * number :][:4], length))


def write_ipc(path, table, form, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with getattr(pa.ipc, f"new_{form}")(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 2)


WRITERS = {
    "row groups": lambda folder, table: pq.write_table(table, folder / "a.parquet", row_group_size=2),
    "ipc file": lambda folder, table: write_ipc(folder / "a.feather", table, "file", compression="zstd"),
    "ipc stream": lambda folder, table: write_ipc(folder / "a.arrow", table, "stream"),
    "lance": lambda folder, table: lance.write_dataset(table, folder / "a.lance", max_rows_per_file=3),
    "lance itself": lambda folder, table: lance.write_dataset(table, folder, max_rows_per_file=3),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_container_gives_the_same_rows(tmp_path, form):
    made, source = [builders.row(i) for i in range(7)], tmp_path / "s"
    source.mkdir()
    WRITERS[form](source, pa.Table.from_pylist(list(map(builders.cells, made))))
    for clutter in ("._a.parquet", ".DS_Store", "b.parquet.tmp", "cache.pkl"):
        (source / clutter).write_text("clutter")
    run("convert", source, tmp_path / "d", "--workers", 2, "--shard-size", "6kB")
    same(in_order(tmp_path / "d", batch_size=7)[0], expected(made))


@pytest.mark.parametrize("form", ["row groups", "ipc file", "ipc stream"])
@pytest.mark.parametrize("lost", [8, 900])
def test_a_cut_off_file_is_named(tmp_path, form, lost):
    (tmp_path / "s").mkdir()
    WRITERS[form](tmp_path / "s", pa.Table.from_pylist([builders.cells(builders.row(i)) for i in range(4)]))
    (path,) = (tmp_path / "s").iterdir()
    os.truncate(path, path.stat().st_size - lost)
    assert f"{path.name}: it is cut off" in run("convert", path.parent, tmp_path / "d", status=1)
    assert not (tmp_path / "d").exists()


def test_save_to_disk_folders_follow_their_state_and_give_splits(tmp_path):
    for split, names in {"train": ["z", "a"], "validation": ["v"], "test": ["t"]}.items():
        for name in [*names, "cache-1"]:
            write_ipc(
                tmp_path / "s" / split / f"{name}.arrow", pa.table({"id": [name], "x": [[[1, 2], [3, 4]]]}), "stream"
            )
        state = {"_data_files": [{"filename": f"{name}.arrow"} for name in names]}
        (tmp_path / "s" / split / "state.json").write_text(json.dumps(state))
    run("convert", tmp_path / "s", tmp_path / "d")
    dataset = wds_tools.open_dataset(tmp_path / "d")
    assert {name: dataset.clips(name)["clip"].to_pylist() for name in dataset.splits} == {
        "train": ["z", "a"],
        "val": ["v"],
        "test": ["t"],
    }
    same(in_order(tmp_path / "d")[0]["x"], torch.tensor([[[1, 2], [3, 4]]]))


def test_a_ragged_list_is_refused_until_it_is_called_metadata(tmp_path):
    table = pa.table({"words": [[[1.0]], [[1.0], [2.0, 3.0]]], "mask": [[True], [False, True]]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert "row 1: words is ragged" in run("convert", tmp_path / "a.parquet", tmp_path / "d", status=1)
    run("convert", tmp_path / "a.parquet", tmp_path / "d", "--metadata", "words")
    (batch,) = in_order(tmp_path / "d", loaders.TensorRows(pad="mask"), batch_size=2)
    same(
        batch,
        {"mask": torch.tensor([[True, False], [False, True]]), "mask_length": torch.tensor([1, 2]), "clip": ["0", "1"]},
    )
    assert batch["info_list"] == table.select(["words"]).to_pylist()


def test_absent_and_empty_tensors(tmp_path):
    seconds = [..., torch.empty(0, 6), noise(1, 2, 6, dtype=torch.bfloat16), ..., ..., ...]
    made = builders.rows(tmp_path, 6, change=lambda i: {"text_embedding_2": seconds[i], "pil_image": ...})
    first, second = in_order(convert(made), loaders.TensorRows(4), batch_size=3)
    same(first["text_embedding_2"], stack([seconds[2][:0], seconds[2][:0], seconds[2]], 4))
    assert first["text_attention_mask_2"].sum(1).tolist() == [0, 0, 2] and "text_embedding_2" not in second
    same(second["pil_image"], torch.empty(3, 0, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"vae_latent": noise(0, 2, 3, 4, 5)}, ValueError, r"r0 but float32 \[2, 3, 4, 5\] in clip r1.*bucket=True"),
        ({"vae_latent": noise(0, 2, 3, 4, 4).half()}, ValueError, "float16"),
        ({"vae_latent": ...}, ValueError, "absent in clip r1"),
        ({"text_embedding": ...}, wds_tools.DataError, "r1 has no text_embedding"),
    ],
)
def test_rows_that_cannot_share_a_batch_are_named(tmp_path, change, error, message):
    dest = convert(builders.rows(tmp_path, 3, change=lambda i: change if i == 1 else {}))
    with pytest.raises(error, match=message):
        in_order(dest, batch_size=3)


def test_bytes_that_disagree_with_the_shape_say_what_to_do(tmp_path):
    made = builders.rows(tmp_path, change=lambda i: {"vae_latent_dtype": "double"} if i == 4 else {})
    output = run("convert", made.source, tmp_path / "d", status=1)
    assert "0003.parquet, row 1: vae_latent has 384 bytes" in output and "Is it float32?" in output
    assert "--skip-bad" in output and not (tmp_path / "d/dataset.json").exists()


def test_dropout_zeroes_the_embedding_and_keeps_its_mask(rows):
    dataset, dropped = (
        loaders.ShardDataset(rows.dest, loaders.TensorRows(6, cfg_rate=0.5), batch_size=21, shuffle=False),
        set(),
    )
    for epoch in range(3):
        dataset.set_epoch(epoch)
        (batch,), want = dataset, expected(rows.rows, 6)
        want["text_embedding"][batch["cfg_dropped"]] = 0
        same(batch, want)
        dropped.add(tuple(batch["cfg_dropped"].tolist()))
    assert len(dropped) == 3


def test_a_time_axis_pads_across_stored_spans(tmp_path):
    made = builders.rows(tmp_path, 4, change=lambda i: {"vae_latent": noise(i, 2, 2 + i, 3), "clip": noise(i, 2)})
    dest = convert(made, time_axis=["vae_latent=1"], span=2)
    (batch,) = in_order(dest, loaders.TensorRows(pad=["vae_latent"]), batch_size=4)
    same(batch["vae_latent"], stack([row["vae_latent"] for row in made.rows], axis=1))
    same(batch, {"vae_latent_length": torch.arange(2, 6), "clip_": torch.stack([row["clip"] for row in made.rows])})
    assert "no clip has" in run("convert", made.source, tmp_path / "e", "--time-axis", "typo=1", status=2)


def test_a_repeated_id_is_fetched_by_its_key(tmp_path):
    made = builders.rows(tmp_path, 3, change=lambda i: {"id": "same.id"})
    dataset = loaders.ShardDataset(convert(made))
    with pytest.raises(ValueError, match="3 clips have the id"):
        dataset.fetch("same.id")
    for row, key in zip(made.rows, dataset.examples()["key"].to_pylist(), strict=True):
        same(dataset.fetch(key), expected([row]))


def test_a_text_over_the_limit_is_refused_before_training(rows):
    with pytest.raises(wds_tools.DataError, match="r4 has 5 tokens.*max_text_length of 4"):
        loaders.ShardDataset(rows.dest, loaders.TensorRows(None, max_text_length=4))


def test_a_converted_datasets_index_is_never_taken_for_rows(tmp_path):
    made = builders.rows(tmp_path, 3)
    dest = convert(made)
    assert "already a dataset" in run("convert", dest, tmp_path / "again", status=2)
    want = hashes(dest)
    dest.rename(made.source / "earlier")
    assert hashes(convert(made)) == want
