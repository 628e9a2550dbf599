"""Accelerate: its parallelism, the end of an epoch under `accumulate`, its second split, and `skip_first_batches`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from loaders import compat
from loaders.adapters import transformers
from loaders.epochs import Epochs

_LOADERS = "accelerate.data_loader"


def _state_module() -> Any:
    """None unless the program has made an Accelerator."""
    module = sys.modules.get("accelerate.state")
    return module if module and module.is_initialized() else None


def ranks_with_one_batch() -> int:
    """Under tensor, context or sequence parallelism, that many neighbouring ranks need the same batches."""
    module = _state_module()
    parallelism = getattr(module.AcceleratorState(), "parallelism_config", None) if module else None
    return int(parallelism.non_data_parallel_size) if parallelism else 1


@dataclass(eq=False)
class _PassEnd:
    end_of_dataloader: bool = False
    remainder: int = -1  # no examples are to be cut from gathered metrics, as `__filler__` marks them


def telling_the_end(batches: Iterator[Any], is_last: Callable[[int], bool]) -> Iterator[Any]:
    """`accumulate` synchronises gradients at the batch for whose number, from 1, `is_last` holds."""
    module = _state_module()
    if not module:
        yield from batches
        return
    end = _PassEnd()
    count = 0
    with compat.as_accelerates_loader(module.GradientState(), end):
        for batch in batches:
            count += 1
            end.end_of_dataloader = is_last(count)
            yield batch
            del batch


def is_iterating() -> bool:
    """Whether a DataLoader that Accelerate has made is beginning a pass."""
    return any(frame.f_code.co_name == "__iter__" for frame in compat.calling_frames(_LOADERS))


def refuse_second_split() -> None:
    """A prepared DataLoader deals its batches out again, so each rank would keep 1/N of its share."""
    for frame in compat.calling_frames(_LOADERS):
        if type(frame.f_locals.get("self")).__name__ != "SkipDataLoader":
            raise ValueError(
                "This dataset is already split between ranks, and accelerator.prepare() would split it again. "
                "Use loaders.Loader or wds.WebLoader, which prepare() leaves alone."
            )


class PreparedEpochs:
    """A prepared DataLoader sets its dataset's epoch to its own count of passes, which begins at 0 after a resume.

    That would undo the user's `set_epoch`, and repeat the first epochs. So the count goes on from what the user chose.
    """

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._own_calls = 0  # how many calls the epochs had had after the last of Accelerate's
        self._offset = 0

    def choose(self, epoch: int) -> None:
        epochs = self._epochs
        if not is_iterating():
            epochs.choose(epoch)
            return
        if epochs.epoch_calls != self._own_calls:
            self._offset = epochs.chosen_epoch - epoch
        epochs.choose(max(epoch + self._offset, 0))
        self._own_calls = epochs.epoch_calls


class _AsDataset(IterableDataset[Any]):
    """A whole Loader, to be wrapped in a DataLoader of Accelerate's."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


def _unchanged(batch: Any) -> Any:
    return batch


class Skippable:
    """What `skip_first_batches` asks of a loader, to build a DataLoader that passes its batches on."""

    batch_size = None
    drop_last = False
    prefetch_factor = None
    collate_fn = staticmethod(_unchanged)
    generator = torch.Generator()  # or that DataLoader would draw from the global one
    sampler: Any
    _dataset: Any

    @property
    def dataset(self) -> Any:
        # Accelerate would iterate the bare dataset, without the loader's workers, stages, device and position.
        innermost = next(compat.calling_frames(_LOADERS), None)
        if innermost is None or innermost.f_code.co_name != "skip_first_batches":
            return self._dataset
        if (epoch := transformers.epoch_being_resumed()) is not None:
            self.sampler.set_epoch(epoch)
        return _AsDataset(self)

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = dataset
