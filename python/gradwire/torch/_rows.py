"""Gradients that travel as rows: a linear layer's factors, and a sparse embedding's."""

import zlib
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _abi
from ._gradient import Factors, LazyGradient, Terms, joined, rows_of
from ._route import FUSED, Route
from ._timeline import span


class Form(IntEnum):
    NONE = 0
    DENSE = 1
    FACTORS = 2
    SPARSE = 3


class State(NamedTuple):
    """What one rank tells the others of one parameter."""

    is_used: int
    form: int
    # Those that it would send, or for a dense gradient those of its forward passes.
    rows: int = 0
    # What earlier exchanges left, which every rank should still have: rows, and a real gradient.
    shared_rows: int = 0
    fingerprint: int = 0


def state_of(route: Route, *, is_used: bool) -> State:
    if not route.is_late:
        return State(is_used, Form.DENSE, route.rows)
    gradient = route.parameter.grad
    if gradient is None:
        return State(is_used, Form.NONE)
    if route.is_sparse and gradient.is_sparse:
        route.parameter.grad = gradient = gradient.coalesce()
        return State(is_used, Form.SPARSE, gradient._nnz())
    if not isinstance(gradient, LazyGradient) or gradient.terms.is_dense:
        return State(is_used, Form.DENSE, route.rows)
    terms = gradient.terms
    if terms.was_scaled:
        terms.shared, terms.local, terms.was_scaled = [], gradient.parts(), False
    fingerprint = 0 if terms.base is None else _fingerprint(terms.base)
    return State(is_used, Form.FACTORS, rows_of(terms.local), rows_of(terms.shared), fingerprint)


def _fingerprint(matrix: Tensor) -> int:
    """Above 0. A version counter would not do, since a write through `.data` skips it."""
    mix = torch.linspace(1, 2, matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    return 1 + zlib.crc32(repr((matrix @ mix).tolist()).encode())


def are_factors(states: list[State]) -> bool:
    """Whether the ranks' gradients differ only in their own rows."""
    is_rest_shared = len({(state.shared_rows, state.fingerprint) for state in states}) == 1
    return is_rest_shared and all(state.form in (Form.NONE, Form.FACTORS) for state in states)


def are_sparse(states: list[State]) -> bool:
    return all(state.form in (Form.NONE, Form.SPARSE) for state in states)


def _gather(
    route: Route, columns: list[Tensor], counts: list[int], group: dist.ProcessGroup
) -> list[Tensor]:
    """Every rank's rows of some matrices of one type, in one call."""
    widths, most = [matrix.shape[1] for matrix in columns], max(counts)
    own = columns[0].new_zeros(most, sum(widths))
    torch.cat(columns, 1, out=own[: len(columns[0])])
    table = own.new_empty(len(counts) * most, sum(widths))
    if most:
        with span(_abi.PHASE_COMMUNICATION, [route.parameter], own.nbytes * (len(counts) - 1)):
            dist.all_gather_single(table, own, group=group)
    blocks = [table[rank * most :][:count].split(widths, 1) for rank, count in enumerate(counts)]
    return [torch.cat(pieces) for pieces in zip(*blocks, strict=True)]


def exchange_factors(route: Route, states: list[State], group: dist.ProcessGroup) -> None:
    weight = route.parameter
    gradient = weight.grad
    if not isinstance(gradient, LazyGradient):
        weight.grad = gradient = LazyGradient(weight, Terms())
    terms = gradient.terms
    own = joined(terms.local or [Factors(*(weight.new_empty(0, n) for n in weight.shape[::-1]))])
    x, dz = _gather(route, list(own), [state.rows for state in states], group)
    terms.shared, terms.local = [*terms.shared, Factors(x, dz.div_(len(states)))], []
    if id(weight) not in FUSED or terms.base is not None:
        weight.grad = gradient.dense()


def exchange_sparse(route: Route, states: list[State], group: dist.ProcessGroup) -> None:
    weight, counts = route.parameter, [state.rows for state in states]
    gradient = weight.grad
    if gradient is None:
        indices, values = weight.new_empty(1, 0, dtype=torch.int64), weight.detach()[:0]
    else:
        indices, values = gradient.indices(), gradient.values()
    [indices], [values] = (_gather(route, [it], counts, group) for it in (indices.T, values))
    values = values.div_(len(states))
    total = torch.sparse_coo_tensor(indices.T, values, weight.shape, check_invariants=False)
    weight.grad = total.coalesce()
