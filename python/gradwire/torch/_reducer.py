"""Averaging a module's gradients over the ranks, in and after its backward pass."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _abi
from .._library import Error
from ._backend import is_ours
from ._buckets import Bucket, grouped
from ._route import ROUTES, Route
from ._rows import (
    Form,
    State,
    are_factors,
    are_sparse,
    exchange_factors,
    exchange_sparse,
    state_of,
)
from ._timeline import span

# Shared memory has next to no latency, and a gradient that is reduced alone is not copied.
SHARED_MEMORY_CAP = 1 << 18
# A layer goes to a bucket after so many dense exchanges in a row.
PATIENCE = 3
# The buckets' members are looked at again once in so many exchanges, since looking stalls a GPU.
REVIEW_PERIOD = 16


class Reducer:
    """Every choice that shapes a collective is made from what all ranks have told each other."""

    def __init__(
        self, routes: list[Route], group: dist.ProcessGroup, cap: int, *, may_overlap: bool
    ) -> None:
        self.routes, self._group = routes, group
        self._device = routes[0].parameter.device
        self._averages = is_ours(group, self._device)
        # There the all-reduce is work for the same cores, so nothing would hide it.
        is_shared_memory = self._averages and self._device.type == "cpu"
        self._overlaps = may_overlap and not is_shared_memory
        self._cap = min(cap, SHARED_MEMORY_CAP) if is_shared_memory else cap
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[int, int] = {}
        # The ids of parameters that have had a gradient since the last exchange.
        self._used: set[int] = set()
        self._exchanges, self._is_armed = 0, False
        ROUTES.update({id(route.parameter): route for route in routes})
        weakref.finalize(self, _remove, _hook(routes, _weakly(self._on_gradient)))
        flags = [route.parameter.requires_grad for route in routes]
        is_trained = torch.tensor(flags, dtype=torch.float32, device=self._device)
        dist.all_reduce(is_trained, group=group)
        for route, ranks in zip(routes, is_trained.tolist(), strict=True):
            route.is_expected = ranks > 0
        self._lay_out()

    def before_forward(self) -> None:
        # A backward pass that raised has left its state.
        if self._is_queued and torch._C._current_graph_task_id() == -1:
            self._reset()

    def after_forward(self, outputs: list[Tensor], *, syncs: bool) -> None:
        """Arms the next backward pass, and any later one that comes through these outputs."""
        # A network that is frozen whole, as a GAN's is for the other's step, has nothing to send.
        if any(route.parameter.requires_grad for route in self.routes):
            self._is_armed = syncs
            for output in outputs if syncs else []:
                if output.grad_fn is not None:
                    output.register_hook(_weakly(self._on_output))

    def _lay_out(self) -> None:
        # Gradients come in about the reverse of the parameters' order.
        dense = [route.parameter for route in reversed(self.routes) if route.has_bucket]
        self._buckets = [self._bucket(members) for members in grouped(dense, self._cap)]
        self._bucket_of = {id(p): at for at, it in enumerate(self._buckets) for p in it.parameters}
        self._reset()

    def _bucket(self, parameters: list[Tensor]) -> Bucket:
        return Bucket(parameters, self._group, averages=self._averages)

    def _reset(self) -> None:
        self._is_queued, self._started = False, 0
        self._awaited = [set(map(id, bucket.parameters)) for bucket in self._buckets]

    def _on_output(self, _: Tensor) -> None:
        self._is_armed = True
        # Not under torch.autograd.grad or backward(inputs=...), which may accumulate nothing.
        if torch.autograd._is_checkpoint_valid():
            self._queue()

    def _queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._used.add(id(parameter))
        if not self._is_armed:
            return
        self._queue()
        at = self._bucket_of.get(id(parameter))
        if at is None or not self._overlaps:
            return
        if at < self._started:
            raise Error(
                f"layer {ROUTES[id(parameter)].layer} got two gradients in one backward pass, as "
                "under reentrant checkpointing; pass use_reentrant=False to checkpoint, or "
                "static_graph=True to the wrapper"
            )
        self._awaited[at].discard(id(parameter))
        with torch.no_grad():
            while self._started < len(self._buckets) and not self._awaited[self._started]:
                self._start_next()

    def _start_next(self) -> None:
        self._buckets[self._started].start(is_async=True)
        self._started += 1

    @torch.no_grad()
    def _finish(self) -> None:
        # Reentrant checkpointing runs a backward pass within a node of the real one.
        if (outer := torch._C._current_autograd_node()) is not None:

            def queue_again(*_: object) -> None:
                hook.remove()
                torch.autograd.Variable._execution_engine.queue_callback(self._finish)

            hook = outer.register_hook(queue_again)
            return
        try:
            with torch.autocast(self._device.type, enabled=False):
                self._exchange()
        finally:
            self._is_armed = False
            self._used.clear()
            self._reset()
            for route in self.routes:
                route.rows = 0

    def _exchange(self) -> None:
        # Other ranks may have started buckets that wait here for an unused parameter.
        while self._overlaps and self._started < len(self._buckets):
            self._start_next()
        self._exchanges += 1
        is_review = self._exchanges % REVIEW_PERIOD == 0
        states = self._share_states(is_needed=is_review or not self._overlaps)
        unused = {id(it.parameter) for it, its in states if not any(one.is_used for one in its)}
        for bucket in self._buckets:
            if not self._overlaps:
                if unused.issuperset(map(id, bucket.parameters)):
                    continue
                bucket.start(is_async=False)
            bucket.finish(unused)
        had_buckets = [route.has_bucket for route in self.routes]
        for route, its in states:
            if id(route.parameter) in unused:
                route.is_expected &= not is_review
            elif not route.has_bucket:
                self._exchange_late(route, its)
                route.is_expected = True
            elif route.limit:
                route.last_rows = sum(state.rows for state in its)
                is_few = 0 < 2 * route.last_rows <= route.limit and not route.was_used_outside
                route.is_late, route.dense_streak = is_review and is_few, 0
        if had_buckets != [route.has_bucket for route in self.routes]:
            self._lay_out()

    def _share_states(self, *, is_needed: bool) -> list[tuple[Route, list[State]]]:
        """Each route's state on each rank, or nothing if this rank has no use for them."""
        own = [state_of(route, is_used=id(route.parameter) in self._used) for route in self.routes]
        is_gpu, ranks = self._device.type == "cuda", self._group.size()
        sent = torch.tensor(own, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        sent = sent.to(self._device, non_blocking=True)
        table = sent.new_empty(ranks * len(own), len(State._fields))
        with span(_abi.PHASE_COMMUNICATION, sent=sent.nbytes * (ranks - 1)):
            dist.all_gather_single(table, sent, group=self._group)
        if not is_needed and len(self._used) == len(self._bucket_of) == len(self.routes):
            return []
        by_route = table.view(ranks, len(own), -1).transpose(0, 1).tolist()
        pairs = zip(self.routes, by_route, strict=True)
        return [(route, list(map(State._make, its))) for route, its in pairs]

    def _exchange_late(self, route: Route, states: list[State]) -> None:
        if route.is_sparse and are_sparse(states):
            exchange_sparse(route, states, self._group)
            return
        is_first, rows = route.last_rows is None, sum(state.rows for state in states)
        route.last_rows = rows = rows + max(state.shared_rows for state in states)
        route.was_factored = route.is_late and are_factors(states) and rows <= route.limit
        is_any_dense = any(state.form == Form.DENSE for state in states)
        route.was_used_outside = route.is_late and is_any_dense and rows <= route.limit
        route.dense_streak = 0 if route.was_factored else route.dense_streak + 1
        if route.was_factored:
            exchange_factors(route, states, self._group)
            return
        bucket = self._bucket([route.parameter])
        bucket.start(is_async=False)
        bucket.finish(set())
        route.is_late &= route.is_sparse or not (is_first or route.dense_streak >= PATIENCE)


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A hook that does not keep its reducer alive."""
    reference = weakref.WeakMethod(method)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def hook(tensor: Tensor) -> None:
        if alive := reference():
            alive(tensor)

    return hook  # type: ignore[no-any-return]


def _hook(routes: list[Route], hook: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Frozen parameters get it too, since they may thaw."""
    hooks = []
    for parameter in (route.parameter for route in routes):
        if parameter.is_floating_point() or parameter.is_complex():
            was_trained = parameter.requires_grad
            hooks.append(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
            parameter.requires_grad_(was_trained)
    return hooks


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
