"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from tenure.engine.models.families.llama import Mistral
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.biased_mixture import BiasedMixture
from tenure.engine.models.parts.part import Part
from tenure.kernels.shapes import Activation, Routing


class GptOss(Mistral):
    class_name = "GptOssForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 150_000}
    usual_rope: ClassVar = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}

    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    n_routed_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: PositiveFloat = 7
    swiglu_alpha: PositiveFloat = 1.702

    def slides(self, number: int) -> bool:
        return number % 2 == 0

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), sinks=True)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        routing = Routing(self.n_routed_experts, self.num_experts_per_tok)
        activation = Activation("clamped_silu", self.swiglu_limit, self.swiglu_alpha)
        return (BiasedMixture(routing, self.intermediate_size, "mlp.router", activation=activation),)
