"""Qwen2 and Qwen3."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from tenure.engine.models.config import Config
from tenure.engine.models.families.llama import Mistral
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.parts.part import Part
from tenure.kernels.shapes import Routing

HEAD_NORMS = "q_norm", "k_norm"


class _DenseQwen(Mistral):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28  # the layers before this one do not slide

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, number: int) -> bool:
        return number >= self.max_window_layers


class Qwen2(_DenseQwen):
    class_name = "Qwen2ForCausalLM"

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), qkv_bias=True, output_bias=False)


class Qwen3(_DenseQwen):
    class_name = "Qwen3ForCausalLM"

    head_dim: PositiveInt | None = 128

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), head_norms=HEAD_NORMS)


class Qwen3Moe(Config):
    class_name = "Qwen3MoeForCausalLM"

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    n_routed_experts: NonNegativeInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt | None = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    def attention(self, number: int) -> Attention:
        window = self.sliding_window if self.use_sliding_window else None
        return replace(super().attention(number), head_norms=HEAD_NORMS, window=window)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if (
            not self.n_routed_experts
            or number in (self.mlp_only_layers or ())
            or (number + 1) % self.decoder_sparse_step
        ):
            return super().feed_forward(number)
        routing = Routing(self.n_routed_experts, self.num_experts_per_tok, normalise=self.norm_topk_prob)
        return (Mixture(routing, self.moe_intermediate_size or self.intermediate_size),)
