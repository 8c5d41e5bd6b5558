"""PyTorch's wrapper, with the cheaper exchange for each layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _get_device_index
from torch.distributed.distributed_c10d import _get_default_group
from torch.distributed.utils import _to_kwargs, _verify_param_shape_across_processes
from torch.nn.parallel.distributed import _find_tensors

from .._library import InputError
from ._plan import LayerPlan, Sync, describe, routes_for
from ._reducer import Reducer

MIB = 1 << 20
# The most that is copied into one broadcast.
BROADCAST_BYTES = 250 * MIB
# PyTorch's arguments that only tune its own reducer, and change no result.
HINTS = {
    "batched_grad_copy",
    "bucket_cap_mb_list",
    "lazy_bucket_allocation",
    "skip_all_reduce_unused_params",
}
LACKING = {"delay_all_reduce_named_params", "mixed_precision", "param_to_hook_all_reduce"}


def _lacks(name: str) -> NoReturn:
    raise NotImplementedError(
        f"gw.DistributedDataParallel has no {name}; use PyTorch's own wrapper, which works "
        'on the "gradwire" back end too'
    )


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Takes the arguments of PyTorch's wrapper, and gives its gradients, on any back end.

    Where it is cheaper, a linear layer's ranks gather its inputs and output gradients, instead of
    summing its weight's gradient. `sync` is "auto", or "dense" or "factors" for all layers.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        device_mesh: Any = None,
        forward_sync_buffers: bool | None = None,
        sync: Sync = "auto",
        **others: object,
    ) -> None:
        # The parent is only for isinstance: its constructor would start a reducer of its own.
        nn.Module.__init__(self)
        for name, value in others.items():
            if name not in HINTS | LACKING:
                raise TypeError(f"DistributedDataParallel() has no argument {name!r}")
            if name in LACKING and value is not None:
                _lacks(name)
        if sync not in get_args(Sync):
            raise InputError(f'sync is {sync!r}; give "auto", "dense" or "factors"')
        if device_mesh is not None:
            if process_group is not None or device_mesh.ndim != 1:
                raise InputError("give a process_group or a device_mesh of one dimension, not both")
            process_group = device_mesh.get_group()
        self.module, self.dim, self._sync = module, dim, sync
        self.process_group = process_group or _get_default_group()
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.bucket_bytes_cap = int((25 if bucket_cap_mb is None else bucket_cap_mb) * MIB)
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        syncs_first_buffers = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        self.forward_sync_buffers = (
            syncs_first_buffers if forward_sync_buffers is None else forward_sync_buffers
        )
        parameters = self._own(module.named_parameters())
        self._place(parameters, device_ids, output_device)
        if init_sync:
            _verify_param_shape_across_processes(self.process_group, parameters)
            buffers = self._own(module.named_buffers()) if syncs_first_buffers else []
            self._broadcast(parameters + buffers)
        self._started: Reducer | None = None
        self._reducer()

    @property
    def plan(self) -> list[LayerPlan]:
        """Each layer's choice, its bytes and the reason, as of the last backward pass."""
        return describe(self._reducer().routes, self.process_group.size())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Forward passes in here leave their gradients to the next exchange."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before_forward(args, kwargs)
        output = self.module(*args, **kwargs)
        self._after_forward(output)
        return output

    def train(self, mode: bool = True) -> "DistributedDataParallel":
        return nn.Module.train(self, mode)

    def join(self, *_: object, **__: object) -> NoReturn:
        _lacks("join")

    def join_hook(self, **_: object) -> NoReturn:
        _lacks("join_hook")

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        _lacks("register_comm_hook")

    def finalize_backward(self) -> NoReturn:
        _lacks("finalize_backward")

    def _get_ddp_logging_data(self) -> dict[str, object]:
        return {}

    def _set_static_graph(self) -> None:
        self.static_graph, self._started = True, None

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not _get_default_group():
            raise InputError("a wrapper can be copied only on the default group; copy its .module")
        return vars(self) | {"process_group": None, "_started": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state | {"process_group": _get_default_group()})

    def _own(self, named: Iterator[tuple[str, Tensor]]) -> list[Tensor]:
        return [tensor for name, tensor in named if name not in self.parameters_to_ignore]

    def _place(
        self,
        parameters: list[Tensor],
        device_ids: Sequence[int | torch.device] | None,
        output_device: int | torch.device | None,
    ) -> None:
        if not any(parameter.requires_grad for parameter in parameters):
            raise InputError("no parameter of this module needs a gradient, so it needs no wrapper")
        if any(map(nn.parameter.is_lazy, parameters)):
            raise InputError("this module has lazy parameters; run it once before you wrap it")
        devices = {parameter.device for parameter in parameters}
        if len({device.type for device in devices}) > 1:
            raise InputError(f"the parameters are on {devices}; move them to one kind of device")
        self.device = parameters[0].device
        self.device_type, self.is_multi_device_module = self.device.type, len(devices) > 1
        self.device_ids = self.output_device = None
        if device_ids:
            if len(device_ids) > 1 or self.device_type == "cpu" or len(devices) > 1:
                raise InputError(
                    f"device_ids is {device_ids}, but the parameters are on {devices}; give the "
                    "one GPU that has them all, or None"
                )
            self.device_ids = [_get_device_index(device_ids[0], optional=True)]
            output_device = device_ids[0] if output_device is None else output_device
            self.output_device = _get_device_index(output_device, optional=True)

    def _reducer(self) -> Reducer:
        """A copy of the wrapper makes its own when it is first used."""
        if self._started is None:
            group = self.process_group
            routes = routes_for(self.module, self.parameters_to_ignore, group, self._sync)
            # With either, ranks may get their gradients in different orders, or twice.
            may_overlap = not (self.find_unused_parameters or self.static_graph)
            self._started = Reducer(routes, group, self.bucket_bytes_cap, may_overlap=may_overlap)
        return self._started

    def _broadcast(self, tensors: list[Tensor]) -> None:
        if tensors:
            # Through .data, so that a second forward pass does not spoil the first one's graph.
            data = [tensor.data for tensor in tensors]
            dist._broadcast_coalesced(self.process_group, data, BROADCAST_BYTES, 0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if torch.is_grad_enabled():
            self._reducer().before_forward()
        if self.forward_sync_buffers and self.require_forward_param_sync:
            self._broadcast(self._own(self.module.named_buffers()))
        if not self.device_ids or not (args or kwargs):
            return args, kwargs
        moved = _to_kwargs(args, kwargs, torch.device(self.device_type, self.device_ids[0]), False)
        return moved[0][0], moved[1][0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, output: object) -> None:
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )
        if torch.is_grad_enabled():
            outputs = list(_find_tensors(output))
            self._reducer().after_forward(outputs, syncs=self.require_backward_grad_sync)
