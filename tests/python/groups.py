"""Running cases on every rank of a group. One group runs many, since it takes seconds to start.

As a program: groups.py torchrun|spawn RANKS BACKEND MODULE FOLDER [CASE...]
"""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 900
# Rank 0 of gloo and of torchrun's store listen on loopback alone.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def environment():
    paths = [ROOT / "python", ROOT / "python/examples", Path(__file__).parent]
    return os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def torchrun(ranks):
    flags = f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    return [sys.executable, "-m", "torch.distributed.run", *flags, "--local-addr=127.0.0.1"]


def run(command, **options):
    words = [str(word) for word in command]
    options = {"env": environment(), "timeout": TIMEOUT_SECONDS, **options}
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def cases_of(module):
    return [name for name in vars(module) if name.startswith("case_")]


@functools.cache
def outcomes(launcher, ranks, backend, module):
    """For each case, each rank's traceback, or None."""
    with tempfile.TemporaryDirectory() as folder:
        start = torchrun(ranks) if launcher == "torchrun" else [sys.executable]
        ended = run([*start, __file__, launcher, ranks, backend, module, folder])
        files = [Path(folder, f"{rank}.json") for rank in range(ranks)]
        return [json.loads(it.read_text()) if it.exists() else {} for it in files], ended


def check(launcher, ranks, backend, module, case):
    by_rank, ended = outcomes(launcher, ranks, backend, module)
    failures = [f"rank {rank}: {it[case]}" for rank, it in enumerate(by_rank) if it.get(case)]
    assert not failures, "\n".join(failures)
    assert all(case in it for it in by_rank), f"it did not end:\n{ended.stderr}"
    assert ended.returncode == 0 or any(any(it.values()) for it in by_rank), ended.stderr


def run_rank(rank, launcher, ranks, backend, module, folder, *names):
    import torch
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401

    timeout = timedelta(seconds=120)
    if launcher == "torchrun":
        dist.init_process_group(backend, timeout=timeout)
    else:
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, timeout, world_size=int(ranks), rank=rank)
    if os.environ.get("GRADWIRE_TEST_DEVICE") == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    cases, results = importlib.import_module(module), {}
    for name in names or cases_of(cases):
        torch.manual_seed(0)
        try:
            results[name] = getattr(cases, name)()
        except BaseException:
            results[name] = traceback.format_exc()
            # The ranks are out of step now.
            raise
        finally:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "torchrun":
        run_rank(None, *sys.argv[1:])
    else:
        import torch.multiprocessing

        torch.multiprocessing.spawn(run_rank, tuple(sys.argv[1:]), int(sys.argv[2]))
