"""Kernels, steps and all-reduce, each beside its peer."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from comparison.page import Section, paragraph, row, verdict
from comparison.plot import Bar, Panel, bar_chart
from comparison.programs import Command, Programs, events_of, has_bf16, machine, median_step_ms
from comparison.rows import THREADS, Row

SECTION = Section("peers")
PEAKS = {"f32": "GFLOP/s", "bf16": "GFLOP/s", "read": "GB/s", "rewrite": "GB/s"}

Timing = dict[str, float]
# Operations or bytes a second, by their kind and the threads.
Peaks = dict[tuple[str, int], float]


@dataclass(frozen=True)
class Result:
    """Each side's figures in each round."""

    row: Row
    ours: list[Timing]
    theirs: list[Timing]

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs["median_ms"] / ours["median_ms"] for ours, theirs in pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.row.target

    def share(self, peaks: Peaks) -> str:
        if not (bound := self.row.bound):
            return ""
        seconds = median(self.ours) / 1e3
        rate = bound.amount / seconds if bound.amount else 1e9 * median(self.ours, "gflops")
        return f"{rate / peaks[bound.kind, bound.threads]:.0%} of {bound.kind}"


def median(timings: list[Timing], key: str = "median_ms") -> float:
    return statistics.median(timing[key] for timing in timings)


def measure(commands: list[Command]) -> Timing:
    """The figures of the slowest of runs that go at once. For training, that of its steps."""

    def timing(command: Command) -> Timing:
        events = events_of(command)
        if step_ms := median_step_ms(events):
            return {"median_ms": step_ms}
        return {key: it for key, it in events[-1].items() if key.endswith(("_ms", "gflops"))}

    with ThreadPoolExecutor(len(commands)) as pool:
        return max(pool.map(timing, commands), key=lambda it: it["median_ms"])


def peer_commands(it: Row, programs: Programs) -> list[Command]:
    match it.peer:
        case "Open MPI":
            return [programs.open_mpi(it.peer_arguments)]
        case "two lone runs":
            return [programs.ours(it.peer_arguments)] * 2
        case _:
            return [programs.pytorch(it.peer_arguments)]


def time_row(it: Row, programs: Programs, rounds: int) -> Result:
    result = Result(it, [], [])
    turns = [(result.ours, [programs.ours(it.arguments)])]
    turns.append((result.theirs, peer_commands(it, programs)))
    for number in range(1, rounds + 1):
        for timings, commands in turns:
            timings.append(measure(commands))
        turns.reverse()
        times = (f"{side[-1]['median_ms']:.4g} ms" for side in (result.ours, result.theirs))
        print(f"{it.name}, round {number} of {rounds}: {' against '.join(times)}", file=sys.stderr)
    return result


def table(rows: list[Row], results: list[Result], peaks: Peaks) -> list[str]:
    headings = "work", "threads", "gradwire, ms", "share of peak", "peer", "peer, ms", "speed"
    lines = [row(*headings, "range", "target"), "|---|--:|--:|--:|---|--:|--:|--:|---|"]
    for it in rows:
        start = it.work, str(it.threads)
        if not (result := next((one for one in results if one.row is it), None)):
            lines.append(row(*start, *[""] * 6, f"{it.target}×, not measured"))
            continue
        ms, peer_ms = median(result.ours), median(result.theirs)
        peer = it.peer, f"{peer_ms:.4g}"
        speed = f"{result.ratio:.2f}×", f"{min(result.ratios):.2f} to {max(result.ratios):.2f}"
        target = verdict(result.ratio, it.target)
        lines.append(row(*start, f"{ms:.4g}", result.share(peaks), *peer, *speed, target))
        if "ordinary_median_ms" in result.ours[0]:
            ms = median(result.ours, "ordinary_median_ms")
            cells = start[1], f"{ms:.4g}", "", *peer, f"{peer_ms / ms:.2f}×", "", ""
            lines.append(row("The same, in ordinary memory", *cells))
    return lines


def notes(results: list[Result], peaks: Peaks) -> str:
    def rates(kind: str) -> str:
        return " and ".join(f"{peaks[kind, threads] / 1e9:,.0f}" for threads in THREADS)

    measured = "; ".join(f"{kind}, {rates(kind)} {unit}" for kind, unit in PEAKS.items())
    return paragraph(
        f"{machine()}. Rounds: {len(results[0].ours)}. Times are the median over the rounds of a "
        "run's median. Speed is the median of the rounds' ratios. The peaks on 1 and 2 threads "
        f"were: {measured}. Convs count the operations of direct sums, so Winograd's method can "
        "pass 100%."
    )


def plot(results: list[Result]) -> str:
    def panel(heading: str, chosen: list[Result]) -> Panel:
        kinds = {True: "default", False: "peer"}
        bars = [Bar(it.ratio, f"{it.ratio:.2f}×", kinds[it.is_met]) for it in chosen]
        return Panel(heading, bars, 280)

    by_threads = [
        [it for it in results if it.row.peer == "PyTorch" and it.row.threads == threads]
        for threads in THREADS
    ]
    return bar_chart(
        "Speed over PyTorch's. A grey bar missed its target.",
        machine(),
        [it.row.work for it in by_threads[0]],
        [panel("1 thread", by_threads[0]), panel("2 threads", by_threads[1])],
    )


def publish(docs: Path, rows: list[Row], results: list[Result], peaks: Peaks) -> None:
    picture = f"![gradwire's speed over PyTorch's, for each kernel and step]({SECTION.plot})"
    lines = [picture, "", *table(rows, results, peaks), "", notes(results, peaks)]
    SECTION.publish(docs, "\n".join(lines), plot(results))


def compare(rows: list[Row], rounds: int, docs: Path | None) -> bool:
    """Prints the table, rewrites it in any docs, and returns whether every target was met."""
    programs = Programs(mpi=any(it.peer == "Open MPI" for it in rows))
    peaks = {(kind, threads): programs.peak(kind, threads) for kind in PEAKS for threads in THREADS}
    results = [time_row(it, programs, rounds) for it in rows if has_bf16() or not it.is_bf16]
    if docs:
        publish(docs, rows, results, peaks)
    else:
        print(*table(rows, results, peaks), "", notes(results, peaks) if results else "", sep="\n")
    return all(result.is_met for result in results)
