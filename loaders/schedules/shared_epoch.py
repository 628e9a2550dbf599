"""A dataset's epoch and a mix's weights, as worker processes and new Loaders find them."""

from loaders.order.base import Cursor, Mixture, Weights
from loaders.order.turns import Turns
from loaders.schedules.ranks import this_worker
from loaders.schedules.shared_numbers import SharedCursor, SharedNumbers


class SharedEpoch:
    """The epoch that `fetch` and stock loaders use, and that a new Loader starts from.

    A dataset and its staged copies have one between them. Loaders leave their epoch here, but once they are made they
    follow only what the dataset's own `set_epoch` announces. So no Loader moves another. The same goes for the
    weights of a mix, which has `turns`.
    """

    def __init__(self, turns: Turns | None = None) -> None:
        self.epoch = 0
        self.announcements = 0
        self.announcements_of_other_epochs = 0  # how many had been made when the announced epoch last changed
        self.announced_epoch = 0
        self.is_announced = False  # whether nothing has moved the epoch since
        self.loader_has_begun = False  # whether the last Loader to use the dataset is past its epoch's start
        self.loader_has_finished = False  # whether it has delivered its epoch's last batch
        self.weight_changes = 0
        self.announced_weights: Weights | None = None
        self.weight_count = len(turns.first_weights) if turns else 0
        self._turns = turns
        self._mixture: Mixture | None = None
        self._next_weights: Weights | None = None  # no pass has begun with them yet
        self._for_workers = SharedCursor(self.weight_count)
        # Its epoch + 1, or 0 if there has been none; its workers; and the weight changes that it knew of.
        self._last_stock_pass = SharedNumbers(3)

    def announce(self, epoch: int) -> None:
        if epoch != self.announced_epoch:
            self.announcements_of_other_epochs = self.announcements
        self.announcements += 1
        self.announced_epoch = epoch
        self.move_to(epoch)
        self.is_announced = True

    def announce_weights(self, weights: Weights) -> None:
        mixture, _ = self.weighting()
        self.weight_changes += 1
        self.announced_weights = weights
        self.keep_weighting(mixture, weights)

    def weighting(self) -> tuple[Mixture | None, Weights | None]:
        """The mixture of the last pass, and the weights that wait for the next one."""
        epoch_after, workers, changes = self._last_stock_pass.current()
        if epoch_after and workers and changes == self.weight_changes:  # workers have begun a pass with them
            self._mixture = self._start().mixture
            self._next_weights = None
        return self._mixture, self._next_weights

    def keep_weighting(self, mixture: Mixture | None, next_weights: Weights | None) -> None:
        self._mixture = mixture
        self._next_weights = next_weights
        self._for_workers.post(self.weight_changes, self._start())

    def reweighted(self, start: Cursor, weights: Weights | None, reached: Cursor) -> Cursor:
        return self._turns.reweighted(start, weights, reached) if self._turns else start

    def _start(self) -> Cursor:
        start = Cursor(self.epoch, mixture=self._mixture)
        return self.reweighted(start, self._next_weights, start)

    def move_to(self, epoch: int) -> None:
        weighting = self.weighting()
        self.epoch = epoch
        self.is_announced = False
        self.loader_has_begun = False
        self.loader_has_finished = False
        self.keep_weighting(*weighting)
        self._last_stock_pass.post(0, 0, 0)

    def start_here(self, loaded: Cursor | None) -> Cursor:
        """Where a pass starts that has neither a Loader nor workers. The next weights come into force there."""
        mixture, next_weights = self.weighting()
        start = loaded or Cursor(self.epoch, mixture=mixture)
        start = self.reweighted(start, next_weights, start)
        if self._turns:
            self.keep_weighting(start.mixture, None)
        return start

    def start_in_worker(self) -> tuple[int, Cursor]:
        """How often the weights have been changed, and where a stock loader's pass starts."""
        return self._for_workers.at_pass_start()

    def epoch_now(self) -> int:
        """For reads outside any pass. A worker, even a persistent one, has the epoch that its parent last set."""
        return self._for_workers.current()[1].epoch if this_worker().workers else self.epoch

    def note_stock_pass(self, epoch: int, workers: int, weight_changes: int) -> None:
        self._last_stock_pass.reply(epoch + 1, workers, weight_changes)

    def has_had_stock_pass(self, epoch: int) -> bool:
        return self._last_stock_pass.current()[0] == epoch + 1

    def is_read_elsewhere(self) -> bool:
        """Whether workers or a Loader took batches, so that this process's dataset does not know how many."""
        return self.loader_has_begun or bool(self._last_stock_pass.current()[1])
