"""Facts as text for a terminal."""

import json
from textwrap import indent

from wds_tools.inspecting.facts import Facts
from wds_tools.units import counted, printable, show_size
from wds_tools.writing.summary import columns_text

_SHAPES_SHOWN = 4


def type_text(kind: Facts) -> str:
    return str(kind["dtype"] if kind["shape"] is None else f"{kind['dtype']} {kind['shape']}")


def table_heading(facts: Facts) -> str:
    return ", ".join(
        [*(counted(facts[f"{noun}s"], noun) for noun in ("clip", "sample", "shard")), show_size(facts["size"])]
    )


def tables_of(facts: Facts) -> dict[str, Facts]:
    return dict(facts["splits"] | {f"shared/{name}": each for name, each in facts["shared"].items()})


def _table_lines(name: str, facts: Facts) -> list[str]:
    rows = []
    for tensor, kinds in facts["tensors"].items():
        label = printable(tensor) + (f" (time on axis {facts['time'][tensor]})" if tensor in facts["time"] else "")
        shown = [(type_text(kind), kind["count"]) for kind in kinds[: _SHAPES_SHOWN + 1]]
        if len(rest := kinds[_SHAPES_SHOWN:]) > 1:
            shown[-1] = (f"{len(rest):,} other shapes", sum(kind["count"] for kind in rest))
        rows += [("" if number else label, printable(kind), count) for number, (kind, count) in enumerate(shown)]
    columns = ", ".join(
        f"{column} ({json.dumps(kind).replace(chr(34), '')})" for column, kind in facts["columns"].items()
    )
    lines = ["", f"{name}: {table_heading(facts)}", *([columns_text(rows, left=2)] if rows else [])]
    return (
        lines
        + [printable(f"  metadata: {columns}")] * bool(columns)
        + [printable(f"  first key: {facts['first_key']}")]
    )


def facts_text(facts: Facts) -> str:
    about = "".join(f", {name} {facts[name]}" for name in ("revision", "fingerprint") if name in facts)
    lines = [printable(f"{facts['location']} ({facts['layout']}{about})")]
    for name, table in tables_of(facts).items():
        lines += _table_lines(name, table)
    if facts["shared"]:
        lines += ["", f"Sharing saves {show_size(facts['saved_by_sharing'])} against storing each example whole."]
    for what in ("columns", "tensors"):
        if added := facts.get(f"added_{what}"):
            lines += ["", printable(f"Added {what}: {', '.join(added)}")]
    if facts.get("revision", 1) > 1:
        lines += ["", printable(f"Last change: {' '.join(facts['revisions'][-1])} See shardify log for the others.")]
    if advice := facts.get("advice"):
        lines += ["", printable(advice)]
    lines += [f"error: {each}" for each in facts.get("errors", [])[:5]]
    return "\n".join([*lines, "", "To load it:", indent(facts["snippet"], "  ")])


def sample_text(facts: Facts) -> str:
    head = f"{facts['key']} in {facts['shard']}: clip {facts['clip']}, span {facts['start']}-{facts['stop']}"
    rows = [
        (printable(name), printable(type_text(each)), show_size(each["size"]), each["checksum"])
        for name, each in facts["tensors"].items()
    ]
    meta = [printable(f"  {name}: {json.dumps(value, ensure_ascii=False)}") for name, value in facts["meta"].items()]
    return "\n".join([printable(head), *([columns_text(rows, left=2)] if rows else []), *meta])
