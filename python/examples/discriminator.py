"""An SRGAN-style discriminator, whose one linear layer has 537 MB of gradient.

torchrun --nproc-per-node 2 discriminator.py [--stock]
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness import Run


class Discriminator(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        widths = itertools.pairwise([3, 64, 64, 128, 128, 256, 256, 512, 512])
        convs = [
            nn.Conv2d(a, b, 3, stride=1 + at % 2, padding=1) for at, (a, b) in enumerate(widths)
        ]
        self.features = nn.Sequential(*convs)
        wide = nn.Linear(512 * (side // 16) ** 2, 1024)
        self.classifier = nn.Sequential(wide, nn.LeakyReLU(0.2), nn.Linear(1024, 1))

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.features(images).flatten(1))
        return scores


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=256, help="of an image, a multiple of 16")
parser.add_argument("--batch", type=int, default=1, help="for each rank")
run = Run(parser)
side, batch = run.args.side, run.args.batch

model = run.wrap(Discriminator(side).to(memory_format=torch.channels_last))
optimizer = run.adam(model, lr=1e-5)
torch.manual_seed(run.rank)


def step(_: int, labels: Tensor) -> Tensor:
    # Bright noise counts as real.
    images = torch.rand(batch, side, side, 3, device=run.device) + labels.view(-1, 1, 1, 1) - 1
    optimizer.zero_grad()
    loss = F.binary_cross_entropy_with_logits(model(images.permute(0, 3, 1, 2)), labels)
    loss.backward()
    optimizer.step()
    return loss


run.train(torch.rand(run.args.steps, batch, 1, device=run.device).round(), step, model=model)
