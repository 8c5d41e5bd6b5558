"""The start of a program that calls the stand-in NCCL, with all its ranks on one thread."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import Structure, byref, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from libcuda import allocate, cuda, made, start

nccl = ctypes.CDLL(os.environ["GRADWIRE_NCCL"])

IN_PROGRESS = 7
BF16, F32 = 9, 7
SUM, AVERAGE = 0, 4
NON_BLOCKING_STREAM = 1


class Id(Structure):
    _fields_ = (("bytes", c_ubyte * 128),)


class Config(Structure):
    """As in NCCL 2.14."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


def config(blocking: bool = False) -> Config:
    return Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, blocking)


def new_id() -> Id:
    unique = Id()
    assert nccl.ncclGetUniqueId(byref(unique)) == 0
    return unique


class Rank:
    """A communicator, with a stream and four numbers on its GPU."""

    def __init__(self, unique: Id, rank: int, size: int, gpu: int, settings: Config) -> None:
        self.rank, self.context, self.comm = rank, start(gpu), c_void_p()
        self.stream = made("cuStreamCreate", NON_BLOCKING_STREAM)
        self.data = c_uint64(allocate(16))
        self.upload([rank + 1.0] * 4)
        self.code = nccl.ncclCommInitRankConfig(
            byref(self.comm), size, unique, rank, byref(settings)
        )

    def state(self) -> int:
        state = c_int()
        assert nccl.ncclCommGetAsyncError(self.comm, byref(state)) == 0
        return state.value

    def upload(self, values: Sequence[float]) -> None:
        assert cuda.cuCtxSetCurrent(self.context) == 0
        assert cuda.cuMemcpyHtoD_v2(self.data, (c_float * 4)(*values), c_size_t(16)) == 0
        assert cuda.cuStreamSynchronize(None) == 0

    def download(self) -> list[float]:
        values = (c_float * 4)()
        assert cuda.cuCtxSetCurrent(self.context) == 0
        assert cuda.cuStreamSynchronize(self.stream) == 0
        assert cuda.cuMemcpyDtoH_v2(values, self.data, c_size_t(16)) == 0
        return list(values)

    def start_stream(self) -> bool:
        """Gives whether its work has finished."""
        assert cuda.cuCtxSetCurrent(self.context) == 0
        return bool(cuda.cuStreamQuery(self.stream) == 0)

    def all_reduce(self, count: int = 4, datatype: int = F32, op: int = SUM) -> int:
        arguments = (self.data, self.data, c_size_t(count), datatype, op, self.comm, self.stream)
        return int(nccl.ncclAllReduce(*arguments))

    def send(self, peer: int) -> int:
        return int(nccl.ncclSend(self.data, c_size_t(2), F32, peer, self.comm, self.stream))

    def receive(self, peer: int) -> int:
        second_half = c_uint64(self.data.value + 8)
        return int(nccl.ncclRecv(second_half, c_size_t(2), F32, peer, self.comm, self.stream))


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def settle(*ranks: Rank) -> list[int]:
    """Polls every rank until none is in progress."""
    until(lambda: IN_PROGRESS not in [rank.state() for rank in ranks])
    return [rank.state() for rank in ranks]


def join(*gpus: int) -> list[Rank]:
    unique = new_id()
    ranks = [Rank(unique, rank, len(gpus), gpu, config()) for rank, gpu in enumerate(gpus)]
    settle(*ranks)
    return ranks


def launch(*ranks: Rank) -> None:
    settle(*ranks)
    for rank in ranks:
        rank.start_stream()


def reduce(ranks: list[Rank], count: int = 4, datatype: int = F32, op: int = SUM) -> list[float]:
    """The first number on each rank, after an all-reduce that keeps every rule."""
    for rank in ranks:
        assert rank.all_reduce(count, datatype, op) == IN_PROGRESS
    launch(*ranks)
    return [rank.download()[0] for rank in ranks]


@contextmanager
def group() -> Iterator[None]:
    assert nccl.ncclGroupStart() == 0
    yield
    assert nccl.ncclGroupEnd() in (0, IN_PROGRESS)


def abort(*ranks: Rank) -> None:
    with group():
        for rank in ranks:
            assert nccl.ncclCommAbort(rank.comm) == 0
