"""Edits as the manifest lists them, and what they add up to. docs/format.md describes their files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from wds_tools.format.files import StoredFile
from wds_tools.format.metadata import Columns

PLACE = "place"
ADD_COLUMNS = "add_columns"
ADD_TENSORS = "add_tensors"
HIDE = "hide"
REVERT = "revert"
KINDS = (PLACE, ADD_COLUMNS, ADD_TENSORS, HIDE, REVERT)

BY_ID = "clip"
BY_CLIP_PATH = "__video_of_clip_path__"  # a latent table without source_file names its videos only there


def default_grouping(layout: str, columns: Collection[str]) -> str:
    """What `split` groups by unless it is told: the source image or video, where the layout knows it."""
    if layout in ("musubi", "sd-scripts") and "stem" in columns:
        return "stem"
    if layout == "latent-table" and "source_file" in columns:
        return "source_file"
    if layout == "latent-table" and "clip_path" in columns:
        return BY_CLIP_PATH
    return BY_ID


@dataclass(frozen=True, kw_only=True)
class Edit:
    """One step of a revision. Each kind uses only some of the fields."""

    revision: int
    kind: str
    summary: str
    file: StoredFile | None = None
    splits: dict[str, dict[str, int]] = field(default_factory=dict)  # split -> where its clips were written -> count
    columns: Columns = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)  # of those columns, the shared tables that they number
    tensors: tuple[str, ...] = ()
    table: str = ""  # that holds the added tensors
    to: int = 0  # the revision that a revert goes back to
    group_by: str = ""  # of a split: the column whose groups it kept whole


@dataclass
class Overlay:
    """How a revision differs from its tars. It follows from the manifest alone, however many edits there were."""

    placement: Edit | None = None  # each lists every clip that is dropped or moved, so only the last one counts
    splittings: list[Edit] = field(default_factory=list)  # the placements that held groups out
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
            if edit.group_by:
                self.splittings.append(edit)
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

    @property
    def added_types(self) -> Columns:
        return {name: edit.columns[name] for name, edit in self.columns.items()}

    @property
    def added_references(self) -> dict[str, str]:
        return {name: edit.references[name] for name, edit in self.columns.items() if name in edit.references}
