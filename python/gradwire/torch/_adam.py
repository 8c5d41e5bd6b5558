"""Adam and AdamW on gradwire's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from .. import _abi
from .._library import InputError
from . import _kernels
from ._gradient import LazyGradient
from ._route import FUSED

MOMENTS = ("exp_avg", "exp_avg_sq")
# A group with any of these is left to PyTorch's own code.
FOREIGN = ("amsgrad", "maximize", "capturable", "differentiable")


class _Fused(torch.optim.Adam):
    """PyTorch's optimizer, with its state and its groups, but for the arithmetic of a step."""

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        def real(betas: Any) -> Any:
            return tuple(float(beta) if isinstance(beta, int) else beta for beta in betas)

        if len(args) > 1:
            args = (args[0], real(args[1]), *args[2:])
        if "betas" in kwargs:
            kwargs["betas"] = real(kwargs["betas"])
        super().__init__(params, *args, **kwargs)
        # So GradScaler unscales the gradients itself, and skips the step if any is not finite.
        self._step_supports_amp_scaling = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._claim()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._claim()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. `closure` runs first, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            ours: list[Tensor] = []
            theirs: list[Tensor] = []
            # A scheduler may round to just below 0, and a tied parameter may be listed twice.
            is_descent, seen = not group["capturable"] and float(group["lr"]) >= 0, set()
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                is_ours = is_descent and _suits(group, parameter) and not parameter.grad.is_sparse
                if is_ours and parameter.data_ptr() not in seen:
                    ours.append(parameter)
                    seen.add(parameter.data_ptr())
                else:
                    theirs.append(parameter)
            if theirs:
                with torch.set_grad_enabled(group["differentiable"]):
                    self._step_in_pytorch(group | {"params": theirs})
            if ours:
                with torch.no_grad():
                    self._step_in_gradwire(group, ours)
        return loss

    def _claim(self) -> None:
        for group in self.param_groups:
            FUSED.update({id(p): self for p in group["params"] if _suits(group, p)})

    def _step_in_gradwire(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        # By device and by the step's number, which is lower for a parameter that has been unused.
        dense: dict[tuple[torch.device, int], list[tuple[Tensor, Tensor, _abi.Input]]] = {}
        for parameter in parameters:
            moments = self._moments(parameter)
            step, gradient = int(self.state[parameter]["step"]) + 1, parameter.grad
            assert gradient is not None
            if isinstance(gradient, LazyGradient):
                if parameter.is_contiguous() and (factors := gradient.factors()):
                    _kernels.linear_update(_rule(group, step), *factors, parameter, moments)
                    continue
                gradient = gradient.dense()
            if not _is_laid_like(gradient, parameter):
                gradient = torch.empty_like(parameter).copy_(gradient)
            dense.setdefault((parameter.device, step), []).append((parameter, gradient, moments))
        for (_, step), tensors in dense.items():
            _kernels.update(_rule(group, step), tensors)
        torch._foreach_add_([self.state[parameter]["step"] for parameter in parameters], 1)
        # So autograd refuses a graph that was made with the old weights.
        torch.autograd.graph.increment_version(parameters)

    def _moments(self, parameter: Tensor) -> _abi.Input:
        """Both moments as one array, of which the state has views."""
        state, size = self.state[parameter], parameter.numel()
        first, second = (state.get(name) for name in MOMENTS)
        are_ours = all(it is not None and _is_laid_like(it, parameter) for it in (first, second))
        if not are_ours or second.data_ptr() != first.data_ptr() + parameter.nbytes:
            halves = parameter.new_zeros(2, size)
            views = [half.as_strided(parameter.shape, parameter.stride()) for half in halves]
            for view, old in zip(views, (first, second), strict=True):
                if old is not None:
                    if old.shape != parameter.shape:
                        raise _misfit(old, parameter)
                    view.copy_(old)
            step = torch.tensor(float(state.get("step", 0)), dtype=torch.float32, device="cpu")
            state.update(step=step, **dict(zip(MOMENTS, views, strict=True)))
        return _abi.Input(state["exp_avg"].data_ptr(), 2 * size, _abi.DTYPE_F32)

    def _step_in_pytorch(self, group: dict[str, Any]) -> None:
        lists: list[list[Tensor]] = [[] for _ in range(6)]
        has_complex = self._init_group(group, *lists)  # type: ignore[no-untyped-call]
        lists[1] = [it.dense() if isinstance(it, LazyGradient) else it for it in lists[1]]
        names = [
            *FOREIGN,
            "lr",
            "eps",
            "weight_decay",
            "decoupled_weight_decay",
            "foreach",
            "fused",
        ]
        settings = {name: group[name] for name in names}
        settings["beta1"], settings["beta2"] = group["betas"]
        adam(*lists, **settings, has_complex=has_complex)  # type: ignore[arg-type,misc]


def _suits(group: dict[str, Any], parameter: Tensor) -> bool:
    return _kernels.can_take(parameter) and not any(group[name] for name in FOREIGN)


def _is_laid_like(tensor: Tensor, parameter: Tensor) -> bool:
    kinds = [(it.shape, it.stride(), it.dtype, it.device) for it in (tensor, parameter)]
    return kinds[0] == kinds[1] and _kernels.is_plain(tensor)


def _misfit(moment: Tensor, parameter: Tensor) -> InputError:
    return InputError(
        f"the optimizer's state has a moment of {list(moment.shape)} for a parameter of "
        f"{list(parameter.shape)}; load the state of the same model, with the same groups"
    )


def _rule(group: dict[str, Any], step: int) -> _abi.OptimizerDesc:
    return _abi.OptimizerDesc(
        kind=_abi.OPTIMIZER_ADAMW if group["decoupled_weight_decay"] else _abi.OPTIMIZER_ADAM,
        step=step,
        lr=float(group["lr"]),
        betas=tuple(map(float, group["betas"])),
        eps=group["eps"],
        weight_decay=group["weight_decay"],
    )


class Adam(_Fused):
    """`torch.optim.Adam`. A layer that is sent as factors never has its gradient in memory."""


class AdamW(_Fused, torch.optim.AdamW):
    """`torch.optim.AdamW`. A layer that is sent as factors never has its gradient in memory."""
