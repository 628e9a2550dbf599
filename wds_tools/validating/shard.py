"""Reading one shard from end to end: its checksum, its samples, and what is wrong with them."""

import io
import math
import re
import tarfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from wds_tools.errors import DataError, StoreError, missing_extra
from wds_tools.format.clips import AUDIO_EXTENSIONS
from wds_tools.format.index import ABSENT, AUDIO, Sample, Stored
from wds_tools.format.keys import split_key
from wds_tools.format.members import JSON_EXTENSIONS, MAX_UNZIPPED_BYTES, member_value, parse_json, unzipped
from wds_tools.format.metadata import Columns, from_json, plain
from wds_tools.format.shard_writer import MAX_JSON_BYTES
from wds_tools.format.tar_reader import PIECE, BrokenTarError, Member, Stream, gunzip, walk
from wds_tools.format.tensors import DTYPES_BY_NAME, TensorType, is_shape, read_header
from wds_tools.format.timing import time_from_json, time_to_text
from wds_tools.storage import Store
from wds_tools.validating.audio import audio_problem, can_decode_audio
from wds_tools.validating.report import RESTORE, Fault
from wds_tools.validating.values import TypeCensus, ValueCheck

_NAME = re.compile(r"((?:.*/|)[^./]+)\.([^/]*)", re.DOTALL)  # webdataset's rule: the key ends at the name's first dot
_REPACK = "Pack the tar again, with each sample's members together."


@dataclass
class ShardScan:
    size: int = 0
    checksum: str = ""
    compressed: bool = False
    whole: bool = False  # read to its end marker
    samples: list[Sample] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    bad_values: dict[Fault, str] = field(default_factory=dict)  # those of `faults` that are one tensor's values
    census: TypeCensus = field(default_factory=TypeCensus)


def scan_shard(store: Store, path: str, shown: str, columns: Columns | None, *, values: bool = False) -> ShardScan:
    """`columns` are those of our own table. With None it is anyone's tar, and its samples hold whole members."""
    scan, digest = ShardScan(), xxhash.xxh3_64()

    def pieces() -> Iterator[memoryview]:
        buffer = memoryview(bytearray(PIECE))
        with store.open_range(path, 0, scan.size) as stretch:
            for offset in range(0, scan.size, PIECE):
                piece = buffer[: scan.size - offset]
                stretch.fill([piece])
                digest.update(piece)
                yield piece

    try:
        scan.size, source = store.size(path), pieces()
        first = next(source, memoryview(b""))
        scan.compressed = first[:2] == b"\x1f\x8b"
        every = chain([first], source)
        (_Foreign if columns is None else _Ours)(scan, shown, columns or {}, values).read(
            gunzip(every) if scan.compressed else every
        )
        for _ in source:
            pass
        scan.checksum = digest.hexdigest()
    except DataError as error:
        scan.faults.append(Fault(shown, None, str(error)))
    return scan


