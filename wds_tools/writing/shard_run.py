"""Writing the shards that one receipt describes, and writing them again if their table's columns grow."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any

import xxhash

from wds_tools.dataset.clips import clips_of, read_written_clip
from wds_tools.format.clips import CheckedClip
from wds_tools.format.files import StoredFile, staged_path
from wds_tools.format.index import IndexRows, samples_from_arrow
from wds_tools.format.keys import stem_of
from wds_tools.format.metadata import Columns, conform, restore, widens
from wds_tools.format.shard_writer import ShardWriter
from wds_tools.format.shrinking import largest_errors
from wds_tools.writing.claim import NewFiles
from wds_tools.writing.receipts import Receipt


class ShardRun:
    """Call `open`, `add` and `close` for each shard. Leaving the `with` block by an error discards the open one."""

    def __init__(self, files: NewFiles, columns: Columns, span: int | None) -> None:
        self._files = files
        self._columns = columns
        self._span = span
        self._sink = ExitStack()
        self._shards: list[StoredFile] = []
        self._rows = IndexRows()
        self._metas: list[Mapping[str, Any]] = []  # of each clip, as it was given
        self._is_mixed = False  # whether some samples were written with other columns than the rest
        self._cast_errors: dict[str, float] = {}

    def __enter__(self) -> "ShardRun":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.discard(error)

    def discard(self, error: BaseException) -> None:
        self._sink.__exit__(type(error), error, error.__traceback__)

    @property
    def size(self) -> int:
        """Of the open shard."""
        return self._writer.size

    def open(self, path: str) -> None:
        self._path = path
        sink = self._sink.enter_context(self._files.create(path))
        self._writer = ShardWriter(sink, self._columns, self._rows, len(self._shards))

    def widen(self, columns: Columns) -> None:
        """Later clips get these columns. Earlier ones catch up once, in `up_to_date`."""
        if columns is not self._columns and columns != self._columns:
            if self._metas and not widens(self._columns, columns):
                self._is_mixed = True
            self._columns = columns
            self._writer.set_columns(columns)

    def add(self, stem: str, clip_id: str, meta: Mapping[str, Any], clip: CheckedClip, span: int | None = None) -> None:
        self._writer.add(stem, clip_id, meta, clip, span or self._span)
        self._metas.append(meta)
        if clip.cast_errors:
            self._cast_errors = largest_errors(self._cast_errors, clip.cast_errors)

    def close(self) -> None:
        with self._sink:
            file = self._writer.finish(self._path)
        self._shards.append(file)

    def receipt(self) -> Receipt:
        if self._is_mixed:
            first_samples = [number for number, meta in enumerate(self._rows.metas) if meta is not None]
            for sample, meta in zip(first_samples, self._metas, strict=True):
                self._rows.metas[sample] = conform(meta, self._columns)
        rows = self._rows.to_arrow(self._columns)
        return Receipt(
            shards=self._shards,
            rows=rows,
            columns=self._columns,
            is_mixed=self._is_mixed,
            cast_errors=self._cast_errors,
        )


def up_to_date(files: NewFiles, receipt: Receipt, was: Columns, columns: Columns) -> Receipt:
    """Every sample's JSON has all of its table's columns. Shards that lack some are written again, under new names."""
    if not receipt.is_mixed and widens(was, columns):
        return receipt
    tag = xxhash.xxh3_64_hexdigest(json.dumps(columns).encode())
    with ShardRun(files, columns, None) as run:
        for number, in_shard in groupby(samples_from_arrow(receipt.rows), lambda sample: sample.shard):
            path = receipt.shards[number].path
            run.open(staged_path(path, tag))
            for samples in clips_of(in_shard):
                first = samples[0]
                clip = CheckedClip(read_written_clip(files.store, path, samples))
                run.add(stem_of(first.key), first.clip, restore(first.meta, was), clip, first.stop)
            run.close()
    again = run.receipt()
    return replace(receipt, shards=again.shards, rows=again.rows, columns=again.columns, is_mixed=again.is_mixed)
