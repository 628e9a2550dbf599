"""What all ranks of a DatasetWriter's job agree on, and the names of the files through which they meet."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from wds_tools.errors import DataError
from wds_tools.format.files import ADDED, CARD, SHARED
from wds_tools.format.manifest import Manifest
from wds_tools.storage import Store
from wds_tools.units import some
from wds_tools.writing.claim import WORK, Claim
from wds_tools.writing.transaction import Transaction

_SEAT = re.compile(rf"{WORK}/(\w+)/(\d+)\.rank")


def written_digest(manifest: Manifest | None) -> str:
    """Stands for a dataset's own tars. Edits leave it as it is, so an unfinished append outlives them."""
    tables = manifest.tables.items() if manifest else ()
    checksums = {name: [each.checksum for each in info.shards] for name, info in tables if not name.startswith(ADDED)}
    return xxhash.xxh3_64_hexdigest(json.dumps(checksums).encode())


@dataclass(frozen=True, kw_only=True)
class WriterJob:
    options: dict[str, Any]  # as the manifest keeps them
    references: dict[str, str]  # column -> shared table, with its prefix
    world_size: int
    appends_to: str | None  # a `written_digest`

    def describe(self) -> str:
        return json.dumps({name: getattr(self, name) for name in self.__dataclass_fields__}, sort_keys=True)

    @cached_property
    def name(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.describe().encode())

    @classmethod
    def unfinished(cls, transaction: Transaction) -> "WriterJob | None":
        """Each rank's seat describes the job."""
        for path in filter(_SEAT.fullmatch, transaction.sizes):
            try:
                job = cls(**json.loads(Claim.read(transaction.store, path).job))
            except (ValueError, TypeError):
                continue
            if path.startswith(f"{WORK}/{job.name}/"):
                return job
        return None

    def begin(self, transaction: Transaction) -> None:
        if self.appends_to not in (None, written_digest(transaction.sound_base)):
            raise DataError(f"{transaction.store.url} is not the dataset that this job began on. Run the job again.")
        folder = f"{WORK}/{self.name}/"
        transaction.begin(self.name, [CARD], replaces=not self.appends_to, keeps=lambda path: path.startswith(folder))

    def seat(self, rank: int) -> str:
        """A claim on one rank, so that two processes cannot both be it."""
        return f"{WORK}/{self.name}/{rank}.rank"

    def closed_marker(self, rank: int) -> str:
        """It holds the rank's number of shards in each table."""
        return f"{WORK}/{self.name}/{rank}.closed"

    def receipt_name(self, rank: int, table: str, count: int) -> str:
        return f"{self.name}/{rank}-{table.replace(SHARED, 'shared-')}-{count}"

    def tables_of(self, rank: int, paths: Any) -> set[str]:
        """Those for which the rank has a first receipt among `paths`."""
        pattern = re.compile(rf"{WORK}/{self.name}/{rank}-((?:shared-)?\w+)-0\.receipt")
        return {match[1].replace("shared-", SHARED) for match in map(pattern.fullmatch, paths) if match}

    def open_ranks(self, store: Store) -> list[int]:
        paths = store.list(f"{WORK}/{self.name}")
        return [rank for rank in range(self.world_size) if self.closed_marker(rank) not in paths]

    def not_closed(self, store: Store) -> DataError:
        ranks = some([f"rank {rank}" for rank in self.open_ranks(store)], 100)
        return DataError(
            f"{store.url} cannot be committed, because of {self.world_size} ranks these have not closed: {ranks}. "
            "Run each again with resume=True. The last to close commits."
        )
