"""Taking a destination in hand without harming what is not ours."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from wds_tools.converting.receipts import WORK, Journal, drop_receipts, load_journal
from wds_tools.dataset import read_manifest
from wds_tools.format.manifest import CARD, MANIFEST
from wds_tools.storage import Store
from wds_tools.storage.inputs import StoredPath, protect_inputs
from wds_tools.units import some


def check_destination(store: Store, *, overwrite: bool, appendable: bool = False) -> None:
    """Refuse a place that is in use, before any time is spent on the source."""
    files = store.list()
    if overwrite:
        return
    if MANIFEST in files:
        ways = "--overwrite to replace it" + " or --append to add to it" * appendable
        raise ValueError(f"{store.url} already holds a dataset. Choose another destination, or pass {ways}.")
    if files and not store.list(WORK):
        raise ValueError(
            f"{store.url} is not empty: it has {some(sorted(files), 3)}. "
            "Choose another destination, or pass --overwrite to write beside those files."
        )


class Destination:
    """Knows which files are ours: those of an earlier dataset, and of an unfinished conversion."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._files = store.list()
        self.earlier = load_journal(store)
        self._owned = set(self.earlier.owned if self.earlier else ())
        if manifest := read_manifest(store):
            self._owned |= {CARD, *(file.path for file in manifest.own_files())}

    def check_free(self, paths: Collection[str]) -> None:
        if foreign := sorted(path for path in paths if path in self._files and path not in self._owned):
            raise ValueError(
                f"{self.store.url} has files that belong to no dataset there and would be written over: "
                f"{some(foreign, 3)}. Move them, or choose another destination."
            )

    def check_inputs(self, inputs: Iterable[StoredPath], written: Collection[str] = ()) -> None:
        """Refuse if the command reads a file that it would replace or tidy away."""
        work = [path for path in self._files if path.startswith(f"{WORK}/")]
        protect_inputs(inputs, self.store, {MANIFEST, *self._owned, *written, *work})

    def begin(self, journal: Journal, *, inputs: Iterable[StoredPath] = (), keep_dataset: bool = False) -> Journal:
        """Record what is about to be written. Unless it is kept, an earlier dataset ends here."""
        if inputs:
            self.check_inputs(inputs, journal.owned)
        self.check_free(journal.owned)
        self._owned |= set(journal.owned)
        journal = replace(journal, owned=sorted(self._owned))
        if journal != self.earlier:
            # First, so that no receipt can vouch for a shard that another plan has since replaced.
            drop_receipts(self.store, keep=journal.tasks)
            journal.save(self.store)
        if not keep_dataset and MANIFEST in self._files:
            self.store.delete(MANIFEST)
        return journal
