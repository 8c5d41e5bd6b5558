"""scripts/simulate, and the stand-in driver as a C program sees it."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from simulation import SIMULATE, output, program, simulate

DESCRIBE = """
    start()
    name = create_string_buffer(64)
    cuda.cuDeviceGetName(name, 64, 0)
    facts = [made("cuDeviceGetCount"), made("cuDriverGetVersion"), made("cuDeviceTotalMem_v2", 0)]
    facts += [made("cuDeviceGetAttribute", number, 0) for number in (16, 75, 76)]
    print(name.value.decode(), *(fact.value or 0 for fact in facts))
"""
DEFAULTS = f"Simulated GPU (sm_80) 1 13000 {16 << 30} 108 8 0"


def test_flags_describe_the_machine() -> None:
    flags = "--gpus 3 --capability 7.5 --memory 64M --driver 12.4 --multiprocessors 2"
    described = output(program(DESCRIBE, *flags.split()))
    assert described == f"Simulated GPU (sm_75) 3 12040 {64 << 20} 2 7 5"
    assert output(program("print(cuda.cuInit(0))", "--gpus", "0")) == "100"


def test_another_driver_and_an_enclosing_simulation_are_hidden(tmp_path: Path) -> None:
    (tmp_path / "libcuda.so.1").write_text("loading this would fail")
    result = program(DESCRIBE, LD_LIBRARY_PATH=str(tmp_path), GRADWIRE_SIM_CAPABILITY="7.5")
    assert output(result) == DEFAULTS


def test_a_kernel_runs_and_is_reported(tmp_path: Path) -> None:
    source = "start(); at = allocate(4); print(store(42, at), download(at))"
    assert output(program(source, "--report", str(tmp_path / "new"))) == "0 42"
    [report] = (tmp_path / "new").iterdir()
    records = [json.loads(line) for line in report.read_text().splitlines()]
    events = [record["event"] for record in records]
    assert events == ["allocate", "launch", "copy", "run", "wait", "calls"]
    assert records[3]["totals"]["global_stores"] == {"requests": 1, "cost": 1, "least": 1}
    assert records[4]["call"] == "cuMemcpyDtoH"
    assert records[5]["counts"]["cuLaunchKernel"] == 1


def test_launch_only_runs_nothing_but_checks_limits() -> None:
    source = "start(); at = allocate(8 << 30); print(store(1, 0), store(42, at), download(at))"
    assert output(program(source, "--launch-only")) == "0 0 0"
    result = program("start(); store(1, 0, threads=1025)", "--launch-only")
    assert result.returncode == 1
    assert "launch beyond the limits in kernel store" in result.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("start(); store(1, allocate(4) + 4); cuda.cuCtxSynchronize()", "in kernel store, block"),
        # Nobody waits for these two launches.
        ("start(); store(1, allocate(4) + 4)", "out-of-bounds access in kernel store"),
        ("start(); store(1, 0); cuda.cuDevicePrimaryCtxRelease_v2(0)", "out-of-bounds"),
        ("start(); cuda.cuStreamSynchronize(99)", "cuStreamSynchronize: 0x63 is not a live"),
        ("start(); cuda.cuMemGetInfo_v2(None, None)", "the pointer for the result is null"),
        ("start(); cuda.cuModuleLoadData(byref(c_void_p()), None)", "a pointer is null"),
        ("start(); cuda.cuStreamCreate(byref(c_void_p()), 8)", "does not implement the flags 0x8"),
        ("cuda.cuInit(0); cuda.cuCtxSetCurrent(7)", "0x7 is not a context"),
        (
            "from threading import Thread; start(); Thread(target=cuda.cuCtxSynchronize).start()",
            "this thread has no context",
        ),
        ("import os; os.environ['GRADWIRE_SIM_GPUS'] = 'two'; cuda.cuInit(0)", "from 0 to 64"),
    ],
)
def test_a_swallowed_fault_fails_the_run(source: str, message: str) -> None:
    result = program(source + "; print('fine')")
    assert (result.returncode, result.stdout) == (1, "fine\n")
    # Once as it happens, and once from the script.
    assert result.stderr.count(message) == 2


def test_refusals_are_not_faults() -> None:
    source = """
        out, name = byref(c_void_p()), c_char_p()
        print(cuda.cuDeviceGetCount(out), cuda.cuInit(0), cuda.cuCtxGetDevice(out))
        start()
        print(cuda.cuDeviceGet(out, 1), cuda.cuMemAlloc_v2(out, c_size_t(1 << 40)))
        print(cuda.cuGetErrorName(2, byref(name)), name.value.decode())
        print(cuda.cuGetErrorString(12345, byref(name)), name.value)
    """
    assert output(program(source)) == "3 0 201\n101 2\n0 CUDA_ERROR_OUT_OF_MEMORY\n1 None"


def test_contexts_form_a_stack() -> None:
    source = """
        second, first = start(1), start(0)
        cuda.cuCtxPushCurrent_v2(second)
        print(made("cuCtxGetDevice").value, made("cuCtxPopCurrent_v2").value == second.value)
        print(made("cuCtxGetCurrent").value == first.value)
        cuda.cuCtxSetCurrent(None)
        print(made("cuCtxGetCurrent").value)
    """
    assert output(program(source, "--gpus", "2")) == "1 True\nTrue\nNone"


def test_status_and_signals_pass_through() -> None:
    assert simulate("sh", "-c", "exit 7").returncode == 7
    command = [*SIMULATE, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        assert child.stdout.readline() == "ready\n"
        child.terminate()
        assert child.wait() == 128 + signal.SIGTERM


def test_the_checkouts_cuda_binary_is_found(tmp_path: Path) -> None:
    variables = {"CARGO_TARGET_DIR": str(tmp_path), "PATH": str(tmp_path)}
    missing = simulate("gradwire", **variables)
    assert missing.returncode == 127
    assert "cargo build --features cuda" in missing.stderr
    for profile, tail in [("release", bytes.fromhex("50ed55ba01001000")), ("debug", b"")]:
        binary = tmp_path / profile / "gradwire"
        binary.parent.mkdir()
        binary.write_bytes(f'#!{shutil.which("sh")}\necho {profile} "$1"; exit\n'.encode() + tail)
        binary.chmod(0o755)
    assert output(simulate("gradwire", "--gpus", **variables)) == "release --gpus"


@pytest.mark.parametrize(
    "arguments",
    [
        *("", "--gpus -1 true", "--capability 6.1 true", "--memory lots true", "--driver 580 true"),
        *("--peer off true", "--delays -1 true", "--register off true"),
    ],
)
def test_bad_usage_is_refused(arguments: str) -> None:
    result = simulate(*arguments.split())
    assert result.returncode == 2
    assert "scripts/simulate: error:" in result.stderr


def test_nccl_is_the_test_one_or_the_callers_or_none(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delenv("GRADWIRE_NCCL", raising=False)
    (library := tmp_path.resolve() / "nccl.so").touch()
    monkeypatch.setenv("GRADWIRE_SIM_NCCL_LIBRARY", str(library))
    show = ["printenv", "GRADWIRE_NCCL"]
    assert output(simulate(*show)) == output(simulate("--nccl", *SIMULATE, *show)) == "none"
    assert output(simulate(*SIMULATE, "--nccl", *show)) == str(library)
    assert output(simulate(*show, GRADWIRE_NCCL="mine")) == "mine"


def test_a_missing_library_is_named(tmp_path: Path) -> None:
    result = simulate("true", GRADWIRE_SIM_LIBRARY=str(tmp_path / "absent.so"))
    assert result.returncode == 1
    assert "absent.so is missing; build it with" in result.stderr
