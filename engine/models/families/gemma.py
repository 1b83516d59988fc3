"""Gemma 3 and 4: sliding and full layers, each kind with its own rope, and norms on both sides of each block."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.architecture import Architecture, Layer, Multipliers
from tenure.engine.models.config import Config, Problem, RopeConfig, rope_settings
from tenure.engine.models.exact import sqrt
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense
from tenure.engine.models.parts.layer_inputs import LayerInputGate, LayerInputs
from tenure.engine.models.parts.part import Block, Part
from tenure.engine.models.parts.scaled_mixture import ScaledMixture
from tenure.kernels.shapes import GELU, Heads, Routing

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Gemma(Config):
    # Published files leave out whatever has its default.
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131_072
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # only the next setting counts
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    sliding_window: PositiveInt
    sliding_window_pattern: PositiveInt = 6  # without layer_types, one layer in this many is full
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: RopeConfig = Field(validation_alias=f"rope_parameters.{_FULL}")
    sliding_rope: RopeConfig = Field(validation_alias=f"rope_parameters.{_SLIDING}")
    has_flat_rope: bool  # rope_parameters has settings that belong to neither kind of layer
    final_logit_softcapping: PositiveFloat | None = None
    attn_logit_softcapping: Literal[None] = None

    @property
    def architecture(self) -> Architecture:
        multipliers = Multipliers(embedding=sqrt(self.hidden_size))
        return replace(super().architecture, multipliers=multipliers, logit_cap=self.final_logit_softcapping)

    def layer(self, number: int) -> Layer:
        mixer = Block("input_layernorm", (self.attention(number),), "post_attention_layernorm")
        return mixer, Block("pre_feedforward_layernorm", self.feed_forward(number), "post_feedforward_layernorm")

    def slides(self, number: int) -> bool:
        if self.layer_types:
            return self.layer_types[number] == _SLIDING
        return (number + 1) % self.sliding_window_pattern > 0

    def heads(self, number: int) -> Heads:
        return Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    def attention(self, number: int) -> Attention:
        heads, slides = self.heads(number), self.slides(number)
        rope, window = (self.sliding_rope, self.sliding_window) if slides else (self.rope_parameters, None)
        own = replace(super().attention(number), heads=heads, scale=1, rope=rope.rope(heads.size), window=window)
        return replace(own, head_norms=("q_norm", "k_norm"))

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        return (Dense(self.intermediate_size, activation=GELU),)

    def contradictions(self) -> Iterator[Problem]:
        if self.has_flat_rope:
            yield "rope_parameters", f"This family needs rope's settings under {_FULL} and {_SLIDING}"
        if self.sliding_rope.is_partial:
            yield f"rope_parameters.{_SLIDING}", "This family turns only a part of a head with proportional rope"

    @classmethod
    def with_present_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = fields.get("rope_parameters") or cls.usual_rope
        given = given if isinstance(given, dict) else {"rope_type": given}
        older = {
            _FULL: {"rope_theta": fields.get("rope_theta", 1e6), "rope_scaling": fields.get("rope_scaling")},
            _SLIDING: {"rope_theta": fields.get("rope_local_base_freq")},
        }
        positions = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        ropes = {
            f"rope_parameters.{kind}": rope_settings(own | {"rope_parameters": given.get(kind)}, positions)
            for kind, own in older.items()
        }
        flat = {"rope_parameters": given, "has_flat_rope": bool(given.keys() - older.keys())}
        return super().with_present_names(fields) | ropes | flat


class Gemma3(_Gemma):
    class_name = "Gemma3ForCausalLM"

    vocab_size: PositiveInt = 262_208
    num_hidden_layers: int = Field(26, gt=0, le=10_000)
    sliding_window: PositiveInt = 4096
    query_pre_attn_scalar: PositiveFloat = 256
    use_bidirectional_attention: Literal[False] | None = False

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, norms_add_one=True)

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), scale=1 / sqrt(self.query_pre_attn_scalar))


class _LayerHeads(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(_Gemma):
    class_name = "Gemma4ForCausalLM"
    usual_rope: ClassVar = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
    spellings: ClassVar = Config.spellings | {"num_experts_per_tok": ("top_k_experts",)}
    renamed: ClassVar = {r"\.router\.scale$": ".router.norm.weight"}

    vocab_size: PositiveInt = 262_144
    num_hidden_layers: int = Field(30, gt=0, le=10_000)
    sliding_window: PositiveInt = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: PositiveInt | None = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerHeads] | None = None  # save_pretrained writes it in place of the last two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    n_routed_experts: NonNegativeInt | None = None
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, layer_inputs=self._layer_inputs)

    def layer(self, number: int) -> Layer:
        blocks = list(super().layer(number))
        if self.enable_moe_block:
            routing = Routing(self.n_routed_experts or 0, self.num_experts_per_tok or 0)
            mixture = ScaledMixture(routing, self.moe_intermediate_size or 0, "router", name="experts", activation=GELU)
            dense = replace(blocks[1], norm_after="post_feedforward_layernorm_1")
            experts = Block("pre_feedforward_layernorm_2", (mixture,), "post_feedforward_layernorm_2")
            blocks[1] = Block(None, (dense, experts), "post_feedforward_layernorm")
        if inputs := self._layer_inputs:
            blocks.append(Block(None, (LayerInputGate(number, inputs.size),), "post_per_layer_input_norm"))
        return *blocks[:-1], replace(blocks[-1], scalar="layer_scalar")

    def slides(self, number: int) -> bool:
        """The last layer is full, whatever config.json says."""
        usual = super().slides(number) if self.layer_types else (number + 1) % 6 > 0
        return usual and number < self.num_hidden_layers - 1

    def heads(self, number: int) -> Heads:
        usual, own = super().heads(number), _LayerHeads()
        if "per_layer_config" in self.model_fields_set:
            own = (self.per_layer_config or {}).get(number, own)
        elif not self.slides(number):
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerHeads(head_dim=self.global_head_dim, num_key_value_heads=kv)
        return Heads(usual.query, own.num_key_value_heads or usual.kv, own.head_dim or usual.size)

    def attention(self, number: int) -> Attention:
        own = replace(super().attention(number), value_norm=True, shares_kv=number in self._sharing)
        return replace(own, keys_as_values=self.attention_k_eq_v and not self.slides(number))

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        is_wide = self.use_double_wide_mlp and number in self._sharing
        return (Dense(self.intermediate_size * (2 if is_wide else 1), activation=GELU),)

    @property
    def unused_modules(self) -> list[str]:
        names = "k_proj", "v_proj", "k_norm"
        return [f"model.layers.{number}.self_attn.{name}" for number in self._sharing for name in names]

    def contradictions(self) -> Iterator[Problem]:
        yield from super().contradictions()
        layers = range(self.num_hidden_layers)
        kinds = set(map(self.slides, layers))
        if kinds != {self.slides(number) for number in layers if number not in self._sharing}:
            yield "num_kv_shared_layers", "A layer that shares KV needs an earlier layer of its kind that keeps some"
        if len({(self.slides(number), self.heads(number)) for number in layers}) > len(kinds):
            yield "per_layer_config", "All layers of one kind must have the same heads"
        if self._layer_inputs and self.vocab_size_per_layer_input < self.vocab_size:
            yield "vocab_size_per_layer_input", f"It must be at least vocab_size, which is {self.vocab_size}"
        for name in ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"):
            if self.enable_moe_block and not getattr(self, name):
                yield self.spellings.get(name, (name,))[0], "With enable_moe_block, it must be at least 1"

    @property
    def _sharing(self) -> range:
        return range(self.num_hidden_layers - self.num_kv_shared_layers, self.num_hidden_layers)

    @property
    def _layer_inputs(self) -> LayerInputs | None:
        size = self.hidden_size_per_layer_input
        return LayerInputs(self.vocab_size_per_layer_input, self.num_hidden_layers, size) if size else None


class Gemma4Unified(Gemma4):
    class_name = "Gemma4UnifiedForCausalLM"

    max_position_embeddings: PositiveInt = 262_144
    sliding_window: PositiveInt = 1024

    @classmethod
    def with_present_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Its layers have neither inputs of their own nor experts, whatever config.json says."""
        return super().with_present_names(fields) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
