"""The C library and its handles. ctypes releases the GIL for each call."""

import os
from ctypes import CDLL, c_char_p, c_int32, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from . import _abi


class Error(RuntimeError):
    """A call into gradwire failed. The message gives the cure."""


class InputError(Error, ValueError):
    """An argument is wrong."""


class PeerError(Error):
    """Another rank died, left or stopped answering."""


def _load() -> dict[str, Any]:
    path = os.environ.get("GRADWIRE_LIBRARY") or str(Path(__file__).with_name("libgradwire.so"))
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "version": (c_uint32, []),
        "features": (c_uint32, []),
        "status_text": (c_char_p, [c_int32]),
    }
    for kind, calls in _abi.CALLS.items():
        signatures[f"{kind}_new"] = c_void_p, []
        signatures[f"{kind}_free"] = c_int32, [c_void_p]
        signatures[f"{kind}_error"] = c_char_p, [c_void_p]
        signatures |= {name: (c_int32, [c_void_p, *rest]) for name, rest in calls.items()}
    try:
        library = CDLL(path)
        functions = {name: library[f"gw_{name}"] for name in signatures}
    except (OSError, AttributeError) as error:
        cure = "install it from a checkout with: pip install ./python"
        raise ImportError(f"cannot load gradwire's library: {error}; {cure}") from None
    for name, function in functions.items():
        function.restype, function.argtypes = signatures[name]
    return functions


FUNCTIONS = _load()


def version() -> str:
    number = FUNCTIONS["version"]()
    return f"{number // 1000000}.{number // 1000 % 1000}.{number % 1000}"


def features() -> frozenset[str]:
    """What the library was built with, of "cuda" and "mpi"."""
    bits = {"cuda": _abi.FEATURE_CUDA, "mpi": _abi.FEATURE_MPI}
    return frozenset(name for name, bit in bits.items() if FUNCTIONS["features"]() & bit)


def encode(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


class Handle:
    """Owns a gw_device, gw_comm, gw_planner or gw_profile. It takes one call at a time."""

    def __init__(self, kind: str) -> None:
        self._kind, self._process = kind, os.getpid()
        self._free, self._getpid = FUNCTIONS[f"{kind}_free"], os.getpid
        self._as_parameter_: int | None = FUNCTIONS[f"{kind}_new"]()

    def call(self, name: str, *arguments: object) -> None:
        if not self.is_this_process():
            raise Error(f"a gradwire {self._kind} does not last across fork; make it in the child")
        status = FUNCTIONS[name](self, *arguments)
        if status in (_abi.ERROR_HANDLE, _abi.ERROR_BUSY):
            raise Error(FUNCTIONS["status_text"](status).decode())
        if status:
            kind = {_abi.ERROR_INPUT: InputError, _abi.ERROR_PEER: PeerError}.get(status, Error)
            raise kind(FUNCTIONS[f"{self._kind}_error"](self).decode())

    def is_this_process(self) -> bool:
        return self._process == self._getpid()

    def close(self) -> None:
        pointer, self._as_parameter_ = self._as_parameter_, None
        # A child of fork has none of the handle's threads, and must not leave its parent's group.
        if self.is_this_process():
            self._free(pointer)

    __del__ = close
