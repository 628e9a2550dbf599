"""Each reader's way of writing and loading a workload. `load` returns what is iterated once an epoch."""

import io
import json
import math
import os
import queue
import random
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset as wds
import xxhash
from torch.utils.data import DataLoader, Dataset

import loaders
from benchmarks.workloads import Blocks, Record, Small, Workload, as_bits

SHARD_BYTES = 64 << 20  # the peers' usual size; ours keeps its default


@dataclass
class Case:
    workload: Workload
    location: str
    workers: int
    scratch: Path
    device: str | None = None

    @property
    def remote(self) -> bool:
        return self.location.startswith("s3://")

    @property
    def pins(self) -> bool:
        return str(self.device).startswith("cuda")

    @property
    def loader_options(self) -> dict[str, Any]:
        return {"num_workers": self.workers, "persistent_workers": bool(self.workers), "pin_memory": self.pins}

    @property
    def batching(self) -> dict[str, Any]:
        return {"batch_size": self.workload.batch_size, "collate_fn": self.workload.finish, **self.loader_options}

    def cache(self) -> str:
        return tempfile.mkdtemp(dir=self.scratch)


def _records(workload: Workload) -> Iterator[Record]:
    return map(workload.record, range(len(workload)))


class _Epochs:
    """An endless stream of batches, an epoch's worth at a time."""

    def __init__(self, endless: Iterator[Any], workload: Workload) -> None:
        self._endless, self._steps = endless, len(workload) // workload.batch_size

    def __iter__(self) -> Iterator[Any]:
        return islice(self._endless, self._steps)


class Reader:
    stores_like: str | None = None  # another reader whose files it loads
    reads_stores = True
    takes_workers = True

    def write(self, workload: Workload, folder: Path) -> None:
        raise NotImplementedError

    def load(self, case: Case) -> Iterable[Any]:
        raise NotImplementedError


class Ours(Reader):
    def write(self, workload: Workload, folder: Path) -> None:
        workload.convert(folder)

    def load(self, case: Case) -> Iterable[Any]:
        shuffle = "blocks" if case.remote and isinstance(case.workload, Small) else True
        dataset = loaders.ShardDataset(case.location, batch_size=case.workload.batch_size, shuffle=shuffle)
        return loaders.Loader(dataset, num_workers=case.workers, device=case.device)


class OursStock(Reader):
    stores_like = "ours"

    def load(self, case: Case) -> Iterable[Any]:
        dataset = loaders.ShardDataset(case.location, batch_size=case.workload.batch_size)
        loader = wds.WebLoader(dataset, batch_size=None, **case.loader_options)

        class Epochs:
            epoch = 0

            def __iter__(self) -> Iterator[Any]:
                self.epoch += 1
                dataset.set_epoch(self.epoch)
                return iter(loader)

        return Epochs()


class Plain(Reader):
    stores_like = "source"

    def load(self, case: Case) -> Iterable[Any]:
        return DataLoader(case.workload, shuffle=True, **case.batching)


class Ceiling(Reader):
    """Bare preadv on every core into reused buffers: a batch's worth of bytes, unchecked and unassembled."""

    stores_like, takes_workers = "ours", False

    def load(self, case: Case) -> Iterable[Any]:
        batch = next(iter(loaders.ShardDataset(case.location, batch_size=case.workload.batch_size)))
        self._size = sum(getattr(value, "nbytes", 0) for value in batch.values())
        self._count = len(case.workload) // case.workload.batch_size
        files = [(os.open(path, os.O_RDONLY), path.stat().st_size) for path in Path(case.location).rglob("*.tar")]
        self._places = [(fd, offset) for fd, size in files for offset in range(0, size - self._size, self._size)]
        self._threads = len(os.sched_getaffinity(0))
        self._buffers = [np.ones(self._size, np.uint8) for _ in range(self._threads + 1)]
        return self

    def __iter__(self) -> Iterator[Record]:
        random.shuffle(self._places)
        places, free, full = iter((self._places * self._count)[: self._count]), queue.SimpleQueue(), queue.SimpleQueue()

        def read() -> None:
            for fd, offset in places:
                os.preadv(fd, [buffer := free.get()], offset)
                full.put(buffer)

        for buffer in self._buffers:
            free.put(buffer)
        for _ in range(self._threads):
            threading.Thread(target=read, daemon=True).start()
        for _ in range(self._count):
            yield {"bytes": (buffer := full.get())}
            free.put(buffer)


