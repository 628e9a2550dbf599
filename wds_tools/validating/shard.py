"""Reading one shard from end to end: its checksum, its samples, and what is wrong with them."""

import re
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import xxhash

from wds_tools.errors import DataError, StoreError, missing_extra
from wds_tools.format.index import AUDIO, Sample
from wds_tools.format.tar_reader import PIECE, BrokenTarError, Member, Stream, gunzip, walk
from wds_tools.format.tensors import TensorType
from wds_tools.storage import Store
from wds_tools.validating.audio import audio_problem, can_decode_audio
from wds_tools.validating.report import RESTORE, Fault
from wds_tools.validating.values import TypeCensus, ValueCheck, is_zero_by_design, may_be_zero

_NAME = re.compile(r"((?:.*/|)[^./]+)\.([^/]*)", re.DOTALL)  # webdataset's rule: the key ends at the name's first dot
_SKIPPED_BY_READERS = re.compile(r"__[^/]*__($|/)")
_PLAIN_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)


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


class Payload:
    """The bytes of one member, from front to back. A `digest` is given all that are read."""

    def __init__(self, stream: Stream, digest: xxhash.xxh3_64 | None = None) -> None:
        self._stream = stream
        self._digest = digest

    @property
    def position(self) -> int:
        return self._stream.position

    def take(self, size: int) -> bytes:
        data = self._stream.read(size)
        if self._digest is not None:
            self._digest.update(data)
        return data

    def checksum(self, size: int) -> int:
        """Of the next `size` bytes."""
        if self._digest is None:
            return self._stream.checksum(size)
        own = xxhash.xxh3_64()
        for view in self._stream.views(size):
            own.update(view)
            self._digest.update(view)
        return own.intdigest()


