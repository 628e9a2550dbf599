"""The kernel runs a CopyPlan. It is the C extension where that was compiled, and otherwise its NumPy twin."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from loaders.planning.copy_plan import CopyPlan
from loaders.reading import numpy_kernel
from loaders.reading.numpy_kernel import Shard
from loaders.reading.outcome import Outcome, ReadFault
from wds_tools.errors import DataError

NUMPY = "NumPy"
_OUT_OF_BOUNDS = (ReadFault.BAD_READ, ReadFault.BAD_COPY, ReadFault.BAD_FILL)


def _import_extension() -> ModuleType | None:
    try:
        return importlib.import_module("loaders.reading._kernel")
    except ModuleNotFoundError:
        return None


_extension = _import_extension()
# The kernels that can run here, fastest first: the compiled one for each instruction set, and then the twin.
KERNELS: tuple[str, ...] = (*_extension.instruction_sets(), NUMPY) if _extension else (NUMPY,)


@dataclass
class Clocks:
    check_seconds: float = 0.0
    copy_seconds: float = 0.0


@dataclass(frozen=True)
class Kernel:
    choice: int = 0  # a place in KERNELS. A name would not do after unpickling on another processor
    clocks: Clocks | None = None  # for measuring on one thread

    def __str__(self) -> str:
        if KERNELS[self.choice] == NUMPY:
            return "the NumPy kernel"
        return f"the compiled kernel ({KERNELS[self.choice]})"

    def attempt(self, plan: CopyPlan, shards: Sequence[Shard], outputs: Sequence[np.ndarray], verify: bool) -> Outcome:
        """`shards` has a file descriptor, or bytes in memory, for each number in the plan's SHARD column."""
        if _extension is None or KERNELS[self.choice] == NUMPY:
            return numpy_kernel.run(plan, shards, outputs, verify=verify)
        tables = plan.reads, plan.copies, plan.copies.shape[1], plan.fills, plan.fills.shape[1]
        timed = self.clocks is not None
        return Outcome(*_extension.run(tuple(shards), *tables, tuple(outputs), verify, timed, self.choice))

    def run(self, plan: CopyPlan, shards: Sequence[Shard], outputs: Sequence[np.ndarray], verify: bool) -> Outcome:
        """Like `attempt`, but it returns only the faults that a second try might mend."""
        outcome = self.attempt(plan, shards, outputs, verify)
        if outcome.fault in _OUT_OF_BOUNDS:
            what = "padding" if outcome.fault == ReadFault.BAD_FILL else plan.describe(plan.reads[outcome.row])
            raise DataError(f"The index gives {what} a place that its size does not allow. Run shardify validate.")
        if self.clocks:
            self.clocks.check_seconds += outcome.check_nanoseconds / 1e9
            self.clocks.copy_seconds += outcome.copy_nanoseconds / 1e9
        return outcome
