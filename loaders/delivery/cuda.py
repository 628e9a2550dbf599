"""The few calls that are made to CUDA. Tests put a stand-in with the same methods in its place."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class CudaTransfer:
    """One buffer on its way to the device."""

    def __init__(self, arrived: torch.Tensor, event: torch.cuda.Event) -> None:
        self._arrived = arrived
        self._event = event

    def receive(self) -> torch.Tensor:
        """The device's copy, for work that is queued on the current stream from now on. The host does not wait."""
        arrived = self._arrived
        del self._arrived
        stream = torch.cuda.current_stream(arrived.device)
        stream.wait_event(self._event)
        arrived.record_stream(stream)  # or the side stream could use its memory again too soon
        return arrived

    def has_ended(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


class CudaLink:
    """One side stream for a loader's whole life. A new one each epoch would strand the allocator's cached blocks."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def pin(self, address: int, size: int) -> Callable[[], None]:
        """Returns how to undo it."""
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
        if status == 0:
            return partial(_unpin, self._device, address)
        # CUDA reports the failure again at the next launch, which should not be one of the trainer's.
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)
        warnings.warn(f"Memory cannot be pinned (CUDA error {status}), so copies to the GPU are slower.", stacklevel=1)
        return lambda: None

    def send(self, buffer: torch.Tensor) -> CudaTransfer:
        """`buffer` must stay as it is until the transfer has ended."""
        with torch.cuda.stream(self._stream):
            arrived = buffer.to(self._device, non_blocking=True)
        return CudaTransfer(arrived, self._stream.record_event())


def _unpin(device: torch.device, address: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
