"""A linear layer's weight gradient, held as the rows of its two factors.

It is a tensor to PyTorch. Adding another, scaling, zeroing and the 2-norm keep it as factors, so
accumulation, clipping and `zero_grad` do. Any other use makes it dense, for good.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _abi
from . import _kernels

aten = torch.ops.aten


class Factors(NamedTuple):
    """Stands for `dz.T @ x`. Both are contiguous, in the weight's type, and never written to."""

    x: Tensor
    dz: Tensor


def joined(parts: list[Factors]) -> Factors:
    if len(parts) == 1:
        return parts[0]
    return Factors(torch.cat([it.x for it in parts]), torch.cat([it.dz for it in parts]))


def rows_of(parts: list[Factors]) -> int:
    return sum(len(part.x) for part in parts)


@dataclass
class Terms:
    """A gradient is the sum of these. Its aliases share them."""

    # Every rank has the same.
    shared: list[Factors] = field(default_factory=list)
    # This rank's own, which are yet to be averaged.
    local: list[Factors] = field(default_factory=list)
    # Ranks may have scaled the shared ones by different numbers, so they must be averaged again.
    was_scaled: bool = False
    base: Tensor | None = None
    # Other code may hold the base, so it must be the whole gradient from now on.
    is_dense: bool = False


class LazyGradient(Tensor):
    terms: Terms

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, terms: Terms) -> Self:
        made = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        made.terms = terms
        return made

    def __init__(self, like: Tensor, terms: Terms) -> None:
        pass

    def parts(self) -> list[Factors]:
        return self.terms.shared + self.terms.local

    def factors(self) -> Factors | None:
        """All of it as one product, if it is no more than that."""
        if self.terms.base is not None:
            return None
        empty = (torch.empty(0, n, dtype=self.dtype, device=self.device) for n in self.shape[::-1])
        return joined(self.parts() or [Factors(*empty)])

    def add_products_to(self, total: Tensor | None) -> Tensor:
        """Adds to `total` in place, or to zeros."""
        if self.terms.local:
            x, dz = joined(self.terms.local)
            with torch.autocast(self.device.type, enabled=False):
                total = dz.T @ x if total is None else total.addmm_(dz.T, x)
        if total is None:
            total = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        if self.terms.shared:
            x, dz = joined(self.terms.shared)
            if _kernels.can_take(total) and total.is_contiguous():
                # This gives the same bits on every rank, whatever its threads and its alignment.
                descent = _abi.OptimizerDesc(kind=_abi.OPTIMIZER_SGD, step=1, lr=1.0)
                _kernels.linear_update(descent, x, -dz, total)
            else:
                total.addmm_(dz.T, x)
        return total

    def dense(self) -> Tensor:
        """The real tensor that it stands for from now on."""
        terms = self.terms
        if terms.base is None or self.parts():
            with torch.inference_mode(False), torch.no_grad():
                terms.base = self.add_products_to(terms.base)
        terms.shared, terms.local, terms.is_dense = [], [], True
        return terms.base

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = _RULES.get(op)
        if rule and (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        wrappers: dict[int, Tensor] = {}

        def unwrap(lazy: LazyGradient) -> Tensor:
            wrappers[id(lazy.dense())] = lazy
            return lazy.dense()

        args, kwargs = tree_map_only(LazyGradient, unwrap, (args, kwargs))
        result = op(*args, **kwargs)
        if not op._schema.is_mutable:
            return result
        return tree_map_only(Tensor, lambda it: wrappers.get(id(it), it), result)

    # What follows reads a tensor's memory with no operator.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, LazyGradient):
            value = LazyGradient(value, Terms(base=value, is_dense=True))
        # This takes its type and its device.
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.terms = value.terms

    def data_ptr(self) -> int:
        return self.dense().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.dense().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.dense().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())


def _is_lazy(tensor: object) -> bool:
    return isinstance(tensor, LazyGradient) and not tensor.terms.is_dense


def _is_product(tensor: Any) -> bool:
    return _is_lazy(tensor) and tensor.terms.base is None


def _are_alike(a: Tensor, b: object) -> bool:
    if not isinstance(b, Tensor) or b.layout != torch.strided:
        return False
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.is_complex()
    return isinstance(value, int | float)


