"""A receipt says that some shards are finished, and holds their index rows. A killed job goes on from its receipts."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wds_tools.format.files import StoredFile
from wds_tools.format.index import encode_index
from wds_tools.format.metadata import Columns
from wds_tools.storage import Store
from wds_tools.writing.claim import WORK, NewFiles


@dataclass(frozen=True, kw_only=True)
class Receipt:
    shards: list[StoredFile]  # under the paths that they have now
    rows: Any  # with `shard` counted from 0
    skipped: list[str] = field(default_factory=list)
    columns: Columns | None = None  # of `rows`; None if they are the plan's
    types: Columns | None = None  # the state of a ColumnTypes that has seen these clips
    is_mixed: bool = False  # whether some samples' JSON was written before `columns` were known
    needs: dict[str, int] = field(default_factory=dict)  # how many rows of each shared table the rank had by then
    cast_errors: dict[str, float] = field(default_factory=dict)  # the largest, by tensor

    def save(self, files: NewFiles, name: str) -> None:
        about = vars(self) | {"shards": list(map(asdict, self.shards))}
        del about["rows"]
        data = encode_index(self.rows.replace_schema_metadata({"receipt": json.dumps(about)})).to_pybytes()
        files.write(receipt_path(name), xxhash.xxh3_64_digest(data) + data)


def receipt_path(name: str) -> str:
    return f"{WORK}/{name}.receipt"


def load_receipt(store: Store, name: str, sizes: Mapping[str, int]) -> Receipt | None:
    """The receipt, if it is whole and its shards are among `sizes` as it describes them."""
    data = store.read_if_there(receipt_path(name)) if receipt_path(name) in sizes else None
    if not data or data[:8] != xxhash.xxh3_64_digest(data[8:]):
        return None
    rows = pq.ParquetFile(pa.BufferReader(data[8:])).read(use_threads=False)
    about = json.loads(rows.schema.metadata[b"receipt"])
    about["shards"] = [StoredFile(**each) for each in about["shards"]]
    if any(sizes.get(shard.path) != shard.size for shard in about["shards"]):
        return None
    return Receipt(rows=rows.replace_schema_metadata(), **about)
