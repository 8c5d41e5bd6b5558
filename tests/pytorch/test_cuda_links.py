"""`doctor` and `bench all-reduce` between simulated GPUs, and between the test hosts."""

from pathlib import Path

import pytest

from command import Gradwire
from gpus import Gpus
from hosts import Hosts
from launchers import srun, under
from simulated import checked, launched, simulate

pytestmark = pytest.mark.cuda

# Few multiprocessors make few blocks, which is quicker to simulate.
TWO = "--gpus 2 --multiprocessors 8"
DOCTOR = "doctor --only f32/worked/slope --ranks 2"
BENCH = "bench all-reduce --ranks 2 --runs 1"


def test_doctor_checks_the_links_of_the_host_and_of_the_gpus() -> None:
    run = simulate("--gpus 3 --multiprocessors 8", f"{DOCTOR} --ranks 3")
    routes = [(it["device"], it["transport"], it["links"]) for it in run.all("links")]
    assert routes == [("cpu", "shm", 6), ("cuda", "peer", 6)]
    assert checked(run)[:2] == ["3 ranks f32", "3 GPU ranks f32"]
    assert run.summary["unchecked"] == []


def test_doctor_names_the_pairs_whose_peer_memory_loses_bytes() -> None:
    links = simulate(f"{TWO} --peer broken", DOCTOR).all("links")[-1]
    assert (links["transport"], links["bad"]) == ("shm", [])
    assert [(fault["from"], fault["to"]) for fault in links["peer_faults"]] == [(0, 1), (1, 0)]
    assert "do not arrive" in links["transport_reason"]
    refusal = simulate(f"{TWO} --peer broken", f"{DOCTOR} --transport peer", status=2)
    assert "from rank 0 to rank 1" in refusal.summary["message"]


def test_with_too_few_gpus_only_the_host_is_tried_unless_they_are_asked_for() -> None:
    run = simulate("--gpus 1", DOCTOR)
    assert [links["device"] for links in run.all("links")] == ["cpu"]
    assert run.summary["unchecked"] == ["cuda links"]
    assert simulate("--gpus 1", f"{BENCH} --bytes 8").summary["device"] == "cpu"
    for command in [DOCTOR, BENCH]:
        assert "GPU" in simulate("--gpus 1", f"{command} --device cuda", 2).summary["message"]


def test_a_sweep_launches_each_algorithm(tmp_path: Path) -> None:
    run = simulate(f"{TWO} --report {tmp_path}", f"{BENCH} --max-bytes 32 --dtype bf16")
    assert [row["bytes"] for row in run.all("all_reduce")] == [8] * 4 + [32] * 4
    summary = run.summary
    assert (summary["device"], summary["transport"], summary["dtype"]) == ("cuda", "peer", "bf16")
    assert summary["bus_gb_per_s"] * summary["median_ms"] * 1e6 == pytest.approx(32)
    wanted = {f"all_reduce_{name}" for name in ["ring", "tree", "one_shot"]}
    assert wanted <= launched(tmp_path)


def test_a_sweep_fits_itself_to_the_gpus_memory() -> None:
    small = f"{TWO} --memory 3M"
    run = simulate(small, f"{BENCH} --algorithm ring --min-bytes 128K")
    assert [row["bytes"] for row in run.all("all_reduce")] == [128 << 10, 512 << 10]
    assert "does not fit" in simulate(small, f"{BENCH} --bytes 4M", 2).summary["message"]


def test_hosts_that_only_nccl_joins_have_their_gpus_tried(gpus: Gpus, hosts: Hosts) -> None:
    job = srun(hosts, gpus.simulated(nccl=True), ["alpha", "beta"])
    run = job.run("doctor", only="f32/worked/slope")
    assert [(it["device"], it["transport"]) for it in run.all("links")] == [("cuda", "nccl")]
    assert run.summary["unchecked"] == ["cpu links"]
    rows = job.run("bench all-reduce", max_bytes=8, runs=1).all("all_reduce")
    assert [row["algorithm"] for row in rows] == ["auto"]


@pytest.mark.mpi
def test_doctor_checks_the_links_that_mpi_carries(gradwire: Gradwire, hosts: Hosts) -> None:
    run = under(hosts.mpirun(2, 1), gradwire).run("doctor", only="f32/worked/slope")
    assert [(it["transport"], it["links"]) for it in run.all("links")] == [("mpi", 6)]
