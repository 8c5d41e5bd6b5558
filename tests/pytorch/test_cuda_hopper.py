"""Who gets the GEMM for compute capability 9.0, and what `doctor` makes of its failing. Its
cases are run by `tests/cases.rs`."""

from pathlib import Path

import pytest

import cases
from gpus import Gpus
from reference import Case, assert_matches
from simulated import checked, launched, simulate

pytestmark = pytest.mark.cuda

DOCTOR = "doctor --device cuda --dtype bf16 --only worked/NaN"
HOPPER = "--capability 9.0"


@pytest.mark.parametrize(
    ("capability", "switch", "is_used"),
    [("9.0", "1", True), ("9.0", "", False), ("8.9", "1", False), ("10.0", "1", False)],
)
def test_only_a_hopper_that_is_asked_to_loads_it(
    capability: str, switch: str, is_used: bool, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("GRADWIRE_HOPPER", switch)
    machine = f"--capability {capability} --launch-only --report {tmp_path}"
    simulate(machine, "bench gemm --shape 4096,4096,4096 --dtype bf16")
    assert launched(tmp_path) == {"gemm_hopper_bf16_kk_wide" if is_used else "gemm_bf16_kk"}
    assert any("gemm_hopper" in path.read_text() for path in tmp_path.iterdir()) == is_used


def test_training_with_it_matches_pytorch(gpus: Gpus, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GRADWIRE_HOPPER", "1")
    layers = cases.linear(72), cases.leaky(0.2), cases.linear(8)
    case = Case(cases.spec([24], "cross_entropy", *layers), samples=48, batch=16, precision="bf16")
    folder = gpus.gradwire.folder / "reports"
    run = assert_matches(gpus.simulated(capability=9.0, report=folder), case, 3, sync="dense")
    assert run.start["kernels"] == "sm_90a"
    products = {name for name in launched(folder) if name.startswith("gemm_")}
    assert products == {f"gemm_hopper_bf16_{order}_narrow" for order in ("kk", "kn", "mn")}


def test_doctor_tries_it_last_and_alone(tmp_path: Path) -> None:
    run = simulate(f"{HOPPER} --report {tmp_path}", DOCTOR)
    assert [event["event"] for event in run.events[-3:]] == ["check", "hopper", "summary"]
    assert (run.events[-2]["cases"], run.events[-2]["failures"]) == (1, [])
    reports = sorted("gemm_hopper" in path.read_text() for path in tmp_path.iterdir())
    assert reports == [False, True]


def test_doctor_leaves_it_out_once_it_is_turned_off(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GRADWIRE_HOPPER", "0")
    assert not simulate(f"{HOPPER} --failing gemm_hopper", DOCTOR).all("hopper")
    assert simulate(HOPPER, DOCTOR.replace("worked", "hopper/worked")).all("hopper")


@pytest.mark.parametrize(
    ("trouble", "status", "words"),
    [("failing", 1, "LAUNCH_FAILED"), ("hanging", 0, "had not ended after 5s")],
)
def test_its_fault_or_hang_spoils_nothing_else(trouble: str, status: int, words: str) -> None:
    """The status of 1 is the simulator's, for the fault. The summary is the command's."""
    run = simulate(f"{HOPPER} --{trouble} gemm_hopper", f"{DOCTOR} --timeout 5", status)
    assert checked(run) == ["cuda:0 bf16"]
    assert not run.all("check")[0]["failures"]
    (failure,) = run.all("hopper")[0]["failures"]
    assert failure.startswith("bf16/worked/NaN through ReLU")
    assert words in failure
    assert run.summary["event"] == "summary"


def test_its_failure_counts_once_it_is_on_or_named(monkeypatch: pytest.MonkeyPatch) -> None:
    machine = f"{HOPPER} --failing gemm_hopper"
    named = simulate(machine, DOCTOR.replace("worked", "hopper/worked"), status=1)
    assert not checked(named)
    assert "1 of 1 cases failed" in named.summary["message"]
    monkeypatch.setenv("GRADWIRE_HOPPER", "1")
    turned_on = simulate(machine, DOCTOR, status=1)
    assert not turned_on.all("check")[0]["failures"]
    assert turned_on.summary["message"].startswith("1 of ")


def test_naming_it_on_another_gpu_is_no_pass() -> None:
    assert "capability 9.0" in simulate("", "doctor --only hopper", status=2).summary["message"]
