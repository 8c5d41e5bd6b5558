"""A model's forward and backward passes, with operands rounded as `--dtype` rounds them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from torch_model import Model, Residual

Rounder = Callable[[Tensor], Tensor]


def tf32(x: Tensor) -> Tensor:
    """Keeps 10 bits of the mantissa, with ties away from zero."""
    bits = x.float().contiguous().view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32).to(x.dtype)


def bf16(x: Tensor) -> Tensor:
    return x.float().bfloat16().to(x.dtype)


class Round(torch.autograd.Function):
    """Rounds a value on its way forward, and its gradient on the way back."""

    @staticmethod
    def forward(context: Any, x: Tensor, value: Rounder, gradient: Rounder) -> Tensor:
        context.gradient = gradient
        return value(x)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(dy), None, None


def rounded(x: Tensor, value: Rounder = torch.clone, gradient: Rounder = torch.clone) -> Tensor:
    return Round.apply(x, value, gradient)


class StoredSigmoid(torch.autograd.Function):
    """A linear layer keeps only its sigmoid's rounded result, and takes the slope from that."""

    @staticmethod
    def forward(context: Any, z: Tensor) -> Tensor:
        y = bf16(z.sigmoid())
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        (y,) = context.saved_tensors
        return bf16(dy) * (1 - y) * y


def tf32_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """Only the operands of products are rounded, so neither a bias nor its gradient is."""
    if not isinstance(layer, nn.Conv2d | nn.Linear):
        return layer(x)
    parameters = {"weight": rounded(layer.weight, tf32)}
    if layer.bias is None:
        return rounded(functional_call(layer, parameters, rounded(x, tf32)), gradient=tf32)
    parameters["bias"] = torch.zeros_like(layer.bias)
    product = rounded(functional_call(layer, parameters, rounded(x, tf32)), gradient=tf32)
    return product + layer.bias.reshape(-1, *[1] * (product.dim() - 2))


def tf32_chain(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        if isinstance(layer, Residual):
            x = tf32_chain(layer.body.children(), x) + tf32_chain(layer.shortcut.children(), x)
        else:
            x = tf32_layer(layer, x)
    return x


def bf16_layer(layer: nn.Module, x: Tensor, following: nn.Module | None) -> Tensor:
    """Results and their gradients are stored rounded, but for the input of a fused activation."""
    if isinstance(layer, nn.Conv2d | nn.Linear):
        y = functional_call(layer, {"weight": rounded(layer.weight, bf16)}, x)
        activations = nn.ReLU | nn.LeakyReLU | nn.Sigmoid
        fused = isinstance(layer, nn.Linear) and isinstance(following, activations)
        return rounded(y, torch.clone if fused else bf16, bf16)
    y = bf16_residual(layer, x) if isinstance(layer, Residual) else layer(x)
    keeps_signs = isinstance(following, nn.LeakyReLU) and following.negative_slope >= 0
    fuses = isinstance(layer, nn.BatchNorm2d | Residual)
    return (
        y if fuses and (isinstance(following, nn.ReLU) or keeps_signs) else rounded(y, bf16, bf16)
    )


def bf16_residual(residual: Residual, x: Tensor) -> Tensor:
    """The unrounded sum. A batch norm that ends the later branch adds the other to its own result,
    and each branch stores its input's gradient before the two are added."""
    body, shortcut = list(residual.body.children()), list(residual.shortcut.children())
    earlier, later = (body, shortcut) if shortcut else (shortcut, body)
    addend, x = bf16_chain(earlier, rounded(x, gradient=bf16)), rounded(x, gradient=bf16)
    if isinstance(later[-1], nn.BatchNorm2d):
        term: Tensor = later[-1](bf16_chain(later[:-1], x))
        return term + addend
    return bf16_chain(later, x) + addend


def bf16_chain(layers: list[nn.Module], x: Tensor) -> Tensor:
    for before, layer, following in zip([None, *layers], layers, [*layers[1:], None], strict=False):
        is_fused = isinstance(before, nn.Linear) and isinstance(layer, nn.Sigmoid)
        x = StoredSigmoid.apply(x) if is_fused else bf16_layer(layer, x, following)
    return x


def forward(model: Model, x: Tensor, precision: str) -> Tensor:
    if precision == "f32":
        return model(x)
    layers = list(model.layers.children())
    return bf16_chain(layers, bf16(x)) if precision == "bf16" else tf32_chain(layers, x)
