"""What a second rank gives the discriminator, at one thread and one sample for each rank."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

from comparison.page import Section, paragraph, row
from comparison.plot import Bar, Panel, bar_chart
from comparison.programs import (
    MODEL,
    WARMUP_STEPS,
    Command,
    Event,
    Programs,
    events_of,
    machine,
    median_step_ms,
)

SECTION = Section("second-rank")
PHASES = ["compute", "update", "communication", "waiting"]


@dataclass(frozen=True)
class Side:
    ranks: int
    # As `--sync` spells it. PyTorch has none.
    sync: str | None = None

    @property
    def name(self) -> str:
        if self.ranks == 1:
            return f"{'gradwire' if self.sync else 'PyTorch'}, 1 rank"
        return f"gradwire, 2 ranks, {self.sync}" if self.sync else "PyTorch DDP, 2 ranks"

    def command(self, programs: Programs, steps: int) -> Command:
        job: Command = ["--model", MODEL, "--ranks", self.ranks, "--batch", self.ranks]
        job = [*job, "--threads", 1]
        if self.sync:
            return programs.ours(
                ["train", *job, "--steps", WARMUP_STEPS + steps, "--sync", self.sync]
            )
        return programs.pytorch(["step", *job, "--warmup", WARMUP_STEPS, "--steps", steps])


ONE, TWO, TORCH_ONE, TORCH_TWO = Side(1, "auto"), Side(2, "auto"), Side(1), Side(2)
FORCED = [Side(2, sync) for sync in ("dense", "factors", "shard")]
SIDES = [TORCH_ONE, TORCH_TWO, ONE, *FORCED, TWO]


@dataclass(frozen=True)
class Result:
    """A side's figures over all rounds. PyTorch reports no phases, bytes or plan."""

    samples_per_s: float
    step_ms: list[float]
    peak_mib: float
    phases_ms: dict[str, float] = field(default_factory=dict)
    sent_mb: float | None = None
    plan: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(side: Side, runs: list[list[Event]]) -> "Result":
        summaries = [events[-1] for events in runs]
        step_ms = [median_step_ms(events) or events[-1]["median_ms"] for events in runs]
        rate = 1000 * side.ranks / statistics.median(step_ms)
        peak = max(summary["peak_rss_mib"] for summary in summaries)
        if not side.sync:
            return Result(rate, step_ms, peak)
        phases = {at: statistics.median(it["time_ms"][at] for it in summaries) for at in PHASES}
        sent = max(summary["sent_bytes_per_step"] for summary in summaries) / 1e6
        plan = {entry["layer"]: entry["sync"] for entry in summaries[0]["plan"]}
        return Result(rate, step_ms, peak, phases, sent, plan)


Results = dict[Side, Result]


def time_sides(programs: Programs, rounds: int, steps: int) -> Results:
    runs: dict[Side, list[list[Event]]] = {side: [] for side in SIDES}
    for number in range(1, rounds + 1):
        for side in SIDES if number % 2 else reversed(SIDES):
            runs[side].append(events_of(side.command(programs, steps)))
            ms = Result.of(side, runs[side]).step_ms[-1]
            print(f"{side.name}, round {number} of {rounds}: {ms:.0f} ms", file=sys.stderr)
    return {side: Result.of(side, runs[side]) for side in SIDES}


def targets(results: Results) -> list[tuple[str, str, str, bool]]:
    """What is compared, its figure, its target, and whether that is met."""

    def speed(what: str, side: Side, other: Side, least: float) -> tuple[str, str, str, bool]:
        ratio = results[side].samples_per_s / results[other].samples_per_s
        return what, f"{ratio:.2f}×", f"at least {least}×", ratio >= least

    sent, peak = results[TWO].sent_mb, results[TWO].peak_mib / 1024
    assert sent is not None
    return [
        speed("Two ranks over one", TWO, ONE, 1.9),
        speed("Two ranks over PyTorch's DDP", TWO, TORCH_TWO, 2.5),
        speed("One rank over PyTorch's one", ONE, TORCH_ONE, 1.25),
        ("Sent by a rank in a step", f"{sent:.1f} MB", "at most 22 MB", sent <= 22),
        ("Peak memory of a rank", f"{peak:.2f} GiB", "under 1.5 GiB", peak < 1.5),
    ]


def section(results: Results, steps: int) -> str:
    """The Markdown that stands between the marks."""
    rounds = len(results[TWO].step_ms)
    chosen = [
        f"`{sync}` for `{name}`" for name, sync in results[TWO].plan.items() if sync != "dense"
    ]
    notes = (
        f"{machine()}. Rounds: {rounds}. A run's step is the median of {steps} after "
        f"{WARMUP_STEPS}. The table has the median over the rounds, and the steps' range. Phases "
        "are mean milliseconds a step, and PyTorch reports neither them nor its bytes. On two "
        "ranks `auto` chose "
        + (f"{', '.join(chosen)}, and otherwise `dense`." if chosen else "`dense` throughout.")
    )
    lines = [
        f"![Samples a second, and the peak memory of a rank, for each row]({SECTION.plot})",
        "",
        row("", "samples/s", "step, ms", *PHASES, "sent a step, MB", "peak memory, MiB"),
        "|---|" + "--:|" * (len(PHASES) + 4),
    ]
    for side, it in results.items():
        step = (
            f"{statistics.median(it.step_ms):.0f} ({min(it.step_ms):.0f} to {max(it.step_ms):.0f})"
        )
        phases = (f"{it.phases_ms[phase]:.0f}" if it.phases_ms else "" for phase in PHASES)
        sent = "" if it.sent_mb is None else f"{it.sent_mb:.1f}"
        lines.append(
            row(side.name, f"{it.samples_per_s:.2f}", step, *phases, sent, f"{it.peak_mib:,.0f}")
        )
    lines += ["", row("under `auto`", "measured", "target"), "|---|--:|---|"]
    for what, figure, target, met in targets(results):
        lines.append(row(what, figure, f"{target}, {'met' if met else 'MISSED'}"))
    return "\n".join([*lines, "", paragraph(notes)])


def plot(results: Results) -> str:
    def kind(side: Side) -> str:
        return "peer" if not side.sync else "forced" if side in FORCED else "default"

    speeds, peaks = [], []
    for side, it in results.items():
        label = f"{it.samples_per_s:.2f}"
        if side.ranks > 1:
            alone = results[ONE if side.sync else TORCH_ONE]
            label += f" ({it.samples_per_s / alone.samples_per_s:.2f}×)"
        speeds.append(Bar(it.samples_per_s, label, kind(side)))
        peaks.append(Bar(it.peak_mib, f"{it.peak_mib / 1024:.2f}", kind(side)))
    return bar_chart(
        "The discriminator, with one thread and one sample for each rank",
        machine(),
        [side.name for side in results],
        [
            Panel("Samples a second (over its own 1 rank)", speeds, 350),
            Panel("Peak GiB of a rank", peaks, 220),
        ],
    )


def publish(docs: Path, results: Results, steps: int) -> bool:
    """Prints the table, rewrites it and the plot, and returns whether every target was met."""
    SECTION.publish(docs, section(results, steps), plot(results))
    return all(met for *_, met in targets(results))


def compare(docs: Path, rounds: int, steps: int) -> bool:
    return publish(docs, time_sides(Programs(mpi=False), rounds, steps), steps)
