"""The steps of a commit that is certain. Each can be repeated, so whoever comes next finishes a killed writer's."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import xxhash

from wds_tools.errors import DataError, LostClaimError, MissingFileError, StoreError
from wds_tools.format.files import CARD, MANIFEST, is_own_name
from wds_tools.format.manifest import SWAP_NOTICE
from wds_tools.processes import map_threads
from wds_tools.storage import Store
from wds_tools.writing.claim import CLAIM, WORK, Claim

EDIT_WORK = f"{WORK}/edit"  # apart from the rest, so that an edit spares the work of an unfinished append


def digest_of(data: bytes | None) -> str:
    return "" if data is None else xxhash.xxh3_128_hexdigest(data)


def decision_path(name: str) -> str:
    return f"{WORK}/{name}.decision"


@dataclass(frozen=True, kw_only=True)
class Decision:
    base: str  # the digest of the manifest that it follows
    manifest: str
    card: str | None
    moves: dict[str, str]  # no file is both moved and moved to
    deletes: list[str]
    ends_base: bool  # whether files of the old dataset go, so that it must not be opened meanwhile
    is_edit: bool

    @property
    def manifest_bytes(self) -> bytes:
        return self.manifest.encode(errors="surrogateescape")

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def read(cls, store: Store, name: str) -> "Decision | None":
        """None once it has been carried out and tidied away."""
        data = store.read_if_there(decision_path(name)) if re.fullmatch(r"\w+", name) else None
        if data is None:
            return None
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            decision = cls(**json.loads(data))
            if all(map(is_own_name, [*decision.moves, *decision.moves.values(), *decision.deletes])):
                return decision
        raise DataError(f"{store.name(decision_path(name))} is damaged. Delete it, and write again with --overwrite.")


class _AnyOwnFile:
    def __contains__(self, path: object) -> bool:
        return path == MANIFEST or is_own_name(str(path)) or str(path).startswith(f"{WORK}/")


class _Finisher:
    """It stops as soon as the claim changes, because then somebody else has finished and may be writing anew."""

    def __init__(self, store: Store, claim: Claim, decision: Decision) -> None:
        self._store = store
        self._claim = claim
        self._decision = decision

    def _check(self) -> None:
        if Claim.read(self._store) != self._claim:
            raise LostClaimError

    def _each(self, action: Callable[[str], None], paths: Iterable[str]) -> None:
        def checked(path: str) -> None:
            self._check()
            action(path)

        list(map_threads(checked, paths) if self._store.remote else map(checked, paths))

    def _move(self, path: str) -> None:
        with suppress(MissingFileError):  # it was moved before
            self._store.move(path, self._decision.moves[path])

    def publish(self) -> None:
        store, decision = self._store, self._decision
        new = decision.manifest_bytes
        current = store.read_if_there(MANIFEST)
        is_base = digest_of(current) == decision.base
        if not is_base and current not in (new, SWAP_NOTICE):
            self._check()
            store.delete(CLAIM)
            raise StoreError(f"{store.name(MANIFEST)} was changed by a writer that made no claim. Run this again.")
        if is_base and decision.ends_base:
            store.swap(MANIFEST, current, SWAP_NOTICE)
            current = SWAP_NOTICE
        self._each(self._move, decision.moves)
        self._each(store.delete, decision.deletes)
        if decision.card is not None:
            with store.create(CARD, self._check) as sink:
                sink.write(decision.card.encode(errors="surrogateescape"))
        self._check()
        if not store.swap(MANIFEST, current, new) and store.read_if_there(MANIFEST) != new:
            self._check()  # another finisher may have been quicker, and a later commit have followed
            raise StoreError(f"{store.name(MANIFEST)} could not be written. Run shardify commit {store.url}")

    def tidy(self) -> None:
        own = decision_path(self._claim.decision)
        work = set(self._store.list(WORK)) - {CLAIM, own}
        if self._decision.is_edit:
            work = {path for path in work if path.startswith(f"{EDIT_WORK}/") or path.endswith(".decision")}
        self._each(self._store.delete, sorted(work))
        self._check()
        self._store.discard_unfinished(_AnyOwnFile())
        self._store.delete(own)


def settle(store: Store) -> Claim:
    """Carry out any commit that was decided. Its claim stays, as a note of which job has finished."""
    claim = Claim.read(store)
    decision = Decision.read(store, claim.decision) if claim.decision else None
    if decision:
        finisher = _Finisher(store, claim, decision)
        with suppress(LostClaimError):
            try:
                finisher.publish()
            except MissingFileError:  # another finisher, tidying up, may have taken a file that this one was writing
                if store.read_if_there(MANIFEST) != decision.manifest_bytes:
                    raise
            finisher.tidy()
    return claim
