"""The layers of the modules that a profile watches, by name."""

from collections import Counter

from torch import nn

from .. import _abi
from .._library import encode
from ._plan import dense_bytes, factor_bytes
from ._route import ROUTES

# Factors are recommended where they send so many times less, which outweighs their arithmetic.
CLEAR_GAIN = 8


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return (
        unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
    )


def is_compiled(module: nn.Module) -> bool:
    return any("_orig_mod" in it._modules or it._compiled_call_impl for it in module.modules())


def titles(modules: list[nn.Module]) -> list[str]:
    """Each one's class, and its place among any others of that class."""
    names = [type(unwrapped(module)).__name__ for module in modules]
    counts = Counter(names)
    return [f"{it}{names[:at].count(it)}" if counts[it] > 1 else it for at, it in enumerate(names)]


def layers_of(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Those with parameters of their own. With several modules, names start with their titles."""
    layers: dict[int, tuple[str, nn.Module]] = {}
    for title, module in modules.items():
        for name, layer in unwrapped(module).named_modules(prefix=title * (len(modules) > 1)):
            if next(layer.parameters(recurse=False), None) is not None:
                layers.setdefault(id(layer), (name or title, layer))
    return dict(layers.values())


def described(name: str, layer: nn.Module, rows: int, ranks: int) -> _abi.ProfileLayer:
    """With its exchange, and a cheaper one if it has `rows` a step on this rank."""
    description = _abi.ProfileLayer(name=encode(name))
    routes = [ROUTES.get(id(parameter)) for parameter in layer.parameters(recurse=False)]
    if any(route and route.was_factored for route in routes):
        description.sync = _abi.SYNC_FACTORS
    elif isinstance(layer, nn.Linear) and rows and not any(routes):
        sent = factor_bytes(layer.weight, rows * ranks, ranks)
        if CLEAR_GAIN * sent < dense_bytes(layer.weight.nbytes, ranks):
            description.cheaper, description.cheaper_bytes = _abi.SYNC_FACTORS, sent
    return description
