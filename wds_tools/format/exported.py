"""A clip as `export` writes it: NAME.safetensors, NAME.json, and its encoded audio if it has any.

The JSON is the metadata and nothing else. What converting it back needs besides is in the safetensors header.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.format.members import parse_json
from wds_tools.format.metadata import ColumnTypes, conform, from_json, is_type, restore, to_json
from wds_tools.format.tensors import build_header
from wds_tools.format.timing import TimeAxis, time_from_json

MARKER = ".wds-tools-export"  # says which dataset a folder is the export of, and whether that is finished
_HEADER_KEY = "wds-tools"


class About(NamedTuple):
    clip: str
    time: tuple[TimeAxis, ...]
    absent: list[str]
    audio: str | None  # the extension
    meta: dict[str, Any]


def members_of(clip_id: str, clip: Clip, meta: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each member's extension, and the pieces of its bytes. The tensors come last."""
    types = ColumnTypes()
    types.add(meta)
    columns = types.columns()
    spelled, nonfinite = to_json(conform(meta, columns), columns)
    yield "json", [json.dumps(restore(spelled, columns), ensure_ascii=False).encode()]
    if clip.audio:
        yield clip.audio[0], [clip.audio[1]]

    tensors = {name: tensor for name, tensor in clip.tensors.items() if tensor}
    about = {
        "clip": clip_id,
        "time": [axis.as_json() for axis in clip.time],
        "absent": sorted(clip.tensors.keys() - tensors.keys()),
        "audio": clip.audio and clip.audio[0],
        "columns": columns,
        "nonfinite": nonfinite,
    }
    header, order = build_header({name: each.type for name, each in tensors.items()}, {_HEADER_KEY: json.dumps(about)})
    yield "safetensors", [header, *(tensors[name].data() for name in order)]


def read_about(header_metadata: Mapping[str, str], json_member: bytes) -> About:
    """A column that the JSON has gained since is taken as it is."""
    about = parse_json(header_metadata.get(_HEADER_KEY, "null").encode())
    given = parse_json(json_member)
    match about:
        case {"clip": str(clip), "absent": list(absent), "columns": dict(columns)} if isinstance(given, dict):
            typed = {name: kind for name, kind in columns.items() if name in given and kind != "json" and is_type(kind)}
            meta = given | from_json({name: given[name] for name in typed}, about.get("nonfinite", []), typed)
            return About(clip, time_from_json(about.get("time")), absent, about.get("audio"), meta)
    raise DataError("it is not a file that shardify export wrote. Move it out, or convert with --layout safetensors")
