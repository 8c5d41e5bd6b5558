"""A step that is replayed as graphs does just what its launches do, in fewer driver calls."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import cases
from command import trained_layers
from gpus import Gpus, Trace, kernels, of_kind

pytestmark = pytest.mark.cuda

NORM = {"type": "batch_norm2d"}
LAYERS = cases.conv(8, 3), NORM, cases.RELU, cases.conv(8, 3), cases.FLATTEN, cases.linear(16)
# Batches of 7, 7 and 2, so that the last is short, and leaves a third rank no sample.
CASE = replace(cases.UNEVEN, spec=cases.classifier(*LAYERS, cases.RELU))


def train(gpus: Gpus, switch: str, simulator: dict[str, object], sync: str, **flags: object):
    """Each rank's report, and the weights."""
    folder = Path(tempfile.mkdtemp(dir=gpus.gradwire.folder))
    gradwire = gpus.simulated(report=folder, **simulator)
    gradwire = replace(gradwire, wrapper=(*gradwire.wrapper, "env", f"GRADWIRE_GRAPHS={switch}"))
    model = gradwire.model_file(CASE.spec)
    data = gradwire.tensor_file("data", CASE.data())
    # Given only a mode, ranks would time the machine, and might choose their algorithms apart.
    layers = trained_layers(CASE.spec).items()
    flags["plan"] = gradwire.plan_file(
        {it: sync if kind == "linear" else "dense" for it, kind in layers}
    )
    run, weights = gradwire.train(model=model, data=data, batch=7, **CASE.settings, **flags)
    return Trace.all(run, folder), weights


@pytest.mark.parametrize(
    ("simulator", "flags"),
    [
        ({}, {"sync": "factors", "dtype": "bf16", "eval": "data.safetensors"}),
        ({}, {"sync": "factors", "accumulate": 2}),
        ({"gpus": 3, "serial": True}, {"sync": "dense", "ranks": 3, "transport": "peer"}),
        ({"gpus": 2, "nccl": True}, {"sync": "shard", "ranks": 2, "transport": "nccl"}),
    ],
)
def test_graphs_change_no_bit(gpus: Gpus, simulator: dict[str, object], flags: dict) -> None:
    (plain, expected), (traces, weights) = (
        train(gpus, it, simulator, steps=9, **flags) for it in "01"
    )
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())
    assert traces[0].run.losses == plain[0].run.losses
    assert traces[0].run.all("eval") == plain[0].run.all("eval")
    assert sorted(kernels(it.calls) for it in traces) == sorted(kernels(it.calls) for it in plain)
    for trace in plain:
        assert not of_kind(trace.calls, "graph")
    for trace in traces:
        assert len(of_kind(trace.calls, "graph")) > len(of_kind(trace.calls, "instantiate")) > 0
        replayed = {it["kernel"] for it in of_kind(trace.calls, "launch") if it["in_graph"]}
        assert not any(name.startswith(("all_", "reduce_scatter")) for name in replayed)


def test_the_profile_is_the_same(gpus: Gpus) -> None:
    """The simulator's clock is a model that costs a launch nothing, so every time must agree."""
    plain, replayed = (train(gpus, it, {}, steps=18, sync="factors")[0][0].run for it in "01")
    assert [it["ms"] for it in replayed.all("step")] == [it["ms"] for it in plain.all("step")]
    assert replayed.all("finding") == plain.all("finding")
    for key in ("time_ms", "by_layer"):
        assert replayed.summary[key] == plain.summary[key]
    assert replayed.summary["by_layer"]


def test_a_driver_that_cannot_capture_gets_plain_launches(gpus: Gpus) -> None:
    (trace,), weights = train(gpus, "1", {"capture": "denied"}, steps=3, sync="dense")
    _, expected = train(gpus, "0", {}, steps=3, sync="dense")
    assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())
    assert of_kind(trace.calls, "calls")[0]["counts"]["cuStreamBeginCapture"] == 1


@pytest.mark.parametrize(("model", "batch"), [("discriminator", 1), ("resnet34", 32)])
def test_a_step_is_one_graph_whatever_the_network(gpus: Gpus, model: str, batch: int) -> None:
    flags = {"model": model, "batch": batch, "dtype": "bf16", "sync": "factors"}

    def calls(steps: int) -> Counter[str]:
        trace = gpus.trace({"launch_only": True}, "train", steps=steps, **flags)
        return Counter(of_kind(trace.calls, "calls")[0]["counts"])

    # None of these four steps is the first of its kind.
    four = calls(13) - calls(9)
    # Outside the graph are the batch's conversion, and the dense layers' update on its own stream.
    assert (four["cuGraphLaunch"], four["cuLaunchKernel"]) == (4, 4 * 2)
    assert four["cuGraphInstantiate"] == four["cuStreamBeginCapture"] == 0
    assert sum(count for name, count in four.items() if not name.startswith("cuCtx")) <= 4 * 70


def test_many_parts_still_leave_room_for_the_usual_step(gpus: Gpus) -> None:
    """Steps that time each layer have other events in every part, and so would fill any store."""
    flags = {"model": "resnet34", "batch": 32, "accumulate": 32, "sync": "dense", "steps": 6}
    step = gpus.trace({"launch_only": True}, "train", **flags).periods("optimizer_")[-1]
    assert len(of_kind(step, "graph")) == 32


def test_a_switch_that_is_neither_on_nor_off_is_refused(gpus: Gpus) -> None:
    for name in ("GRADWIRE_GRAPHS", "GRADWIRE_HOPPER"):
        gradwire = gpus.simulated()
        gradwire = replace(gradwire, wrapper=(*gradwire.wrapper, "env", f"{name}=off"))
        result = gradwire.attempt("train", model="fashion", steps=1)
        assert result.returncode == 2
        assert f"{name} is" in result.stdout + result.stderr
