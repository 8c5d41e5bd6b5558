"""Training and prediction across two hosts."""

from dataclasses import replace

import pytest
import torch

import cases
from command import Gradwire
from gpus import Gpus
from hosts import Hosts
from launchers import Process, refusal, srun, torchrun, under
from reference import Case, assert_matches, assert_within, errors, relative_error

MASTER = ("--master-addr=alpha", "--master-port=29500")


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [(2, 2), (1, 2)])
def test_mpi_matches_one_rank(gradwire: Gradwire, hosts: Hosts, ranks: tuple[int, int]) -> None:
    start = assert_matches(under(hosts.mpirun(*ranks), gradwire), cases.UNEVEN, 10).start
    assert (len(start["pids"]), start["hosts"], start["transport"]) == (sum(ranks), 2, "mpi")
    hosts.assert_nothing_is_left()


@pytest.mark.mpi
def test_one_gradient_crosses_each_way_in_a_step(gradwire: Gradwire, hosts: Hosts) -> None:
    """Two runs differ only in their steps, so the difference leaves out the start-up."""
    layers = cases.linear(1030), cases.leaky(0.2), cases.linear(1030), cases.linear(2)
    case = Case(cases.spec([300], "cross_entropy", *layers), cases.sgd(0.01))
    counters = [hosts.sent_bytes()]
    for steps in (1, 6):
        run = assert_matches(under(hosts.mpirun(2, 2), gradwire), case, steps)
        counters.append(hosts.sent_bytes())
    for before, between, after in zip(*counters, strict=True):
        gradients = ((after - between) - (between - before)) / 5 / (4 * run.start["parameters"])
        # Headers and acknowledgements add a little, and the start-up varies a little.
        assert 0.99 < gradients < 1.1


def test_cpu_ranks_without_mpi_are_refused(gradwire: Gradwire, hosts: Hosts) -> None:
    """Even a model so small that the control link could carry it."""
    job = srun(hosts, gradwire, ["alpha", "beta"])
    assert "mpirun" in refusal(job, **cases.UNEVEN.flags(gradwire))
    hosts.assert_nothing_is_left()


def test_prediction_needs_no_mpi(gradwire: Gradwire, hosts: Hosts) -> None:
    """A batch's results are several times what the control link takes in one call."""
    case = Case(cases.spec([3], "mse", cases.linear(70_001)), samples=13, classes=False)
    flags = {key: case.flags(gradwire)[key] for key in ("model", "init", "data")}
    output = srun(hosts, gradwire, ["alpha", "beta", "alpha"]).predict(**flags, batch=11)
    expected = case.model(torch.float64)(case.data()["x"].double())
    assert relative_error(output, expected) <= case.bound / 10


def test_threads_are_shared_within_a_host(gradwire: Gradwire, hosts: Hosts) -> None:
    flags = {"shape": (8, 8, 8)}
    alone = gradwire.run("bench gemm", **flags).summary["threads"]
    job = srun(hosts, gradwire, ["alpha", "beta", "beta"])
    assert job.run("bench gemm", **flags).summary["threads"] == alone


@pytest.mark.cuda
def test_gpus_train_over_nccl(gpus: Gpus, hosts: Hosts) -> None:
    job = srun(hosts, gpus.simulated(gpus=2, nccl=True), ["alpha", "beta", "alpha", "beta"])
    run = assert_matches(job, cases.UNEVEN, 4)
    assert (run.start["hosts"], run.start["transport"]) == (2, "nccl")
    assert "warning" not in run.stderr
    hosts.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.cuda
def test_gpus_train_over_nccl_under_torchrun(gpus: Gpus, hosts: Hosts) -> None:
    case, simulated = cases.UNEVEN, gpus.simulated(gpus=2, nccl=True)
    flags = case.flags(simulated) | {"steps": 4}
    first, second = (
        under(torchrun(hosts, ranks, host, "--nnodes=2", f"--node-rank={node}", *MASTER), simulated)
        for node, (host, ranks) in enumerate([("alpha", 1), ("beta", 2)])
    )
    # Only rank 0 writes, so the folder need not exist on another host.
    beta = Process(second, "train", **flags, save="no/such/folder")
    run, weights = first.train(**flags)
    ended = beta.end()
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    assert_within(case.bound, errors(case, 4, run.losses, weights))
    assert (len(run.start["pids"]), run.start["hosts"], run.start["transport"]) == (3, 2, "nccl")
    hosts.assert_nothing_is_left()


@pytest.mark.cuda
@pytest.mark.mpi
def test_gpus_without_nccl_fall_back_to_mpi(gpus: Gpus, hosts: Hosts) -> None:
    run = assert_matches(under(hosts.mpirun(1, 1), gpus.simulated()), cases.UNEVEN, 4)
    assert run.start["transport"] == "mpi"
    assert "warning: falling back to the transport mpi" in run.stderr


@pytest.mark.cuda
def test_gpus_with_neither_are_refused(gpus: Gpus, hosts: Hosts) -> None:
    message = refusal(srun(hosts, gpus.simulated(), ["alpha", "beta"]), model="fashion")
    assert "NCCL" in message


@pytest.mark.cuda
def test_a_host_without_a_gpu_keeps_all_on_the_cpu(gpus: Gpus, hosts: Hosts) -> None:
    flags = {key: cases.UNEVEN.flags(gpus.gradwire)[key] for key in ("model", "init", "data")}
    simulated = replace(gpus.simulated(), device=None)
    job = srun(hosts, simulated, ["alpha", "beta"], (), ("CUDA_VISIBLE_DEVICES=",))
    run = job.run("predict", **flags, out="out.csv")
    assert run.start["device"] == "cpu"
    assert "running on the CPU, since rank 1 has no GPU" in run.stderr


@pytest.mark.mpi
@pytest.mark.parametrize("setting", ["MASTER_ADDR=localhost", "GRADWIRE_RENDEZVOUS=alpha:29800"])
def test_a_variable_that_reaches_only_mpiruns_host(
    gradwire: Gradwire, hosts: Hosts, setting: str
) -> None:
    job = under(("env", setting, *hosts.mpirun(1, 1)), gradwire)
    assert job.run("train", model="fashion", steps=1, timeout=60).start["hosts"] == 2


@pytest.mark.cuda
@pytest.mark.mpi
def test_gpus_that_ask_for_nccl_meet_through_mpi(gpus: Gpus, hosts: Hosts) -> None:
    job = under(hosts.mpirun(1, 1), gpus.simulated(nccl=True))
    run = job.run("train", **cases.UNEVEN.flags(job), steps=1, transport="nccl")
    assert run.start["transport"] == "nccl"


@pytest.mark.mpi
def test_a_sweep_over_mpi_compares_no_algorithms(gradwire: Gradwire, hosts: Hosts) -> None:
    run = under(hosts.mpirun(1, 1), gradwire).run("bench all-reduce", max_bytes=32, runs=2)
    assert [row["algorithm"] for row in run.all("all_reduce")] == ["auto", "auto"]
