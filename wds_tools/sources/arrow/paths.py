"""What a table's path says about its rows: their split, their partition, or that they are not rows at all."""

import re
from urllib.parse import unquote

from wds_tools.sources.split_names import SPLIT_NAMES, split_in_words, without_key

LANCE_FOLDER = "_versions"  # every Lance dataset has one
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_HUB_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_PLAINLY_HELD_OUT = ("val", "validation", "validation_dataset", "test", "test_dataset")
_LOGS = {
    "Delta": re.compile(r"(^|/)_delta_log/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
}


def split_of(path: str) -> str:
    """The innermost name that is a split's decides. Failing that, one that begins or ends with it as a word.

    A file's plain name, such as `train.parquet`, does not take it out of a folder such as `val`.
    """
    names = [_bare_name(part) for part in reversed(path.split("/"))]
    is_plain_file = not _HUB_NAME.match(path.rpartition("/")[2])
    for name in names[is_plain_file:]:
        if name in _PLAINLY_HELD_OUT:
            return SPLIT_NAMES[name]
        if name in ("train", "training_dataset"):
            break
    splits = [*map(SPLIT_NAMES.get, names), *map(split_in_words, names)]
    return next(filter(None, splits), "train")


def _bare_name(part: str) -> str:
    name = without_key(part)
    if hub_name := _HUB_NAME.match(name):
        return hub_name[1]
    return re.sub(r"(\.(snappy|zstd|gz|parquet|pq|arrows?|feather|ipc|lance))+$", "", name)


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
