"""The steps that time one GPU's kernels."""

import json
import math
import re
import statistics
import struct
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .run import ROOT, Command, Event, Run, StepError, events, of_kind, row

# A training run's first steps load kernels and fill the pipeline, so they are not timed.
WARMUP_STEPS = 2
# Built-in models, and their batches.
MODELS = {"discriminator": [2, 32], "vgg19": [128], "resnet34": [128]}


def write_samples(path: Path, model: Path, count: int) -> Path:
    """A safetensors file, which is only copied from. Generating a batch could outlast a step."""
    shape = tomllib.loads(model.read_text())["input"]
    size = math.prod(shape)
    x = struct.pack(f"<{size}f", *(at * 7919 % 1009 / 1009 for at in range(size))) * count
    y = bytes(at % 2 for at in range(count))
    tensors = {
        "x": {"dtype": "F32", "shape": [count, *shape], "data_offsets": [0, len(x)]},
        "y": {"dtype": "U8", "shape": [count], "data_offsets": [len(x), len(x) + count]},
    }
    header = json.dumps(tensors).encode().ljust(504)
    path.write_bytes(struct.pack("<Q", len(header)) + header + x + y)
    return path


def workloads(kind: str, run: Run) -> list[tuple[str, Command, str]]:
    """Each row's label, gradwire's arguments and the peer's."""
    if kind == "gemm":
        shapes = ["1024,1024,1024", "4096,4096,4096", "2047,2049,2051"]
        shapes = ["24,40,72"] if run.rehearsal else [*shapes, "1,1024,131072", "8,1024,131072"]
        return [(shape, ["bench", "gemm", "--shape", shape], shape) for shape in shapes]
    models = {"fashion": [1]} if run.rehearsal else MODELS
    return [work for model in models.items() for work in model_workloads(kind, run, *model)]


def model_workloads(
    kind: str, run: Run, name: str, batches: list[int]
) -> list[tuple[str, Command, str]]:
    model, steps = run.scratch / f"{name}.toml", WARMUP_STEPS + (1 if run.rehearsal else 60)
    model.write_text(run.output([run.binaries / "gradwire", "model", name], uses_gpu=False))
    verb: Command = ["bench", "conv"]
    if kind == "step":
        data = write_samples(run.scratch / f"{name}.safetensors", model, 4 * max(batches))
        verb = ["train", "--steps", steps, "--data", data, "--optimizer", "adam", "--lr", "1e-5"]
    return [
        (f"{name}, batch {batch}", [*verb, "--model", model, "--batch", batch], f"{batch} {model}")
        for batch in batches
    ]


def peer_times(run: Run, jobs: list[str]) -> list[Event]:
    peer: Command = [sys.executable, ROOT / "benches/peers/torch_gpu.py"]
    device = "cpu" if run.rehearsal else "cuda"
    return events(run.output([*peer, "--device", device, *jobs], uses_gpu=False))


def compare(kind: str, run: Run, dtypes: list[str]) -> Iterator[str]:
    """The two sides take turns. Each figure is the median over the rounds of one run's median."""
    rows = [(dtype, *work) for work in workloads(kind, run) for dtype in dtypes]
    ours: list[list[float]] = []
    theirs: list[list[Event]] = []
    waits: dict[str, float] = {}

    def our_ms(dtype: str, label: str, arguments: Command) -> float:
        found = run.gradwire(*arguments, "--device", "cuda", "--dtype", dtype)
        steps = [step["ms"] for step in of_kind(found, "step")[WARMUP_STEPS:]]
        if steps:
            waits[f"{label}, {dtype}"] = found[-1]["time_ms"]["data"]
        return float(statistics.median(steps or [found[-1]["median_ms"]]))

    def our_turn() -> None:
        ours.append([our_ms(dtype, label, arguments) for dtype, label, arguments, _ in rows])

    def their_turn() -> None:
        theirs.append(peer_times(run, [f"{kind} {dtype} {job}" for dtype, _, _, job in rows]))

    try:
        run.alternate(our_turn, their_turn)
    finally:
        # What was measured is kept, even if the peer is missing or the time ran out.
        yield "| work | type | gradwire, ms | spread | PyTorch, ms | its best setting | speed |"
        yield "|---|---|--:|--:|--:|---|--:|"
        for at, (dtype, label, _, _) in enumerate(rows if ours else []):
            times = [turn[at] for turn in ours]
            ms, peer = statistics.median(times), ["", "", ""]
            if theirs:
                peer_ms = statistics.median(turn[at]["median_ms"] for turn in theirs)
                speed = "none" if run.rehearsal else f"{peer_ms / ms:.2f}×"
                peer = [f"{peer_ms:.4g}", theirs[-1][at]["setting"], speed]
            yield row(label, dtype, f"{ms:.4g}", f"{(max(times) - min(times)) / ms:.0%}", *peer)
        if waits:
            yield "\nOf gradwire's step, this much went to data, which PyTorch's does not load:\n"
            yield from (f"- {label}: {ms:.3g} ms" for label, ms in waits.items())
    yield f"\nPyTorch {theirs[0][0]['torch']}. Rounds: {run.rounds}."


def bench_ns(run: Run, *pattern: str) -> dict[str, int]:
    """Criterion's time for each bench that matches. A rehearsal runs each once, and gives 0."""
    if run.rehearsal:
        text = run.output([run.binaries / "benches", *pattern])
        found = dict.fromkeys(re.findall(r"^Testing (\S+)\nSuccess", text, re.MULTILINE), 0)
    else:
        flags: Command = ["--bench", "--output-format", "bencher", "--nresamples", 2000]
        text = run.output([run.binaries / "benches", *flags, *pattern])
        timed = re.findall(r"^test (\S+) \.\.\..*?bench: +([0-9,]+) ns", text, re.M | re.S)
        found = {name: int(ns.replace(",", "")) for name, ns in timed}
    if not found:
        raise StepError("no bench ran")
    return found


def benches(run: Run, dtypes: list[str]) -> Iterator[str]:
    """Each kernel alone, through criterion. The Hopper GEMM has its own step."""
    # The all-reduce needs two GPUs.
    yield from bench_table(
        replace(run, gpus=2) if run.rehearsal else run, "^([tb]?f[0-9]+|all_reduce)/"
    )


def bench_table(run: Run, pattern: str) -> Iterator[str]:
    found = bench_ns(run, pattern)
    if run.rehearsal:
        yield f"{len(found)} benches ran once each, at small sizes."
    else:
        yield "| bench | µs |\n|---|--:|"
        yield from (row(name, f"{ns / 1e3:.1f}") for name, ns in found.items())
