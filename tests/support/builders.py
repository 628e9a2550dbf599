"""Small sources of each layout. Each builder returns where it wrote, and the values it wrote, to judge batches by."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch
import xxhash
from safetensors.torch import save_file


def noise(name, *shape, dtype=torch.float32):
    """The same values for the same name."""
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(str(name).encode()))
    values = torch.randn(shape, generator=generator)
    return values.to(dtype) if dtype.is_floating_point else (values.abs() * 30).to(dtype)


def raw(tensor):
    return bytes(tensor.contiguous().reshape(-1).view(torch.uint8).numpy()) if tensor.numel() else b""


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)


def stream_clip(cache, name, chunks, frame=(4, 16, 36), target=True):
    clip = {"duv": noise((name, "duv"), frame[0], 5 * chunks, 2, 3)}
    clip |= {"target": noise(name, frame[0], 5 * chunks, *frame[1:])} if target else {}
    save(cache / name / "stream.safetensors", clip)
    for m in range(0, chunks, 3):
        anchor, length = noise((name, m), frame[0], 1, *frame[1:]), 5 + (m + chunks) % 7
        text = {"hidden": noise((name, m, 1), length, 8, dtype=torch.bfloat16), "tags": torch.arange(length) + m}
        save(cache / name / f"anchorn_c{m:02d}.safetensors", {"latents_ref_000_image": anchor})
        save(cache / name / f"staticn_c{m:02d}.text.safetensors", text)
        clip[m] = text | {"anchor": anchor}
    return clip


def stream_cache(root, chunks=(9, 20, 7, 12), frame=(4, 16, 36)):
    """Window 2 of clip c1 is flagged: frames 180 to 303, so its spans are j = 0 to 4 and it lacks frames 12 and 15."""
    cache = root / "cache"
    clips = {f"c{i}": stream_clip(cache, f"c{i}", count, frame) for i, count in enumerate(chunks)}
    silence = noise("silence", 2, 4, 207)
    save(cache / "silence_audio.safetensors", {"audio": silence})
    (root / "data_lists").mkdir()
    (root / "data_lists/clips.json").write_text(json.dumps({"keep": [f"c{i}" for i in range(8)]}))
    (root / "data_lists/bad_windows.json").write_text(json.dumps({"c1": [2]}))
    return SimpleNamespace(root=root, source=cache, clips=clips, silence=silence)


def cells(row):
    """A row of tensors and plain values as the cells of a table. A tensor that is `...` is absent."""
    out = {}
    for name, value in row.items():
        if value is ...:
            out |= {f"{name}_bytes": b"", f"{name}_shape": [], f"{name}_dtype": ""}
        elif isinstance(value, torch.Tensor):
            out |= {f"{name}_bytes": raw(value), f"{name}_shape": [*value.shape], f"{name}_dtype": str(value.dtype)}
        else:
            out[name] = value
    return out


def write_rows(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(list(map(cells, rows))), path, **options)


def row(i, latent=(2, 3, 4, 4)):
    text = noise(("text", i), 1 + i % 5, 8, dtype=torch.bfloat16)
    return {
        "id": f"r{i}",
        "vae_latent": noise(i, *latent),
        "text_embedding": text,
        "caption": f"row {i}",
        "fps": 24.0 + i % 2,
    }


def rows(root, count=9, *, first=0, per_file=3, latent=(2, 3, 4, 4), change=lambda i: {}):
    made = [row(i, latent) | change(i) for i in range(first, first + count)]
    for begin in range(0, count, per_file):
        write_rows(root / "rows" / f"{first + begin:04d}.parquet", made[begin : begin + per_file])
    return SimpleNamespace(root=root, source=root / "rows", rows=made)


def latent_table(root, count=12):
    source, latents = root / "table", noise("table", count, 3, 10, 2, 2, dtype=torch.float16)
    stats = {"latents_mean": "[0.5, 1, 2]", "latents_std": "[1, 2, 0.25]"}
    lines = [["global_idx", "latent_file", "latent_row", "clip_path", "source_file", "caption_ids"]]
    for i in range(count):
        ids = f'"[{1 + i % 3}, 4]"'
        lines.insert(
            1, [10 * i, f"parts/{i // 8}.safetensors", i % 8, f"clips/{i}__v{i // 2}__c.mp4", f"vidéo{i // 2}", ids]
        )
    for part, chunk in enumerate(latents.split(8)):
        save(source / f"parts/{part}.safetensors", {"latents": chunk.clone()}, stats)
    (source / "latents_256_manifest.csv").write_text(
        "".join(",".join(map(str, line)) + "\n" for line in lines), "utf-8"
    )
    captions = ["", "un café", "猫", "<b>three</b>", "four"]
    (source / "captions.json").write_text(json.dumps(captions, ensure_ascii=False), "utf-8")
    embeds = {"emb": noise("emb", 5, 3, 4, dtype=torch.float16), "mask": noise("mask", 5, 3) > 0}
    save(root / "embeds.safetensors", embeds)
    return SimpleNamespace(root=root, source=source, latents=latents, captions=captions, embeds=embeds)


def teacher(root, count=5):
    source = root / "teacher"
    source.mkdir(parents=True)
    clips = {
        f"p{i}": {"latents": noise(i, 2, 6, 3, 3, dtype=torch.float16), "prompt_idx": i % 3, "seed": i}
        for i in range(count)
    }
    for name, clip in clips.items():
        torch.save(clip, source / f"{name}.pt")
    bank = {name: noise(name, size, 4, 6, dtype=torch.float16) for name, size in (("pos", 3), ("neg", 1))}
    torch.save(bank | {"prompts": ["a", "b", "c"]}, root / "prompts.pt")
    return SimpleNamespace(root=root, source=source, clips=clips, bank=bank)


def wave(i, frames, channels=1):
    return (noise(("wave", i), frames, channels) * 2000).short().numpy().astype(np.float32) / 32768


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")


def audio(root, count=6, change=lambda i: {}):
    """Lossless 16 kHz clips: clip i lasts 0.04 (i + 1) s, which is i + 1 frames at 25 a second."""
    (root / "sounds").mkdir(parents=True, exist_ok=True)
    waves, lines = {}, []
    for i in range(count):
        name, waves[f"s{i}"] = f"sounds/s{i}.{'flac' if i % 2 else 'wav'}", wave(i, 640 * (i + 1) - 1)[:, 0]
        soundfile.write(root / name, waves[f"s{i}"], 16000)
        lines.append({"audio": name, "text": f"déjà {i}", "text_ids": [7, i], "dataset_id": i % 3} | change(i))
    write_lines(root / "train.jsonl", lines)
    return SimpleNamespace(root=root, source=root / "train.jsonl", waves=waves, lines=lines)


FOLDER_TIME = ["video=1", "actions=0:causal4", "sound=-1"]


def folder_clip(name, steps):
    video, actions = noise(name, 2, steps, 3, dtype=torch.bfloat16), noise((name, 1), 4 * steps - 3, 2)
    return {
        "video": video,
        "actions": actions,
        "sound": noise((name, 2), 2, 5 * steps // 3),
        "style": noise((name, 3), 4),
    }


def folder(root, steps=(9, 2, 6, 12)):
    clips = {f"set.{i % 2}/take {i}": folder_clip(i, count) for i, count in enumerate(steps)}
    for name, tensors in clips.items():
        save(root / "folder" / f"{name}.safetensors", tensors, {"camera": name[-1]})
        (root / "folder" / f"{name}.txt").write_text(f"about {name}\n")
    return SimpleNamespace(root=root, source=root / "folder", clips=clips)


def every_layout(root):
    """Each layout's source, and its options."""
    return {
        "stream-cache": (stream_cache(root / "a", (7, 12), (1, 2, 2)).source, {"val_clips": 0}),
        "arrow-rows": (rows(root / "b", 5).source, {}),
        "latent-table": (latent_table(root / "c", 5).source, {"text_embeds": root / "c/embeds.safetensors"}),
        "teacher-latents": (teacher(root / "d").source, {}),
        "audio-manifest": (audio(root / "e", 4, lambda i: {"ref_audio": "sounds/s0.wav"} if i == 2 else {}).source, {}),
        "safetensors": (folder(root / "f").source, {"time_axis": FOLDER_TIME, "span": 5}),
    }
