"""Tensors as a C caller's arrays, in host memory or in a GPU's."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

from header import Handle, ffi, lib

NAMES = {"float32": "F32", "float64": "F64", "float16": "F16", "bfloat16": "BF16", "uint32": "U32"}
NAMES |= {
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint64": "U64",
}
DTYPES = {getattr(torch, name): getattr(lib, f"GW_DTYPE_{code}") for name, code in NAMES.items()}
ABSENT = (ffi.NULL, 0, 0)


class Array(tuple):
    """A gw_input or a gw_output. `get()` gives what it holds now."""


class Host:
    def __init__(self):
        self.device = Handle("device")
        self.device.open_cpu(2)

    def put(self, tensor):
        own = tensor.detach().clone(memory_format=torch.contiguous_format)
        array = Array((ffi.cast("void *", own.data_ptr()), own.numel(), DTYPES[own.dtype]))
        array.get = own.clone
        return array

    def like(self, tensor):
        return self.put(torch.full_like(tensor, torch.nan))


class Gpu(Host):
    """It has its own stream, and no context is current while gradwire runs."""

    def __init__(self, ordinal=0):
        self.cuda, self.context, self.stream = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
        assert (
            self.cuda.cuInit(0)
            == self.cuda.cuDevicePrimaryCtxRetain(byref(self.context), ordinal)
            == 0
        )
        self.driver("cuStreamCreate", byref(self.stream), 1)
        self.device = Handle("device")
        self.device.open_cuda(ordinal)
        self.device.set_stream(ffi.cast("void *", self.stream.value))

    def driver(self, name, *arguments):
        current = c_void_p()
        assert (self.cuda.cuCtxGetCurrent(byref(current)), current.value) == (0, None)
        assert self.cuda.cuCtxSetCurrent(self.context) == 0
        assert getattr(self.cuda, name)(*arguments) == 0, name
        assert self.cuda.cuCtxSetCurrent(None) == 0

    def put(self, tensor):
        own, address = tensor.detach().clone(memory_format=torch.contiguous_format), c_uint64()
        host, size = c_void_p(own.data_ptr()), c_size_t(own.nbytes)
        self.driver("cuMemAlloc_v2", byref(address), c_size_t(max(own.nbytes, 1)))
        self.driver("cuMemcpyHtoDAsync_v2", address, host, size, self.stream)
        self.driver("cuStreamSynchronize", self.stream)

        def get():
            # Only the caller's stream is waited for, so work on any other would race with the copy.
            self.driver("cuMemcpyDtoHAsync_v2", host, address, size, self.stream)
            self.driver("cuStreamSynchronize", self.stream)
            return own.clone()

        array = Array((ffi.cast("void *", address.value), own.numel(), DTYPES[own.dtype]))
        array.get = get
        return array
