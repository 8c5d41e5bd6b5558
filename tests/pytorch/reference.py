"""Training in PyTorch, and what it means to match it.

A run matches when, from the same state as an f64 run, each step's loss and the change in each
tensor agree to `BOUND` in relative L2. In tf32 and bf16 the f64 run rounds its operands as the
command does, and the bound is `ROUNDED_BOUND`. Batch norm can leave a tensor no true gradient, as
it does a bias before it. Such a tensor has no change to compare with, and must only stay put.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import rounding
from command import Gradwire, Run
from torch_model import Model

BOUND = 1e-3
ROUNDED_BOUND = 1e-2
# A smaller change in f64 is the rounding of a gradient that is truly 0.
NO_CHANGE = 1e-10

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


@dataclass(frozen=True)
class Case:
    """A model, its data and how to train it. Samples are taken in file order."""

    spec: dict
    # `optimizer` and its settings, which the flags and PyTorch name alike.
    settings: dict = field(default_factory=lambda: {"optimizer": "sgd", "lr": 0.1})
    samples: int = 12
    batch: int = 4
    # Whether `y` is `[N]` class numbers, and not `[N, outputs]` targets.
    classes: bool = True
    # As `--dtype` spells it.
    precision: str = "f32"
    # `--accumulate`, which matters to the result only through batch norm.
    parts: int | None = None
    data_seed: int = 2

    @property
    def bound(self):
        return BOUND if self.precision == "f32" else ROUNDED_BOUND

    def model(self, dtype=torch.float32):
        """The module at its initial weights, which are f32 values in any type."""
        torch.manual_seed(1)
        return unsettle(Model(self.spec)).to(dtype)

    def data(self, seed=None):
        outputs = self.model().outputs
        torch.manual_seed(self.data_seed if seed is None else seed)
        x = torch.randn(self.samples, *self.spec["input"])
        if self.classes:
            return {"x": x, "y": torch.randint(max(2, outputs), (self.samples,))}
        y = torch.rand(self.samples, outputs)
        if self.spec["loss"] == "cross_entropy":
            y /= y.sum(dim=1, keepdim=True)
        return {"x": x, "y": y}

    def flags(self, gradwire):
        """Writes the case's files, and gives the flags that train it."""
        return (
            self.settings
            | {
                "model": gradwire.model_file(self.spec),
                "init": gradwire.tensor_file("init", self.model().tensors()),
                "data": gradwire.tensor_file("data", self.data()),
                "batch": self.batch,
                "no_shuffle": True,
                "dtype": self.precision,
            }
            | ({"accumulate": self.parts} if self.parts else {})
        )

    def seeded_flags(self, gradwire: Gradwire) -> dict[str, Any]:
        """The same, with the command's own initial weights and order of samples."""
        return self.flags(gradwire) | {"init": None, "no_shuffle": None, "seed": 7}

    def train(self, steps, dtype=torch.float64):
        """PyTorch's loss before each update, and its trained module."""
        model, data = self.model(dtype), self.data()
        settings = dict(self.settings)
        optimizer = OPTIMIZERS[settings.pop("optimizer")](model.parameters(), **settings)
        epoch = zip(data["x"].split(self.batch), data["y"].split(self.batch), strict=True)
        losses = []
        for x, y in itertools.islice(itertools.cycle(epoch), steps):
            optimizer.zero_grad()
            losses.append(0.0)
            for rows in torch.arange(len(x)).tensor_split(min(self.parts or 1, len(x))):
                output = rounding.forward(model, x[rows].to(dtype), self.precision)
                loss = model.loss(output, y[rows]) * (len(rows) / len(x))
                loss.backward()
                losses[-1] += loss.item()
            optimizer.step()
        optimizer.zero_grad()
        return losses, model


def unsettle(model: Model) -> Model:
    """Moves batch norm's tensors off their zeros and ones, which could hide a fault."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.uniform_(tensor, -0.5, 0.5)
            layer.num_batches_tracked += 5
    return model


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    assert expected.norm() > 0
    return ((actual.double() - expected).norm() / expected.norm()).item()


def errors(case, steps, losses, weights, trained=None):
    """How far each loss, and the change in each tensor, is from PyTorch's in f64.

    `trained` is `case.train(steps)`, where that is too slow to repeat."""
    expected_losses, model = trained or case.train(steps)
    initial, expected = case.model(torch.float64).tensors(), model.tensors()
    assert weights.keys() == expected.keys()
    found = {}
    for step, (loss, right) in enumerate(zip(losses, expected_losses, strict=True), start=1):
        found[f"loss {step}"] = abs(loss - right) / abs(right)
    has_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    for name, start in initial.items():
        assert weights[name].shape == start.shape
        change, right = weights[name] - start, expected[name] - start
        if not start.is_floating_point():
            assert (change.dtype, change) == (right.dtype, right), name
        elif has_norm and right.norm() < NO_CHANGE:
            found[name] = change.norm().item()
        else:
            found[name] = relative_error(change, right)
    return found


def assert_within(bound, found):
    # Written so that NaN fails.
    outside = {name: error for name, error in found.items() if not error <= bound}
    assert not outside


def assert_matches(gradwire, case, steps, **flags):
    """Trains `case` with the command, holds it to PyTorch's result, and returns the run."""
    run, weights = gradwire.train(**case.flags(gradwire), steps=steps, **flags)
    assert [event["step"] for event in run.all("step")] == list(range(1, steps + 1))
    assert_within(case.bound, errors(case, steps, run.losses, weights))
    return run


def assert_evaluations_match(case: Case, run: Run, held_out: dict[str, Tensor]) -> None:
    """For a model with an output for each class."""
    assert run.all("eval")
    for event in run.all("eval"):
        _, model = case.train(event["step"])
        output = model.eval()(held_out["x"].double())
        right = output.argmax(dim=1) == held_out["y"]
        assert event["loss"] == pytest.approx(model.loss(output, held_out["y"]).item(), case.bound)
        assert event["accuracy"] == pytest.approx(right.double().mean().item())


def assert_same_bits(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        ours, theirs = (it.flatten().view(torch.int32) for it in (actual[name], tensor))
        assert torch.equal(ours, theirs), name


def assert_rounding_is_small(case, steps):
    """PyTorch's own f32 run is well inside the bound, so a miss is a fault and not rounding."""
    losses, model = case.train(steps, torch.float32)
    # A sum's last bit can tip the rounding of an operand, and later layers spread that difference.
    margin = 10 if case.precision == "f32" else 2
    assert_within(case.bound / margin, errors(case, steps, losses, model.tensors()))
