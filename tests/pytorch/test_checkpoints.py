"""A checkpoint holds PyTorch's tensors whatever wrote it, and any group continues it."""

import json
import os
import shutil
import signal
import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import cases
import plans
import scheduling
from cases import FLATTEN, RELU, conv, leaky, linear
from command import Gradwire
from gpus import Gpus
from hosts import Hosts
from launchers import Process, mpirun, srun, torchrun, under
from reference import BOUND, Case, assert_same_bits, assert_within, errors, relative_error

NORMED = plans.uneven(
    cases.spec(
        [2, 5, 6],
        "cross_entropy",
        *[conv(3, [3, 2], bias=False), {"type": "batch_norm2d"}, leaky(0.2), FLATTEN],
        *[linear(53), leaky(0.2), linear(9), RELU, linear(5)],
    ),
    cases.adam(0.01, eps=1e-5),
)
MOMENTUM = replace(NORMED, settings=cases.sgd(0.05, momentum=0.9))
KEEP: dict[str, Any] = {"checkpoint": "kept", "resume": True}


def checkpoint(gradwire: Gradwire, step: int) -> Path:
    return gradwire.folder / f"kept/checkpoint-{step:09}.safetensors"


def group(gradwire: Gradwire, case: Case, ranks: int, plan: str) -> dict[str, Any]:
    return case.flags(gradwire) | plans.planned(gradwire, case, plan) | KEEP | {"ranks": ranks}


def assert_holds_pytorchs_tensors(path: Path, case: Case, steps: int) -> None:
    expected, tensors = scheduling.train(case, steps), load_file(path)
    checksum = tensors.pop("checksum").numpy().tobytes()
    assert int.from_bytes(checksum, "little") == zlib.crc32(path.read_bytes()[:-4])
    state = {name: relative_error(tensors.pop(name), it) for name, it in expected.state.items()}
    assert_within(BOUND, state)
    trained = expected.losses, expected.model
    assert_within(BOUND, errors(case, steps, expected.losses, tensors, trained))


@pytest.mark.parametrize("case", [NORMED, MOMENTUM], ids=["adam", "momentum"])
def test_each_group_continues_the_last_ones_run(gradwire: Gradwire, case: Case) -> None:
    groups = [(1, "factors"), (3, "mixed-scattered"), (2, "shard"), (3, "scattered"), (2, "dense")]
    for steps, (ranks, plan) in enumerate([*groups, (3, "shard"), (1, "dense")], start=1):
        run = gradwire.run("train", **group(gradwire, case, ranks, plan), steps=steps)
        assert (run.start.get("resumed", 0), run.modes) == (steps - 1, plans.modes(case, plan))
        assert_holds_pytorchs_tensors(checkpoint(gradwire, steps), case, steps)
    with safe_open(checkpoint(gradwire, steps), "pt") as file:
        assert file.metadata()["gradwire_checkpoint"] == "1"
        assert json.loads(file.metadata()["run"])["step"] == steps


@pytest.mark.parametrize(
    ("case", "ranks", "plan"),
    [
        # Tensors of several pieces, in a bucket of several turns.
        (plans.square(1500), 2, "scattered"),
        (plans.square(700), 3, "shard"),
        (plans.MODELS["fewer-columns-than-ranks"], 5, "shard"),
    ],
    ids=["turns", "slices", "empty-slices"],
)
def test_state_that_is_shared_out(gradwire: Gradwire, case: Case, ranks: int, plan: str) -> None:
    flags = group(gradwire, case, ranks, plan)
    gradwire.run("train", **flags, steps=1)
    assert_holds_pytorchs_tensors(checkpoint(gradwire, 1), case, 1)
    _, resumed = gradwire.train(**flags, steps=3)
    _, whole = gradwire.train(**flags | dict.fromkeys(KEEP), steps=3)
    assert_same_bits(resumed, whole)


def test_another_type_continues_from_the_same_bits(gradwire: Gradwire) -> None:
    flags = NORMED.flags(gradwire) | KEEP
    _, before = gradwire.train(**flags, steps=2)
    _, after = gradwire.train(**flags | {"dtype": "bf16"}, steps=2)
    assert_same_bits(after, before)
    (loss,) = gradwire.run("train", **flags | {"dtype": "bf16"}, steps=3).losses
    assert loss == pytest.approx(scheduling.train(NORMED, 3).losses[-1], rel=2e-2)


@pytest.mark.cuda
def test_between_the_cpu_and_gpus(gradwire: Gradwire, gpus: Gpus) -> None:
    on_gpus = gpus.simulated(gpus=2)
    turns = [(gradwire, 3, "shard"), (on_gpus, 2, "mixed-scattered"), (on_gpus, 1, "factors")]
    for steps, (where, ranks, plan) in enumerate([*turns, (gradwire, 1, "dense")], start=1):
        run = where.run("train", **group(gradwire, NORMED, ranks, plan), steps=steps)
        assert (run.start["device"], len(run.losses)) == (where.device, 1)
        assert_holds_pytorchs_tensors(checkpoint(gradwire, steps), NORMED, steps)


@pytest.mark.cuda
def test_gpus_of_hosts_with_no_disk_in_common_stop_and_go_on(gpus: Gpus, hosts: Hosts) -> None:
    gradwire = gpus.simulated(gpus=2, nccl=True)
    job = replace(srun(hosts, gradwire, ["alpha", "beta"]), own={1: {"checkpoint": "elsewhere"}})
    flags = group(gradwire, NORMED, 2, "mixed-scattered")
    ranks = job.start_all("train", **flags, steps=10**9)
    os.kill(ranks[0].start_event()["pids"][1], signal.SIGTERM)
    ended = [rank.end() for rank in ranks]
    assert [rank.returncode for rank in ended] == [143, 143], ended[0].stderr
    step = json.loads(ended[0].stdout.splitlines()[-2])["step"]

    run, resumed = job.train(**flags, steps=step + 1)
    assert run.start["resumed"] == step
    assert not (gradwire.folder / "elsewhere").exists()
    shutil.rmtree(gradwire.folder / "kept")
    assert_same_bits(resumed, job.train(**flags, steps=step + 1)[1])
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize("name", [pytest.param("torchrun", marks=pytest.mark.slow), "mpirun"])
@pytest.mark.parametrize("target", [pytest.param("launcher", marks=pytest.mark.slow), "rank"])
def test_a_signal_under_a_launcher(
    gradwire: Gradwire, hosts: Hosts, name: str, target: str
) -> None:
    # Without this flag mpirun kills its ranks a second after their signal, however loaded they are.
    patient = *mpirun(hosts, 2), "--mca", "odls_base_sigkill_timeout", "5"
    plain = {"torchrun": torchrun, "mpirun": mpirun}[name](hosts, 2)
    launcher = patient if (name, target) == ("mpirun", "launcher") else plain
    flags = group(gradwire, NORMED, 2, "shard") | {"steps": 10**9, "checkpoint_every": 10**9}
    job = Process(under(launcher, gradwire), "train", **flags)
    rank = job.start_event()["pids"][1]
    parent = int(Path(f"/proc/{rank}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(rank if target == "rank" else parent, signal.SIGTERM)
    ended = job.end(time.monotonic() + 60)
    assert ended.returncode != 0
    (saved,) = (gradwire.folder / "kept").glob("checkpoint-*")
    assert f"is saved in kept/{saved.name}" in ended.stderr, ended.stderr
    hosts.assert_nothing_is_left()
