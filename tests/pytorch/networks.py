"""Models with batch norm, pools and residuals: small ones for each shape of graph, and VGG and
ResNet."""

import random
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import architectures
from cases import FLATTEN, RELU, SIGMOID, adam, classifier, conv, leaky, linear, sgd, spec
from command import ROOT, Layer, all_layers, builtin_source
from reference import Case, unsettle
from torch_model import Model

NORM = {"type": "batch_norm2d"}
IMAGENET_FILE = ROOT / "models/imagenet-resnet18.toml"
# Farther than f32's rounding moves the input of a ReLU or a max-pool in these networks.
MARGIN = 1e-5
# The values nearest to 0, between which a channel's widest gap is looked for.
NEIGHBOURS = 8


def pool(kind: str, kernel_size: int | list[int], **keys: Any) -> Layer:
    return {"type": f"{kind}_pool2d", "kernel_size": kernel_size, **keys}


def adaptive(output_size: int | list[int]) -> Layer:
    return {"type": "adaptive_avg_pool2d", "output_size": output_size}


def residual(*body: Layer, shortcut: list[Layer] | None = None) -> Layer:
    return {"type": "residual", "body": list(body)} | ({"shortcut": shortcut} if shortcut else {})


def uneven(*layers: Layer) -> Case:
    """Batches of 7, 7 and 2: uneven on 2 and 3 ranks, and the last leaves one no sample."""
    return Case(classifier(*layers), sgd(0.02, momentum=0.9), samples=16, batch=7)


KEEPS = conv(4, 3, padding=1, bias=False)
BLOCKS = uneven(
    *[conv(4, 3), NORM, RELU, residual(KEEPS, NORM, RELU, KEEPS, NORM), RELU],
    residual(conv(6, 3, stride=2, padding=1), NORM, shortcut=[conv(6, 1, stride=2), NORM]),
    *[RELU, pool("max", 2, stride=1), adaptive(2)],
)
DENSE_BLOCKS = Case(
    spec(
        [13],
        "cross_entropy",
        residual(linear(17), RELU, linear(11), shortcut=[linear(11)]),
        residual(leaky(0.2), linear(23), residual(linear(23), SIGMOID), linear(11)),
        *[RELU, residual(linear(11))],
    ),
    sgd(0.1, momentum=0.9),
    samples=16,
    batch=7,
)

GRAPHS = {
    "blocks": BLOCKS,
    "blocks-adam": replace(BLOCKS, settings=adam(0.01, eps=1e-4)),
    "dense-blocks": DENSE_BLOCKS,
    "norm-first": uneven(NORM | {"eps": 0.3, "momentum": 0.7}, conv(4, 3), NORM, leaky(0.2)),
    "norm-unfused": uneven(conv(4, 3), NORM, leaky(-0.5), NORM, SIGMOID, NORM, RELU, leaky(3)),
    "norm-of-one-pixel": replace(uneven(conv(6, [9, 11]), NORM, FLATTEN, RELU), batch=6),
    "pools": uneven(
        *[pool("avg", 2, stride=1), conv(4, 1), pool("max", [3, 2], stride=[1, 2], padding=1)],
        *[pool("avg", 3, stride=2, padding=[1, 0]), adaptive([3, 5])],
    ),
    "before-activation": uneven(
        conv(4, 1),
        NORM,
        residual(RELU, KEEPS, NORM, RELU, KEEPS),
        residual(NORM, RELU, KEEPS),
        RELU,
    ),
    "off-the-input": uneven(residual(NORM), residual(KEEPS, NORM, shortcut=[conv(4, 1)]), SIGMOID),
    "only-the-addend-learns": uneven(residual(conv(3, 1), shortcut=[NORM]), RELU),
    "nested": uneven(conv(4, 1), residual(residual(residual(NORM), RELU, KEEPS, NORM)), RELU),
    "twice-the-same": uneven(conv(1, 3), NORM, residual(FLATTEN, shortcut=[FLATTEN]), RELU),
    "flattened-inside": uneven(
        conv(2, 5), residual(NORM, FLATTEN, linear(70), shortcut=[FLATTEN]), leaky(0.3)
    ),
    "ends-in-an-image": Case(
        spec([3, 5, 4], "mse", residual(conv(3, 3, padding=1), NORM), RELU), batch=7, classes=False
    ),
}


