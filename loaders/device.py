"""Getting batches onto a device, the next one while this one trains."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from loaders.unfinished import Unfinished

Device = str | int | torch.device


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


def finishes_batches(device: torch.device) -> bool:
    """Whether padding and widening are better left to the device than done while reading."""
    return device.type == "cuda"


def _each_tensor(item: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(item, torch.Tensor | Unfinished):
        return function(item)
    if isinstance(item, Mapping):
        return {name: _each_tensor(value, function) for name, value in item.items()}
    if isinstance(item, list | tuple):
        values = [_each_tensor(value, function) for value in item]
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    return item


def _moved(item: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def one(value: torch.Tensor | Unfinished) -> torch.Tensor:
        return value.with_values(move(value.values)).finish() if isinstance(value, Unfinished) else move(value)

    return _each_tensor(item, one)


def on_device(items: Iterable[Any], device: torch.device) -> Iterator[Any]:
    if device.type == "cuda":
        return _on_cuda(items, torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
    return map(lambda item: _moved(item, lambda tensor: tensor.to(device)), items)  # noqa: C417  holds no batch


def _on_cuda(items: Iterable[Any], device: torch.device) -> Iterator[Any]:
    side = torch.cuda.Stream(device)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        # pin_memory copies into torch's pool of pinned buffers, which frees each one only after its transfer.
        # So our own buffer is free at once, and none is reused under a transfer.
        return (tensor.pin_memory() if tensor.is_cpu and tensor.numel() else tensor).to(device, non_blocking=True)

    def send(item: Any) -> tuple[Any, Any]:
        with torch.cuda.device(device), torch.cuda.stream(side):
            return _moved(item, move), side.record_event()

    def receive(sent: Future[tuple[Any, Any]]) -> Any:
        (item, arrived), stream = sent.result(), torch.cuda.current_stream(device)
        stream.wait_event(arrived)
        _each_tensor(item, lambda tensor: tensor.record_stream(stream))  # or the side stream could reuse its memory
        return item

    return one_ahead(items, send, receive)


def one_ahead(items: Iterable[Any], send: Callable[[Any], Any], receive: Callable[[Future[Any]], Any]) -> Iterator[Any]:
    """`send` runs on a thread, one item ahead of `receive`. An error comes after the items before it."""
    sent: list[Future[Any]] = []
    with ThreadPoolExecutor(1, "wds-tools-device") as pool:
        source = iter(items)
        while True:
            try:
                sent.append(pool.submit(send, next(source)))
            except StopIteration:
                break
            except Exception:
                if sent:
                    yield receive(sent.pop())
                raise
            if len(sent) > 1:
                yield receive(sent.pop(0))
        if sent:
            yield receive(sent.pop())


class _OnDevice:
    def __init__(self, batches: Any, device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        # A Loader moves them itself, or the batch that is copied ahead would count as delivered.
        own = getattr(self._batches, "_iterate_onto", None)
        return own(self._device) if own else on_device(self._batches, self._device)

    def __next__(self) -> Any:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._batches)


def to_device(batches: Iterable[Any], device: Device) -> Iterable[Any]:
    """`batches` with every tensor on `device`. On CUDA the next batch is copied while this one is in use."""
    return _OnDevice(batches, check_device(device))
