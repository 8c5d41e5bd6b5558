"""`doctor` and `bench` on simulated GPUs. The cases themselves are run by `tests/cases.rs`."""

import pytest

from simulated import checked, launched, simulate

pytestmark = pytest.mark.cuda
CPU = ["cpu f32", "cpu bf16"]


def test_every_device_is_listed_and_checked_in_each_type_that_it_has() -> None:
    run = simulate("--gpus 2 --capability 7.5 --memory 1G", "doctor --only worked/slope")
    assert run.all("driver") == [{"event": "driver", "cuda": "13.0", "gpus": 2}]
    assert [(gpu["capability"], gpu["total_bytes"]) for gpu in run.all("gpu")] == [
        ("7.5", 1 << 30)
    ] * 2
    assert checked(run) == [*CPU, "cuda:0 f32", "cuda:0 f16", "cuda:1 f32", "cuda:1 f16"]


def test_flags_narrow_what_is_checked() -> None:
    run = simulate("--gpus 2", "doctor --device cuda:1 --dtype bf16 --only worked/slope")
    assert checked(run) == ["cuda:1 bf16"]


def test_a_mismatch_fails() -> None:
    """This GPU takes every launch, and computes nothing."""
    run = simulate("--launch-only", "doctor --only f32/gemm/tiles", status=1)
    cpu, gpu = run.all("check")
    assert not cpu["failures"]
    assert len(gpu["failures"]) == gpu["cases"] > 0
    assert "cases failed" in run.summary["message"]


@pytest.mark.parametrize(
    ("machine", "words"), [("--capability 7.0", "7.0"), ("--driver 11.8", "driver")]
)
def test_a_gpu_that_cannot_be_checked_is_not_a_pass(machine: str, words: str) -> None:
    run = simulate(machine, "doctor --only worked/slope", status=1)
    assert checked(run) == CPU
    assert "cuda:0 could not be checked" in run.summary["message"]
    assert words in run.all("unusable")[0]["message"]
    assert words in simulate(machine, "doctor --device cuda", status=2).summary["message"]


def test_a_machine_with_no_gpu_passes_on_its_cpu() -> None:
    assert checked(simulate("--gpus 0", "doctor --only worked/slope")) == CPU


@pytest.mark.parametrize(
    "command", ["doctor --dtype {}", "doctor --only {}/gemm", "bench gemm --shape 8,8,8 --dtype {}"]
)
@pytest.mark.parametrize("dtype", ["tf32", "bf16"])
def test_a_type_that_the_gpu_lacks_is_refused(command: str, dtype: str) -> None:
    run = simulate("--capability 7.5", command.format(dtype), status=2)
    assert f"{dtype} needs a GPU of compute capability 8.0" in run.summary["message"]


@pytest.mark.parametrize("dtype", ["f32", "tf32", "bf16"])
def test_bench_times_the_kernels_of_its_type(dtype: str, tmp_path) -> None:
    run = simulate(f"--report {tmp_path}", f"bench gemm --shape 64,128,256 --dtype {dtype}")
    summary = run.summary
    assert (summary["device"], summary["dtype"]) == ("cuda", dtype)
    assert summary["gflops"] * summary["median_ms"] * 1e6 == pytest.approx(2 * 64 * 128 * 256)
    assert f"gemm_{dtype}_kk_small" in launched(tmp_path)


def test_bench_says_how_much_memory_it_lacks() -> None:
    run = simulate("--memory 64M", "bench gemm --device cuda --shape 9000,1,9000", status=2)
    assert "free" in run.summary["message"]