class Bare(Reader):
    """A Python loop that only reads and hashes each clip's tensors, in a shuffled order, into one reused buffer."""

    stores_like, takes_workers = "ours", False

    def load(self, case: Case) -> Iterable[Any]:
        root = Path(case.location)
        shards = json.loads((root / "dataset.json").read_text())["tables"]["train"]["shards"]
        files = [os.open(root / shard["path"], os.O_RDONLY) for shard in shards]
        index = pq.read_table(root / "index/train.parquet").to_pydict()
        (name,) = (column.removeprefix("size:") for column in index if column.startswith("size:"))
        self._tensors = list(
            zip(
                [files[shard] for shard in index["shard"]],
                index[f"offset:{name}"],
                index[f"checksum:{name}"],
                strict=True,
            )
        )
        self._buffer = np.ones((case.workload.batch_size, index[f"size:{name}"][0]), np.uint8)
        return self

    def __iter__(self) -> Iterator[Record]:
        random.shuffle(self._tensors)
        views = [row.data for row in self._buffer]
        for first in range(0, len(self._tensors), len(views)):
            for view, (fd, offset, checksum) in zip(views, self._tensors[first : first + len(views)], strict=True):
                os.preadv(fd, (view,), offset)
                if xxhash.xxh3_64_intdigest(view) != checksum:
                    raise SystemExit("The benchmark's data is damaged.")
            yield {"bytes": self._buffer.reshape(-1)}


def _from_tar(sample: Record) -> Record:
    """npy members as views of their bytes, which is quicker than the stock decoder's copy."""
    record = {}
    for member, data in sample.items():
        name, _, kind = member.partition(".")
        if kind == "npy":
            np.lib.format.read_magic(file := io.BytesIO(data))
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            record[name] = np.frombuffer(data, dtype, offset=file.tell()).reshape(shape)
        elif kind:
            record[name] = int(data) if kind == "cls" else data
    return record


class WebDataset(Reader):
    def write(self, workload: Workload, folder: Path) -> None:
        folder.mkdir()
        kinds = {np.ndarray: "npy", int: "cls", bytes: "bin"}
        with wds.ShardWriter(f"{folder}/%06d.tar", maxsize=SHARD_BYTES, verbose=0) as writer:
            for number, record in enumerate(_records(workload)):
                writer.write(
                    {"__key__": str(number)} | {f"{name}.{kinds[type(each)]}": each for name, each in record.items()}
                )

    def load(self, case: Case) -> Iterable[Any]:
        names = sorted(path.name for path in (case.scratch.parent / "webdataset").glob("*.tar"))
        base = case.location.replace("s3:/", os.environ.get("AWS_ENDPOINT_URL", ""))  # the bucket is public
        dataset = wds.WebDataset([f"{base}/{name}" for name in names], shardshuffle=len(names))
        # A small shuffle buffer, which favours it: a real run would hold far more.
        dataset = dataset.shuffle(4 * case.workload.batch_size).map(_from_tar)
        dataset = dataset.batched(case.workload.batch_size, collation_fn=case.workload.finish)
        return wds.WebLoader(dataset, batch_size=None, **case.loader_options)


class Mosaic(Reader):
    def write(self, workload: Workload, folder: Path) -> None:
        from streaming import MDSWriter

        kinds = {np.ndarray: "ndarray", int: "int", bytes: "bytes"}
        columns = {name: kinds[type(value)] for name, value in workload.record(0).items()}
        with MDSWriter(out=str(folder), columns=columns, size_limit=SHARD_BYTES) as writer:
            for record in _records(workload):
                writer.write(record)

    def load(self, case: Case) -> Iterable[Any]:
        from streaming import StreamingDataset

        where = {"remote": case.location, "local": case.cache()} if case.remote else {"local": case.location}
        dataset = StreamingDataset(**where, shuffle=True, batch_size=case.workload.batch_size)
        return DataLoader(dataset, **case.batching)


