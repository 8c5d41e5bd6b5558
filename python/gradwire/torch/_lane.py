"""A gradwire group's collectives, on tensors of any layout and type."""

import os
import socket
import warnings
from collections.abc import Callable, Sequence
from ctypes import Array, c_size_t, create_string_buffer
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _abi
from .._library import Handle, InputError, encode
from ._kernels import DTYPES, HAS_CUDA, array, device_for
from ._store import fresh_keys


def _host() -> str:
    """Ranks can share memory if this is the same for all."""
    boot, network = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
    if not (boot.exists() and network.exists()):
        return socket.gethostname()
    return f"{boot.read_text()} {network.stat().st_ino}"


def _counts(counts: Sequence[int] | None, tensor: Tensor) -> Array[c_size_t] | None:
    """Counts of the tensor's elements, as counts of those of `_flat`."""
    unit = 1 if tensor.dtype in DTYPES else tensor.element_size()
    return (c_size_t * len(counts))(*(unit * count for count in counts)) if counts else None


def _flat(tensor: Tensor) -> _abi.Input:
    """A type that the library lacks goes as its bytes."""
    if tensor.dtype in DTYPES:
        return array(tensor)
    return _abi.Input(tensor.data_ptr(), tensor.nbytes, _abi.DTYPE_U8)


def _reduction(op: dist.ReduceOp, tensor: Tensor) -> int:
    name = op.op.name
    if tensor.dtype == torch.bool:
        codes = dict.fromkeys(["SUM", "MAX", "BOR"], _abi.REDUCE_MAX)
        codes |= dict.fromkeys(["PRODUCT", "MIN", "BAND"], _abi.REDUCE_MIN)
    else:
        codes = {"SUM": _abi.REDUCE_SUM, "AVG": _abi.REDUCE_AVERAGE, "MIN": _abi.REDUCE_MIN}
        codes |= {"MAX": _abi.REDUCE_MAX, "PRODUCT": _abi.REDUCE_PRODUCT}
    if not tensor.is_floating_point():
        codes.pop("AVG", None)
    if name not in codes or (tensor.dtype not in DTYPES and tensor.dtype != torch.bool):
        raise NotImplementedError(
            f'the "gradwire" back end has no ReduceOp.{name} of {tensor.dtype}; '
            'call it on dist.new_group(backend="gloo")'
        )
    return codes[name]


Job = Callable[[], None]


class Lane:
    """Each collective checks its arguments at once, and gives a job that does the work."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._comm, self._spare, self._size = Handle("comm"), Handle("comm"), size
        keys = fresh_keys(store, "join", rank)
        keys.set(f"host/{rank}", _host())
        if rank == 0:
            hosts = {keys.get(f"host/{other}") for other in range(size)}
            made = create_string_buffer(_abi.ID_BYTES)
            self._comm.call("comm_make_id", len(hosts) > 1, made)
            keys.set("id", os.fsdecode(made.value))
        config = _abi.CommConfig(timeout_seconds=timeout.total_seconds())
        self._comm.call("comm_join", keys.get("id"), rank, size, config)
        self._comm.call("comm_duplicate", self._spare)

    def abort(self, reason: str) -> None:
        """Fails the group, even while another thread is in a call."""
        self._spare.call("comm_abort", encode(reason))

    def is_this_process(self) -> bool:
        return self._comm.is_this_process()

    def close(self) -> None:
        self._spare.close()
        self._comm.close()

    def barrier(self) -> Job:
        return lambda: self._comm.call("barrier")

    def broadcast(self, data: Tensor, root: int) -> Job:
        return self._job("broadcast", None, data, root)

    def all_reduce(self, data: Tensor, op: dist.ReduceOp) -> Job:
        return self._job("all_reduce", None, data, reduction=_reduction(op, data))

    def all_gather(self, source: Tensor, result: Tensor, counts: Sequence[int] | None) -> Job:
        return self._job("all_gather", source, result, self._shares(counts, result))

    def reduce_scatter(
        self, source: Tensor, result: Tensor, counts: Sequence[int] | None, op: dist.ReduceOp
    ) -> Job:
        shares, reduction = self._shares(counts, source), _reduction(op, source)
        return self._job("reduce_scatter", source, result, shares, reduction=reduction)

    def all_to_all(
        self, source: Tensor, result: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Job:
        shares = self._shares(sent, source), self._shares(received, result)
        return self._job("all_to_all", source, result, *shares)

    def _shares(self, counts: Sequence[int] | None, tensor: Tensor) -> Array[c_size_t] | None:
        if counts and (len(counts) != self._size or min(counts) < 0):
            raise InputError(f"{self._size} ranks need a size each, but there are {list(counts)}")
        return _counts(counts, tensor)

    def _job(
        self,
        name: str,
        source: Tensor | None,
        result: Tensor,
        *rest: object,
        reduction: int | None = None,
    ) -> Job:
        """Without a `source`, `result` is read too."""
        for tensor in (result,) if source is None else (source, result):
            if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
                raise NotImplementedError(
                    f'the "gradwire" back end has no {name} of {tensor.layout} tensors on '
                    f"{tensor.device}; give it dense ones on the CPU or a GPU"
                )
            if (tensor.device, tensor.dtype) != (result.device, result.dtype):
                raise InputError(
                    f"{name} reads {tensor.dtype} on {tensor.device}, but writes {result.dtype} "
                    f"on {result.device}; give both one type and one device"
                )
        if result.is_cuda and not HAS_CUDA:
            cure = "install it again where a CUDA toolkit is"
            message = f"gradwire was built without CUDA, so tensors go through the host; {cure}"
            warnings.warn(message, stacklevel=1)
        is_sum = reduction in (_abi.REDUCE_SUM, _abi.REDUCE_AVERAGE) and result.is_floating_point()
        is_on_gpu = result.is_cuda and HAS_CUDA and (reduction is None or is_sum)
        rest += () if reduction is None else (reduction,)

        def packed(tensor: Tensor) -> Tensor:
            tensor = tensor.resolve_conj().resolve_neg().contiguous()
            return tensor if is_on_gpu else tensor.cpu()

        def job() -> None:
            operands = [packed(result)] if source is None else [packed(source), packed(result)]
            if source is not None and _overlap(*operands):
                operands[0] = operands[0].clone()
            device = device_for(result) if is_on_gpu else None
            self._comm.call(name, device, *map(_flat, operands), *rest)
            if device:
                # If a rank is lost, queued work ends early, and only this wait tells of it.
                device.call("device_synchronize")
            if operands[-1] is not result:
                result.data.copy_(operands[-1])

        return job


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes
