"""VGG and ResNet as plain modules, which owe nothing to a model file.

The CIFAR forms have the tensors' names of kuangliu/pytorch-cifar, and the ImageNet form has
torchvision's. `shrink` divides every width.
"""

import itertools
from collections import OrderedDict

from torch import Tensor, nn

# The convs before each pool.
VGGS = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}
# The blocks in each group, and whether they are bottlenecks.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}
NAMES = [*VGGS, *RESNETS]


def cifar(name: str, shrink: int = 1) -> nn.Module:
    if name in VGGS:
        return vgg(VGGS[name], shrink)
    counts, is_bottleneck = RESNETS[name]
    width = 64 // shrink
    stem = {"conv1": conv(3, width, 3), "bn1": nn.BatchNorm2d(width), "relu": nn.ReLU()}
    body, channels = groups(width, counts, is_bottleneck, "shortcut")
    head = {"pool": nn.AvgPool2d(4), "flatten": nn.Flatten(), "linear": nn.Linear(channels, 10)}
    return nn.Sequential(OrderedDict(stem | body | head))


def imagenet_resnet18(shrink: int = 1) -> nn.Module:
    width = 64 // shrink
    stem = {"conv1": conv(3, width, 7, 2), "bn1": nn.BatchNorm2d(width), "relu": nn.ReLU()}
    body, channels = groups(width, (2, 2, 2, 2), False, "downsample")
    head = {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    parts = stem | {"maxpool": nn.MaxPool2d(3, 2, 1)} | body | head
    return nn.Sequential(OrderedDict(parts | {"fc": nn.Linear(channels, 1000)}))


def vgg(counts: tuple[int, ...], shrink: int) -> nn.Module:
    features, channels = nn.Sequential(), 3
    for count, width in zip(counts, (64, 128, 256, 512, 512), strict=True):
        for _ in range(count):
            features.append(nn.Conv2d(channels, channels := width // shrink, 3, padding=1))
            features.extend([nn.BatchNorm2d(channels), nn.ReLU()])
        features.append(nn.MaxPool2d(2))
    head = nn.Linear(channels, 10)
    return nn.Sequential(OrderedDict(features=features, flatten=nn.Flatten(), classifier=head))


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def groups(
    channels: int, counts: tuple[int, ...], is_bottleneck: bool, side: str
) -> tuple[dict[str, nn.Module], int]:
    """`layer1` to `layer4`, and the channels that they end with."""
    layers: dict[str, nn.Module] = {}
    for group, (width, count) in enumerate(
        zip([channels << n for n in range(4)], counts, strict=True)
    ):
        blocks = layers[f"layer{group + 1}"] = nn.Sequential()
        for stride in [2 if group else 1] + [1] * (count - 1):
            if is_bottleneck:
                widths, windows = [channels, width, width, 4 * width], [(1, 1), (3, stride), (1, 1)]
            else:
                widths, windows = [channels, width, width], [(3, stride), (3, 1)]
            blocks.append(Block(widths, windows, stride, side))
            channels = widths[-1]
    return layers, channels


class Block(nn.Module):
    """Convs between `widths`, each with a kernel and a stride. Its shortcut is called `side`."""

    def __init__(
        self, widths: list[int], windows: list[tuple[int, int]], stride: int, side: str
    ) -> None:
        super().__init__()
        self.depth, self.side, self.relu = len(windows), side, nn.ReLU()
        for at, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            self.add_module(f"conv{at + 1}", conv(inputs, outputs, *windows[at]))
            self.add_module(f"bn{at + 1}", nn.BatchNorm2d(outputs))
        shortcut = nn.Sequential()
        if stride > 1 or widths[0] != widths[-1]:
            shortcut.extend([conv(widths[0], widths[-1], 1, stride), nn.BatchNorm2d(widths[-1])])
        self.add_module(side, shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = y if number == 1 else self.relu(y)
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
        return self.relu(y + self.get_submodule(self.side)(x))
