from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from arrays import DTYPES, Gpu, Host
from header import CallError, Handle, ffi, lib, tagged, text


def on_ranks(ranks, work):
    """Gives `work(comm, rank)` of each rank, which are threads."""
    made = ffi.new("char[]", lib.GW_ID_BYTES)
    Handle("comm").make_id(0, made)

    def run(rank):
        comm = Handle("comm")
        comm.join(made, rank, ranks, tagged("comm_config", timeout_seconds=120))
        try:
            return work(comm, rank)
        finally:
            ffi.release(comm.pointer)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_each_collective(place):
    def work(comm, rank):
        m = place(rank)
        own = torch.arange(6.0) + 10 * rank
        source, total, shared, swapped = (m.put(own) for _ in range(4))
        share, part, joined = m.like(own[: 2 + 2 * rank]), m.put(own[: 1 + rank]), m.like(own[:3])
        comm.all_reduce(m.device, total, lib.GW_REDUCE_SUM)
        comm.broadcast(m.device, shared, 1)
        comm.all_to_all(m.device, source, swapped, None, None)
        comm.reduce_scatter(m.device, source, share, [2, 4], lib.GW_REDUCE_AVERAGE)
        comm.all_gather(m.device, part, joined, [1, 2])
        results = [it.get().tolist() for it in (total, shared, swapped, share, joined)]
        comm.barrier()
        comm.describe(info := tagged("comm_info"))
        assert (info.rank, info.ranks, info.local_rank) == (rank, 2, rank)
        assert info.sent_bytes > 0
        assert text(info.reason)
        assert info.transport == (
            lib.GW_TRANSPORT_PEER if isinstance(m, Gpu) else lib.GW_TRANSPORT_SHM
        )
        return results

    for rank, (total, shared, swapped, share, joined) in enumerate(on_ranks(2, work)):
        assert (total, shared) == ([10, 12, 14, 16, 18, 20], [10, 11, 12, 13, 14, 15])
        assert swapped == [3 * rank + it for it in (0, 1, 2, 10, 11, 12)]
        assert (share, joined) == ([[5, 6], [7, 8, 9, 10]][rank], [0, 10, 11])


def test_each_type_and_reduction_on_the_host():
    def work(comm, rank):
        results = set()
        for dtype in DTYPES:
            own = torch.tensor([2 + rank, 5 - 2 * rank]).to(dtype)
            arrays = [Host().put(own) for _ in range(4)]
            for array, name in zip(arrays, ["SUM", "MIN", "MAX", "PRODUCT"], strict=True):
                comm.all_reduce(None, array, getattr(lib, f"GW_REDUCE_{name}"))
            results.add(tuple(value for it in arrays for value in it.get().tolist()))
        return results

    assert on_ranks(2, work) == [{(5, 8, 2, 3, 3, 5, 6, 15)}] * 2


def test_a_bad_argument_on_one_rank_fails_them_all():
    def work(comm, rank):
        with pytest.raises(CallError, match="reduction is 99") as raised:
            comm.all_reduce(None, Host().put(torch.ones(2)), 99 * rank)
        return raised.value.status

    assert on_ranks(2, work) == [lib.GW_ERROR_INPUT] * 2


def test_a_duplicate_ends_a_call_that_another_thread_is_in():
    opened = Barrier(2, timeout=120)

    def work(comm, rank):
        lane, info = Handle("comm"), tagged("comm_info")
        comm.duplicate(lane)
        # The abort would end rank 1's `duplicate` too, if it were still in it.
        opened.wait()
        if rank == 1:
            return lib.gw_barrier(lane.pointer)

        def barrier():
            while (status := lib.gw_barrier(comm.pointer)) == lib.GW_ERROR_BUSY:
                pass
            return status

        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(barrier)
            while lib.gw_comm_describe(comm.pointer, info) != lib.GW_ERROR_BUSY:
                assert not waiting.done()
            assert lib.gw_comm_free(comm.pointer) == lib.GW_ERROR_BUSY
            lane.abort("enough")
        # The message is the handle's, and not the thread's.
        assert comm.error() == "rank 0: enough"
        return waiting.result()

    assert on_ranks(2, work) == [lib.GW_ERROR_RUNTIME] * 2
