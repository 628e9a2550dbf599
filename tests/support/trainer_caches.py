"""Small caches as musubi-tuner, sd-scripts, LTX and DiffSynth-Studio write them. Each returns what its files hold."""

import numpy as np
import torch
from builders import noise, save
from safetensors.torch import save_file

BF16 = torch.bfloat16


def musubi(folder, architecture="wan", stems=("a.b_0064x0064", "dog", "set/dog")):
    """By clip id, the batch's tensors for that clip alone."""
    clips = {}
    for number, stem in enumerate(stems):
        text = {"t5": noise(stem, 2 + number, 4, dtype=BF16), "t5_mask": torch.ones(3, dtype=torch.bool)}
        keys = {"varlen_t5_bfloat16": text["t5"], "t5_mask": text["t5_mask"]}
        save(folder / f"{stem}_{architecture}_te.safetensors", keys, {"architecture": "x", "caption1": f"of {stem}"})
        for start, frames in ((0, 5), (5, 5), (0, 9)):
            clip = f"{stem}_{start:05d}-{frames:03d}_0128x0096_{architecture}"
            own = {"latents": noise(clip, 2, 1 + frames // 4, 3, 4), "clip": noise(clip, 5).to(torch.float8_e4m3fn)}
            keys = {"latents_9x9x9_float16": own["latents"], "clip_float8_e4m3fn": own["clip"]}
            if number == 1:
                keys["latents_control_0_1x2x2_float32"] = own["latents_control_0"] = noise(clip, 2, 1, 2, 2)
            save(folder / f"{clip}.safetensors", keys, {"architecture": "x", "frame_count": str(frames)})
            clips[clip] = own | text
    return clips


def sd_latents(name, height=2, width=3, ending="", *, flipped=True, alpha=False):
    arrays = {
        "latents": noise(name, 4, height, width).numpy(),
        "original_size": np.array([200, 140]),
        "crop_ltrb": np.array([1.5, 2.0, 8 * width - 3.5, 8.0 * height]),
    }
    if flipped:
        arrays["latents_flipped"] = -arrays["latents"]
    if alpha:
        arrays["alpha_mask"] = noise(name, 8 * height, 8 * width).numpy()
    return {key + ending: value for key, value in arrays.items()}


def sd_scripts(folder, count=4):
    """A Flux cache. By clip id, its arrays and then its text outputs in the batch's order."""
    clips = {}
    for number in range(count):
        stem = folder / f"{1 + number % 2}_red cat/{number}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".PNG").write_bytes(b"")
        arrays = sd_latents(number, alpha=number == 0)
        np.savez(f"{stem}_0200x0140_flux.npz", **{f"{key}_2x3": value for key, value in arrays.items()})
        text = {
            "l_pooled": noise(number, 3).numpy(),
            "t5_out": noise(number, 2 + number, 4).numpy(),
            "txt_ids": np.zeros((2 + number, 3), np.float32),
            "t5_attn_mask": np.ones(2 + number, np.int64),
        }
        np.savez(f"{stem}_flux_te.npz", apply_t5_attn_mask=True, **dict(reversed(text.items())))
        clips[f"{stem.parent.name}/{number}_0200x0140_flux@2x3"] = arrays, list(text.values())
    (folder / "1_red cat/0.txt").write_text(" première ligne \r\nsecond\r\n", encoding="utf-8-sig")
    return clips


def save_torch(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def ltx(folder, count=4):
    """By clip id, each folder's file. Odd clips have audio."""
    clips = {}
    for number in range(count):
        sizes = {"num_frames": 2, "height": 2, "width": 3, "fps": [25.0, 23.976][number // 2 % 2]}
        files = {
            "latents": {"latents": noise(number, 12, 4, dtype=BF16), **sizes},
            "conditions": {"prompt_embeds": noise(number, 3, 2), "prompt_attention_mask": torch.ones(3).bool()},
        }
        if number % 2:
            files["audio_latents"] = {"latents": noise(number, 2, 5), "duration": number / 2}
        for name, content in files.items():
            save_torch(folder / f".precomputed/{name}/v/{number}.pt", content)
        clips[f"v/{number}"] = files
    return clips


def every_cache(root):
    """Each layout's source."""
    musubi(root / "m")
    sd_scripts(root / "s")
    ltx(root / "l")
    return {"musubi": root / "m", "sd-scripts": root / "s", "files": root / "l"}


def musubi_video(folder, stem, start=0, architecture="wan", text=1.0):
    """One range of one video, and its text. Returns the clip's id."""
    folder.mkdir(parents=True, exist_ok=True)
    clip = f"{stem}_{start:05d}-005_0064x0048_{architecture}"
    header = {"architecture": architecture, "frame_count": "5"}
    save_file({"latents_2x3x4_float32": torch.full((2, 2, 3, 4), start + 1.0)}, folder / f"{clip}.safetensors", header)
    about = {"architecture": architecture, "caption1": f"about {stem}"}
    save_file({"varlen_t5_float32": torch.full((2, 4), text)}, folder / f"{stem}_{architecture}_te.safetensors", about)
    return clip
