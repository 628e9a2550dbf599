"""`shardify log`: what each revision changed."""

from collections import defaultdict

import numpy as np

from wds_tools.dataset.opened import Dataset, open_dataset
from wds_tools.storage import Location, StorageOptions
from wds_tools.units import counted, printable


def changes_by_revision(dataset: Dataset) -> dict[int, list[str]]:
    """Sentences for each revision, oldest first."""
    written = defaultdict(list)
    for name in dataset.manifest.written_splits:
        revisions = dataset.written_table(name).revisions()
        for revision, count in zip(*np.unique(revisions, return_counts=True), strict=True):
            written[int(revision)].append(f"{counted(int(count), 'clip')} to {name}")
    changes: dict[int, list[str]] = {revision: [] for revision in range(1, dataset.revision + 1)}
    for revision, parts in written.items():
        verb = "Wrote" if revision == 1 else "Appended"
        changes[revision].append(f"{verb} {' and '.join(parts)}.")
    for edit in dataset.manifest.edits:
        changes[edit.revision].append(edit.summary)
    return {revision: lines or ["Appended shared rows."] for revision, lines in changes.items()}


def log(location: Location, *, storage_options: StorageOptions = None) -> str:
    dataset = open_dataset(location, storage_options=storage_options)
    undone = dataset.manifest.overlay.undone
    lines = []
    for revision, changes in changes_by_revision(dataset).items():
        lines.append(f"revision {revision}" + (" (reverted)" if revision in undone else ""))
        lines += [f"  {printable(change)}" for change in changes]
    return "\n".join(lines)
