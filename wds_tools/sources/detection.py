"""Telling which layout a source has, and saying what was found when it has none."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from wds_tools.errors import DataError
from wds_tools.sources.base import Layout, options_of
from wds_tools.sources.files import SourceFiles
from wds_tools.storage import scheme_of
from wds_tools.units import some


def detect(
    layouts: Sequence[type[Layout]], files: SourceFiles, settings: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[str, str]:
    """The layout's name, and the file that shows it. `settings` are the fields that every Layout has."""
    can_list = scheme_of(settings["path"]) not in ("http", "https")
    candidates = []
    for layout in layouts:
        if can_list or not layout.needs_listing:
            telling = [name for name in layout.telling_options if name in options and name in options_of(layout)]
            candidates.append(layout(listing=files, **settings, **{name: options[name] for name in telling}))

    candidates.sort(key=lambda each: options.keys().isdisjoint(each.telling_options))  # what was asked for comes first
    found = {}
    for candidate in candidates:
        if evidence := candidate.evidence():
            if candidate.distinctive:
                return candidate.layout, evidence
            found[candidate.layout] = evidence
    if len(found) > 1:
        either = " or ".join(f"{name} (it has {evidence})" for name, evidence in found.items())
        raise ValueError(f"{files.root} could be {either}. Choose one with --layout.")
    if found:
        return found.popitem()
    for candidate in candidates:
        if evidence := candidate.last_evidence():
            return candidate.layout, evidence
    raise DataError(_what_was_found(layouts, files, can_list))


def _what_was_found(layouts: Sequence[type[Layout]], files: SourceFiles, can_list: bool) -> str:
    names = files.names if can_list and files.root.is_dir() else [files.root.name]
    extensions = Counter(name.rpartition("/")[2].rpartition(".")[2].lower() for name in names if "." in name)
    tally = some([f"{count:,} .{extension}" for extension, count in extensions.most_common()], 6)
    lines = [f"No layout was found in {files.root}. It has {tally or 'no files with an extension'}."]

    nearest = max(layouts, key=lambda layout: sum(extensions[each] for each in layout.near_extensions))
    if extensions.keys() & {"tar", "tgz"}:
        lines.append("Tars need no converting. To use them where they lie, see: shardify index --help")
    elif extensions.keys() & set(nearest.near_extensions):
        lines.append(f"The nearest is {nearest.layout}: there are {nearest.near_advice}.")
    if not can_list:
        lines.append("A web server cannot be listed, so only an Arrow file can be read from it. Download the source.")
    lines.append(
        "Any folder of .safetensors, .npy, .npz, .pt or .pth files converts with --layout files. For other data, "
        "read it in your own loop and pass the tensors to wds_tools.DatasetWriter. Each layout looks for:"
    )
    lines += [f"  {layout.layout}: {layout.looks_for}" for layout in layouts]
    return "\n".join(lines)
