"""The start of a program that calls whichever libcuda.so.1 the loader finds."""

import atexit
import ctypes
import mmap
import os
import subprocess
import sys
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from pathlib import Path

cuda = ctypes.CDLL("libcuda.so.1")

# `store` writes a value through a pointer. `spin` waits until `signal` has set a flag.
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
.visible .entry signal(.param .u64 flag)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [flag];
    mov.u32 %r1, 1;
    st.release.sys.global.u32 [%rd1], %r1;
    ret;
}
.visible .entry spin(.param .u64 flag)
{
    .reg .pred %p<2>;
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [flag];
AGAIN:
    ld.acquire.sys.global.u32 %r1, [%rd1];
    setp.eq.s32 %p1, %r1, 0;
    @%p1 bra AGAIN;
    ret;
}
"""

# What a `Process` runs: each line is a mode of `compile` and its source, and gets one in answer.
SERVER = """
import sys
from ctypes import *
from libcuda import *
for line in sys.stdin:
    mode, source = line.split(" ", 1)
    print(eval(compile(source, "<request>", mode)), flush=True)
"""

# Mappings that the driver may use until the process ends.
MAPPINGS: list[mmap.mmap] = []


class Handle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


class Process:
    """Another program like this one, which does as it is told and ends before this one."""

    def __init__(self, *prefix: str, **variables: str) -> None:
        command, pipe = [*prefix, sys.executable, "-c", SERVER], subprocess.PIPE
        env = os.environ | variables
        self.child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True)
        atexit.register(self.child.communicate)

    def do(self, statements: str) -> None:
        self.ask("exec", statements)

    def get(self, expression: str) -> str:
        return self.ask("eval", expression)

    def ask(self, mode: str, source: str) -> str:
        assert self.child.stdin
        assert self.child.stdout
        print(mode, source, file=self.child.stdin, flush=True)
        answer: str = self.child.stdout.readline()
        assert answer, "the other process has ended"
        return answer.strip()

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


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


def zeroed() -> int:
    """A word of device memory, whose zero has landed."""
    address = allocate(4)
    assert cuda.cuMemsetD32_v2(c_uint64(address), 0, c_size_t(1)) == cuda.cuCtxSynchronize() == 0
    return address


def registered(path: str) -> int:
    """The device address of a file's bytes."""
    with Path(path).open("r+b") as file:
        MAPPINGS.append(mmap.mmap(file.fileno(), 0))
    host = byref(c_ubyte.from_buffer(MAPPINGS[-1]))
    assert cuda.cuMemHostRegister_v2(host, c_size_t(len(MAPPINGS[-1])), 3) == 0
    return made("cuMemHostGetDevicePointer_v2", host, 0).value or 0


def uuid(device: int) -> str:
    value = (c_ubyte * 16)()
    assert cuda.cuDeviceGetUuid_v2(value, device) == 0
    return bytes(value).hex()


def export(address: int) -> Handle:
    handle = Handle()
    assert cuda.cuIpcGetMemHandle(byref(handle), c_uint64(address)) == 0
    return handle


def try_open(handle: Handle) -> int:
    return int(cuda.cuIpcOpenMemHandle_v2(byref(c_uint64()), handle, 1))


def opened(handle: Handle) -> int:
    return made("cuIpcOpenMemHandle_v2", handle, 1).value or 0


def store(value: int, to: int, threads: int = 1) -> int:
    return launch("store", c_int(value), c_uint64(to), threads=threads)


def launch(name: str, *values: c_int | c_uint64, threads: int = 1) -> int:
    """Launches a kernel on the default stream, and gives the call's code."""
    function = made("cuModuleGetFunction", made("cuModuleLoadData", PTX), name.encode())
    arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
    return int(cuda.cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, None, arguments, None))


def download(address: int) -> int:
    value = c_int(-2)
    assert cuda.cuMemcpyDtoH_v2(byref(value), c_uint64(address), c_size_t(4)) == 0
    return value.value
