"""One model under gradwire's wrapper, and its copy under PyTorch's over gloo."""

import copy
import functools
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn

import gradwire.torch as gw
from gradwire.torch._gradient import LazyGradient

# gpu-check runs the same cases on GPUs.
DEVICE = torch.device(os.environ.get("GRADWIRE_TEST_DEVICE", "cpu"))
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5}


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def rank():
    return dist.get_rank()


def inputs(seed, *shape, dtype=torch.float32):
    """They differ between ranks."""
    generator = torch.Generator().manual_seed(1000 * seed + rank())
    return torch.randn(shape, generator=generator, dtype=dtype).to(DEVICE)


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def assert_close(actual, expected, tolerance, what):
    assert (actual is None) == (expected is None), what
    if expected is not None:
        # A clone leaves factors as they are.
        actual, expected = actual.detach().clone().to_dense(), expected.detach().to_dense()
        error = (actual - expected).double().norm() / expected.double().norm().clamp(min=1e-30)
        assert error <= tolerance, f"{what} is off by {error:.1e}"


def assert_same_on_all_ranks(tensor, what):
    own = tensor.detach().clone().to_dense().cpu().contiguous()
    first = own.clone()
    dist.broadcast(first, 0, group=gloo())
    assert torch.equal(own, first), f"{what} differs between ranks"


def is_factors(parameter):
    return isinstance(parameter.grad, LazyGradient) and parameter.grad.factors() is not None


def choices(model):
    return {entry["layer"]: entry["sync"] for entry in model.plan}


class Twins:
    def __init__(self, module, dtype=torch.float32, *, fused=True, sync="factors", **options):
        self.dtype, self.tolerance = dtype, TOLERANCES[dtype]
        module = module.to(DEVICE, dtype)
        self.theirs = nn.parallel.DistributedDataParallel(
            copy.deepcopy(module), process_group=gloo(), **options
        )
        self.ours = gw.DistributedDataParallel(module, sync=sync, **options)
        # With a large eps, a gradient that is next to nothing does not magnify its rounding.
        settings = {"lr": 1e-2, "eps": 1e-3}
        self.optimizers = {
            self.theirs: torch.optim.Adam(self.theirs.parameters(), **settings),
            self.ours: (gw.Adam if fused else torch.optim.Adam)(module.parameters(), **settings),
        }

    def x(self, seed, *shape):
        return inputs(seed, *shape, dtype=self.dtype)

    def pairs(self):
        ours = self.ours.named_parameters()
        return [(*it, twin) for it, twin in zip(ours, self.theirs.parameters(), strict=True)]

    def train(self, backward, steps=3, *, factored=None, set_to_none=True):
        """`backward(model, step)` makes gradients, which are factors in the layers `factored`."""
        for step in range(steps):
            for model, optimizer in self.optimizers.items():
                optimizer.zero_grad(set_to_none)
                backward(model, step)
            for name, ours, theirs in self.pairs():
                assert_close(ours.grad, theirs.grad, self.tolerance, f"step {step}: d{name}")
            for optimizer in self.optimizers.values():
                optimizer.step()
            if factored is not None:
                self.assert_factored(factored)
            for name, ours, theirs in self.pairs():
                assert_close(ours, theirs, self.tolerance, f"step {step}: {name}")
                assert_same_on_all_ranks(ours, name)

    def assert_factored(self, layers):
        factored = [name for name, sync in choices(self.ours).items() if sync == "factors"]
        assert factored == layers, self.ours.plan
        is_fused = isinstance(self.optimizers[self.ours], gw.Adam) and self.dtype == torch.float32
        for name in layers:
            weight = self.ours.module.get_submodule(name).weight
            assert is_factors(weight) if is_fused else type(weight.grad) is torch.Tensor, name


def variants(make, **options):
    """In f64, which is strict, and in f32 with each kind of optimizer."""
    for dtype, fused in [(torch.float64, False), (torch.float32, False), (torch.float32, True)]:
        torch.manual_seed(1)
        yield Twins(make(), dtype, fused=fused, **options)
