"""The back end "gradwire" of torch.distributed."""

import atexit
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as C10dBackend

from .._library import Error, InputError
from ._lane import Job, Lane
from ._work import Runner, Work

NAME = "gradwire"

# The methods that it lacks, and the calls of torch.distributed that reach each.
LACKING = {
    "send": "send or isend",
    "recv": "recv or irecv",
    "recv_anysource": "recv or irecv",
    "alltoall": "all_to_all, only all_to_all_single",
    "allreduce_sparse": "all_reduce of sparse tensors",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather_coalesced": "all_gather_coalesced",
    "all_gather_single_coalesced": "all_gather_single in a coalescing manager",
    "reduce_scatter_single_coalesced": "reduce_scatter_single in a coalescing manager",
    "gather_single": "gather_single",
    "reduce": "reduce",
    "monitored_barrier": "monitored_barrier",
    "set_timeout": "set_timeout, only the timeout that a group is made with",
}


def _only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise InputError(f"a rank has one device, so give one tensor, and not {len(tensors)}")
    return tensors[0]


def _join(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.reshape(-1) for piece in pieces])


def _spread(whole: Tensor, pieces: list[Tensor]) -> None:
    for piece, part in zip(pieces, whole.split([it.numel() for it in pieces]), strict=True):
        piece.data.copy_(part.view(piece.shape))


class Backend(C10dBackend):
    """One process group. PyTorch names the methods."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._open: Lane | None = Lane(store, rank, size, timeout)
        self._runner = Runner()
        self._options = C10dBackend.Options(NAME, timeout)
        atexit.register(self._leave)

    @property
    def _lane(self) -> Lane:
        if self._open is None:
            raise Error("this process group has been destroyed; make another")
        return self._open

    @property
    def options(self) -> C10dBackend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def barrier(self, opts: Any) -> Work:
        return self._runner.start(self._lane.barrier(), [], is_async=opts.asyncOp)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        job = self._lane.broadcast(_only(tensors), opts.rootRank)
        return self._runner.start(job, tensors, is_async=opts.asyncOp)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        job = self._lane.all_reduce(_only(tensors), opts.reduceOp)
        return self._runner.start(job, tensors, is_async=opts.asyncOp)

    def all_gather_single(self, result: Tensor, source: Tensor, opts: Any) -> Work:
        job = self._lane.all_gather(source, result, None)
        return self._runner.start(job, [result], is_async=opts.asyncOp)

    def reduce_scatter_single(self, result: Tensor, source: Tensor, opts: Any) -> Work:
        job = self._lane.reduce_scatter(source, result, None, opts.reduceOp)
        return self._runner.start(job, [result], is_async=opts.asyncOp)

    def all_to_all_single(
        self, result: Tensor, source: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> Work:
        sent = [rows * math.prod(source.shape[1:]) for rows in sent]
        received = [rows * math.prod(result.shape[1:]) for rows in received]
        job = self._lane.all_to_all(source, result, sent, received)
        return self._runner.start(job, [result], is_async=opts.asyncOp)

    def allgather(self, results: list[list[Tensor]], sources: list[Tensor], opts: Any) -> Work:
        pieces, source = _only(results), _only(sources)
        counts = [piece.numel() for piece in pieces]
        whole = source.new_empty(sum(counts))
        return self._spreading(self._lane.all_gather(source, whole, counts), whole, pieces, opts)

    def reduce_scatter(self, results: list[Tensor], sources: list[list[Tensor]], opts: Any) -> Work:
        pieces = _only(sources)
        whole, counts = _join(pieces), [piece.numel() for piece in pieces]
        job = self._lane.reduce_scatter(whole, _only(results), counts, opts.reduceOp)
        return self._runner.start(job, results, is_async=opts.asyncOp)

    def gather(self, results: list[list[Tensor]], sources: list[Tensor], opts: Any) -> Work:
        source, is_root = _only(sources), opts.rootRank == self.rank()
        pieces = _only(results) if is_root else []
        received = [piece.numel() for piece in pieces] or [0] * self.size()
        whole, sent = source.new_empty(sum(received)), self._just(opts.rootRank, source)
        job = self._lane.all_to_all(source, whole, sent, received)
        return self._spreading(job, whole, pieces or [whole], opts)

    def scatter(self, results: list[Tensor], sources: list[list[Tensor]], opts: Any) -> Work:
        result, is_root = _only(results), opts.rootRank == self.rank()
        pieces = _only(sources) if is_root else [result.new_empty(0)] * self.size()
        whole, sent = _join(pieces), [piece.numel() for piece in pieces]
        job = self._lane.all_to_all(whole, result, sent, self._just(opts.rootRank, result))
        return self._runner.start(job, results, is_async=opts.asyncOp)

    def abort(self) -> None:
        if self._open:
            self._open.abort("it aborted its process group")

    def shutdown(self) -> None:
        atexit.unregister(self._leave)
        self._runner.stop()
        lane, self._open = self._open, None
        if lane:
            lane.close()

    def _leave(self) -> None:
        """At exit, nobody waits for this rank's unfinished calls, which may never end."""
        if self._open and self._open.is_this_process():
            if not self._runner.is_idle():
                self._open.abort("it exited before its collectives had ended")
            self.shutdown()

    def _just(self, root: int, tensor: Tensor) -> list[int]:
        return [tensor.numel() * (rank == root) for rank in range(self.size())]

    def _spreading(self, fill: Job, whole: Tensor, pieces: list[Tensor], opts: Any) -> Work:
        def job() -> None:
            fill()
            _spread(whole, pieces)

        return self._runner.start(job, pieces, is_async=opts.asyncOp)


def _refusal(calls: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        cure = 'call it on dist.new_group(backend="gloo"), or "nccl"'
        raise NotImplementedError(f'the "{NAME}" back end has no {calls}; {cure}')

    return refuse


for _method, _calls in LACKING.items():
    setattr(Backend, _method, _refusal(_calls))


def register() -> None:
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, Backend, devices=["cpu", "cuda"])


def is_ours(group: dist.ProcessGroup, device: torch.device) -> bool:
    return group._get_backend(device).name() == NAME
