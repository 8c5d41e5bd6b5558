"""gradwire's kernels on tensors, where they lie and on PyTorch's current stream."""

import threading

import torch
from torch import Tensor

from .. import _abi
from .._library import Handle, features

DTYPES = {
    torch.float32: _abi.DTYPE_F32,
    torch.float64: _abi.DTYPE_F64,
    torch.float16: _abi.DTYPE_F16,
    torch.bfloat16: _abi.DTYPE_BF16,
    torch.int8: _abi.DTYPE_I8,
    torch.int16: _abi.DTYPE_I16,
    torch.int32: _abi.DTYPE_I32,
    torch.int64: _abi.DTYPE_I64,
    torch.uint8: _abi.DTYPE_U8,
    torch.uint32: _abi.DTYPE_U32,
    torch.uint64: _abi.DTYPE_U64,
}
HAS_CUDA = "cuda" in features()
ABSENT = _abi.Input()

_per_thread = threading.local()


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than its memory."""
    is_strided = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_strided and not (tensor._is_zerotensor() or tensor.is_neg())


def can_take(tensor: Tensor) -> bool:
    """Whether the kernels can read it as f32."""
    is_reached = tensor.is_cpu or (tensor.is_cuda and HAS_CUDA)
    return is_reached and tensor.dtype == torch.float32 and is_plain(tensor) and is_packed(tensor)


def is_packed(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()


def array(tensor: Tensor) -> _abi.Input:
    """A packed tensor, which the caller keeps until the call has returned."""
    return _abi.Input(tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype])


def device_for(tensor: Tensor) -> Handle:
    """This thread's handle for the tensor's device, with PyTorch's stream or number of threads."""
    handles: dict[torch.device, tuple[int, Handle]] = vars(_per_thread).setdefault("handles", {})
    device = tensor.device
    setting = device.index if tensor.is_cuda else torch.get_num_threads()
    known, handle = handles.get(device, (None, None))
    if handle is None or known != setting or not handle.is_this_process():
        handle = Handle("device")
        handle.call("device_open_cuda" if tensor.is_cuda else "device_open_cpu", setting)
        handles[device] = setting, handle
    if tensor.is_cuda:
        handle.call("device_set_stream", torch.cuda.current_stream(device).cuda_stream)
    return handle


def product(x: Tensor, weight: Tensor, scale: float, *, transposed: bool) -> Tensor:
    """`scale * x @ weight.T`, or without the `.T` if `transposed`, for contiguous tensors."""
    depth, columns = x.shape[-1], weight.shape[1 if transposed else 0]
    y = x.new_empty(*x.shape[:-1], columns)
    desc = _abi.GemmDesc(m=x.numel() // depth, n=columns, k=depth, batch=1, alpha=scale)
    desc.transpose_b, desc.row_strides = not transposed, (depth, weight.shape[1], columns)
    device_for(x).call("gemm", desc, array(x), array(weight), array(y))
    return y


def update(rule: _abi.OptimizerDesc, tensors: list[tuple[Tensor, Tensor, _abi.Input]]) -> None:
    """A step for each weight, gradient and state, which share a device."""
    each = (_abi.Trained(array(w), array(gradient), state) for w, gradient, state in tensors)
    listed = (_abi.Trained * len(tensors))(*each)
    device_for(tensors[0][0]).call("update", rule, listed, len(tensors))


def linear_update(
    rule: _abi.OptimizerDesc, x: Tensor, dz: Tensor, weight: Tensor, state: _abi.Input = ABSENT
) -> None:
    """A step for the gradient `dz.T @ x`, of contiguous matrices."""
    desc = _abi.LinearUpdateDesc(rows=len(x), in_features=x.shape[1], out_features=dz.shape[1])
    layer = _abi.Trainable(array(weight), state)
    device_for(weight).call("linear_update", desc, rule, array(x), array(dz), layer, ABSENT)
