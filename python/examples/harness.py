"""What the examples share: their flags, their group, and a timed loop under gw.profile."""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gradwire.torch as gw

Batch = TypeVar("Batch")


class Run:
    """One rank of a torchrun, or a lone process. With --stock, all but the profile is PyTorch's."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--steps", type=int, default=24)
        parser.add_argument("--stock", action="store_true", help="PyTorch's wrapper and optimizer")
        parser.add_argument(
            "--device", choices=["cpu", "cuda"], help="default: a GPU if there is one"
        )
        parser.add_argument("--profile", metavar="DIR", help="where to write the report")
        self.args = args = parser.parse_args()
        self.device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        backend = dist.get_default_backend_for_device(self.device) if args.stock else "gradwire"
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)

    def wrap(self, module: nn.Module) -> nn.parallel.DistributedDataParallel:
        if self.args.stock:
            return nn.parallel.DistributedDataParallel(
                module.to(self.device), gradient_as_bucket_view=True
            )
        return gw.DistributedDataParallel(module.to(self.device))

    def adam(self, model: nn.Module, **settings: Any) -> torch.optim.Optimizer:
        if self.args.stock:
            return torch.optim.Adam(model.parameters(), fused=True, **settings)
        return gw.Adam(model.parameters(), **settings)

    def train(
        self, batches: Iterable[Batch], step: Callable[[int, Batch], Tensor], **models: nn.Module
    ) -> None:
        """Calls `step` for each batch, and ends with a line of JSON."""
        ends, losses = [time.perf_counter()], []
        with gw.profile(**models) as profile:
            for number, batch in zip(range(self.args.steps), batches, strict=False):
                losses.append(step(number, batch).item())
                profile.step(losses[-1])
                ends.append(time.perf_counter())
        if self.rank == 0:
            if self.args.profile:
                profile.save(self.args.profile)
            # The first steps fault their memory in.
            times = [end - start for start, end in itertools.pairwise(ends)]
            plans = [entry for model in models.values() for entry in getattr(model, "plan", [])]
            summary = {
                "step_ms": 1e3 * statistics.mean(times[4:] or times),
                "losses": losses,
                "factors": [entry["layer"] for entry in plans if entry["sync"] == "factors"],
                "findings": profile.findings,
            }
            print(json.dumps(summary))
        dist.destroy_process_group()
