"""`shardify demo`: the main job on a small made-up stream cache."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import wds_tools
from loaders.dataset import ShardDataset
from loaders.loader import Loader
from wds_tools.units import counted

_CLIPS = 6
_CHUNK_LATENTS = 5
_SPAN_LATENTS = 30


def _drifting(channels: int, steps: int, height: int, width: int, generator: torch.Generator) -> torch.Tensor:
    """Waves that move over time, so that `shardify inspect --html` has something to show."""
    t, y, x = torch.meshgrid(torch.arange(steps), torch.arange(height), torch.arange(width), indexing="ij")
    a, b, c = torch.randn(3, channels, 1, 1, 1, generator=generator)
    waves = torch.sin(0.3 * a * x + 0.1 * b * t) * torch.cos(0.3 * c * y)
    return waves + 0.1 * torch.randn(t.shape, generator=generator)


def _make_clip(folder: Path, number: int, generator: torch.Generator) -> None:
    folder.mkdir(parents=True)
    chunks = 12 + 2 * number
    target = _drifting(8, _CHUNK_LATENTS * chunks, 16, 28, generator)
    duv = _drifting(8, _CHUNK_LATENTS * chunks, 4, 7, generator)
    save_file({"target": target, "duv": duv}, folder / "stream.safetensors")
    for chunk in range(0, chunks, 3):
        anchor = target.narrow(1, _CHUNK_LATENTS * chunk, 1).contiguous()
        save_file({"latents_ref_000_image": anchor}, folder / f"anchorn_c{chunk:02d}.safetensors")
        tokens = 200 + number + chunk
        text = {"hidden": torch.randn(tokens, 256, generator=generator).bfloat16(), "tags": torch.arange(tokens)}
        save_file(text, folder / f"staticn_c{chunk:02d}.text.safetensors")


def _make_cache(cache: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    names = [f"clip_{number:04d}" for number in range(_CLIPS)]
    for number, name in enumerate(names):
        _make_clip(cache / name, number, generator)
    save_file({"audio": torch.randn(2, 32, 207, generator=generator)}, cache / "silence_audio.safetensors")
    (cache / "data_lists").mkdir()
    (cache / "data_lists/clips.json").write_text(json.dumps({"keep": names}))
    (cache / "data_lists/bad_windows.json").write_text(json.dumps({names[-1]: [3]}))


def _print_batch(batch: dict[str, Any]) -> None:
    for name, value in batch.items():
        shown = f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else value
        print(f"  {name:13}{shown}")


def _compare_with_source(batch: dict[str, Any], cache: Path) -> None:
    for clip, span, window in zip(batch["clip"], batch["span_start"].tolist(), batch["x"], strict=True):
        target = load_file(cache / clip / "stream.safetensors")["target"]
        if not torch.equal(window, target.narrow(1, _CHUNK_LATENTS * span, _SPAN_LATENTS)):
            raise wds_tools.DataError(f"Span {span} of {clip} differs from the source. Please report this.")


def _load_an_epoch(dest: Path, cache: Path) -> str:
    print(f"\n>>> loaders.Loader(loaders.ShardDataset({str(dest)!r}, batch_size=4), num_workers=2)", flush=True)
    dataset = ShardDataset(dest, batch_size=4, rank=0, world_size=1)
    count = 0
    for batch in Loader(dataset, num_workers=2, persistent_workers=False):
        if not count:
            _print_batch(batch)
        _compare_with_source(batch, cache)
        count += len(batch["clip"])
    kernel = dataset.schedule.reader.kernel
    return f"Loaded one epoch of {counted(count, 'example')} with {kernel}, each equal to its source."


def demo(folder: str | None = None) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        cache = Path(folder or temporary, "train_cache")
        dest = Path(folder or temporary, "shards")
        if cache.exists() or dest.exists():
            raise ValueError(f"{folder} already has a {cache.name} or {dest.name} folder. Choose another DIR.")
        _make_cache(cache)
        print(f"Made a small stream cache in {cache}.\n\n$ shardify convert {cache} {dest} --val-clips 1")
        print(wds_tools.convert(cache, dest, val_clips=1))
        print(f"\n$ shardify validate {dest} --against {cache}")
        print(wds_tools.validate(dest, against=cache))
        loaded = _load_an_epoch(dest, cache)
    if folder:
        return f"{loaded}\nNext, try: shardify inspect {dest}"
    return f"{loaded}\nTo keep the files, run: shardify demo DIR"
