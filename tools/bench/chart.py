"""The memory section as an SVG: puts beside gets, a group of bars for each size."""

from statistics import median
from xml.sax.saxutils import escape

from .tables import Row, Table, figure

COLOURS = ("#0969da", "#57606a", "#afb8c1", "#d4a72c", "#c2744d")
WIDTH, MARGIN, TOP = 840, 16, 84
PANEL, NAMES, LONGEST = 412, 104, 250
BAR, PITCH, HEADING = 12, 15, 34


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def group(x: float, y: float, label: str, row: Row, scale: float) -> list[str]:
    parts = [text(x + NAMES, y - 6, label, 'font-weight="bold" font-size="12"')]
    for at, ((name, values), colour) in enumerate(zip(row.items(), COLOURS)):
        left, top = x + NAMES, y + at * PITCH
        middle, low, high = (scale * pick(values) for pick in (median, min, max))
        parts += [
            text(left - 6, top + 10, name, 'text-anchor="end"'),
            f'<rect x="{left}" y="{top}" width="{middle:.1f}" height="{BAR}" fill="{colour}"/>',
            f'<path d="M{left + low:.1f} {top + BAR / 2}H{left + high:.1f}" stroke="#1f2328"/>',
            text(left + high + 5, top + 10, figure(median(values))),
        ]
    return parts


def draw(table: Table) -> str:
    step = HEADING + PITCH * len(table.columns)
    height = TOP + step * len(table.rows) // 2 - HEADING + MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="11" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(MARGIN, 28, "KV blocks through open, write, read and close", 'font-size="16"'),
        text(
            MARGIN,
            46,
            "GB/s, as medians and ranges. Each side has its own scale.",
        ),
    ]
    for side, verb in enumerate(("put", "get")):
        rows = {label: row for label, row in table.rows.items() if label.startswith(verb)}
        highest = max(max(values) for row in rows.values() for values in row.values())
        for at, (label, row) in enumerate(rows.items()):
            parts += group(MARGIN + side * PANEL, TOP + at * step, label, row, LONGEST / highest)
    return "\n".join([*parts, "</svg>\n"])
