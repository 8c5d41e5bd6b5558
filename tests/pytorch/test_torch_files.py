"""A file of `torch.save`'s is refused with a line of Python, which must convert it."""

import json
from collections.abc import Callable
from contextlib import chdir

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor

from cases import linear, spec
from command import Gradwire

MODEL = spec([4], "mse", linear(4), linear(4))
# Its bytes need not be UTF-8, and the last accent is a character of its own.
ODD_NAME = 'it\'s "a"\\n\t{é}\udcff cafe\u0301'


def convert(gradwire: Gradwire, **flags: object) -> None:
    result = gradwire.attempt("train", model=gradwire.model_file(MODEL), **flags)
    assert result.returncode == 2
    _, line = json.loads(result.stdout.splitlines()[-1])["message"].split("in Python: ")
    with chdir(gradwire.folder):
        exec(line, {})


def as_kuangliu(state: dict[str, Tensor]) -> object:
    return {"net": {f"module.{name}": it for name, it in state.items()}, "acc": 9.5, "epoch": 3}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [("a.pt", dict), ("ckpt.pth", as_kuangliu), (ODD_NAME, lambda it: {"state_dict": it})],
    ids=["plain", "kuangliu", "odd name"],
)
def test_weights(
    gradwire: Gradwire, is_zip: bool, name: str, wrap: Callable[[dict[str, Tensor]], object]
) -> None:
    """safetensors refuses tensors that share memory or are not contiguous."""
    weight, bias = torch.randn(4, 4), torch.randn(4)
    state = {"0.weight": weight, "0.bias": bias, "1.weight": weight.T, "1.bias": bias}
    with (gradwire.folder / name).open("wb") as file:
        torch.save(wrap(state), file, _use_new_zipfile_serialization=is_zip)
    convert(gradwire, init=name)
    flags = {"model": gradwire.model_file(MODEL), "init": "weights.safetensors", "steps": 0}
    torch.testing.assert_close(gradwire.train(**flags)[1], state, rtol=0, atol=0)


def test_a_state_dict_is_found_under_any_key_or_missed_aloud(gradwire: Gradwire) -> None:
    saved = {"optimizer": {"state": {}}, "weights": {"w": torch.ones(1)}, "epoch": 1}
    torch.save(saved, gradwire.folder / "a.pt")
    convert(gradwire, init="a.pt")
    assert load_file(gradwire.folder / "weights.safetensors").keys() == {"w"}
    torch.save({"deeper": saved}, gradwire.folder / "a.pt")
    with pytest.raises(AssertionError, match="found no tensors"):
        convert(gradwire, init="a.pt")


def test_labels_may_come_before_their_samples(gradwire: Gradwire) -> None:
    x, y = torch.randn(5, 4), torch.arange(5)
    torch.save({"labels": y, "images": x}, gradwire.folder / "data.pt")
    convert(gradwire, data="data.pt")
    torch.testing.assert_close(load_file(gradwire.folder / "data.safetensors"), {"x": x, "y": y})


def test_the_line_overwrites_nothing(gradwire: Gradwire) -> None:
    torch.save({"w": torch.ones(1)}, gradwire.folder / "a.pt")
    (gradwire.folder / "weights.safetensors").write_text("mine")
    convert(gradwire, init="a.pt")
    assert (gradwire.folder / "weights.safetensors").read_text() == "mine"
    assert load_file(gradwire.folder / "weights-2.safetensors").keys() == {"w"}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x, y),
        lambda x, y: [x, y.tolist()],
        lambda x, y: {"y": y, "x": x},
        lambda x, y: {"images": x, "labels": y},
    ],
)
def test_data(gradwire: Gradwire, wrap: Callable[[Tensor, Tensor], object]) -> None:
    x, y = torch.randn(2, 5, 4)
    torch.save(wrap(x, y), gradwire.folder / "data.pt")
    convert(gradwire, data="data.pt")
    torch.testing.assert_close(load_file(gradwire.folder / "data.safetensors"), {"x": x, "y": y})
