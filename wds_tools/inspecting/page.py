"""Facts as one web page that needs nothing else. Every piece of a user's text is escaped."""

import base64
from collections.abc import Callable, Iterator, Sequence
from html import escape

import numpy as np

from wds_tools.dataset.clips import ClipReader
from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.table import Table
from wds_tools.inspecting.facts import Facts
from wds_tools.inspecting.pictures import picture
from wds_tools.inspecting.text import table_heading, tables_of, type_text
from wds_tools.units import show_size

_BARS = 8
_CLIPS = 4
_CLIP_BYTES = 512 << 20
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
h1 { font-size: 1.4em; overflow-wrap: anywhere; margin-bottom: 0 } h2 { border-top: 1px solid #ccd; padding-top: .8em }
h2 small, .quiet { color: #5b6572; font-weight: normal; font-size: 14px } h3 { font-size: 1em; margin: 0 0 .3em }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1.2em 2em }
table { width: 100%; border-collapse: collapse; font-size: 13px } td { padding: 1px 4px; white-space: nowrap }
td.bar { width: 100% } td.bar div { background: #2166ac; height: 11px; min-width: 1px }
td.count { text-align: right }
figure { margin: 1.2em 0 } figcaption { overflow-wrap: anywhere }
pre { background: #f2f4f7; padding: 1em; overflow: auto }
img { image-rendering: pixelated; height: 170px; max-width: 100%; object-fit: contain; object-position: left }
"""


def _bars(title: str, items: Sequence[tuple[str, int]]) -> str:
    if len(items) > _BARS + 1:
        items = [*items[:_BARS], (f"{len(items) - _BARS:,} others", sum(count for _, count in items[_BARS:]))]
    top = max((count for _, count in items), default=0) or 1
    rows = "".join(
        f'<tr><td>{escape(label)}<td class=bar><div style="width:{100 * count // top}%"></div><td class=count>{count:,}'
        for label, count in items
    )
    return f"<section><h3>{escape(title)}</h3><table>{rows}</table></section>" if items else ""


def _histogram(values: Sequence[int], weights: Sequence[int], spell: Callable[[int], str]) -> list[tuple[str, int]]:
    if len(set(values)) <= _BARS:
        totals = {
            value: sum(weight for each, weight in zip(values, weights, strict=True) if each == value)
            for value in set(values)
        }
        return [(spell(value), totals[value]) for value in sorted(totals)]
    counts, edges = np.histogram(values, _BARS, weights=weights)
    return [
        (f"{spell(int(low))} to {spell(int(high))}", int(n))
        for low, high, n in zip(edges, edges[1:], counts, strict=False)
    ]


def _table_section(name: str, facts: Facts) -> str:
    sizes, steps = facts["shard_sizes"], facts["steps"]
    cards = [_bars("Shards by size", _histogram(sizes, [1] * len(sizes), show_size))]
    cards.append(_bars("Clips by length, in steps", _histogram(list(map(int, steps)), list(steps.values()), str)))
    cards += [
        _bars(tensor, [(type_text(kind), kind["count"]) for kind in kinds])
        for tensor, kinds in facts["tensors"].items()
    ]
    columns = f"<p class=quiet>Metadata: {escape(', '.join(facts['columns']))}</p>" if facts["columns"] else ""
    return (
        f"<h2>{escape(name)} <small>{table_heading(facts)}</small></h2><div class=cards>{''.join(cards)}</div>{columns}"
    )


def _caption(dataset: Dataset, table: Table, row: int) -> str:
    meta = table.meta([row])[0]
    for column, target in table.info.references.items():
        for number in np.ravel(meta[column])[:1].tolist() if meta[column] is not None else ():
            meta = dataset.table(target).meta([number])[0] | meta
    return str(next(filter(None, map(meta.get, ("caption", "text", "prompt"))), ""))[:600]


def _figures(dataset: Dataset) -> Iterator[str]:
    table = dataset.table(dataset.splits[0])
    for row in np.unique(np.linspace(0, len(table) - 1, _CLIPS).astype(int)).tolist():
        image, about = "", ""
        if sum(span.size for name in table.tensors for span in table.holder(name).spans(name, row)) <= _CLIP_BYTES:
            clip = ClipReader(dataset, table).read(row)
            tensors = {name: each for name, each in clip.tensors.items() if each and each.bits.size}
            if tensors:
                name = (
                    clip.time[0].name
                    if clip.time
                    else max(tensors, key=lambda name: (tensors[name].bits.ndim, tensors[name].bits.size))
                )
                data = base64.b64encode(picture(tensors[name], clip.time[0].axis if clip.time else None)).decode()
                image, about = (
                    f'<img alt="" src="data:image/png;base64,{data}">',
                    f"{name}, {tensors[name].type.shown()}",
                )
        title = f"<b>{escape(table.ids([row])[0])}</b> <span class=quiet>{escape(about)}</span>"
        yield f"<figure><figcaption>{title}<br>{escape(_caption(dataset, table, row))}</figcaption>{image}</figure>"


def page(facts: Facts, dataset: Dataset | None) -> str:
    saved = f"; sharing saves {show_size(facts['saved_by_sharing'])}" if facts["shared"] else ""
    sections = [_table_section(name, table) for name, table in tables_of(facts).items()]
    if dataset:
        sections.insert(1, f"<h2>Some clips <small>channels down, time across</small></h2>{''.join(_figures(dataset))}")
    title = escape(facts["location"].rstrip("/").rpartition("/")[2])
    return (
        '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
        f'<meta http-equiv=Content-Security-Policy content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        f"<p class=quiet>{escape(facts['layout'])}{saved}</p>"
        f"{''.join(sections)}<h2>Loading it</h2><pre>{escape(facts['snippet'])}</pre></html>\n"
    )