class LitData(Reader):
    def write(self, workload: Workload, folder: Path, records: Any = None, **options: Any) -> None:
        from litdata.streaming.cache import Cache

        folder.mkdir()
        cache = Cache(str(folder), chunk_bytes=SHARD_BYTES, **options)  # the writer behind optimize()
        for number, record in enumerate(records or _records(workload)):
            cache[number] = record
        cache.done()
        cache.merge()

    def load(self, case: Case) -> Iterable[Any]:
        from litdata import StreamingDataLoader, StreamingDataset
        from litdata.streaming import downloader

        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # MinIO on loopback has no TLS
        dataset = StreamingDataset(case.location, cache_dir=case.cache() if case.remote else None, shuffle=True)
        # Its loader goes through an epoch's set-up in new workers.
        return StreamingDataLoader(dataset, **case.batching | {"persistent_workers": False})


class LitDataWindows(LitData):
    """Reads only a block's four steps, so time is stored first."""

    def write(self, workload: Workload, folder: Path, records: Any = None, **options: Any) -> None:
        from litdata import TemporalArrayLoader

        records = ({"latents": np.ascontiguousarray(each["latents"].swapaxes(0, 1))} for each in _records(workload))
        super().write(workload, folder, records, item_loader=TemporalArrayLoader())

    def load(self, case: Case) -> Iterable[Any]:
        from litdata import StreamingDataset, TemporalArrayLoader

        class Windows(Dataset[Record]):
            stored = None

            def __len__(self) -> int:
                return len(case.workload)

            def __getitem__(self, number: int) -> Record:
                if self.stored is None:
                    self.stored = StreamingDataset(case.location, item_loader=TemporalArrayLoader())
                window = self.stored.read_window(number, 3 * random.randrange(3), 4)["latents"]
                return {"latents": window.swapaxes(0, 1), "caption": number % Blocks.captions}

        return DataLoader(Windows(), shuffle=True, **case.batching)


class Energon(Reader):
    def write(self, workload: Workload, folder: Path) -> None:
        from megatron.energon.flavors import BaseWebdatasetFactory

        WebDataset().write(workload, folder)
        names = sorted(path.name for path in folder.glob("*.tar"))
        BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1.0)], workers=2)
        (folder / ".nv-meta/dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")

    def load(self, case: Case) -> Iterable[Any]:
        from megatron import energon

        @energon.edataclass
        class Cooked(energon.Sample):
            record: Record

        @energon.stateless
        def cook(sample: Record) -> Cooked:
            return Cooked(**energon.basic_sample_keys(sample), record=_from_tar(sample))

        class Encoder(energon.TaskEncoder):
            cookers, decoder = [energon.Cooker(cook)], None

            def batch(self, samples: list[Cooked]) -> Record:
                return case.workload.finish([sample.record for sample in samples])

        dataset = energon.get_train_dataset(
            case.location.replace("s3://bench/", "msc://bench/"),
            batch_size=case.workload.batch_size,
            shuffle_buffer_size=4 * case.workload.batch_size,
            max_samples_per_sequence=None,
            task_encoder=Encoder(),
            worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=case.workers),
        )
        return _Epochs(iter(energon.get_loader(dataset)), case.workload)


def _as_arrays(record: Record) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
        for name, value in record.items()
    }


class Spdl(Reader):
    """SPDL has no format, so each record is an uncompressed npz, which it loads without a copy.

    It has threads in place of workers: one a core, and `workers` more.
    """

    reads_stores = False

    def write(self, workload: Workload, folder: Path) -> None:
        folder.mkdir()
        for number, record in enumerate(_records(workload)):
            np.savez(folder / f"{number}.npz", **_as_arrays(record))

    def load(self, case: Case) -> Iterable[Any]:
        self._case = case
        return self

    def _record(self, number: int) -> Record:
        from spdl.io import load_npz

        with open(f"{self._case.location}/{number}.npz", "rb", buffering=0) as file:
            return dict(load_npz(file.read()))

    def _batch(self, numbers: list[int]) -> Record:
        return self._case.workload.finish([self._record(number) for number in numbers])

    def __iter__(self) -> Iterator[Record]:
        from spdl.pipeline import PipelineBuilder

        count, size = len(self._case.workload), self._case.workload.batch_size
        order = random.sample(range(count), count)
        batches = [order[first : first + size] for first in range(0, count, size)]
        threads = len(os.sched_getaffinity(0)) + self._case.workers
        builder = PipelineBuilder().add_source(batches).pipe(self._batch, concurrency=threads).add_sink(2)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline


