"""Times NCCL's f32 sum through PyTorch at its best settings, and prints JSON for each size.

torch_nccl.py [--device cpu] --ranks N BYTES...

A size's time is rank 0's best median over eager calls and CUDA graph replays, and over NCCL's own
choice of algorithm, its ring and its tree. `--device cpu` takes Gloo, and only shows that it runs.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from torch_gpu import event_times

ALGORITHMS = ["", "Ring", "Tree"]
# Fixed numbers, since all ranks must make the same calls. A graph hides PyTorch's time per call.
EAGER_CALLS, CALLS_IN_GRAPH, REPLAYS = 101, 20, 9


def gpu_times(job: Callable[[], object]) -> dict[str, float]:
    """A graph cannot be captured on the default stream."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        event_times(job, CALLS_IN_GRAPH)
        eager = statistics.median(event_times(job, EAGER_CALLS))
        graph = torch.cuda.CUDAGraph()
        # PyTorch's watchdog calls the driver from a thread of its own.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            for _ in range(CALLS_IN_GRAPH):
                job()
        replay = statistics.median(event_times(graph.replay, REPLAYS))
    return {"eager": eager, "graph": replay / CALLS_IN_GRAPH}


def times_of(size: int, device: torch.device) -> dict[str, float]:
    data = torch.ones(size // 4, device=device)
    start = time.perf_counter()
    dist.all_reduce(data)
    if not torch.all(data == dist.get_world_size()):
        raise RuntimeError(f"the sum of {size} bytes is wrong")
    if device.type == "cpu":
        return {"on the CPU": 1e3 * (time.perf_counter() - start)}
    data.zero_()
    torch.cuda.synchronize()
    return gpu_times(lambda: dist.all_reduce(data))


def run_rank(rank: int, args: argparse.Namespace, algorithm: str, folder: Path) -> None:
    # All ranks are on this host, so nothing need listen beyond it.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if algorithm:
        os.environ["NCCL_ALGO"] = f"allreduce:{algorithm}"
    device, backend = torch.device("cpu"), "gloo"
    if args.device == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    store = (folder / "store").as_uri()
    dist.init_process_group(backend, store, rank=rank, world_size=args.ranks)
    times = [times_of(size, device) for size in args.sizes]
    if rank == 0:
        (folder / "times").write_text(json.dumps(times))
    dist.destroy_process_group()


def measure(args: argparse.Namespace, algorithm: str) -> list[dict[str, float]]:
    """NCCL reads its settings as it starts, so each gets new processes."""
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
            run_rank,
            (args, algorithm, Path(name)),
            args.ranks,
            start_method="spawn" if args.device == "cuda" else "fork",
        )
        times: list[dict[str, float]] = json.loads((Path(name) / "times").read_text())
    label = f"{algorithm.lower()}, " if algorithm else ""
    return [{label + setting: ms for setting, ms in one.items()} for one in times]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()
    algorithms, library = [""], "Gloo stood in for NCCL"
    if args.device == "cuda":
        if (count := torch.cuda.device_count()) < args.ranks:
            parser.error(f"PyTorch {torch.__version__} sees {count} GPUs, and needs {args.ranks}")
        version = torch.cuda.nccl.version()
        algorithms, library = ALGORITHMS, f"NCCL {'.'.join(map(str, version))}"
    results = [measure(args, algorithm) for algorithm in algorithms]
    for size, *parts in zip(args.sizes, *results, strict=True):
        ms, setting = min((ms, setting) for part in parts for setting, ms in part.items())
        line = {"bytes": size, "median_ms": ms, "setting": setting, "library": library}
        print(json.dumps({"event": "peer", **line}))


if __name__ == "__main__":
    main()
