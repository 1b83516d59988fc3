"""Ministral 3: Mistral with queries that grow with their position."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from tenure.engine.models.config import Config, RopeConfig
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.rope import Rope


class _GrowingRopeConfig(RopeConfig):
    llama_4_scaling_beta: NonNegativeFloat = 0
    max_position_embeddings: PositiveInt | None = None  # save_pretrained repeats it here, and nothing reads it

    def rope(self, head_size: int) -> Rope:
        period = self.original_max_position_embeddings
        return super().rope(head_size)._replace(query_growth=self.llama_4_scaling_beta, original_positions=period)


class Ministral3(Config):
    class_name = "Ministral3ForCausalLM"
    usual_rope: ClassVar = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: Literal[False] = False
    sliding_window: PositiveInt | None = None
    rope_parameters: _GrowingRopeConfig

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), window=self.sliding_window)
