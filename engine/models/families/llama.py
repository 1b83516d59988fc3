"""Llama, and the families that add only sliding windows or layers without rope."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveInt

from tenure.engine.models.config import Config, Problem
from tenure.engine.models.parts.attention import Attention


class Llama(Config):
    class_name = "LlamaForCausalLM"


class Mistral(Config):
    class_name = "MistralForCausalLM"

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131_072
    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, number: int) -> bool:
        """Where there is no `layer_types` to say."""
        return True

    def attention(self, number: int) -> Attention:
        slides = self.layer_types[number] == "sliding_attention" if self.layer_types else self.slides(number)
        return replace(super().attention(number), window=self.window if slides else None)

    def contradictions(self) -> Iterator[Problem]:
        if "sliding_attention" in (self.layer_types or ()) and not self.window:
            yield "layer_types", "A sliding layer needs a sliding_window, and use_sliding_window must not be false"


class Ministral(Mistral):
    class_name = "MinistralForCausalLM"


class SmolLm3(Mistral):
    class_name = "SmolLM3ForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 2e6}

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32_768
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    no_rope_layers: list[bool] | None = None  # in spite of its name, true means that the layer has rope
    no_rope_layer_interval: PositiveInt | None = 4

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, number: int) -> bool:
        return not self.no_rope_layer_interval or not self._has_rope(number)

    def attention(self, number: int) -> Attention:
        attention = super().attention(number)
        return attention if self._has_rope(number) else replace(attention, rope=None)

    def _has_rope(self, number: int) -> bool:
        if self.no_rope_layers:
            return self.no_rope_layers[number]
        return not self.no_rope_layer_interval or (number + 1) % self.no_rope_layer_interval > 0
