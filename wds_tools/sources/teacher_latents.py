"""The teacher-latents layout: a .pt file for each clip, and one with every prompt's embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import MAX_EMPTY_STEPS, Clip
from wds_tools.format.metadata import plain
from wds_tools.format.tensors import RawTensor
from wds_tools.format.timing import TimeAxis
from wds_tools.number_text import whole_number
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import (
    SourcePath,
    in_or_beside,
    matching,
    relative_name,
    size_and_stamp,
    split_folders,
)
from wds_tools.sources.torch_files import load_saved
from wds_tools.units import counted

PROMPTS = "shared/prompts"
NEGATIVE = "shared/negative"
_BANK = "prompts.pt"
_FILES_TRIED = 8
_LINKS = {"prompt_idx": PROMPTS}


def _load(path: SourcePath, *, shapes_only: bool = False) -> dict[str, Any]:
    saved = load_saved(path, shapes_only=shapes_only)
    if not isinstance(saved, dict):
        raise DataError(f"{path}: it must hold a dict, but holds a {type(saved).__name__}")
    return saved


def _is_tensor(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0))


def _need(saved: dict[str, Any], name: str, axes: int, path: SourcePath) -> RawTensor:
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
    looks_for = "files that end in .pt and have a prompt_idx"
    telling_options = ("prompts",)
    distinctive = False

    prompts: str | None = option(None, "FILE", f"the prompts file (default: {_BANK} in or beside SOURCE)", file=True)

    def _bank(self) -> SourcePath:
        path = self.files.at(self.prompts) if self.prompts else in_or_beside(self.root, _BANK)
        if path is None:
            raise DataError(f"There is no {_BANK} in or beside {self.path}. Pass --prompts FILE.")
        return path

    def _clips(self) -> list[SourcePath]:
        bank = self.files.at(self.prompts).resolve() if self.prompts else None
        paths = [path for folder in (self.root, *split_folders(self.root)) for path in matching(folder, "*.pt")]
        return [path for path in paths if path.name != _BANK and path.resolve() != bank]

    def evidence(self) -> str | None:
        """A clip with a prompt_idx. Beside a prompts file, one that cannot be read counts too."""
        for path in self._clips()[:_FILES_TRIED]:
            saved = attempt(str(path), partial(_load, shapes_only=True), path)
            if isinstance(saved, DataError):
                if self.prompts or in_or_beside(self.root, _BANK):
                    return path.name
            elif "prompt_idx" in saved:
                return path.name
        return None

    def scan(self) -> Iterator[Entry | DataError | str]:
        path = self._bank()
        bank = _load(path)
        stamp = size_and_stamp(path)[1]
        positive = _need(bank, "pos", 2, path).bits
        negative = _need(bank, "neg", 2, path).bits
        texts = bank.get("prompts")
        if not isinstance(texts, list | tuple) or len(texts) != len(positive):
            raise DataError(f"{path}: prompts must list one text for each of the {len(positive):,} rows of pos.")
        yield f"Prompts: {path}."
        for table, rows, prompts in (
            (PROMPTS, positive, texts),
            (NEGATIVE, negative, [bank.get("neg_prompt")] * len(negative)),
        ):
            for row, prompt in enumerate(prompts):
                size = rows[row].nbytes
                origin = f"{path}, row {row}"
                yield Entry(table=table, id=str(row), size=size, meta={"prompt": prompt}, origin=origin, stamp=stamp)
        for clip in self._clips():
            yield attempt(str(clip), _entry, clip, relative_name(clip, self.root).removesuffix(".pt"), len(texts))

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        bank = cache(lambda: _load(self._bank()))

        def read(entry: Entry) -> Clip:
            if entry.table in (PROMPTS, NEGATIVE):
                name = "pos" if entry.table == PROMPTS else "neg"
                return Clip(tensors={name: RawTensor.of(bank()[name]).row(int(entry.id))})
            tensors = {name: value for name, value in _load(entry.ref).items() if _is_tensor(value)}
            return Clip(tensors=tensors, time=[TimeAxis("latents", 1)])

        return (attempt(entry.origin, read, entry) for entry in entries)


def _entry(path: SourcePath, clip: str, prompts: int) -> Entry:
    saved = _load(path)
    _need(saved, "latents", 2, path)
    meta = plain({name: value for name, value in saved.items() if not _is_tensor(value)})
    row = whole_number(meta.get("prompt_idx"), "prompt_idx")
    if not 0 <= row < prompts:
        raise DataError(f"prompt_idx is {row}, but there are only {counted(prompts, 'prompt')}. Check --prompts")
    size = sum(value.nbytes for value in saved.values() if _is_tensor(value))
    meta |= {"prompt_idx": str(row)}
    return Entry(id=clip, size=size, meta=meta, ref=path, origin=str(path), stamp=size_and_stamp(path)[1], links=_LINKS)
