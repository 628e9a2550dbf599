"""Tensors from a worker to the training process, in shared memory that is used again.

Fresh shared memory costs more than the read itself. So a worker fills `memfd` slots, which the receiver maps once.
A flag at the head of a slot is raised for each tensor sent, and lowered when the receiver lets go of it. Nothing has
a name, so nothing outlives `kill -9`, and /dev/shm is not needed.
"""

import atexit
import itertools
import os
import threading
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from loaders.buffers import SMALL_BYTES, Pool, Slot
from wds_tools.processes import PerProcess

_HEAD = 4096
_FLAGS = 32
_RETIRED = _FLAGS
_LOWERED = bytes(_FLAGS)
_SWEEP_SECONDS = 0.25
_serials = itertools.count()


def _map(fd: int, size: int) -> memoryview:
    # Through torch, because Python's mmap keeps a descriptor open for each mapping.
    return torch.from_file(f"/proc/self/fd/{fd}", shared=True, size=size, dtype=torch.uint8).numpy().data


class _SharedSlot(Slot):
    def _allocate(self) -> memoryview:
        self.name = (os.getpid(), next(_serials))
        self.fd: int | None = os.memfd_create("wds-tools")
        os.ftruncate(self.fd, _HEAD + self.capacity)
        whole = _map(self.fd, _HEAD + self.capacity)
        self.head = whole[:_HEAD]
        self.address = np.frombuffer(whole, np.uint8).ctypes.data + _HEAD
        return whole[_HEAD:]

    def is_free(self) -> bool:
        return super().is_free() and self.head[:_FLAGS] == _LOWERED

    def give_descriptor(self) -> Any:
        """For the receiver to map, the first time only."""
        handle = None if self.fd is None else DupFd(self.fd)
        self._close()
        return handle

    def retire(self) -> None:
        self.head[_RETIRED] = 1
        self._close()

    def _close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


def _reduce(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Registered for tensors, not batches, so that it still works after a stage has repacked a batch."""
    plain = tensor.layout == torch.strided and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)
    if not plain or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return tuple(reduce_tensor(tensor))
    storage, pool = tensor.untyped_storage(), _worker_pool.get()
    view = (tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    if storage.nbytes() < SMALL_BYTES:
        return _rebuild_small, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes(), *view)
    address = storage.data_ptr()
    with pool.lock:
        for slot in pool.slots:
            if (
                isinstance(slot, _SharedSlot)
                and slot.address == address
                and (flag := bytes(slot.head[:_FLAGS]).find(0)) >= 0
            ):
                slot.head[flag] = 1
                return _rebuild, (slot.name, slot.give_descriptor(), slot.capacity, flag, storage.nbytes(), *view)
    return tuple(reduce_tensor(tensor))


def _rebuild_small(data: bytes, dtype: torch.dtype, shape: Any, stride: Any, offset: int) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).as_strided(shape, stride, offset)


class _Receiver:
    """The slots that this process has mapped. Its thread lives only while there are some."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int], memoryview] = {}
        self._lock, self._exiting = threading.Lock(), threading.Event()
        self._sweeper: threading.Thread | None = None

    def add(self, name: tuple[int, int], fd: int, capacity: int) -> None:
        try:
            memory = _map(fd, _HEAD + capacity)
        finally:
            os.close(fd)
        with self._lock:
            if not self.slots:
                sweeper = threading.Thread(target=self._sweep, name="wds-tools-unmap", daemon=True)
                sweeper.start()
                self._sweeper = sweeper  # only now, as `stop` may run at any time and cannot join an unstarted thread
            self.slots[name] = memory

    def stop(self) -> None:
        """A thread that frees a tensor while Python shuts down aborts the process."""
        self._exiting.set()
        if self._sweeper:
            self._sweeper.join()

    def _sweep(self) -> None:
        while not self._exiting.wait(_SWEEP_SECONDS):
            with self._lock:
                living = {pid for pid in {pid for pid, _ in self.slots} if os.path.exists(f"/proc/{pid}")}
                self.slots = {
                    name: memory
                    for name, memory in self.slots.items()
                    if name[0] in living and not (memory[_RETIRED] and memory[:_FLAGS] == _LOWERED)
                }
                if not self.slots:
                    return


def _rebuild(
    name: tuple[int, int], handle: Any, capacity: int, flag: int, size: int, dtype: Any, *view: Any
) -> torch.Tensor:
    receiver = _receiver.get()
    if handle is not None:
        receiver.add(name, handle.detach(), capacity)
    memory = receiver.slots.get(name)
    if memory is None:
        raise RuntimeError(f"DataLoader worker (pid {name[0]}) exited unexpectedly.")
    lease = np.frombuffer(memory, np.uint8, size, _HEAD)
    weakref.finalize(lease, _lower, memory, flag, os.getpid()).atexit = False
    return torch.frombuffer(lease, dtype=dtype).as_strided(*view)


def _lower(memory: memoryview, flag: int, pid: int) -> None:
    if os.getpid() == pid:  # a forked child that drops its copy says nothing about ours
        memory[flag] = 0


def _make_worker_pool() -> Pool:
    ForkingPickler.register(torch.Tensor, _reduce)
    return Pool(_SharedSlot)


_worker_pool = PerProcess(_make_worker_pool)
_receiver = PerProcess(_Receiver)
# A new worker must not keep the slots of earlier ones alive.
os.register_at_fork(after_in_child=_receiver.get)
atexit.register(lambda: _receiver.get().stop())


def handover_pool() -> Pool | None:
    """The pool of this DataLoader worker. None elsewhere, and off Linux, where torch's own way is used."""
    possible = get_worker_info() is not None and hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
    return _worker_pool.get() if possible else None
