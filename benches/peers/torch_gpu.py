"""Times PyTorch on a GPU at its best settings, and prints a line of JSON for each job.

torch_gpu.py [--device cpu] JOB...

A job is one argument: "gemm DTYPE M,N,K", "update DTYPE ROWS,IN,OUT", "conv DTYPE BATCH MODEL" or
"step DTYPE BATCH MODEL". Its time is the best median over eager calls and CUDA graph replays, and
for GEMM over cuBLAS and cuBLASLt. Convs are channels-last, with the algorithms that cuDNN's search
finds. `--device cpu` only shows that the jobs run.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable

import torch

from torch_model import Model, conv_passes

Job = Callable[[], object]
DTYPES = {"f32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16}
# As in `gradwire bench`: the seconds of warm-up and of timed runs, and the limits on their number.
BUDGETS = (0.2, 1.0)
RUNS = (9, 10_001)


def gemm(device: str, dtype: torch.dtype, shape: str) -> Job:
    m, n, k = map(int, shape.split(","))
    a, b, c = (
        2 * torch.rand(size, device=device, dtype=dtype) - 1 for size in [(m, k), (n, k), (m, n)]
    )
    return lambda: torch.mm(a, b.T, out=c)


def update(device: str, dtype: torch.dtype, shape: str) -> Job:
    """A linear layer's backward pass and a step of fused Adam, on f32 weights."""
    rows, ins, outs = map(int, shape.split(","))
    x, dz = (torch.rand(rows, width, device=device, dtype=dtype) for width in (ins, outs))
    weight, bias = torch.rand(outs, ins, device=device), torch.rand(outs, device=device)
    # Autocast keeps this from the forward pass.
    rounded = weight.to(dtype)
    optimizer = torch.optim.Adam([weight, bias], 1e-9, fused=True, capturable=device == "cuda")

    def job() -> torch.Tensor:
        dx = dz @ rounded
        weight.grad, bias.grad = (dz.T @ x).float(), dz.sum(0, dtype=torch.float32)
        optimizer.step()
        return dx

    return job


def load(device: str, dtype: torch.dtype, arguments: str) -> tuple[Model, torch.Tensor]:
    batch, path = arguments.split(maxsplit=1)
    model = Model.load(path).to(device, dtype).to(memory_format=torch.channels_last)
    x = torch.rand(int(batch), *model.spec["input"], device=device, dtype=dtype)
    return model, x.to(memory_format=torch.channels_last)


def conv(device: str, dtype: torch.dtype, arguments: str) -> Job:
    return conv_passes(*load(device, dtype, arguments))


def step(device: str, dtype: torch.dtype, arguments: str) -> Job:
    """A step of fused Adam on f32 weights, over a batch that is already on the device."""
    model, x = load(device, torch.float32, arguments)
    y = torch.randint(max(2, model.outputs), x.shape[:1], device=device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True, capturable=device == "cuda")

    def job() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
            output = model(x)
        torch.autograd.backward(model.loss(output.float(), y))
        optimizer.step()

    return job


def event_times(job: Job, runs: int) -> list[float]:
    """Queues the runs back to back, with an event between each two."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        job()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def median_ms(job: Job) -> float:
    # The first run searches for algorithms, so it says nothing of how many runs will fit.
    event_times(job, 1)
    start, times = time.perf_counter(), event_times(job, 1)
    for budget in BUDGETS:
        fit = int(budget * len(times) / (time.perf_counter() - start))
        start, times = time.perf_counter(), event_times(job, min(max(fit, RUNS[0]), RUNS[1]))
    return statistics.median(times)


def gpu_times(make: Callable[[], Job], libraries: list[str]) -> dict[str, float]:
    """The median under each setting. A graph cannot be captured on the default stream."""
    times = {}
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        job = make()
        for library in libraries:
            torch.backends.cuda.preferred_blas_library(library)
            label = f"{library}, " if len(libraries) > 1 else ""
            times[f"{label}eager"] = median_ms(job)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                job()
            times[f"{label}graph"] = median_ms(graph.replay)
    return times


def run(device: str, text: str) -> dict[str, object]:
    kind, dtype, arguments = text.split(maxsplit=2)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = dtype == "tf32"

    def make() -> Job:
        makers = {"gemm": gemm, "update": update, "conv": conv, "step": step}
        return makers[kind](device, DTYPES[dtype], arguments)

    if device == "cuda":
        times = gpu_times(make, ["cublas", "cublaslt"] if kind == "gemm" else ["cublas"])
    else:
        job, start = make(), time.perf_counter()
        job()
        times = {"on the CPU": 1e3 * (time.perf_counter() - start)}
    best = min(times, key=times.__getitem__)
    return {"event": "peer", "median_ms": times[best], "setting": best, "torch": torch.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("jobs", nargs="+")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} sees no GPU; install a build of it for CUDA")
    torch.backends.cudnn.benchmark = True
    for job in args.jobs:
        print(json.dumps(run(args.device, job)), flush=True)
        # Gives the job's memory back. Without a GPU this does nothing.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
