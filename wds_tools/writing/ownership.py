"""Telling our files in a destination from other people's, which are never written over or deleted.

Ours are those that the manifest lists, and those that an unfinished writer noted before it wrote them.
"""

import json
from collections.abc import Collection
from contextlib import suppress

import xxhash

from wds_tools.format.files import is_own_name
from wds_tools.processes import map_threads
from wds_tools.storage import Store
from wds_tools.writing.claim import WORK, NewFiles

PLAN = f"{WORK}/plan.json"  # release 0.1 noted its files in here
_NOTE = ".owned"


def note_paths(files: NewFiles, folder: str, paths: Collection[str]) -> None:
    """Each note is a file of its own, so ranks need not take turns and none is ever written again."""
    data = json.dumps({"owned": sorted(paths)}).encode()
    files.write(f"{folder}/{xxhash.xxh3_64_hexdigest(data)}{_NOTE}", data)


def paths_in(store: Store, note: str) -> list[str]:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return list(filter(is_own_name, json.loads(store.read_if_there(note) or b"")["owned"]))
    return []


def noted_paths(store: Store, folder: str = WORK) -> set[str]:
    notes = [path for path in store.list(folder) if path.endswith(_NOTE) or path == PLAN]
    return {path for paths in map_threads(lambda note: paths_in(store, note), notes) for path in paths}
