"""A mixture whose experts work on a narrower vector than the residual stream. Its router still sees the whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.parts.part import WeightCount
from tenure.kernels.shapes import IDENTITY

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


@dataclass(frozen=True, kw_only=True)
class LatentMixture(Mixture):
    latent: int  # the narrower vector's width

    def experts(self, build: Builder, layer: str, x: Buffer, logits: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        narrow, mixed = build.input("narrow", self.latent), build.buffer("narrow result", self.latent)
        yield from build.product(f"{layer}.mixer.fc1_latent_proj", x, narrow)
        yield from super().experts(build, layer, narrow, logits, mixed, add=False)
        yield op.Activate(build.part(mixed), IDENTITY, build.part(narrow))
        yield from build.gather(narrow)
        yield build.output(f"{layer}.mixer.fc2_latent_proj", narrow, out, add=add)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"latent": self.latent}

    def weights(self, width: int, ranks: int) -> WeightCount:
        experts, _, idle = super().weights(self.latent, ranks)
        return WeightCount(experts + 2 * width * self.latent // ranks, self.routing.experts * width, idle)

    def can_split(self, ranks: int) -> bool:
        return ranks <= min(self.inner, self.latent)
