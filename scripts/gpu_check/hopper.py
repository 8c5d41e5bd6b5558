"""The steps for the GEMM of compute capability 9.0, which stays opt-in until they have passed."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace

from .checks import distance, losses, under_sanitizer
from .run import Command, DoesNotApplyError, Event, Run, StepError, of_kind, row
from .timings import bench_table, peer_times

ON = {"GRADWIRE_HOPPER": "1"}
SHAPES = ["1024,1024,1024", "2048,2048,2048", "4096,4096,4096", "8192,8192,8192", "128,1024,131072"]


def on_hopper(run: Run) -> Run:
    run = replace(run, simulated_capability="9.0")
    if (capability := run.gpu()["capability"]) != "9.0":
        raise DoesNotApplyError(f"It needs compute capability 9.0, and this GPU has {capability}.")
    return run


def hopper(run: Run, dtypes: list[str]) -> Iterator[str]:
    """Its cases, alone and under the sanitizers, offsets past 2^31, and ten training steps."""
    run = on_hopper(run)
    only: Command = ["--only", "hopper/worked" if run.rehearsal else "hopper"]
    full: Command = [] if run.rehearsal else ["--full"]
    if not (tried := of_kind(run.gradwire("doctor", "--device", "cuda", *only, *full), "hopper")):
        raise StepError("doctor did not try the kernel")
    share = tried[0]["worst_share_of_bound"]
    yield f"- {tried[0]['cases']} cases passed. The largest error is {share:.0%} of its bound."

    turned_on = replace(run, env=ON)
    if not run.rehearsal:
        text = turned_on.output([run.binaries / "cases", "offsets_past_31_bits", "--ignored"])
        if not re.search(r"test result: ok\. 1 passed", text):
            raise StepError("the test of offsets past 2^31 did not run")
        yield "- Offsets past 2³¹ are right."
    found = losses(turned_on, "--device", "cuda", "--dtype", "bf16", "--sync", "dense")
    gap = distance(found, losses(run, "--device", "cpu", "--sync", "dense"))
    yield f"- Training in bf16 keeps within {gap:.1e} of the CPU's loss."
    if gap > 1e-2:
        raise StepError("training with the kernel on strays from the CPU's")
    for tool in ["memcheck"] if run.rehearsal else ["memcheck", "racecheck", "synccheck"]:
        yield f"- {tool}: {under_sanitizer(tool, run, only, processes='all')}"


def hopper_speed(run: Run, dtypes: list[str]) -> Iterator[str]:
    """With the kernel off and on, beside cuBLAS. The three take turns."""
    run = on_hopper(run)
    shapes = ["24,40,72"] if run.rehearsal else SHAPES
    off: list[list[float]] = []
    on: list[list[float]] = []
    theirs: list[list[Event]] = []

    def times(run: Run) -> list[float]:
        bench: Command = ["bench", "gemm", "--device", "cuda", "--dtype", "bf16", "--shape"]
        return [run.gradwire(*bench, shape)[-1]["median_ms"] for shape in shapes]

    try:
        run.alternate(
            lambda: off.append(times(run)),
            lambda: on.append(times(replace(run, env=ON))),
            lambda: theirs.append(peer_times(run, [f"gemm bf16 {shape}" for shape in shapes])),
        )
    finally:
        # What was measured is kept, even if the peer is missing or the time ran out.
        yield "| bf16 GEMM | off, ms | on, ms | cuBLAS, ms | speed when on |\n|---|--:|--:|--:|--:|"
        for at, shape in enumerate(shapes if on else []):
            before, ms = (statistics.median(turn[at] for turn in side) for side in (off, on))
            peer = ["", ""]
            if theirs:
                peer_ms = statistics.median(turn[at]["median_ms"] for turn in theirs)
                peer = [f"{peer_ms:.4g}", "none" if run.rehearsal else f"{peer_ms / ms:.2f}×"]
            yield row(shape, f"{before:.4g}", f"{ms:.4g}", *peer)
    yield f"\nPyTorch {theirs[0][0]['torch']}. Rounds: {run.rounds}.\n"
    yield from bench_table(run, "_hopper/")
