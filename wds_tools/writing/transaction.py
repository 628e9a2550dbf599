"""`Transaction`: the one way in which a revision comes to be.

A writer takes the claim, writes new files, and commits by one conditional write to the claim. Until then the old
dataset is untouched. After it, `decision.py` puts everything in place.
"""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from wds_tools.errors import DataError, LostClaimError
from wds_tools.format.files import CARD, MANIFEST, is_own_name, unstaged_path
from wds_tools.format.manifest import ADOPTED, Manifest
from wds_tools.format.manifest_parsing import is_damaged_manifest, parse_manifest
from wds_tools.storage import Store
from wds_tools.storage.inputs import StoredPath, protect_inputs
from wds_tools.units import some
from wds_tools.writing.claim import CLAIM, WORK, Claim, NewFiles, lost_claim, new_token
from wds_tools.writing.decision import EDIT_WORK, Decision, decision_path, digest_of, settle
from wds_tools.writing.ownership import PLAN, note_paths, noted_paths, paths_in
from wds_tools.writing.roster import spare_closed_ranks

# Files in the work folder that speak for finished shards, and so must go before another job replaces those.
_PROGRESS = (".receipt", ".closed", ".closing", ".reopened", ".attempt", ".refused", ".rank", PLAN)


class Transaction:
    """Enter it, look at `base`, `begin`, write through `files`, and `commit`.

    With `shared`, the parts or ranks of one job hold the claim together. An edit leaves unfinished work alone.
    """

    files: NewFiles

    def __init__(self, store: Store, *, shared: bool = False, is_edit: bool = False) -> None:
        self.store = store
        self._is_shared = shared
        self._is_edit = is_edit
        self._work = EDIT_WORK if is_edit else WORK
        self._lock = ExitStack()

    def __enter__(self) -> "Transaction":
        with ExitStack() as stack:
            stack.enter_context(self.store.lock(shared=self._is_shared))
            self.look()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.store.flush()

    def look(self) -> None:
        """Finish what a killed writer had decided, and take stock of the destination."""
        while True:
            claim = settle(self.store)
            self._base_bytes = self.store.read_if_there(MANIFEST)
            self.sizes = self.store.list_through_links()
            now = Claim.read(self.store)
            if (now.token, now.decision) == (claim.token, claim.decision):
                break
        self._claim = claim
        # The job of a run that was killed after its commit. Asked for again, it must not be done twice.
        self.finished_job = claim.job if claim.decision else None
        self._base, self._damage = _parsed(self._base_bytes, self.store)
        self._owned: set[str] = set()  # the files that this transaction may write over
        if self.has_dataset:
            self._owned = {CARD, *self._base_files()}

    def _base_files(self) -> set[str]:
        return {file.path for file in self._base.own_files()} if self._base else set()

    @property
    def has_dataset(self) -> bool:
        return self._base_bytes is not None

    @property
    def base(self) -> Manifest | None:
        """The dataset that is there. Raises if its manifest is damaged."""
        if self._damage:
            raise self._damage
        return self._base

    @property
    def sound_base(self) -> Manifest | None:
        """The dataset that is there, or None if there is none or its manifest is damaged."""
        return self._base

    def check_destination(self, *, overwrite: bool, ways: str = "--overwrite to replace it") -> None:
        """Refuse a place that is in use, before any time is spent on the source."""
        if self._damage and overwrite and not is_damaged_manifest(self._base_bytes or b""):
            raise self._damage
        if not overwrite:
            check_unused(self.store, self.sizes, ways)

    def check_inputs(self, inputs: Iterable[StoredPath], written: Collection[str] = ()) -> None:
        """Refuse if the command reads a file that it would replace or tidy away."""
        work = [path for path in self.sizes if path.startswith(f"{WORK}/")]
        at_risk = {
            MANIFEST,
            *self._owned,
            *noted_paths(self.store),
            *written,
            *self._files_of_damaged_base(written),
            *work,
        }
        protect_inputs(inputs, self.store, at_risk)

    def check_free(self, paths: Collection[str]) -> None:
        """Refuse to write over a user's file."""
        if foreign := self._foreign(paths):
            raise ValueError(
                f"{self.store.url} has files that belong to no dataset there and would be written over: "
                f"{some(foreign, 3)}. Move them, or choose another destination."
            )

    def _foreign(self, paths: Collection[str]) -> list[str]:
        """Those of `paths` that exist, and that no write of ours has made."""
        found = {path for path in paths if path in self.sizes and path not in self._owned}
        if found:
            self._owned |= noted_paths(self.store) | self._files_of_damaged_base(paths)
        return sorted(found - self._owned)

    def _files_of_damaged_base(self, paths: Collection[str]) -> set[str]:
        """A damaged manifest cannot say which files are its own, so their names must do, in the folders of `paths`."""
        if not self._damage:
            return set()
        folders = set(map(os.path.dirname, paths))
        if f'"{ADOPTED}"'.encode() in (self._base_bytes or b""):
            folders &= {"index"}
        return {path for path in self.sizes if is_own_name(path) and os.path.dirname(path) in folders}

    def begin(
        self,
        job: str,
        paths: Collection[str] = (),
        *,
        replaces: bool = False,
        keeps: Callable[[str], bool] = lambda path: False,
    ) -> None:
        """Take the claim, and reserve `paths`. `keeps` picks this job's own from the progress of earlier runs.

        With `replaces`, new files are staged, so that the old dataset opens until the commit.
        """
        self.check_free(paths)
        self._spare_closed_ranks(keeps)
        self._take_claim(job)
        self._spare_closed_ranks(keeps)  # one may have closed just before it lost the claim
        is_staged = replaces and self.has_dataset
        self.files = NewFiles(store=self.store, tokens={CLAIM: self._claim.token}, is_staged=is_staged)
        if PLAN in self.sizes and not self._is_edit:  # what an unfinished conversion has left is now ours to delete
            paths = [*paths, *paths_in(self.store, PLAN)]
        self.reserve(paths)
        for path in self.store.list(self._work):
            if path.endswith(_PROGRESS) and not keeps(path):
                self.files.delete(path)

    def _spare_closed_ranks(self, keeps: Callable[[str], bool]) -> None:
        if not self._is_edit:
            spare_closed_ranks(self.store, keeps)

    def _take_claim(self, job: str) -> None:
        """Join the claim of this job's other parts or ranks, or else replace whatever claim there is."""
        store = self.store
        while True:
            claim = Claim.read(store)
            if claim.decision and claim != self._claim:  # another writer has committed since `look`
                raise self._changed()
            self._check_base()
            if self._is_shared and claim.job == job and not claim.decision:
                self._claim = claim
                return
            mine = Claim(token=new_token(), job=job)
            if store.swap(CLAIM, claim.as_stored, mine.encode()):
                break
        self._claim = replace(mine, as_stored=mine.encode())
        self._check_base()  # a whole transaction may have come and gone since the claim was seen to be free
        if not store.keeps_writers_apart(CLAIM, mine.encode()):
            warnings.warn(
                f"{store.url} has no conditional writes, so two writers at once may both succeed and mix their "
                "shards. Run only one job at a time there.",
                stacklevel=2,
            )

    def _check_base(self) -> None:
        if self.store.read_if_there(MANIFEST) != self._base_bytes:
            raise self._changed()

    def _changed(self) -> LostClaimError:
        return LostClaimError(f"Another writer has changed {self.store.url} meanwhile. Run this again.")

    def reserve(self, paths: Collection[str], *, spare: Collection[str] = ()) -> None:
        """Note files as ours before they are written. Of the `spare` ones, only those that are free."""
        self.check_free(paths)
        noted = {*paths, *spare, *self._files_of_damaged_base(paths)} - set(self._foreign(spare))
        if noted:
            note_paths(self.files, self._work, noted)
            self._owned |= noted

    def check_claim(self) -> bool:
        """Raise if the claim is lost. Says whether a peer has called `interrupt_commit` since the last check."""
        claim = Claim.read(self.store)
        if not claim.is_held_by(self._claim.token):
            raise lost_claim(self.store)
        before = self._claim
        self._claim = claim
        return claim != before

    def interrupt_commit(self) -> None:
        """Make a peer's commit fail if it rests on what it read before now."""
        self.check_claim()
        renewed = replace(self._claim, nonce=new_token())
        self.store.swap(CLAIM, self._claim.as_stored, renewed.encode())  # if it fails, the claim changed anyway
        self.check_claim()

    def commit(
        self, manifest: Manifest, card: bytes | None, moves: Mapping[str, str], *, as_stored: bytes | None = None
    ) -> None:
        """`moves` gives new files their names. Every other file of ours that `manifest` does not list is deleted."""
        store = self.store
        name = new_token()
        moves = {path: to for path, to in moves.items() if path != to}
        files = {file.path: file.checksum for file in manifest.own_files()}
        old_files = self._base.own_files() if self._base else []
        decision = Decision(
            base=digest_of(self._base_bytes),
            manifest=(as_stored or manifest.encode()).decode(errors="surrogateescape"),
            card=None if card is None else card.decode(errors="surrogateescape"),
            moves=moves,
            deletes=sorted(self._written() - {CARD, *files, *moves}),
            ends_base=any(files.get(file.path) != file.checksum for file in old_files),
            is_edit=self._is_edit,
        )
        self.files.write(decision_path(name), decision.encode())
        if not store.swap(CLAIM, self._claim.as_stored, replace(self._claim, decision=name).encode()):
            store.delete(decision_path(name))
            raise lost_claim(store)
        self.finish()

    def _written(self) -> set[str]:
        """The files that exist and that this transaction may delete."""
        ours = noted_paths(self.store, self._work)
        if not self._is_edit:
            ours |= self._base_files()
        return {path for path in self.store.list_through_links() if unstaged_path(path) in ours}

    def finish(self) -> None:
        """Carry out a commit that is decided, and give up its claim."""
        claim = settle(self.store)
        if claim.decision and Claim.read(self.store) == claim:
            self.store.delete(CLAIM)

    def abandon(self) -> None:
        """Remove all unfinished work, and give up the claim. The dataset stays as it is."""
        listed = {CARD, *self._base_files()} if self._base else set()
        new_files = self._written() - listed
        work_files = self.store.list(self._work).keys() - {CLAIM}
        for path in [*new_files, *work_files, CLAIM]:
            self.files.delete(path)


def _parsed(data: bytes | None, store: Store) -> tuple[Manifest | None, DataError | None]:
    if data is None:
        return None, None
    try:
        return parse_manifest(data, store.name(MANIFEST)), None
    except DataError as damage:
        return None, damage


def check_unused(store: Store, paths: Collection[str], ways: str) -> None:
    if MANIFEST in paths:
        raise ValueError(f"{store.url} already holds a dataset. Choose another destination, or pass {ways}.")
    if paths and not store.list(WORK):
        raise ValueError(
            f"{store.url} is not empty: it has {some(sorted(paths), 3)}. "
            "Choose another destination, or pass --overwrite to write beside those files."
        )
