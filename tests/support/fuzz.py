"""The parsers that we wrote, each as a function of bytes that may raise only a clean error.

test_fuzz.py runs them under hypothesis. For a longer, coverage-guided run:

    pip install atheris
    python tests/support/fuzz.py tar -max_total_time=60 -rss_limit_mb=2048 -timeout=10
"""

import contextlib
import dataclasses
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash

if __name__ == "__main__":
    import atheris

    imports = atheris.instrument_imports(include=["wds_tools", "loaders", "tarfile"])
else:
    imports = contextlib.nullcontext()

with imports:
    import loaders
    import wds_tools
    from wds_tools.dataset.opened import Dataset
    from wds_tools.format.manifest import Adoption
    from wds_tools.format.manifest_parsing import parse_manifest
    from wds_tools.format.tensors import read_header
    from wds_tools.validating.adopted_samples import AdoptedSamples
    from wds_tools.validating.any_samples import AnySamples
    from wds_tools.validating.own_samples import OwnSamples
    from wds_tools.validating.structure import index_faults


def with_good_checksums(tar):
    """Or a changed header would never get past its checksum."""
    data = bytearray(tar)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


class Targets:
    NAMES = ("tar", "safetensors", "manifest", "index", "state")

    def __init__(self, folder):
        self.dest = Path(folder, "d")
        with wds_tools.DatasetWriter(self.dest, time_axis=["x=0"], span=2) as writer:
            writer.write("a", {"x": np.ones((3, 2), "f2"), "y": np.arange(2)}, {"n": [1.5], "s": {"t": b"x"}})
        self.dataset, self.loader = wds_tools.open_dataset(self.dest), loaders.Loader(loaders.ShardDataset(self.dest))
        tar = (self.dest / "train/000000.tar").read_bytes()
        self.seeds = {
            "tar": tar,
            "safetensors": tar[1536:][: int(tar[1024 + 124 :][:11], 8)],
            "manifest": (self.dest / "dataset.json").read_bytes(),
            "index": (self.dest / "index/train.parquet").read_bytes(),
            "state": json.dumps(self.loader.state_dict()).encode(),
        }

    def tar(self, data):
        (self.dest / "fuzzed").write_bytes(with_good_checksums(data))
        columns = self.dataset.manifest.tables["train"].columns
        for scanner in (
            AnySamples("fuzzed", values=True),
            AdoptedSamples("fuzzed", Adoption(time_axis=("safetensors.target=1",))),
            OwnSamples("fuzzed", columns, values=True),
        ):
            scan = scanner.read(self.dataset.store, "fuzzed")
            assert scan.whole or scan.faults

    def safetensors(self, data):
        with contextlib.suppress(wds_tools.DataError):
            for kind, offset in read_header(io.BytesIO(data).read, len(data)).tensors.values():
                assert offset + kind.size <= len(data)

    def manifest(self, data):
        with contextlib.suppress(wds_tools.DataError):
            manifest = parse_manifest(data, "dataset.json")
            assert not any(".." in file.path or file.path.startswith("/") for file in manifest.own_files())
            self._check(manifest)

    def index(self, data):
        """With the checksum made to fit, as if a faulty writer had written it."""
        (self.dest / "fuzzed").write_bytes(data)
        manifest, replace = self.dataset.manifest, dataclasses.replace
        train = manifest.tables["train"]
        file = replace(train.index[0], path="fuzzed", size=len(data), checksum=xxhash.xxh3_64_hexdigest(data))
        with contextlib.suppress(wds_tools.DataError):
            self._check(replace(manifest, tables={"train": replace(train, index=(file,))}))

    def _check(self, manifest):
        dataset = Dataset(self.dataset.store, manifest)
        tables = {name: dataset.table(name) for name in manifest.tables}
        list(index_faults(dataset, tables))
        for table in tables.values():
            table.meta([0])
            list(table.samples(0, 9))

    def state(self, data):
        with contextlib.suppress(ValueError):
            self.loader.load_state_dict(json.loads(data))
            assert len(list(self.loader)) <= 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        targets, name = Targets(scratch), sys.argv.pop(1)
        Path(scratch, "corpus").mkdir()
        Path(scratch, "corpus/seed").write_bytes(targets.seeds[name])
        atheris.Setup([*sys.argv, f"{scratch}/corpus"], getattr(targets, name))
        atheris.Fuzz()
