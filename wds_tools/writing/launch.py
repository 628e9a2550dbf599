"""Telling whether two ranks were launched together, as torchrun and srun launch them."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash


class Closing(NamedTuple):
    """When a rank closed, and in which process."""

    milliseconds: int
    process: str

    @classmethod
    def now(cls) -> "Closing":
        process = xxhash.xxh3_64_hexdigest(ascii([socket.gethostname(), os.getpid()]).encode())
        return cls(int(1000 * time.time()), process)

    def is_of_this_launch(self) -> bool:
        """Whether it was another process, at a time when this one was running already."""
        now = Closing.now()
        return self.process != now.process and self.milliseconds >= now.milliseconds - 1000 * _age_in_seconds()


def _age_in_seconds() -> float:
    """Of this process. Where the system does not say, it counts as old enough for anything."""
    with suppress(OSError):
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        started = int(fields_after_name[19]) / os.sysconf("SC_CLK_TCK")
        return time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return time.time()
