"""Clips of several shapes, lengths and weights, whose every value follows from the clip's number."""

import json
import shutil
from pathlib import Path

import torch
from judges import flip_tensor, read_tars

import wds_tools

SIZES = [(2, 2), (2, 4), (4, 4)]
WEIGHTS = [1, 0, 0.5, 2.5, 1.25]


def video(number):
    """[2, steps, H, W]. Every value is 100 times the clip's number, plus the step."""
    steps = 100.0 * number + torch.arange(4 + number * 3 % 7)
    return steps.view(1, -1, 1, 1).expand(2, -1, *SIZES[number % 3]).contiguous()


def text(number):
    return torch.full((1 + number % 4, 2), number + 1.0)


def tokens(number):
    """With patches of (1, 2, 2)."""
    return video(number)[0].numel() // 4


def weight(number):
    return WEIGHTS[number % 5]


def write(dest, count=60, **options):
    with wds_tools.DatasetWriter(dest, time_axis={"video": 1}, **options) as writer:
        for number in range(count):
            meta = {"number": number, "weight": float(weight(number)), "shape": number % 3}
            writer.write(number, {"video": video(number), "text": text(number)}, meta)
    return dest


def damaged_copy(source, dest, numbers):
    """In these clips, the first stored tensor has a wrong bit."""
    shutil.copytree(source, dest)
    (shard,) = Path(dest, "train").glob("*.tar")
    assert len(read_tars(dest)) == len(wds_tools.open_dataset(dest).table("train"))
    for number in numbers:
        flip_tensor(shard, number)
    return dest


def numbers(batch):
    return [int(clip) for clip in batch["clip"]]


def real_numbers(batches):
    return [
        number
        for batch in batches
        for number, filler in zip(numbers(batch), batch["__filler__"], strict=True)
        if not filler
    ]


def assert_right_bytes(batch):
    """Each window of `video` has its clip's values, whether the batch is stacked, padded or packed."""
    for place, number in enumerate(numbers(batch)):
        start, got = int(batch["start"][place]), batch["video"][place]
        want = video(number)[:, start : start + got.shape[1]]
        assert torch.equal(got[:, : want.shape[1]], want) and not got[:, want.shape[1] :].any()


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))
