"""Train a tiny reward model on pairs of a winner and a loser, which get the same noise.

    python examples/preference_pairs.py playground

It first writes toy clips to that folder, of which the brighter one of each pair wins.
"""

import sys
from pathlib import Path

import torch

import loaders
import wds_tools

SHAPE = (4, 6, 4, 4)


def write_pairs(dest: Path) -> None:
    with wds_tools.DatasetWriter(dest, time_axis={"video": 1}, overwrite=True) as writer:
        for pair in range(64):
            scene = torch.randn(SHAPE)
            writer.write(f"{pair}-good", {"video": scene + 0.5}, {"loser": f"{pair}-bad"})
            writer.write(f"{pair}-bad", {"video": scene - 0.5}, {"loser": None})


def noise_for(seeds: torch.Tensor) -> torch.Tensor:
    """It is the same on every rank of a sequence-parallel group, and in a resumed run."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    return torch.stack([torch.randn(SHAPE, generator=generator) for generator in generators])


def main(folder: Path) -> None:
    torch.manual_seed(0)
    write_pairs(folder / "pairs")
    parts = {"loser": loaders.parts.Partner(loaders.Windows(), id="loser"), "seed": loaders.parts.Seed()}
    winners = [("loser", "!=", None)]
    dataset = loaders.ShardDataset(folder / "pairs", loaders.Windows(add=parts), where=winners, batch_size=8)
    loader = loaders.Loader(dataset)

    reward = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(torch.Size(SHAPE).numel(), 1))
    optimizer = torch.optim.Adam(reward.parameters(), 0.002)
    for epoch in range(8):
        losses = []
        for batch in loader:
            noise = noise_for(batch["seed"])
            margin = reward(batch["video"] + noise) - reward(batch["loser.video"] + noise)
            loss = -torch.nn.functional.logsigmoid(margin).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.5f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
