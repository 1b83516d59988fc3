"""LFM2: most layers are a short convolution."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.architecture import Architecture, Layer
from tenure.engine.models.config import Config, Problem
from tenure.engine.models.parts.feed_forward import Dense, Mixture, Projections
from tenure.engine.models.parts.part import Block, Part
from tenure.engine.models.parts.recurrent import ShortConvolution
from tenure.kernels.shapes import Routing

_PROJECTIONS = Projections("w1", "w3", "w2")


class _Lfm(Config):
    rope_defaults: ClassVar = {"rope_theta": 1e6}
    spellings: ClassVar = Config.spellings | {"tie_word_embeddings": ("tie_embedding",)}

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128_000
    tie_word_embeddings: bool = True
    attention_bias: Literal[False] = False
    norm_eps: PositiveFloat = 1e-5
    conv_bias: bool = False
    conv_L_cache: int = Field(3, ge=2)
    layer_types: list[Literal["conv", "full_attention"]] | None = None

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, epsilon=self.norm_eps, last_norm="model.embedding_norm")

    def layer(self, number: int) -> Layer:
        return Block("operator_norm", (self.mixer(number),)), Block("ffn_norm", self.feed_forward(number))

    def attends(self, number: int) -> bool:
        return not self.layer_types or self.layer_types[number] == "full_attention"

    def mixer(self, number: int) -> Part:
        if self.attends(number):
            return replace(self.attention(number), head_norms=("q_layernorm", "k_layernorm"), output="out_proj")
        return ShortConvolution(self.hidden_size, self.conv_L_cache, self.conv_bias)


class Lfm2(_Lfm):
    class_name = "Lfm2ForCausalLM"
    spellings: ClassVar = _Lfm.spellings | {"intermediate_size": ("block_ff_dim",)}

    full_attn_idxs: list[NonNegativeInt] | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256

    def attends(self, number: int) -> bool:
        if self.layer_types or self.full_attn_idxs is None:
            return super().attends(number)
        return number in self.full_attn_idxs

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        return (Dense(self._inner, "feed_forward", _PROJECTIONS),)

    @property
    def _inner(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        inner, multiplier, step = 2 * self.intermediate_size // 3, self.block_ffn_dim_multiplier, self.block_multiple_of
        return -(-int(multiplier * inner) // step) * step if multiplier else inner

    def contradictions(self) -> Iterator[Problem]:
        if not self._inner:
            yield "intermediate_size", "After block_auto_adjust_ff_dim, nothing is left of it"


class Lfm2Moe(_Lfm):
    class_name = "Lfm2MoeForCausalLM"

    num_dense_layers: NonNegativeInt = 2
    n_routed_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if number < self.num_dense_layers:
            return (Dense(self.intermediate_size, "feed_forward", _PROJECTIONS),)
        counts = self.n_routed_experts, self.num_experts_per_tok
        mixture = Mixture(
            Routing(*counts, "sigmoid", self.norm_topk_prob, self.routed_scaling_factor, epsilon=1e-6),
            self.moe_intermediate_size,
            router="feed_forward.gate",
            choice_bias="feed_forward.expert_bias" if self.use_expert_bias else None,
            name="feed_forward.experts",
            projections=_PROJECTIONS,
        )
        return (mixture,)
