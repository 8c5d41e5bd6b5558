"""The examples of gradwire.torch, with gradwire's wrapper and optimizer and with PyTorch's."""

import statistics
import sys
from pathlib import Path

from comparison.page import Section, row, verdict
from comparison.programs import ROOT, Command, Programs, events_of, machine

SECTION = Section("pytorch")
# Each row's script and flags, its steps, and the least speed-up.
ROWS: dict[str, tuple[list[str], int, float]] = {
    "The discriminator": (["discriminator.py"], 12, 1.6),
    "BERT": (["bert.py"], 10, 1.0),
    "BERT, frozen": (["bert.py", "--frozen"], 16, 1.0),
    "The GAN": (["gan.py"], 44, 1.0),
}
# Both sides get one thread for each rank, and a heap that keeps its pages, as in torch_bench.py.
SETTINGS = ["OMP_NUM_THREADS=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={64 << 30}"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
ON_LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launcher() -> Command:
    programs = Programs(mpi=False)
    library = programs.release / "libgradwire_ffi.so"
    places = f"GRADWIRE_LIBRARY={library}", f"PYTHONPATH={ROOT / 'python'}", "GLOO_SOCKET_IFNAME=lo"
    return ["env", *SETTINGS, *places, programs.python, *TORCHRUN, *ON_LOOPBACK]


def compare(docs: Path, rounds: int) -> bool:
    """Rewrites the table, and returns whether every target was met."""
    start, are_met = launcher(), True
    lines = [row("script", "PyTorch's, ms", "gradwire's, ms", "speed-up", "range", "target")]
    lines.append("|---|--:|--:|--:|--:|---|")
    for name, ((script, *flags), steps, least) in ROWS.items():
        job: Command = [*start, ROOT / "python/examples" / script, *flags, "--steps", steps]
        times: dict[bool, list[float]] = {True: [], False: []}
        for number in range(rounds):
            for is_stock in (True, False)[:: -1 if number % 2 else 1]:
                [summary] = events_of([*job, "--device", "cpu", *["--stock"] * is_stock])
                times[is_stock].append(summary["step_ms"])
            print(f"{name}, round {number + 1} of {rounds}: {times}", file=sys.stderr)
        theirs, ours = (statistics.median(times[is_stock]) for is_stock in (True, False))
        ratios = [a / b for a, b in zip(times[True], times[False], strict=True)]
        ratio = statistics.median(ratios)
        are_met &= ratio >= least
        speed = f"{ratio:.2f}×", f"{min(ratios):.2f} to {max(ratios):.2f}"
        lines.append(row(name, f"{theirs:,.0f}", f"{ours:,.0f}", *speed, verdict(ratio, least)))
    SECTION.publish(docs, "\n".join([*lines, "", f"{machine()}. Rounds: {rounds}."]))
    return are_met
