"""Tensors from a worker to the training process, in shared memory that is used again.

Fresh shared memory costs more than the read itself. So a worker fills slots in memory files, which the receiver maps
once. A flag at the head of a slot is raised for each storage sent, and lowered when the receiver lets go of it. Nothing
has a name, so nothing outlives `kill -9`, and /dev/shm is not needed.
"""

import atexit
import itertools
import os
import threading
import weakref
from functools import partial
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from loaders import compat
from loaders.delivery.buffers import SMALL_BYTES, BufferPool, Slot, slot_of
from loaders.delivery.plain_tensors import is_plain
from wds_tools.processes import PerProcess

_HEAD_BYTES = 4096
_FLAG_COUNT = 32
_RETIRED = _FLAG_COUNT  # the byte after the flags
_SWEEP_SECONDS = 0.25
_serials = itertools.count()


class _SlotName(NamedTuple):
    pid: int
    serial: int


class _MappedSlot(Slot):
    """A memory file as either side sees it: a head with the flags, and then the slot."""

    def __init__(self, fd: int, capacity: int) -> None:
        # Mapped through torch, because Python's mmap keeps a descriptor open for each mapping.
        whole = torch.from_file(f"/proc/self/fd/{fd}", shared=True, size=_HEAD_BYTES + capacity, dtype=torch.uint8)
        memory = whole.numpy().data
        super().__init__(memory[_HEAD_BYTES:])
        self.head = memory[:_HEAD_BYTES]

    def is_held_by_receiver(self) -> bool:
        return self.head[:_FLAG_COUNT] != bytes(_FLAG_COUNT)

    def is_retired(self) -> bool:
        return bool(self.head[_RETIRED])

    def lower_flag(self, flag: int, pid: int) -> None:
        if os.getpid() == pid:  # a forked child that drops its copy says nothing about ours
            self.head[flag] = 0


class _WorkerSlot(_MappedSlot):
    def __init__(self, capacity: int) -> None:
        fd = compat.memory_file("wds-tools")
        os.ftruncate(fd, _HEAD_BYTES + capacity)
        super().__init__(fd, capacity)
        self.name = _SlotName(os.getpid(), next(_serials))
        self._fd: int | None = fd

    def is_free(self) -> bool:
        return super().is_free() and not self.is_held_by_receiver()

    def raise_flag(self) -> int | None:
        """None if all are in use. Only the thread that pickles for the queue calls this."""
        flag = bytes(self.head[:_FLAG_COUNT]).find(0)
        if flag < 0:
            return None
        self.head[flag] = 1
        return flag

    def give_descriptor(self) -> Any:
        """For the receiver to map. After the first time it is None."""
        handle = None if self._fd is None else DupFd(self._fd)
        self._close()
        return handle

    def retire(self) -> None:
        with _sending:
            self.head[_RETIRED] = 1
            self._close()

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


# Held while a slot is being sent or retired. Only workers take it, and they do not fork.
_sending = threading.Lock()


class _Storage:
    """All the values of one storage. pickle sends an object once, so views that share this arrive as views."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())

    def __reduce__(self) -> tuple[Any, ...]:
        values = self._values
        slot = slot_of(values)
        if isinstance(slot, _WorkerSlot):
            with _sending:
                flag = None if slot.is_retired() else slot.raise_flag()
                if flag is not None:
                    place = slot.name, slot.give_descriptor(), slot.capacity, flag
                    return _receive, (*place, values.nbytes, values.dtype)
        if values.nbytes < SMALL_BYTES:
            return _receive_small, (values.view(torch.uint8).numpy().tobytes(), values.dtype)
        return tuple(reduce_tensor(values))


# An entry lives as long as the pickler that is sending it.
_storages: weakref.WeakValueDictionary[tuple[int, int, torch.dtype], _Storage] = weakref.WeakValueDictionary()


def _send(tensor: torch.Tensor) -> tuple[Any, ...]:
    """How a worker pickles a tensor. It is not done for batches, so that it still works after a stage repacks one."""
    if not is_plain(tensor):
        return tuple(reduce_tensor(tensor))
    memory = tensor.untyped_storage()
    key = memory.data_ptr(), memory.nbytes(), tensor.dtype
    storage = _storages.get(key)
    if storage is None:
        storage = _storages[key] = _Storage(tensor)
    return _view, (storage, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _view(values: torch.Tensor, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> torch.Tensor:
    return values.as_strided(shape, stride, offset)


def _receive_small(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _receive(name: _SlotName, handle: Any, capacity: int, flag: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    receiver = _receiver.get()
    if handle is not None:
        receiver.map_slot(name, handle.detach(), capacity)
    slot = receiver.slots.get(name)
    if slot is None:
        raise RuntimeError(f"DataLoader worker (pid {name.pid}) exited unexpectedly.")
    return torch.frombuffer(slot.lease(size, partial(slot.lower_flag, flag, os.getpid())), dtype=dtype)


class _Receiver:
    """The slots that this process has mapped. Its thread unmaps those that will not come again, and then ends."""

    def __init__(self) -> None:
        self.slots: dict[_SlotName, _MappedSlot] = {}
        self._lock = threading.Lock()
        self._exiting = threading.Event()
        self._sweeper: threading.Thread | None = None

    def map_slot(self, name: _SlotName, fd: int, capacity: int) -> None:
        try:
            slot = _MappedSlot(fd, capacity)
        finally:
            os.close(fd)
        with self._lock:
            if not self.slots:
                sweeper = threading.Thread(target=self._sweep, name="wds-tools-unmap", daemon=True)
                sweeper.start()
                self._sweeper = sweeper  # only now, as `stop` may run at any time and cannot join an unstarted thread
            self.slots[name] = slot

    def stop(self) -> None:
        """A thread that frees a tensor while Python shuts down aborts the process."""
        self._exiting.set()
        if self._sweeper:
            self._sweeper.join()

    def _sweep(self) -> None:
        while not self._exiting.wait(_SWEEP_SECONDS):
            with self._lock:
                self.slots = self._slots_in_use()
                if not self.slots:
                    return

    def _slots_in_use(self) -> dict[_SlotName, _MappedSlot]:
        workers = {name.pid for name in self.slots}
        living = {pid for pid in workers if os.path.exists(f"/proc/{pid}")}
        return {
            name: slot
            for name, slot in self.slots.items()
            if name.pid in living and (slot.is_held_by_receiver() or not slot.is_retired())
        }


def _make_worker_pool() -> BufferPool:
    ForkingPickler.register(torch.Tensor, _send)
    return BufferPool(_WorkerSlot)


_worker_pool = PerProcess(_make_worker_pool)
_receiver = PerProcess(_Receiver)
# A new worker must not keep the slots of earlier ones alive.
os.register_at_fork(after_in_child=_receiver.get)
atexit.register(lambda: _receiver.get().stop())


def worker_pool() -> BufferPool | None:
    """The pool of this DataLoader worker. None elsewhere, and off Linux, where torch's own way is used."""
    if get_worker_info() is None or not compat.has_memory_files() or not os.path.isdir("/proc/self/fd"):
        return None
    return _worker_pool.get()
