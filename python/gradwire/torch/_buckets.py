"""Averaging dense gradients, the small ones together."""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _abi
from ._gradient import LazyGradient
from ._kernels import is_packed
from ._plan import dense_bytes
from ._timeline import span


def real_gradient(parameter: Tensor) -> Tensor | None:
    """Its gradient, which from now on is a real, dense tensor."""
    gradient = parameter.grad
    if isinstance(gradient, LazyGradient):
        parameter.grad = gradient.dense()
    elif gradient is not None and gradient.is_sparse:
        parameter.grad = gradient.to_dense()
    return parameter.grad


def _laid_like(parameter: Tensor, memory: Tensor) -> Tensor:
    """With the strides that autograd gives its gradient."""
    if is_packed(parameter):
        return memory.as_strided(parameter.shape, parameter.stride())
    return memory.view(parameter.shape)


class Bucket:
    """Parameters of one type and device, whose gradients take one all-reduce.

    A lone gradient is reduced where it lies. Several are copied to one array, and back.
    """

    def __init__(
        self, parameters: list[Tensor], group: dist.ProcessGroup, *, averages: bool
    ) -> None:
        self.parameters, self._group, self._averages = parameters, group, averages
        self._flat: Tensor | None = None
        self._views: list[Tensor] = []
        self._work: dist.Work | None = None
        self._sent = dense_bytes(sum(it.nbytes for it in parameters), group.size())

    def start(self, *, is_async: bool) -> None:
        """A parameter with no gradient gives zeros."""
        gradients = [real_gradient(parameter) for parameter in self.parameters]
        first, gradient = self.parameters[0], gradients[0]
        is_alone = len(gradients) == 1 and gradient is not None and is_packed(first)
        if is_alone and gradient is not None and gradient.stride() == first.stride():
            self._flat, self._views = gradient.detach().as_strided([first.numel()], [1]), [gradient]
        else:
            self._fill(gradients)
        assert self._flat is not None
        flat = torch.view_as_real(self._flat) if self._flat.is_complex() else self._flat
        if not self._averages:
            flat.div_(self._group.size())
        op = dist.ReduceOp.AVG if self._averages else dist.ReduceOp.SUM
        if is_async:
            self._work = dist.all_reduce(flat, op, self._group, async_op=True)
        else:
            with span(_abi.PHASE_COMMUNICATION, self.parameters, self._sent):
                dist.all_reduce(flat, op, self._group)

    def finish(self, unused: set[int]) -> None:
        """Gives each parameter its average, but for those that no rank used, by their ids."""
        work, self._work = self._work, None
        if work:
            with span(_abi.PHASE_COMMUNICATION, self.parameters, self._sent):
                work.wait()
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if id(parameter) in unused or parameter.grad is view:
                continue
            if parameter.grad is None:
                parameter.grad = view.clone()
            else:
                parameter.grad.copy_(view)
        if len(self.parameters) == 1:
            self._flat, self._views = None, []

    def _fill(self, gradients: list[Tensor | None]) -> None:
        if self._flat is None:
            sizes = [parameter.numel() for parameter in self.parameters]
            self._flat = self.parameters[0].new_empty(sum(sizes))
            self._views = list(map(_laid_like, self.parameters, self._flat.split(sizes)))
        for view, gradient in zip(self._views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)


def grouped(parameters: list[Tensor], cap: int) -> list[list[Tensor]]:
    """Cuts parameters into buckets of about `cap` bytes, in the order that their last ones come."""
    buckets: list[list[Tensor]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        if parameter.nbytes >= cap:
            buckets.append([parameter])
            continue
        kind = parameter.device, parameter.dtype
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append(parameter)
        if size + parameter.nbytes < cap:
            filling[kind] = bucket, size + parameter.nbytes
        else:
            buckets.append(bucket)
    return buckets + [bucket for bucket, _ in filling.values()]
