"""Granite: Llama with multipliers, and then with experts."""

from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.architecture import Architecture, Multipliers
from tenure.engine.models.config import Config
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Mixture, Projections
from tenure.engine.models.parts.part import Part
from tenure.kernels.shapes import Routing

HALVES = Projections("input_linear", "input_linear", "output_linear")


class Granite(Config):
    class_name = "GraniteForCausalLM"

    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat | None = 1
    logits_scaling: PositiveFloat = 1

    @property
    def architecture(self) -> Architecture:
        multipliers = Multipliers(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)
        return replace(super().architecture, multipliers=multipliers)

    def attention(self, number: int) -> Attention:
        attention = super().attention(number)
        return replace(attention, scale=self.attention_multiplier or attention.scale)


class GraniteMoe(Granite):
    class_name = "GraniteMoeForCausalLM"
    renamed: ClassVar = {
        r"moe\.experts\.gate_up_proj": "moe.input_linear",
        r"moe\.experts\.down_proj": "moe.output_linear",
        r"moe\.router\.weight": "moe.router.layer.weight",
    }

    n_routed_experts: NonNegativeInt = 8
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if not self.n_routed_experts:
            return super().feed_forward(number)
        routing, name = Routing(self.n_routed_experts, self.num_experts_per_tok), "block_sparse_moe"
        router = f"{name}.router.layer"
        return (Mixture(routing, self.intermediate_size, router, name=name, projections=None, stacked=HALVES),)
