"""An encoder's learnt embeddings of each token's position and type, and the norm that follows them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.parts.part import Part, WeightCount

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


@dataclass(frozen=True)
class Places(Part):
    positions: int  # rows of the table
    types: int  # with only one, both texts of a pair have it
    padding: int | None = None  # RoBERTa's positions begin after this token's number

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        own, types = f"{layer}.embeddings", None
        positions = build.vector(f"{own}.position_embeddings.weight", self.positions, out.width)
        if self.types:
            types = build.vector(f"{own}.token_type_embeddings.weight", self.types, out.width)[
                [0, min(1, self.types - 1)]
            ]
        yield op.EmbedPlaces(out, positions, types, self.padding)
        yield build.layer_norm(f"{own}.LayerNorm", out)
        yield from build.scatter(out)

    @property
    def settings(self) -> dict[str, Any]:
        return {"places": (self.positions, self.types), "padding": self.padding}

    def weights(self, width: int, ranks: int) -> WeightCount:
        return WeightCount(unquantised=(self.positions + self.types) * width)
