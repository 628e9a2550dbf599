"""The kernel in NumPy. It is the specification of the C one, and it runs where that was not compiled."""

import math
import os
import time
from collections.abc import Sequence
from functools import cache

import numpy as np
import xxhash

from loaders.planning import copy_plan as column
from loaders.planning.copy_plan import CopyPlan
from loaders.reading.outcome import Outcome, ReadFault

Shard = int | np.ndarray  # a file descriptor, or bytes in memory
Row = list[int]
_LARGEST = (1 << 63) - 1


def run(plan: CopyPlan, shards: Sequence[Shard], outputs: Sequence[np.ndarray], *, verify: bool) -> Outcome:
    """Do the fills. Then fetch each stored tensor, check it, and do its copies."""
    started = time.perf_counter_ns()
    for number, fill in enumerate(plan.fills.tolist()):
        if not _is_valid_block(fill, outputs, stored_size=None):
            return Outcome(ReadFault.BAD_FILL, number)
        _fill(fill, outputs)
    checking = 0
    copying = time.perf_counter_ns() - started

    for number, read in enumerate(plan.reads.tolist()):
        if not _is_valid_read(read, len(shards), len(plan.copies)):
            return Outcome(ReadFault.BAD_READ, number)
        first_copy = read[column.FIRST_COPY]
        copies = plan.copies[first_copy : first_copy + read[column.COPY_COUNT]].tolist()
        if not all(_is_valid_block(copy, outputs, read[column.SIZE]) for copy in copies):
            return Outcome(ReadFault.BAD_COPY, number)
        try:
            stored = _fetch(shards[read[column.SHARD]], read[column.OFFSET], read[column.SIZE])
        except OSError as error:
            return Outcome(ReadFault.IO_ERROR, number, error.errno or 0)
        if stored is None:
            return Outcome(ReadFault.CUT_OFF, number)

        fetched = time.perf_counter_ns()
        if verify and xxhash.xxh3_64_intdigest(stored.data) != read[column.CHECKSUM] % (1 << 64):
            return Outcome(ReadFault.WRONG_CHECKSUM, number)
        checked = time.perf_counter_ns()
        for copy in copies:
            _copy(copy, stored, outputs)
        checking += checked - fetched
        copying += time.perf_counter_ns() - checked
    return Outcome(ReadFault.NONE, 0, 0, checking, copying)


def _is_valid_read(read: Row, shard_count: int, copy_count: int) -> bool:
    if min(read[column.OFFSET], read[column.SIZE], read[column.FIRST_COPY], read[column.COPY_COUNT]) < 0:
        return False
    return (
        0 <= read[column.SHARD] < shard_count
        and read[column.OFFSET] + read[column.SIZE] <= _LARGEST
        and read[column.FIRST_COPY] + read[column.COPY_COUNT] <= copy_count
    )


def _is_valid_block(block: Row, outputs: Sequence[np.ndarray], stored_size: int | None) -> bool:
    """Whether a copy stays inside its stored tensor and its output. A fill has no `stored_size`."""
    width = block[column.WIDTH]
    conversions = [column.AS_STORED]
    if width == 2 and stored_size is not None:
        conversions += [column.FROM_FLOAT16, column.FROM_BFLOAT16]
    if width not in (1, 2, 4, 8) or block[column.CONVERSION] not in conversions:
        return False
    if not 0 <= block[column.OUTPUT] < len(outputs) or min([block[column.TARGET], *block[column.FIRST_AXIS :]]) < 0:
        return False
    extents = block[column.EXTENTS]
    if 0 in extents:
        return True

    room = len(outputs[block[column.OUTPUT]])
    if math.prod(extents) * _target_width(block) > room:  # it would write some bytes twice, maybe for ever
        return False
    if block[column.TARGET] + _reach(extents, block[column.TARGET_STRIDES], _target_width(block)) > room:
        return False
    if stored_size is None:
        return True
    source = block[column.SOURCE]
    strides = block[column.SOURCE_STRIDES]
    used_strides = [stride for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    is_aligned = not any(offset % width for offset in (source, *used_strides))
    return is_aligned and 0 <= source <= stored_size - _reach(extents, strides, width)


def _reach(extents: Row, strides: Row, width: int) -> int:
    """The bytes from a block's first to its last."""
    return width + sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))


def _target_width(block: Row) -> int:
    return block[column.WIDTH] if block[column.CONVERSION] == column.AS_STORED else 4


def _fetch(shard: Shard, offset: int, size: int) -> np.ndarray | None:
    """None if the shard ends too soon."""
    if not isinstance(shard, int):
        stored = shard[offset : offset + size]
        return stored if len(stored) == size else None
    if size and offset + size > os.fstat(shard).st_size:
        return None
    stored = np.empty(size, np.uint8)
    done = 0
    while done < size:
        count = os.preadv(shard, [stored[done:].data], offset + done)
        if not count:
            return None
        done += count
    return stored


def _target(block: Row, outputs: Sequence[np.ndarray]) -> np.ndarray:
    output = outputs[block[column.OUTPUT]]
    bits = f"<u{_target_width(block)}"
    return np.ndarray(block[column.EXTENTS], bits, output.data, block[column.TARGET], block[column.TARGET_STRIDES])


def _fill(fill: Row, outputs: Sequence[np.ndarray]) -> None:
    if 0 not in fill[column.EXTENTS]:
        _target(fill, outputs)[...] = fill[column.SOURCE] % (1 << 8 * fill[column.WIDTH])


def _copy(copy: Row, stored: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
    if 0 in copy[column.EXTENTS]:
        return
    bits = f"<u{copy[column.WIDTH]}"
    values: np.ndarray = np.ndarray(
        copy[column.EXTENTS], bits, stored.data, copy[column.SOURCE], copy[column.SOURCE_STRIDES]
    )
    if copy[column.CONVERSION] == column.FROM_FLOAT16:
        values = _float16_as_float32().take(values)
    elif copy[column.CONVERSION] == column.FROM_BFLOAT16:
        values = values.astype(np.uint32) << np.uint32(16)
    _target(copy, outputs)[...] = values


@cache
def _float16_as_float32() -> np.ndarray:
    """The bits of every float16, widened. A NaN keeps its payload and becomes quiet, as it does in torch."""
    narrow = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        wide = narrow.astype(np.float32).view(np.uint32)
    wide[np.isnan(narrow)] |= np.uint32(1 << 22)
    return wide