class _Foreign:
    """Groups members into samples as webdataset does, and checks those whose kind it knows."""

    def __init__(self, scan: ShardScan, shown: str, columns: Columns, values: bool) -> None:
        self.scan, self.shown, self.columns, self.values = scan, shown, columns, values
        self.key: str | None = None
        self._suffixes: dict[str, set[str]] = {}
        self._member_hash: Any = None

    def fault(self, problem: str, remedy: str, *, warning: bool = False) -> None:
        self.scan.faults.append(Fault(self.shown, self.key, problem, remedy, warning))

    def read(self, pieces: Any) -> None:
        self.stream = Stream(pieces)
        try:
            for member in walk(self.stream):
                if suffix := self._place(member):
                    try:
                        self.member(member, suffix)
                    except (BrokenTarError, StoreError):
                        raise
                    except DataError as error:
                        self.fault(f"{member.name} is broken: {error}", "Write the sample again.")
            self.scan.whole = True
        except BrokenTarError as error:
            self.fault(str(error), RESTORE)

    def _place(self, member: Member) -> str | None:
        """Make the member's sample the current one. Returns its suffix, or None if it belongs to no sample."""
        name, match = member.name, _NAME.fullmatch(member.name[-4096:])
        if member.type == tarfile.DIRTYPE or re.match(r"__[^/]*__($|/)", name):
            return None
        if name.rpartition("/")[2].startswith("._"):
            problem, remedy = f"{name} is a macOS resource file, which splits samples", "Pack with COPYFILE_DISABLE=1."
            self.scan.faults.append(Fault(self.shown, None, problem, remedy))
        elif member.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE):
            problem, remedy = (
                f"{name} is not a plain file, so readers skip it",
                "Pack with --dereference --hard-dereference.",
            )
            self.scan.faults.append(Fault(self.shown, None, problem, remedy))
        elif not match or not match[2]:
            self.scan.faults.append(
                Fault(self.shown, None, f"{name} has no key and extension, so readers skip it", "", True)
            )
        else:
            key, suffix, last = match[1], match[2].lower(), self.key
            self.key = key
            if suffix in self._suffixes.get(key, ()):
                self.fault(f"the key is repeated: {name} stands twice", "Give each sample its own key.")
            elif key != last and key in self._suffixes:
                self.fault(f"{name} lies apart from the rest of its sample, so readers see two samples", _REPACK)
            self._suffixes.setdefault(key, set()).add(suffix)
            if key != last:
                sample = Sample(
                    key=key, clip=key, start=0, stop=1, offset=member.header_offset, time="[]", tensors={}, meta={}
                )
                self.scan.samples.append(sample)
            return suffix
        return None

    def member(self, member: Member, suffix: str) -> None:
        self._member_hash, extension = xxhash.xxh3_64(), suffix.rpartition(".")[2]
        self.scan.samples[-1].tensors[suffix] = Stored(suffix, member.offset, member.size)
        if extension == "safetensors":
            for name, (kind, _) in read_header(self.take, member.size).tensors.items():
                self.tensor(f"{suffix}:{name}", kind)
        elif extension == "npy":
            self._npy(member, suffix)
        elif extension in ("gz", "npz", *JSON_EXTENSIONS) and member.size <= MAX_UNZIPPED_BYTES:
            self._decode(member, suffix)
        elif extension in AUDIO_EXTENSIONS and self.values and member.size <= MAX_UNZIPPED_BYTES:
            self.audio(member, self.take(member.size))
        self.checksum(member.offset + member.size - self.stream.position)
        self.scan.samples[-1].tensors[suffix] = Stored(
            suffix, member.offset, member.size, self._member_hash.intdigest()
        )

    def take(self, size: int) -> bytes:
        data = self.stream.read(size)
        if self._member_hash:
            self._member_hash.update(data)
        return data

    def checksum(self, size: int) -> int:
        digest = self._member_hash or xxhash.xxh3_64()
        for view in self.stream.views(size):
            digest.update(view)
        return int(digest.intdigest())

    def _decode(self, member: Member, suffix: str) -> None:
        """As the loader will."""
        data, name = unzipped(self.take(member.size), f".{suffix}")
        extension = name.rpartition(".")[2]
        if extension == "safetensors":
            read_header(io.BytesIO(data).read, len(data))
        elif member_value(data, extension) is data and extension in ("npy", "npz"):
            self._warn_of_pickle(member)

    def _warn_of_pickle(self, member: Member) -> None:
        self.fault(f"{member.name} holds pickled objects, and so stays bytes", "Save plain arrays.", warning=True)

    def audio(self, member: Member, data: bytes) -> None:
        if not can_decode_audio():
            self.scan.faults.append(
                Fault(None, None, "audio was not decoded", missing_extra("soundfile", "audio"), True)
            )
        elif problem := audio_problem(data):
            self.bad_value(AUDIO, f"{member.name} {problem}")

    def bad_value(self, tensor: str, problem: str, *, warning: bool = False) -> None:
        fault = Fault(self.shown, self.key, problem, "Encode the clip again, or use shardify drop.", warning)
        self.scan.faults.append(fault)
        self.scan.bad_values[fault] = tensor

    def tensor(self, name: str, kind: TensorType, time_axis: int | None = None) -> int:
        """Read the tensor that comes next, and return its checksum."""
        shape = tuple(-1 if axis == time_axis else size for axis, size in enumerate(kind.shape))
        self.scan.census.add(name, TensorType(kind.dtype, shape), self.shown, self.key or "")
        if not self.values:
            return self.checksum(kind.size)
        check, digest = ValueCheck(kind.dtype), xxhash.xxh3_64()
        for done in range(0, kind.size, PIECE):
            data = self.take(min(PIECE, kind.size - done))
            check.add(data)
            digest.update(data)
        if problem := check.problem():
            # Masks and labels are often all zero for good reason.
            self.bad_value(name, f"{name} {problem}", warning=not check.is_float)
        return digest.intdigest()

    def _npy(self, member: Member, suffix: str) -> None:
        start = self.take(min(member.size, 10))
        start += self.take(min(member.size - len(start), 2 * (start[6:7] != b"\x01")))
        length = int.from_bytes(start[8:], "little")
        if not start.startswith(b"\x93NUMPY") or length > min(member.size - len(start), 10_000):
            raise DataError("it has no usable npy header")
        parse = np.lib.format.read_array_header_1_0 if start[6] == 1 else np.lib.format.read_array_header_2_0
        text = io.BytesIO(start[8:] + self.take(length))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                shape, _, dtype = parse(text)
        except Exception:  # NumPy passes on whatever its tokenizer and parser raise
            raise DataError("its npy header is damaged") from None
        left = member.size - len(start) - length
        if dtype.hasobject:
            self._warn_of_pickle(member)
        elif not is_shape(shape) or math.prod(shape) * dtype.itemsize != left:
            raise DataError(f"it has {left:,} bytes of data, which do not fit shape {list(shape)} of {dtype}")
        elif dtype.name in DTYPES_BY_NAME and dtype.byteorder != ">":
            self.tensor(suffix, TensorType(DTYPES_BY_NAME[dtype.name], shape))


