"""The mixers that keep a state in place of KV.

Every rank runs their convolutions and scans in full, on its own copy of the state. Only the products are split.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.exact import exp, sqrt
from tenure.engine.models.parts.part import STATE, Cache, Part, WeightCount
from tenure.kernels.shapes import IDENTITY, SILU, Activation, Recurrence

if TYPE_CHECKING:
    from torch import Tensor

    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Convolve, Op


@dataclass(frozen=True)
class ShortConvolution(Part):
    """LFM2's mixer: `C * convolution(B * x)`, where B, C and x are the thirds of one product."""

    width: int
    taps: int
    biased: bool = False

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        own, width = f"{layer}.conv", self.width
        before, after, values, convolved = (build.buffer(name, width) for name in ("B", "C", "x", "convolved"))
        thirds = dict(zip((before, after, values), ([third] for third in _cut(width, width, width)), strict=True))
        yield from build.products(f"{own}.in_proj", x, 3 * width, thirds, biased=self.biased)
        yield op.Activate(before, IDENTITY, values, times=values)
        yield _convolve(build, f"{own}.conv", self.taps, values, convolved, IDENTITY, biased=self.biased)
        yield op.Activate(after, IDENTITY, result := build.input("mixed", width), times=convolved)
        yield build.output(f"{own}.out_proj", result, out, add=add, biased=self.biased)

    @property
    def settings(self) -> dict[str, Any]:
        return {"short_convolution": (self.width, self.taps), "biased": self.biased}

    def weights(self, width: int, ranks: int) -> WeightCount:
        return WeightCount(4 * width * self.width // ranks, self.taps * self.width)

    @property
    def kept(self) -> dict[Cache, int]:
        return {STATE: (self.taps - 1) * self.width}


@dataclass(frozen=True)
class _Scanner(Part):
    """A convolution of queries, keys and values, then a scan of them, and then a gate and a norm in some order."""

    shape: Recurrence
    taps: int

    @property
    def _keys(self) -> int:
        return self.shape.key_heads * self.shape.key_size

    @property
    def _values(self) -> int:
        return self.shape.heads * self.shape.value_size

    @property
    def _channels(self) -> int:
        return 2 * self._keys + self._values

    @property
    def _gates(self) -> int:
        return self.shape.heads * (1 + self.shape.delta_rule)

    def _buffers(self, build: Builder) -> list[Buffer]:
        widths = {"x": self._channels, "convolved": self._channels, "steps": self._gates}
        return [build.buffer(*one) for one in (widths | dict.fromkeys(("z", "scanned"), self._values)).items()]

    def _constants(self, build: Builder, own: str, skip: str | None = None) -> Tensor:
        import torch

        heads = self.shape.heads
        rates = torch.tensor(list(map(exp, build.vector(f"{own}.A_log", heads).tolist())), dtype=torch.float32)
        skips = build.vector(f"{own}.{skip}", heads) if skip else torch.zeros_like(rates)
        return torch.stack([rates, build.vector(f"{own}.dt_bias", heads).cpu(), skips.cpu()])

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.shape.heads, self.shape.key_heads, self.shape.key_size, self.shape.value_size, self.taps

    def weights(self, width: int, ranks: int) -> WeightCount:
        products = width * (self._channels + 2 * self._values) // ranks
        return WeightCount(products, width * self._gates + self.taps * self._channels)

    @property
    def kept(self) -> dict[Cache, int]:
        return {STATE: (self.taps - 1) * self._channels + self.shape.state_width}

    def can_split(self, ranks: int) -> bool:
        return ranks <= self._values


@dataclass(frozen=True)
class DeltaRule(_Scanner):
    """Gated DeltaNet."""

    by_key_head: bool = False  # two tensors hold all the projections, and keep the rows of each key head together

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op
        from tenure.kernels.weights import concatenated

        own, (heads, key_heads, key_size, value_size, _) = f"{layer}.linear_attn", self.shape
        mixed, convolved, steps, gate, scanned = self._buffers(build)
        if self.by_key_head:
            served = heads // key_heads
            rows = _cut(*[key_size, key_size, served * value_size, served * value_size] * key_heads)
            outputs = {mixed: [*rows[0::4], *rows[1::4], *rows[2::4]], gate: rows[3::4]}
            yield from build.products(f"{own}.in_proj_qkvz", x, mixed.width + gate.width, outputs)
            b, a = build.split_heads(build.matrix(f"{own}.in_proj_ba", 2 * heads, x.width), served, served)
            b_rows, a_rows = build.split_rows(range(2 * heads), served, served)
            lora = [build.lora(f"{own}.in_proj_ba", x, 2 * heads, a_rows + b_rows)]
        else:
            yield from build.product(f"{own}.in_proj_qkv", x, mixed)
            yield from build.product(f"{own}.in_proj_z", x, gate)
            b, a = ([build.matrix(f"{own}.in_proj_{name}", heads, x.width)] for name in "ba")
            lora = [build.lora(f"{own}.in_proj_a", x, heads), build.lora(f"{own}.in_proj_b", x, heads, at=heads)]
        yield op.Product(x, concatenated(a + b), steps, least_bits=build.UNQUANTISED, lora=lora)

        yield _convolve(build, f"{own}.conv1d", self.taps, mixed, convolved, SILU)
        place = build.keep(STATE, self.shape.state_width)
        yield op.Scan(convolved, steps, self.shape, self._constants(build, own), scanned, *place, 1 / sqrt(key_size))
        normed, result = build.buffer("normed heads", gate.width), build.input("mixed", gate.width)
        weight = build.vector(f"{own}.norm.weight", value_size).repeat(heads)
        yield op.RmsNorm(scanned, weight, build.model.epsilon, normed, parts=heads)
        yield op.Activate(gate, SILU, result, times=normed)
        yield build.output(f"{own}.out_proj", result, out, add=add)

    @property
    def settings(self) -> dict[str, Any]:
        return {"delta_rule": self._sizes, "by_key_head": self.by_key_head}


@dataclass(frozen=True)
class Mamba2(_Scanner):
    name: str
    biased: bool = False
    convolution_bias: bool = True
    step_limits: tuple[float, float] = (0, math.inf)

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        own, (mixed, convolved, steps, gate, scanned) = f"{layer}.{self.name}", self._buffers(build)
        channels = self._values, self._keys, self._keys  # x, B and C. A scan takes them in the opposite order.
        z, *xbc, dt = _cut(gate.width, *channels, steps.width)
        outputs = {gate: [z], mixed: xbc[::-1], steps: [dt]}
        yield from build.products(f"{own}.in_proj", x, dt.stop, outputs, biased=self.biased, unquantised=steps)

        step = _convolve(build, f"{own}.conv1d", self.taps, mixed, convolved, SILU, biased=self.convolution_bias)
        order = [channel for part in _cut(*channels)[::-1] for channel in part]
        yield step._replace(weight=step.weight[:, order], bias=None if step.bias is None else step.bias[order])
        constants, place = self._constants(build, own, "D"), build.keep(STATE, self.shape.state_width)
        yield op.Scan(convolved, steps, self.shape, constants, scanned, *place, step_limits=self.step_limits)
        yield op.Activate(gate, SILU, scanned, times=scanned)
        weight, result = build.vector(f"{own}.norm.weight", gate.width), build.input("mixed", gate.width)
        yield op.RmsNorm(scanned, weight, build.model.epsilon, result, parts=self.shape.key_heads)
        yield build.output(f"{own}.out_proj", result, out, add=add, biased=self.biased)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "mamba2": self._sizes,
            "biased": self.biased,
            "convolution_bias": self.convolution_bias,
            "step_limits": self.step_limits,
        }


def _convolve(
    build: Builder, module: str, taps: int, x: Buffer, out: Buffer, activation: Activation, *, biased: bool = False
) -> Convolve:
    from tenure.kernels import interface as op

    weight = build.vector(f"{module}.weight", x.width, 1, taps)[:, 0].T.contiguous()
    bias = build.vector(f"{module}.bias", x.width) if biased else None
    return op.Convolve(x, weight, bias, out, *build.keep(STATE, (taps - 1) * x.width), activation)


def _cut(*lengths: int) -> list[range]:
    """Ranges of those lengths, one after another from 0."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0))))
