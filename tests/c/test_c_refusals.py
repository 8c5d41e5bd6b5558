"""Every function of the header, given what it must refuse."""

import ctypes
import itertools

import pytest
import torch

from arrays import ABSENT, Host
from gradwire import _abi
from header import FUNCTIONS, CallError, Handle, ffi, lib, optimizer, tagged, text

KINDS = ["device", "comm", "planner", "profile", "trainer"]


def arguments_of(name):
    return ffi.typeof(getattr(lib, name)).args


def kind_of(name):
    first = arguments_of(name)[:1]
    return next((it for it in KINDS if first == (ffi.typeof(f"gw_{it} *"),)), None)


CALLS = [it for it in FUNCTIONS if kind_of(it) and not it.endswith(("_free", "_error"))]


def ready(kind):
    handle = Handle(kind)
    if kind == "device":
        handle.open_cpu(1)
    elif kind == "comm":
        handle.join_launcher(None)
    elif kind == "profile":
        handle.start(1, lib.GW_AUDIENCE_TRAINER)
    return handle


def zero(type):
    return ffi.new(ffi.getctype(type, "*"))[0]


def is_tagged(type):
    fields = type.kind == "pointer" and type.item.kind == "struct" and type.item.fields
    return bool(fields) and fields[0][0] == "size"


def test_the_header_has_no_other_functions():
    others = {
        it for it in FUNCTIONS if it not in CALLS and not it.endswith(("_new", "_free", "_error"))
    }
    assert others == {"gw_version", "gw_features", "gw_status_text"}
    assert lib.gw_version() == lib.GW_VERSION
    assert len({text(lib.gw_status_text(status)) for status in range(-1, 9)}) == 8


@pytest.mark.parametrize("name", CALLS)
def test_a_null_handle_and_one_of_another_type(name):
    first, *rest = arguments_of(name)
    other = Handle("planner" if kind_of(name) == "comm" else "comm")
    for handle in (ffi.NULL, ffi.cast(first, other.pointer)):
        assert getattr(lib, name)(handle, *map(zero, rest)) == lib.GW_ERROR_HANDLE
        assert "null" in text(getattr(lib, f"gw_{kind_of(name)}_error")(handle))
    assert getattr(lib, f"gw_{kind_of(name)}_free")(ffi.NULL) == lib.GW_OK


# These have nothing that may not be zero.
ZEROS_DO = {"gw_device_set_stream", "gw_device_set_tf32", "gw_device_set_workspace", "gw_barrier"}
ZEROS_DO |= {"gw_device_synchronize", "gw_trainer_observe", "gw_comm_join_launcher"}


@pytest.mark.parametrize("name", [it for it in CALLS if it not in ZEROS_DO])
def test_nulls_and_zeros(name):
    for handle in (Handle(kind_of(name)), ready(kind_of(name))):
        status = getattr(lib, name)(handle.pointer, *map(zero, arguments_of(name)[1:]))
        if (name, status) != ("gw_device_open_cuda", lib.GW_OK):
            assert (status, bool(handle.error())) == (lib.GW_ERROR_INPUT, True)


@pytest.mark.parametrize("name", [it for it in CALLS if any(map(is_tagged, arguments_of(it)))])
def test_wrong_sizes(name):
    types = arguments_of(name)[1:]
    made = ffi.new("char[]", lib.GW_ID_BYTES)
    Handle("comm").make_id(0, made)

    def valid(type):
        if type == ffi.typeof("gw_optimizer_desc *"):
            return optimizer()
        if is_tagged(type):
            sizes = {"in_features": 1, "out_features": 1} if "linear" in type.cname else {}
            return ffi.new(type, {"size": ffi.sizeof(type.item), **sizes})
        if type == ffi.typeof("size_t *"):
            return ffi.new("size_t[4]")
        return made if type == ffi.typeof("char *") else zero(type)

    places = [at for at, type in enumerate(types) if is_tagged(type)]
    for at, change in itertools.product(places, (-8, 8)):
        handle, arguments = ready(kind_of(name)), [valid(type) for type in types]
        arguments[at].size += change
        assert getattr(lib, name)(handle.pointer, *arguments) == lib.GW_ERROR_INPUT
        assert f".size is {arguments[at].size}, but" in handle.error()


