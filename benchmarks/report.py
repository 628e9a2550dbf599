"""Measurements as Markdown tables."""

from statistics import median
from typing import Any, NamedTuple

from benchmarks.readers import PEERS

Results = list[dict[str, Any]]
Row = dict[str, list[float]]  # each reader's rounds


class Table(NamedTuple):
    title: str
    conditions: tuple[str, ...]
    measure: str
    digits: int = 0
    more_is_better: bool = False
    by_workers: bool = False  # a row for each number of workers; otherwise each reader's best counts
    unit: float = 1


_REMOTE = ("s3", "s3+50ms", "s3+tls")
_TABLES = [
    Table("MB/s from a warm page cache, each reader at its best number of workers", ("warm",), "rate", 0, True),
    Table("MB/s from a warm page cache", ("warm",), "rate", more_is_better=True, by_workers=True),
    Table("Seconds of processor time for each GB, without workers", ("warm",), "cpu", digits=2),
    Table("MB/s in a first epoch, from a cold disk and from S3", ("cold", *_REMOTE), "rate", more_is_better=True),
    Table("Seconds from opening to the first batch", _REMOTE, "first", digits=2),
    Table("Peak MB of memory, all processes", ("warm",), "memory", by_workers=True),
    Table("Per cent of a training loop's time lost to loading", ("training",), "lost", by_workers=True),
    Table("Seconds to convert, until the data is on disk", ("write",), "seconds", digits=1),
    Table("Seconds until the converter returns", ("write",), "unsynced", digits=1),
    Table("kB stored for each example", ("write",), "stored", unit=1000),
    Table("kB fetched for each example", ("s3+50ms",), "fetched", unit=1000),
]


def _rows(table: Table, results: Results) -> dict[str, Row]:
    best = max if table.more_is_better else min
    rows: dict[str, Row] = {}
    for result in results:
        if result["condition"] not in table.conditions or not result.get(table.measure):
            continue
        label = result["workload"]
        if len(table.conditions) > 1:
            label += f", {result['condition']}"
        if table.by_workers:
            label += f", {result['workers']} workers"
        row = rows.setdefault(label, {})
        rounds = [value / table.unit for value in result[table.measure]]
        row[result["reader"]] = best(rounds, row.get(result["reader"], rounds), key=median)
    return rows


def _cell(rounds: list[float], digits: int) -> str:
    middle = f"{median(rounds):,.{digits}f}"
    spread = f"{(max(rounds) - min(rounds)) / 2:,.{digits}f}"
    return f"{middle} ±{spread}" if spread.strip("0.") else middle


def _against_best_peer(table: Table, row: Row) -> str:
    peers = [median(rounds) for reader, rounds in row.items() if reader in PEERS]
    if not peers or "ours" not in row or table.measure == "lost":
        return ""
    best = max(peers) if table.more_is_better else min(peers)
    return f"{median(row['ours']) / best:.2f}×"


def _markdown(table: Table, rows: dict[str, Row]) -> str:
    readers = list(dict.fromkeys(reader for row in rows.values() for reader in row))
    lines = [f"**{table.title}**", "", f"| | {' | '.join(readers)} | against the best peer |"]
    lines.append("|---" + "|--:" * (len(readers) + 1) + "|")
    for label, row in rows.items():
        cells = [_cell(row[reader], table.digits) if reader in row else "" for reader in readers]
        lines.append(f"| {label} | {' | '.join(cells)} | {_against_best_peer(table, row)} |")
    return "\n".join(lines)


def tables(results: Results) -> str:
    return "\n\n".join(_markdown(table, rows) for table in _TABLES if (rows := _rows(table, results)))
