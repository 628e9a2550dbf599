"""Any Field, on any clips, gives what slicing and padding the source with torch gives. One planner serves them all."""

import math
import random
from dataclasses import replace

import builders
import numpy as np
import pyarrow as pa
import pytest
import torch
from judges import convert, flip_tensor, in_order, same, same_batches

import loaders
import wds_tools
from loaders.delivery.buffers import BufferPool
from loaders.delivery.jobs import make_job, run_here
from loaders.delivery.parcels import open_parcel
from loaders.planning.planner import plan_batch
from loaders.reading.file_reader import make_reader
from loaders.reading.kernel import KERNELS, Kernel
from wds_tools.dataset.table import Table

TIME = {"video": 1, "actions": "0:causal3", "sound": -1}
DTYPES = [None, None, torch.float32, torch.float64, torch.bfloat16]


def clip(number):
    steps = 1 + number * 7 % 11
    tensors = {
        "video": builders.noise(number, 2, steps, 1 + number % 3, 2 + number % 2, dtype=torch.float16),
        "actions": builders.noise(-number, 3 * steps - 2, 2, dtype=torch.bfloat16),
        "sound": builders.noise((number, 1), 2, 2 * steps // 3),
        "label": torch.tensor(number),
    }
    return tensors | ({"text": builders.noise((number, 2), number % 4, 3)} if number % 5 else {})


@pytest.fixture(scope="module", params=[None, 1, 4], ids=lambda span: f"span {span}")
def stored(request, tmp_path_factory):
    dest = tmp_path_factory.mktemp("clips") / "dest"
    with wds_tools.DatasetWriter(dest, time_axis=TIME, span=request.param, shard_size=8000) as writer:
        for number in range(24):
            writer.write(number, clip(number))
    return wds_tools.open_dataset(dest)


def window(number, name, start, stop):
    """By the rules of docs/layouts.md, from the source."""
    tensors = clip(number)
    if name not in TIME:
        return tensors.get(name, torch.empty(0, 0))
    steps, axis = tensors["video"].shape[1], {"video": 1, "actions": 0, "sound": 1}[name]
    stop = min(stop, steps)
    items = tensors[name].shape[axis]
    low, high = (max(3 * t - 2, 0) if name == "actions" else items * t // steps for t in (min(start, stop), stop))
    return tensors[name].narrow(axis, low, high - low)


def random_field(table, dice):
    name, count = dice.choice(["video", "video", "actions", "sound", "text", "label"]), dice.randint(1, 9)
    rows = [dice.randrange(len(table)) for _ in range(count - 1)] + [3]  # clip 3 has some of everything
    start = np.array([dice.randrange(8) for _ in rows[1:]] + [0])
    field = loaders.Field(table, rows, name, start=start, stop=start + dice.randint(2, 9), optional=True)
    axes = {"video": [1, -1, 2], "actions": [0], "sound": [-1], "text": [0], "label": []}[name]
    field.pad_to = {axis: dice.choice([None, None, 0, 1, 2, 6]) for axis in axes}
    field.pad_value, field.dtype = dice.choice([0, -3]), dice.choice(DTYPES)
    field.blank = dice.choice([None, [dice.random() < 0.3 for _ in rows]])
    return replace(field, mask="mask", length="length") if axes else field


def expected(field):
    parts = [window(row, field.tensor, *span) for row, *span in zip(field.rows, field.start, field.stop, strict=True)]
    shape = list(parts[-1].shape)
    for axis, size in field.pad_to.items():
        shape[axis] = max(part.shape[axis] for part in parts if part.numel()) if size is None else size
    batch = torch.full((len(parts), *shape), field.pad_value, dtype=field.dtype or parts[-1].dtype)
    for number, part in enumerate(parts):
        kept = tuple(slice(min(sizes)) for sizes in zip(part.shape, shape, strict=True))
        if not (field.blank and field.blank[number]):
            batch[(number, *kept)] = part[kept]
    if not field.pad_to:
        return {"value": batch}
    axis = next(iter(field.pad_to))
    lengths = torch.tensor([min(part.shape[axis], shape[axis]) for part in parts])
    return {"value": batch, "length": lengths, "mask": torch.arange(shape[axis]) < lengths[:, None]}


class DirtyPool(BufferPool):
    """Any byte that a plan leaves unwritten shows."""

    def take(self, size):
        buffer = super().take(size)
        buffer[:] = 0xAB
        return buffer


def read(plan, reader, *, as_parcel=False, threads=1):
    job = make_job(
        plan_batch(plan, stored_bytes_only=as_parcel), reader, DirtyPool(), threads=threads, as_parcel=as_parcel
    )
    batch = run_here(job)
    return open_parcel(batch.contents, batch.buffer) if as_parcel else batch


@pytest.mark.parametrize("way", ["files", "twin", "store", "parcel"])
def test_any_field_equals_slicing_and_padding_the_source(stored, way):
    reader = make_reader(stored, verify=True, disk=None)
    reader = {"twin": replace(reader, kernel=Kernel(len(KERNELS) - 1)), "store": reader.second_try}.get(way, reader)
    for seed in range(120):
        dice = random.Random(seed)
        field, other = random_field(stored.table("train"), dice), random_field(stored.table("train"), dice)
        batch = read(
            {"other": replace(other, mask=None, length=None), "value": field}, reader, as_parcel=way == "parcel"
        )
        same(batch, expected(field) | {"other": expected(other)["value"]})


def test_a_stored_tensor_that_a_field_wants_many_times_is_read_once(stored):
    plan = plan_batch({"label": loaders.Field(stored.table("train"), [5, 2, 5, 5], "label")}).copy_plan
    assert (len(plan.reads), len(plan.copies)) == (2, 4)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"rows": [0, 24]}, wds_tools.DataError, "a row that train does not have"),
        ({"rows": [-1, 0]}, wds_tools.DataError, "a row that train does not have"),
        ({"rows": [None, 0]}, ValueError, "a row number for each example"),
        ({"start": -1}, ValueError, "cannot start at step -1"),
        ({"start": [0.5, 1]}, ValueError, "whole number"),
        ({"stop": [1, 2, 3]}, ValueError, "one for each of 2 rows"),
        ({"blank": [True]}, ValueError, "blank must be"),
        ({"pad_to": {}}, ValueError, r"actions is bfloat16 \[1, 2\] in clip 0 but bfloat16 \[22, 2\] in clip 1"),
        ({"pad_to": {2: 1}}, ValueError, "cannot be padded along"),
        ({"pad_to": {0: -1}}, ValueError, "negative size"),
        ({"tensor": "text"}, ValueError, "absent in clip 0"),
        ({"mask": "value"}, ValueError, "Rename one"),
    ],
)
def test_a_field_that_makes_no_sense_is_refused(stored, options, error, message):
    field = loaders.Field(stored.table("train"), [0, 1], "actions", pad_to={0: None})
    with pytest.raises(error, match=message):
        plan_batch({"value": replace(field, **options)})


