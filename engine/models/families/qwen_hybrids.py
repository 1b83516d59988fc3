"""Qwen3-Next and Qwen3.5: most layers are a gated delta rule, and the others gated attention."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.config import Config, Problem, RopeConfig
from tenure.engine.models.families.qwen import HEAD_NORMS
from tenure.engine.models.parts.feed_forward import Dense, Mixture
from tenure.engine.models.parts.part import Part
from tenure.engine.models.parts.recurrent import DeltaRule
from tenure.kernels.shapes import Recurrence, Routing


class _MultimodalRope(RopeConfig):
    """It gives some frequencies to an image's rows and columns. In a text, all of them follow the position."""

    mrope_section: list[int] | None = None
    mrope_interleaved: bool = True


class _Hybrid(Config):
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}
    by_key_head: ClassVar[bool] = False

    rope_parameters: _MultimodalRope
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32_768
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None  # two names for one function
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, norms_add_one=True)

    def mixer(self, number: int) -> Part:
        by_interval = (number + 1) % self.full_attention_interval == 0
        if self.layer_types[number] == "full_attention" if self.layer_types else by_interval:
            return replace(self.attention(number), head_norms=HEAD_NORMS, gated=True)
        heads = self.linear_num_value_heads, self.linear_num_key_heads
        shape = Recurrence(*heads, self.linear_key_head_dim, self.linear_value_head_dim, delta_rule=True)
        return DeltaRule(shape, self.linear_conv_kernel_dim, self.by_key_head)

    def contradictions(self) -> Iterator[Problem]:
        if (heads := self.linear_num_value_heads) % self.linear_num_key_heads:
            yield "linear_num_key_heads", f"It must divide linear_num_value_heads, which is {heads}"


class Qwen35(_Hybrid):
    class_name = "Qwen3_5ForCausalLM"

    num_key_value_heads: PositiveInt | None = 4


class Qwen35Moe(_Hybrid):
    class_name = "Qwen3_5MoeForCausalLM"

    intermediate_size: PositiveInt = 5632  # of dense layers, which only Qwen3-Next can have
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    @property
    def routing(self) -> Routing:
        return Routing(self.n_routed_experts, self.num_experts_per_tok)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        shared = Dense(self.shared_expert_intermediate_size, "mlp.shared_expert", output_gate="mlp.shared_expert_gate")
        return Mixture(self.routing, self.moe_intermediate_size), shared


class Qwen3Next(Qwen35Moe):
    class_name = "Qwen3NextForCausalLM"
    by_key_head = True

    n_routed_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    @property
    def routing(self) -> Routing:
        return super().routing._replace(normalise=self.norm_topk_prob)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if (
            not self.n_routed_experts
            or number in (self.mlp_only_layers or ())
            or (number + 1) % self.decoder_sparse_step
        ):
            return (Dense(self.intermediate_size),)
        return super().feed_forward(number)
