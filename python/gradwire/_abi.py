"""The part of gradwire.h that this package uses. A test compares it with the header."""

from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any

ERROR_INPUT, ERROR_PEER, ERROR_HANDLE, ERROR_BUSY = 1, 3, 4, 5
FEATURE_CUDA, FEATURE_MPI = 1, 2
ID_BYTES = 4096
DTYPE_F32, DTYPE_F64, DTYPE_F16, DTYPE_BF16 = 1, 2, 3, 4
DTYPE_I8, DTYPE_I16, DTYPE_I32, DTYPE_I64, DTYPE_U8, DTYPE_U32, DTYPE_U64 = range(5, 12)
OPTIMIZER_ADAM, OPTIMIZER_ADAMW, OPTIMIZER_SGD = range(3)
REDUCE_SUM, REDUCE_AVERAGE, REDUCE_MIN, REDUCE_MAX, REDUCE_PRODUCT = range(5)
SYNC_AUTO, SYNC_DENSE, SYNC_FACTORS = range(3)
PHASE_DATA, PHASE_COMPUTE, PHASE_UPDATE, PHASE_COMMUNICATION = range(4)
PHASE_WAITING, PHASE_SAVE, PHASE_REPLICATION = range(4, 7)
AUDIENCE_PYTORCH = 1


def fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Tagged(Structure):
    """A struct whose first field is its own size."""

    def __init__(self, **values: object) -> None:
        super().__init__(size=sizeof(self), **values)


class Input(Structure):
    """Also a gw_output, which differs only in const."""

    _fields_ = fields(data=c_void_p, len=c_size_t, dtype=c_int32)


class GemmDesc(Tagged):
    _fields_ = fields(
        size=c_size_t,
        m=c_size_t,
        n=c_size_t,
        k=c_size_t,
        batch=c_size_t,
        row_strides=c_size_t * 3,
        batch_strides=c_size_t * 3,
        transpose_a=c_int32,
        transpose_b=c_int32,
        alpha=c_float,
        beta=c_float,
    )


class OptimizerDesc(Tagged):
    _fields_ = fields(
        size=c_size_t,
        kind=c_int32,
        step=c_uint64,
        lr=c_double,
        betas=c_double * 2,
        eps=c_double,
        momentum=c_double,
        weight_decay=c_double,
    )


class Trained(Structure):
    _fields_ = fields(weights=Input, gradients=Input, state=Input)


class LinearUpdateDesc(Tagged):
    _fields_ = fields(
        size=c_size_t,
        rows=c_size_t,
        in_features=c_size_t,
        out_features=c_size_t,
        first_dx_row=c_size_t,
    )


class Trainable(Structure):
    _fields_ = fields(weight=Input, weight_state=Input, bias=Input, bias_state=Input)


class CommConfig(Tagged):
    _fields_ = fields(size=c_size_t, algorithm=c_int32, transport=c_int32, timeout_seconds=c_double)


class PlanDesc(Tagged):
    _fields_ = fields(
        size=c_size_t,
        ranks=c_size_t,
        batch=c_size_t,
        accumulate=c_size_t,
        sync=c_int32,
        overlaps=c_int32,
        flops_per_second=c_double,
        memory_bytes_per_second=c_double,
        link_bytes_per_second=c_double,
        link_latency_seconds=c_double,
    )


class Forecast(Tagged):
    _fields_ = fields(
        size=c_size_t,
        step_seconds=c_double,
        communication_seconds=c_double,
        plain_step_seconds=c_double,
        sent_bytes=c_uint64,
        memory_bytes=c_uint64,
        layers=c_size_t,
    )


class ProfileLayer(Tagged):
    _fields_ = fields(
        size=c_size_t, name=c_char_p, sync=c_int32, cheaper=c_int32, cheaper_bytes=c_uint64
    )


class Span(Structure):
    _fields_ = fields(
        start=c_uint64,
        end=c_uint64,
        bytes=c_uint64,
        label=c_uint32,
        phase=c_int32,
        is_background=c_int32,
    )


class RankStep(Structure):
    _fields_ = fields(
        start=c_uint64, end=c_uint64, samples=c_size_t, spans=POINTER(Span), span_count=c_size_t
    )


class Analysis(Tagged):
    _fields_ = fields(
        size=c_size_t,
        first_steps=c_uint64,
        steps=c_uint64,
        step=c_double,
        data=c_double,
        compute=c_double,
        update=c_double,
        communication=c_double,
        waiting=c_double,
        untimed=c_double,
        findings=c_size_t,
    )


class Finding(Tagged):
    _fields_ = fields(
        size=c_size_t,
        kind=c_char_p,
        message=c_char_p,
        share=c_double,
        layer=c_char_p,
        is_latency_bound=c_int32,
        rank=c_int64,
        period=c_uint64,
        phase=c_char_p,
        bytes=c_uint64,
    )


_COUNTS, _LABEL, _RULE = POINTER(c_size_t), POINTER(c_uint32), POINTER(OptimizerDesc)

# For each type of handle, the arguments that follow it in each function. All return a status.
CALLS: dict[str, dict[str, list[Any]]] = {
    "device": {
        "device_open_cpu": [c_size_t],
        "device_open_cuda": [c_size_t],
        "device_set_stream": [c_void_p],
        "device_synchronize": [],
        "gemm": [POINTER(GemmDesc), Input, Input, Input],
        "update": [_RULE, POINTER(Trained), c_size_t],
        "linear_update": [POINTER(LinearUpdateDesc), _RULE, Input, Input, Trainable, Input],
    },
    "comm": {
        "comm_make_id": [c_int32, c_char_p],
        "comm_join": [c_char_p, c_size_t, c_size_t, POINTER(CommConfig)],
        "comm_duplicate": [c_void_p],
        "comm_abort": [c_char_p],
        "all_reduce": [c_void_p, Input, c_int32],
        "reduce_scatter": [c_void_p, Input, Input, _COUNTS, c_int32],
        "all_gather": [c_void_p, Input, Input, _COUNTS],
        "all_to_all": [c_void_p, Input, Input, _COUNTS, _COUNTS],
        "broadcast": [c_void_p, Input, c_size_t],
        "barrier": [],
    },
    "planner": {
        "planner_add_linear": [c_char_p, c_size_t, c_size_t, c_int32],
        "planner_plan": [POINTER(PlanDesc), _RULE, POINTER(Forecast)],
    },
    "profile": {
        "profile_start": [c_size_t, c_int32],
        "profile_add_layer": [POINTER(ProfileLayer), _LABEL],
        "profile_add_bucket": [_LABEL, POINTER(c_uint64), c_size_t, _LABEL],
        "profile_add_step": [c_uint64, c_double, POINTER(RankStep), c_size_t],
        "profile_analyze": [POINTER(Analysis)],
        "profile_finding": [c_size_t, POINTER(Finding)],
        "profile_report": [c_char_p, c_char_p, c_char_p, POINTER(c_char_p)],
        "profile_trace": [POINTER(c_char_p)],
    },
}
