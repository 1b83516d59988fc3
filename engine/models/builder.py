"""What a model's parts make their operations with: tensors, buffers, and places in the caches.

With several ranks, each reads its own heads, and its own columns of the other products. A lone rank's part is the
whole, so it gathers nothing.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tenure.engine.models.adapter_places import AdapterPlaces, part_of
from tenure.engine.models.architecture import Architecture
from tenure.engine.models.parts.part import Cache
from tenure.engine.models.rope import Rope
from tenure.kernels import interface as op
from tenure.kernels import loading
from tenure.kernels.interface import Buffer, Op
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.weights import Scaled, Weight, concatenated, rows_of

_MOST_LAYERS_IN_A_PART = 16  # linear ones


class WeightSource(Protocol):
    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        """The module's weight, or those rows of it, in the model's dtype or as a quantised checkpoint stores it."""

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, in float32."""

    def __contains__(self, name: str) -> bool: ...


class Builder:
    UNQUANTISED = 16  # as `least_bits`, for a small matrix on which much hangs, such as a router's

    def __init__(self, model: Architecture, checkpoint: WeightSource, dtype: torch.dtype, ranks: Ranks = ALONE) -> None:
        self.model, self.checkpoint, self.dtype, self.ranks = model, checkpoint, dtype, ranks
        self.matrix, self.vector = checkpoint.matrix, checkpoint.vector
        # `hidden` holds the residual stream divided by its multiplier, so that each block simply adds to it.
        self.hidden, self.normed = Buffer(model.width), Buffer(model.width, dtype)
        self.epsilon = model.epsilon / (model.multipliers.residual * model.multipliers.residual)
        self.rotations = functools.cache(
            lambda rope: loading.rotations(rope.frequencies, model.positions, rope.magnitude)
        )
        self.query_scales = functools.cache(self._query_scales)
        self.adapters = AdapterPlaces(_MOST_LAYERS_IN_A_PART * (len(model.parts) + 1))
        self._buffers: dict[tuple[Hashable, int, torch.dtype], Buffer] = {}
        self._caches, self._taken = list(model.caches), Counter[Cache]()

    def buffer(self, name: Hashable, width: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """All layers share the buffer of one name, width and dtype."""
        return self._buffers.setdefault((name, width, dtype), Buffer(width, dtype))

    def input(self, name: str, width: int) -> Buffer:
        """A buffer that a product reads."""
        return self.buffer(name, width, self.dtype)

    def keep(self, cache: Cache, units: int) -> tuple[int, int]:
        """Takes the next units of a cache. Returns its group's index, and where in a slot they begin."""
        self._taken[cache] += units
        return self._caches.index(cache), self._taken[cache] - units

    def _query_scales(self, rope: Rope) -> Tensor | None:
        if not rope.query_growth:
            return None
        periods = torch.arange(self.model.positions) // rope.original_positions
        scales = [rope.query_scale(period) for period in range(int(periods[-1]) + 1)]
        return torch.tensor(scales, dtype=torch.float32)[periods]

    def norm_weight(self, module: str, size: int) -> Tensor:
        weight = self.vector(f"{module}.weight", size)
        return weight.new_tensor([1 + number for number in weight.tolist()]) if self.model.norms_add_one else weight

    def norm(self, module: str, x: Buffer, out: Buffer, multiplier: float = 1) -> op.RmsNorm:
        factor = torch.tensor(multiplier, dtype=torch.float32)
        weight = loading.rounded(self.norm_weight(module, x.width), torch.float32, factor)
        return op.RmsNorm(x, weight, self.epsilon, out)

    def layer_norm(self, module: str, x: Buffer) -> op.Normalise:
        """In place."""
        weight, bias = (self.vector(f"{module}.{name}", x.width) for name in ("weight", "bias"))
        return op.Normalise(x, weight, self.epsilon, bias)

    def output(self, module: str, x: Buffer, out: Buffer, *, add: bool = False, biased: bool = False) -> op.Product:
        """This rank's columns of a product. It needs the whole of `x`."""
        bias = self.own_columns(self.vector(f"{module}.bias", out.width)) if biased else None
        matrix = self.own_matrix(module, out.width, x.width)
        lora = self.lora(module, x, out.width, [self.ranks.part(out.width)])
        return op.Product(x, matrix, self.part(out), add=add, bias=bias, lora=[lora])

    def lora(self, module: str, x: Buffer, outputs: int, rows: Sequence[range] | None = None, at: int = 0) -> op.Lora:
        """Lets adapters change the module. Those of its rows, or all, give a product's columns from `at` on."""
        return part_of(self.adapters.take(module, x.width, outputs), rows or [range(outputs)], at)

    def product(self, module: str, x: Buffer, out: Buffer) -> Iterator[Op]:
        """A product that the ranks split, and of which each then has the whole."""
        yield self.output(module, x, out)
        yield from self.gather(out)

    def products(
        self,
        module: str,
        x: Buffer,
        rows: int,
        outputs: Mapping[Buffer, Sequence[range]],
        *,
        biased: bool = False,
        unquantised: Buffer | None = None,
    ) -> Iterator[Op]:
        """The same for a matrix that holds several products. Each output names its own rows."""
        matrix = self.matrix(module, rows, x.width)
        biases = self.vector(f"{module}.bias", rows) if biased else None
        for out, ranges in outputs.items():
            weight = concatenated([rows_of(matrix, own) for own in ranges])
            bias = None if biases is None else biases[[row for own in ranges for row in own]]
            lora = self.lora(module, x, rows, ranges)
            if out is unquantised:
                yield op.Product(x, weight, out, bias=bias, least_bits=self.UNQUANTISED, lora=[lora])
                continue
            bias, part = None if bias is None else self.own_columns(bias), self.ranks.part(out.width)
            yield op.Product(x, rows_of(weight, part), self.part(out), bias=bias, lora=[part_of(lora, [part])])
            yield from self.gather(out)

    def small_product(
        self, module: str, x: Buffer, out: Buffer, *, biased: bool = False, unquantised: bool = False
    ) -> op.Product:
        """Every rank makes it in full."""
        bias = self.vector(f"{module}.bias", out.width) if biased else None
        matrix, repeated = self.matrix(module, out.width, x.width), out.width if self.ranks.number else 0
        product = op.Product(x, matrix, out, bias=bias, repeated=repeated, lora=[self.lora(module, x, out.width)])
        return product._replace(least_bits=self.UNQUANTISED) if unquantised else product

    def own_matrix(self, module: str, *shape: int) -> Weight:
        return self.matrix(module, *shape, rows=self.ranks.part(shape[-2]))

    def own_columns(self, values: Tensor) -> Tensor:
        columns = self.ranks.part(values.shape[-1])
        return values if self.ranks.count == 1 else values[..., columns.start : columns.stop]

    def part(self, whole: Buffer) -> Buffer:
        """The buffer that holds this rank's columns of `whole`."""
        return whole if self.ranks.count == 1 else self.buffer(whole, len(self.ranks.part(whole.width)), whole.dtype)

    def gather(self, whole: Buffer) -> Iterator[Op]:
        if self.ranks.count > 1:
            yield op.Gather(self.part(whole), self.ranks, whole)

    def scatter(self, whole: Buffer) -> Iterator[Op]:
        """Brings this rank's part up to date, after an operation that wrote the whole."""
        if self.ranks.count > 1:
            yield op.Copy(whole, self.ranks.part(whole.width), self.part(whole))

    @staticmethod
    def split_heads(weight: Weight, first: int, second: int) -> tuple[list[Weight], list[Weight]]:
        """Each head has `first` rows of one kind and then `second` of another. Returns each kind, by head."""
        if isinstance(weight, Scaled):  # a back end picks its method by the blocks, so they must be alike on every rank
            weight = weight.with_block(math.gcd(weight.block[0], first, second), weight.block[1])
        firsts, seconds = Builder.split_rows(range(weight.shape[0]), first, second)
        return [rows_of(weight, rows) for rows in firsts], [rows_of(weight, rows) for rows in seconds]

    @staticmethod
    def split_rows(rows: range, first: int, second: int) -> tuple[list[range], list[range]]:
        """The same for the numbers of those rows."""
        starts = rows[:: first + second]
        return [range(at, at + first) for at in starts], [range(at + first, at + first + second) for at in starts]
