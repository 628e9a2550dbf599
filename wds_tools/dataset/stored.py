"""The files of one revision, each loaded when it is first used. `views.py` applies the edits to them."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from wds_tools.dataset.edit_files import EditFile
from wds_tools.dataset.index_cache import load_index
from wds_tools.dataset.table import Table
from wds_tools.format.edits import Edit
from wds_tools.format.manifest import Manifest
from wds_tools.processes import PerProcess
from wds_tools.storage import Store

T = TypeVar("T")


class StoredRevision:
    """A draft has edits that are not committed yet. What was loaded is loaded again after unpickling."""

    def __init__(self, store: Store, manifest: Manifest, cache_dir: str | None, *, is_draft: bool) -> None:
        self.store = store
        self.manifest = manifest
        self.cache_dir = cache_dir
        self.is_draft = is_draft
        self._loaded: dict[tuple[str, str], Any] = {}
        self._loading: PerProcess[dict[tuple[str, str], threading.Lock]] = PerProcess(dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": {}}

    def written_table(self, name: str) -> Table:
        """One of the manifest's tables, as its tars have it."""
        info = self.manifest.tables[name]
        return self._once(
            ("written", name), lambda: Table(name, info, load_index(self.store, name, info, self.cache_dir))
        )

    def edit_file(self, edit: Edit) -> EditFile:
        file = edit.file
        assert file is not None
        return self._once(("edit", file.path), lambda: EditFile.load(self.store, file))

    def _once(self, key: tuple[str, str], load: Callable[[], T]) -> T:
        with self._loading.get().setdefault(key, threading.Lock()):
            if key not in self._loaded:
                self._loaded[key] = load()
        return self._loaded[key]
