"""Weights as a quantised checkpoint stores them, and the few ways in which a model rearranges any weight."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from tenure.kernels.loading import rounded
from tenure.kernels.shapes import Encoding, Storage

_LARGEST = {"e4m3": 448, "int8": 127, "int4": 7, "uint8": 120, "uint4": 6, "mxfp4": 6, "nvfp4": 6}
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # the fourth bit is the sign


@dataclass(frozen=True, eq=False)
class Scaled:
    """It stands for `dense()`: each number times its block's scale, rounded to `dtype`. An edge may cut a block.

    An unsigned number first loses its block's zero point. Such scales are published in sixteen bits, which leaves the
    lowest byte of their float32 free, and the zero point lies there.
    """

    numbers: Tensor  # int8 [..., columns, depth]: the bits of each. A back end packs four bits two to a byte.
    scales: Tensor  # float32, or for MXFP4 bfloat16 [..., blocks of columns, blocks of depth]
    encoding: Encoding
    block: tuple[int, int]
    dtype: torch.dtype
    order: Tensor | None = None  # int32 [..., depth]: the input that each depth meets, if they are out of order
    integer_products: bool = False  # a back end may round the activations to eight bits, if that is faster

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape

    def __getitem__(self, index: int) -> "Scaled":
        order = None if self.order is None else self.order[index]
        return dataclasses.replace(self, numbers=self.numbers[index], scales=self.scales[index], order=order)

    def holding(self, numbers: Tensor, scales: Tensor) -> "Scaled":
        return dataclasses.replace(self, numbers=numbers, scales=scales)

    def dense(self) -> Tensor:
        values, fine = self.numbers, self.with_block(1, 1)
        if self.encoding == "e4m3":
            values = values.view(torch.float8_e4m3fn)
        elif self.encoding.endswith("fp4"):
            values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=values.device)[values.int()]
        elif self.encoding.startswith("uint"):
            values = values.view(torch.uint8) - (fine.scales.view(torch.int32) & 255)
        matrix = rounded(values, self.dtype, fine.bare_scales)
        if self.order is None:
            return matrix
        return torch.empty_like(matrix).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(matrix), matrix)

    @property
    def bare_scales(self) -> Tensor:
        """Without their zero points."""
        has_zeros = self.encoding.startswith("uint")
        return (self.scales.view(torch.int32) & ~255).view(torch.float32) if has_zeros else self.scales

    def with_block(self, columns: int, depth: int) -> "Scaled":
        """The same weight in smaller blocks, whose sizes must divide the present ones."""
        rows, groups = (
            torch.arange(0, size, step, device=self.scales.device) // old
            for size, step, old in zip(self.shape[-2:], (columns, depth), self.block, strict=True)
        )
        return dataclasses.replace(self, scales=self.scales[..., rows, :][..., groups], block=(columns, depth))


Weight = Tensor | Scaled
W = TypeVar("W", Tensor, Scaled, Weight)


def dense(weight: Weight) -> Tensor:
    return weight.dense() if isinstance(weight, Scaled) else weight


def stored_as(matrices: Tensor, storage: Storage) -> Scaled:
    """As published checkpoints are made: each block is scaled so that its largest number is the encoding's largest."""
    stack, encoding = matrices.float().reshape(-1, *matrices.shape[-2:]), storage.encoding
    window = list(map(min, storage.block, matrices.shape[-2:]))
    peaks = max_pool2d(stack.abs(), window, ceil_mode=True).clamp(min=1e-12)
    scales = (peaks / _LARGEST[encoding]).view(*matrices.shape[:-2], *peaks.shape[-2:])
    if encoding.startswith("uint"):  # the zero points are near the middle, and differ between neighbouring blocks
        wobble = torch.arange(scales.numel(), device=scales.device).view_as(scales) % 3
        scales = with_zero_points(scales.bfloat16(), _LARGEST[encoding] + 1 + wobble)
    elif encoding == "mxfp4":
        scales = scales.log2().ceil().exp2().bfloat16()
    weight = Scaled(matrices, scales, encoding, storage.block, matrices.dtype)
    fine = weight.with_block(1, 1)
    values = matrices / fine.bare_scales.float()
    if encoding == "e4m3":
        numbers = values.to(torch.float8_e4m3fn).view(torch.int8)
    elif encoding.endswith("fp4"):
        sizes = values.new_tensor(_E2M1)
        numbers = torch.bucketize(values.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (values < 0)
    else:
        numbers = values.round().int() + (fine.scales.view(torch.int32) & 255) * encoding.startswith("uint")
    return weight.holding(numbers.to(torch.int8), scales)


def with_zero_points(scales: Tensor, zeros: Tensor) -> Tensor:
    """The scales of unsigned numbers, as `Scaled` keeps them. Only a float32 has bits to lose."""
    return (scales.float().view(torch.int32) & ~255 | zeros.int()).view(torch.float32)


def two_to_a_byte(numbers: Tensor, run: int) -> Tensor:
    """Packs four-bit numbers. Of each `2 * run` in a row, the first half go in the bytes' low bits."""
    padded = pad(numbers.view(torch.uint8), (0, -numbers.shape[-1] % (2 * run)))
    low, high = padded.unflatten(-1, (-1, 2, run)).unbind(-2)
    return torch.flatten(low & 15 | high << 4, -2)


def rows_of(weight: W, rows: range | None) -> W:
    """None stands for all of them. The range may have a step."""
    if rows is None or len(rows) == weight.shape[-2]:
        return weight
    own = slice(rows.start, rows.stop, rows.step)
    if isinstance(weight, Tensor):
        return weight[..., own, :]
    height = math.gcd(weight.block[0], rows.start) if rows.step == 1 else 1
    fine = weight.with_block(height, weight.block[1])
    scales = fine.scales[..., rows.start // height : -(-rows.stop // height) : rows.step, :]
    return fine.holding(weight.numbers[..., own, :], scales)


def transposed(weight: Weight) -> Weight:
    if isinstance(weight, Tensor) or weight.order is not None:
        return dense(weight).mT
    return dataclasses.replace(weight, numbers=weight.numbers.mT, scales=weight.scales.mT, block=weight.block[::-1])


def concatenated(weights: Sequence[Weight]) -> Weight:
    """The rows of one matrix after those of another."""
    if not (alike := in_equal_blocks(weights, *(weight.shape[0] for weight in weights[:-1]))):
        return torch.cat(list(map(dense, weights)))
    return alike[0].holding(torch.cat([w.numbers for w in alike]), torch.cat([w.scales for w in alike]))


def stacked(weights: Sequence[Weight]) -> Weight:
    """Each matrix of a stack may have an order of its own."""
    if not (alike := in_equal_blocks(weights, in_any_order=True)):
        return torch.stack(list(map(dense, weights)))
    stack = alike[0].holding(torch.stack([w.numbers for w in alike]), torch.stack([w.scales for w in alike]))
    if all(weight.order is None for weight in alike):
        return stack
    return dataclasses.replace(stack, order=torch.stack(list(map(_order_of, alike))))


def in_equal_blocks(weights: Sequence[Weight], *edges: int, in_any_order: bool = False) -> list[Scaled]:
    """Empty unless all are scaled, in one encoding and one order. The blocks' columns also divide `edges`."""
    scaled = [weight for weight in weights if isinstance(weight, Scaled)]
    if len(scaled) < len(weights) or len({weight.encoding for weight in scaled}) > 1:
        return []
    if not in_any_order and not all(torch.equal(_order_of(scaled[0]), _order_of(other)) for other in scaled[1:]):
        return []
    columns, depth = math.gcd(*edges, *(w.block[0] for w in scaled)), math.gcd(*(w.block[1] for w in scaled))
    return [weight.with_block(columns, depth) for weight in scaled]


def _order_of(weight: Scaled) -> Tensor:
    *stack, _, depth = weight.shape
    return torch.arange(depth, dtype=torch.int32).expand(*stack, depth) if weight.order is None else weight.order
