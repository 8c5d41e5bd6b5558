"""The steps that check one GPU's results."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from .run import Command, Run, StepError, events, of_kind, row

SANITIZERS = ["memcheck", "racecheck", "initcheck", "synccheck"]
CLEAN = re.compile(r"^=+ (ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards).*", re.MULTILINE)


def kernels(run: Run, dtypes: list[str]) -> Iterator[str]:
    """Every case in every type, and the tests that have no counterpart on the CPU."""
    sizes = ["--only", "worked"] if run.rehearsal else ["--full"]
    yield "| type | cases passed | largest error, of its bound |\n|---|--:|--:|"
    for check in of_kind(run.gradwire("doctor", "--device", "cuda", *sizes), "check"):
        yield row(check["dtype"], check["cases"], f"{check['worst_share_of_bound']:.0%}")
    large = [] if run.rehearsal else ["--include-ignored"]
    for name, flags in [("cases", ["--skip", "cases_pass", *large]), ("driver", [])]:
        text = run.output([run.binaries / name, "gpu::", *flags])
        if not (passed := re.search(r"test result: ok\. ([1-9][0-9]*) passed", text)):
            raise StepError(f"no test ran in `{name}`")
        yield f"\nTests passed in `{name}`: {passed[1]}."


def losses(run: Run, *where: str | int) -> list[float]:
    steps, batch = (2, 2) if run.rehearsal else (10, 64)
    # At this rate ten steps nearly halve the loss, so a wrong update would show.
    settings = f"--model fashion --steps {steps} --batch {batch} --optimizer sgd --lr 0.2"
    found = run.gradwire("train", *settings.split(), *where)
    return [step["loss"] for step in of_kind(found, "step")]


def distance(found: list[float], expected: list[float]) -> float:
    return max(abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True))


def training(
    run: Run, dtypes: list[str], ranks: int = 1, modes: Sequence[str] = ("auto",)
) -> Iterator[str]:
    """The same steps on the GPU and on the CPU, in the bounds that hold against PyTorch."""
    expected = losses(run, "--device", "cpu", "--sync", "dense")
    yield "| type | `--sync` | the loss's largest relative distance from the CPU's | bound |"
    yield "|---|---|--:|--:|"
    for dtype, mode in itertools.product(dtypes, modes):
        found = losses(run, "--device", "cuda", "--dtype", dtype, "--ranks", ranks, "--sync", mode)
        gap, bound = distance(found, expected), 1e-3 if dtype == "f32" else 1e-2
        yield row(dtype, mode, f"{gap:.1e}", bound)
        if gap > bound:
            raise StepError(f"training in {dtype} with --sync {mode} strays from the CPU's")


def sanitize(tool: str, run: Run, dtypes: list[str]) -> Iterator[str]:
    """The small cases under one of compute-sanitizer's tools. The Hopper GEMM has its own step."""
    only = ["--only", "f32/worked"] if run.rehearsal else []
    yield under_sanitizer(tool, run, only, processes="application-only")


def under_sanitizer(tool: str, run: Run, only: Command, *, processes: str) -> str:
    doctor: Command = [run.binaries / "gradwire", "doctor", "--device", "cuda", "--json", *only]
    if run.rehearsal:
        text = run.output(doctor)
        verdict = "compute-sanitizer needs a real GPU, so the simulator's checks stood in."
    else:
        toolkits = [os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_PATH", "CUDA_HOME")]
        path = os.pathsep.join([*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits)])
        if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
            raise StepError("compute-sanitizer is missing; put the CUDA toolkit's bin on PATH")
        flags: Command = ["--tool", tool, "--error-exitcode", 1, "--target-processes", processes]
        text = run.output([sanitizer, *flags, *doctor])
        if not (clean := CLEAN.search(text)):
            raise StepError("compute-sanitizer gave no clean summary; the log has its output")
        verdict = f"`{clean[0].lstrip('= ')}`"
    if not (summary := of_kind(events(text), "summary")):
        raise StepError("the cases did not run to their end; the log has the output")
    return f"{summary[0]['cases']} cases. {verdict}"
