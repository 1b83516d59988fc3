"""OLMo 2: a norm follows each block, none comes before it, and those of queries and keys span all heads."""

from dataclasses import replace

from pydantic import PositiveFloat

from tenure.engine.models.architecture import Layer
from tenure.engine.models.config import Config
from tenure.engine.models.parts.part import Block


class Olmo2(Config):
    class_name = "Olmo2ForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5

    def layer(self, number: int) -> Layer:
        mixer = Block(None, (replace(self.attention(number), wide_norms=True),), "post_attention_layernorm")
        return mixer, Block(None, self.feed_forward(number), "post_feedforward_layernorm")
