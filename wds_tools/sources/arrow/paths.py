"""What a table's path says about its rows: their split, their partition, or that they are not rows at all."""

import re
from urllib.parse import unquote

LANCE_FOLDER = "_versions"  # every Lance dataset has one
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT_KEYS = ("split", "set", "subset", "partition", "fold")
_HUB_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_FIRST_RELEASE_SPLITS = {
    **dict.fromkeys(("train", "training_dataset"), "train"),
    **dict.fromkeys(("val", "validation", "validation_dataset"), "val"),
    **dict.fromkeys(("test", "test_dataset"), "test"),
}
_SPLITS = _FIRST_RELEASE_SPLITS | {"training": "train", "valid": "val", "dev": "val", "testing": "test"}
_SPLITS |= dict.fromkeys(("eval", "evaluation"), "eval")
_LOGS = {
    "Delta": re.compile(r"(^|/)_delta_log/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
}


def first_release_split(path: str) -> str:
    """Release 0.1 knew whole folder names, and the hub's `test-00000-of-00002`."""
    *names, file = path.split("/")
    if hub_name := _HUB_NAME.match(file):
        names.append(hub_name[1])
    for name in reversed(names):
        if split := _FIRST_RELEASE_SPLITS.get(name.removesuffix(".lance")):
            return split
    return "train"


def split_of(path: str) -> str:
    """The innermost name that is a split's decides. Failing that, one that begins or ends with it as a word."""
    if first_release_split(path) != "train":
        return first_release_split(path)
    names = [_bare_name(part) for part in reversed(path.split("/"))]
    candidates = list(names)
    for name in names:
        words = re.findall(r"[^\W\d_]+", name)
        candidates += words[:1] + words[-1:]
    return next((_SPLITS[name] for name in candidates if name in _SPLITS), "train")


def _bare_name(part: str) -> str:
    key, is_partition, value = part.lower().partition("=")
    if is_partition:
        return value if key in _SPLIT_KEYS or key.endswith("_split") else ""
    if hub_name := _HUB_NAME.match(key):
        return hub_name[1]
    return re.sub(r"(\.(snappy|zstd|gz|parquet|pq|arrows?|feather|ipc|lance))+$", "", key)


def partition_columns(path: str) -> dict[str, str | None]:
    """The columns that folders such as `language=de/` stand for."""
    columns: dict[str, str | None] = {}
    for folder in path.split("/")[:-1]:
        name, is_partition, value = folder.partition("=")
        if name and is_partition:
            columns[unquote(name)] = None if value == _NULL_PARTITION else unquote(value)
    return columns


def is_leftover(path: str) -> bool:
    """Spark, Hive and Arrow all pass over names that begin with `_` or `.`, such as `_temporary/`."""
    return any(part[:1] in "_." and part != LANCE_FOLDER and "=" not in part for part in path.split("/"))


def logged_format(path: str) -> str | None:
    """The table format whose log this file belongs to. Such tables keep files that are no longer current."""
    return next((name for name, pattern in _LOGS.items() if pattern.search(path)), None)
