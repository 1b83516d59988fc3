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

_LARGEST = {"e4m3": 448, "int8": 127, "int4": 7}


@dataclass(frozen=True, eq=False)
class Scaled:
    """It stands for `dense()`: each number times its block's scale, rounded to `dtype`. An edge may cut a block."""

    numbers: Tensor  # int8 [..., columns, depth]: the values, or the bits of e4m3. A back end packs int4 two to a byte.
    scales: Tensor  # float32 [..., blocks of columns, blocks of depth]
    encoding: Encoding
    block: tuple[int, int]
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape

    def __getitem__(self, index: int) -> "Scaled":
        return self.holding(self.numbers[index], self.scales[index])

    def holding(self, numbers: Tensor, scales: Tensor) -> "Scaled":
        return dataclasses.replace(self, numbers=numbers, scales=scales)

    def dense(self) -> Tensor:
        values = self.numbers.view(torch.float8_e4m3fn) if self.encoding == "e4m3" else self.numbers
        return rounded(values, self.dtype, self.with_block(1, 1).scales)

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
    weight = Scaled(matrices, scales, encoding, storage.block, matrices.dtype)
    values = matrices / weight.with_block(1, 1).scales
    numbers = values.to(torch.float8_e4m3fn).view(torch.int8) if encoding == "e4m3" else values.round().to(torch.int8)
    return weight.holding(numbers, scales)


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
    if isinstance(weight, Tensor):
        return weight.mT
    return dataclasses.replace(weight, numbers=weight.numbers.mT, scales=weight.scales.mT, block=weight.block[::-1])


def concatenated(weights: Sequence[Weight]) -> Weight:
    """The rows of one matrix after those of another."""
    if not (alike := in_equal_blocks(weights, *(weight.shape[0] for weight in weights[:-1]))):
        return torch.cat(list(map(dense, weights)))
    return alike[0].holding(torch.cat([w.numbers for w in alike]), torch.cat([w.scales for w in alike]))


def stacked(weights: Sequence[Weight]) -> Weight:
    if not (alike := in_equal_blocks(weights)):
        return torch.stack(list(map(dense, weights)))
    return alike[0].holding(torch.stack([w.numbers for w in alike]), torch.stack([w.scales for w in alike]))


def in_equal_blocks(weights: Sequence[Weight], *edges: int) -> list[Scaled]:
    """Empty unless all are scaled, in one encoding. The blocks' columns also divide `edges`."""
    scaled = [weight for weight in weights if isinstance(weight, Scaled)]
    if len(scaled) < len(weights) or len({weight.encoding for weight in scaled}) > 1:
        return []
    columns, depth = math.gcd(*edges, *(w.block[0] for w in scaled)), math.gcd(*(w.block[1] for w in scaled))
    return [weight.with_block(columns, depth) for weight in scaled]
