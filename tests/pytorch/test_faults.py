"""A lost rank ends the others, on each transport. No launcher ends them here, unless it is MPI's.

The simulator reports a kernel that is left spinning, and `Process.end` fails on that.
"""

import json
import os
import signal
import subprocess
import time
from typing import Any

import pytest

import cases
from command import TIMEOUT_SECONDS, Gradwire
from gpus import Gpus
from hosts import Hosts
from launchers import Ended, Process, srun, under
from plans import planned

PROMISED = 5
# It covers the start as well, which must succeed on a busy machine.
TIMEOUT = 6

CASE = cases.LOSSES["logits"]

ONE_HOST, TWO_HOSTS = ["alpha"] * 3, ["alpha", "beta", "beta"]

# The device, the transport, and each rank's host.
GROUPS = {
    "cpu": ("cpu", "shm", ONE_HOST),
    "peer": ("cuda", "peer", ONE_HOST),
    "shm": ("cuda", "shm", ONE_HOST),
    "nccl": ("cuda", "nccl", ONE_HOST),
    "nccl-hosts": ("cuda", "nccl", TWO_HOSTS),
}


def groups(*names: str, slow: tuple[str, ...] = ()) -> pytest.MarkDecorator:
    def marks(name: str) -> list[pytest.MarkDecorator]:
        return [pytest.mark.cuda] * (name != "cpu") + [pytest.mark.slow] * (name in slow)

    return pytest.mark.parametrize("group", [pytest.param(it, marks=marks(it)) for it in names])


def endless(gradwire: Gradwire, **options: Any) -> dict[str, Any]:
    flags: dict[str, Any] = CASE.flags(gradwire)
    return flags | {"steps": 10**9, "save": "weights"} | options


def start(gpus: Gpus, hosts: Hosts, group: str, **options: Any) -> tuple[list[Process], list[int]]:
    """The ranks of a run that is under way, and their process ids."""
    device, transport, places = GROUPS[group]
    gradwire = gpus.gradwire if device == "cpu" else gpus.simulated(gpus=3, nccl=True)
    options = endless(gradwire, transport=transport, **options)
    ranks = srun(hosts, gradwire, places).start_all("train", **options)
    event = ranks[0].start_event()
    assert (event["device"], event["transport"]) == (device, transport)
    return ranks, event["pids"]


def assert_names(ended: Ended, rank: int) -> None:
    assert ended.returncode == 1, ended.stderr
    assert f"rank {rank}" in ended.stderr.partition("error: ")[2], ended.stderr


@groups(*GROUPS)
@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_dead_rank(gpus: Gpus, hosts: Hosts, group: str, victim: int) -> None:
    ranks, pids = start(gpus, hosts, group)
    os.kill(pids[victim], signal.SIGKILL)
    deadline = time.monotonic() + PROMISED
    ranks.pop(victim).end(deadline)
    for rank in ranks:
        assert_names(rank.end(deadline), victim)
    assert not (gpus.gradwire.folder / "weights").exists()
    hosts.assert_nothing_is_left()


@groups("cpu", "peer", "nccl-hosts", slow=("nccl-hosts",))
def test_a_dead_rank_that_held_a_shard(gpus: Gpus, hosts: Hosts, group: str) -> None:
    ranks, pids = start(gpus, hosts, group, **planned(gpus.gradwire, CASE, "shard"))
    os.kill(pids[1], signal.SIGKILL)
    deadline = time.monotonic() + PROMISED
    ranks.pop(1).end(deadline)
    for rank in ranks:
        assert_names(rank.end(deadline), 1)
    assert not (gpus.gradwire.folder / "weights").exists()
    hosts.assert_nothing_is_left()


@groups(*GROUPS, slow=("cpu", "shm", "nccl"))
def test_a_stopped_rank(gpus: Gpus, hosts: Hosts, group: str) -> None:
    ranks, pids = start(gpus, hosts, group, timeout=TIMEOUT)
    os.kill(pids[1], signal.SIGSTOP)
    stopped = time.monotonic()
    for rank in ranks[::2]:
        assert_names(rank.end(stopped + TIMEOUT + PROMISED), 1)
    assert time.monotonic() - stopped > TIMEOUT / 2
    os.kill(pids[1], signal.SIGCONT)
    assert ranks[1].end(time.monotonic() + PROMISED).returncode == 1
    hosts.assert_nothing_is_left()


@groups("peer", "nccl", slow=("nccl",))
@pytest.mark.parametrize("signalled", [[1], [0, 1, 2]], ids=["one", "all"])
def test_a_signal_ends_gpu_ranks_in_order(
    gpus: Gpus, hosts: Hosts, group: str, signalled: list[int]
) -> None:
    ranks, pids = start(gpus, hosts, group)
    for rank in signalled:
        os.kill(pids[rank], signal.SIGTERM)
    deadline = time.monotonic() + PROMISED
    statuses = [rank.end(deadline).returncode for rank in ranks]
    # The first to go may be missed before the others have acted on their own signals.
    assert 143 in statuses
    assert set(statuses) <= {1, 143}
    hosts.assert_nothing_is_left()


