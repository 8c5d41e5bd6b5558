"""Weights pass between gradwire and PyTorch, and start out alike."""

import math

import pytest
import torch
from torch import nn

import cases
from cases import FLATTEN, RELU, conv, linear
from reference import Case


def test_saved_weights_load_strictly_into_a_sequential(gradwire):
    spec = cases.classifier(conv(6, [2, 3], groups=3, bias=False), RELU)
    module = nn.Sequential(
        nn.Conv2d(3, 6, (2, 3), groups=3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(432, 5)
    )
    _, weights = gradwire.train(model=gradwire.model_file(spec), steps=2)
    module.load_state_dict(weights, strict=True)
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}


def test_saved_weights_load_strictly_into_named_modules(gradwire):
    widths = [3, 4, 4, 8, 8, 16, 16, 32, 32]
    features = [nn.Conv2d(widths[i], widths[i + 1], 3, 1 + i % 2, 1) for i in range(8)]
    head = [nn.Linear(128, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)]
    parts = {"features": nn.Sequential(*features), "classifier": nn.Sequential(*head)}
    model = gradwire.model_file(cases.discriminator(shrink=16, side=32))
    _, weights = gradwire.train(model=model, steps=2, ranks=2)
    assert nn.ModuleDict(parts).load_state_dict(weights, strict=True) == ([], [])


@pytest.mark.parametrize(
    ("prefix", "dtype"),
    [
        ("", torch.float32),
        ("module.", torch.float32),
        ("_orig_mod.", torch.float32),
        ("_orig_mod.module.", torch.float32),
        ("module._orig_mod.", torch.float32),
        ("", torch.float16),
        ("", torch.bfloat16),
        ("", torch.float64),
    ],
)
def test_pytorchs_weights_load_exactly(gradwire, prefix, dtype):
    state = Case(cases.CONVNET).model(dtype).tensors()
    init = gradwire.tensor_file("init", {prefix + name: tensor for name, tensor in state.items()})
    _, weights = gradwire.train(model=gradwire.model_file(cases.CONVNET), init=init, steps=0)
    expected = {name: tensor.float() for name, tensor in state.items()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


# Every tensor has hundreds of values, and each layer's fan-in differs from its fan-out.
BROAD = cases.spec(
    [12, 3, 5], "mse", conv(600, [3, 5], groups=3), FLATTEN, linear(300), linear(900)
)


def test_initial_weights_have_pytorchs_distribution(gradwire):
    _, weights = gradwire.train(model=gradwire.model_file(BROAD), steps=0)
    for name, tensor in Case(BROAD).model().tensors().items():
        ours, theirs = weights[name].flatten(), tensor.flatten().sort().values
        assert ours.abs().max().item() == pytest.approx(theirs.abs().max().item(), rel=0.03), name

        # Kolmogorov and Smirnov's test, which a true match fails once in a million.
        count = len(ours)
        gaps = torch.searchsorted(theirs, ours.sort().values) - torch.arange(count)
        assert gaps.abs().max() / count < math.sqrt(math.log(2e6) / count), name
        neighbours = torch.corrcoef(torch.stack([ours[:-1], ours[1:]]))[0, 1]
        assert neighbours.abs() < 5 / math.sqrt(count), name


def test_initial_weights_depend_on_the_seed_and_the_layer_alone(gradwire):
    model = gradwire.model_file(cases.spec([30], "mse", linear(30), linear(30)))
    _, default = gradwire.train(model=model, steps=0)
    _, same = gradwire.train(model=model, steps=0, seed=0, ranks=3)
    _, other = gradwire.train(model=model, steps=0, seed=1)
    torch.testing.assert_close(same, default, rtol=0, atol=0)
    assert (other["0.weight"] != default["0.weight"]).all()
    assert (default["1.weight"] != default["0.weight"]).all()
