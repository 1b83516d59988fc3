"""Per-layer embeddings: a token brings each layer a short vector, which gates a small network there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenure.engine.models.exact import sqrt
from tenure.engine.models.parts.part import Part, WeightCount
from tenure.kernels.shapes import GELU, IDENTITY

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


def _inputs(build: Builder, size: int) -> Buffer:
    return build.buffer("layer inputs", len(build.model.layers) * size)


@dataclass(frozen=True)
class LayerInputs(Part):
    """Makes every layer's input from a second table and the embedding. It adds nothing to the stream."""

    vocabulary: int
    layers: int
    size: int  # of one layer's input

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op
        from tenure.kernels.weights import dense

        inputs, projected = _inputs(build, self.size), build.buffer("projected embedding", self.layers * self.size)
        table = dense(build.matrix(f"{layer}.embed_tokens_per_layer", self.vocabulary, inputs.width))
        yield op.Embed(build.own_columns(table), build.part(inputs), sqrt(self.size))
        yield from build.gather(inputs)
        yield op.Activate(x, IDENTITY, build.normed)
        yield from build.product(f"{layer}.per_layer_model_projection", build.normed, projected)
        # This epsilon stands in for dividing the product by the root of the stream's width.
        weight, epsilon = build.norm_weight(f"{layer}.per_layer_projection_norm", self.size), build.epsilon * x.width
        yield op.RmsNorm(projected, weight.repeat(self.layers), epsilon, inputs, self.layers, add=True)

    @property
    def settings(self) -> dict[str, Any]:
        return {"layer_inputs": (self.vocabulary, self.layers, self.size)}

    def weights(self, width: int, ranks: int) -> WeightCount:
        columns = self.layers * self.size // ranks
        return WeightCount(width * columns, self.vocabulary * columns)

    def can_split(self, ranks: int) -> bool:
        return ranks <= self.size


@dataclass(frozen=True)
class LayerInputGate(Part):
    number: int  # of its layer
    size: int

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        size = self.size
        part, first, gated = build.ranks.part(size), self.number * size, build.input("gated layer input", size)
        own, gate = build.buffer("layer input", len(part)), build.buffer("layer input's gate", size)
        yield op.Copy(_inputs(build, size), range(first + part.start, first + part.stop), own)
        yield build.output(f"{layer}.per_layer_input_gate", x, gate)
        yield op.Activate(build.part(gate), GELU, build.part(gated), times=own, scale=sqrt(0.5))
        yield from build.gather(gated)
        yield build.output(f"{layer}.per_layer_projection", gated, out, add=add)

    @property
    def settings(self) -> dict[str, Any]:
        return {"layer_input_gate": (self.number, self.size)}

    def weights(self, width: int, ranks: int) -> WeightCount:
        return WeightCount(2 * width * self.size // ranks)
