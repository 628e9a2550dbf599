"""Running the command, and judging results without the product's own readers."""

import contextlib
import gc
import hashlib
import io
import json
import shutil
import sys
import tarfile
import time
from pathlib import Path

import safetensors.torch
import torch
from builders import raw

import loaders
import shardify
import wds_tools
from benchmarks.servers import s3_client

REPOSITORY = Path(__file__).parents[2]
COMMAND = [sys.executable, str(REPOSITORY / "shardify.py")]


def run(*arguments, status=0):
    """All that the command printed. An exception that escapes it fails the test, as a traceback would."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            got = shardify.main([str(each) for each in arguments])
        except SystemExit as stop:
            got = stop.code
    assert got == status, output.getvalue()
    return output.getvalue()


def convert(made, name="dest", **options):
    wds_tools.convert(made.source, made.root / name, **{"workers": 1, **options})
    return made.root / name


def copy_of(made, tmp_path):
    return shutil.copytree(made.dest, tmp_path / "copy")


def same(got, want):
    """Equal in type, shape and every bit. A dict may have more keys than `want`."""
    if isinstance(want, dict):
        for name, value in want.items():
            assert name in got, name
            same(got[name], value)
    elif isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert raw(got) == raw(want)
    elif isinstance(want, list) and want and isinstance(want[0], torch.Tensor):
        for one, other in zip(got, want, strict=True):
            same(one, other)
    else:
        assert got == want


def same_batches(got, want):
    got, want = list(got), list(want)
    assert len(got) == len(want) > 0
    for one, other in zip(got, want, strict=True):
        assert one.keys() == other.keys()
        same(one, other)


def hold(batches, wanted):
    """Each batch has what is wanted of it, and may have more."""
    for batch, want in zip(batches, wanted, strict=True):
        same(batch, want)


def stack(tensors, length=None, axis=0, fill=0):
    length = max(each.shape[axis] for each in tensors) if length is None else length
    out = torch.full((len(tensors), length, *tensors[0].movedim(axis, 0).shape[1:]), fill, dtype=tensors[0].dtype)
    for place, each in zip(out, tensors, strict=True):
        place[: each.shape[axis]] = each.movedim(axis, 0)[:length]
    return out.movedim(1, axis % tensors[0].ndim + 1)


def keys(batches):
    return [
        key
        for batch in batches
        for key, filler in zip(batch["__key__"], batch["__filler__"], strict=True)
        if not filler
    ]


def in_order(dest, recipe=None, **options):
    return list(loaders.ShardDataset(dest, recipe, **{"shuffle": False, **options}))


def read_tars(dest, table="train"):
    """Each sample's JSON and tensors by key, through tarfile and safetensors."""
    found = {}
    for shard in sorted(Path(dest, table).glob("*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, kind = member.name.split(".")
                parse = {"json": json.loads, "safetensors": safetensors.torch.load}.get(kind, bytes)
                found.setdefault(key, {})[kind] = parse(tar.extractfile(member).read())
    return found


def hashes(folder, pattern="*"):
    paths = [path for path in sorted(Path(folder).rglob(pattern)) if path.is_file()]
    assert paths
    return {str(path.relative_to(folder)): hashlib.md5(path.read_bytes()).hexdigest() for path in paths}


def upload(folder, url, endpoint):
    bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
    client = s3_client(endpoint)
    for path in filter(Path.is_file, folder.rglob("*")):
        client.upload_file(str(path), bucket, f"{prefix}{path.relative_to(folder)}")
    return url


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def flip_tensor(shard, number=0):
    """Damage the first tensor of a sample, and return the sample's key."""
    with tarfile.open(shard) as tar:
        member = tar.getmembers()[2 * number + 1]
        flip(shard, member.offset_data + 8 + int.from_bytes(tar.extractfile(member).read(8), "little"))
    return member.name.partition(".")[0]


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.05)
