"""Which epoch the next pass is, so that none repeats by accident; and the one that a dataset's new loaders start in."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from loaders.order.cursor import Cursor, Weights
from loaders.sharing import SharedValue


class Progress(Enum):
    UNUSED = auto()
    BEGUN = auto()
    FINISHED = auto()


@dataclass(frozen=True)
class Standing:
    """Where the last pass started, and how it went."""

    start: Cursor
    progress: Progress = Progress.UNUSED
    unfinished_before: int = 0  # passes in a row

    def following(self, *, is_shuffled: bool) -> "Standing":
        """That of the next pass. One unfinished pass was a look at a batch; more are a loop of a fixed length."""
        if self.progress is Progress.UNUSED:
            return self
        next_epoch = self.start.at_epoch(self.start.epoch + 1)
        if self.progress is Progress.FINISHED:
            return Standing(next_epoch)
        moves_on = is_shuffled and self.unfinished_before > 0
        return Standing(next_epoch if moves_on else self.start, Progress.UNUSED, self.unfinished_before + 1)


@dataclass(frozen=True)
class Outlook:
    """How a dataset was last used."""

    standing: Standing
    next_weights: Weights | None = None  # of a mix; no pass has begun with them yet
    is_read_elsewhere: bool = False  # by a Loader or by workers, so that the dataset cannot tell how far
    calls: int = 0  # of `set_epoch` and `set_weights`
    epoch_calls: int = 0
    stock_passes: tuple[Any, ...] = ()  # the latest, for their workers to find


@dataclass(frozen=True)
class LoaderStart:
    """What a new Loader goes on from: the Loader before it, or the dataset's `set_epoch` and `set_weights`."""

    standing: Standing
    next_weights: Weights | None = None
    is_chosen: bool = False  # whether `set_epoch` put it there, and no Loader has moved it since


class Epochs:
    """A dataset and its staged copies have one between them. `fetch`, stock loaders and new Loaders go by it.

    Loaders leave their epoch here, but once they are made they follow only the dataset's own `set_epoch` and
    `set_weights`. So no Loader moves another. Nor does a stock pass move any Loader: one rank alone may go through
    the dataset before training, and must still start in the same epoch as the others.
    """

    def __init__(self, start: Cursor) -> None:
        self.shared = SharedValue(Outlook(Standing(start)))
        self.for_new_loaders = LoaderStart(Standing(start))
        # What the Loaders of this process follow. They ask at every step.
        self.epoch_calls = 0
        self.calls_for_other_epochs = 0  # how many had been made when the chosen epoch last changed
        self.chosen_epoch = 0
        self.weight_calls = 0
        self.chosen_weights: Weights | None = None

    @property
    def outlook(self) -> Outlook:
        return self.shared.get()

    @property
    def current(self) -> Cursor:
        """For reads outside any pass."""
        return self.outlook.standing.start

    def update(self, **changes: Any) -> None:
        with self.shared.locked():
            self.shared.set(replace(self.outlook, **changes))

    def choose(self, epoch: int) -> None:
        if epoch != self.chosen_epoch:
            self.calls_for_other_epochs = self.epoch_calls
        self.epoch_calls += 1
        self.chosen_epoch = epoch
        start = self.for_new_loaders.standing.start.at_epoch(epoch)
        self.for_new_loaders = replace(self.for_new_loaders, standing=Standing(start), is_chosen=True)
        self.update(
            standing=Standing(self.current.at_epoch(epoch)),
            is_read_elsewhere=False,
            calls=self.epoch_calls + self.weight_calls,
            epoch_calls=self.epoch_calls,
        )

    def choose_weights(self, weights: Weights) -> None:
        self.weight_calls += 1
        self.chosen_weights = weights
        self.for_new_loaders = replace(self.for_new_loaders, next_weights=weights)
        self.update(next_weights=weights, calls=self.epoch_calls + self.weight_calls)
