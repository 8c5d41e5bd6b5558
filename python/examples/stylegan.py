"""Small networks after StyleGAN2, for 64×64 images. Each scales its weights as it runs."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradwire.torch as gw

LATENT = 512
# By side: 4, 8, 16, 32 and 64.
WIDTHS = [128, 64, 32, 32, 16]


def activate(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2) * 2**0.5


class Dense(nn.Module):
    def __init__(self, ins: int, outs: int, *, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outs, ins) / rate)
        self.bias = nn.Parameter(torch.full([outs], bias))
        self.gain, self.rate = rate * ins**-0.5, rate

    def forward(self, x: Tensor) -> Tensor:
        return gw.linear(x, self.weight, self.bias * self.rate, scale=self.gain)


class Conv(nn.Module):
    def __init__(self, ins: int, outs: int, size: int, *, is_styled: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outs, ins, size, size))
        self.bias = nn.Parameter(torch.zeros(outs, 1, 1))
        self.style = Dense(LATENT, ins, bias=1.0) if is_styled else None

    def forward(self, x: Tensor, w: Tensor | None = None) -> Tensor:
        weight = self.weight * self.weight[0].numel() ** -0.5
        if self.style is None:
            return F.conv2d(x, weight, padding="same") + self.bias
        style = self.style(w)
        norms = (style.square() @ weight.square().sum([2, 3]).T + 1e-8).rsqrt()
        y = F.conv2d(x * style[..., None, None], weight, padding="same")
        return y * norms[..., None, None] + self.bias  # type: ignore[no-any-return]


class Mapping(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(LATENT, LATENT, rate=0.01) for _ in range(4))

    def forward(self, z: Tensor) -> Tensor:
        w: Tensor = F.normalize(z) * LATENT**0.5
        for layer in self.layers:
            w = activate(layer(w))
        return w


class Synthesis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.seed = nn.Parameter(torch.randn(1, WIDTHS[0], 4, 4))
        self.convs = nn.ModuleList(
            Conv(a, b, 3, is_styled=True) for a, b in itertools.pairwise(WIDTHS)
        )
        self.to_rgb = Conv(WIDTHS[-1], 3, 1)

    def forward(self, w: Tensor) -> Tensor:
        x: Tensor = self.seed.expand(len(w), -1, -1, -1)
        for conv in self.convs:
            x = activate(conv(F.interpolate(x, scale_factor=2), w))
        images: Tensor = self.to_rgb(x)
        return images


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_rgb = Conv(3, WIDTHS[-1], 1)
        self.convs = nn.ModuleList(Conv(a, b, 3) for a, b in itertools.pairwise(WIDTHS[::-1]))
        self.wide, self.score = Dense(16 * WIDTHS[0], LATENT), Dense(LATENT, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = activate(self.from_rgb(images))
        for conv in self.convs:
            x = F.avg_pool2d(activate(conv(x)), 2)
        scores: Tensor = self.score(activate(self.wide(x.flatten(1))))
        return scores
