import datetime as dt
import json
import math
import re
import subprocess
import tarfile

import builders
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import webdataset as wds
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from judges import copy_of, hashes, in_order, read_tars, run, same

import loaders
import wds_tools
from wds_tools.format.keys import Stems, make_key
from wds_tools.format.manifest import Manifest, TableInfo
from wds_tools.format.shard_writer import member_header
from wds_tools.format.tensors import DTYPES


def write(dest, metas, **options):
    with wds_tools.DatasetWriter(dest, **options) as writer:
        for number, meta in enumerate(metas):
            writer.write(number, {"x": torch.tensor([number])}, meta)
    return dest


@pytest.mark.parametrize("name", [dtype.name for dtype in DTYPES.values() if hasattr(torch, dtype.name)])
def test_every_dtype_keeps_every_bit(tmp_path, name):
    dtype = getattr(torch, name)
    bits = torch.arange(256 * dtype.itemsize) * 37 % (2 if dtype == torch.bool else 256)
    tensors = {"x": bits.to(torch.uint8).view(dtype).reshape(16, 16), "empty": torch.empty(0, 4, dtype=dtype)}
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis={"x": 0}, span=5) as writer:
        writer.write("a", tensors)
    same(in_order(tmp_path / "d")[0], {key: value[None] for key, value in tensors.items()})
    wds_tools.validate(tmp_path / "d")


def test_a_member_is_what_the_safetensors_library_writes(tmp_path):
    dtypes = [torch.bool, torch.float64, torch.bfloat16, torch.int32, torch.float8_e4m3fn, torch.uint8, torch.float32]
    tensors = {f"é{9 - i}": builders.noise(i, 3, 1, dtype=dtype) for i, dtype in enumerate(dtypes)}
    tensors |= {"scalar": torch.tensor(2.5), "strided": builders.noise(0, 4, 6).T[::2]}
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        writer.write("a", tensors)
    with tarfile.open(tmp_path / "d/train/000000.tar") as tar:
        member = tar.extractfile("a__000000-000001.safetensors").read()
    assert member == safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})


@given(st.lists(st.text(max_size=300) | st.sampled_from(["a.b", "a_b", "a", "__a__", "-a", "x" * 65, ""]), max_size=30))
def test_keys_are_safe_and_unique_whatever_the_ids(ids):
    stems = Stems()
    keys = [make_key(stems.claim(each), 0, 10**10 - 1) for each in ids + ids]
    assert len(set(keys)) == len(keys)
    assert all(re.fullmatch(r"[^-./\s][!-~]*", key) and not re.search("[./]", key) for key in keys)
    assert all(len(f"{key}.safetensors") <= 100 for key in keys)


def test_the_index_leads_to_the_bytes_as_the_docs_say(stream):
    manifest = json.loads((stream.dest / "dataset.json").read_text())
    for name, table in manifest["tables"].items():
        samples, shards = (
            read_tars(stream.dest, name),
            [(stream.dest / each["path"]).read_bytes() for each in table["shards"]],
        )
        assert [xxhash.xxh3_64_hexdigest(data) for data in shards] == [each["checksum"] for each in table["shards"]]
        index = pq.read_table(stream.dest / table["index"][0]["path"]).to_pylist()
        assert [row["key"] for row in index] == list(samples)
        for row in index:
            for tensor, value in samples[row["key"]]["safetensors"].items():
                data = shards[row["shard"]][row[f"offset:{tensor}"] :][: row[f"size:{tensor}"]]
                assert (data, xxhash.xxh3_64_intdigest(data)) == (builders.raw(value), row[f"checksum:{tensor}"])


def test_tar_and_stock_webdataset_read_the_shards(stream, tmp_path):
    shards, want = sorted(stream.dest.glob("train/*.tar")), read_tars(stream.dest)
    for shard in shards:
        assert not subprocess.run(["tar", "-xf", shard, "-C", tmp_path], check=True, capture_output=True).stderr
    assert sorted(path.stem for path in tmp_path.glob("*.safetensors")) == sorted(want)
    decoded = list(wds.WebDataset(list(map(str, shards)), shardshuffle=False).decode(loaders.decode))
    assert len(decoded) == len(want) and len(shards) > 1
    for sample in decoded:
        about = sample["json"]
        same(sample, want[sample["__key__"]])
        same(sample["safetensors"]["target"], stream.clips[about["clip"]]["target"][:, about["start"] : about["stop"]])


SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner)
)


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(metas=st.lists(st.dictionaries(st.sampled_from("xyz"), VALUES), min_size=1, max_size=4), small=st.booleans())
def test_any_json_metadata_comes_back_with_one_type_a_column(tmp_path_factory, metas, small):
    dest = write(tmp_path_factory.mktemp("meta") / "d", metas, shard_size=1 if small else "1MB")
    assert without_nulls(in_order(dest, batch_size=9)[0]["meta"]) == without_nulls(metas)
    stored = [sample["json"]["meta"] for sample in read_tars(dest).values()]
    assert all(list(meta) == list(stored[0]) for meta in stored)
    assert all(len({type(meta[name]) for meta in stored} - {type(None)}) <= 1 for name in stored[0])
    wds_tools.validate(dest, workers=1)


def test_nan_bytes_and_dates_are_strict_json_and_survive_a_lost_index(tmp_path):
    when = dt.datetime(2024, 2, 29, 1, 2, 3, 4)
    meta = {"scores": [1.0, math.inf, math.nan], "raw": b"\x00\xff", "day": when.date(), "at": when, "n": np.int8(3)}
    meta |= {"utc": when.replace(tzinfo=dt.timezone(dt.timedelta(hours=1))), "took": dt.timedelta(seconds=2)}
    dest = write(tmp_path / "d", [meta])
    (about,) = (sample["json"] for sample in read_tars(dest).values())
    same(about["meta"], {"scores": [1.0, None, None], "raw": "AP8=", "day": "2024-02-29", "took": 2_000_000})
    assert about["nonfinite"] == [[["scores", 1], "inf"], [["scores", 2], "nan"]]
    before = hashes(dest)
    (dest / "index/train.parquet").unlink()
    run("index", dest)
    (got,) = in_order(dest)[0]["meta"]
    assert str(got.pop("scores")) == str(meta.pop("scores")) and got == meta and hashes(dest) == before


def edit_manifest(dest, change):
    document = json.loads((dest / "dataset.json").read_text())
    change(document)
    (dest / "dataset.json").write_text(json.dumps(document))


def test_unknown_fields_are_ignored_and_a_newer_version_is_refused(rows, tmp_path):
    dest = copy_of(rows, tmp_path)
    edit_manifest(dest, lambda document: [each.update(later=1) for each in (document, document["tables"]["train"])])
    run("validate", dest)
    edit_manifest(dest, lambda document: document.update(format_version=4))
    with pytest.raises(wds_tools.DataError, match="format version 4.*Upgrade"):
        loaders.ShardDataset(dest)


@pytest.mark.parametrize("files", ["shards", "index"])
@pytest.mark.parametrize(
    "path", ["../outside.tar", "/tmp/outside.tar", "train/../../x.tar", "s3://b/x.tar", "notes.txt"]
)
def test_a_manifest_cannot_point_outside_its_dataset(rows, tmp_path, files, path):
    dest = copy_of(rows, tmp_path)
    edit_manifest(dest, lambda document: document["tables"]["train"][files][0].update(path=path))
    with pytest.raises(wds_tools.DataError, match="dataset.json is damaged.*path"):
        wds_tools.open_dataset(dest)


def test_a_member_of_8_gib_is_refused_before_it_is_written(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        with pytest.raises(wds_tools.DataError, match="'huge'.*8 GiB"):
            writer.write("huge", {"x": np.broadcast_to(np.uint8(0), (8 << 30,))})
        writer.write("small", {"x": np.arange(3, dtype=">i2")})
    same(in_order(tmp_path / "d")[0], {"clip": ["small"], "x": torch.tensor([[0, 1, 2]], dtype=torch.int16)})


def test_offsets_past_4_gib_are_read(tmp_path):
    filler, text = tarfile.TarInfo("a.bin"), tarfile.TarInfo("b.txt")
    filler.size, text.size = 4 << 30, 3
    with open(tmp_path / "big.tar", "wb") as file:
        file.write(filler.tobuf())
        file.seek(filler.size, 1)
        file.write(text.tobuf() + b"far".ljust(1536, b"\0"))
    run("index", tmp_path / "big.tar", tmp_path / "d")
    assert loaders.ShardDataset(tmp_path / "d").fetch("b")["txt"] == ["far"]


def test_a_manifest_with_an_empty_table_is_refused(tmp_path):
    empty = Manifest(layout="arrow-rows", tables={"train": TableInfo()})
    (tmp_path / "dataset.json").write_bytes(empty.encode())
    with pytest.raises(wds_tools.DataError, match="the index of train is missing"):
        wds_tools.open_dataset(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("a.json", 0), ("~" * 100, (8 << 30) - 1), ("c0__000000-000002.wav", 513)])
def test_a_members_header_is_the_one_that_tarfile_writes(name, size):
    member = tarfile.TarInfo(name)
    member.size, member.mode = size, 0o644
    assert member_header(name, size) == member.tobuf(tarfile.USTAR_FORMAT, "ascii")
