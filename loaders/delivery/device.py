"""Getting batches onto a device. For CUDA, each goes as one parcel, and the next ones cross while this one trains.

Some batches are finished on the host first, and then copied into a parcel on a thread: those with decoded members,
those of a dataset that has stages, and those that are given to `to_device`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from loaders.delivery.buffers import BufferPool, pinnable_slot, slot_of, unpin_dropped_slots
from loaders.delivery.cuda import CudaLink, CudaTransfer
from loaders.delivery.parcels import Parcel, make_parcel, open_parcel
from loaders.planning.nesting import map_nested
from wds_tools.processes import PerProcess

T = TypeVar("T")
Device = str | int | torch.device

# By type of device. Tensors go to any other type one by one.
LINKS: dict[str, Callable[[torch.device], CudaLink]] = {"cuda": CudaLink}
_BATCHES_AHEAD = 2
_MAX_TRANSFERS = _BATCHES_AHEAD + 2  # bounds pinned memory when the device falls behind


def check_device(device: Device) -> torch.device:
    try:
        found = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        raise ValueError(f"{device!r} is not a device. Try 'cuda', 'cuda:1' or 'cpu'.") from None
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device {found} was asked for, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA "
            "devices. Check the driver, CUDA_VISIBLE_DEVICES and the torch build, or use 'cpu'."
        )
    return found


def ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """`items`, each made while the `count` before it are still to be given. An error comes after those items."""
    waiting: deque[T] = deque()
    source = iter(items)
    failure = None
    while failure is None:
        try:
            waiting.append(next(source))
        except Exception as error:
            failure = error
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
    if not isinstance(failure, StopIteration):
        raise failure


class _Transfers:
    """Holds each buffer until the device has copied it. Until then the pool cannot lend it again."""

    def __init__(self, link: CudaLink) -> None:
        self._link = link
        self._under_way: deque[tuple[CudaTransfer, torch.Tensor]] = deque()

    def send(self, parcel: Parcel) -> tuple[CudaTransfer, Any]:
        self._let_go_of_ended()
        unpin_dropped_slots()
        if len(self._under_way) >= _MAX_TRANSFERS:
            self._wait_for_oldest()
        slot = slot_of(parcel.buffer)
        if slot:
            slot.pin(self._link.pin)
        transfer = self._link.send(parcel.buffer)
        self._under_way.append((transfer, parcel.buffer))
        return transfer, parcel.contents

    def receive(self, sent: tuple[CudaTransfer, Any]) -> Any:
        transfer, contents = sent
        return open_parcel(contents, transfer.receive())

    def _let_go_of_ended(self) -> None:
        while self._under_way and self._under_way[0][0].has_ended():
            self._under_way.popleft()

    def _wait_for_oldest(self) -> None:
        self._under_way[0][0].wait()
        self._under_way.popleft()

    def wait_for_all(self) -> None:
        while self._under_way:
            self._wait_for_oldest()
        unpin_dropped_slots()


class Destination:
    """A device, with the stream and the pinned buffers that one loader uses for it."""

    def __init__(self, device: Device) -> None:
        self.device = check_device(device)
        self.takes_parcels = self.device.type in LINKS
        self.pool = PerProcess(partial(BufferPool, pinnable_slot))
        self._link = PerProcess(partial(_make_link, self.device))

    def deliver(self, items: Iterable[Any]) -> Iterator[Any]:
        """`items`, with every tensor in them on the device."""
        if self.takes_parcels:
            return self.deliver_parcels(self._as_parcels(items))
        return map(self._move_one_by_one, items)

    def deliver_singly(self, items: Iterable[Any]) -> Iterator[Any]:
        """Like `deliver`, but no item is taken before it is asked for."""
        if not self.takes_parcels:
            return self.deliver(items)
        return self.deliver_parcels(map(partial(make_parcel, pool=self.pool.get()), items), 0)

    def deliver_parcels(self, parcels: Iterable[Parcel], batches_ahead: int = _BATCHES_AHEAD) -> Iterator[Any]:
        """The device is only called from the consuming thread, so nothing disturbs a capture of a CUDA graph."""
        transfers = _Transfers(self._link.get())
        try:
            yield from map(transfers.receive, ahead(map(transfers.send, parcels), batches_ahead))
        finally:
            transfers.wait_for_all()

    def _as_parcels(self, items: Iterable[Any]) -> Iterator[Parcel]:
        """Batches that were not read into parcels are copied into them, on a thread."""
        with ThreadPoolExecutor(1, "wds-tools-parcel") as thread:
            parcels = map(partial(thread.submit, partial(make_parcel, pool=self.pool.get())), items)
            yield from map(Future.result, ahead(parcels, 1))

    def _move_one_by_one(self, item: Any) -> Any:
        return map_nested(item, torch.Tensor, self._move)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        lacks_type = self.device.type == "mps" and tensor.dtype == torch.float64
        return tensor.to(self.device, torch.float32 if lacks_type else tensor.dtype)


def _make_link(device: torch.device) -> CudaLink:
    return LINKS[device.type](device)


class OnDevice:
    """Any iterable of batches, moved."""

    def __init__(self, batches: Any, destination: Destination) -> None:
        self._batches = batches
        self._destination = destination
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self._batches, "state_dict"):
            return self._destination.deliver_singly(self._batches)  # or its state would count what was read ahead
        return self._destination.deliver(self._batches)

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self)
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._batches)
