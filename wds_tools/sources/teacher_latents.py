"""The teacher-latents layout: a .pt file for each clip, and one with every prompt's embedding."""

import errno
import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import MAX_EMPTY_STEPS, Clip
from wds_tools.format.metadata import plain
from wds_tools.format.tensors import RawTensor
from wds_tools.format.timing import TimeAxis
from wds_tools.number_text import whole_number
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import in_or_beside, matching, open_file, stamp_of
from wds_tools.units import counted

PROMPTS = "shared/prompts"
NEGATIVE = "shared/negative"
_BANK = "prompts.pt"
_LINKS = {"prompt_idx": PROMPTS}


def _load(path: Path) -> dict[str, Any]:
    """The dict in a .pt file, its tensors mapped. Nothing in the file is run."""
    import torch

    with open_file(path) as file:
        mappable = file.read(2) == b"PK"  # the format before torch 1.6 is not a zip
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError:
        raise DataError(
            f"{path}: it is damaged, or holds more than tensors and plain values, and loading that could run code. "
            "Save it again with only those"
        ) from None
    except Exception as error:  # torch raises nearly anything for a damaged file
        if isinstance(error, MemoryError) or isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        raise DataError(f"{path}: it is cut off, or was not written by torch.save. Write or copy it again") from None
    if not isinstance(saved, dict):
        raise DataError(f"{path}: it must hold a dict, but holds a {type(saved).__name__}")
    return saved


def _is_tensor(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _need(saved: dict[str, Any], name: str, axes: int, path: Path) -> RawTensor:
    if getattr(saved.get(name), "ndim", 0) < axes:
        raise DataError(
            f"{path}: it needs a tensor {name} of {axes} axes or more, but has {', '.join(map(str, saved))}"
        )
    if not saved[name].numel() and max(saved[name].shape) > MAX_EMPTY_STEPS:
        raise DataError(f"{path}: {name} has shape {list(saved[name].shape)}, and so no values. Write it again")
    return RawTensor.of(saved[name])


@dataclass(kw_only=True)
class TeacherFolder(Layout):
    layout = "teacher-latents"
    looks_for = "files that end in .pt"
    distinctive = False

    prompts: str | None = option(None, "FILE", f"the prompts file (default: {_BANK} in or beside SOURCE)", file=True)

    def _bank(self) -> Path:
        path = Path(self.prompts) if self.prompts else in_or_beside(Path(self.path), _BANK)
        if path is None:
            raise DataError(f"There is no {_BANK} in or beside {self.path}. Pass --prompts FILE.")
        return path

    def _clips(self) -> list[Path]:
        bank = os.path.realpath(self.prompts or "")
        return [
            path for path in matching(Path(self.path), "*.pt") if path.name != _BANK and str(path.resolve()) != bank
        ]

    def evidence(self) -> str | None:
        return next((path.name for path in self._clips()), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        path = self._bank()
        bank, stamp = _load(path), stamp_of(path.stat())
        positive, negative, texts = (
            _need(bank, "pos", 2, path).bits,
            _need(bank, "neg", 2, path).bits,
            bank.get("prompts"),
        )
        if not isinstance(texts, list | tuple) or len(texts) != len(positive):
            raise DataError(f"{path}: prompts must list one text for each of the {len(positive):,} rows of pos.")
        yield f"Prompts: {path}."
        for table, rows, prompts in (
            (PROMPTS, positive, texts),
            (NEGATIVE, negative, [bank.get("neg_prompt")] * len(negative)),
        ):
            for row, prompt in enumerate(prompts):
                size, origin = rows[row].nbytes, f"{path}, row {row}"
                yield Entry(table=table, id=str(row), size=size, meta={"prompt": prompt}, origin=origin, stamp=stamp)
        for clip in self._clips():
            yield attempt(str(clip), _entry, clip, len(texts))

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        bank = cache(lambda: _load(self._bank()))

        def read(entry: Entry) -> Clip:
            if entry.table in (PROMPTS, NEGATIVE):
                name = "pos" if entry.table == PROMPTS else "neg"
                return Clip(tensors={name: RawTensor.of(bank()[name]).row(int(entry.id))})
            tensors = {name: value for name, value in _load(entry.ref).items() if _is_tensor(value)}
            return Clip(tensors=tensors, time=[TimeAxis("latents", 1)])

        return (attempt(entry.origin, read, entry) for entry in entries)


def _entry(path: Path, prompts: int) -> Entry:
    saved = _load(path)
    _need(saved, "latents", 2, path)
    meta = plain({name: value for name, value in saved.items() if not _is_tensor(value)})
    row = whole_number(meta.get("prompt_idx"), "prompt_idx")
    if not 0 <= row < prompts:
        raise DataError(f"prompt_idx is {row}, but there are only {counted(prompts, 'prompt')}. Check --prompts")
    size = sum(value.nbytes for value in saved.values() if _is_tensor(value))
    meta |= {"prompt_idx": str(row)}
    return Entry(
        id=path.stem, size=size, meta=meta, ref=path, origin=str(path), stamp=stamp_of(path.stat()), links=_LINKS
    )
