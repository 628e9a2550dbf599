"""What users stored opens in every later release, with the same order, draws and bits.

Never change what is in tests/frozen. It was written by: python tests/released/test_frozen.py FOLDER
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import builders
import orders
import pytest
import torch
import webdataset as wds
from judges import REPOSITORY, hashes, run

import loaders
import wds_tools

ROOT = REPOSITORY / "tests/frozen/version-1"


def runs(root):
    """Each run's way of making its dataset, given a rank and a world size."""

    def of(name, recipe=None, **options):
        return lambda **ranks: loaders.ShardDataset(root / name, recipe, **{"seed": 7, **options}, **ranks)

    rows = of("arrow-rows", loaders.TensorRows(4, cfg_rate=0.5))
    windows = of("safetensors", loaders.Windows(length=4))
    return {
        "stream-cache": of("stream-cache", loaders.StreamSpans(p_start=0.4), batch_size=2),
        "arrow-rows": rows,
        "first revision": of("arrow-rows", loaders.TensorRows(None), revision=1, where=[("fps", "<", 25)]),
        "latent-table": of("latent-table", batch_size=2),
        "teacher-latents": of("teacher-latents", loaders.TeacherLatents(frames=3)),
        "audio-manifest": of("audio-manifest", batch_size=3, max_tokens=14),
        "safetensors": windows,
        "buckets": of("safetensors", bucket=True),
        "adopted": of("adopted"),
        "mix": lambda **ranks: loaders.Mix([rows(**ranks), windows(**ranks)], [2, 1], steps=7, seed=3),
    }


def digest(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(builders.raw(value)).hexdigest()[:12]}"
    return json.dumps(value, sort_keys=True, default=digest)


def described(loader):
    return [{name: digest(value) for name, value in batch.items()} for batch in loader]


def second_epoch(make):
    loader = loaders.Loader(make(rank=0, world_size=1))
    loader.set_epoch(1)
    return loader


def large_orders():
    def order(count):
        return orders.plain(count, 4, 7, world_size=8)

    return [orders.batch(order(count), count // 64, 5, 2).numbers.tolist() for count in (257, 65_537, 10**7, 2**33 + 1)]


def expected(root):
    return json.loads((root / "expected.json").read_text())


def assert_same(got, want):
    """A later release may add keys to a batch."""
    assert [{name: batch[name] for name in old} for batch, old in zip(got, want, strict=True)] == want


@pytest.mark.parametrize("name", runs(Path()))
def test_a_frozen_run_gives_the_same_batches_and_resumes(name):
    make, want = runs(ROOT)[name], expected(ROOT)[name]
    assert_same(described(second_epoch(make)), want["batches"])
    resumed = loaders.Loader(make(rank=0, world_size=1))
    resumed.load_state_dict(want["state"])
    assert_same(described(resumed), want["batches"][1:])
    assert [batch["__key__"] for batch in make(rank=1, world_size=2)] == want["second rank"]


def test_frozen_datasets_validate_and_large_orders_hold():
    reports = [wds_tools.validate(path.parent, workers=1) for path in ROOT.glob("*/dataset.json")]
    assert len(reports) >= 7 and all(report.ok for report in reports)
    assert large_orders() == expected(ROOT)["large orders"]


def test_what_uses_nothing_new_is_written_as_the_first_release_wrote_it(tmp_path):
    for layout, (source, options) in builders.every_layout(tmp_path).items():
        wds_tools.convert(source, tmp_path / layout, workers=1, **options)
        assert hashes(tmp_path / layout, "*.tar").items() <= hashes(ROOT / layout, "*.tar").items()
        written, frozen = (json.loads((root / layout / "dataset.json").read_text()) for root in (tmp_path, ROOT))
        assert list(written) == list(frozen) and written["format_version"] == 1
        assert list(written["tables"]["train"]) == list(frozen["tables"]["train"])


def freeze(root, scratch):
    for layout, (source, options) in builders.every_layout(scratch).items():
        wds_tools.convert(source, root / layout, workers=1, **options)
    wds_tools.convert(builders.rows(scratch, 2, first=5).source, root / "arrow-rows", append=True)
    (root / "tars").mkdir()
    with wds.TarWriter(str(root / "tars/0.tar"), mtime=0) as writer:
        for number in range(3):
            writer.write({"__key__": f"s{number}", "json": {"n": number}, "txt": f"text {number}"})
    run("index", root / "tars", root / "adopted")
    results = {"large orders": large_orders()}
    for name, make in runs(root).items():
        next(iter(loader := second_epoch(make)))
        results[name] = {
            "state": loader.state_dict(),
            "batches": described(second_epoch(make)),
            "second rank": [batch["__key__"] for batch in make(rank=1, world_size=2)],
        }
    (root / "expected.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        freeze(Path(sys.argv[1]), Path(folder))
