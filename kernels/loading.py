"""The arithmetic that is done once, at load, for every back end. docs/arithmetic.md defines it.

Torch only moves numbers here, and widens them, which is exact. Where the native kernels were not built, only the torch
reference can serve, and torch stands in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tenure.kernels.cpu.extension import IS_BUILT, native

P = ParamSpec("P")
R = TypeVar("R")


def with_standard_flags(function: Callable[P, R]) -> Callable[P, R]:
    """Python's own arithmetic obeys its thread's floating-point flags too, which another library may have changed."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        return native.with_standard_flags(lambda: function(*arguments, **options))

    return call if IS_BUILT else function


def rounded(values: Tensor, dtype: torch.dtype, factors: Tensor | None = None) -> Tensor:
    """The values, times the factors in float32, in that dtype. Only a GPU and the reference compute in float16."""
    if factors is None and (values.dtype == dtype or dtype == torch.float32):
        return values.to(dtype)
    if not IS_BUILT or dtype == torch.float16:
        return (values if factors is None else values.float() * factors).to(dtype)
    values, out = values.float().contiguous(), torch.empty(values.shape, dtype=dtype)
    factors = None if factors is None else factors.float().expand_as(values).contiguous()
    native.round_weights(values.data_ptr(), _address(factors), out.numel(), dtype == torch.bfloat16, out.data_ptr())
    return out


def rotations(frequencies: Sequence[float], positions: int, magnitude: float) -> Tensor:
    """Rope's table: [positions, 2 (cos, sin), frequencies]."""
    speeds = torch.tensor(frequencies, dtype=torch.float32)
    if not IS_BUILT:
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), speeds).double()
        return (magnitude * torch.stack([angles.cos(), angles.sin()], dim=1)).float()
    table = torch.empty(positions, 2, len(speeds), dtype=torch.float32)
    native.fill_rotations(speeds.data_ptr(), len(speeds), positions, magnitude, table.data_ptr())
    return table


def sums_of_squares(rows: Tensor) -> Tensor:
    """For each depth. They are integers, so they can be added up in any order."""
    rows, sums = _readable(rows), torch.zeros(rows.shape[1], dtype=torch.int64)
    native.add_squares(_described(rows), sums.data_ptr())
    return sums


def balance_of(squares: Tensor, spread: Tensor | None) -> Tensor:
    balance = torch.empty(len(squares), dtype=torch.float32)
    spread = None if spread is None else spread.float().expand_as(balance).contiguous()
    native.find_balance(squares.data_ptr(), _address(spread), len(balance), balance.data_ptr())
    return balance


def quantise(precision: str, balance: Tensor, rows: Tensor, numbers: Tensor, scales: Tensor, spread: Tensor) -> None:
    """Fills `numbers` and `scales`, and multiplies `spread` by each row's own."""
    rows, encoding = _readable(rows), native.INT4 if precision == "int4" else native.INT8
    outputs = numbers.data_ptr(), scales.data_ptr(), spread.data_ptr()
    native.quantise(_described(rows), balance.data_ptr(), encoding, *outputs)


def _readable(rows: Tensor) -> Tensor:
    return (rows if rows.dtype == torch.bfloat16 else rows.float()).contiguous()


def _described(rows: Tensor) -> tuple[int, int, int, bool]:
    return rows.data_ptr(), len(rows), rows.shape[1], rows.dtype == torch.bfloat16


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()
