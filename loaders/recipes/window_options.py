"""The arguments of Windows, and what can be checked of them without a dataset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from loaders.recipes import toolkit
from loaders.recipes.parts.adding import check_added
from loaders.recipes.parts.base import Part
from loaders.recipes.window_starts import WindowRule
from wds_tools.units import require_fraction, require_integer


@dataclass(frozen=True)
class WindowOptions:
    length: int | Sequence[int] | None = None
    stride: int = 1
    random_start: bool = True
    pad_value: float = 0
    _: KW_ONLY
    tensors: Sequence[str] | None = None
    columns: Sequence[str] = ()
    step: int = 1
    pad: Mapping[str, int | None] | None = None
    join: Sequence[str] = ()
    reference: str | None = None
    dropout: Mapping[str, float] | None = None
    null: Mapping[str, int] | None = None
    patch: Sequence[int] | None = None
    count: Sequence[str] = ()
    aligned: Sequence[str] = ()
    every: int | None = None
    cuts: str | None = None
    add: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        require_integer("stride", self.stride, 1)
        require_integer("step", self.step, 1)
        self._check_window()
        if self.reference not in (None, *toolkit.REFERENCES):
            raise ValueError(f"reference must be one of {', '.join(toolkit.REFERENCES)}, got {self.reference!r}")
        for option in ("tensors", "columns", "join", "count", "aligned"):
            if (names := getattr(self, option)) is not None:
                object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))
        self._check_mappings()
        if self.patch is not None:
            object.__setattr__(self, "patch", toolkit.checked_patch(self.patch))
        check_added(self.add)
        if taken := (self.add or {}).keys() & {*self.join, *(["reference"] if self.reference else [])}:
            raise ValueError(f"A part cannot be named {min(taken)!r}, as join or reference adds that. Rename it.")

    def _check_window(self) -> None:
        if self.length is not None and not self._lengths():
            raise ValueError("length needs a number, or several to choose from, as in (1, 5, 9).")
        for length in self._lengths():
            require_integer("length", length, 1)
        if self.cuts is not None and (self.length is None or not isinstance(self.cuts, str)):
            raise ValueError(f"cuts names a column, and needs a length. Got cuts={self.cuts!r}, length={self.length}.")
        if self.every is not None:
            require_integer("every", self.every, 1)
            if not self.random_start:
                raise ValueError("every repeats a clip with fresh draws, so it needs random_start=True. Use stride.")

    def _check_mappings(self) -> None:
        for option, example in (("pad", 512), ("dropout", 0.1), ("null", 0)):
            if not isinstance(getattr(self, option) or {}, Mapping):
                raise ValueError(f'{option} must look like {{"text": {example}}}, got {getattr(self, option)!r}')
        for name, length in (self.pad or {}).items():
            require_integer(f"pad[{name!r}]", 1 if length is None else length, 1)
        for name, rate in (self.dropout or {}).items():
            require_fraction(f"dropout[{name!r}]", rate)
        for name, row in (self.null or {}).items():
            require_integer(f"null[{name!r}]", row, 0)

    def _lengths(self) -> list[int]:
        if self.length is None:
            return []
        return list(self.length) if isinstance(self.length, Iterable) else [self.length]

    @cached_property
    def _rule(self) -> WindowRule | None:
        """None for whole clips."""
        lengths = tuple(sorted(set(map(int, self._lengths()))))
        return WindowRule(lengths=lengths, stride=self.stride, step=self.step, cuts=self.cuts) if lengths else None
