"""The experts of gpt-oss: every product has a bias, and the rows of gate and up alternate in one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.parts.feed_forward import Mixture

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op
    from tenure.kernels.weights import Weight


@dataclass(frozen=True)
class BiasedMixture(Mixture):
    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels.interface import ExpertBiases

        own, count = f"{layer}.{self.name}", self.routing.experts
        logits, both = build.buffer("router", count), build.vector(f"{own}.gate_up_proj_bias", count, 2 * self.inner)
        biases = both[:, 0::2], both[:, 1::2], build.vector(f"{own}.down_proj_bias", count, out.width)
        yield build.small_product(f"{layer}.{self.router}", x, logits, biased=True, unquantised=True)
        experts = self.operation(build, layer, x, logits, out)
        yield experts._replace(biases=ExpertBiases(*map(build.own_columns, biases)), add=add)

    def matrices(self, build: Builder, own: str, width: int) -> list[Weight]:
        from tenure.kernels.weights import rows_of, transposed

        def read(module: str, columns: int, depth: int, *parts: range) -> list[Weight]:
            """Only in MXFP4 is each output a row, as it is in every other matrix."""
            if f"{module}_blocks" in build.checkpoint:
                return [build.matrix(module, self.routing.experts, columns, depth, rows=rows) for rows in parts]
            whole = transposed(build.matrix(module, self.routing.experts, depth, columns))
            return [rows_of(whole, rows) for rows in parts]

        inner = build.ranks.part(self.inner)
        gate, up = (range(2 * inner.start + first, 2 * inner.stop, 2) for first in (0, 1))
        both = read(f"{own}.gate_up_proj", 2 * self.inner, width, gate, up)
        return both + read(f"{own}.down_proj", width, self.inner, build.ranks.part(width))

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"biased": True}
