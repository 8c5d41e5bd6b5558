"""A GAN of three wrapped networks, with accumulation and gradient penalties in every fourth step.

torchrun --nproc-per-node 2 gan.py [--data FOLDER] [--stock]
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

from harness import Run
from stylegan import LATENT, Critic, Mapping, Synthesis

PARTS, PENALTY_PERIOD, GAMMA = 2, 4, 1.0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a folder of PNGs (default: drawn discs)")
parser.add_argument("--batch", type=int, default=2, help="for each rank, in each of two parts")
run = Run(parser)

mapping, synthesis, critic = (run.wrap(net) for net in (Mapping(), Synthesis(), Critic()))
optimizers = {it: run.adam(it, lr=2e-3, betas=(0.0, 0.99)) for it in (mapping, synthesis, critic)}
torch.manual_seed(run.rank)
dice = random.Random(run.rank)


def draw_discs(folder: Path) -> Path:
    for number in range(64):
        image, centre = Image.new("RGB", (64, 64)), (dice.randint(16, 48), dice.randint(16, 48))
        ImageDraw.Draw(image).circle(centre, 12, tuple(dice.randbytes(3)))
        image.save(folder / f"{number}.png")
    return folder


def batches(files: list[Path]) -> Iterator[Tensor]:
    while True:
        chosen = dice.choices(files, k=PARTS * run.args.batch)
        images = [Image.open(file).convert("RGB").resize((64, 64)) for file in chosen]
        pixels = np.stack([np.asarray(image) for image in images])
        yield torch.from_numpy(pixels).to(run.device).permute(0, 3, 1, 2) / 127.5 - 1


def updating(nets: list[nn.parallel.DistributedDataParallel], real: Tensor) -> Iterator[Tensor]:
    """Gives each part of a batch, of which only the last is exchanged, and then updates `nets`."""
    for net, optimizer in optimizers.items():
        net.requires_grad_(net in nets)
        optimizer.zero_grad()
    for at, part in enumerate(real.chunk(PARTS)):
        with ExitStack() as stack:
            for net in optimizers:
                if net not in nets or at < PARTS - 1:
                    stack.enter_context(net.no_sync())
            yield part
    for net in nets:
        optimizers[net].step()


def styles(like: Tensor) -> Tensor:
    w: Tensor = mapping(torch.randn(len(like), LATENT, device=run.device))
    return w


def slopes(outputs: Tensor, inputs: Tensor) -> Tensor:
    """The length of each sample's gradient, which can be differentiated again."""
    [slope] = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    # With the outputs in it, every parameter gets a gradient, as PyTorch's wrapper needs.
    return (slope.square().flatten(1).sum(1) + 1e-8).sqrt() + 0 * outputs.sum()


def penalize(batch: Tensor) -> None:
    """Keeps the critic flat at real images (R1), and the generator's path length steady."""
    for real in updating([critic], batch):
        images = real.detach().requires_grad_()
        penalty = GAMMA / 2 * slopes(critic(images), images).square().mean()
        torch.autograd.backward(PENALTY_PERIOD * penalty / PARTS)
    for real in updating([mapping, synthesis], batch):
        w = styles(real)
        lengths = slopes(synthesis(w) * torch.randn_like(real) / 64, w)
        torch.autograd.backward(PENALTY_PERIOD * lengths.var(correction=0) / PARTS)


def step(number: int, batch: Tensor) -> Tensor:
    for real in updating([mapping, synthesis], batch):
        torch.autograd.backward(F.softplus(-critic(synthesis(styles(real)))).mean() / PARTS)
    for real in updating([critic], batch):
        fake_scores, real_scores = critic(torch.cat([synthesis(styles(real)), real])).chunk(2)
        loss = (F.softplus(fake_scores) + F.softplus(-real_scores)).mean()
        torch.autograd.backward(loss / PARTS)
    if number % PENALTY_PERIOD == 0:
        penalize(batch)
    return loss


with tempfile.TemporaryDirectory() as scratch:
    folder = run.args.data or draw_discs(Path(scratch))
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() == ".png")
    if not files:
        parser.error(f"{folder} has no PNG files")
    run.train(batches(files), step, mapping=mapping, synthesis=synthesis, critic=critic)
