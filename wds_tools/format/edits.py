"""Edits as the manifest lists them, and what they add up to. docs/format.md describes their files."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wds_tools.format.files import StoredFile
from wds_tools.format.metadata import Columns

PLACE = "place"
ADD_COLUMNS = "add_columns"
ADD_TENSORS = "add_tensors"
HIDE = "hide"
REVERT = "revert"
KINDS = (PLACE, ADD_COLUMNS, ADD_TENSORS, HIDE, REVERT)


@dataclass(frozen=True, kw_only=True)
class Edit:
    """One step of a revision. Each kind uses only some of the fields."""

    revision: int
    kind: str
    summary: str
    file: StoredFile | None = None
    splits: dict[str, dict[str, int]] = field(default_factory=dict)  # split -> where its clips were written -> count
    columns: Columns = field(default_factory=dict)
    tensors: tuple[str, ...] = ()
    table: str = ""  # that holds the added tensors
    to: int = 0  # the revision that a revert goes back to


@dataclass
class Overlay:
    """How a revision differs from its tars. It follows from the manifest alone, however many edits there were."""

    placement: Edit | None = None  # each lists every clip that is dropped or moved, so only the last one counts
    columns: dict[str, Edit] = field(default_factory=dict)
    tensors: dict[str, list[Edit]] = field(default_factory=dict)  # earlier ones come first, later ones fill gaps
    hidden_columns: set[str] = field(default_factory=set)  # of those in the tars
    hidden_tensors: set[str] = field(default_factory=set)
    undone: set[int] = field(default_factory=set)  # revisions that were reverted; what they wrote does not count

    @classmethod
    def of(cls, edits: Sequence[Edit]) -> "Overlay":
        overlay = cls()
        in_force: list[Edit] = []
        reverted_to = None
        for edit in reversed(edits):
            if reverted_to is not None and edit.revision > reverted_to:
                continue
            if edit.kind == REVERT:
                overlay.undone.update(range(edit.to + 1, edit.revision))
                reverted_to = edit.to
            else:
                in_force.append(edit)
        for edit in reversed(in_force):
            overlay.apply(edit)
        return overlay

    def apply(self, edit: Edit) -> None:
        if edit.kind == PLACE:
            self.placement = edit
        elif edit.kind == ADD_COLUMNS:
            self.columns |= dict.fromkeys(edit.columns, edit)
        elif edit.kind == ADD_TENSORS:
            for name in edit.tensors:
                self.tensors.setdefault(name, []).append(edit)
        else:
            self.hidden_columns.update(edit.columns)
            self.hidden_tensors.update(edit.tensors)
            self.columns = {name: added for name, added in self.columns.items() if name not in edit.columns}
            self.tensors = {name: added for name, added in self.tensors.items() if name not in edit.tensors}

    def visible_columns(self, stored: Columns) -> Columns:
        kept = {name: kind for name, kind in stored.items() if name not in self.hidden_columns}
        return kept | {name: edit.columns[name] for name, edit in self.columns.items()}
