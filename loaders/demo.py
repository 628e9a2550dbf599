"""`shardify demo`: the main job on a small made-up stream cache."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import wds_tools
from loaders.dataset import ShardDataset
from loaders.loader import Loader
from wds_tools.units import counted


def _drifting(channels: int, steps: int, height: int, width: int, generator: torch.Generator) -> torch.Tensor:
    """Waves that move over time, so that `shardify inspect --html` has something to show."""
    t, y, x = torch.meshgrid(torch.arange(steps), torch.arange(height), torch.arange(width), indexing="ij")
    a, b, c = torch.randn(3, channels, 1, 1, 1, generator=generator)
    return torch.sin(0.3 * a * x + 0.1 * b * t) * torch.cos(0.3 * c * y) + 0.1 * torch.randn(
        t.shape, generator=generator
    )


def _make_cache(cache: Path) -> None:
    generator, names = torch.Generator().manual_seed(0), [f"clip_{number:04d}" for number in range(6)]
    for number, name in enumerate(names):
        (cache / name).mkdir(parents=True)
        chunks = 12 + 2 * number
        target, duv = _drifting(8, 5 * chunks, 16, 28, generator), _drifting(8, 5 * chunks, 4, 7, generator)
        save_file({"target": target, "duv": duv}, cache / name / "stream.safetensors")
        for m in range(0, chunks, 3):
            anchor, length = {"latents_ref_000_image": target[:, 5 * m : 5 * m + 1].contiguous()}, 200 + number + m
            hidden = torch.randn(length, 256, generator=generator).bfloat16()
            save_file(anchor, cache / name / f"anchorn_c{m:02d}.safetensors")
            save_file(
                {"hidden": hidden, "tags": torch.arange(length)}, cache / name / f"staticn_c{m:02d}.text.safetensors"
            )
    save_file({"audio": torch.randn(2, 32, 207, generator=generator)}, cache / "silence_audio.safetensors")
    (cache / "data_lists").mkdir()
    (cache / "data_lists/clips.json").write_text(json.dumps({"keep": names}))
    (cache / "data_lists/bad_windows.json").write_text(json.dumps({names[-1]: [3]}))


def demo(folder: str | None = None) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        cache, dest = Path(folder or temporary, "train_cache"), Path(folder or temporary, "shards")
        if cache.exists() or dest.exists():
            raise ValueError(f"{folder} already has a {cache.name} or {dest.name} folder. Choose another DIR.")
        _make_cache(cache)
        print(f"Made a small stream cache in {cache}.\n\n$ shardify convert {cache} {dest} --val-clips 1")
        print(wds_tools.convert(cache, dest, val_clips=1))
        print(f"\n$ shardify validate {dest} --against {cache}\n{wds_tools.validate(dest, against=cache)}")
        print(f"\n>>> loaders.Loader(loaders.ShardDataset({str(dest)!r}, batch_size=4), num_workers=2)", flush=True)
        count = 0
        for batch in Loader(
            ShardDataset(dest, batch_size=4, rank=0, world_size=1), num_workers=2, persistent_workers=False
        ):
            for name, value in batch.items() if not count else ():
                print(
                    f"  {name:13}{f'{value.dtype} {list(value.shape)}' if isinstance(value, torch.Tensor) else value}"
                )
            for clip, j, window in zip(batch["clip"], batch["span_start"], batch["x"], strict=True):
                if not torch.equal(
                    window, load_file(cache / clip / "stream.safetensors")["target"][:, 5 * j : 5 * j + 30]
                ):
                    raise wds_tools.DataError(f"Span {j} of {clip} differs from the source. Please report this.")
                count += 1
    kept = f"Next, try: shardify inspect {dest}" if folder else "To keep the files, run: shardify demo DIR"
    return f"Loaded one epoch of {counted(count, 'example')}, each equal to its source. {kept}"
