"""Writes a small musubi-tuner cache and its scores for check-wheel, with only the package's own dependencies."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

folder, scores = map(Path, sys.argv[1:])
folder.mkdir()
lines = ["clip,score"]
for number in range(10):
    side = 8 + 4 * (number % 2)
    clip = f"clip{number}_00000-009_{8 * side:04d}x{8 * side:04d}_wan"
    header = {"architecture": "wan", "format_version": "1.0.1"}
    latents = {f"latents_3x{side}x{side}_bfloat16": torch.randn(16, 3, side, side).bfloat16()}
    save_file(latents, folder / f"{clip}.safetensors", header | {"frame_count": "9"})
    text = {"varlen_t5_bfloat16": torch.randn(3 + number, 32).bfloat16()}
    save_file(text, folder / f"clip{number}_wan_te.safetensors", header | {"caption1": "a cat"})
    lines.append(f"{clip},{number / 10}")
scores.write_text("\n".join(lines))
