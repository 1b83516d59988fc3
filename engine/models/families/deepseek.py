"""DeepSeek-V3 and V3.2, and the GLM models that are built as they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.config import Config, Even, Problem
from tenure.engine.models.exact import sqrt
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense, Mixture
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.parts.part import Part
from tenure.kernels.shapes import Indexer, LatentHeads, Routing


class DeepseekExperts(Config):
    """A few dense layers, and then experts that are scored by a sigmoid, beside shared ones."""

    first_k_dense_replace: NonNegativeInt = 3
    n_routed_experts: NonNegativeInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt | None = 2048
    n_shared_experts: NonNegativeInt | None = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] | None = None
    moe_layer_freq: Literal[1] = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1

    @property
    def next_token_layers(self) -> int:
        return self.num_nextn_predict_layers

    def has_experts(self, number: int) -> bool:
        return self.n_routed_experts > 0 and number >= self.first_k_dense_replace

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if not self.has_experts(number):
            return super().feed_forward(number)
        routing = Routing(
            experts=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            scoring="sigmoid",
            normalise=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            chosen_groups=self.topk_group,
        )
        inner, shared = self.moe_intermediate_size or self.intermediate_size, self.n_shared_experts
        mixture = Mixture(routing, inner, choice_bias="mlp.gate.e_score_correction_bias")
        return (mixture, Dense(inner * shared, "mlp.shared_experts")) if shared else (mixture,)


class Glm4Moe(DeepseekExperts):
    class_name = "Glm4MoeForCausalLM"
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    spellings: ClassVar = Config.spellings | {
        "num_nextn_predict_layers": ("num_nextn_predict_layers", "num_mtp_layers")
    }

    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    n_routed_experts: NonNegativeInt = 128
    moe_intermediate_size: PositiveInt | None = 1408
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1

    def attention(self, number: int) -> Attention:
        norms = ("q_norm", "k_norm") if self.use_qk_norm else None
        return replace(super().attention(number), head_norms=norms, output_bias=False)


class DeepseekV3(DeepseekExperts):
    class_name = "DeepseekV3ForCausalLM"

    max_position_embeddings: PositiveInt = 4096
    kv_lora_rank: Even = 512
    q_lora_rank: PositiveInt | None = 1536
    qk_nope_head_dim: Even = 128
    qk_rope_head_dim: Even = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    def mixer(self, number: int) -> LatentAttention:
        rope = self.rope_parameters
        gain = rope.gain(rope.mscale_all_dim)
        return LatentAttention(
            heads=LatentHeads(self.num_attention_heads, self.kv_lora_rank, self.qk_rope_head_dim),
            query_rank=self.q_lora_rank,
            plain=self.qk_nope_head_dim,
            value=self.v_head_dim,
            scale=gain * gain / sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim),
            rope=rope.rope(self.qk_rope_head_dim),
            interleaved=self.rope_interleave,
            biased=self.attention_bias,
        )


class _Glm(DeepseekV3):
    max_position_embeddings: PositiveInt = 202_752
    rms_norm_eps: PositiveFloat = 1e-5
    qk_nope_head_dim: Even = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def has_experts(self, number: int) -> bool:
        return self.mlp_layer_types[number] == "sparse" if self.mlp_layer_types else super().has_experts(number)


class Glm4MoeLite(_Glm):
    class_name = "Glm4MoeLiteForCausalLM"

    q_lora_rank: PositiveInt | None = 768
    first_k_dense_replace: NonNegativeInt = 1
    n_routed_experts: NonNegativeInt = 64
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt | None = 1536
    routed_scaling_factor: PositiveFloat = 1.8


class _Sparse(_Glm):
    """An indexer chooses the keys that attention reads."""

    q_lora_rank: PositiveInt = 2048  # the indexer's queries are made from that vector, so there must be one
    # transformers fixes these two for each family, whatever config.json says.
    rope_interleave: Literal[True] = True
    indexer_rope_interleave: bool
    layer_types: list[Literal["full_attention", "indexed_attention", "deepseek_sparse_attention"]] | None = None
    index_topk: PositiveInt = 2048
    index_n_heads: PositiveInt = 32
    index_head_dim: Even = 128

    def mixer(self, number: int) -> LatentAttention:
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.index_topk)
        return replace(super().mixer(number), indexer=indexer, indexer_interleaved=self.indexer_rope_interleave)

    def contradictions(self) -> Iterator[Problem]:
        if self.index_head_dim < self.qk_rope_head_dim:
            yield "index_head_dim", f"It must be at least qk_rope_head_dim, which is {self.qk_rope_head_dim}"


class DeepseekV32(_Sparse):
    class_name = "DeepseekV32ForCausalLM"

    max_position_embeddings: PositiveInt = 163_840
    rms_norm_eps: PositiveFloat = 1e-6
    q_lora_rank: PositiveInt = 1536
    qk_nope_head_dim: Even = 128
    v_head_dim: PositiveInt = 128
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    index_n_heads: PositiveInt = 64
    indexer_rope_interleave: Literal[False] = False


class GlmMoeDsa(_Sparse):
    class_name = "GlmMoeDsaForCausalLM"

    indexer_rope_interleave: Literal[True] = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | list[Literal["full", "shared"]] | None = None
    index_topk_freq: NonNegativeInt = 1
    index_skip_topk_offset: int = 2

    def mixer(self, number: int) -> LatentAttention:
        return replace(super().mixer(number), shares_indexer=not self._has_indexer(number))

    def _has_indexer(self, number: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[number] in ("full", "F")
        return max(number - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0

    def contradictions(self) -> Iterator[Problem]:
        yield from super().contradictions()
        if not self._has_indexer(0):
            lists = (name for name in ("indexer_types", "index_topk_pattern") if getattr(self, name))
            advice = "The first layer has no earlier indexer to share, so it needs its own"
            yield next(lists, "index_skip_topk_offset"), advice
