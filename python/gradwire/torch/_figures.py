"""A short measurement of a group's devices and link, for the planner."""

import math
import time
import weakref
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist


class Figures(NamedTuple):
    """Every rank has the same: the slowest one's, to the nearest power of two."""

    flops_per_second: float
    memory_bytes_per_second: float
    link_bytes_per_second: float
    link_latency_seconds: float
    # Whether all devices round alike, without which replicas that each make the update would drift.
    are_alike: bool


_measured: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Figures]] = (
    weakref.WeakKeyDictionary()
)


def figures_of(group: dist.ProcessGroup, device: torch.device) -> Figures:
    """A collective, the first time for each group."""
    known = _measured.setdefault(group, {})
    if device.type not in known:
        with torch.autocast(device.type, enabled=False):
            known[device.type] = _measure(group, device)
    return known[device.type]


def _measure(group: dist.ProcessGroup, device: torch.device) -> Figures:
    is_gpu, ranks = device.type == "cuda", group.size()

    def seconds(job: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            job()
            if is_gpu:
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times[1:])

    # Each job takes a few milliseconds, and the array is larger than a cache.
    side, sent = (2048, 1 << 23) if is_gpu else (512, 1 << 20)
    array = torch.zeros(1 << 24, dtype=torch.float32, device=device)
    matrix = array[: side * side].view(side, side)
    latency = seconds(lambda: dist.all_reduce(array[:1], group=group)) / 2
    link = seconds(lambda: dist.all_reduce(array[:sent], group=group))
    times = [seconds(lambda: matrix @ matrix), seconds(array.neg_), link, latency]

    own = torch.tensor([*times, _signature(device)], dtype=torch.float64, device=device)
    table = own.new_empty(ranks * len(own))
    dist.all_gather_single(table, own, group=group)
    *columns, signatures = table.view(ranks, -1).T.tolist()
    product, sweep, link, latency = map(max, columns)
    rates = [2 * side**3 / product, 2 * array.nbytes / sweep]
    rates += [8 * sent * max(ranks - 1, 1) / ranks / link, latency]
    flops, memory, link, latency = (2.0 ** round(math.log2(rate)) for rate in rates)
    return Figures(flops, memory, link, latency, len(set(signatures)) == 1)


def _signature(device: torch.device) -> int:
    if device.type == "cuda":
        return zlib.crc32(torch.cuda.get_device_name(device).encode())
    # The fused update has the same bits with AVX2 and AVX-512.
    kind = torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX2")
    return zlib.crc32(kind.encode())
