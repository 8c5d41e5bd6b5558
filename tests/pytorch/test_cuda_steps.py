"""What a step asks of the driver, as the simulator reports it."""

import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import cases
from gpus import Event, Gpus, Trace, kernels, of_kind
from plans import MODELS, planned

pytestmark = pytest.mark.cuda

PIPELINED = re.compile(r"conv_(forward|dgrad|wgrad)_(f32|tf32|bf16)_(wide|narrow|small)")


def assert_no_stall(calls: list[Event]) -> None:
    """The host allocates nothing, and waits only for events with kernels queued behind them."""
    assert not of_kind(calls, "allocate")
    assert all(copy["pinned"] for copy in of_kind(calls, "copy") if copy["direction"] != "device")
    for wait in of_kind(calls, "wait"):
        assert wait["call"] == "cuEventSynchronize"
        assert wait["left"] > 0


@pytest.mark.parametrize("parts", [1, 3])
def test_a_step_never_stalls_the_gpu(gpus: Gpus, parts: int) -> None:
    case, steps = cases.SHARES["uneven-adam"], 7
    flags = case.flags(gpus.gradwire) | {"steps": steps, "accumulate": parts, "sync": "dense"}
    trace = gpus.trace({}, "train", **flags)
    periods = trace.periods("optimizer_")
    assert len(periods) == steps, "one launch updates every parameter"
    # The first period holds the start-up too.
    calls = [call for period in periods[1:] for call in period]
    assert_no_stall(calls)
    assert of_kind(calls, "wait"), "the host does not run ahead for ever"

    uploads = [copy for copy in of_kind(calls, "copy") if copy["direction"] == "upload"]
    sample_bytes = 4 * case.data()["x"][0].numel()
    assert sum(copy["bytes"] for copy in uploads) >= 2 * case.samples * sample_bytes
    busy = {launch["stream"] for launch in of_kind(calls, "launch")}
    assert not busy & {copy["stream"] for copy in uploads}

    # Each step is queued whole before the one before it has had to finish.
    updates = Counter[str]()
    for call in trace.calls:
        if call.get("kernel", "").startswith("optimizer_"):
            updates[call["event"]] += 1
            if call["event"] == "run":
                assert updates["launch"] == min(updates["run"] + 1, steps)
    assert all(step["ms"] > 0 for step in trace.run.all("step"))
    assert trace.run.summary["time_ms"]["compute"] > trace.run.summary["time_ms"]["update"] > 0


def test_the_wait_before_an_evaluation_counts_as_a_stall(gpus: Gpus) -> None:
    flags = cases.SINGLE["mse"].flags(gpus.gradwire)
    trace = gpus.trace({}, "train", **flags, eval=flags["data"], steps=4, sync="dense")
    _, second, third, after_evaluation = trace.periods("optimizer_")
    assert_no_stall(second + third)
    with pytest.raises(AssertionError):
        assert_no_stall(of_kind(after_evaluation, "wait"))


def test_evaluation_is_no_part_of_a_steps_time(gpus: Gpus) -> None:
    """The simulator's times are a model, and the same on every run."""
    case = cases.SINGLE["mse"]
    held_out = gpus.gradwire.tensor_file("eval", replace(case, samples=200).data())
    run = gpus.simulated().run("train", **case.flags(gpus.gradwire), eval=held_out, steps=4)
    first, *_, after_evaluation = (step["ms"] for step in run.all("step"))
    assert after_evaluation == pytest.approx(first, rel=0.2)


def two_ranks(gpus: Gpus, layers: list[Event], **flags: object) -> list[Trace]:
    folder = Path(tempfile.mkdtemp(dir=gpus.gradwire.folder))
    model = gpus.gradwire.model_file(cases.spec([5], "cross_entropy", *layers))
    gradwire = gpus.simulated(gpus=2, nccl=True, report=folder)
    run = gradwire.run("train", model=model, batch=2, optimizer="sgd", ranks=2, **flags)
    return Trace.all(run, folder)


@pytest.mark.parametrize("transport", ["peer", "shm", "nccl"])
def test_an_exchange_never_stalls_the_gpu(gpus: Gpus, transport: str) -> None:
    # Enough steps for the ranks to compare their times on the way.
    for trace in two_ranks(gpus, [cases.linear(2)], steps=35, transport=transport):
        calls = [call for period in trace.periods("optimizer_")[2:] for call in period]
        if transport == "nccl":
            # The test NCCL's own threads wait for its copies.
            launches = of_kind(calls, "launch")
            (compute,) = {call["stream"] for call in launches if call["kernel"] == "convert"}
            calls = [call for call in of_kind(calls, "wait") if call["stream"] == compute]
        assert of_kind(calls, "wait")
        assert_no_stall(calls)