class _Ours(_Foreign):
    """Reads samples into the rows that the index should have."""

    def member(self, member: Member, suffix: str) -> None:
        sample = self.scan.samples[-1]
        if (
            (suffix == "json") != (member.header_offset == sample.offset)
            or member.size > MAX_JSON_BYTES
            and suffix == "json"
        ):
            raise DataError("a sample is its JSON, then its tensors or its audio")
        if suffix == "json":
            self._time_axes: dict[str, int] = {}
            self._describe(sample, parse_json(self.take(member.size)))
        elif suffix in AUDIO_EXTENSIONS and self.values:
            data = self.take(member.size)
            sample.tensors[AUDIO] = Stored(suffix, member.offset, member.size, xxhash.xxh3_64_intdigest(data))
            self.audio(member, data)
        elif suffix in AUDIO_EXTENSIONS:
            sample.tensors[AUDIO] = Stored(suffix, member.offset, member.size, self.checksum(member.size))
        else:
            for name, (kind, offset) in read_header(self.take, member.size).tensors.items():
                checksum = self.tensor(name, kind, getattr(self, "_time_axes", {}).get(name))
                sample.tensors[name] = Stored(str(kind), member.offset + offset, kind.size, checksum)

    def _describe(self, sample: Sample, about: Any) -> None:
        match about:
            case {"clip": str(clip), "start": int(start), "stop": int(stop), "time": time, "meta": dict(meta)}:
                if (split_key(sample.key) or ())[1:] != (start, stop):
                    raise DataError(f"its span, {start}-{stop}, is not the one in its key")
            case _:
                raise DataError("it lacks clip, start, stop, time or meta")
        axes, absent = time_from_json(time), about.get("absent", [])
        if not isinstance(absent, list) or not all(isinstance(name, str) for name in absent):
            raise DataError("absent must be a list of names")
        self._time_axes = {each.name: each.axis for each in axes}
        sample.clip, sample.start, sample.stop, sample.time = plain(clip), start, stop, time_to_text(axes)
        sample.meta = from_json(meta, about.get("nonfinite", []), self.columns)
        sample.tensors = dict.fromkeys([] if start else absent, Stored(ABSENT))
