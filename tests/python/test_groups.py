import signal
import sys

import pytest

import backend_cases
import profile_cases
import wrapper_cases
from groups import cases_of, check, run

slow = pytest.mark.slow
GROUPS = [
    ("torchrun", 2, "gradwire"),
    ("spawn", 3, "gloo"),
    pytest.param(("spawn", 3, "gradwire"), marks=slow),
    pytest.param(("spawn", 2, "gradwire"), marks=slow),
    pytest.param(("torchrun", 3, "gradwire"), marks=slow),
    pytest.param(("torchrun", 2, "gloo"), marks=slow),
]


def named(group):
    return "-".join(map(str, group))


@pytest.mark.parametrize("case", cases_of(wrapper_cases))
@pytest.mark.parametrize("group", GROUPS, ids=named)
def test_the_wrapper(group, case):
    check(*group, "wrapper_cases", case)


@pytest.mark.parametrize("case", cases_of(backend_cases))
@pytest.mark.parametrize(
    "group", [("spawn", 3), pytest.param(("torchrun", 2), marks=slow)], ids=named
)
def test_the_back_end(group, case):
    check(*group, "gradwire", "backend_cases", case)


@pytest.mark.parametrize("case", cases_of(profile_cases))
@pytest.mark.parametrize(
    "group",
    [("torchrun", 2, "gradwire"), pytest.param(("spawn", 3, "gloo"), marks=slow)],
    ids=named,
)
def test_the_profile(group, case):
    check(*group, "profile_cases", case)


DYING = """
import os, signal, sys
import torch, torch.distributed as dist
import gradwire.torch as gw

def main(rank, wrap, name):
    dist.init_process_group("gradwire", f"file://{name}", rank=rank, world_size=3)
    model = wrap(torch.nn.Linear(4, 4))
    try:
        with gw.profile(model) as profile:
            for step in range(3):
                if (rank, step) == (1, 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                model(torch.ones(1, 4)).sum().backward()
                profile.step()
    except RuntimeError as error:
        os.write(1, f"{type(error).__name__} {error!r}\\n".encode())
    dist.destroy_process_group()

for name, home in [("ours", gw), ("theirs", torch.nn.parallel)]:
    children = []
    for rank in range(3):
        children.append(os.fork())
        if not children[-1]:
            sys.exit(main(rank, home.DistributedDataParallel, f"{sys.argv[1]}/{name}"))
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


def test_a_rank_that_dies_raises_an_error_on_the_others(tmp_path):
    ended = run([sys.executable, "-c", DYING, tmp_path])
    lines = ended.stdout.splitlines()
    assert lines[2::3] == [f"0 {-signal.SIGKILL} 0"] * 2, ended.stdout + ended.stderr
    assert all(line.startswith("PeerError") for line in lines[:2])
    assert all("rank 1" in line for line in lines[:2] + lines[3:5]), lines
