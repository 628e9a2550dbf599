"""Two epochs under Accelerate or Lightning. test_distributed.py starts it with torchrun."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import loaders

framework, location, out = sys.argv[1:]
dataset, seen = loaders.ShardDataset(location, batch_size=2), []  # made before there is a process group


def real_keys(batch):
    return [key for key, filler in zip(batch["__key__"], batch["__filler__"], strict=True) if not filler]


def under_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(loaders.Loader(dataset, num_workers=1, multiprocessing_context="fork"))
    seen.extend(real_keys(batch) for _ in range(2) for batch in loader)
    stock = accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=None))
    with pytest.raises(ValueError, match="already split between ranks"):
        next(iter(stock))


def under_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.append(real_keys(batch))
            return (self.weight * batch["vae_latent"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": out}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(Model(), loaders.Loader(dataset, num_workers=1))


{"accelerate": under_accelerate, "lightning": under_lightning}[framework]()
Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
