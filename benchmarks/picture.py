"""The README's picture: a panel for each workload, with a bar for each reader."""

from collections.abc import Iterator, Mapping
from html import escape

_PANEL_WIDTH = 430
_NAME_WIDTH = 120
_LONGEST_BAR = 240
_ROW_HEIGHT = 17
_TITLES = {
    "small": "Image latents of 16 KiB",
    "blocks": "Short windows of video latents",
    "rows": "Arrow rows of 10 MB",
    "spans": "Spans of 39 MB",
}
_NAMES = {"ours": "wds-tools", "plain": "plain DataLoader"}
_CAPTION = "GB/s from a warm page cache on 2 cores, in each reader's best heat. Only wds-tools checks what it reads."


def _panel(workload: str, rates: Mapping[str, float]) -> Iterator[str]:
    yield f'<text x="10" y="18" font-weight="bold">{escape(_TITLES.get(workload, workload))}</text>'
    for row, reader in enumerate(sorted(rates, key=lambda reader: -rates[reader])):
        top = 28 + row * _ROW_HEIGHT
        width = _LONGEST_BAR * rates[reader] / max(rates.values())
        colour = "#1a66c9" if reader == "ours" else "#aab2bd"
        name = escape(_NAMES.get(reader, reader))
        yield f'<text x="{_NAME_WIDTH - 6}" y="{top + 11}" text-anchor="end">{name}</text>'
        yield f'<rect x="{_NAME_WIDTH}" y="{top}" width="{width:.0f}" height="13" fill="{colour}"/>'
        yield f'<text x="{_NAME_WIDTH + width + 5:.0f}" y="{top + 11}">{rates[reader] / 1000:.2f}</text>'


def as_svg(rates: Mapping[str, Mapping[str, float]]) -> str:
    """`rates` are MB/s, by workload and then by reader."""
    panel_height = 40 + _ROW_HEIGHT * max(map(len, rates.values()))
    height = panel_height * ((len(rates) + 1) // 2) + 26
    size = f'width="{2 * _PANEL_WIDTH}" height="{height}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">']
    lines.append(f'<rect {size} fill="white"/>')
    for number, (workload, own) in enumerate(rates.items()):
        row, column = divmod(number, 2)
        lines.append(f'<g transform="translate({column * _PANEL_WIDTH} {row * panel_height})">')
        lines += [*_panel(workload, own), "</g>"]
    lines += [f'<text x="10" y="{height - 10}">{escape(_CAPTION)}</text>', "</svg>", ""]
    return "\n".join(lines)