@pytest.mark.parametrize("column, change", [("size:video", -2), ("stop", 1)])
def test_an_index_that_contradicts_itself_is_an_error_and_no_batch(stored, column, change):
    table = stored.table("train")
    changed = pa.array(table.index[column].to_numpy() + change)
    index = table.index.set_column(table.index.schema.get_field_index(column), column, changed)
    field = loaders.Field(Table("train", table.info, index), [3], "video")
    with pytest.raises(wds_tools.DataError, match="shardify validate"):
        read({"video": field}, make_reader(stored, verify=False, disk=None))


@pytest.mark.parametrize("as_parcel", [False, True])
@pytest.mark.parametrize(
    "dtype, held, refused",
    [
        (torch.float16, [-65504, 0.1, math.inf, math.nan], [1e6, -1e9, 65520, 1e-10]),
        (torch.bfloat16, [-1e4, 1e38], [1e39]),
        (torch.float8_e4m3fn, [448, -100, math.nan], [500, math.inf]),
        (torch.uint8, [255, 7.0], [-100, 256, 0.5, math.nan, math.inf]),
        (torch.int64, [(1 << 62) + 1], [1 << 63]),
        (torch.bool, [1], [-1, 2]),
    ],
)
def test_a_pad_value_is_held_or_refused_by_name(stored, dtype, held, refused, as_parcel):
    field = loaders.Field(stored.table("train"), [0], "sound", pad_to={1: 1}, dtype=dtype)
    reader = make_reader(stored, verify=True, disk=None)
    for value in held:
        batch = read({"sound": replace(field, pad_value=value)}, reader, as_parcel=as_parcel)
        want = torch.full((1, 2, 1), value, dtype=torch.float64 if dtype.is_floating_point else dtype)
        same(batch["sound"], want.to(dtype))
    for value in refused:
        with pytest.raises(ValueError, match="sound is .*, which cannot hold the pad_value"):
            read({"sound": replace(field, pad_value=value)}, reader, as_parcel=as_parcel)


def test_windows_refuses_a_pad_value_at_once_if_a_clip_is_sure_to_need_it(stored):
    with pytest.raises(ValueError, match="video is float16, which cannot hold the pad_value -1000000000"):
        loaders.ShardDataset(stored.store.url, loaders.Windows(4, pad_value=-1e9))
    assert len(in_order(stored.store.url, loaders.Windows(1, pad_value=-1e9))) == 24  # nothing is padded


def latent_table(root, count):
    made = builders.latent_table(root, count)
    made.dest = convert(made, text_embeds=root / "embeds.safetensors", val_mod=10**9)
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_widening_works_in_inference_mode_and_leaves_the_thread_count_alone(tmp_path, dtype):
    made, threads, recipe = latent_table(tmp_path, 60), torch.get_num_threads(), loaders.LatentBlocks(dtype=dtype)
    want = in_order(made.dest, recipe, batch_size=6)
    with torch.inference_mode():
        same_batches(in_order(made.dest, recipe, batch_size=6), want)
    assert torch.get_num_threads() == threads


def test_a_damaged_shared_row_is_an_error_every_time(tmp_path):
    made = latent_table(tmp_path, 12)
    key = flip_tensor(made.dest / "shared/captions/000000.tar", 2)
    dataset = loaders.ShardDataset(made.dest, loaders.LatentBlocks(random_caption=False), batch_size=12, shuffle=False)
    for _ in range(2):
        with pytest.raises(wds_tools.DataError, match=key):
            list(dataset)
