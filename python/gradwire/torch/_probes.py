"""The hooks and stand-ins that mark a timeline while a profile runs."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel.distributed import _find_tensors
from torch.optim import optimizer as optimizers
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .. import _abi
from ._contention import Contention
from ._plan import dense_bytes
from ._timeline import GAP, Timeline

# The collectives of torch.distributed that are timed, and the argument that each one sends.
COLLECTIVES = {
    "all_reduce": "tensor",
    "broadcast": "tensor",
    "reduce": "tensor",
    "all_gather": "tensor",
    "all_gather_single": "input_tensor",
    "all_gather_into_tensor": "input_tensor",
    "reduce_scatter": "output",
    "reduce_scatter_single": "output",
    "reduce_scatter_tensor": "output",
    "all_to_all_single": "input",
    "barrier": "",
    "all_gather_object": "",
    "broadcast_object_list": "",
    "gather_object": "",
}

Around = Callable[..., Any]


class Probes:
    """Everything that it changes is put back when `undo` closes."""

    def __init__(self, timeline: Timeline, undo: ExitStack) -> None:
        self._timeline, self._undo = timeline, undo
        # PyTorch's wrappers that will reduce in the next backward pass.
        self._reducing: dict[int, nn.parallel.DistributedDataParallel] = {}
        self._contention = Contention()

    def watch(self, modules: list[nn.Module], *, are_compiled: bool) -> None:
        undo, watched = self._undo, set(map(id, modules))

        def before(module: nn.Module, _: object) -> None:
            if not torch.compiler.is_compiling() and id(module) in watched:
                self._on_forward()

        # A module's own hook would go into its copies, but torch.compile warns of a global one.
        if are_compiled:
            for module in modules:
                undo.enter_context(module.register_forward_pre_hook(self._on_forward, prepend=True))
        else:
            undo.enter_context(register_module_forward_pre_hook(before))
        undo.enter_context(optimizers.register_optimizer_step_pre_hook(self._on_update))
        undo.enter_context(optimizers.register_optimizer_step_post_hook(self._after_update))
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(nn.parallel.DistributedDataParallel, "forward", self._wrapped_forward)
        self._wrap(nn.DataParallel, "replicate", self._replicate)
        self._wrap(_BaseDataLoaderIter, "__next__", self._timed(_abi.PHASE_DATA))
        self._wrap(torch.optim.Optimizer, "zero_grad", self._timed(_abi.PHASE_UPDATE))
        self._wrap(nn.Module, "zero_grad", self._timed(_abi.PHASE_UPDATE))
        self._wrap(torch, "save", self._timed(_abi.PHASE_SAVE))
        self._wrap(dist, "_broadcast_coalesced", self._broadcast_buffers)
        for name, sent in COLLECTIVES.items():
            if hasattr(dist, name):
                signature = inspect.signature(getattr(dist, name))
                self._wrap(dist, name, functools.partial(self._collective, signature, sent))

    def _wrap(self, owner: Any, name: str, around: Around) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        setattr(owner, name, stand_in)
        self._undo.callback(setattr, owner, name, original)

    def _timed(self, phase: int) -> Around:
        def around(original: Around, /, *args: Any, **kwargs: Any) -> Any:
            with self._timeline.span(phase):
                return original(*args, **kwargs)

        return around

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_forward(self, *_: object) -> None:
        if self._timeline.phase == GAP:
            self._timeline.name_gaps(_abi.PHASE_DATA)
            self._timeline.switch(_abi.PHASE_COMPUTE)

    def _on_update(self, *_: object) -> None:
        # Clipping and unscaling come before a step. The step is a gap, since it may call a closure.
        self._timeline.name_gaps(_abi.PHASE_UPDATE)
        self._timeline.switch(GAP)

    def _after_update(self, *_: object) -> None:
        self._timeline.name_gaps(_abi.PHASE_UPDATE)
        self._timeline.switch(GAP)

    def _wrapped_forward(self, original: Around, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._on_forward()
        if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
            trained = [it for it in wrapper._module_parameters if it.requires_grad]
            if trained:
                self._reducing[id(wrapper)] = wrapper
        return original(wrapper, *args, **kwargs)

    def _backward(self, original: Around, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing calls it within itself.
        if torch._C._current_graph_task_id() != -1:
            return original(tensors, *args, **kwargs)
        self._timeline.name_gaps(_abi.PHASE_COMPUTE)
        self._timeline.switch(_abi.PHASE_COMPUTE)
        if self._reducing:
            self._contention.restart()
        roots = [it for it in _find_tensors(tensors) if it.requires_grad]
        with ExitStack() as hooks:
            for root in roots[:1]:
                hooks.enter_context(root.register_hook(self._queue_end))
            hooks.callback(self._timeline.switch, GAP)
            return original(tensors, *args, **kwargs)

    def _queue_end(self, _: Tensor) -> None:
        # Queued first, it runs before the callback in which a wrapper waits for its buckets.
        torch.autograd.Variable._execution_engine.queue_callback(self._on_last_gradient)

    def _on_last_gradient(self) -> None:
        wrappers, self._reducing = list(self._reducing.values()), {}
        trained = [p for it in wrappers for p in it._module_parameters if p.requires_grad]
        ranks = max((it.process_group.size() for it in wrappers), default=1)
        if ranks == 1:
            self._timeline.switch(_abi.PHASE_COMPUTE)
        else:
            sent = dense_bytes(sum(p.nbytes for p in trained), ranks)
            self._timeline.start_sending(trained, sent, self._contention.lost())

    def _replicate(self, original: Around, wrapper: Any, module: nn.Module, device_ids: Any) -> Any:
        size = sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()])
        with self._timeline.span(_abi.PHASE_REPLICATION, sent=size * (len(device_ids) - 1)):
            return original(wrapper, module, device_ids)

    def _broadcast_buffers(self, original: Around, group: Any, tensors: Any, *rest: Any) -> Any:
        with self._timeline.span(_phase_for(group), sent=sum(it.nbytes for it in tensors)):
            return original(group, tensors, *rest)

    def _collective(
        self,
        signature: inspect.Signature,
        sent: str,
        original: Around,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("async_op") or not dist.is_initialized():
            return original(*args, **kwargs)
        tensor = given.get(sent)
        size = tensor.nbytes if isinstance(tensor, Tensor) and not tensor.is_sparse else 0
        with self._timeline.span(_phase_for(given.get("group")), sent=size):
            return original(*args, **kwargs)


def _phase_for(group: Any) -> int:
    """Only a call that all ranks make can be cut into its wait and its transfer."""
    is_whole = group is None or dist.get_world_size(group) == dist.get_world_size()
    return _abi.PHASE_COMMUNICATION if is_whole else _abi.PHASE_WAITING


def time_layers(
    timeline: Timeline, layers: dict[str, nn.Module], rows: dict[str, int], undo: ExitStack
) -> None:
    """Gives computation its layers' names, and counts linear layers' rows, until `undo` closes.

    A layer's time runs until the next one starts, so it has the activation that follows it.
    """
    names = {id(layer): name for name, layer in layers.items()}

    def enter(name: str) -> None:
        if timeline.phase == _abi.PHASE_COMPUTE:
            timeline.switch(_abi.PHASE_COMPUTE, ((name, 1),))

    def before(layer: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and id(layer) in names:
            enter(names[id(layer)])

    def after(layer: nn.Module, _: object, output: object) -> None:
        if torch.compiler.is_compiling() or id(layer) not in names:
            return
        if isinstance(output, Tensor) and output.grad_fn is not None:
            name = names[id(layer)]
            output.grad_fn.register_prehook(lambda _: enter(name))
            if isinstance(layer, nn.Linear) and layer.out_features:
                rows[name] = rows.get(name, 0) + output.numel() // layer.out_features

    undo.enter_context(register_module_forward_pre_hook(before))
    undo.enter_context(register_module_forward_hook(after))
