"""Encode clips on several GPUs into one dataset, and add caption embeddings in a second pass.

    pip install transformers
    python examples/encode_clips.py sample clips
    torchrun --nproc-per-node 2 examples/encode_clips.py frames clips latents
    torchrun --nproc-per-node 2 examples/encode_clips.py captions latents t5
    shardify add latents --tensors t5

A clip is NAME.npy, which holds uint8 frames [T, H, W, 3], with its caption in NAME.txt. Either pass can be killed and
started again with the same command. The ranks never talk, so no process group is needed, and CPUs will do.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import transformers

import wds_tools

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def make_sample(folder: Path, count: int) -> None:
    """Coloured squares that move, for trying this out."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        frames = np.zeros((3 + number % 3, 64, 64, 3), np.uint8)
        for step, frame in enumerate(frames):
            frame[number % 48 : number % 48 + 16, 8 * step : 8 * step + 16, number % 3] = 255
        np.save(folder / f"clip{number:04d}.npy", frames)
        caption = f"a {('red', 'green', 'blue')[number % 3]} square moves right in lane {number % 48}"
        (folder / f"clip{number:04d}.txt").write_text(caption, encoding="utf-8")


def pixels_of(path: Path, size: int) -> torch.Tensor:
    frames = torch.from_numpy(np.load(path)).permute(0, 3, 1, 2) / 255
    resized = torch.nn.functional.interpolate(frames, (size, size), mode="bicubic", antialias=True)
    return (resized - IMAGENET_MEAN) / IMAGENET_STD


@torch.inference_mode()
def encode_frames(folder: Path, dest: str, model: str, size: int, shard_size: str) -> None:
    encoder = transformers.AutoModel.from_pretrained(model).to(DEVICE).eval()
    mine = sorted(folder.glob("*.npy"))[RANK::WORLD_SIZE]
    with wds_tools.DatasetWriter(
        dest, time_axis={"patches": 0}, shard_size=shard_size, rank=RANK, world_size=WORLD_SIZE, resume=True
    ) as writer:
        todo = [path for path in mine if path.stem not in writer]
        print(f"rank {RANK}: {len(todo)} of {len(mine)} clips to encode", flush=True)
        for path in todo:
            tokens = encoder(pixel_values=pixels_of(path, size).to(DEVICE)).last_hidden_state
            caption = path.with_suffix(".txt").read_text(encoding="utf-8-sig").strip()
            writer.write(path.stem, {"patches": tokens[:, 1:].half()}, {"caption": caption})


@torch.inference_mode()
def encode_captions(dataset: str, dest: str, model: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder = transformers.T5EncoderModel.from_pretrained(model).to(DEVICE).eval()
    source = wds_tools.open_dataset(dataset)
    clips = [clip for split in source.splits for clip in source.clips(split).select(["clip", "caption"]).to_pylist()]
    with wds_tools.DatasetWriter(dest, rank=RANK, world_size=WORLD_SIZE, resume=True) as writer:
        for clip in clips[RANK::WORLD_SIZE]:
            if clip["clip"] not in writer:
                # One length for all, so that a batch can stack them.
                text = tokenizer(clip["caption"], padding="max_length", truncation=True, max_length=32)
                ids, mask = (torch.tensor([text[name]], device=DEVICE) for name in ("input_ids", "attention_mask"))
                embedding = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
                writer.write(clip["clip"], {"text": embedding[0].half(), "text_mask": mask[0].bool()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    passes = parser.add_subparsers(required=True)

    sample = passes.add_parser("sample", help="make a few clips to try this on")
    sample.add_argument("folder", type=Path)
    sample.add_argument("--count", type=int, default=24)
    sample.set_defaults(run=make_sample)

    frames = passes.add_parser("frames", help="encode each frame of each clip")
    frames.add_argument("folder", type=Path)
    frames.add_argument("dest")
    frames.add_argument("--model", default="facebook/dinov2-small", help="a name on the hub, or a folder")
    frames.add_argument("--size", type=int, default=224, help="of a frame, in pixels")
    frames.add_argument("--shard-size", default="512MB", help="a killed rank loses up to this much")
    frames.set_defaults(run=encode_frames)

    captions = passes.add_parser("captions", help="encode a dataset's captions as a dataset of their own")
    captions.add_argument("dataset")
    captions.add_argument("dest")
    captions.add_argument("--model", default="google-t5/t5-small", help="a name on the hub, or a folder")
    captions.set_defaults(run=encode_captions)

    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
