"""The caption and the JSON that lie beside a clip's tensors, and what else layouts with a file for each clip share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import xxhash

from wds_tools.format.time_rules import TimeRule
from wds_tools.sources.base import Layout
from wds_tools.sources.files import SourcePath
from wds_tools.units import some

TIME_AXIS_OPTION = (
    (),
    "NAME=AXIS",
    "a tensor's time axis; the first named is the main one; add :causal4 for 4T-3 frames, :rate=25 for a rate",
)
VAL_FRACTION_OPTION = (0.0, "F", "share of clips to hold out, chosen by a hash of their names", float)


def check_timed_names(rules: Sequence[TimeRule], tensors: Collection[str]) -> None:
    for rule in rules:
        if rule.name not in tensors:
            raise ValueError(f"--time-axis names {rule.name}, which no clip has. They have: {some(sorted(tensors))}.")


def split_by_hash(clip: str, val_fraction: float) -> str:
    is_held_out = xxhash.xxh3_64_intdigest(clip.encode(errors="replace")) < val_fraction * 2**64
    return "val" if is_held_out else "train"


def by_stem(names: Iterable[str], extensions: Collection[str]) -> dict[str, dict[str, str]]:
    """Files by their path less the last extension, and then by that in lower case. Of two, the later one wins."""
    found: dict[str, dict[str, str]] = {}
    for name in names:
        stem, dot, extension = name.rpartition(".")
        if dot and extension.lower() in extensions:
            found.setdefault(stem, {})[extension.lower()] = name
    return found


def sidecar_columns(source: Layout, path: SourcePath, taken: Collection[str]) -> dict[str, Any]:
    """A caption is `text`, and a JSON object gives its fields. A name that is taken gains the extension."""
    extension = path.suffix[1:].lower()
    found = source.json.read(path) if extension == "json" else {"text": source.text.read(path).strip()}
    if not isinstance(found, dict):
        found = {"json": found}
    return {f"{extension}_{key}" if key in taken else key: value for key, value in found.items()}
