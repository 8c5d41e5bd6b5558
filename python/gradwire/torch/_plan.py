"""Choosing between a dense gradient and its factors, and saying why."""

import bisect
import functools
from typing import Literal, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _abi
from .._library import Handle
from ._figures import Figures, figures_of
from ._kernels import is_plain
from ._linear import take_over
from ._route import Route

Sync = Literal["auto", "dense", "factors"]

# What factors cost a layer in each step, in Python, beyond the planner's kernels.
PYTHON_SECONDS = 200e-6
# A smaller gradient is sent and applied in less than that.
LEAST_WEIGHTS = 1 << 16
# For sync="factors".
NO_LIMIT = 1 << 40


class LayerPlan(TypedDict):
    """One layer's exchange, as the last step made it."""

    layer: str
    # "dense" or "factors".
    sync: str
    # What a rank sends for it in a step.
    bytes: int
    reason: str


def dense_bytes(size: int, ranks: int) -> int:
    """What a rank sends to all-reduce so many bytes."""
    return 2 * size * (ranks - 1) // ranks


def factor_bytes(weight: Tensor, rows: int, ranks: int) -> int:
    """What a rank sends to gather so many rows from all."""
    return rows * sum(weight.shape) * weight.element_size() * (ranks - 1) // ranks


def routes_for(
    module: nn.Module, ignored: set[str], group: dist.ProcessGroup, sync: Sync
) -> list[Route]:
    """A route for each parameter, in the module's order. This is a collective."""
    routes = []
    for name, parameter in module.named_parameters():
        if name in ignored:
            continue
        layer = name.rpartition(".")[0]
        owner, route = module.get_submodule(layer), Route(parameter, layer or name)
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            route.is_sparse = owner.sparse
            route.obstacle = "it is not a linear layer"
        else:
            route.limit, route.obstacle = _limit(parameter, group, sync)
        route.is_late = route.is_sparse or route.limit > 0
        routes.append(route)
    factored = {id(route.parameter) for route in routes if route.limit}
    for owner in module.modules():
        if id(owner._parameters.get("weight")) in factored:
            take_over(owner)
    return routes


def _limit(weight: Tensor, group: dist.ProcessGroup, sync: Sync) -> tuple[int, str]:
    if weight.dim() != 2 or not weight.numel():
        return 0, "it is not a linear layer"
    if sync == "dense":
        return 0, 'sync="dense" was asked for'
    if weight.dtype not in (torch.float32, torch.float64):
        return 0, f"its weight is {weight.dtype}, and factors need float32 or float64"
    if not (is_plain(weight) and weight.is_contiguous() and (weight.is_cpu or weight.is_cuda)):
        return 0, "its weight is not a plain, contiguous tensor on the CPU or a GPU"
    if sync == "auto" and weight.numel() < LEAST_WEIGHTS:
        return 0, "it is too small for factors to save time"
    figures = figures_of(group, weight.device)
    if not figures.are_alike:
        return 0, "the ranks' devices round differently, so with factors their replicas would drift"
    if sync == "factors":
        return NO_LIMIT, ""
    outs, ins = weight.shape
    limit = _most_rows(ins, outs, group.size(), figures)
    return limit, "" if limit else "its gradient takes less time than even one row of factors"


@functools.cache
def _most_rows(ins: int, outs: int, ranks: int, figures: Figures) -> int:
    planner, forecast = Handle("planner"), _abi.Forecast()
    planner.call("planner_add_linear", b"", ins, outs, False)
    adam = _abi.OptimizerDesc(kind=_abi.OPTIMIZER_ADAM, betas=(0.9, 0.999), eps=1e-8)
    machine = {name: value for name, value in figures._asdict().items() if name != "are_alike"}

    def seconds(rows: int, sync: int) -> float:
        desc = _abi.PlanDesc(ranks=ranks, batch=rows, sync=sync, **machine)
        planner.call("planner_plan", desc, adam, forecast)
        return float(forecast.step_seconds)

    def is_slower(rows: int) -> bool:
        return seconds(rows, _abi.SYNC_FACTORS) + PYTHON_SECONDS > seconds(rows, _abi.SYNC_DENSE)

    # Past here the factors would take more memory than the gradient.
    return bisect.bisect(range(1, ins * outs // (ins + outs) + 1), False, key=is_slower)


def describe(routes: list[Route], ranks: int) -> list[LayerPlan]:
    layers: dict[str, list[Route]] = {}
    for route in routes:
        layers.setdefault(route.layer, []).append(route)
    return [_describe_layer(name, own, ranks) for name, own in layers.items()]


def _describe_layer(name: str, routes: list[Route], ranks: int) -> LayerPlan:
    trained = [route for route in routes if route.parameter.requires_grad]
    main = max(trained or routes, key=lambda it: (it.was_factored, it.parameter.numel()))
    is_factored, reason = _choice(main) if trained else (False, "it is frozen, so nothing is sent")
    sent = sum(
        factor_bytes(route.parameter, route.last_rows or 0, ranks)
        if route.was_factored or (is_factored and route is main)
        else dense_bytes(route.parameter.nbytes, ranks)
        for route in trained
    )
    return LayerPlan(
        layer=name, sync="factors" if is_factored else "dense", bytes=sent, reason=reason
    )


def _choice(route: Route) -> tuple[bool, str]:
    if not route.limit:
        return False, route.obstacle
    rule = f"factors are cheaper up to {route.limit} rows a step over all ranks"
    rule = 'sync="factors" was asked for' if route.limit == NO_LIMIT else rule
    if route.last_rows is None:
        return True, f"{rule}, and it has had no gradient yet"
    if route.was_used_outside:
        return False, (
            "some of its gradient came dense: its weight is used outside nn.Linear and gw.linear, "
            "or under float16 autocast or torch.compile, or the gradient was read or changed"
        )
    return route.was_factored, f"{rule}, and it had {route.last_rows}"
