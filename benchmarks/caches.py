"""Trainers' caches at real sizes: our loader beside a DataLoader that reads the files as each trainer does."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader, default_collate

import loaders
from benchmarks.measure import read_through, size_of, touch
from benchmarks.scale import SHARDIFY, watched
from loaders.planning.nesting import map_nested

BF16 = torch.bfloat16
ROUNDS = 5


class Cache(torch.utils.data.Dataset[Any]):
    """`write` saves one clip. Indexing reads one as the trainer does, and `collate` makes its batch."""

    batch_size: int
    count: int

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return self.count

    def write(self, number: int) -> None:
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)


class Musubi(Cache):
    """Wan at 480p and 81 frames, with two ranges of each video."""

    batch_size, count = 2, 256

    def _paths(self, number: int) -> tuple[Path, Path]:
        stem = f"video{number // 2}"
        latents = self.folder / f"{stem}_{81 * (number % 2):05d}-081_0832x0480_wan.safetensors"
        return latents, self.folder / f"{stem}_wan_te.safetensors"

    def write(self, number: int) -> None:
        latents, text = self._paths(number)
        header = {"architecture": "wan", "frame_count": "81"}
        save_file({"latents_21x60x104_bfloat16": torch.randn(16, 21, 60, 104).to(BF16)}, latents, header)
        save_file({"varlen_t5_bfloat16": torch.randn(40 + number % 120, 4096).to(BF16)}, text, {"caption1": "words"})

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        latents, text = self._paths(number)
        return load_file(latents) | load_file(text)

    def collate(self, items: list[Any]) -> Any:
        latents = torch.stack([item["latents_21x60x104_bfloat16"] for item in items])
        return {"latents": latents, "t5": [item["varlen_t5_bfloat16"] for item in items]}


class SdScripts(Cache):
    """SDXL at 1024 pixels, with cached text outputs."""

    batch_size, count = 8, 1024

    def write(self, number: int) -> None:
        def noise(*shape: int) -> np.ndarray:
            return torch.randn(shape).numpy()

        sizes = {"original_size": np.array([1024, 1024]), "crop_ltrb": np.array([0, 0, 1024, 1024])}
        np.savez(self.folder / f"{number}_1024x1024_sdxl.npz", latents=noise(4, 128, 128), **sizes)
        outputs = {"hidden_state1": noise(77, 768), "hidden_state2": noise(77, 1280), "pool2": noise(1280)}
        np.savez(self.folder / f"{number}_te_outputs.npz", **outputs)

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        with (
            np.load(self.folder / f"{number}_1024x1024_sdxl.npz") as latents,
            np.load(self.folder / f"{number}_te_outputs.npz") as text,
        ):
            return {name: torch.from_numpy(array) for name, array in {**latents, **text}.items()}


class Ltx(Cache):
    """LTX-Video at 768 x 448 and 89 frames."""

    batch_size, count = 2, 384

    def write(self, number: int) -> None:
        sizes = {"num_frames": 12, "height": 14, "width": 24, "fps": 25.0}
        files = {
            "latents": {"latents": torch.randn(12 * 14 * 24, 128).to(BF16), **sizes},
            "conditions": {
                "prompt_embeds": torch.randn(256, 4096).to(BF16),
                "prompt_attention_mask": torch.ones(256) > 0,
            },
        }
        for name, content in files.items():
            (self.folder / name).mkdir(exist_ok=True)
            torch.save(content, self.folder / name / f"{number}.pt")

    def __getitem__(self, number: int) -> dict[str, Any]:
        paths = {name: self.folder / name / f"{number}.pt" for name in ("latents", "conditions")}
        return {name: torch.load(path, map_location="cpu", weights_only=True) for name, path in paths.items()}


CACHES = {"musubi": Musubi, "sd-scripts": SdScripts, "ltx": Ltx}


def rate(loader: Iterable[Any]) -> float:
    """MB/s over whole epochs, for a second or more. A tensor that has two names counts once."""
    started, size = time.perf_counter(), 0
    while time.perf_counter() - started < 1:
        for batch in loader:
            tensors: dict[Any, torch.Tensor] = {}
            map_nested(batch, torch.Tensor, lambda each, found=tensors: found.setdefault(each.data_ptr(), each))
            size += touch(tensors)
    return size / (time.perf_counter() - started) / 1e6


def converting(cache: Cache, dest: Path) -> str:
    commands = {
        "cp": lambda: subprocess.run(["cp", "-r", cache.folder, dest], check=True),
        "convert": lambda: memory.append(watched(*SHARDIFY, "convert", cache.folder, dest)[1]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    memory: list[float] = []
    for name in [*commands] * 3:
        shutil.rmtree(dest, ignore_errors=True)
        os.sync()
        read_through(cache.folder)
        started = time.perf_counter()
        commands[name]()
        os.sync()
        seconds[name].append(time.perf_counter() - started)
    copying, ours = median(seconds["cp"]), median(seconds["convert"])
    return f"convert {ours:.1f} s and {max(memory):.0f} MB, cp and sync {copying:.1f} s: {ours / copying:.1f}x"


def figures(cache: Cache, dest: Path) -> Iterator[str]:
    cache.folder.mkdir()
    for number in range(cache.count):
        cache.write(number)
    yield f"{size_of(cache.folder) / 1e9:.1f} GB: {converting(cache, dest)}"

    read_through(dest)
    readers: dict[tuple[str, int], Iterable[Any]] = {}
    for workers in (0, 2):
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        dataset = loaders.ShardDataset(dest, batch_size=cache.batch_size, bucket=True)
        readers["ours", workers] = loaders.Loader(dataset, **options)
        readers["trainer", workers] = DataLoader(cache, cache.batch_size, True, collate_fn=cache.collate, **options)
    rates = np.median([list(map(rate, readers.values())) for _ in range(ROUNDS)], axis=0)
    by_reader = dict(zip(readers, rates, strict=True))
    ours, theirs = (max(by_reader[name, 0], by_reader[name, 2]) for name in ("ours", "trainer"))
    each = ", ".join(f"{name} with {workers} workers {value:,.0f}" for (name, workers), value in by_reader.items())
    yield f"MB/s: {each}: {ours / theirs:.1f}x"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CACHES), default=list(CACHES))
    for chosen in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as root:
            for line in figures(CACHES[chosen](Path(root, "cache")), Path(root, "dest")):
                print(f"{chosen}: {line}", flush=True)
