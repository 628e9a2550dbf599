"""What a kernel reports. loaders/reading/c/plan.h has the same numbers."""

from enum import IntEnum
from typing import NamedTuple


class ReadFault(IntEnum):
    NONE = 0
    BAD_READ = 1  # these three mean that the plan is out of bounds
    BAD_COPY = 2
    BAD_FILL = 3
    CUT_OFF = 4
    WRONG_CHECKSUM = 5
    IO_ERROR = 6


class Outcome(NamedTuple):
    """A kernel stops at the first fault. The rows before it are done, and the outputs of the others hold anything."""

    fault: int
    row: int  # of `fills` for BAD_FILL, and otherwise of `reads`
    errno: int = 0
    check_nanoseconds: int = 0  # the clocks run only when they are asked for
    copy_nanoseconds: int = 0
