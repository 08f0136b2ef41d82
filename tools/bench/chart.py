"""The table against /dev/shm as an SVG: a panel for each step, and a bar for each ratio."""

from xml.sax.saxutils import escape

from .tables import Result, Results

WIN, LOSS, INK = "#0969da", "#c2744d", "#1f2328"
MARGIN, TOP, NAMES, PANEL, LONGEST = 16, 84, 310, 190, 150
BAR, PITCH = 12, 22
#: A bar ends at this ratio, so that one large ratio does not flatten the rest.
HIGHEST = 4


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def length(ratio: float) -> float:
    return LONGEST * min(ratio, HIGHEST) / HIGHEST


def bar(left: float, top: float, result: Result) -> list[str]:
    low, high = (left + length(pick(result.ratios)) for pick in (min, max))
    size = f'width="{length(result.ratio):.1f}" height="{BAR}"'
    return [
        f'<rect x="{left}" y="{top}" {size} fill="{WIN if result.reaches(1) else LOSS}"/>',
        f'<path d="M{low:.1f} {top + BAR / 2}H{high:.1f}" stroke="{INK}"/>',
        text(max(high, left + length(1)) + 5, top + 10, f"{result.ratio:.2f}"),
    ]


def draw(table: Results) -> str:
    tops = {work: TOP + at * PITCH for at, work in enumerate(table.works)}
    lefts = {step: NAMES + at * PANEL for at, step in enumerate(table.steps)}
    width, height = NAMES + PANEL * len(lefts), TOP + PITCH * len(tops) + MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="{INK}">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(MARGIN, 28, f"tierfs {table.title}", 'font-size="16"'),
        text(MARGIN, 46, "Medians and ranges. The dashed line is the baseline; losses are orange."),
    ]
    for work, top in tops.items():
        parts.append(text(NAMES - 8, top + 10, work.replace("`", ""), 'text-anchor="end"'))
    for result in table.results:
        parts += bar(lefts[result.step], tops[result.work], result)
    for step, left in lefts.items():
        line = f"M{left + length(1)} {TOP - 4}V{height - MARGIN}"
        parts.append(text(left, TOP - 12, step, 'font-weight="bold" font-size="12"'))
        parts.append(f'<path d="{line}" stroke="{INK}" stroke-dasharray="2 3"/>')
    return "\n".join([*parts, "</svg>\n"])
