"""The settings of a checkpoint's config.json, under their own names, and the architecture that they describe."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.functional_validators import PlainValidator

from tenure.engine.models.architecture import Architecture, Latent, Layer, Mixture, Multipliers, Rope
from tenure.engine.models.exact import ln, sqrt
from tenure.engine.models.families import FAMILIES
from tenure.engine.models.schemes import Scheme, read_scheme
from tenure.kernels.shapes import Heads, Indexer, LatentHeads, Routing

Even = Annotated[int, Field(gt=0, multiple_of=2)]


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: float = Field(10_000, gt=1)
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_slow: PositiveFloat = 1
    beta_fast: PositiveFloat = 32
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    finetuned: bool = False  # says how it was trained, and changes nothing
    # These two come from YaRN's first implementation. transformers ignores them, and so does Tenure.
    attn_factor: float = 1
    extrapolation_factor: float = 1

    @property
    def rope(self) -> Rope:
        common = self.rope_theta, self.rope_type, self.factor, self.original_max_position_embeddings
        if self.rope_type != "yarn":
            return Rope(*common, self.low_freq_factor, self.high_freq_factor)
        magnitude = self.gain(1)
        if self.mscale and self.mscale_all_dim:
            magnitude = self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return Rope(*common, self.beta_slow, self.beta_fast, self.truncate, self.attention_factor or magnitude)

    def gain(self, strength: float) -> float:
        """YaRN enlarges queries and keys by this, since attention over more positions is otherwise too even."""
        return 1 if self.rope_type == "default" else 1 + 0.1 * strength * ln(max(self.factor, 1))


class CommonConfig(BaseModel):
    """The settings that every family has."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=10_000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True
    rope_parameters: RopeConfig
    quantization_config: Annotated[Scheme | None, PlainValidator(read_scheme)] = None
    dtype: str | None = None


class Config(CommonConfig):
    """Adds the settings that only some families have. Each default here is the value that changes nothing."""

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 0  # the layers before this one do not slide
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    no_rope_layers: list[bool] | None = None  # in spite of its name, true means that the layer has rope
    no_rope_layer_interval: PositiveInt | None = None

    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat | None = None
    logits_scaling: PositiveFloat = 1

    kv_lora_rank: Even | None = None
    q_lora_rank: PositiveInt | None = None
    qk_nope_head_dim: Even = 2
    qk_rope_head_dim: Even = 2
    v_head_dim: PositiveInt = 1
    rope_interleave: bool = False

    index_topk: PositiveInt | None = None
    index_n_heads: PositiveInt = 1
    index_head_dim: Even = 2
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | list[Literal["full", "shared"]] | None = None
    index_topk_freq: NonNegativeInt = 1
    index_skip_topk_offset: int = 2

    n_routed_experts: NonNegativeInt = 0
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: PositiveInt | None = None
    n_shared_experts: NonNegativeInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    scoring_func: Literal["sigmoid"] | None = None  # a family without this setting takes the softmax
    topk_method: Literal["noaux_tc"] | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: Literal[1] = 1
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    num_nextn_predict_layers: NonNegativeInt = 0  # they follow the others, and only draft tokens

    @property
    def architecture(self) -> Architecture:
        family, rope = FAMILIES[self.model_type], self.rope_parameters.rope
        layers = tuple(map(self._layer, range(self.num_hidden_layers)))
        stretched = int(rope.factor * rope.original_positions) if rope.scaling == "yarn" else 0
        return Architecture(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            inner=self.intermediate_size,
            layers=layers,
            attention=self._attention,
            positions=max(self.max_position_embeddings, stretched),
            epsilon=self.rms_norm_eps,
            rope=rope,
            tied=self.tie_word_embeddings,
            qkv_bias=family.qkv_bias or self.attention_bias,
            output_bias=self.attention_bias and not family.qkv_bias,
            head_norms=family.head_norms,
            attention_scale=self._attention_scale,
            mixture=self._mixture if any(layer.has_experts for layer in layers) else None,
            multipliers=Multipliers(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling),
            storage=self.quantization_config.storage if self.quantization_config else None,
        )

    @property
    def _attention(self) -> Heads | Latent:
        query = self.num_attention_heads
        if not self.kv_lora_rank:
            return Heads(query, self.num_key_value_heads or query, self.head_dim or self.hidden_size // query)
        heads = LatentHeads(query, self.kv_lora_rank, self.qk_rope_head_dim)
        indexer = Indexer(self.index_n_heads, self.index_head_dim, self.index_topk) if self.index_topk else None
        return Latent(heads, self.q_lora_rank, self.qk_nope_head_dim, self.v_head_dim, self.rope_interleave, indexer)

    @property
    def _attention_scale(self) -> float | None:
        if not self.kv_lora_rank:
            return self.attention_multiplier
        gain = self.rope_parameters.gain(self.rope_parameters.mscale_all_dim)
        return gain * gain / sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    @property
    def _mixture(self) -> Mixture:
        routing = Routing(
            experts=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            scoring=self.scoring_func or "softmax",
            normalise=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            chosen_groups=self.topk_group,
        )
        inner = self.moe_intermediate_size or self.intermediate_size
        return Mixture(routing, inner, inner * (self.n_shared_experts or 0), FAMILIES[self.model_type].fused_experts)

    def _layer(self, number: int) -> Layer:
        window = self.sliding_window if self.use_sliding_window and self._slides(number) else None
        return Layer(self._has_rope(number), window, self._has_experts(number), self._has_indexer(number))

    def _has_rope(self, number: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[number]
        return not self.no_rope_layer_interval or (number + 1) % self.no_rope_layer_interval > 0

    def _slides(self, number: int) -> bool:
        if self.layer_types:
            return self.layer_types[number] == "sliding_attention"
        if self.no_rope_layer_interval:
            return not self._has_rope(number)
        return number >= self.max_window_layers

    def _has_experts(self, number: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[number] == "sparse"
        dense = number < self.first_k_dense_replace or number in (self.mlp_only_layers or ())
        return self.n_routed_experts > 0 and not dense and (number + 1) % self.decoder_sparse_step == 0

    def _has_indexer(self, number: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[number] in ("full", "F")
        since_first = max(number - self.index_skip_topk_offset + 1, 0)
        return self.index_topk is not None and since_first % max(self.index_topk_freq, 1) == 0