def _clone(it: LazyGradient, **_: object) -> Any:
    """A copy is for looking at, and leaves the gradient as it is."""
    if not _is_lazy(it):
        return NotImplemented
    base = it.terms.base
    return it.add_products_to(None if base is None else base.clone())


def _add_(to: Tensor, other: Any, alpha: float = 1) -> Any:
    if not (_is_product(other) and alpha == 1 and _are_alike(other, to)):
        return NotImplemented
    if isinstance(to, LazyGradient) and _is_lazy(to):
        to.terms.local = to.terms.local + other.parts()
    else:
        other.add_products_to(to.dense() if isinstance(to, LazyGradient) else to)
    return to


def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    if not (alpha == 1 and _are_alike(a, b) and _are_alike(b, a)):
        return NotImplemented
    if _is_product(a) and _is_product(b):
        return LazyGradient(a, Terms(local=a.parts() + b.parts()))
    return NotImplemented


def _scale_(it: Any, number: Any, operator: Callable[[Tensor, Any], Tensor]) -> Any:
    if not (_is_product(it) and _is_number(number)):
        return NotImplemented
    terms = it.terms
    terms.shared = [Factors(x, operator(dz, number)) for x, dz in terms.shared]
    terms.local = [Factors(x, operator(dz, number)) for x, dz in terms.local]
    terms.was_scaled = True
    return it


def _zero_(it: LazyGradient) -> Any:
    if not _is_product(it):
        return NotImplemented
    it.terms.shared, it.terms.local = [], []
    return it


def _norm(it: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if not _is_product(it) or order not in (2, None) or dim or keepdim:
        return NotImplemented
    # The squared norm of dz.T @ x is the inner product of the factors' Gram matrices. Rows that
    # nearly cancel lose digits in that, so it is found in f64.
    x, dz = (factor.double() for factor in it.factors())
    squared = ((x @ x.T) * (dz @ dz.T)).sum()
    return squared.clamp(min=0).sqrt().to(options.get("dtype") or it.dtype)


def _each_in_place(single: Callable[..., Tensor]) -> Callable[..., None]:
    """A foreach operator with one argument for all its tensors, as a loop."""

    def loop(tensors: list[Tensor], *rest: object) -> None:
        for tensor in tensors:
            single(tensor, *rest)

    return loop


def _new_empty(it: LazyGradient, size: list[int], stride: list[int], **options: Any) -> Any:
    """With `_copy_`, this is how autograd takes a gradient that something else still holds."""
    is_same = (tuple(size), tuple(stride)) == (it.shape, it.stride())
    is_same &= (options.get("dtype") or it.dtype, options.get("device") or it.device) == (
        it.dtype,
        it.device,
    )
    return LazyGradient(it, Terms()) if is_same and _is_product(it) else NotImplemented


def _copy_(to: Any, source: Any, non_blocking: bool = False) -> Any:
    if not (_is_product(to) and _is_product(source) and _are_alike(to, source)):
        return NotImplemented
    to.terms.shared, to.terms.local = [], source.parts()
    return to


def _alias(it: LazyGradient) -> Tensor:
    return LazyGradient(it, it.terms)


_RULES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _clone,
    aten.new_empty_strided.default: _new_empty,
    aten.copy_.default: _copy_,
    aten.add.Tensor: _add,
    aten.add_.Tensor: _add_,
    aten.mul_.Tensor: lambda it, number: _scale_(it, number, torch.mul),
    aten.mul_.Scalar: lambda it, number: _scale_(it, number, torch.mul),
    aten.div_.Tensor: lambda it, number: _scale_(it, number, torch.div),
    aten.div_.Scalar: lambda it, number: _scale_(it, number, torch.div),
    aten.zero_.default: _zero_,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: lambda tensors, order=2, dtype=None: [
        torch.linalg.vector_norm(it, order, dtype=dtype) for it in tensors
    ],
    aten._foreach_mul_.Tensor: _each_in_place(Tensor.mul_),
    aten._foreach_mul_.Scalar: _each_in_place(Tensor.mul_),
    aten._foreach_div_.Scalar: _each_in_place(Tensor.div_),
    aten._foreach_zero_.default: _each_in_place(Tensor.zero_),
}
