"""Plans that pin how each layer keeps in step, and models that try each way hard."""

import itertools
from dataclasses import replace
from typing import Any

import cases
from cases import FLATTEN, RELU, SIGMOID, adam, conv, leaky, linear, sgd, spec
from command import Gradwire, Layer, Run, trained_layers
from reference import Case, assert_matches

# The modes that the linear layers take in turn, and the least bucket that is scattered.
PLANS: dict[str, tuple[list[str], int | None]] = {
    "dense": (["dense"], None),
    "scattered": (["dense"], 0),
    "factors": (["factors"], None),
    "shard": (["shard"], None),
    "mixed": (["shard", "dense", "factors"], None),
    "mixed-scattered": (["dense", "factors", "shard"], 0),
}


def modes(case: Case, plan: str) -> dict[str, str]:
    turns, layers = itertools.cycle(PLANS[plan][0]), trained_layers(case.spec)
    return {name: next(turns) if kind == "linear" else "dense" for name, kind in layers.items()}


def planned(gradwire: Gradwire, case: Case, plan: str) -> dict[str, Any]:
    """The flag that pins one of `PLANS`."""
    return {"plan": gradwire.plan_file(modes(case, plan), scatter_from=PLANS[plan][1])}


def assert_plan_matches(gradwire: Gradwire, case: Case, plan: str, steps: int, **flags: Any) -> Run:
    """Holds a run to PyTorch's result, and to the plan that it was given."""
    run: Run = assert_matches(gradwire, case, steps, **planned(gradwire, case, plan), **flags)
    assert run.modes == modes(case, plan)
    return run


def uneven(model: dict[str, Any], settings: dict[str, Any]) -> Case:
    """Batches of 7, 7 and 2: uneven on 2, 3 and 5 ranks, and the last leaves some no sample."""
    return Case(model, settings, samples=16, batch=7, classes=model["loss"] != "mse")


# A shard is cut along its wider side, so widths that rise and fall give both cuts. These are prime.
def widening(activation: Layer) -> dict[str, Any]:
    """Cut by outputs, by inputs, and by outputs again. The activation comes last too."""
    layers = linear(29), activation, linear(7), activation, linear(11), activation
    return spec([13], "mse", *layers)


def narrowing(activation: Layer, *, bias: bool = True) -> dict[str, Any]:
    """Cut by inputs, by outputs, and by inputs again."""
    first, second, last = (linear(width, bias=bias) for width in (11, 23, 7))
    return spec([31], "cross_entropy", first, activation, second, activation, last)


def broad(samples: int, batch: int) -> Case:
    """Wide enough for slices of whole cache lines, and for threads to share a layer."""
    layers = linear(130), linear(701), SIGMOID, linear(150), leaky(0.9), linear(3)
    return Case(spec([650], "cross_entropy", *layers), sgd(0.2, momentum=0.5), samples, batch)


def square(side: int) -> Case:
    """Its first bucket has a little over side² elements."""
    layers = linear(side), leaky(0.9), linear(side), linear(2)
    return Case(spec([5], "cross_entropy", *layers), adam(1e-4, eps=1e-5), samples=3, batch=3)


MOMENTUM = sgd(0.2, momentum=0.9)
AFTER_CONVS = spec(
    [2, 5, 6],
    "cross_entropy",
    *[conv(3, 3), leaky(0.2), FLATTEN, linear(41), leaky(0.2), linear(9), RELU, linear(5)],
)

MODELS = {
    "leaky": uneven(widening(leaky(0.2)), adam(0.01)),
    "relu": uneven(widening(RELU), MOMENTUM),
    "sigmoid": uneven(widening(SIGMOID), sgd(3.0, momentum=0.5)),
    "negative-slope": uneven(widening(leaky(-0.5)), MOMENTUM),
    "narrowing": uneven(narrowing(leaky(-2)), sgd(0.02)),
    "no-bias": uneven(narrowing(leaky(0.2), bias=False), cases.adamw(0.01, weight_decay=0.5)),
    "after-convs": uneven(AFTER_CONVS, sgd(0.1, momentum=0.9, weight_decay=0.1)),
    # Some ranks get no slice, and one layer has two equal sides.
    "fewer-columns-than-ranks": uneven(
        spec([2], "mse", linear(3), leaky(0.5), linear(2), linear(2), SIGMOID, linear(1)), MOMENTUM
    ),
    "activations-apart": uneven(
        spec([9], "mse", leaky(-0.5), linear(14), leaky(0.3), SIGMOID, linear(3)), MOMENTUM
    ),
    "one-layer": uneven(spec([3, 4, 5], "bce", FLATTEN, linear(1), SIGMOID), sgd(0.1)),
    "one-sample": Case(AFTER_CONVS, sgd(0.05), samples=5, batch=1),
    "batch-past-the-data": Case(narrowing(RELU), sgd(0.3), samples=5, batch=8),
}

# From the few rows that one pass over the weights takes, to several blocks of a product.
ROWS = {batch: broad(samples=batch + batch // 3 + 1, batch=batch) for batch in (3, 19, 70, 601)}

OPTIMIZERS = {
    name: replace(MODELS["after-convs"], settings=settings)
    for name, settings in cases.OPTIMIZERS.items()
}
