"""The step that trains with CUDA graphs and without them."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .run import Command, Run, StepError, of_kind, row
from .timings import WARMUP_STEPS, model_workloads

# Built-in models, at batches whose launches take about as long as their kernels.
MODELS = {"fashion": [64], "discriminator": [1], "vgg19": [32], "resnet34": [32]}


def graphs(run: Run, dtypes: list[str]) -> Iterator[str]:
    """Both ways must give the very same losses. They take turns, and each time is a median."""
    dtype = "bf16" if "bf16" in dtypes else "f32"
    yield f"| {dtype} step | launches, ms | graphs, ms | speed |\n|---|--:|--:|--:|"
    for name, batches in ({"fashion": [1]} if run.rehearsal else MODELS).items():
        for label, arguments, _ in model_workloads("step", run, name, batches):
            # A plan that followed the machine's times could differ between the runs.
            off, on = both_ways(run, [*arguments, "--dtype", dtype, "--sync", "factors"])
            yield row(
                label, f"{off:.4g}", f"{on:.4g}", "none" if run.rehearsal else f"{off / on:.2f}×"
            )
    yield f"\nEvery loss was the same both ways. Rounds: {run.rounds}."


def both_ways(run: Run, arguments: Command) -> list[float]:
    """A step's milliseconds without graphs, and with them."""
    times: dict[str, list[float]] = {"0": [], "1": []}
    courses = set()

    def turn(switch: str) -> None:
        found = replace(run, env={"GRADWIRE_GRAPHS": switch}).gradwire(
            *arguments, "--device", "cuda"
        )
        if not (steps := of_kind(found, "step"))[WARMUP_STEPS:]:
            raise StepError("no step was timed")
        times[switch].append(statistics.median(step["ms"] for step in steps[WARMUP_STEPS:]))
        courses.add(tuple(step["loss"] for step in steps))

    run.alternate(*(partial(turn, switch) for switch in times))
    if len(courses) > 1:
        raise StepError("the losses differ between runs; set GRADWIRE_GRAPHS=0, and report this")
    return [statistics.median(each) for each in times.values()]