class _LanceRows(Dataset[Record]):
    """One `take` a batch, and each array as a view of Arrow's memory."""

    def __init__(self, location: str, count: int) -> None:
        self._location, self._count, self._stored = location, count, None

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, numbers: list[int]) -> list[Record]:
        import lance

        if self._stored is None:
            self._stored = lance.dataset(self._location)
        table = self._stored.take(numbers)
        records: list[Record] = [{} for _ in numbers]
        for name, dtype in self._stored.schema.metadata.items():
            name = name.decode()
            for record, cell, shape in zip(records, table[name], table[f"{name}_shape"].to_pylist(), strict=True):
                record[name] = np.frombuffer(cell.as_buffer(), dtype.decode()).reshape(shape)
        return records


class Lance(Reader):
    reads_stores = False

    def write(self, workload: Workload, folder: Path) -> None:
        import lance

        dtypes = {name: array.dtype.str for name, array in _as_arrays(workload.record(0)).items()}
        plain = {"lance-encoding:compression": "none"}
        columns = [pa.field(name, pa.large_binary(), metadata=plain) for name in dtypes]
        columns += [pa.field(f"{name}_shape", pa.list_(pa.int32())) for name in dtypes]
        schema = pa.schema(columns, dtypes)

        def row(record: Record) -> Record:
            arrays = _as_arrays(record)
            shapes = {f"{name}_shape": list(array.shape) for name, array in arrays.items()}
            return {name: array.tobytes() for name, array in arrays.items()} | shapes

        def batches() -> Iterator[Any]:
            rows = map(row, _records(workload))
            while some := list(islice(rows, workload.batch_size)):
                yield pa.RecordBatch.from_pylist(some, schema)

        lance.write_dataset(batches(), folder, schema)

    def load(self, case: Case) -> Iterable[Any]:
        context = "spawn" if case.workers else None  # Lance is not fork-safe
        rows = _LanceRows(case.location, len(case.workload))
        return DataLoader(rows, shuffle=True, multiprocessing_context=context, **case.batching)


def _framed(record: Record) -> bytes:
    """ArrayRecord holds bytes, so this is a short description of the arrays, and then their values."""
    arrays = _as_arrays(record)
    about = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()]).encode()
    about += b" " * (-len(about) % 8)
    return b"".join([len(about).to_bytes(8, "little"), about, *(array.tobytes() for array in arrays.values())])


def _unframed(data: bytes) -> Record:
    offset = 8 + int.from_bytes(data[:8], "little")
    record = {}
    for name, dtype, shape in json.loads(data[8:offset]):
        record[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += record[name].nbytes
    return record


class _GrainBatches:
    """Reads a batch's records in one call. Grain hands NumPy arrays over in shared memory, so it gives those."""

    def __init__(self, source: Any, workload: Workload) -> None:
        self._source, self._workload = source, workload

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.set_num_threads(1)  # in a worker, as torch's own loader does
        self.__dict__ = state

    def __call__(self, numbers: np.ndarray) -> Record:
        batch = self._workload.finish(list(map(_unframed, self._source.__getitems__(numbers.tolist()))))
        return {name: as_bits(tensor) for name, tensor in batch.items()}


class Grain(Reader):
    """Without workers it reads on a thread for each core."""

    reads_stores = False

    def write(self, workload: Workload, folder: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        folder.mkdir()
        writer = ArrayRecordWriter(str(folder / "all.array_record"), "group_size:1,uncompressed")
        for record in _records(workload):
            writer.write(_framed(record))
        writer.close()

    def load(self, case: Case) -> Iterable[Any]:
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        source = grain.sources.ArrayRecordDataSource([f"{case.location}/all.array_record"])
        numbers = grain.MapDataset.range(len(source)).shuffle(seed=0).repeat(10**6).batch(case.workload.batch_size)
        threads = 0 if case.workers else len(os.sched_getaffinity(0))
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        batches = numbers.map(_GrainBatches(source, case.workload)).to_iter_dataset(options)
        if case.workers:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(case.workers, per_worker_buffer_size=2))
        return _Epochs(iter(batches), case.workload)


PEERS: dict[str, Reader] = {
    "webdataset": WebDataset(),
    "mosaic": Mosaic(),
    "litdata": LitData(),
    "litdata-windows": LitDataWindows(),
    "energon": Energon(),
    "spdl": Spdl(),
    "lance": Lance(),
    "grain": Grain(),
}
READERS = {"ours": Ours(), "ours-stock": OursStock(), "plain": Plain(), "ceiling": Ceiling(), "bare": Bare(), **PEERS}
