"""The structures of program.h, field for field. A field that is not given is zero."""

from ctypes import Structure, c_double, c_int64, c_void_p, sizeof
from typing import Any

from tenure.kernels.cpu._native import OP_BYTES


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    """`struct buffer`."""

    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "width row_bytes")


class Matrices(Structure):
    _fields_ = (
        _fields(c_int64, "count columns depth gated encoding")
        + _fields(c_void_p, "scales")
        + _fields(c_int64, "block_columns block_depth integers rotated")
    )


class Choices(Structure):
    """`struct routing`."""

    _fields_ = _fields(c_int64, "experts chosen groups chosen_groups sigmoid normalise") + _fields(
        c_void_p, "expert_of place_of weight_of row_at blocks"
    )


class Function(Structure):
    """`struct activation`."""

    _fields_ = _fields(c_int64, "function") + _fields(c_double, "limit slope")


class Adaptation(Structure):
    _fields_ = (
        _fields(c_int64, "update_count run_count flag_count picked")
        + _fields(c_void_p, "updates runs flags")
        + _fields(Rows, "results")
    )


class NativeOp(Structure):
    """`struct op`."""

    _fields_ = (
        _fields(c_int64, "kind")
        + _fields(Rows, "x out second chosen")
        + _fields(c_void_p, "weight bias factors lora")
        + [("activation", Function), ("matrices", Matrices), ("routing", Choices)]
        + _fields(c_int64, "add narrow query_heads kv_heads head_size value_size cache_group layer sliding_window")
        + _fields(c_int64, "offset width interleaved normed_heads taps delta_rule gathers")
        + _fields(c_int64, "bidirectional take padding")
        + _fields(c_double, "epsilon scale least_step most_step")
    )


if sizeof(NativeOp) != OP_BYTES:
    raise ImportError("they were built from other sources than these")
