"""Any object with `__len__` and `__getitem__` as a source. Each item is read once, by the worker that is free."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from wds_tools.dataset.clips import clip_digest
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.structure import Flattened, as_column
from wds_tools.format.tensors import RawTensor
from wds_tools.format.time_rules import TimeOption, parse_time_rules, resolve_time, time_texts
from wds_tools.processes import PerProcess, default_workers, map_processes
from wds_tools.sources.base import Entry
from wds_tools.sources.user_code import call_users, keeping_random_states, own_file_positions, seed_everything
from wds_tools.units import some

OPTIONS = ("id", "time_axis")
_BYTES_A_RUN = 4 << 20  # of the items that a worker reads at a time
_ITEMS_A_RUN = 64
_RUNS_A_WORKER = 16  # at the least, so that all workers end together
_LOOKS = [(0, 0), (0, 1), (0.5, 0), (1, 0)]  # how far along the dataset, and which draw
_WAY_TO_WORKERS = "If its handles do not survive a fork, pass a function that makes the dataset"
_WHOLE = 1 << 40  # a span that no clip exceeds


def is_dataset(value: Any) -> bool:
    """A class is not one, but a function that makes one."""
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


class _Look(NamedTuple):
    """A look at one item. Its size and digest are 0 if it cannot be read."""

    length: int  # of the dataset
    size: int
    digest: int


class UserDataset:
    """`given` is the dataset, or a function that makes it, which each worker then calls for itself.

    A dataset is read in this process unless `workers` asks for more, as in a DataLoader: only its user knows whether
    it survives a fork. With `scans_ids` every item is read a further time, which comparing with stored clips needs.
    """

    layout = "dataset"

    def __init__(
        self, given: Any, workers: int | None, *, scans_ids: bool, id: str | None = None, time_axis: TimeOption = ()
    ) -> None:
        self._given = given
        self._id = id
        self._scans_ids = scans_ids and id is not None
        self._time_axis = time_texts(time_axis)
        self._rules = parse_time_rules(self._time_axis)
        self.workers = workers or (1 if is_dataset(given) else default_workers())
        self._home: int | None = os.getpid()
        self._opened: PerProcess[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_home": None, "_opened": None}

    def options(self) -> dict[str, Any]:
        return {"id": self._id, "time_axis": list(self._time_axis)}

    def scan(self) -> Iterator[Entry | DataError | str]:
        looks = list(self._on_workers(self._look, _LOOKS))
        if self._is_shared_with_workers() and not any(look.digest for look in looks):
            looks = list(map(self._look, _LOOKS))
            if any(look.digest for look in looks):
                self.workers = 1
                yield f"Warning: the dataset fails in a worker, so one process has read it. {_WAY_TO_WORKERS}."
        first, again, middle, last = looks
        is_random = first != again
        if is_random:
            yield (
                "Warning: item 0 differs each time that it is read, and converting freezes one draw of each item. "
                "Convert the dataset without its random crops and dropout, and let a recipe draw those."
            )
        sizes = [look.size for look in (first, middle, last) if look.size]
        size = sum(sizes) // max(len(sizes), 1)
        # A resumed run keeps its shards while these items stay the same, and so do the parts of one conversion.
        stamp = "" if is_random else f"{first.digest} {middle.digest} {last.digest}"
        for number, clip_id in enumerate(self._ids(first.length, size)):
            if isinstance(clip_id, DataError):
                yield clip_id
            else:
                yield Entry(id=clip_id, size=size, ref=number, origin=_origin(number), stamp=stamp)

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        numbers = [entry.ref for entry in entries]
        if self._free_workers() == 1:
            yield from self._clips(numbers)
            return
        for clips in self._on_workers(self._copied_clips, self._runs(numbers, entries[0].size)):
            yield from clips

    def _ids(self, length: int, size: int) -> Iterator[str | DataError]:
        if not self._scans_ids:
            yield from map(str, range(length))  # reading then reveals the real ones
            return
        for ids in self._on_workers(self._read_ids, self._runs(range(length), size)):
            yield from ids

    def _is_shared_with_workers(self) -> bool:
        return self.workers > 1 and is_dataset(self._given)

    def _free_workers(self) -> int:
        return self.workers if os.getpid() == self._home else 1

    def _on_workers(self, function: Any, jobs: Sequence[Any]) -> Iterator[Any]:
        """This process never touches a dataset that workers read, as its handles would then be open when they fork."""
        results = map_processes(function, jobs, self._free_workers(), in_order=True, always_apart=True)
        return (result for _, result in results)

    def _runs(self, numbers: Sequence[int], item_bytes: int) -> list[Sequence[int]]:
        even_share = math.ceil(len(numbers) / (_RUNS_A_WORKER * self.workers))
        count = max(min(_BYTES_A_RUN // max(item_bytes, 1), _ITEMS_A_RUN, even_share), 1)
        return [numbers[first : first + count] for first in range(0, len(numbers), count)]

    def _dataset(self) -> Any:
        self._opened = self._opened or PerProcess(self._open)
        return self._opened.get()

    def _open(self) -> Any:
        if self._home not in (None, os.getpid()):
            own_file_positions()
        dataset = self._given
        if not is_dataset(dataset):
            seed_everything(0)  # so that a random split or shuffle comes out alike in every worker
            dataset = call_users("The function that makes the dataset", dataset)
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise ValueError(
                f"The dataset is a dict, with the keys {some(list(map(str, dataset)))}. Convert one of them."
            )
        if not is_dataset(dataset):
            raise ValueError(
                f"A {type(dataset).__name__} has no __len__ and __getitem__. To store what a loop gives, pass each "
                "item to wds_tools.DatasetWriter."
            )
        return dataset

    def _look(self, job: tuple[float, int]) -> _Look:
        place, draw = job
        with keeping_random_states():
            length = call_users("The dataset's __len__", len, self._dataset())
            if not length:
                raise DataError("The dataset has no items.")
            number = int(place * (length - 1))
            clip = attempt(_origin(number), lambda: CheckedClip(self._clip(number, seed=number + draw)))
        if isinstance(clip, DataError):
            return _Look(length, 0, 0)
        return _Look(length, clip.nbytes, clip_digest(clip, _WHOLE) ^ _digest_of_values(clip.meta))

    def _read_ids(self, numbers: Sequence[int]) -> list[str | DataError]:
        return [clip if isinstance(clip, DataError) else str(clip.id) for clip in self._clips(numbers)]

    def _copied_clips(self, numbers: Sequence[int]) -> list[Clip | DataError]:
        """A dataset may give every item in the same buffer."""
        return [clip if isinstance(clip, DataError) else _copied(clip) for clip in self._clips(numbers)]

    def _clips(self, numbers: Sequence[int]) -> Iterator[Clip | DataError]:
        with keeping_random_states():
            self._dataset()  # outside `attempt`, since skip_bad must not skip its failure
            for number in numbers:
                clip = attempt(_origin(number), self._clip, number, number)
                if isinstance(clip, DataError) and self._is_shared_with_workers():
                    clip = DataError(f"{clip} {_WAY_TO_WORKERS}.")
                yield clip

    def _clip(self, number: int, seed: int) -> Clip:
        """An item's draws depend on its number alone, so no two workers draw alike, and an append finds it again."""
        dataset = self._dataset()
        seed_everything(seed)
        flat = Flattened()
        structure = flat.add(call_users("the dataset", dataset.__getitem__, number))
        if not flat.tensors:
            raise DataError('it holds no tensor or array. For Hugging Face datasets, call with_format("torch") first')
        tensors = {name: RawTensor.of(tensor) for name, tensor in flat.tensors.items()}
        meta = flat.values | as_column(structure)
        time = resolve_time(self._rules, {name: tensor.shape for name, tensor in tensors.items()}, meta)
        return Clip(tensors=tensors, time=time, meta=meta, id=self._id_in(flat))

    def _id_in(self, flat: Flattened) -> str | None:
        if self._id is None:
            return None
        if self._id not in flat.values | flat.tensors:
            raise DataError(
                f"it has no key {self._id!r} to take its id from. Its plain values are: {some(list(flat.values))}"
            )
        value = flat.values[self._id] if self._id in flat.values else flat.tensors[self._id].tolist()
        if type(value) not in (str, int):
            raise DataError(f"its {self._id} is {value!r:.80}, but an id must be a text or a whole number")
        return str(value)


def _origin(number: int) -> str:
    return f"Item {number}"


def _digest_of_values(meta: Mapping[str, Any]) -> int:
    return xxhash.xxh3_64_intdigest(ascii(meta).encode())


def _copied(clip: Clip) -> Clip:
    tensors = {name: RawTensor(tensor.dtype, tensor.bits.copy()) for name, tensor in clip.tensors.items()}
    return replace(clip, tensors=tensors)
