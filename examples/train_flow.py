"""Train a tiny flow-matching model from shards, with checkpoints that resume exactly.

    shardify demo playground
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_flow.py playground/shards run

Kill it at any point and run it again, on the same number of processes or another.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import loaders
from loaders import flow


class Denoiser(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv3d(channels + 1, 16, 1), torch.nn.SiLU(), torch.nn.Conv3d(16, channels, 1)
        )

    def forward(self, noised: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([noised, t.view(-1, 1, 1, 1, 1).expand_as(noised[:, :1])], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a converted stream cache")
    parser.add_argument("run", type=Path, help="a folder for the checkpoint and the logs")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--global-batch", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0, help="seconds after each step, to leave time to kill it")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    dataset = loaders.ShardDataset(options.dataset, batch_size=options.global_batch // world_size)
    loader = loaders.Loader(dataset, num_workers=1, device=device)

    torch.manual_seed(0)
    model = Denoiser(dataset.fetch(dataset.examples()["key"][0].as_py())["x"].shape[1]).to(device)
    optimizer, step = torch.optim.AdamW(model.parameters(), 1e-2), 0
    options.run.mkdir(exist_ok=True)
    if (checkpoint := options.run / "checkpoint.pt").exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["data"])
        step = saved["step"]
    parallel = DistributedDataParallel(model)

    while step < options.steps:
        for batch in loader:
            torch.manual_seed(step * world_size + rank)
            t = flow.shifted_uniform_t(len(batch["x"]), device=device)
            noised, velocity, _ = flow.add_noise(batch["x"], t)
            errors = (parallel(noised, t) - velocity).square().flatten(1).mean(1)
            loss = (errors * ~batch["__filler__"]).sum() * world_size / options.global_batch
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            seen = zip(batch["__key__"], batch["start_frame"].tolist(), batch["__filler__"].tolist(), strict=True)
            with open(options.run / f"rank{rank}.jsonl", "a") as log:
                print(json.dumps({"step": step, "seen": [each[:2] for each in seen if not each[2]]}), file=log)
            if rank == 0 and (step % 3 == 0 or step == options.steps):
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state | {"data": loader.state_dict()}, checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            time.sleep(options.pause)
            if step == options.steps:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
