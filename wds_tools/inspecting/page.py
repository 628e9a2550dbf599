"""Facts as one web page that needs nothing else. Every piece of a user's text is escaped."""

import base64
import html
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from wds_tools.dataset.opened import Dataset
from wds_tools.inspecting.estimates import channel_stats
from wds_tools.inspecting.facts import Facts
from wds_tools.inspecting.figures import Figure, figures
from wds_tools.inspecting.text import (
    column_type_text,
    commonest,
    counts_by_type,
    shrinking_remark,
    table_heading,
    tables_of,
)
from wds_tools.units import printable, show_size

_BARS = 8
_REVISIONS_SHOWN = 12
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
body { overflow-wrap: anywhere }
h1 { font-size: 1.4em; margin-bottom: 0 }
h2 { border-top: 1px solid #ccd; padding-top: .8em }
h3 { font-size: 1em; margin: 0 0 .3em }
small, .quiet { color: #5b6572; font-weight: normal; font-size: 14px }
ol { padding-left: 2.5em; margin: .5em 0 }
.added { background: #fde9d4; color: #7a3a00; border-radius: 3px; padding: 0 .4em; font-size: 12px }
.added { white-space: nowrap; font-weight: normal }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); gap: 1.2em 2em }
.bars { display: grid; grid-template-columns: fit-content(62%) 1fr max-content; gap: 1px 8px; font-size: 13px }
.bars { align-items: center }
.bar { background: #2166ac; height: 11px; min-width: 1px }
.count { text-align: right }
figure { margin: 0 }
pre { background: #f2f4f7; padding: 1em; overflow: auto }
img { image-rendering: pixelated; height: 170px; max-width: 100%; object-fit: contain; object-position: left top }
"""


def _text(value: object) -> str:
    """A character that reverses the text after it is spelled out too."""
    return html.escape(printable(str(value), keep="\n"))


def _name(name: str, added: list[str]) -> str:
    return _text(name) + (" <span class=added>added</span>" if name in added else "")


def _cards(cards: Iterable[str]) -> str:
    return f"<div class=cards>{''.join(cards)}</div>"


def _bars(heading: str, items: list[tuple[str, int]]) -> str:
    """A card with a bar for each label. `heading` is HTML."""
    if not items:
        return ""
    items = commonest(items, _BARS, "others")
    longest = max(max(count for _, count in items), 1)
    rows = []
    for label, count in items:
        bar = f'<div class=bar style="width:{100 * count // longest}%"></div>'
        rows.append(f"<span>{_text(label)}</span>{bar}<span class=count>{count:,}</span>")
    return f"<section><h3>{heading}</h3><div class=bars>{''.join(rows)}</div></section>"


def _histogram(counts: Mapping[int, int], show: Callable[[int], str]) -> list[tuple[str, int]]:
    if len(counts) <= _BARS:
        return [(show(value), counts[value]) for value in sorted(counts)]
    totals, edges = np.histogram(list(counts), _BARS, weights=list(counts.values()))
    labels = [f"{show(int(low))} to {show(int(high))}" for low, high in zip(edges, edges[1:], strict=False)]
    return list(zip(labels, map(int, totals), strict=True))


def _table_cards(table: Facts, added_tensors: list[str]) -> Iterator[str]:
    if buckets := table["buckets"]:
        heading = f"Buckets <small>by the shape of {_text(buckets['tensor'])}</small>"
        yield _bars(heading, counts_by_type(buckets["shapes"]))
    clips_by_steps = {int(steps): count for steps, count in table["steps"].items()}
    yield _bars("Clips by length <small>in steps</small>", _histogram(clips_by_steps, str))
    sizes, counts = np.unique(table["shard_sizes"], return_counts=True)
    yield _bars("Shards by size", _histogram(dict(zip(sizes.tolist(), counts.tolist(), strict=True)), show_size))
    for tensor, types in table["tensors"].items():
        yield _bars(_name(tensor, added_tensors), counts_by_type(types))


def _table_section(name: str, table: Facts, facts: Facts) -> str:
    is_split = name in facts["splits"]  # edits add nothing to shared tables
    added_tensors = facts.get("added_tensors", []) if is_split else []
    added_columns = facts.get("added_columns", []) if is_split else []
    section = f"<h2>{_text(name)} <small>{table_heading(table)}</small></h2>"
    section += _cards(_table_cards(table, added_tensors))
    columns = [
        f"{_name(column, added_columns)} <small>({_text(column_type_text(column_type))})</small>"
        for column, column_type in table["columns"].items()
    ]
    if columns:
        section += f"<p><b>Metadata:</b> {', '.join(columns)}</p>"
    return section


def _channels_section(facts: Facts, dataset: Dataset) -> str:
    split, table = next(iter(facts["splits"].items()))
    tensor = table["buckets"] and table["buckets"]["tensor"]
    stats = channel_stats(dataset, split, tensor) if tensor else None
    if stats is None or not np.isfinite([stats.mean, stats.std]).all():
        return ""
    low = (stats.mean - stats.std).min()
    extent = (stats.mean + stats.std).max() - low or 1.0
    rows = []
    for channel, (mean, std) in enumerate(zip(stats.mean, stats.std, strict=True)):
        place = f"margin-left:{100 * (mean - std - low) / extent:.1f}%;width:{200 * std / extent:.1f}%"
        rows.append(f'<span>{channel}</span><div class=bar style="{place}"></div>')
        rows.append(f"<span class=count>{mean:.3g} ± {std:.3g}</span>")
    heading = f"Channels of {_text(tensor)} <small>mean and spread, from a few samples</small>"
    return f"<h2>{heading}</h2><div class=bars>{''.join(rows)}</div>"


def _revisions_section(facts: Facts) -> str:
    """The newest come first, and a long history is folded away."""
    items = []
    for number, changes in enumerate(facts["revisions"], 1):
        text = _text(" ".join(changes))
        if number in facts["reverted"]:
            text = f"<s>{text}</s> <small>reverted</small>"
        items.append(f"<li value={number}>{text}")
    items.reverse()
    section = f"<h2>Revisions</h2><ol>{''.join(items[:_REVISIONS_SHOWN])}</ol>"
    if older := items[_REVISIONS_SHOWN:]:
        section += f"<details><summary>{len(older):,} older</summary><ol>{''.join(older)}</ol></details>"
    return section


def _figure(figure: Figure) -> str:
    title = f"<b>{_text(figure.clip)}</b> <small>{_text(figure.tensor)}</small>"
    image = ""
    if figure.png:
        image = f'<img alt="" src="data:image/png;base64,{base64.b64encode(figure.png).decode()}">'
    return f"<figure><figcaption>{title}<br>{_text(figure.caption)}</figcaption>{image}</figure>"


def _subtitle(facts: Facts) -> str:
    parts = [facts["layout"]]
    if "revision" in facts:
        parts.append(f"revision {facts['revision']}")
    if facts["shared"]:
        parts.append(f"sharing saves {show_size(facts['saved_by_sharing'])}")
    return _text(", ".join(parts))


def page(facts: Facts, dataset: Dataset | None) -> str:
    """Without a `dataset`, the facts are those of someone's tars."""
    first_table, *other_tables = (_table_section(name, table, facts) for name, table in tables_of(facts).items())
    sections = [first_table]
    if dataset:
        sections.append(_channels_section(facts, dataset))
        sections.append(_revisions_section(facts))
        sections.append("<h2>Some clips <small>channels down, time across</small></h2>")
        sections.append(_cards(map(_figure, figures(dataset))))
    sections += other_tables
    sections.append(f"<h2>Loading it</h2><pre>{_text(facts['snippet'])}</pre>")
    for remark in filter(None, [shrinking_remark(facts), facts.get("advice")]):
        sections.append(f"<p>{_text(remark)}</p>")

    title = _text(facts["location"].rstrip("/").rpartition("/")[2])
    return (
        '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
        f'<meta http-equiv=Content-Security-Policy content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1><p class=quiet>{_subtitle(facts)}</p>"
        f"{''.join(sections)}</html>\n"
    )
