"""The files of a dataset: their names, and what the manifest notes about each."""

import re
from dataclasses import dataclass

import xxhash

MANIFEST = "dataset.json"
CARD = "README.md"
SHARED = "shared/"
ADDED = "added/"  # tables of tensors that an edit joined to the clips
_TABLE_NAME = re.compile(r"(shared/)?(?!(?:index|shared)$)[A-Za-z0-9][A-Za-z0-9_]{0,63}")
_STAGED = re.compile(r"(.+/)\.(.+)\.\w+\.staged")
_OWN_NAME = re.compile(
    rf"(shared/|added/)?\w+/\d{{6,}}\.tar|index/[\w-]+(\.\d+)?\.parquet|edits/(former-)?\d+\.parquet|{CARD}"
)


def check_table_name(name: str) -> None:
    if not isinstance(name, str) or not _TABLE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a table. Use up to 64 letters, digits and _, but not index or shared.")


def family(table: str) -> str:
    """Splits are one family, "": they have the same columns, and a clip is the same clip in whichever it landed."""
    return table if table.startswith((SHARED, ADDED)) else ""


def table_order(name: str) -> tuple[bool, bool, str]:
    return bool(family(name)), name != "train", name


def shard_path(table: str, number: int) -> str:
    return f"{table}/{number:06d}.tar"


def index_path(table: str, revision: int) -> str:
    # Flat, or Hugging Face datasets takes index/train/ for the data.
    suffix = f".{revision}" if revision > 1 else ""
    return f"index/{table.replace('/', '-')}{suffix}.parquet"


def joined_index_path(table: str, first: int, last: int) -> str:
    return f"index/{table.replace('/', '-')}-{first}-{last}.parquet"


def first_revision_in(joined_path: str) -> int:
    return int(joined_path.rsplit("-", 2)[1])


def edit_path(number: int) -> str:
    return f"edits/{number:06d}.parquet"


def former_clips_path(revision: int) -> str:
    return f"edits/former-{revision}.parquet"


def staged_path(path: str, tag: str = "new") -> str:
    """Where a file waits for its name: hidden from globs, and in its own folder, which may be on another disk."""
    folder, _, name = unstaged_path(path).rpartition("/")
    return f"{folder}/.{name}.{tag}.staged"


def unstaged_path(path: str) -> str:
    match = _STAGED.fullmatch(path)
    return match[1] + match[2] if match else path


def is_own_name(path: str) -> bool:
    """Only such paths are ever written or deleted, whatever a file in the dataset says."""
    return bool(_OWN_NAME.fullmatch(unstaged_path(path)))


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    """A shard, an index file or an edit's file, and the revision that added it."""

    path: str
    size: int
    samples: int
    checksum: str
    revision: int = 1

    @classmethod
    def holding(cls, data: bytes, *, path: str, rows: int, revision: int) -> "StoredFile":
        checksum = xxhash.xxh3_64_hexdigest(data)
        return cls(path=path, size=len(data), samples=rows, checksum=checksum, revision=revision)
