"""Quantised weights on the device: how they lie there, how a tile of them is read, and how activations are rounded."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, narrow
from tenure.kernels.integers import LEVELS, Integers
from tenure.kernels.shapes import FOUR_BITS, GROUP, WHOLE
from tenure.kernels.weights import Scaled, two_to_a_byte

_GROUPS_AT_A_TIME = 16
# LEVELS as the bytes of four words, so that a lookup needs no memory.
_LEVEL_WORDS = tl.constexpr(tuple(torch.tensor(LEVELS, dtype=torch.int8).view(torch.int32).tolist()))


class Rounded(NamedTuple):
    """Room for the activations that a product of integers reads."""

    numbers: Tensor  # int8 [rows, whole groups]
    scales: Tensor  # [rows, groups]

    @classmethod
    def allocate(cls, rows: int, depth: int, device: torch.device) -> "Rounded":
        scales = torch.zeros(rows, triton.cdiv(depth, GROUP), device=device)
        return cls(scales.new_zeros(rows, scales.shape[1] * GROUP, dtype=torch.int8), scales)


class Quantised(NamedTuple):
    shape: torch.Size
    numbers: Tensor  # a byte for each, or with four bits, numbers i and i + 32 of every 64 in one byte
    scales: Tensor
    encoding: str  # one of `Encoding`, or "levels" for places in LEVELS
    block: tuple[int, int]
    balance: Tensor | None = None
    rounded: Rounded | None = None  # given if it is multiplied as integers
    order: Tensor | None = None  # as in `Scaled`


def placed(weight: Scaled | Integers, device: torch.device, rounded: Rounded | None = None) -> Quantised:
    if isinstance(weight, Scaled):
        encoding, block, balance, order = str(weight.encoding), weight.block, None, weight.order
    else:
        encoding, balance, order = weight.precision.replace("int4", "levels"), weight.balance, None
        block = 1, WHOLE if balance is None else GROUP
    numbers = two_to_a_byte(weight.numbers, GROUP // 2) if encoding in (*FOUR_BITS, "levels") else weight.numbers
    numbers, scales = (part.to(device).contiguous() for part in (numbers.view(torch.int8), weight.scales))
    balance, order = (None if part is None else part.to(device).contiguous() for part in (balance, order))
    return Quantised(weight.shape, numbers, scales, encoding, block, balance, rounded, order)


def round_rows(x: Tensor, balance: Tensor | None, out: Rounded) -> None:
    (rows, width), groups = x.shape, out.scales.shape[1]
    grid = rows, triton.cdiv(groups, _GROUPS_AT_A_TIME)
    _round_rows[grid](x, balance, *out, width, groups, x.stride(0), _GROUPS_AT_A_TIME, GROUP, **EXACT)


@triton.jit
def _round_rows(x, balance, numbers, scales, width, groups, x_stride, GROUPS: tl.constexpr, SIZE: tl.constexpr):
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    i = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + row * x_stride + i, i < width, other=0.0).to(tl.float32)
    if balance is not None:
        values *= tl.load(balance + i, i < width, other=0.0)
        for _ in tl.static_range(6):  # together these multiply by the Hadamard matrix
            first, second = tl.split(tl.permute(tl.reshape(values, (GROUPS, 2, SIZE // 2)), (0, 2, 1)))
            values = tl.interleave(first + second, first - second)
    pairs = tl.sum(tl.reshape(values, (GROUPS, SIZE // 2, 2)), 2)
    peak = tl.maximum(tl.maximum(tl.max(tl.abs(values), 1), tl.max(tl.abs(pairs), 1)), 1e-30)
    scale = peak / 127 + tl.sum(values * 0, 1)  # an integer cannot be NaN, so the scale must be
    biased = values * (1 / scale)[:, None] + 12582912.0  # adding this leaves the nearest integer in the low bits
    tl.store(numbers + row * groups * SIZE + i, biased.to(tl.int32, bitcast=True).to(tl.int8), i < groups * SIZE)
    tl.store(scales + row * groups + group, scale, group < groups)


@triton.jit
def load_numbers(columns, k, present, ENCODING: tl.constexpr):
    """Numbers `k` of the depth, of the columns that begin at `columns`. They are int8, or bits in an int8."""
    if ENCODING == "e4m3" or ENCODING == "int8" or ENCODING == "uint8":
        return tl.load(columns + k, present, other=0)
    else:  # noqa: RET505
        pairs = tl.load(columns + k // 64 * 32 + k % 32, present, other=0).to(tl.int32)
        small = pairs >> (k // 32 % 2 * 4) & 15
        if ENCODING == "int4":
            return ((small ^ 8) - 8).to(tl.int8)
        elif ENCODING == "levels":  # noqa: RET505
            low = tl.where(small & 4 == 0, _LEVEL_WORDS[0], _LEVEL_WORDS[1])
            high = tl.where(small & 4 == 0, _LEVEL_WORDS[2], _LEVEL_WORDS[3])
            return (tl.where(small < 8, low, high) >> (small % 4 * 8)).to(tl.int8)
        else:
            return small.to(tl.int8)


@triton.jit
def widened(numbers, scales, ENCODING: tl.constexpr, dtype: tl.constexpr):
    if ENCODING == "e4m3":
        # Cards before Hopper cannot convert e4m3. Its bits, moved up, are the float16 of a 256th of its value.
        bits = numbers.to(tl.uint8, bitcast=True).to(tl.uint16)
        small = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        return narrow(small.to(tl.float32) * 256 * scales, dtype)
    elif ENCODING == "mxfp4" or ENCODING == "nvfp4":  # noqa: RET505
        # In the same way, the bits of e2m1 are the float16 of its value over 2 ** 14.
        bits = numbers.to(tl.uint16)
        small = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
        return narrow(small.to(tl.float32) * 16384 * scales, dtype)
    elif ENCODING == "uint4" or ENCODING == "uint8":
        both = scales.to(tl.int32, bitcast=True)  # the zero point is in the lowest byte
        values = (numbers.to(tl.int32) & 255) - (both & 255)
        return narrow(values.to(tl.float32) * (both & -256).to(tl.float32, bitcast=True), dtype)
    else:
        return narrow(numbers.to(tl.float32) * scales, dtype)
