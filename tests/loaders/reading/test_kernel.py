"""The compiled kernel equals its NumPy twin, on sound plans and on broken ones. `make test-asan` runs these too."""

import errno
import os
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import xxhash

from loaders.planning import copy_plan as column
from loaders.planning.copy_plan import NO_BLOCKS, NO_READS, CopyPlan, join_blocks, new_blocks
from loaders.reading.kernel import KERNELS, NUMPY, Kernel
from loaders.reading.outcome import ReadFault

ALL = [Kernel(choice) for choice in range(len(KERNELS))]
TWIN = ALL[KERNELS.index(NUMPY)]
every_kernel = pytest.mark.parametrize("kernel", ALL, ids=KERNELS)
every_compiled_kernel = pytest.mark.parametrize("kernel", ALL[:-1], ids=KERNELS[:-1])
EXTREMES = [-(1 << 63), -(1 << 32), -1, 0, 1, 2, 3, 7, 8, 1 << 31, 1 << 32, 1 << 61, 1 << 62, (1 << 63) - 1]
# Tensors of several pieces of 128 KiB, with runs that are shorter and longer than a piece.
LARGE_SHAPES = [(300_001,), (3, 17_000), (2, 3, 20_000), (700, 401), (5, 70_000)]


def strides_of(shape, width):
    return list(np.empty(shape, f"u{width}").strides)


def signed(checksum):
    return int(np.uint64(checksum).astype(np.int64))


class Case:
    """A sound plan, with the outputs that NumPy's own slicing says it must give."""

    def __init__(self, seed, large=False):
        self.dice, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.stored = [bytearray(), bytearray()]
        self.wanted, reads, copies, fills = [], [], [], []
        for _ in range(self.dice.randint(1, 4)):
            shape = [self.dice.randint(1, 5) for _ in range(self.dice.randint(0, 4))]
            read, own = self._add_tensor(self.dice.choice(LARGE_SHAPES) if large else shape)
            reads.append([*read, len(copies), len(own), 0, 0])
            copies += own
        for _ in range(self.dice.randint(0, 2)):
            fills.append(self._add_fill(large))
        self.plan = CopyPlan((), (), np.array(reads), join_blocks(copies), join_blocks(fills))

    def _target(self, extents, width):
        """A block somewhere in a new output: its row, and a view of it."""
        margins = [self.dice.choice([0, 0, 0, 1, 2]) for _ in extents]
        shape, skipped = (
            [extent + margin for extent, margin in zip(extents, margins, strict=True)],
            self.dice.randrange(4),
        )
        self.wanted.append(output := np.full(skipped + width * int(np.prod(shape)), 0xAB, np.uint8))
        strides, block = strides_of(shape, width), new_blocks(1, len(extents))
        offset = skipped + sum(margin * stride for margin, stride in zip(margins, strides, strict=True))
        block[0, [column.OUTPUT, column.TARGET]] = len(self.wanted) - 1, offset
        block[0, column.EXTENTS], block[0, column.TARGET_STRIDES] = extents, strides
        whole = np.ndarray(shape, f"u{width}", output, skipped)
        return block, whole[(*(slice(margin, None) for margin in margins), ...)]

    def _add_tensor(self, shape):
        width, shard = self.dice.choice([1, 2, 2, 4, 8]), self.dice.randrange(2)
        data = self.noise.bytes(width * int(np.prod(shape)))
        self.stored[shard] += self.noise.bytes(self.dice.randrange(9))
        read = [shard, len(self.stored[shard]), len(data), signed(xxhash.xxh3_64_intdigest(data))]
        self.stored[shard] += data
        tensor = np.frombuffer(data, f"u{width}").reshape(shape)
        return read, [self._add_copy(tensor) for _ in range(self.dice.choice([0, 1, 1, 1, 3]))]

    def _add_copy(self, tensor):
        part = tensor
        if self.dice.random() < 0.6:
            cuts = (slice(self.dice.randrange(size), None, self.dice.choice([1, 1, 2])) for size in tensor.shape)
            part = tensor[(*cuts, ...)]
            part = part.T if self.dice.random() < 0.2 else part
        conversion = self.dice.randrange(3) if tensor.itemsize == 2 else column.AS_STORED
        block, target = self._target(part.shape, 4 if conversion else tensor.itemsize)
        block[0, column.SOURCE] = part.ctypes.data - tensor.ctypes.data
        block[0, [column.WIDTH, column.CONVERSION]] = tensor.itemsize, conversion
        block[0, column.SOURCE_STRIDES] = part.strides
        target[...] = widened(part, conversion) if conversion else part
        return block

    def _add_fill(self, large):
        width, value = self.dice.choice([1, 2, 4, 8]), self.dice.choice([0, -1, self.dice.getrandbits(63)])
        shape = (2, 5001) if large else [self.dice.randint(1, 6) for _ in range(self.dice.randint(0, 3))]
        block, target = self._target(shape, width)
        block[0, [column.SOURCE, column.WIDTH]] = value, width
        target[...] = value % (1 << 8 * width)
        return block

    def run(self, kernel, folder, *, in_memory=False, verify=True):
        """The fault, and the outputs if there is none. Each buffer is just long enough, so a sanitizer sees a slip."""
        outputs = [np.full(len(wanted), 0xAB, np.uint8) for wanted in self.wanted]
        for number, data in enumerate(self.stored):
            (folder / str(number)).write_bytes(data)
        with open(folder / "0", "rb") as first, open(folder / "1", "rb") as second:
            shards = (
                [np.array(data, np.uint8) for data in self.stored] if in_memory else [first.fileno(), second.fileno()]
            )
            outcome = kernel.attempt(self.plan, shards, outputs, verify)
        if outcome.fault:
            return ReadFault(outcome.fault), outcome.row
        return ReadFault.NONE, [output.tobytes() for output in outputs]


