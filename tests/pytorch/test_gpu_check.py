"""`scripts/gpu-check` reports what goes wrong. Shell scripts stand in for the GPU's programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from command import ROOT, TIMEOUT_SECONDS

GPU = {"event": "gpu", "name": "Card", "capability": "9.0", "dtypes": ["f32", "f16"]}
DOCTOR = [
    {"event": "driver", "cuda": "13.0", "gpus": 1},
    GPU,
    {"event": "summary", "cases": 5, "median_ms": 2.5},
]
SAYS_DOCTOR = "\n".join(f"echo '{json.dumps(event)}'" for event in DOCTOR)


class Machine:
    """A machine with no cargo, and only the programs that a test puts there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.put("gradwire", SAYS_DOCTOR)
        self.put("cases", "echo 'test result: ok. 0 passed; 0 failed'")
        self.put("driver", "exit 1")
        self.put("benches", "echo 'test f32/gemm/1x2x3 ... bench:      12,345 ns/iter (+/- 6)'")

    def put(self, name: str, script: str) -> None:
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def check(self, *steps: str, status: int) -> str:
        """The report, or the refusal."""
        places = dict.fromkeys(["PATH", "CUDA_PATH", "CUDA_HOME"], str(self.folder))
        folders = ["--binaries", self.folder, "--out", self.folder / "out"]
        result = subprocess.run(
            [sys.executable, ROOT / "scripts/gpu-check", *folders, *steps],
            env=os.environ | places | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        report = self.folder / "out/report.md"
        return report.read_text() if report.exists() else result.stderr


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    return Machine(tmp_path)


def test_a_missing_sanitizer_fails_its_step_and_the_next_still_runs(machine: Machine) -> None:
    report = machine.check("memcheck", "benches", status=1)
    assert "| memcheck | FAILED |" in report
    assert "compute-sanitizer is missing" in report
    assert "| f32/gemm/1x2x3 | 12.3 |" in report


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("shift 6; \"$@\"; echo '========= ERROR SUMMARY: 0 errors'", 0),
        ("shift 6; \"$@\"; echo '========= RACECHECK SUMMARY: 0 hazards displayed'", 0),
        ("shift 6; \"$@\"; echo '========= RACECHECK SUMMARY: 2 hazards displayed'", 1),
        ("shift 6; \"$@\"; echo '========= ERROR SUMMARY: 0 errors'; exit 1", 1),
        ("echo '========= ERROR SUMMARY: 0 errors'", 1),
    ],
)
def test_a_sanitizer_must_run_the_cases_and_find_nothing(
    machine: Machine, script: str, status: int
) -> None:
    machine.put("compute-sanitizer", script)
    assert ("FAILED" in machine.check("racecheck", status=status)) == bool(status)


def test_running_no_test_is_not_a_pass(machine: Machine) -> None:
    assert "no test ran" in machine.check("kernels", status=1)


def test_a_peer_with_no_gpu_fails_the_step_and_our_times_are_kept(machine: Machine) -> None:
    report = machine.check("gemm", status=1)
    assert "sees no GPU" in report
    assert "| 4096,4096,4096 | f32 | 2.5 |" in report


def test_checking_no_link_and_timing_no_size_are_not_passes(machine: Machine) -> None:
    report = machine.check("links", "all-reduce", status=1)
    assert "no link between GPUs was checked" in report
    assert "no size was timed" in report


def test_several_gpus_need_nccl_beside_them_and_our_times_are_kept(machine: Machine) -> None:
    timed = {"event": "all_reduce", "bytes": 512, "algorithm": "auto", "median_ms": 0.004}
    lines = [*DOCTOR, timed, {"event": "summary", "transport": "peer"}]
    script = "\n".join(f"echo '{json.dumps(line)}'" for line in lines)
    machine.put("gradwire", script.replace('"gpus": 1', '"gpus": 4'))
    report = machine.check("all-reduce", status=1)
    assert "sees 0 GPUs, and needs 4" in report
    assert "| 512 | 4.0 |" in report
    assert "| 0.192 | none |" in report


