"""The start of a program that calls whichever libcuda.so.1 the loader finds."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")

# `store` writes a value through a pointer.
PTX = b"""
.version 8.0
.target sm_75
.address_size 64
.visible .entry store(.param .u32 value, .param .u64 to)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u32 %r1, [value];
    ld.param.u64 %rd1, [to];
    st.global.u32 [%rd1], %r1;
    ret;
}
"""


def made(function: str, *arguments: object) -> c_void_p:
    """The handle, address or number that a call gives through its first argument."""
    result = c_void_p()
    code = getattr(cuda, function)(byref(result), *arguments)
    assert code == 0, f"{function} gave {code}"
    return result


def start(device: int = 0) -> c_void_p:
    assert cuda.cuInit(0) == 0
    context = made("cuDevicePrimaryCtxRetain", device)
    assert cuda.cuCtxSetCurrent(context) == 0
    return context


def allocate(size: int) -> int:
    return made("cuMemAlloc_v2", c_size_t(size)).value or 0


def store(value: int, to: int, threads: int = 1) -> int:
    """Launches `store` on the default stream, and gives the call's code."""
    function = made("cuModuleGetFunction", made("cuModuleLoadData", PTX), b"store")
    values = [c_int(value), c_uint64(to)]
    arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
    return int(cuda.cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, None, arguments, None))


def download(address: int) -> int:
    value = c_int(-2)
    assert cuda.cuMemcpyDtoH_v2(byref(value), c_uint64(address), c_size_t(4)) == 0
    return value.value
