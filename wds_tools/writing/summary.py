"""What a conversion, a commit or a copy tells its user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wds_tools.format.manifest import Manifest
from wds_tools.format.shrinking import Shrinking, largest_errors
from wds_tools.storage import Store
from wds_tools.units import counted, printable, show_size


def columns_text(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """An aligned table: the first `left` columns flush left, the others flush right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        flush_left = map(str.ljust, row[:left], widths)
        flush_right = map(str.rjust, row[left:], widths[left:])
        lines.append("  ".join(["", *flush_left, *flush_right]).rstrip())
    return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`str()` of it is what the command prints. `skipped` has a line for each clip left out as bad."""

    text: str
    notes: Sequence[str] = ()
    skipped: Sequence[str] = ()

    def __str__(self) -> str:
        lines = list(self.notes)
        if self.skipped:
            lines.append(f"Skipped {counted(len(self.skipped), 'bad input')}:")
            lines += [f"  {line}" for line in self.skipped]
        return "\n".join([printable(self.text, keep="\n"), *map(printable, lines)])


def _cast_notes(manifest: Manifest) -> Iterator[str]:
    errors = largest_errors(*(info.cast_errors for info in manifest.tables.values()))
    for name, dtype in Shrinking.recorded(manifest.options).cast.items():
        if name in errors:
            yield f"{name} is stored as {dtype}. The largest error is {errors[name]:.3g}."


def summarize(store: Store, manifest: Manifest, *, notes: Sequence[str] = (), skipped: Sequence[str] = ()) -> Summary:
    rows = [(name, len(info.shards), info.samples, show_size(info.size)) for name, info in manifest.tables.items()]
    head = f"Dataset {store.url} ({manifest.layout}, revision {manifest.revision})"
    notes = [*notes, *_cast_notes(manifest)]
    if Shrinking.recorded(manifest.options).shrink:
        notes = [*notes, "Tensors are stored shrunk where that is exact, and are read in their original types."]
    if manifest.edits:
        notes = [*notes, "These are the tables as written. shardify inspect shows them with their edits."]
    return Summary(
        text=f"{head}\n{columns_text([('table', 'shards', 'samples', 'size'), *rows])}", notes=notes, skipped=skipped
    )
