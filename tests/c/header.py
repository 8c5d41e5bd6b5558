"""The C library through cffi, which reads the header itself."""

import os
import re
from pathlib import Path

import cffi

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = Path(os.environ.get("GRADWIRE_LIBRARY", ROOT / "target/debug/libgradwire_ffi.so"))


def declarations():
    text = (ROOT / "include/gradwire.h").read_text()
    text = text[text.index("#endif") + len("#endif") : text.index("/* Conveniences")]
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


os.environ["GRADWIRE_LIBRARY"] = str(LIBRARY)
ffi = cffi.FFI()
ffi.cdef(declarations())
lib = ffi.dlopen(str(LIBRARY))
FUNCTIONS = re.findall(r"\b(gw_\w+)\(", declarations())


class CallError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def text(pointer):
    return None if pointer == ffi.NULL else ffi.string(pointer).decode()


def tagged(name, /, **fields):
    return ffi.new(f"gw_{name} *", {"size": ffi.sizeof(f"gw_{name}"), **fields})


class Handle:
    """`handle.gemm(...)` calls gw_gemm or gw_KIND_gemm, and raises its error."""

    def __init__(self, kind):
        self.kind = kind
        self.pointer = ffi.gc(getattr(lib, f"gw_{kind}_new")(), getattr(lib, f"gw_{kind}_free"))

    def error(self):
        return text(getattr(lib, f"gw_{self.kind}_error")(self.pointer))

    def __getattr__(self, name):
        own = f"gw_{self.kind}_{name}"
        function = getattr(lib, own if own in FUNCTIONS else f"gw_{name}")

        def call(*arguments):
            if status := function(self.pointer, *map(plain, arguments)):
                raise CallError(status, self.error())
            assert self.error() == ""

        return call


def plain(argument):
    if isinstance(argument, Handle):
        return argument.pointer
    if isinstance(argument, str | Path):
        return os.fsencode(argument)
    return ffi.NULL if argument is None else argument


def optimizer(kind=lib.GW_OPTIMIZER_ADAM, **fields):
    defaults = {"step": 1, "lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8}
    return tagged("optimizer_desc", kind=kind, **defaults | fields)
