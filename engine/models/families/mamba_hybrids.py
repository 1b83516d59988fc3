"""Nemotron-H and Granite 4: most mixers are Mamba-2."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tenure.engine.models.architecture import Architecture, Layer
from tenure.engine.models.config import Config, Problem
from tenure.engine.models.families.granite import HALVES, GraniteMoe
from tenure.engine.models.parts.feed_forward import Dense, Mixture, Projections
from tenure.engine.models.parts.latent_mixture import LatentMixture
from tenure.engine.models.parts.part import Block, Part
from tenure.engine.models.parts.recurrent import Mamba2
from tenure.kernels.shapes import Activation, Recurrence, Routing


def _untagged(number: object) -> object:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    return number.get("__float__", number) if isinstance(number, dict) else number


_StepLimits = tuple[NonNegativeFloat, Annotated[float, Field(gt=0, allow_inf_nan=True), BeforeValidator(_untagged)]]
_Mixer = Literal["linear_attention", "mamba", "full_attention", "attention"]  # each has a newer name and an older
_MAMBA = "linear_attention", "mamba"
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_RELU_SQUARED, _UNGATED = Activation("relu_squared"), Projections("up_proj", None)


class NemotronH(Config):
    """Each layer has one part only, and there is no rope."""

    class_name = "NemotronHForCausalLM"
    renamed: ClassVar = {r"^backbone\.": "model.", r"^model\.embeddings\.": "model.embed_tokens."}
    spellings: ClassVar = Config.spellings | {
        "layer_types": ("layer_types", "layers_block_type", "hybrid_override_pattern"),
        "head_dim": ("head_dim", "attention_head_dim"),
        "n_groups": ("mamba_n_groups",),
        "conv_kernel": ("mamba_d_conv",),
        "time_step_limit": ("mamba_dt_limit",),
        "use_conv_bias": ("mamba_conv_bias",),
    }

    layer_types: list[Literal[_Mixer, "mlp", "moe"]] = Field(min_length=1)
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 4096
    attention_bias: Literal[False] = False
    layer_norm_epsilon: PositiveFloat = 1e-5
    mlp_hidden_act: Literal["relu2"] = "relu2"

    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    n_groups: PositiveInt = 8
    ssm_state_size: PositiveInt = 128
    conv_kernel: int = Field(4, ge=2)
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: _StepLimits = (0, math.inf)

    n_routed_experts: NonNegativeInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1

    @classmethod
    def with_present_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The list of layers may be a string of letters. It decides their number."""
        settings = super().with_present_names(fields)
        kinds = settings.get("layer_types")
        kinds = [_LETTERS.get(letter, letter) for letter in kinds] if isinstance(kinds, str) else kinds
        return settings | ({"layer_types": kinds, "num_hidden_layers": len(kinds)} if isinstance(kinds, list) else {})

    @property
    def architecture(self) -> Architecture:
        return replace(super().architecture, epsilon=self.layer_norm_epsilon, last_norm="model.norm_f")

    def layer(self, number: int) -> Layer:
        is_mixer = self.layer_types[number] not in ("mlp", "moe")
        return (Block("norm", (self.mixer(number),) if is_mixer else self.feed_forward(number)),)

    def mixer(self, number: int) -> Part:
        if self.layer_types[number] not in _MAMBA:
            return replace(self.attention(number), rope=None, name="mixer")
        sizes = self.mamba_num_heads, self.n_groups, self.ssm_state_size, self.mamba_head_dim
        shape = Recurrence(*sizes, delta_rule=False)
        return Mamba2(shape, self.conv_kernel, "mixer", self.use_bias, self.use_conv_bias, self.time_step_limit)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        if self.layer_types[number] == "mlp":
            return (Dense(self.intermediate_size, "mixer", _UNGATED, _RELU_SQUARED),)
        counts, groups = (self.n_routed_experts, self.num_experts_per_tok), (self.n_group, self.topk_group)
        routing = Routing(*counts, "sigmoid", self.norm_topk_prob, self.routed_scaling_factor, *groups)
        names = "mixer.gate", "mixer.gate.e_score_correction_bias", "mixer.experts", _UNGATED, _UNGATED
        mixture = Mixture(routing, self.moe_intermediate_size, *names, _RELU_SQUARED)
        shared = Dense(self.moe_shared_expert_intermediate_size, "mixer.shared_experts", _UNGATED, _RELU_SQUARED)
        return LatentMixture(**vars(mixture), latent=self.moe_latent_size) if self.moe_latent_size else mixture, shared

    def contradictions(self) -> Iterator[Problem]:
        if self.mamba_num_heads % self.n_groups:
            yield "n_groups", f"It must divide mamba_num_heads, which is {self.mamba_num_heads}"
        yield from _impossible_limits(self.time_step_limit)


class GraniteMoeHybrid(GraniteMoe):
    class_name = "GraniteMoeHybridForCausalLM"
    spellings: ClassVar = Config.spellings | {"layer_types": ("layer_types", "layers_block_type")}

    layer_types: list[_Mixer] = Field(min_length=1)
    position_embedding_type: Literal["rope", "nope"] | None = None
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024

    mamba_expand: PositiveInt = 2
    mamba_n_heads: PositiveInt = 128
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: int = Field(4, ge=2)
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: _StepLimits | None = None

    def mixer(self, number: int) -> Part:
        if self.layer_types[number] not in _MAMBA:
            attention = self.attention(number)
            return attention if self.position_embedding_type == "rope" else replace(attention, rope=None)
        heads, limits = self.mamba_n_heads, self.time_step_limit or (0, math.inf)
        sizes = heads, self.mamba_n_groups, self.mamba_d_state, self.mamba_expand * self.hidden_size // heads
        shape = Recurrence(*sizes, delta_rule=False)
        return Mamba2(shape, self.mamba_d_conv, "mamba", self.mamba_proj_bias, self.mamba_conv_bias, limits)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        experts = super().feed_forward(number) if self.n_routed_experts else ()
        return *experts, Dense(self.shared_intermediate_size, "shared_mlp", HALVES)

    def contradictions(self) -> Iterator[Problem]:
        heads, inner = self.mamba_n_heads, self.mamba_expand * self.hidden_size
        if inner % heads:
            yield "mamba_n_heads", f"It must divide mamba_expand times hidden_size, which is {inner}"
        if self.mamba_d_head not in ("auto", inner // heads):
            yield "mamba_d_head", f"The other sizes imply {inner // heads}"
        if heads % self.mamba_n_groups:
            yield "mamba_n_groups", f"It must divide mamba_n_heads, which is {heads}"
        if self.n_routed_experts and not self.num_experts_per_tok:
            yield "num_experts_per_tok", "Each token must choose at least one expert"
        yield from _impossible_limits(self.time_step_limit)


def _impossible_limits(limits: tuple[float, float] | None) -> Iterator[Problem]:
    if limits and not limits[0] <= limits[1]:
        yield "time_step_limit", "Its first number must not exceed its second"
