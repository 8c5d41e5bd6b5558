"""A linear layer whose weight gets its gradient as factors."""

import math
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _kernels
from ._gradient import Factors, LazyGradient, Terms, rows_of
from ._route import ROUTES, Route

# Up to here a product is bound by reading the weight, which gradwire's does in one pass.
THIN_ROWS = 16


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`F.linear(input, weight * scale, bias)`, for layers that scale their weight as they run.

    Pass the parameter itself, so that `DistributedDataParallel` can send its gradient as factors.
    """
    route = None if torch.compiler.is_compiling() else _route_for(input, weight, bias, scale)
    if route is None:
        is_unscaled = not isinstance(scale, Tensor) and scale == 1
        return F.linear(input, weight if is_unscaled else weight * scale, bias)
    dtype = _compute_type(weight)
    if dtype != weight.dtype:
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    # Autocast rounds a weight after it is scaled.
    cast = None if dtype == weight.dtype else _scaled(weight.detach(), scale).to(dtype)
    result: Tensor = _Product.apply(input, weight, bias, (route, cast, scale, False))
    return result


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale


def _compute_type(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    is_cast = weight.dtype == torch.float32 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else weight.dtype


def _route_for(x: Tensor, weight: Tensor, bias: Tensor | None, scale: object) -> Route | None:
    """The weight's route, if this call's part of its gradient should be factors."""
    route = ROUTES.get(id(weight))
    if route is None or not route.limit or not weight.requires_grad or not torch.is_grad_enabled():
        return None
    # Anything unusual is PyTorch's to run, or to refuse.
    if not _kernels.is_plain(x) or x.is_nested or x.shape[-1:] != weight.shape[1:]:
        return None
    rows, dtype = math.prod(x.shape[:-1]), _compute_type(weight)
    route.rows += rows
    # Nothing that an exchange changes may count here: a checkpoint's two runs must save the same.
    if rows > route.limit or isinstance(scale, Tensor):
        return None
    # GradScaler relies on an f16 gradient that overflows, which its factors would not.
    if dtype == torch.float16 or x.device != weight.device:
        return None
    operands = [x] if bias is None else [x, bias]
    allowed = (dtype,) if dtype == weight.dtype else (dtype, weight.dtype)
    is_usual = all(it.dtype in allowed for it in operands) and weight.is_contiguous()
    is_usual &= bias is None or bias.shape == weight.shape[:1]
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    is_transformed |= torch.autograd.forward_ad._current_level >= 0
    return route if is_usual and not is_transformed else None


# The route, the scaled weight in autocast's type, the scale, and whether the product is by the
# weight as it is stored, and not by its transpose.
Settings = tuple[Route, Tensor | None, float, bool]


class _Product(torch.autograd.Function):
    """Its input's gradient is itself, transposed, so a double backward has factors too."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        route, cast, scale, transposed = settings
        ctx.save_for_backward(x, *((weight, cast) if ctx.needs_input_grad[0] else (None, None)))
        ctx.settings = route, scale, transposed
        if cast is not None:
            weight, scale = cast, 1.0
        is_thin = x.is_cpu and 0 < math.prod(x.shape[:-1]) <= THIN_ROWS
        if is_thin and _kernels.can_take(weight) and _kernels.can_take(x):
            y = _kernels.product(x.contiguous(), weight, scale, transposed=transposed)
            return y if bias is None else y.add_(bias)
        with torch.autocast(x.device.type, enabled=False):
            y = F.linear(_scaled(x, scale), weight.T if transposed else weight, bias)
        # Autograd lets nothing write to a view that a function returns.
        return y.clone() if y._is_view() else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, cast), (route, scale, transposed) = ctx.saved_tensors, ctx.settings
        needs_dx, needs_dw, needs_db, _ = ctx.needs_input_grad
        dx = dw = db = None
        if dy._is_zerotensor():
            dy = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
        is_batched = (
            torch._C._are_functorch_transforms_active()
            or torch._C._functorch.is_legacy_batchedtensor(dy)
        )
        with torch.autocast(x.device.type, enabled=False):
            if needs_dx and is_batched:
                matrix = _scaled(weight, scale).to(dy.dtype)
                dx = dy @ (matrix.T if transposed else matrix)
            elif needs_dx:
                dx = _Product.apply(dy, weight, None, (route, cast, scale, not transposed))
            dy, x = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
            if needs_db:
                db = dy.sum(0)
            if needs_dw:
                factors = Factors(dy, x) if transposed else Factors(x, dy)
                dw = _weight_gradient(ctx.next_functions[1][0], route, factors, scale)
        return dx, dw, db, None


def _weight_gradient(node: Any, route: Route, factors: Factors, scale: float) -> Tensor | None:
    (x, dz), weight = factors, route.parameter
    try:
        # A gradient penalty asks for the input's gradient alone.
        if not torch._C._will_engine_execute_node(node):
            return None
        is_accumulated = True
    except RuntimeError:
        # torch.autograd.grad returns it to its caller.
        is_accumulated = False
    held = weight.grad.parts() if isinstance(weight.grad, LazyGradient) else []
    may_be_sent = route.is_late and rows_of(held) + len(x) <= route.limit
    if not (may_be_sent and is_accumulated) or torch.is_grad_enabled():
        return (_scaled(dz, scale).T @ x).to(weight.dtype)
    # The last exchange's real gradient may still be the same on all ranks, so it is kept apart.
    old = weight.grad
    if route.was_factored and old is not None and _kernels.is_plain(old) and not old.requires_grad:
        weight.grad = LazyGradient(weight, Terms(base=old))
    x, dz = (
        it.to(weight.dtype, copy=True, memory_format=torch.contiguous_format) for it in (x, dz)
    )
    return LazyGradient(weight, Terms(local=[Factors(x, _scaled(dz, scale))]))


def forward(self: nn.Linear, input: Tensor) -> Tensor:
    """Named as the method that it replaces, which is what a pickled layer gets back."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return linear(input, self.weight, self.bias)
    return F.linear(input, self.weight, self.bias)


def take_over(module: nn.Module) -> None:
    """Sends an nn.Linear's calls here, unless it has a forward of its own."""
    if getattr(module.forward, "__func__", None) is nn.Linear.forward:
        module.forward = types.MethodType(forward, module)