def test_single_steps_share_a_report_until_the_build_changes(machine: Machine) -> None:
    machine.check("memcheck", status=1)
    assert "| memcheck | FAILED |" in machine.check("benches", status=0)
    machine.put("gradwire", f"{SAYS_DOCTOR}\n# Another build.")
    assert "| memcheck | not run |" in machine.check("benches", status=0)


def test_the_simulator_cannot_pass_for_a_gpu(machine: Machine) -> None:
    machine.put("gradwire", SAYS_DOCTOR.replace("Card", "Simulated card"))
    assert "use --rehearse" in machine.check("benches", status=1)


def test_missing_binaries_get_the_cure(machine: Machine) -> None:
    (machine.folder / "cases").unlink()
    assert "--prepare" in machine.check(status=1)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("echo 'error: rank 1 died' >&2; exit 0", "rank 0 ended with status 0"),
        ("echo 'error: something failed' >&2; exit 1", "and said: error: something failed"),
        ("exec /bin/sleep 60", "rank 0 had not ended after 5 s"),
    ],
)
def test_a_rank_that_ends_badly_fails_the_faults(machine: Machine, ending: str, words: str) -> None:
    trains = f"""echo '{{"event":"step"}}'; {ending}"""
    machine.put("gradwire", f'if [ "$1" = train ]; then {trains}; fi\n{SAYS_DOCTOR}')
    assert words in machine.check("faults", status=1)


def test_the_fused_update_is_set_beside_a_copy_even_with_no_peer(machine: Machine) -> None:
    assert "timed no copy" in machine.check("update", status=1)
    times = {"f32/linear_update/2x1024_to_65536": "2,000,000", "f32/copy/256_MiB": "500,000"}
    lines = [f"echo 'test {name} ... bench: {ns} ns/iter (+/- 6)'" for name, ns in times.items()]
    machine.put("benches", "\n".join(lines))
    report = machine.check("update", status=1)
    assert "sees no GPU" in report
    assert "| 2 rows, 1024 to 65536 | f32 | 2 | 805 | 75% |" in report


@pytest.mark.parametrize(("name", "status"), [("TERM", 143), ("HUP", 129)])
def test_a_signal_also_ends_the_steps_command(machine: Machine, name: str, status: int) -> None:
    pid = machine.folder / "pid"
    script = f"echo $$ >{pid}; /bin/sleep 1; kill -{name} $PPID; exec /bin/sleep 60"
    machine.put("benches", script)
    machine.check("benches", status=status)
    assert not Path("/proc", pid.read_text().strip()).exists()


def test_the_hopper_gemm_passes_only_if_it_was_tried(machine: Machine) -> None:
    assert "doctor did not try the kernel" in machine.check("hopper", status=1)
    machine.put("gradwire", SAYS_DOCTOR.replace("9.0", "8.0"))
    report = machine.check("hopper", "hopper-speed", status=0)
    assert report.count("| does not apply |") == 2


def test_the_hopper_gemm_is_timed_off_and_on_even_with_no_peer(machine: Machine) -> None:
    timed = 'echo "{\\"event\\":\\"summary\\",\\"median_ms\\":$((3 - GRADWIRE_HOPPER))}"'
    machine.put("gradwire", f"{SAYS_DOCTOR}\n{timed}")
    assert "| 4096,4096,4096 | 3 | 2 |" in machine.check("hopper-speed", status=1)


@pytest.mark.parametrize(("loss", "status"), [("1", 0), ("$GRADWIRE_GRAPHS", 1)])
def test_graphs_must_not_change_a_loss(machine: Machine, loss: str, status: int) -> None:
    step = f'echo "{{\\"event\\":\\"step\\",\\"loss\\":{loss},\\"ms\\":$((3 - GRADWIRE_GRAPHS))}}";'
    model = "if [ $1 = model ]; then echo 'input = [1]'; exit; fi"
    machine.put("gradwire", f"{model}\n{step * 3}\n{SAYS_DOCTOR}")
    words = "the losses differ" if status else "| resnet34, batch 32 | 3 | 2 | 1.50× |"
    assert words in machine.check("graphs", status=status)
