"""Train a tiny action-conditioned world model: it predicts each latent step from its history and its actions.

    python examples/world_model.py playground

It first writes a toy world to that folder: a bar that moves by the sum of a step's actions, through a causal VAE.
"""

import sys
from pathlib import Path

import torch

import loaders
import wds_tools

WIDTH = 16
FRAMES_A_STEP = 4


def write_episodes(dest: Path) -> None:
    time_axis = {"video": "0:causal4:rate=16", "actions": "0:causal4"}
    with wds_tools.DatasetWriter(dest, time_axis=time_axis, overwrite=True) as writer:
        for episode in range(32):
            steps = 12 + episode
            actions = torch.randn(FRAMES_A_STEP * steps - 3, 1) / 4  # one for each frame
            places = actions.cumsum(0)[::FRAMES_A_STEP]  # where the bar is at the end of each step
            video = places + torch.linspace(-1, 1, WIDTH)
            writer.write(episode, {"video": video, "actions": actions})


def main(folder: Path) -> None:
    torch.manual_seed(0)
    write_episodes(folder / "episodes")
    history = loaders.parts.Steps("video", [-2, -1])
    recipe = loaders.Windows(4, aligned=["actions"], every=8, add={"history": history})
    loader = loaders.Loader(loaders.ShardDataset(folder / "episodes", recipe, batch_size=8))

    model = torch.nn.Linear(FRAMES_A_STEP, WIDTH)  # from a step's actions to how the picture changes
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for epoch in range(8):
        losses = []
        for batch in loader:
            video = batch["video"]  # [B, 4, WIDTH]
            actions = batch["actions"].flatten(2)  # [B, 4, FRAMES_A_STEP]
            before = torch.cat([batch["history"][:, -1:], video[:, :-1]], dim=1)
            has_before = torch.cat([batch["history_mask"][:, -1:], batch["mask"][:, 1:]], dim=1)
            loss = (before + model(actions) - video).square().mean(dim=2)[has_before].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.5f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