def widened(bits, conversion):
    """By torch, in one long run: its loop for the last few values treats NaNs in another way."""
    dtype = torch.float16 if conversion == column.FROM_FLOAT16 else torch.bfloat16
    every_value = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16).view(np.int16)).view(dtype)
    return every_value.float().view(torch.int32).numpy().view(np.uint32)[bits]


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_kernel_is_compiled_where_there_is_a_compiler():
    assert "compiled" in str(Kernel()), "Run pip install --editable . again, and read its warnings."


@every_kernel
@pytest.mark.parametrize("in_memory", [False, True], ids=["files", "memory"])
def test_a_sound_plan_gives_what_slicing_gives(kernel, in_memory, tmp_path):
    for seed in range(160):
        case = Case(seed, large=seed % 8 == 0)
        want = [output.tobytes() for output in case.wanted]
        assert case.run(kernel, tmp_path, in_memory=in_memory) == (ReadFault.NONE, want), seed


@every_kernel
@pytest.mark.parametrize("conversion", [column.FROM_FLOAT16, column.FROM_BFLOAT16])
@pytest.mark.parametrize("run", [1, 1 << 16], ids=["one by one", "all at once"])
def test_every_16_bit_value_widens_as_in_torch(kernel, conversion, run):
    bits = np.arange(1 << 16, dtype=np.uint16)
    gap = 8 if run == 1 else 4
    copy = np.array([[0, 0, 0, 2, conversion, len(bits), 2, gap]])
    read, output = np.array([[0, 0, bits.nbytes, 0, 0, 1, 0, 0]]), np.zeros(gap * len(bits), np.uint8)
    assert not kernel.attempt(CopyPlan((), (), read, copy, NO_BLOCKS), [bits.view(np.uint8)], [output], False).fault
    assert np.array_equal(output.view(np.uint32)[:: gap // 4], widened(bits, conversion))


@every_kernel
def test_checksums_are_xxh3_at_every_kind_of_length(kernel):
    data = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    sizes = [*range(300), 1023, 1024, 1025, (128 << 10) - 1, 128 << 10, (128 << 10) + 1, (1 << 20) - 3]
    reads = np.array([[0, 3, size, signed(xxhash.xxh3_64_intdigest(data[3:][:size])), 0, 0, 0, 0] for size in sizes])
    assert not kernel.attempt(CopyPlan((), (), reads, NO_BLOCKS, NO_BLOCKS), [data], [], True).fault


@every_kernel
@pytest.mark.parametrize("in_memory", [False, True], ids=["files", "memory"])
def test_a_flipped_bit_or_a_cut_off_shard_names_its_row(kernel, in_memory, tmp_path):
    for seed in range(60):
        case = Case(seed, large=seed % 10 == 0)
        row = case.dice.randrange(len(case.plan.reads))
        shard, offset, size = case.plan.reads[row, :3].tolist()
        place = offset + case.dice.randrange(size)
        case.stored[shard][place] ^= 1 << case.dice.randrange(8)
        assert case.run(kernel, tmp_path, in_memory=in_memory) == (ReadFault.WRONG_CHECKSUM, row), seed
        assert case.run(kernel, tmp_path, in_memory=in_memory, verify=False)[0] == ReadFault.NONE
        del case.stored[shard][place:]
        assert case.run(kernel, tmp_path, in_memory=in_memory, verify=False) == (ReadFault.CUT_OFF, row), seed


def writes_a_byte_twice(plan):
    """Such a plan is within bounds, but which value wins is left open."""
    blocks = [plan.copies[first : first + count] for first, count in plan.reads[:, 4:6].tolist()] + [plan.fills]
    written = []
    for block in (block.tolist() for table in blocks for block in table):
        if 0 not in block[column.EXTENTS]:
            places = np.arange(4 if block[column.CONVERSION] else block[column.WIDTH]) + block[column.TARGET]
            for extent, stride in zip(block[column.EXTENTS], block[column.TARGET_STRIDES], strict=True):
                places = np.add.outer(np.arange(extent) * stride, places)
            written += [(block[column.OUTPUT], place) for place in places.ravel().tolist()]
    return len(set(written)) < len(written)


@every_compiled_kernel
def test_a_plan_with_any_number_changed_ends_as_it_does_in_the_twin(kernel, tmp_path):
    faults = set()
    for seed in range(120):
        case = Case(seed)
        sound = case.plan
        for _ in range(8):
            tables = {name: getattr(sound, name).copy() for name in ("reads", "copies", "fills")}
            for _ in range(case.dice.choice([1, 1, 2])):
                cells = case.dice.choice([table for table in tables.values() if table.size]).reshape(-1)
                cell = case.dice.randrange(len(cells))
                nudged = int(cells[cell]) // 2 * 2 + case.dice.choice([-2, -1, 0, 1])
                cells[cell] = case.dice.choice([max(nudged, EXTREMES[0]), case.dice.choice(EXTREMES)])
            case.plan = replace(sound, **tables)
            how = {"in_memory": case.dice.random() < 0.5, "verify": case.dice.random() < 0.5}
            got, want = case.run(kernel, tmp_path, **how), case.run(TWIN, tmp_path, **how)
            assert got == want or (got[0] == want[0] == ReadFault.NONE and writes_a_byte_twice(case.plan)), seed
            faults.add(got[0])
    assert faults == set(ReadFault) - {ReadFault.IO_ERROR}


@every_kernel
def test_a_failed_read_gives_its_errno(kernel, tmp_path):
    (tmp_path / "shard").write_bytes(bytes(9))
    plan = CopyPlan((), (), np.array([[0, 0, 9, 0, 0, 0, 0, 0]]), NO_BLOCKS, NO_BLOCKS)
    fd = os.open(tmp_path / "shard", os.O_WRONLY)
    outcome = kernel.attempt(plan, [fd], [], True)
    os.close(fd)
    assert outcome[:3] == (ReadFault.IO_ERROR, 0, errno.EBADF)


@every_kernel
def test_offsets_past_4_gib_do_not_wrap(kernel, tmp_path):
    with open(tmp_path / "sparse", "w+b") as file:
        os.pwrite(file.fileno(), b"far away", 5 << 30)
        reads, output = np.array([[0, 5 << 30, 8, 0, 0, 1, 0, 0]]), np.zeros(8, np.uint8)
        plan = CopyPlan((), (), reads, np.array([[0, 0, 0, 8, 0]]), NO_BLOCKS)
        assert not kernel.attempt(plan, [file.fileno()], [output], False).fault
    assert output.tobytes() == b"far away"


@every_compiled_kernel
@pytest.mark.parametrize(
    "tables, shards, outputs",
    [
        ({"reads": np.zeros((1, 7), np.int64)}, [], []),
        ({"reads": np.zeros((2, 16), np.int64)[:, ::2]}, [], []),
        ({"copies": np.zeros((1, 6), np.int64)}, [], []),
        ({"fills": np.zeros((1, 5 + 3 * 33), np.int64)}, [], []),
        ({}, [-1], []),
        ({}, [1 << 80], []),
        ({}, ["a name"], []),
        ({}, [], [b"read only"]),
    ],
)
def test_arguments_of_the_wrong_form_raise(kernel, tables, shards, outputs):
    with pytest.raises((ValueError, TypeError, BufferError)):
        kernel.attempt(replace(CopyPlan((), (), NO_READS, NO_BLOCKS, NO_BLOCKS), **tables), shards, outputs, True)