@pytest.mark.parametrize(
    "places",
    [pytest.param(ONE_HOST, marks=pytest.mark.slow), TWO_HOSTS],
    ids=["one-host", "two-hosts"],
)
def test_a_rank_that_never_arrives(gradwire: Gradwire, hosts: Hosts, places: list[str]) -> None:
    job = srun(hosts, gradwire, places)
    ranks = [job.start(rank, "train", **endless(gradwire, timeout=TIMEOUT)) for rank in (0, 1)]
    deadline = time.monotonic() + TIMEOUT + PROMISED
    for rank in ranks:
        assert_names(rank.end(deadline), 2)
    hosts.assert_nothing_is_left()


@pytest.mark.cuda
def test_a_cut_network_under_nccl(gpus: Gpus, hosts: Hosts) -> None:
    ranks, _ = start(gpus, hosts, "nccl-hosts", timeout=TIMEOUT)
    hosts.ask("cut")
    deadline = time.monotonic() + TIMEOUT + PROMISED
    for rank in ranks:
        ended = rank.end(deadline)
        assert (ended.returncode, "timed out" in ended.stderr) == (1, True), ended.stderr
    hosts.assert_nothing_is_left()


@pytest.mark.cuda
def test_a_dead_gpu_rank_under_the_commands_own_launcher(gpus: Gpus, hosts: Hosts) -> None:
    gradwire = under(hosts.on("alpha"), gpus.simulated(gpus=2))
    job = Process(gradwire, "train", **endless(gradwire, ranks=2))
    os.kill(job.start_event()["pids"][1], signal.SIGKILL)
    assert_names(job.end(time.monotonic() + PROMISED), 1)
    hosts.assert_nothing_is_left()


@pytest.mark.mpi
@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["dead", "stopped"],
)
def test_a_lost_rank_under_mpi(gradwire: Gradwire, hosts: Hosts, fault: signal.Signals) -> None:
    timeout = TIMEOUT if fault == signal.SIGSTOP else 600
    job = Process(
        under(hosts.mpirun(2, 2), gradwire), "train", **endless(gradwire, timeout=timeout)
    )
    os.kill(job.start_event()["pids"][3], fault)
    ended = job.end(time.monotonic() + PROMISED + (TIMEOUT if fault == signal.SIGSTOP else 0))
    assert ended.returncode != 0
    assert "rank 3" in ended.stdout.splitlines()[-1], ended.stderr
    hosts.assert_nothing_is_left()


@pytest.mark.mpi
def test_a_cut_network_under_mpi(gradwire: Gradwire, hosts: Hosts) -> None:
    """mpirun may wait long for its daemon beyond the cut, so this watches the ranks themselves."""
    job = Process(
        under(hosts.mpirun(2, 2), gradwire), "train", **endless(gradwire, timeout=TIMEOUT)
    )
    job.start_event()
    assert hosts.ask("left").count(" gradwire\n") == 4
    hosts.ask("cut")
    deadline = time.monotonic() + TIMEOUT + PROMISED
    while " gradwire\n" in hosts.ask("left"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    job.popen.kill()
    assert "timed out" in job.end().stdout.splitlines()[-1]


@pytest.mark.mpi
def test_a_rank_that_stops_as_mpi_ends(gradwire: Gradwire, hosts: Hosts) -> None:
    source, shim = gradwire.folder / "shim.c", gradwire.folder / "shim.so"
    source.write_text("""
        #include <signal.h>
        #include <stdlib.h>
        int PMPI_Finalize(void);
        int MPI_Finalize(void) {
            if (atoi(getenv("OMPI_COMM_WORLD_RANK")) == 1) raise(SIGSTOP);
            return PMPI_Finalize();
        }
    """)
    subprocess.run(["mpicc", "-shared", "-fPIC", "-o", shim, source], check=True)
    launched = under((*hosts.mpirun(1, 1), "env", f"LD_PRELOAD={shim}"), gradwire)
    ended = Process(launched, "train", **endless(gradwire, steps=1, timeout=TIMEOUT)).end()
    assert ended.returncode != 0
    assert "waiting for the others to leave MPI" in ended.stderr
    hosts.assert_nothing_is_left()


def test_a_rank_that_dies_amid_a_long_step(gradwire: Gradwire, hosts: Hosts) -> None:
    """The step takes minutes, and has no collective call before its end."""
    conv = {"type": "conv2d", "out_channels": 64, "kernel_size": 9}
    layers = conv, conv, conv, {"type": "flatten"}, cases.linear(2)
    model = gradwire.model_file(cases.spec([3, 128, 128], "cross_entropy", *layers))
    job = srun(hosts, gradwire, ["alpha"] * 2)
    first, second = job.start_all("train", model=model, steps=9, batch=4096, accumulate=2048)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (text := first.stdout.read_text()).endswith("\n"):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    os.kill(json.loads(text)["pids"][1], signal.SIGKILL)
    ended = first.end(time.monotonic() + PROMISED)
    assert_names(ended, 1)
    assert [json.loads(line)["event"] for line in ended.stdout.splitlines()] == ["start", "error"]
    second.end()
    hosts.assert_nothing_is_left()
