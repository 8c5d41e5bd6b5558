"""Builds the PyTorch module that a gradwire model file describes."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PLAIN = {
    "leaky_relu": nn.LeakyReLU,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "flatten": nn.Flatten,
    "max_pool2d": nn.MaxPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
}


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


class Model(nn.Module):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        self.named: dict[str, nn.Module] = {}
        with torch.no_grad():
            self.layers, sample = self._chain(spec["layer"], "", torch.zeros(1, *spec["input"]))
        self.outputs = sample[0].numel()
        self.train()

    @classmethod
    def load(cls, path: str | Path) -> "Model":
        return cls(tomllib.loads(Path(path).read_text()))

    def _chain(
        self, layers: list[dict[str, Any]], prefix: str, x: Tensor
    ) -> tuple[nn.Module, Tensor]:
        chain = nn.Sequential()
        for position, layer in enumerate(layers):
            args = dict(layer)
            kind, name = args.pop("type"), args.pop("name", f"{prefix}{position}")
            if kind == "residual":
                body, _ = self._chain(args["body"], f"{name}.body.", x)
                shortcut, _ = self._chain(args.get("shortcut", []), f"{name}.shortcut.", x)
                module: nn.Module = Residual(body, shortcut)
            elif kind in PLAIN:
                module = PLAIN[kind](**args)
            else:
                sized = {"conv2d": nn.Conv2d, "linear": nn.Linear, "batch_norm2d": nn.BatchNorm2d}
                module = self.named[name] = sized[kind](x.shape[1], **args)
            x = module.eval()(x)
            chain.append(module)
        return chain, x

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.layers(x)
        return output

    def tensors(self) -> dict[str, Tensor]:
        """The state under the model file's names, sharing memory with the module."""
        return {f"{n}.{key}": t for n, m in self.named.items() for key, t in m.state_dict().items()}

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        if self.spec["loss"] == "cross_entropy":
            return F.cross_entropy(output, y.to(output.dtype) if y.is_floating_point() else y)
        losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "bce_with_logits": F.binary_cross_entropy_with_logits,
            "bce": F.binary_cross_entropy,
            "mse": F.mse_loss,
        }
        return losses[self.spec["loss"]](output, y.to(output.dtype).reshape(output.shape))


def conv_passes(model: Model, image: Tensor, input_gradient: bool = False) -> Callable[[], None]:
    """Every conv layer forward and backward, with the first one's input gradient if asked."""
    calls = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda m, x, y: calls.append((m, x[0], torch.randn_like(y)))
            )
    with torch.no_grad():
        model(image)
    cases = [
        (m, x.requires_grad_(i > 0 or input_gradient), dy) for i, (m, x, dy) in enumerate(calls)
    ]

    def job() -> None:
        for layer, x, dy in cases:
            wanted = [t for t in (x, *layer.parameters()) if t.requires_grad]
            torch.autograd.grad(layer.forward(x), wanted, dy)

    return job
