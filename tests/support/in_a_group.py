"""What four ranks of one process group read. test_distributed.py starts it with torchrun."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds
from accelerate import Accelerator
from accelerate.parallelism_config import ParallelismConfig
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh

import loaders
import wds_tools

folder = Path(sys.argv[1])


def clips_of(batches):
    return [clip for batch in batches for clip in batch["clip"]]


def append(numbers):
    with wds_tools.DatasetWriter(folder / "d", append=True) as writer:
        for number in numbers:
            writer.write(number, {"x": torch.ones(1)})


def on_either_side_of_an_append(numbers):
    dist.barrier()
    early = loaders.ShardDataset(folder / "d")
    dist.barrier()
    if dist.get_rank() == 0:
        append(numbers)
    dist.barrier()
    return early if dist.get_rank() % 2 else loaders.ShardDataset(folder / "d")


if __name__ == "__main__":
    Accelerator(cpu=True)
    rank, seen = dist.get_rank(), {}
    seen["Loader"] = clips_of(loaders.Loader(on_either_side_of_an_append(range(8, 12))))
    for method, first in (("fork", 12), ("spawn", 16)):
        dataset = on_either_side_of_an_append(range(first, first + 4))
        seen[method] = clips_of(wds.WebLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=method))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    seen["mesh"] = clips_of(loaders.ShardDataset(folder / "d", group=mesh["dp"]))
    seen["group"] = clips_of(loaders.ShardDataset(folder / "d", group=mesh["dp"].get_group()))
    AcceleratorState().parallelism_config = ParallelismConfig(dp_shard_size=2, tp_size=2)  # only GPUs could run it
    seen["accelerate"] = clips_of(loaders.ShardDataset(folder / "d"))
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
