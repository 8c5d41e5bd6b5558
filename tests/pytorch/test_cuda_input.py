"""Choosing a GPU, and the errors that say why one cannot be used."""

import ctypes
import json
import re
from dataclasses import replace

import pytest

import cases
from command import Gradwire
from gpus import Gpus

pytestmark = pytest.mark.cuda

SMALL = {"model": "fashion", "steps": 0}


def failure(gradwire: Gradwire, status: int = 2, **flags: object) -> str:
    """The message of a training run that fails. Bad input must be refused before any work."""
    result = gradwire.attempt("train", **flags)
    assert result.returncode == status, result.stderr
    assert "the simulator saw" not in result.stderr, result.stderr
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert status != 2 or len(events) == 1
    assert events[-1]["message"] in result.stderr
    return events[-1]["message"]


def byte_counts(message: str) -> list[int]:
    return [int(count) for count in re.findall(r"\((\d+) bytes\)", message)]


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@pytest.mark.skipif(has_driver(), reason="this machine's driver cannot be hidden")
def test_without_a_driver(gradwire: Gradwire) -> None:
    message = failure(gradwire, **SMALL, device="cuda")
    assert "driver" in message
    assert "--device cpu" in message
    result = replace(gradwire, device=None).attempt("train", **SMALL)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("simulator", "flags", "words"),
    [
        ({"gpus": 0}, {}, ["GPU", "--device cpu"]),
        ({"driver": 11.8}, {}, ["driver", "11.8", "--device cpu"]),
        ({"capability": 7.0}, {}, ["7.0", "7.5", "--device cpu"]),
        ({"capability": 7.5}, {"dtype": "bf16"}, ["bf16", "8.0", "f32"]),
        ({"capability": 7.5}, {"dtype": "tf32"}, ["tf32", "8.0", "f32"]),
        ({"gpus": 2}, {"device": "cuda:2"}, ["2", "--device cpu"]),
        ({"gpus": 2}, {"ranks": 3}, ["3 ranks", "--ranks 2"]),
        ({"gpus": 2}, {"ranks": 2, "device": "cuda:1"}, ["2 ranks", "--ranks 1"]),
        ({}, {"ranks": 2, "device": "auto"}, ["2 ranks", "--ranks 1", "--device cpu"]),
    ],
)
def test_a_gpu_that_will_not_do(
    gpus: Gpus, simulator: dict[str, object], flags: dict[str, object], words: list[str]
) -> None:
    message = failure(gpus.simulated(**simulator), **SMALL, **flags)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("simulator", "device", "warns"),
    [
        ({}, "cuda", False),
        ({"gpus": 0}, "cpu", False),
        ({"driver": 11.8}, "cpu", True),
        ({"capability": 7.0}, "cpu", True),
    ],
)
def test_the_default_is_a_gpu_that_works(
    gpus: Gpus, simulator: dict[str, object], device: str, warns: bool
) -> None:
    result = replace(gpus.simulated(**simulator), device=None).attempt("train", **SMALL)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[0])["device"] == device
    assert ("warning: running on the CPU" in result.stderr) == warns


def test_a_device_number_chooses_the_gpu(gpus: Gpus) -> None:
    flags = cases.SINGLE["mse"].flags(gpus.gradwire)
    trace = gpus.trace({"gpus": 3}, "train", **flags, steps=1, device="cuda:2")
    assert {call["device"] for call in trace.calls if call["event"] == "launch"} == {2}


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({}, 'layer "classifier.0"'),
        ({"model": "fashion", "batch": 1024, "dtype": "bf16"}, "lower --batch"),
    ],
)
def test_too_little_memory(gpus: Gpus, flags: dict[str, object], cure: str) -> None:
    limit = 32 << 20
    message = failure(gpus.simulated(memory=limit), **flags)
    needed, free = byte_counts(message)
    assert free <= limit < needed
    assert "GPU memory" in message
    assert cure in message


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_memory_that_is_asked_for_is_what_is_used(gpus: Gpus, precision: str) -> None:
    flags = {"model": "fashion", "batch": 1000, "dtype": precision, "steps": 3}
    limit = 24 << 20
    needed, free = byte_counts(failure(gpus.simulated(memory=limit), **flags))
    calls = gpus.trace({"launch_only": True}, "train", **flags).calls
    used = sum(call["bytes"] for call in calls if call.get("memory") == "device")
    # What the kernels keep for themselves is taken before the check.
    assert used == pytest.approx(needed + limit - free, rel=1e-4)


def test_the_memory_that_is_free_leaves_out_the_transports(gpus: Gpus) -> None:
    gradwire = gpus.simulated(gpus=2, memory=128 << 20)
    (_, alone), (_, on_host), (_, with_inbox) = (
        byte_counts(failure(gradwire, **flags))
        for flags in ({}, {"ranks": 2, "transport": "shm"}, {"ranks": 2, "transport": "peer"})
    )
    assert alone >= on_host > with_inbox + (1 << 20)


def test_a_batch_past_what_the_kernels_can_index(gpus: Gpus) -> None:
    gradwire = gpus.simulated(memory="80G", launch_only=True)
    message = failure(gradwire, dtype="bf16", batch=512)
    assert 'layer "features.0"' in message
    assert "at most 511 samples" in message


@pytest.mark.parametrize(("steps", "ranks"), [(2, 1), (6, 1), (6, 2)])
def test_a_loss_that_is_not_finite_saves_nothing(gpus: Gpus, steps: int, ranks: int) -> None:
    """The loss is read a step late, and here it goes wrong at the last step or in mid-run."""
    case = replace(cases.SINGLE["mse"], settings=cases.sgd(1e30))
    path = gpus.gradwire.folder / "weights.safetensors"
    path.write_text("the old weights")
    gradwire = gpus.any() if ranks == 1 else gpus.simulated(gpus=ranks)
    message = failure(gradwire, 1, **case.flags(gradwire), steps=steps, save=path, ranks=ranks)
    assert "the loss at step 2" in message
    assert path.read_text() == "the old weights"