def test_unknown_constants():
    m, comm = Host(), Handle("comm")
    x, y, tally = m.put(torch.ones(4)), m.put(torch.ones(4)), m.put(torch.ones(2).double())
    plan = tagged(
        "plan_desc", ranks=1, batch=1, sync=99, flops_per_second=1e9, memory_bytes_per_second=1e9
    )
    planner, span = Handle("planner"), ffi.new("gw_span *", {"phase": 99})
    planner.add_linear("a", 1, 1, 0)
    for family, call in {
        "DTYPE": lambda: m.device.add_to((*x[:2], 99), y),
        "ACTIVATION": lambda: m.device.activation_forward((99, 0), x, y),
        "LAYOUT": lambda: m.device.conv2d_forward(
            tagged("conv2d_desc", layout=99), x, (x, ABSENT), y
        ),
        "OPTIMIZER": lambda: m.device.update(optimizer(99), None, 0),
        "LOSS": lambda: m.device.loss(tagged("loss_desc", kind=99), x, x, y, tally),
        "POOL": lambda: m.device.pool2d_forward(tagged("pool2d_desc", kind=99), x, y),
        "ALGORITHM": lambda: comm.join_launcher(tagged("comm_config", algorithm=99)),
        "TRANSPORT": lambda: comm.join_launcher(tagged("comm_config", transport=99)),
        "REDUCE": lambda: ready("comm").all_reduce(None, y, 99),
        "SYNC": lambda: planner.plan(plan, optimizer(), tagged("forecast")),
        "AUDIENCE": lambda: Handle("profile").start(1, 99),
        "PHASE": lambda: ready("profile").add_step(1, 0, [(0, 1, 0, span, 1)], 1),
    }.items():
        with pytest.raises(CallError, match=rf"is 99, which is no GW_{family}_\*"):
            call()


def test_bad_arrays_change_nothing():
    m = Host()
    x, y = m.put(torch.ones(8)), m.put(torch.zeros(8))
    start, f32 = ffi.cast("char *", y[0]), lib.GW_DTYPE_F32
    for words, (source, to) in {
        "x is null": ((ffi.NULL, 8, f32), y),
        "x is needed": ((x[0], 8, 0), y),
        "y is bf16, but must be f32": (x, (y[0], 8, lib.GW_DTYPE_BF16)),
        "f32 or bf16 on the processor": ((x[0], 4, lib.GW_DTYPE_F64), y),
        "not aligned to 4 bytes": (x, (start + 1, 4, f32)),
        "too many": ((x[0], 2**62, f32), y),
        "y overlaps x": ((start, 4, f32), (start + 12, 4, f32)),
        "7": (x, (y[0], 7, f32)),
    }.items():
        with pytest.raises(CallError, match=words):
            m.device.add_to(source, to)
    assert not y.get().any()


def test_pythons_declarations_are_the_headers():
    def layout(type):
        if isinstance(type, ffi.CType):
            if type.kind == "struct":
                return [(name, it.offset, layout(it.type)) for name, it in type.fields]
            if type.kind == "array":
                return [layout(type.item)] * type.length
            return ffi.sizeof(type), type.cname in ("float", "double")
        if issubclass(type, ctypes.Structure):
            return [(name, getattr(type, name).offset, layout(it)) for name, it in type._fields_]
        if issubclass(type, ctypes.Array):
            return [layout(type._type_)] * type._length_
        return ctypes.sizeof(type), type in (ctypes.c_float, ctypes.c_double)

    for name, value in vars(_abi).items():
        if name.isupper() and isinstance(value, int):
            assert value == getattr(lib, f"GW_{name}"), name
    assert layout(_abi.Span) == layout(ffi.typeof("gw_span"))
    for kind, calls in _abi.CALLS.items():
        for name, ours in calls.items():
            assert kind_of(f"gw_{name}") == kind
            for own, declared in zip(ours, arguments_of(f"gw_{name}")[1:], strict=True):
                assert layout(own) == layout(declared), name
                if issubclass(own, ctypes._Pointer):
                    assert layout(own._type_) == layout(declared.item), name
