"""A mix with buckets under DDP, with distributed checkpoints. test_distributed.py starts it with torchrun."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

import loaders

folder, last_step = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
recipe = loaders.Windows(2, tensors=["video"])
parts = [loaders.ShardDataset(folder / name, recipe, batch_size=2, bucket=True, revision="newest") for name in "ab"]
mix = loaders.Mix(parts, [1, 1], steps=60)
loader = loaders.Loader(mix, num_workers=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
state = {"model": model.state_dict(), "loader": loader}
if (folder / "saved").exists():
    checkpoint.load(state, checkpoint_id=folder / "saved")
else:
    mix.set_weights([2, 1])

for step, batch in enumerate(loader, 1):
    model(batch["video"].flatten(1).mean(1, keepdim=True)).sum().backward()
    real = [clip for clip, filler in zip(batch["clip"], batch["__filler__"], strict=True) if not filler]
    with open(folder / f"{dist.get_world_size()}-{dist.get_rank()}.jsonl", "a") as log:
        print(json.dumps([int(batch["__source__"][0]), real]), file=log)
    if step == last_step - 2:
        checkpoint.save(state, checkpoint_id=folder / "saved")
    if step == last_step:
        dist.barrier()
        os.killpg(0, signal.SIGKILL)  # torchrun gives each rank, with its workers, a group of its own
dist.destroy_process_group()
