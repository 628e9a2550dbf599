"""What all ranks of a DatasetWriter's job agree on, and the names of the files through which they meet."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from wds_tools.format.files import ADDED, SHARED
from wds_tools.format.manifest import Manifest
from wds_tools.storage import Store
from wds_tools.writing.claim import WORK, Claim
from wds_tools.writing.launch import Closing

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
    label: str | None = None  # the user's `job=`

    def describe(self) -> str:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if self.label is None:
            del fields["label"]  # or a job that an earlier release began would have another name
        return json.dumps(fields, sort_keys=True)

    @cached_property
    def name(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.describe().encode())

    @property
    def title(self) -> str:
        """What messages call it."""
        kind = "append" if self.appends_to else "write"
        label = "without a name" if self.label is None else repr(self.label)
        return f"job {label} ({kind}, world_size={self.world_size})"

    @classmethod
    def unfinished(cls, store: Store, paths: Iterable[str]) -> "WriterJob | None":
        """The job that has a seat among `paths`. Each rank's seat describes the job."""
        for path in filter(_SEAT.fullmatch, paths):
            try:
                job = cls(**json.loads(Claim.read(store, path).job))
            except (ValueError, TypeError):
                continue
            if job.owns(path):
                return job
        return None

    @property
    def folder(self) -> str:
        return f"{WORK}/{self.name}"

    def owns(self, path: str) -> bool:
        return path.startswith(f"{self.folder}/")

    def seat(self, rank: int) -> str:
        """A claim on one rank, so that two processes cannot both be it."""
        return f"{self.folder}/{rank}.rank"

    def closed_marker(self, rank: int) -> str:
        """It holds the rank's number of shards in each table."""
        return f"{self.folder}/{rank}.closed"

    def reopened_marker(self, rank: int) -> str:
        """The rank had closed with clips, and has opened again to add to them."""
        return f"{self.folder}/{rank}.reopened"

    def attempt_marker(self, rank: int, attempt: int) -> str:
        """The rank has run since the job was started afresh for this time."""
        return f"{self.folder}/{rank}.{attempt}.attempt"

    def closing_marker(self, rank: int, closing: Closing) -> str:
        return f"{self.folder}/{rank}.{closing.milliseconds}.{closing.process}.closing"

    @property
    def refusal_marker(self) -> str:
        """The commit was refused for what the ranks wrote, so they have been told to write it again."""
        return f"{self.folder}/commit.refused"

    def receipt_name(self, rank: int, table: str, count: int) -> str:
        return f"{self.name}/{rank}-{table.replace(SHARED, 'shared-')}-{count}"

    def tables_of(self, rank: int, paths: Iterable[str]) -> set[str]:
        """Those for which the rank has a first receipt among `paths`."""
        pattern = re.compile(rf"{self.folder}/{rank}-((?:shared-)?\w+)-0\.receipt")
        return {match[1].replace("shared-", SHARED) for match in map(pattern.fullmatch, paths) if match}
