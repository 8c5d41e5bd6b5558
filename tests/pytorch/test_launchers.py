"""CPU ranks of one host join the group of torchrun, mpirun or srun."""

import json
import os
import signal
import time
from dataclasses import replace
from typing import Any

import pytest

import cases
from command import Gradwire
from hosts import Hosts
from launchers import Process, mpirun, refusal, srun, torchrun, under
from reference import assert_matches

ENDLESS: dict[str, Any] = {"model": "fashion", "steps": 10**9, "batch": 4}


@pytest.mark.parametrize("name", ["torchrun", "mpirun", "srun"])
def test_training_matches_one_rank(gradwire: Gradwire, hosts: Hosts, name: str) -> None:
    job = {
        "torchrun": under(torchrun(hosts, 3), gradwire),
        "mpirun": under(mpirun(hosts, 3), gradwire),
        "srun": srun(hosts, gradwire, ["alpha"] * 3),
    }[name]
    start = assert_matches(job, cases.UNEVEN, 10).start
    assert (len(set(start["pids"])), start["hosts"], start["transport"]) == (3, 1, "shm")
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize("name", [pytest.param("torchrun", marks=pytest.mark.slow), "mpirun"])
def test_a_dead_rank_is_named_though_the_launcher_signals_the_rest(
    gradwire: Gradwire, hosts: Hosts, name: str
) -> None:
    launcher = {"torchrun": torchrun, "mpirun": mpirun}[name](hosts, 2)
    job = Process(under(launcher, gradwire), "train", **ENDLESS)
    os.kill(job.start_event()["pids"][1], signal.SIGKILL)
    ended = job.end(time.monotonic() + 5)
    assert ended.returncode != 0
    assert json.loads(ended.stdout.splitlines()[-1])["message"].startswith("rank 1 ")
    hosts.assert_nothing_is_left()


def test_ranks_must_be_the_launchers_number(gradwire: Gradwire, hosts: Hosts) -> None:
    job = srun(hosts, gradwire, ["alpha"] * 2)
    message = refusal(job, model="fashion", ranks=3)
    assert "--ranks is 3, but srun started 2" in message
    assert "unset SLURM_STEP_NUM_TASKS" in message
    assert len(job.run("train", model="fashion", steps=0, ranks=2).start["pids"]) == 2


def test_a_launcher_of_one_process_leaves_it_to_ranks(gradwire: Gradwire, hosts: Hosts) -> None:
    run = srun(hosts, gradwire, ["alpha"]).run("train", model="fashion", steps=1, ranks=3)
    assert len(set(run.start["pids"])) == 3


def test_a_wrong_flag_gives_one_error_event(gradwire: Gradwire, hosts: Hosts) -> None:
    assert "--bach" in refusal(srun(hosts, gradwire, ["alpha"] * 2), bach=3)


@pytest.mark.parametrize("flag", ["model", "data", "init"])
def test_a_file_that_one_rank_lacks(gradwire: Gradwire, hosts: Hosts, flag: str) -> None:
    job = replace(srun(hosts, gradwire, ["alpha"] * 2), own={1: {flag: "missing"}})
    message = refusal(job, **cases.UNEVEN.flags(gradwire))
    assert message.startswith("rank 1: ")
    assert "missing" in message


@pytest.mark.parametrize(
    ("own", "difference"),
    [
        ({"lr": 0.5}, "--lr: rank 0 has 0.05, but rank 2 has 0.5"),
        ({"batch": 8}, "--batch: rank 0 has 7, but rank 2 has 8"),
        ({"steps": 3}, "--steps: rank 0 has none, but rank 2 has 3"),
        ({"seed": 1}, "--seed: rank 0 has 0, but rank 2 has 1"),
        ({"accumulate": 2}, "--accumulate: rank 0 has 1, but rank 2 has 2"),
        ({"optimizer": "adam"}, "--optimizer: rank 0 has sgd, but rank 2 has adam"),
        ({"momentum": 0}, "--momentum: rank 0 has 0.9, but rank 2 has 0"),
        ({"save": "w"}, "--save: rank 0 has none, but rank 2 has a path"),
        ({"dtype": "tf32"}, "--dtype: rank 0 has f32, but rank 2 has tf32"),
        ({"device": "cuda"}, "--device: rank 0 has cpu, but rank 2 has cuda"),
        ({"algorithm": "tree"}, "tree"),
        ({"transport": "shm"}, "--transport: rank 0 has auto, but rank 2 has shm"),
    ],
)
def test_ranks_with_other_flags(
    gradwire: Gradwire, hosts: Hosts, own: dict[str, Any], difference: str
) -> None:
    job = replace(srun(hosts, gradwire, ["alpha"] * 3), own={2: own})
    assert difference in refusal(job, **cases.UNEVEN.flags(gradwire))


def test_ranks_with_other_files(gradwire: Gradwire, hosts: Hosts) -> None:
    case, beside = cases.UNEVEN, replace(gradwire, folder=gradwire.folder / "beside")
    beside.folder.mkdir()
    job, flags = srun(hosts, gradwire, ["alpha"] * 2), case.flags(gradwire)
    replace(job, own={1: case.flags(beside)}).run("train", **flags)

    def difference(**own: object) -> str:
        return refusal(replace(job, own={1: own}), **flags)

    layers = [case.spec["layer"][0], cases.leaky(0.25), *case.spec["layer"][2:]]
    message = difference(model=beside.model_file(case.spec | {"layer": layers}))
    assert 'layer "1": rank 0 has leaky_relu (negative_slope 0.2), but rank 1' in message
    message = difference(data=beside.tensor_file("data", replace(case, samples=15).data()))
    assert "samples: rank 0 has 16, but rank 1 has 15" in message
    weights = case.model().tensors()
    weights["0.bias"] = weights["0.bias"] + 1
    assert "--init weights" in difference(init=beside.tensor_file("init", weights))


def test_ranks_may_differ_in_threads_and_kernels(gradwire: Gradwire, hosts: Hosts) -> None:
    """A save checks that the replicas have the same bits."""
    job = srun(hosts, gradwire, ["alpha"] * 2, (), ("GRADWIRE_CPU=portable",))
    assert_matches(replace(job, own={1: {"threads": 3}}), cases.SHARES["uneven-adam"], 10)


@pytest.mark.slow
def test_a_long_wait_for_the_others_is_explained(gradwire: Gradwire, hosts: Hosts) -> None:
    ended = srun(hosts, gradwire, ["alpha"] * 2).start(0, "doctor", timeout=12).end()
    assert ended.returncode == 1
    assert "waiting for srun's 2 ranks; if srun did not start this command, unset" in ended.stderr