@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), (2, 2)])
def test_no_mode_stalls_the_gpu(gpus: Gpus, ranks: int, parts: int) -> None:
    case, folder = MODELS["after-convs"], gpus.gradwire.folder / "reports"
    flags = case.flags(gpus.gradwire) | planned(gpus.gradwire, case, "mixed-scattered")
    gradwire = gpus.simulated(gpus=ranks, report=folder)
    run = gradwire.run("train", **flags, steps=5, ranks=ranks, accumulate=parts)
    traces = Trace.all(run, folder)
    assert len(traces) == ranks
    for trace in traces:
        calls = [call for period in trace.periods("loss_")[2 * parts :] for call in period]
        assert of_kind(calls, "wait")
        assert_no_stall(calls)


def test_a_bucket_is_summed_and_applied_while_backward_goes_on(gpus: Gpus) -> None:
    """The last layer fills a bucket, and the layers before it make another."""
    before = [cases.linear(8), cases.linear(8), cases.linear(1024)]
    traces = two_ranks(gpus, [*before, cases.linear(1024)], steps=2)
    for trace in traces:
        launches = of_kind(trace.periods("loss_")[1], "launch")
        # The compute stream's kernels are dots, and the others are all-reduce and optimizer.
        compute = launches[-1]["stream"]
        order = "".join("." if it["stream"] == compute else it["kernel"][0] for it in launches)
        assert re.fullmatch(r"\.+ao\.+aoa\.+", order), order

    def exchange_ms(summary: Event) -> float:
        times = summary["time_ms"]
        assert times["communication"] > 0
        # The simulator's clock also ticks between the spans.
        assert 0.85 < sum(times.values()) * summary["samples_per_s"] / 2000 <= 1
        return float(times["communication"] + times["waiting"] + times["update"])

    # By that clock, the large bucket adds nothing to what a model with only the small one pays.
    small = two_ranks(gpus, before, steps=2)[0].run.summary
    assert exchange_ms(traces[0].run.summary) <= 1.1 * exchange_ms(small)


def test_prediction_never_stalls_the_gpu(gpus: Gpus) -> None:
    case = cases.SINGLE["mse-targets"]
    flags = {key: case.flags(gpus.gradwire)[key] for key in ("model", "init", "data")}
    periods = gpus.trace({}, "predict", **flags, batch=2, out="out.csv").periods("convert")
    assert len(periods) == case.samples // 2
    assert_no_stall([call for period in periods[1:] for call in period])


@pytest.mark.parametrize(
    ("capability", "precision", "batch"),
    [(8.0, "f32", 2), (8.0, "tf32", 2), (8.0, "bf16", 2), (8.6, "bf16", 32), (7.5, "f32", 2)],
)
def test_the_full_size_discriminator_launches_the_pipelined_kernels(
    gpus: Gpus, capability: float, precision: str, batch: int
) -> None:
    """The simulator fails the run if any launch passes a limit of the device."""
    simulator = {"capability": capability, "launch_only": True}
    trace = gpus.trace(simulator, "train", dtype=precision, batch=batch, steps=2)
    assert trace.run.start["parameters"] == 138_905_153
    # One step's backward pass, and the next one's forward pass.
    _, step = trace.periods("loss_")
    assert_no_stall(step)
    assert any(name.startswith("linear_update_") for name in kernels(step))

    def pipelined(kind: str) -> list[bool]:
        names = [name for name in kernels(step) if name.startswith(f"conv_{kind}")]
        found = [PIPELINED.fullmatch(name) for name in names]
        return [match is not None and match[2] == precision for match in found]

    # The first conv, of three channels, has a path of its own and no input gradient.
    assert pipelined("forward")[1:] == [True] * 7
    assert pipelined("wgrad")[:-1] == [True] * 7
    # A stride of 2 may take a launch for each phase.
    assert len(pipelined("dgrad")) >= 7
    assert all(pipelined("dgrad"))


def test_a_three_channel_first_layer_takes_two_tiles_of_coalesced_loads(gpus: Gpus) -> None:
    layers = cases.conv(64, 3, padding=1), {"type": "flatten"}, cases.linear(1)
    model = gpus.gradwire.model_file(cases.spec([3, 32, 32], "bce_with_logits", *layers))
    trace = gpus.trace({}, "train", model=model, batch=1, steps=1)
    loops = {run["kernel"]: run["main_loop"] for run in of_kind(trace.calls, "run")}
    assert loops["conv_forward_elements"]["most_trips"] == 2
    for kernel in ("conv_forward_elements", "conv_wgrad_elements"):
        loads = loops[kernel]["totals"]["global_loads"]
        # A run of 36 bytes lies in two sectors, and half a warp's 16 elements cut it once more.
        assert loads["cost"] <= 2.25 * loads["least"]
