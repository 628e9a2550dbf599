"""Facts as text for a terminal."""

import json
from collections.abc import Iterator
from textwrap import indent

from wds_tools.format.files import SHARED
from wds_tools.inspecting.facts import ANY_LENGTH, Facts
from wds_tools.units import counted, printable, show_size
from wds_tools.writing.summary import columns_text

_SHAPES_SHOWN = 4
_ERRORS_SHOWN = 5


def type_text(facts: Facts) -> str:
    if facts["shape"] is None:
        return str(facts["dtype"])
    sizes = ("T" if size == ANY_LENGTH else str(size) for size in facts["shape"])
    return f"{facts['dtype']} [{', '.join(sizes)}]"


def column_type_text(column_type: object) -> str:
    return json.dumps(column_type, ensure_ascii=False).replace('"', "")


def table_heading(facts: Facts) -> str:
    clips, samples, shards = (counted(facts[f"{noun}s"], noun) for noun in ("clip", "sample", "shard"))
    size = show_size(facts["size"])
    if facts.get("shares_shards"):
        return f"{clips}, {samples}, among others in {shards} of {size}"
    return f"{clips}, {samples}, {shards}, {size}"


def tables_of(facts: Facts) -> dict[str, Facts]:
    shared = {SHARED + name: table for name, table in facts["shared"].items()}
    return dict(facts["splits"] | shared)


def commonest(items: list[tuple[str, int]], most: int, others: str) -> list[tuple[str, int]]:
    """The first `most` labels and counts, and one line for the rest if there are several."""
    rest = items[most:]
    if len(rest) <= 1:
        return items
    return [*items[:most], (f"{len(rest):,} {others}", sum(count for _, count in rest))]


def counts_by_type(types: list[Facts]) -> list[tuple[str, int]]:
    return [(type_text(each), each["count"]) for each in types]


def _tensor_rows(facts: Facts) -> Iterator[tuple[str, str, int]]:
    for tensor, types in facts["tensors"].items():
        label = printable(tensor)
        if tensor in facts["time"]:
            label += f" (time on axis {facts['time'][tensor]})"
        for text, count in commonest(counts_by_type(types), _SHAPES_SHOWN, "other shapes"):
            yield label, printable(text), count
            label = ""


def _table_lines(name: str, facts: Facts) -> Iterator[str]:
    yield f"{name}: {table_heading(facts)}"
    if rows := list(_tensor_rows(facts)):
        yield columns_text(rows, left=2)
    buckets = facts["buckets"]
    if buckets and len(buckets["shapes"]) > 1:
        yield printable(f"  buckets: {len(buckets['shapes']):,}, by the shape of {buckets['tensor']}")
    if facts["columns"]:
        columns = (f"{column} ({column_type_text(each)})" for column, each in facts["columns"].items())
        yield printable(f"  metadata: {', '.join(columns)}")
    yield printable(f"  first key: {facts['first_key']}")


def shrinking_remark(facts: Facts) -> str | None:
    """None if that is under 1%."""
    saved = facts.get("saved_by_shrinking", 0)
    share = saved / max(sum(table["size"] for table in tables_of(facts).values()), 1)
    if share < 0.01:
        return None
    return f"Going by a few samples, shardify repack --shrink would save {show_size(saved)}, which is {share:.0%}."


def _remarks(facts: Facts) -> Iterator[str]:
    if facts["shared"]:
        yield f"Sharing saves {show_size(facts['saved_by_sharing'])} against storing each example whole."
    if remark := shrinking_remark(facts):
        yield remark
    for what in ("columns", "tensors"):
        if added := facts.get(f"added_{what}"):
            yield f"Added {what}: {', '.join(added)}"
    if facts.get("revision", 1) > 1:
        yield f"Last change: {' '.join(facts['revisions'][-1])} See shardify log for the others."
    if advice := facts.get("advice"):
        yield advice
    for error in facts.get("errors", [])[:_ERRORS_SHOWN]:
        yield f"error: {error}"


def facts_text(facts: Facts) -> str:
    about = [facts["layout"], *(f"{name} {facts[name]}" for name in ("revision", "fingerprint") if name in facts)]
    paragraphs = [printable(f"{facts['location']} ({', '.join(about)})")]
    for name, table in tables_of(facts).items():
        paragraphs.append("\n".join(_table_lines(name, table)))
    paragraphs += map(printable, _remarks(facts))
    paragraphs.append(f"To load it:\n{indent(facts['snippet'], '  ')}")
    return "\n\n".join(paragraphs)


def _pace_or_checksum(facts: Facts) -> str:
    """Only a whole clip has paces. Its checksums are those of its spans."""
    if "time_axis" not in facts:
        return str(facts["checksum"])
    words = [f"time on axis {facts['time_axis']}", f"{facts['items_a_step']:g} a step"]
    if facts["causal"]:
        words.append(f"causal{facts['causal']}")
    if facts["rate"]:
        words.append(f"{facts['rate']:g} {'frames' if facts['causal'] else 'items'} a second")
    return ", ".join([*words, counted(facts["spans"], "span")])


def sample_text(facts: Facts) -> str:
    head = f"{facts['key']} in {facts['shard']}: clip {facts['clip']}, span {facts['start']}-{facts['stop']}"
    lines = [printable(head)]
    rows = [
        (printable(name), printable(type_text(each)), show_size(each["size"]), _pace_or_checksum(each))
        for name, each in facts["tensors"].items()
    ]
    if rows:
        lines.append(columns_text(rows, left=2))
    for name, value in facts["meta"].items():
        lines.append(printable(f"  {name}: {json.dumps(value, ensure_ascii=False)}"))
    return "\n".join(lines)
