"""Training in PyTorch with its schedulers, and with a look at its optimizer's state."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from reference import OPTIMIZERS, Case
from torch_model import Model


@dataclass
class Trained:
    model: Model
    rates: list[float]
    losses: list[float]
    # As a checkpoint names it: `0.weight.exp_avg`.
    state: dict[str, Tensor]


def scheduler(
    optimizer: Optimizer, schedule: str, warmup: int, steps: int
) -> lr_scheduler.LRScheduler:
    """What the documentation gives as PyTorch's equal of `--schedule` and `--warmup`."""
    first = 1 / max(warmup, 1)
    rising = lr_scheduler.LinearLR(optimizer, first, total_iters=max(warmup - 1, 1))
    if schedule == "step":
        milestones = [math.ceil(steps / 2), math.ceil(3 * steps / 4)]
        falling = lr_scheduler.MultiStepLR(optimizer, milestones)
        return lr_scheduler.ChainedScheduler([rising, falling])
    if schedule == "cosine" and warmup < steps:
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, steps - warmup)
        return (
            lr_scheduler.SequentialLR(optimizer, [rising, cosine], [warmup]) if warmup else cosine
        )
    return rising


def train(case: Case, steps: int, schedule: str = "constant", warmup: int = 0) -> Trained:
    model, data, settings = case.model(torch.float64), case.data(), dict(case.settings)
    optimizer = OPTIMIZERS[settings.pop("optimizer")](model.parameters(), **settings)
    pace, trained = scheduler(optimizer, schedule, warmup, steps), Trained(model, [], [], {})
    epoch = zip(data["x"].split(case.batch), data["y"].split(case.batch), strict=True)
    for x, y in itertools.islice(itertools.cycle(epoch), steps):
        optimizer.zero_grad()
        loss = model.loss(model(x.double()), y)
        loss.backward()
        optimizer.step()
        trained.rates += pace.get_last_lr()
        trained.losses.append(loss.item())
        pace.step()
    for layer, module in model.named.items():
        for name, tensor in module.named_parameters():
            moments = {key: it for key, it in optimizer.state[tensor].items() if key != "step"}
            trained.state |= {f"{layer}.{name}.{key}": it for key, it in moments.items()}
    return trained