class Scanner(ABC):
    """Groups one tar's members into samples, as webdataset does. A subclass reads each member.

    `shown` is the tar's name in faults. With `values`, it also looks for NaN and the like.
    """

    def __init__(self, shown: str, *, values: bool = False) -> None:
        self.scan = ShardScan()
        self.shown = shown
        self.values = values
        self.key: str | None = None
        self._suffixes: dict[str, set[str]] = {}

    @abstractmethod
    def read_member(self, stream: Stream, member: Member, suffix: str, sample: Sample) -> None:
        """Note the member in its sample. Raises a DataError if it is broken."""

    def finish_sample(self, sample: Sample) -> None:  # noqa: B027
        """It has all of its members."""

    def read(self, store: Store, path: str) -> ShardScan:
        scan = self.scan
        digest = xxhash.xxh3_64()
        try:
            scan.size = store.size(path)
            pieces = hashed_pieces(store, path, scan.size, digest)
            first = next(pieces, memoryview(b""))
            scan.compressed = first[:2] == b"\x1f\x8b"
            every_piece = chain([first], pieces)
            self._read_members(gunzip(every_piece) if scan.compressed else every_piece)
            for _ in pieces:  # those after a fault count for the checksum too
                pass
            scan.checksum = digest.hexdigest()
        except DataError as error:
            scan.faults.append(Fault(self.shown, None, str(error)))
        return scan

    def _read_members(self, pieces: Iterable[memoryview]) -> None:
        stream = Stream(pieces)
        try:
            for member in walk(stream):
                if suffix := self._place(member):
                    self._try_member(stream, member, suffix)
            self.scan.whole = True
        except BrokenTarError as error:
            self.fault(str(error), RESTORE)
        for sample in self.scan.samples:
            self.key = sample.key
            self.finish_sample(sample)

    def _try_member(self, stream: Stream, member: Member, suffix: str) -> None:
        try:
            self.read_member(stream, member, suffix, self.scan.samples[-1])
        except (BrokenTarError, StoreError):
            raise
        except DataError as error:
            self.fault(f"{member.name} is broken: {error}", "Write the sample again.")

    def fault(self, problem: str, remedy: str, *, warning: bool = False) -> None:
        """In the sample at hand."""
        self.scan.faults.append(Fault(self.shown, self.key, problem, remedy, warning))

    def _stray(self, problem: str, remedy: str, *, warning: bool = False) -> None:
        self.scan.faults.append(Fault(self.shown, None, problem, remedy, warning))

    def _place(self, member: Member) -> str | None:
        """Make the member's sample the one at hand. Returns its suffix, or None if it belongs to no sample."""
        name = member.name
        if member.type == tarfile.DIRTYPE or _SKIPPED_BY_READERS.match(name):
            return None
        match = _NAME.fullmatch(name[-4096:])
        if name.rpartition("/")[2].startswith("._"):
            self._stray(f"{name} is a macOS resource file, which splits samples", "Pack with COPYFILE_DISABLE=1.")
        elif member.type not in _PLAIN_FILES:
            remedy = "Pack with --dereference --hard-dereference."
            self._stray(f"{name} is not a plain file, so readers skip it", remedy)
        elif not match or not match[2]:
            self._stray(f"{name} has no key and extension, so readers skip it", "", warning=True)
        else:
            suffix = match[2].lower()
            self._join_sample(member, match[1], suffix)
            return suffix
        return None

    def _join_sample(self, member: Member, key: str, suffix: str) -> None:
        begins_sample = key != self.key
        self.key = key
        if suffix in self._suffixes.get(key, ()):
            self.fault(f"the key is repeated: {member.name} stands twice", "Give each sample its own key.")
        elif begins_sample and key in self._suffixes:
            self.fault(
                f"{member.name} lies apart from the rest of its sample, so readers see two samples",
                "Pack the tar again, with each sample's members together.",
            )
        self._suffixes.setdefault(key, set()).add(suffix)
        if begins_sample:
            offset = member.header_offset
            sample = Sample(key=key, clip=key, start=0, stop=1, offset=offset, time="[]", tensors={}, meta={})
            self.scan.samples.append(sample)

    def read_tensor(self, payload: Payload, name: str, tensor_type: TensorType, time_axis: int | None = None) -> int:
        """Read the tensor that comes next, and return its checksum."""
        shape = tuple(-1 if axis == time_axis else size for axis, size in enumerate(tensor_type.shape))
        self.scan.census.add(name, TensorType(tensor_type.dtype, shape), self.shown, self.key or "")
        size = tensor_type.size
        if not self.values:
            return payload.checksum(size)
        check = ValueCheck(tensor_type.dtype)
        digest = xxhash.xxh3_64()
        for done in range(0, size, PIECE):
            data = payload.take(min(PIECE, size - done))
            check.add(data)
            digest.update(data)
        problem = check.problem()
        if problem and not (check.all_zero and is_zero_by_design(name)):
            is_harmless = check.all_zero and (not check.is_float or may_be_zero(name))
            self._bad_value(name, f"{name} {problem}", warning=is_harmless)
        return digest.intdigest()

    def check_audio(self, member: Member, data: bytes) -> None:
        if not can_decode_audio():
            remedy = missing_extra("soundfile", "audio")
            self.scan.faults.append(Fault(None, None, "audio was not decoded", remedy, warning=True))
        elif problem := audio_problem(data):
            self._bad_value(AUDIO, f"{member.name} {problem}")

    def _bad_value(self, tensor: str, problem: str, *, warning: bool = False) -> None:
        self.fault(problem, "Encode the clip again, or use shardify drop.", warning=warning)
        self.scan.bad_values[self.scan.faults[-1]] = tensor


def hashed_pieces(store: Store, path: str, size: int, digest: xxhash.xxh3_64) -> Iterator[memoryview]:
    """A file from front to back. Each piece is given to `digest`, and is good until the next is asked for."""
    for piece in store.pieces(path, size, PIECE):
        digest.update(piece)
        yield piece
