"""Products in whole numbers. Every back end makes them in this way, and docs/arithmetic.md fixes their last bits.

The depth is cut into groups of 64. A group of weights and a group of one row's activations are each small integers with
one scale, so their dot product is exact. The groups' results are then added in order. No scale is shared between
rows (G8).

Before rounding, both sides pass through the same Hadamard matrix. That leaves their product as it was, and spreads a
group's few large numbers over all of it, so that they do not make the steps coarse for the rest.
"""

import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenure.kernels.shapes import GROUP, Precision

# The sixteen values of a four-bit weight. They lie closest where a normal distribution has most of its mass.
LEVELS = -64, -50, -39, -30, -22, -15, -8, -2, 3, 9, 15, 22, 30, 38, 48, 59
HADAMARD: Tensor = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)


@dataclass(frozen=True, eq=False)
class Integers:
    """A matrix, or a stack of them. One that came from a checkpoint as integers has no `balance`, and no rotation."""

    precision: Precision
    numbers: Tensor  # int8 [..., columns, whole groups of depth]: the values, or for int4 their places in LEVELS
    scales: Tensor  # bfloat16 [..., columns, groups], or without `balance` float32 [..., columns, 1]
    balance: Tensor | None  # [depth]: the activations are multiplied by this, and the weights were divided by it
    depth: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.numbers.shape[:-1], self.depth))

    def __getitem__(self, index: int) -> "Integers":
        return dataclasses.replace(self, numbers=self.numbers[index], scales=self.scales[index])

    def times(self, x: Tensor) -> Tensor:
        """The product with one row."""
        groups = in_groups(x) if self.balance is None else in_groups(x * self.balance) @ HADAMARD
        numbers, scales = rounded(groups)
        values = torch.tensor(LEVELS)[self.numbers.long()] if self.precision == "int4" else self.numbers
        return (torch.einsum("cgk,gk->cg", in_groups(values).float(), numbers) * self.scales * scales).sum(1)


def in_groups(values: Tensor) -> Tensor:
    groups: Tensor = pad(values, (0, -values.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    return groups


def rounded(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Activations as integers, and each group's scale.

    Each pair of neighbours must also add up to no more than a byte holds. AVX2 multiplies a pair by two weights and
    adds the results in sixteen bits, which this keeps from overflowing.
    """
    pairs = groups.unflatten(-1, (-1, 2)).sum(-1)
    scales = torch.cat([groups, pairs], -1).abs().amax(-1).clamp(min=1e-30) / 127
    return (groups * (1 / scales[..., None])).round(), scales
