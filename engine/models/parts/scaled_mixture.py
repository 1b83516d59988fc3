"""The experts of Gemma 4: each has a learnt scale, and the router reads the stream through a norm of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.exact import sqrt
from tenure.engine.models.parts.feed_forward import Mixture

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


@dataclass(frozen=True)
class ScaledMixture(Mixture):
    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        router, count = f"{layer}.{self.router}", self.routing.experts
        normed, logits = build.input("router's input", x.width), build.buffer("router", count)
        yield build.norm(f"{router}.norm", build.hidden, normed, 1 / sqrt(x.width))
        yield build.small_product(f"{router}.proj", normed, logits, unquantised=True)
        scales = build.vector(f"{router}.per_expert_scale", count)
        yield self.operation(build, layer, x, logits, out)._replace(scales=scales, add=add)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"scaled": True}
