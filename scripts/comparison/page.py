"""The parts of docs/performance.md that a comparison rewrites."""

import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

PAGE = "performance.md"


@dataclass(frozen=True)
class Section:
    """What stands between two marks. Its plot has its name."""

    name: str

    @property
    def marks(self) -> tuple[str, str]:
        return (
            f"<!-- scripts/compare {self.name}: begin -->",
            f"<!-- scripts/compare {self.name}: end -->",
        )

    @property
    def plot(self) -> str:
        return f"{self.name}.svg"

    def around(self, docs: Path) -> tuple[str, str]:
        """The page's text before the section and after it."""
        page, (begin, end) = docs / PAGE, self.marks
        try:
            text = page.read_text(encoding="utf-8")
        except OSError as error:
            sys.exit(f"{page}: {error.strerror}")
        before, _, rest = text.partition(begin)
        _, found, after = rest.partition(end)
        if not found:
            sys.exit(f"{page} has no place for the table; add the lines {begin} and {end}")
        return before, after

    def publish(self, docs: Path, text: str, plot: str | None = None) -> None:
        print(text, flush=True)
        (before, after), (begin, end) = self.around(docs), self.marks
        (docs / PAGE).write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", encoding="utf-8")
        if plot:
            (docs / self.plot).write_text(plot, encoding="utf-8")


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def paragraph(words: str) -> str:
    return textwrap.fill(words, 110)


def verdict(ratio: float, target: float) -> str:
    if ratio >= target:
        return f"{target}×, met"
    # The ratio stands beside this to two places, where it may look equal.
    return f"{target}×, MISSED" + (" by under 0.01" if round(ratio, 2) >= target else "")
