"""What a conversion set out to do. With it, another process can commit once every part has run."""

import json
from dataclasses import dataclass, field

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.files import ADDED
from wds_tools.format.manifest import Manifest
from wds_tools.format.manifest_parsing import manifest_from_json
from wds_tools.processes import map_threads
from wds_tools.storage import Store
from wds_tools.units import some
from wds_tools.writing.assembly import commit_receipts
from wds_tools.writing.held_out import Move
from wds_tools.writing.ownership import PLAN
from wds_tools.writing.receipts import Receipt, load_receipt, receipt_path
from wds_tools.writing.transaction import Transaction


@dataclass(frozen=True, kw_only=True)
class Journal:
    manifest: Manifest  # the next revision, without the tasks' shards
    tasks: dict[str, str]  # digest -> table, in order
    parts: int = 1
    skipped: list[str] = field(default_factory=list)  # by the scan
    replaces: bool = False  # whether another dataset was there when it began
    moves: list[Move] = field(default_factory=list)  # of stored clips that the source has dropped or held out since

    @classmethod
    def load(cls, store: Store) -> "Journal | None":
        data = store.read_if_there(PLAN)
        if data is None:
            return None
        try:
            document = json.loads(data)
            return cls(
                manifest=manifest_from_json(document["manifest"], store.name(PLAN)),
                tasks=dict(document["tasks"]),
                parts=max(int(document["parts"]), 1),
                skipped=list(document["skipped"]),
                replaces=bool(document.get("replaces")),
                moves=[Move(*each) for each in document.get("moves", ())],
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DataError(f"{store.name(PLAN)} is damaged. Delete it, and convert again.") from None

    def encode(self) -> bytes:
        return json.dumps(vars(self) | {"manifest": self.manifest.to_json()}).encode()

    @property
    def job(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([self.manifest.revision, self.tasks]).encode())

    def begin(self, transaction: Transaction, paths: list[str]) -> None:
        own = {PLAN, *map(receipt_path, self.tasks)}
        transaction.begin(self.job, paths, replaces=self.replaces, keeps=own.__contains__)

    def was_committed(self, there: Manifest | None) -> bool:
        """Any other conversion would have removed this journal, so shards of its revision are its own."""
        if there is None or self.replaces:
            return False
        tables = [info for name, info in there.tables.items() if not name.startswith(ADDED)]
        return any(shard.revision == self.manifest.revision for info in tables for shard in info.shards)

    def receipts(self, store: Store) -> dict[str, list[Receipt]]:
        """By table. Raises, naming the parts, if any is missing."""
        sizes = store.list_through_links()
        found = map_threads(lambda digest: load_receipt(store, digest, sizes), self.tasks)
        receipts: dict[str, list[Receipt]] = {}
        missing = set()
        for number, (table, receipt) in enumerate(zip(self.tasks.values(), found, strict=True)):
            if receipt is None:
                missing.add(number % self.parts)
            else:
                receipts.setdefault(table, []).append(receipt)
        if missing:
            parts = some(list(map(self._part_name, sorted(missing))), 100)
            what = f"part {parts} has not finished" if self.parts > 1 else "some shards are not written"
            raise DataError(f"{store.url} cannot be committed: {what}. Run that conversion again, then commit.")
        return receipts

    def _part_name(self, part: int) -> str:
        return f"{part}/{self.parts}" if part else f"0/{self.parts} (or {self.parts}/{self.parts})"

    def commit(self, transaction: Transaction) -> tuple[Manifest, list[str]]:
        """The new manifest, and a line for each clip that the scan or a task left out."""
        receipts = self.receipts(transaction.store)
        skipped = [line for each in receipts.values() for receipt in each for line in receipt.skipped]
        return commit_receipts(transaction, self.manifest, receipts, self.moves), self.skipped + skipped
