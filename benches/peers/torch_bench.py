"""Times PyTorch on the CPU at its best settings, and reports as `gradwire bench --json` does.

torch_bench.py step --model FILE --batch N [--ranks N] [--threads N] [--dtype bf16] [--stock]
torch_bench.py conv --model FILE --batch N [--threads N] [--dtype bf16] [--input-gradient]
torch_bench.py gemm --shape M,N,K [--threads N] [--dtype bf16]
torch_bench.py all-reduce --bytes N --ranks N
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable

# Without these, glibc maps every large tensor afresh and page faults triple PyTorch's step.
HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}
if "--stock" not in sys.argv and not HEAP.keys() <= os.environ.keys():
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | HEAP)
os.environ["OPENBLAS_NUM_THREADS"] = dict(itertools.pairwise(sys.argv)).get("--threads", "1")

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from torch_model import Model, conv_passes

Job = Callable[[], object]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def step(args: argparse.Namespace) -> Job:
    model = Model.load(args.model)
    batch = args.batch // args.ranks
    x = torch.rand(batch, *model.spec["input"])
    y = torch.randint(max(2, model.outputs), (batch,))
    if not args.stock and x.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.to(memory_format=torch.channels_last)
    net: torch.nn.Module = model
    if args.ranks > 1:
        net = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=not args.stock
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=not args.stock)

    def job() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bf16"):
            output = net(x)
        torch.autograd.backward(model.loss(output.float(), y))
        optimizer.step()

    return job


def conv(args: argparse.Namespace) -> Job:
    """Every conv layer forward and backward, but for the first one's input gradient."""
    model = Model.load(args.model).to(DTYPES[args.dtype]).to(memory_format=torch.channels_last)
    x = torch.rand(args.batch, *model.spec["input"], dtype=DTYPES[args.dtype])
    return conv_passes(model, x.to(memory_format=torch.channels_last), args.input_gradient)


def gemm(args: argparse.Namespace) -> Job:
    """The fastest of oneDNN, MKL and NumPy's OpenBLAS, which varies by processor and shape."""
    m, n, k = map(int, args.shape.split(","))
    a, b = torch.randn(m, k, dtype=DTYPES[args.dtype]), torch.randn(n, k, dtype=DTYPES[args.dtype])
    jobs: list[Job] = [lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")]
    if args.dtype == "f32":
        jobs += [lambda: a @ b.T, lambda: a.numpy() @ b.numpy().T]
    trials = 4 if m * n * k < 5e9 else 2
    return min(jobs, key=lambda job: min(timeit.repeat(job, number=1, repeat=trials)))


def all_reduce(args: argparse.Namespace) -> Job:
    buffer = torch.zeros(args.bytes // 4)
    return lambda: dist.all_reduce(buffer)


def run(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(args.threads)
    if args.ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=args.ranks)
    job = {"step": step, "conv": conv, "gemm": gemm, "all-reduce": all_reduce}[args.job](args)
    times = []
    for _ in range(args.warmup + args.steps):
        start = time.perf_counter()
        job()
        times.append(1e3 * (time.perf_counter() - start))
    if rank == 0:
        rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        median = statistics.median(times[args.warmup :])
        print(json.dumps({"event": "summary", "median_ms": median, "peak_rss_mib": rss}))
    if args.ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=["step", "conv", "gemm", "all-reduce"])
    parser.add_argument("--model")
    parser.add_argument("--shape")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--stock", action="store_true", help="PyTorch's default settings")
    parser.add_argument("--input-gradient", action="store_true", help="of the first conv too")
    counts = {"batch": 1, "bytes": 4096, "ranks": 1, "threads": 1, "warmup": 4, "steps": 8}
    for flag, default in counts.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()
    if args.dtype == "bf16" and not torch.cpu._is_avx512_bf16_supported():
        parser.error("this processor has no AVX-512 BF16, so there is no bf16 baseline")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(run, (args, f"{folder}/store"), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
