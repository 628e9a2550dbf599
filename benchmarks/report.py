"""Measurements as Markdown tables and a chart."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.readers import PEERS

Results = list[dict[str, Any]]
# Title, conditions, measure, digits, and whether more is better.
_TABLES = [
    ("MB/s from a warm page cache", ["warm"], "rate", 0, True),
    ("MB/s in a first epoch, from a cold disk and from S3", ["cold", "s3", "s3+50ms"], "rate", 0, True),
    ("Seconds from opening to the first batch", ["s3", "s3+50ms"], "first", 2, False),
    ("Peak MB of memory, all processes", ["warm"], "memory", 0, False),
    ("Per cent of a training loop's time lost to loading", ["training"], "lost", 0, False),
    ("Seconds to convert, until the data is on disk", ["write"], "seconds", 1, False),
    ("Seconds until the converter returns", ["write"], "unsynced", 1, False),
    ("kB stored for each example", ["write"], "stored", -3, False),
    ("kB fetched for each example", ["s3+50ms"], "fetched", -3, False),
]


def _cell(values: list[float], digits: int) -> str:
    """Digits of -3 mean thousands, which are counts of bytes and have no spread worth showing."""
    if digits < 0:
        return f"{median(values) / 1000:,.0f}"
    text, spread = f"{median(values):,.{digits}f}", (max(values) - min(values)) / 2
    return text if len(values) == 1 else f"{text} ±{spread:,.{digits}f}"


def tables(results: Results) -> str:
    parts = []
    for title, conditions, measure, digits, more_is_better in _TABLES:
        rows: dict[str, dict[str, list[float]]] = {}
        for each in (each for each in results if each["condition"] in conditions and each.get(measure)):
            label = [each["workload"], *[each["condition"]] * (len(conditions) > 1)]
            label += [f"{each['workers']} workers"] if conditions[0] in ("warm", "training") else []
            rows.setdefault(", ".join(label), {})[each["reader"]] = each[measure]
        readers = list(dict.fromkeys(reader for row in rows.values() for reader in row))
        lines = [f"| | {' | '.join(readers)} | against the best peer |", "|---" + "|--:" * (len(readers) + 1) + "|"]
        for label, row in rows.items():
            peers, ratio = [median(values) for reader, values in row.items() if reader in PEERS], ""
            if peers and "ours" in row and measure != "lost":
                ratio = f"{median(row['ours']) / (max if more_is_better else min)(peers):.2f}×"
            cells = [_cell(row[reader], digits) if reader in row else "" for reader in readers]
            lines.append(f"| {label} | {' | '.join(cells)} | {ratio} |")
        parts += [f"**{title}**\n\n" + "\n".join(lines)] * bool(rows)
    return "\n\n".join(parts)


def chart(results: Results, path: Path) -> None:
    from matplotlib import pyplot

    warm = [each for each in results if each["condition"] == "warm" and each.get("rate")]
    workloads = list(dict.fromkeys(each["workload"] for each in warm))
    figure, grid = pyplot.subplots(
        2, len(workloads), figsize=(3.2 * len(workloads), 4.6), squeeze=False, layout="constrained"
    )
    for workers, row in zip((0, 2), grid, strict=True):
        for workload, axes in zip(workloads, row, strict=True):
            shown = (each for each in warm if (each["workload"], each["workers"]) == (workload, workers))
            rates = {
                each["reader"]: median(each["rate"]) / 1000
                for each in shown
                if each["reader"] in ("ours", "plain", *PEERS)
            }
            names = sorted(rates, key=rates.__getitem__)
            colours = ["#d95f02" if name == "ours" else "#9aa5b1" for name in names]
            bars = axes.barh(
                [name.replace("ours", "wds-tools") for name in names], [rates[name] for name in names], color=colours
            )
            axes.bar_label(bars, fmt="%.1f", padding=2)
            axes.set(title=f"{workload}, {workers} workers", xticks=[], xmargin=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("GB/s of finished batches, from a warm page cache")
    figure.savefig(path, dpi=100)
