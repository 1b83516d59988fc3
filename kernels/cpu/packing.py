"""Lays weights and buffers out in memory as the C kernels read them."""

import dataclasses
import math
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

import tenure.kernels.cpu._native as native
from tenure.kernels.cpu._native import PANEL, limit_weights
from tenure.kernels.cpu.structs import Matrices
from tenure.kernels.integers import Integers
from tenure.kernels.interface import Matrix
from tenure.kernels.memory import map_zeros
from tenure.kernels.shapes import FOUR_BITS, GROUP, Encoding
from tenure.kernels.weights import Scaled, dense, in_equal_blocks, two_to_a_byte

_CHUNK_BYTES = 256 << 20
ENCODINGS: dict[str, int] = {name: getattr(native, name.upper()) for name in get_args(Encoding)}


class Packed(NamedTuple):
    address: int
    matrices: Matrices
    order: int | None = None  # the address of `Scaled.order`, if the input must be put in that order first


def padded(width: int, multiple: int = PANEL) -> int:
    return -(-width // multiple) * multiple


class Arena:
    """Owns a program's memory. Weights lie end to end, in huge pages, in the order that a step reads them."""

    def __init__(self, *, signed_weights: bool = False) -> None:
        self._int8_offset = 0 if signed_weights else 128
        self._chunks = [map_zeros(_CHUNK_BYTES)]
        self._used = 0
        self._placed = WeakIdKeyDictionary()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if self._used + size > len(self._chunks[-1]):
            self._chunks.append(map_zeros(max(size, _CHUNK_BYTES)))
            self._used = 0
        start, self._used = self._used, self._used + padded(size)
        return self._chunks[-1][start : start + size].view(dtype).view(shape)

    def floats(self, values: Tensor | None) -> int | None:
        """The address of a flat float32 copy, which whole vectors can be loaded from."""
        if values is not None and values not in self._placed:
            self._placed[values] = self.place(pad(values.float().flatten(), (0, PANEL)))
        return None if values is None else int(self._placed[values])

    def matrices(self, weight: Matrix, up: Matrix | None = None) -> Packed:
        """Packs a matrix, [columns, depth], or a stack of them. With `up`, `weight` is a gated product's gate."""
        both, (*stack, columns, depth) = [weight] if up is None else [weight, up], weight.shape
        described = Matrices(count=math.prod(stack), columns=columns, depth=depth, gated=up is not None)
        if isinstance(weight, Integers):
            described.encoding, described.integers = ENCODINGS[weight.precision], True
            described.rotated = weight.balance is not None
            parts = [_scales_and_numbers(part, self._int8_offset) for part in both if isinstance(part, Integers)]
            return Packed(self._panels(parts), described)
        weights = [part for part in both if not isinstance(part, Integers)]
        scaled = in_equal_blocks(weights)
        integers = all(part.integer_products for part in scaled)
        order = self.place(scaled[0].order) if scaled and scaled[0].order is not None else None
        if scaled and (integers or all(map(_can_stay_small, scaled))):
            first = scaled[0]
            described.encoding = ENCODINGS[first.encoding]
            if integers:
                span = GROUP if first.encoding == "mxfp4" else min(first.block[1], padded(depth, GROUP))
                described.integers, described.block_depth = True, span
                parts = [_scales_among_numbers(part, span) for part in scaled]
            else:
                described.block_columns, described.block_depth = first.block
                described.scales = self.place(torch.stack([part.scales.float() for part in scaled]))
                parts = [two_to_a_byte(w.numbers, 4) if w.encoding in FOUR_BITS else w.numbers for w in scaled]
            return Packed(self._panels(parts), described, order)
        if order:  # the sum has one order, whether the weights stay small or not
            weights = [dataclasses.replace(part, order=None) for part in scaled]
        elif up is None and weight in self._placed:  # a head that is tied to the embeddings
            return Packed(int(self._placed[weight]), described)
        self._placed[weight] = address = self._panels(list(map(dense, weights)))
        return Packed(address, described, order)

    def biases(self, *parts: Tensor) -> int:
        """Of a stack of matrices, or of their gates and up matrices, in the order of the panels' columns."""
        width = PANEL // len(parts)
        panels = [pad(part.float(), (0, -part.shape[-1] % width)).unflatten(-1, (-1, width)) for part in parts]
        return self.place(torch.cat(panels, -1))

    def _panels(self, weights: list[Tensor]) -> int:
        """[matrices, panels, cells of depth, PANEL]. A panel takes an equal part of its columns from each weight."""
        part, (columns, depth) = PANEL // len(weights), weights[0].shape[-2:]
        padding = 0, -depth % (4 // weights[0].itemsize), 0, -columns % part
        cells = [pad(weight, padding).contiguous().view(torch.int32) for weight in weights]
        cell_depth = cells[0].shape[-1]
        packed = self.zeros(cells[0].numel() // cell_depth // part, cell_depth, PANEL, dtype=torch.int32)
        for target, source in zip(packed.split(part, dim=2), cells, strict=True):
            target.copy_(source.view(-1, part, source.shape[-1]).mT)
        if weights[0].dtype == torch.bfloat16:
            limit_weights(packed.data_ptr(), 2 * packed.numel())
        return packed.data_ptr()

    def place(self, values: Tensor) -> int:
        """The address of a copy."""
        return self.zeros(*values.shape, dtype=values.dtype).copy_(values).data_ptr()


def _can_stay_small(weight: Scaled) -> bool:
    """Whether widening.h gives the very numbers that `dense` does. It has no time to look for odd ones.

    The numbers of a cell must share a scale, which only the few matrices that a model transposes can break. No number
    may be e4m3's NaN, and no scale may take one out of bfloat16's range.
    """
    sizes = weight.bare_scales.abs()
    return (
        weight.block[1] % (8 if weight.encoding in FOUR_BITS else 4) == 0
        and (weight.dtype == torch.float32 or bool(((sizes == 0) | (sizes >= 2.0**-46) & (sizes < 2.0**53)).all()))
        and not (weight.encoding == "e4m3" and (weight.numbers & 0x7F).max() == 0x7F)
    )


def _scales_among_numbers(weight: Scaled, span: int) -> Tensor:
    """Each column's cells, as integers.h reads a checkpoint's own: one of scales before every `span` numbers."""
    depth = padded(weight.shape[-1], GROUP)
    spans, numbers = -(-depth // span), two_to_a_byte(weight.numbers, 4).view(torch.int32)
    numbers = pad(numbers, (0, spans * span // 8 - numbers.shape[-1])).unflatten(-1, (spans, -1))
    scales = weight.with_block(1, weight.block[1]).scales
    scales = pad(scales, (0, spans * 4 // scales.itemsize - scales.shape[-1])).contiguous().view(torch.int32)
    return torch.cat([scales.unsqueeze(-1), numbers], -1).flatten(-2)[..., : spans + depth // 8]


def _scales_and_numbers(weight: Integers, int8_offset: int) -> Tensor:
    """Each column's bytes, as integers.h reads them. Flipping a byte's top bit adds the offset of 128."""
    scales = weight.scales.contiguous().view(torch.uint8)
    is_int4 = weight.precision == "int4"
    numbers = two_to_a_byte(weight.numbers, 4) if is_int4 else weight.numbers.view(torch.uint8) ^ int8_offset
    return torch.cat([pad(scales, (0, -scales.shape[-1] % 4)), numbers], -1)
