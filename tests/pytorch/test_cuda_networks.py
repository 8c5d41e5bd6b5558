"""On GPUs, batch norm, pools and residuals match PyTorch, with one small collective each way."""

import os
import signal
import time
from dataclasses import replace

import pytest
from PIL import Image

import reference
from cases import FLATTEN, SIGMOID, conv, linear, spec
from gpus import Gpus, Trace, kernels, of_kind
from hosts import Hosts
from launchers import srun
from networks import BLOCKS, GRAPHS, NORM, known, steady
from plans import assert_plan_matches
from reference import Case, assert_matches
from test_cpu_bf16 import assert_a_step_matches
from test_cuda_sync import LINKS, linked
from test_faults import PROMISED, assert_names
from test_networks import assert_predicts, one_channel, slow

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", ["vgg11", "resnet18", slow("imagenet")])
def test_a_step_of_each_known_network_on_two_gpus(gpus: Gpus, name: str) -> None:
    assert_matches(linked(gpus, "peer", 2), steady(known(name, 3)), 1, ranks=2)


@pytest.mark.parametrize("link", ["peer", "nccl", slow("pinned"), slow("host-copies")])
def test_each_link_with_a_rank_that_has_no_sample(gpus: Gpus, link: str) -> None:
    case = replace(BLOCKS, samples=6, batch=4)
    run = assert_plan_matches(linked(gpus, link, 3, delays=3), case, "mixed", 2, ranks=3)
    assert run.start["transport"] == LINKS[link][1]


def test_two_lanes_on_an_sm_75_that_runs_one_kernel_at_a_time(gpus: Gpus) -> None:
    case = replace(BLOCKS, samples=5, batch=5, parts=2)
    gradwire = linked(gpus, "peer", 2, capability=7.5, serial=True)
    assert_plan_matches(gradwire, case, "mixed-scattered", 2, ranks=2)


@pytest.mark.parametrize("name", [it if it == "before-activation" else slow(it) for it in GRAPHS])
def test_each_shape_of_graph_on_one_gpu(gpus: Gpus, name: str) -> None:
    case = GRAPHS[name]
    held_out = replace(case, samples=3).data(seed=3)
    run = assert_matches(gpus.any(), case, 1, eval=gpus.gradwire.tensor_file("eval", held_out))
    if case.classes:
        reference.assert_evaluations_match(case, run, held_out)
    assert_predicts(gpus.any(), replace(case, samples=3))


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_blocks_with_rounded_operands_on_two_gpus(gpus: Gpus, precision: str) -> None:
    assert_a_step_matches(linked(gpus, "peer", 2), BLOCKS, precision, ranks=2)


def test_a_variance_that_would_cancel(gpus: Gpus) -> None:
    found = one_channel(linked(gpus, "peer", 3), [30000.0, 30002.0], ranks=3)
    assert (found["loss"], found["running_var"]) == pytest.approx((1.0, 1.1), rel=1e-6)


def test_statistics_take_one_call_each_way_on_the_compute_stream(gpus: Gpus) -> None:
    """So they never queue behind a bucket, which goes on the other stream."""
    folder, case = gpus.gradwire.folder / "reports", replace(BLOCKS, samples=2, batch=2)
    run = assert_matches(linked(gpus, "peer", 2, report=folder), case, 2, ranks=2)
    for trace in Trace.all(run, folder):
        launches = of_kind(trace.periods("loss_")[-1], "launch")
        compute = launches[-1]["stream"]
        calls = [
            (it["kernel"].split("_")[1], it["stream"] == compute)
            for it in launches
            if it["kernel"].startswith("all_")
        ]
        # Five batch norms backward, the bucket and the loss, and then the next step's forward pass.
        assert calls == [("reduce", True)] * 5 + [("reduce", False)] * 2 + [("gather", True)] * 5


@pytest.mark.parametrize(
    ("link", "simulator"),
    [("peer", {"serial": True}), slow("peer", {"delays": 3}), slow("nccl", {"delays": 3})],
)
def test_statistics_follow_a_bucket_that_is_on_its_way(
    gpus: Gpus, link: str, simulator: dict[str, object]
) -> None:
    """The linear layers fill a bucket, which leaves before the batch norm runs backward."""
    layers = conv(2, 1), NORM, FLATTEN, linear(1024), SIGMOID, linear(1024)
    case = Case(spec([3, 2, 2], "cross_entropy", *layers), samples=3, batch=3)
    reference.assert_rounding_is_small(case, 1)
    folder = gpus.gradwire.folder / "reports"
    gradwire = linked(gpus, link, 2, report=folder, **simulator)
    run = assert_plan_matches(gradwire, case, "dense", 1, ranks=2)
    for trace in Trace.all(run, folder):
        launched = kernels(trace.calls)
        assert launched.index("optimizer_sgd") < launched.index("batch_norm_backward")


def test_a_dead_rank_ends_the_waits_of_both_lanes(gpus: Gpus, hosts: Hosts) -> None:
    flags = replace(BLOCKS, samples=2, batch=2).flags(gpus.gradwire)
    job = srun(hosts, linked(gpus, "peer", 2), ["alpha"] * 2)
    first, second = job.start_all("train", **flags, steps=10**9)
    os.kill(first.start_event()["pids"][1], signal.SIGKILL)
    deadline = time.monotonic() + PROMISED
    second.end(deadline)
    assert_names(first.end(deadline), 1)


def test_a_rank_that_fails_gives_its_reason_before_its_lane_closes(
    gpus: Gpus, hosts: Hosts
) -> None:
    """Rank 1 comes to the broken image in step 2, while rank 0 waits for its statistics."""
    images = gpus.gradwire.folder / "images"
    for label in "abcde":
        (images / label).mkdir(parents=True)
        Image.effect_noise((11, 9), 50).save(images / label / "0.png")
    broken = images / "d/0.png"
    broken.write_bytes(broken.read_bytes()[:60])
    flags = BLOCKS.flags(gpus.gradwire) | {"data": images, "batch": 2}
    for rank in srun(hosts, linked(gpus, "peer", 2), ["alpha"] * 2).end_all("train", **flags):
        assert (rank.returncode != 0, "d/0.png" in rank.stderr) == (True, True), rank.stderr
