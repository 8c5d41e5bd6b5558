"""gw.profile on every rank. Sleeps stand in for work, so that a busy machine matters little."""

import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn

import gradwire.torch as gw
from gradwire.torch import _mailbox
from twins import DEVICE, inputs, mlp, rank

WRAPPERS = [nn.parallel.DistributedDataParallel, gw.DistributedDataParallel]


class Pause(nn.Module):
    seconds = 0.0

    def forward(self, x):
        time.sleep(self.seconds)
        return x


def loop(wrap, steps, before):
    """`before(step, pause)` runs where a batch would be loaded."""
    pause = Pause()
    model = wrap(nn.Sequential(mlp(4, 3), nn.BatchNorm1d(3), pause).to(DEVICE))
    optimizer = gw.Adam(model.parameters())
    with gw.profile(model) as profile:
        for step in range(steps):
            before(step, pause)
            optimizer.zero_grad()
            loss = model(inputs(step, 2, 4)).sum()
            loss.backward()
            optimizer.step()
            profile.step(loss)
    return profile


def of_kind(profile, kind):
    found = [it for it in profile.findings if it["kind"] == kind]
    assert len(found) == 1, profile.findings
    return found[0]


def case_a_straggler_is_named_on_every_rank():
    def slow_rank_1(_, pause):
        pause.seconds = 0.15 * (rank() == 1)

    for wrap in WRAPPERS:
        # A busy machine can make another rank late too. All ranks see that, and go again.
        for _ in range(3):
            profile = loop(wrap, 8, slow_rank_1)
            if any(it.get("rank") == 1 for it in profile.findings):
                break
        finding = of_kind(profile, "straggler")
        assert list(finding) == ["kind", "rank", "share", "message"]
        assert finding["rank"] == 1
        assert "in compute" in finding["message"]
    with tempfile.TemporaryDirectory() as folder:
        profile.save(Path(folder, "new"))
        assert "Rank 1 is late" in Path(folder, "new/report.html").read_text()
        events = json.loads(Path(folder, "new/trace.json").read_text())["traceEvents"]
        assert len({event["pid"] for event in events}) == dist.get_world_size()


def case_slow_data():
    profile = loop(WRAPPERS[1], 6, lambda *_: time.sleep(0.1))
    assert "num_workers" in of_kind(profile, "data")["message"]


def case_ranks_may_end_at_different_steps():
    model = mlp(2, 2).to(DEVICE)
    with gw.profile(model) as profile:
        for _ in range(5 + 3 * rank()):
            time.sleep(0.01)
            model(inputs(0, 1, 2))
            profile.step()
    assert of_kind(profile, "data")


def case_a_profile_on_one_rank_says_so_and_holds_nobody_up():
    model = gw.DistributedDataParallel(mlp(2, 2).to(DEVICE))

    def steps(end_step):
        for _ in range(4):
            time.sleep(0.1)
            model(inputs(0, 1, 2)).sum().backward()
            end_step()

    if rank():
        steps(lambda: None)
    else:
        with (
            mock.patch.object(_mailbox, "GRACE_SECONDS", 0.1),
            pytest.warns(UserWarning, match="rank 1 has no gw.profile"),
            gw.profile(model) as profile,
        ):
            steps(profile.step)
        assert of_kind(profile, "data")
    dist.barrier()
    case_a_straggler_is_named_on_every_rank()
