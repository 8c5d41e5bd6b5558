"""CIFAR-10's two formats, against what Python's own pickle makes of them."""

import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from cases import FLATTEN, linear, spec
from command import ROOT, Gradwire

Batch = dict[Any, Any]

INPUT = [3, 32, 32]
STEMS = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]


def export(fashion: Path, folder: Path, form: str, limit: int, *more: str) -> Path:
    flags = ["--source", fashion, "--format", form, "--limit", str(limit), *more]
    subprocess.run([sys.executable, ROOT / "scripts/export-fashion", folder, *flags], check=True)
    return folder


@pytest.fixture(scope="module")
def original(fashion: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Pickles in Python 2's opcodes."""
    return export(fashion, tmp_path_factory.mktemp("cifar"), "cifar-py", 3) / "cifar-10-batches-py"


def load(path: Path, encoding: str = "latin1") -> Batch:
    return pickle.loads(path.read_bytes(), encoding=encoding)


def assert_reads_as(gradwire: Gradwire, folder: Path, original: Path) -> None:
    """The folder trains as the original's arrays do, and gives their test pixels."""
    batches = [load(original / stem) for stem in STEMS]
    x = [torch.tensor(batch["data"]).view(-1, *INPUT) / 255 for batch in batches]
    y = [torch.tensor(batch["labels"]) for batch in batches]
    data = gradwire.tensor_file("train", {"x": torch.cat(x[:-1]), "y": torch.cat(y[:-1])})
    held_out = gradwire.tensor_file("test", {"x": x[-1], "y": y[-1]})

    model = gradwire.model_file(spec(INPUT, "cross_entropy", FLATTEN, linear(10)))
    run, weights = gradwire.train(model=model, data=folder, batch=8)
    expected_run, expected = gradwire.train(model=model, data=data, eval=held_out, batch=8)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert run.summary["eval"] == expected_run.summary["eval"]

    model = gradwire.model_file(spec(INPUT, "mse", FLATTEN))
    pixels = gradwire.predict(model=model, init=gradwire.tensor_file("none", {}), data=folder)
    assert pixels.equal(x[-1].flatten(1))


def test_python_2_pickles(gradwire: Gradwire, original: Path) -> None:
    assert_reads_as(gradwire, original.parent, original)


def test_binary_records(gradwire: Gradwire, original: Path, fashion: Path) -> None:
    assert_reads_as(gradwire, export(fashion, gradwire.folder / "bin", "cifar-bin", 3), original)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("encoding", ["latin1", "bytes"])
def test_pickles_that_python_3_saved_again(
    gradwire: Gradwire, original: Path, protocol: int, encoding: str
) -> None:
    folder = shutil.copytree(original, gradwire.folder / "saved")
    for path in folder.iterdir():
        path.write_bytes(pickle.dumps(load(path, encoding), protocol))
    assert_reads_as(gradwire, folder, original)


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrays_and_labels_in_other_forms(
    gradwire: Gradwire, original: Path, protocol: int
) -> None:
    """Each file has its own."""
    folder = shutil.copytree(original, gradwire.folder / "saved")
    changes: list[Callable[[Batch], Batch]] = [
        lambda it: {"labels": np.array(it["labels"], ">i2")},
        lambda it: {"labels": list(np.array(it["labels"]))},
        lambda it: {"labels": tuple(it["labels"]), "more": [b"", 0.5, None, -(2**40), "é"]},
        lambda it: {"data": it["data"].reshape(-1, *INPUT)},
        lambda it: {"data": np.asfortranarray(it["data"].reshape(-1, *INPUT))},
        lambda it: {"data": np.asfortranarray(it["data"])},
    ]
    for stem, change in zip(STEMS, changes, strict=True):
        batch = load(folder / stem)
        (folder / stem).write_bytes(pickle.dumps(batch | change(batch), protocol))
    assert_reads_as(gradwire, folder, original)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": np.zeros((6, 32, 32, 3), np.uint8)}, "planes of red, green and blue"),
        ({"data": np.zeros((6, 3072), np.float32)}, "save it as uint8"),
        ({"labels": [0] * 5}, "5 of them, for 6 samples"),
        ({"labels": [-1] * 6}, "label -1 of sample 0"),
        ({"path": Path("a")}, "never executed"),
    ],
)
def test_other_pickles_are_refused(
    gradwire: Gradwire, original: Path, change: Batch, message: str
) -> None:
    path = shutil.copytree(original, gradwire.folder / "saved") / "data_batch_4"
    path.write_bytes(pickle.dumps(load(path) | change))
    model = gradwire.model_file(spec(INPUT, "cross_entropy", FLATTEN, linear(10)))
    result = gradwire.attempt("train", model=model, data=path.parent)
    assert result.returncode == 2
    assert "data_batch_4: " in result.stderr
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cifar-bin", "cifar-py"])
def test_resnet18_learns_fashion(gradwire: Gradwire, fashion: Path, form: str) -> None:
    """With its own augmentation and optimizer, on four classes, so chance is 25%."""
    classes = ["--classes", "trouser", "pullover", "sneaker", "bag"]
    data = export(fashion, gradwire.folder / "data", form, 40, *classes)
    run = gradwire.run("train", model="resnet18", data=data, batch=10, steps=64, lr=0.003)
    assert run.summary["eval"]["accuracy"] > 0.8
