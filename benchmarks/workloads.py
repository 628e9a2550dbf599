"""The workloads, at real shapes: each one's source, what peers store, and how a batch is finished."""

import io
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import wds_tools

Record = dict[str, Any]


def _noise(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def as_bits(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so peers store its bits as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def _stacked(arrays: list[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
    """One copy, into shared memory when in a worker, as torch's own collation does it."""
    tensors = [torch.as_tensor(array) for array in arrays]
    batch = _empty((len(tensors), *tensors[0].shape), dtype or tensors[0].dtype)
    if batch.dtype == tensors[0].dtype and len(tensors) > 8:
        return torch.stack(tensors, out=batch)  # quicker for many small tensors
    for place, tensor in zip(batch, tensors, strict=True):
        place.copy_(tensor)
    return batch


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def _padded(arrays: list[Any], length: int | None = None, fill: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = [torch.as_tensor(array) for array in arrays]
    length = length or max(map(len, tensors))
    batch = _empty((len(tensors), length, *tensors[0].shape[1:]), tensors[0].dtype)
    for place, tensor in zip(batch, tensors, strict=True):
        place[: len(tensor)], place[len(tensor) :] = tensor, fill
    return batch, torch.arange(length) < torch.tensor(list(map(len, tensors)))[:, None]


class Workload(torch.utils.data.Dataset[Record]):
    """Indexing it is the plain reader of the source. `record` is what a peer stores, and `finish` makes a batch."""

    batch_size: int
    count: int

    def __init__(self, root: Path) -> None:
        self.source = root / "source"
        self.options: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.count

    def make(self) -> None:
        raise NotImplementedError

    def convert(self, dest: Path) -> None:
        wds_tools.convert(self.source, dest, progress=False, **self.options)

    def record(self, number: int) -> Record:
        return self[number]

    def finish(self, records: list[Record]) -> Record:
        raise NotImplementedError


class Small(Workload):
    """Image latents of 16 KiB, packed in a few files. It is its own source for our converter."""

    batch_size, count, per_file, shape = 256, 32_768, 4096, (4, 32, 32)

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._files: dict[int, Any] = {}

    def make(self) -> None:
        for part in range(self.count // self.per_file):
            save_file({"latent": _noise(self.per_file, *self.shape)}, self.source / f"{part}.safetensors")

    def convert(self, dest: Path) -> None:
        wds_tools.convert(Small(self.source.parent), dest, progress=False)

    def scan(self) -> Iterator[wds_tools.Entry]:
        size = 4 * int(np.prod(self.shape))
        return (wds_tools.Entry(id=str(number), size=size) for number in range(self.count))

    def read(self, entries: Sequence[wds_tools.Entry]) -> Iterator[wds_tools.Clip]:
        return (wds_tools.Clip(tensors=self[int(entry.id)]) for entry in entries)

    def __getitem__(self, number: int) -> Record:
        part, row = divmod(number, self.per_file)
        if part not in self._files:
            self._files[part] = safe_open(self.source / f"{part}.safetensors", "pt").get_slice("latent")
        return {"latent": self._files[part][row]}

    def record(self, number: int) -> Record:
        return {"latent": as_bits(self[number]["latent"])}

    def finish(self, records: list[Record]) -> Record:
        return {"latent": _stacked([record["latent"] for record in records])}


class Blocks(Workload):
    batch_size, count, per_file, captions = 32, 4096, 512, 256

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.options = {"text_embeds": self.source / "embeds.safetensors", "val_mod": 1 << 40}
        self._files: dict[int, Any] = {}
        self._embeds: dict[str, torch.Tensor] = {}

    def make(self) -> None:
        stats = dict.fromkeys(("latents_mean", "latents_std"), json.dumps([1.0] * 16))
        for part in range(self.count // self.per_file):
            latents = _noise(self.per_file, 16, 10, 32, 32, dtype=torch.float16)
            save_file({"latents": latents}, self.source / f"{part}.safetensors", stats)
        lines = [
            f"{i},{i // self.per_file}.safetensors,{i % self.per_file},v{i},[{i % self.captions}]"
            for i in range(self.count)
        ]
        header = "global_idx,latent_file,latent_row,source_file,caption_ids"
        (self.source / "latents_256_manifest.csv").write_text("\n".join([header, *lines]))
        (self.source / "captions.json").write_text(json.dumps(["", *map(str, range(1, self.captions))]))
        embeds = {"emb": _noise(self.captions, 32, 768, dtype=torch.float16), "mask": _noise(self.captions, 32) > 0}
        save_file(embeds, self.options["text_embeds"])

    def _row(self, number: int, steps: slice) -> Record:
        part, row = divmod(number, self.per_file)
        if part not in self._files:
            self._files[part] = safe_open(self.source / f"{part}.safetensors", "pt").get_slice("latents")
        return {"latents": self._files[part][row, :, steps], "caption": number % self.captions}

    def __getitem__(self, number: int) -> Record:
        start = 3 * random.randrange(3)
        return self._row(number, slice(start, start + 4))

    def record(self, number: int) -> Record:
        record = self._row(number, slice(None))
        return record | {"latents": as_bits(record["latents"])}

    def finish(self, records: list[Record]) -> Record:
        self._embeds = self._embeds or load_file(self.options["text_embeds"])  # peers keep this table in memory
        starts = [3 * random.randrange(3) if record["latents"].shape[1] > 4 else 0 for record in records]
        blocks = [record["latents"][:, start : start + 4] for record, start in zip(records, starts, strict=True)]
        rows = torch.tensor([int(record["caption"]) for record in records])
        text = {"text_emb": self._embeds["emb"][rows], "text_mask": self._embeds["mask"][rows]}
        return {"latents": _stacked(blocks, torch.float32), **text}


class Rows(Workload):
    batch_size, count = 2, 160

    def make(self) -> None:
        for number in range(self.count):  # a row a file, which suits the plain reader best
            row: Record = {"id": str(number), "caption": f"caption {number}"}
            text = _noise(64 + number * 37 % 320, 4096, dtype=torch.bfloat16)
            for name, tensor in (("vae_latent", _noise(16, 21, 60, 104)), ("text_embedding", text)):
                row |= {f"{name}_bytes": as_bits(tensor).tobytes(), f"{name}_shape": list(tensor.shape)}
                row[f"{name}_dtype"] = str(tensor.dtype)
            pq.write_table(pa.Table.from_pylist([row]), self.source / f"{number:04d}.parquet", compression="zstd")

    def __getitem__(self, number: int) -> Record:
        table = pq.ParquetFile(self.source / f"{number:04d}.parquet").read()
        return {
            name: np.frombuffer(table[f"{name}_bytes"][0].as_buffer(), dtype).reshape(table[f"{name}_shape"][0].as_py())
            for name, dtype in (("vae_latent", np.float32), ("text_embedding", np.int16))
        }

    def finish(self, records: list[Record]) -> Record:
        text, mask = _padded([record["text_embedding"] for record in records], 512)
        latents = _stacked([record["vae_latent"] for record in records])
        return {"vae_latent": latents, "text_embedding": text.view(torch.bfloat16), "text_attention_mask": mask.float()}


class Spans(Workload):
    batch_size = 1

    def __init__(self, root: Path, clips: int = 4, chunks: int = 18) -> None:
        super().__init__(root)
        self.clips, self.chunks, self.count, self.options = clips, chunks, clips * (chunks - 5), {"val_clips": 0}

    def make(self) -> None:
        save_file({"audio": _noise(2, 32, 207)}, self.source / "silence_audio.safetensors")
        for clip in range(self.clips):
            (folder := self.source / f"clip_{clip}").mkdir()
            stream = {"target": _noise(24, 5 * self.chunks, 48, 84), "duv": _noise(24, 5 * self.chunks, 12, 21)}
            save_file(stream, folder / "stream.safetensors")
            for m in range(0, min(self.chunks, 49), 3):
                text = {"hidden": _noise(2576 + m, 5120, dtype=torch.bfloat16), "tags": torch.arange(2576 + m)}
                save_file(text, folder / f"staticn_c{m:02d}.text.safetensors")
                save_file({"latents_ref_000_image": _noise(24, 1, 48, 84)}, folder / f"anchorn_c{m:02d}.safetensors")

    def example(self, clip: int, j: int, m: int) -> Record:
        folder = self.source / f"clip_{clip}"
        with safe_open(folder / "stream.safetensors", "pt") as stream:
            x, duv = (stream.get_slice(name)[:, 5 * j : 5 * j + 30] for name in ("target", "duv"))
        return load_file(folder / f"staticn_c{m:02d}.text.safetensors") | {
            "x": x,
            "ref": torch.nn.functional.pad(duv, (0, 1)),
            "anchor": load_file(folder / f"anchorn_c{m:02d}.safetensors")["latents_ref_000_image"],
            "audio": load_file(self.source / "silence_audio.safetensors")["audio"][..., :170],
        }

    def __getitem__(self, number: int) -> Record:
        clip, j = divmod(number, self.chunks - 5)
        return self.example(clip, j, random.randrange(0, max(j, 1), 3))

    def record(self, number: int) -> Record:
        return {name: as_bits(tensor) for name, tensor in self[number].items()}

    def finish(self, records: list[Record]) -> Record:
        batch = {name: _stacked([each[name] for each in records]) for name in ("x", "ref", "anchor", "audio", "tags")}
        hidden, mask = _padded([record["hidden"] for record in records])
        return batch | {"hidden": hidden.view(torch.bfloat16), "hidden_mask": mask}


class Audio(Workload):
    """16 kHz speech-length clips of 4 to 12 s, half WAV and half FLAC."""

    batch_size, count = 16, 4800

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.folder, self.source = self.source, self.source / "train.jsonl"

    def _path(self, number: int) -> Path:
        return self.folder / f"{number}.{'flac' if number % 2 else 'wav'}"

    def make(self) -> None:
        import soundfile

        for number in range(self.count):
            soundfile.write(self._path(number), _noise(64_000 + number * 7919 % 128_000).numpy() * 0.05, 16_000)
        lines = (
            {"audio": self._path(i).name, "text": "", "text_ids": list(range(20 + i % 40))} for i in range(self.count)
        )
        self.source.write_text("\n".join(map(json.dumps, lines)))

    def __getitem__(self, number: int) -> Record:
        return {"audio": self._path(number).read_bytes(), "ids": np.arange(20 + number % 40, dtype=np.int32)}

    def finish(self, records: list[Record]) -> Record:
        import soundfile

        waves = [soundfile.read(io.BytesIO(record["audio"]), dtype="float32")[0] for record in records]
        ids = [record["ids"] for record in records]
        return {"audio_tokens": _padded(waves, fill=-100)[0], "text_tokens": _padded(ids, fill=-100)[0]}


WORKLOADS: dict[str, type[Workload]] = {"small": Small, "blocks": Blocks, "rows": Rows, "spans": Spans, "audio": Audio}


def make_source(workload: Workload, root: Path) -> None:
    torch.manual_seed(0)
    (root / "source").mkdir(parents=True)
    workload.make()
