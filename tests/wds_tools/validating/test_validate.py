import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile

import builders
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import xxhash
from judges import REPOSITORY, convert, copy_of, flip, flip_tensor, hashes, in_order, keys, read_tars, run, same

import loaders
import wds_tools


def faults(target, *options, status=1, kind="errors"):
    return json.loads(run("validate", target, "--json", "--workers", 1, *options, status=status))[kind]


def test_every_layout_passes_every_check(tmp_path):
    for layout, (source, options) in builders.every_layout(tmp_path).items():
        wds_tools.convert(source, tmp_path / layout, workers=1, **options)
        report = wds_tools.validate(tmp_path / layout, values=True, against=source)
        tables = {path.parent.relative_to(tmp_path / layout) for path in (tmp_path / layout).rglob("*.tar")}
        assert report.ok and report.samples == sum(len(read_tars(tmp_path / layout, table)) for table in tables)


def test_every_cut_and_a_flip_in_every_block_is_caught(tmp_path):
    dest = convert(builders.rows(tmp_path, 3))
    shard = dest / "train/000000.tar"
    whole = shard.read_bytes()
    for offset in range(0, len(whole), 512):
        shard.write_bytes(whole[:offset])
        assert all(
            faults(*arguments)[0]["shard"].endswith("000000.tar") for arguments in ([dest], [dest, "--quick"], [shard])
        )
        shard.write_bytes(whole)
        flip(shard, offset + offset // 512 * 37 % 512)
        assert {fault["shard"] for fault in faults(dest)} == {"train/000000.tar"}
    assert len(whole) > 8 * 512


def test_every_fault_is_reported_with_its_shard_key_and_remedy(rows, tmp_path):
    dest = copy_of(rows, tmp_path)
    shards = sorted(dest.glob("train/*.tar"))
    key = flip_tensor(shards[0], 1)
    assert run("validate", dest, "--quick").startswith("OK")
    shards[1].unlink()
    shutil.copy(shards[3], shards[2])
    shutil.copy(shards[3], dest / "train/000099.tar")
    found = faults(dest)
    for shard, problem in [(0, "vae_latent fails its checksum"), (1, "does not exist"), (2, "swapped"), (99, "extra")]:
        assert any(fault["shard"] == f"train/{shard:06d}.tar" and problem in fault["problem"] for fault in found)
    assert next(fault for fault in found if fault["key"] == key)["remedy"]
    with pytest.raises(wds_tools.DataError, match=key) as error:
        wds_tools.validate(dest)
    assert len(error.value.report.errors) == len(found) == 5


def forge_index(dest, table, column, row, value):
    """Change a cell, and the manifest's checksum with it, as a faulty writer would have."""
    manifest = json.loads((dest / "dataset.json").read_text())
    (entry,) = manifest["tables"][table]["index"]
    index = pq.read_table(dest / entry["path"])
    cells = index.to_pylist()
    cells[row][column] = value(cells) if callable(value) else value
    pq.write_table(pa.Table.from_pylist(cells, index.schema), dest / entry["path"])
    data = (dest / entry["path"]).read_bytes()
    entry.update(size=len(data), checksum=xxhash.xxh3_64_hexdigest(data))
    (dest / "dataset.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "column, row, value, options, message",
    [
        ("start", 2, 11, ["--quick"], "a gap"),
        ("start", 2, 9, ["--quick"], "an overlap"),
        ("key", 2, lambda cells: cells[0]["key"], ["--quick"], "key is repeated"),
        ("meta:start_frame_rows", 0, [0, 999], ["--quick"], "row 999 of shared/start_frames"),
        ("offset:duv", 1, 512, [], "duv is not the tensor that the index describes"),
        ("meta:chunks", 0, 77, [], "not what the index says"),
    ],
)
def test_a_wrong_index_is_found_and_rebuilt(stream, tmp_path, column, row, value, options, message):
    dest = copy_of(stream, tmp_path)
    forge_index(dest, "train", column, row, value)
    assert message in run("validate", dest, *options, status=1)
    run("index", dest, dest)
    assert hashes(dest) == hashes(stream.dest)


def test_a_damaged_index_is_named_and_damaged_shards_are_not_indexed(rows, tmp_path):
    dest = copy_of(rows, tmp_path)
    flip(dest / "index/train.parquet", 99)
    with pytest.raises(wds_tools.DataError, match="train.parquet is damaged.*shardify index"):
        loaders.ShardDataset(dest)
    flip_tensor(dest / "train/000001.tar")
    assert len(faults(dest)) == 2 and "damaged shards" in run("index", dest, status=1)


def test_a_clip_in_two_splits_is_an_error_and_a_mere_namesake_a_warning(tmp_path):
    for name, change in (("leak", {}), ("namesake", {"vae_latent": torch.ones(2)})):
        builders.write_rows(tmp_path / name / "train/a.parquet", [builders.row(0), builders.row(1)])
        builders.write_rows(tmp_path / name / "val/a.parquet", [builders.row(1) | change])
        run("convert", tmp_path / name, tmp_path / f"{name}.d")
    assert "clip r1 is in two splits" in faults(tmp_path / "leak.d")[0]["problem"]
    assert "both have the ids r1" in faults(tmp_path / "namesake.d", status=0, kind="warnings")[0]["problem"]


FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_values_agrees_with_torch_on_nan_and_inf(tmp_path, dtype):
    every = torch.randint(256, (1 << 21,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).view(dtype)
    extremes = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=torch.float64).to(dtype)
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for name, tensor in {"bad": every, "zero": torch.zeros(9).to(dtype), "fine": extremes}.items():
            writer.write(name, {"x": tensor, "mask": torch.zeros(3, dtype=torch.bool)})
    bad, zero = faults(tmp_path / "d", "--values")
    nans, infinities = every.double().isnan().sum(), every.double().isinf().sum()
    assert f"has {nans:,} NaN{f' and {infinities:,} Inf' if infinities else ''} among" in bad["problem"]
    assert zero["key"].startswith("zero") and zero["problem"] == "x is all zero"


def test_a_stale_resolution_is_a_warning(tmp_path):
    dest = convert(
        builders.rows(tmp_path, 12, change=lambda i: {"vae_latent": builders.noise(0, 2, 3, 4, 8)} if i == 7 else {})
    )
    (warning,) = faults(dest, "--values", status=0, kind="warnings")
    assert warning["key"].startswith("r7") and "[2, 3, 4, 8]" in warning["problem"]


@pytest.mark.parametrize(
    "count, change", [(3, {"vae_latent": torch.ones(2, 3, 4, 4)}), (3, {"caption": "new"}), (4, {}), (2, {})]
)
def test_against_finds_any_difference_from_the_source(tmp_path, count, change):
    dest = convert(builders.rows(tmp_path, 3))
    other = builders.rows(tmp_path / "other", count, change=lambda i: change if i == 2 else {})
    (fault,) = faults(dest, "--against", other.source)
    assert (fault["key"] or fault["problem"]).count("r3" if count == 4 else "r2") == 1


def test_validating_imports_no_torch(rows):
    code = "import shardify, sys; status = shardify.main(sys.argv[1:]); sys.exit(status or 'torch' in sys.modules)"
    arguments = ["validate", rows.dest, "--values", "--against", rows.source, "--workers", "1"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=REPOSITORY, check=True, timeout=60)


def pack(path, members, form=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=form) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.type = (len(data), tarfile.REGTYPE) if isinstance(data, bytes) else (0, data[0])
            tar.addfile(member, io.BytesIO(data) if member.size else None)
    return path


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


TENSORS = safetensors.torch.save({"x": torch.ones(2, 2)})


def sample(key):
    return [
        (f"{key}.json", b'{"a": 1}'),
        (f"{key}.safetensors", TENSORS),
        (f"{key}.left.npy", npy(np.arange(3))),
        (f"{key}.right.npy", npy([1])),
    ]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_sound_tars_of_every_form_pass_and_are_adopted(tmp_path, form):
    names = [f"./v1.0/{'é' * 60}/{number}" for number in range(4)]
    (tmp_path / "tars").mkdir()
    for number in range(2):
        pack(
            tmp_path / f"tars/s-{number}.tar",
            [("v1.0", [tarfile.DIRTYPE]), *sample(names[number]), *sample(names[number + 2])],
            form,
        )
    data = (tmp_path / "tars/s-0.tar").read_bytes()
    (tmp_path / "s.tar.gz").write_bytes(gzip.compress(data[:999]) + gzip.compress(data[999:]))
    for target, count in [("tars", 4), ("tars/*.tar", 4), ("tars/s-{0..1}.tar", 4), ("s.tar.gz", 2)]:
        report = wds_tools.validate(tmp_path / target, values=True)
        assert (report.samples, report.faults) == (count, [])
    assert "gunzip" in run("index", tmp_path / "s.tar.gz", tmp_path / "d", status=1)
    os.truncate(tmp_path / "s.tar.gz", (tmp_path / "s.tar.gz").stat().st_size - 3)
    assert "gzip stream is cut off" in run("validate", tmp_path / "s.tar.gz", status=1)

    run("index", tmp_path / "tars/s-{0..1}.tar", tmp_path / "tars/index")
    dest = (tmp_path / "tars").rename(tmp_path / "moved") / "index"
    assert sorted(keys(loaders.Loader(loaders.ShardDataset(dest, batch_size=3), num_workers=2))) == names
    batch = loaders.ShardDataset(dest).fetch(names[3])
    same(batch["safetensors"][0], {"x": torch.ones(2, 2)})
    assert batch["json"] == [{"a": 1}] and batch["left.npy"][0].tolist() == [0, 1, 2]
    flip(dest.parent / "s-1.tar", data.index(TENSORS) + len(TENSORS) - 1)
    assert faults(dest)[0]["shard"] == "../s-1.tar"
    with pytest.raises(wds_tools.DataError, match="checksum"):
        in_order(dest)


@pytest.mark.parametrize(
    "members, message",
    [
        ([("a.txt", b""), ("b.txt", b""), ("a.cls", b"")], "a.cls lies apart"),
        ([("a.txt", b""), ("a.TXT", b"")], "key is repeated"),
        ([("c_1.5-3.0.txt", b""), ("c_1.7-4.0.txt", b"")], "merged different samples"),
        ([("a.txt", b""), ("b.txt", b""), ("my.cat.txt", b""), ("my.dog.txt", b"")], "merged different samples"),
        ([("._a.txt", b""), ("a.txt", b"")], "macOS"),
        ([("a.txt", [tarfile.SYMTYPE])], "not a plain file"),
        ([("a.json", b"{")], "not valid JSON"),
        ([("a.json", b"[" * 100_000)], "not valid JSON"),
        ([("a.safetensors", TENSORS[:-1])], "is cut off"),
        ([("a.safetensors", b"\xff" * 9)], "header claims"),
        ([("a.safetensors", TENSORS.replace(b"F32", b"F16"))], "has 16 bytes, but float16 [2, 2] needs 8"),
        ([("a.npy", npy(np.arange(3))[:-1])], "do not fit shape [3]"),
        ([("a.npy", b"text")], "npy header"),
    ],
)
def test_a_fault_in_anyones_tar_is_named(tmp_path, members, message):
    assert any(message in fault["problem"] for fault in faults(pack(tmp_path / "a.tar", members)))


def test_faults_between_and_around_samples(tmp_path):
    data = pack(tmp_path / "a.tar", [*sample("a"), *sample("b"), ("c\x1b.json", b"1")]).read_bytes()
    assert "key c\\x1b: uneven fields" in run("validate", tmp_path / "a.tar")
    pack(tmp_path / "b.tar", sample("b"))
    assert "a.tar has it too" in faults(tmp_path / "*.tar")[0]["problem"]
    flip(tmp_path / "a.tar", 1024 + 3)
    assert "header at byte 1,024 is damaged" in faults(tmp_path / "a.tar")[0]["problem"]
    assert "cannot be adopted" in run("index", tmp_path / "a.tar", tmp_path / "d", status=1)
    (tmp_path / "a.tar").write_bytes(data + data)
    assert "after the end marker" in faults(tmp_path / "a.tar")[0]["problem"]
    assert "No file matches" in run("validate", tmp_path / "z*.tar", status=1)


def test_nothing_in_a_tar_is_unpickled(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps(Makes())
    members = [(f"a.{kind}", data) for kind in ("pkl", "pyd", "pth")] + [("a.pickle.gz", gzip.compress(data))]
    pack(tmp_path / "a.tar", [*members, ("b.npy", npy(np.array([Makes()])))])
    assert "pickled objects" in run("validate", tmp_path / "a.tar", "--values")
    run("index", tmp_path / "a.tar", tmp_path / "d")
    dataset = loaders.ShardDataset(tmp_path / "d")
    same(dataset.fetch("a"), {"pkl": [data], "pth": [data], "pickle.gz": [data], "npy": [None]})
    assert dataset.fetch("b")["npy"] == [npy(np.array([Makes()]))]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "members",
    [
        [f"{key}.{number}.jpg" for key, count in zip("abcd", (1, 1, 3, 2), strict=True) for number in range(count)],
        ["a.json", "a.front.jpg", "b.json", "b.0.jpg", "b.1.jpg", "c.json", "c.jpg", "d.json", "d.x.png", "d.y.png"],
    ],
)
def test_samples_with_different_numbers_of_images_are_sound(tmp_path, members):
    pack(tmp_path / "a.tar", [(name, b"{}") for name in members])
    assert "merged" not in run("validate", tmp_path / "a.tar")


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    "extension, data, want",
    [
        ("cls", b"7\n", 7),
        ("cls", b"heron", "heron"),
        ("id", b"\xff", b"\xff"),
        ("txt", b"caf\xe9", b"caf\xe9"),
        ("json", b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ("json.gz", gzip.compress(b"[1]", mtime=0), [1]),
        ("mp", b"\xc1", b"\xc1"),
        ("npz", npz(a=np.array([{}])), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tar_that_validates_also_loads(tmp_path, extension, data, want):
    pack(tmp_path / "a.tar", [(f"a.{extension}", data)])
    run("index", tmp_path / "a.tar", tmp_path / "d")
    dataset = loaders.ShardDataset(tmp_path / "d")
    assert dataset.fetch("a")[extension] == [data if want is None else want]
    assert next(iter(dataset.decode()))[extension] == dataset.fetch("a")[extension]


@pytest.mark.parametrize(
    "extension, data",
    [
        ("json.gz", gzip.compress(b"[1]", mtime=0)[:-5]),
        ("json.gz", gzip.compress(b"[1", mtime=0)),
        ("npy.gz", gzip.compress(b"\x93NUMPY", mtime=0)),
        ("npz", npz(a=np.ones(9))[:-30]),
        ("jsn", b"{"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_member_that_would_not_load_is_an_error(tmp_path, extension, data):
    pack(tmp_path / "a.tar", [(f"a.{extension}", data)])
    assert f"a.{extension} is broken" in run("validate", tmp_path / "a.tar", status=1)
