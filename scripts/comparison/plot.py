"""Horizontal bars as SVG. The picture has its own background, so it reads on any page."""

from dataclasses import dataclass
from xml.sax.saxutils import escape

# In pixels.
MARGIN, NAMES_WIDTH, TOP, ROW, BAR = 20, 230, 96, 30, 20
# Room after the longest bar, for each character of its label.
CHARACTER = 8

STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 } .heading { font-weight: 600 } .note { fill: #59636e }
.page { fill: #ffffff } .peer { fill: #8c959f } .forced { fill: #8ec2f2 } .default { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .page { fill: #0d1117 }
  .peer { fill: #6e7681 } .forced { fill: #2a5a94 } .default { fill: #58a6ff }
}
"""


@dataclass(frozen=True)
class Bar:
    value: float
    label: str
    # Its class in `STYLE`.
    kind: str


@dataclass(frozen=True)
class Panel:
    """A bar for each row, on a scale that starts at 0."""

    heading: str
    bars: list[Bar]
    width: int


def text(x: float, y: float, words: str, kind: str = "label") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'


def bar_chart(title: str, note: str, names: list[str], panels: list[Panel]) -> str:
    """The panels stand side by side, and share their rows' names."""
    baseline = 0.75 * BAR
    parts = [text(MARGIN, 32, title, "title"), text(MARGIN, 52, note, "note")]
    parts += [text(MARGIN, TOP + at * ROW + baseline, name) for at, name in enumerate(names)]
    left = MARGIN + NAMES_WIDTH
    for panel in panels:
        parts.append(text(left, TOP - 12, panel.heading, "heading"))
        room = panel.width - MARGIN - CHARACTER * max(len(bar.label) for bar in panel.bars)
        scale = room / max(bar.value for bar in panel.bars)
        for at, bar in enumerate(panel.bars):
            top, length = TOP + at * ROW, bar.value * scale
            place = f'x="{left}" y="{top}" width="{length:.1f}" height="{BAR}"'
            parts.append(f'<rect class="{bar.kind}" {place}/>')
            parts.append(text(left + length + 6, top + baseline, bar.label))
        left += panel.width
    height = TOP + len(names) * ROW + MARGIN // 2
    size = f'width="{left}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} viewBox="0 0 {left} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" {size} rx="6"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