def random_graph(seed: int) -> Case:
    """Residuals within residuals, of layers that keep the shape."""
    rng = random.Random(seed)
    # With a small eps, a batch norm would leave the weight of one before it hardly any gradient.
    norm = NORM | {"eps": 0.5}
    plain = [conv(3, 3, padding=1), norm, norm, leaky(0.5), leaky(-0.5)]
    plain += [pool(kind, 3, stride=1, padding=1) for kind in ("avg", "max")]

    def chain(depth: int, least: int) -> list[Layer]:
        return [
            residual(*chain(depth + 1, 1), shortcut=chain(depth + 1, 0))
            if rng.random() < 0.5 - 0.2 * depth
            else rng.choice(plain)
            for _ in range(rng.randint(least, least + 2))
        ]

    layers = [*chain(0, 3), FLATTEN, linear(4)]
    return Case(spec([3, 4, 3], "cross_entropy", *layers), sgd(0.1), samples=5, batch=5)


class Plain(Model):
    """One of `architectures`, in the place of the module that a model file would build."""

    def __init__(self, spec: dict[str, Any], module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.spec, self.layers, self.outputs = spec, module, module[-1].out_features

    def tensors(self) -> dict[str, Tensor]:
        return self.layers.state_dict()


@dataclass(frozen=True)
class Known(Case):
    """A model file, and a module that was written apart from it."""

    build: Callable[[], nn.Module] = nn.Identity
    # Takes the place of the module's own first tensors.
    state: dict[str, Tensor] | None = None

    def model(self, dtype: torch.dtype = torch.float32) -> Model:
        torch.manual_seed(1)
        model = unsettle(Plain(self.spec, self.build()))
        if self.state:
            model.layers.load_state_dict(self.state, strict=False)
        return model.to(dtype)


def narrowed(source: str, shrink: int) -> dict[str, Any]:
    """A model file's layers and loss, with the convs' widths divided."""
    model = tomllib.loads(source)
    for _, layer in all_layers(model["layer"]):
        if "out_channels" in layer:
            layer["out_channels"] //= shrink
    return {key: model[key] for key in ("input", "loss", "layer")}


def known(name: str, batch: int, shrink: int = 16) -> Known:
    """A built-in model or `imagenet`, by default in narrow form."""
    if name == "imagenet":
        model = narrowed(IMAGENET_FILE.read_text(), shrink) | {"input": [3, 64, 64]}
        build = partial(architectures.imagenet_resnet18, shrink)
    else:
        model = narrowed(builtin_source(name), shrink)
        build = partial(architectures.cifar, name, shrink)
    return Known(model, sgd(0.1), samples=batch, batch=batch, build=build)


def steady(case: Known) -> Known:
    """The case with a batch on which rounding tips no ReLU or max-pool. One that tips moves every
    gradient before it by more than the bound, in PyTorch's own f32 run too."""
    candidates = (cleared(replace(case, data_seed=seed)) for seed in range(100))
    return next(it for it in candidates if margin(it) > MARGIN)


def cleared(case: Known) -> Known:
    """Moves each batch norm's bias a little, so that 0 lies in a gap between the inputs of the
    ReLU after it. At full width, no batch would leave such gaps by chance."""
    model, norms = case.model(torch.float64), []

    def shift(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        values = x.transpose(0, 1).flatten(1)
        nearest = values.abs().argsort(dim=1)[:, :NEIGHBOURS]
        around = values.gather(1, nearest).sort(dim=1).values
        widest = around.diff(dim=1).argmax(dim=1, keepdim=True)
        middle = (around.gather(1, widest) + around.gather(1, widest + 1)) / 2
        norms[-1].bias -= middle.flatten()
        return x - middle.unsqueeze(2)

    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(lambda norm, *_: norms.append(norm))
        elif isinstance(layer, nn.ReLU):
            layer.register_forward_pre_hook(shift)
    with torch.no_grad():
        model(case.data()["x"].double())
    return replace(case, state={name: it.float() for name, it in model.layers.named_parameters()})


def margin(case: Case) -> float:
    """The least change in an input that would send a gradient another way in the first step."""
    model, gaps = case.model(torch.float64), []

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        (x,) = inputs
        if isinstance(layer, nn.ReLU):
            gaps.append(x.abs().min().item())
        elif isinstance(layer, nn.MaxPool2d):
            planes = x.flatten(0, 1).unsqueeze(1)
            windows = F.unfold(planes, layer.kernel_size, 1, layer.padding, layer.stride)
            first, second = windows.topk(2, dim=1).values.unbind(1)
            gaps.append((first - second)[first > 0].min().item())

    for layer in model.modules():
        layer.register_forward_pre_hook(note)
    with torch.no_grad():
        model(case.data()["x"].double())
    return min(gaps)
