"""Datasets whose every value follows from a clip's number, and what a loader finds in one."""

import torch
from judges import in_order

import wds_tools


def video(number, steps=5):
    return torch.arange(2.0 * steps).view(2, steps) + 100 * number


def write(dest, numbers=range(12), *, offset=0, **options):
    with wds_tools.DatasetWriter(
        dest, **{"time_axis": {"video": 1}, "span": 2, "shard_size": "20kB"} | options
    ) as writer:
        for number in numbers:
            writer.write(f"c{number}", {"video": video(number + offset)}, {"film": number // 3})
    return str(dest)


def write_texts(dest, numbers=range(12), *, name="text", offset=0):
    with wds_tools.DatasetWriter(dest, shard_size="9kB") as writer:
        for number in numbers:
            writer.write(f"c{number}", {name: torch.full((3,), float(number + offset))})
    return str(dest)


def contents(dest, **options):
    """By clip: its split, its metadata without nulls, and each tensor as lists."""
    found = {}
    for split in wds_tools.open_dataset(dest, revision=options.get("revision")).splits:
        for batch in in_order(dest, split=split, **options):
            (clip,), (meta,) = batch["clip"], batch["meta"]
            assert clip not in found
            tensors = {name: batch[name][0].tolist() for name in ("video", "text", "pose") if name in batch}
            found[clip] = {"split": split, **tensors} | {key: each for key, each in meta.items() if each is not None}
    return found


def ids(dest, split="train", **options):
    return [int(batch["clip"][0][1:]) for batch in in_order(dest, split=split, **options)]
