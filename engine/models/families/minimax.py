"""MiniMax-M2: norms across all heads, rope on a part of each, and experts in every layer."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from tenure.engine.models.config import Config
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Mixture, Projections
from tenure.engine.models.parts.part import Part
from tenure.kernels.shapes import Routing


class MiniMaxM2(Config):
    class_name = "MiniMaxM2ForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 5e6, "partial_rotary_factor": 1}
    renamed: ClassVar = {r"\.block_sparse_moe\.": ".mlp."}

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    rotary_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 196_608
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    # transformers takes these to be so, whatever config.json says.
    attention_bias: Literal[False] = False
    attn_type_list: list[Literal[1]] | None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] | None = 0

    def attention(self, number: int) -> Attention:
        return replace(super().attention(number), wide_norms=True)

    def feed_forward(self, number: int) -> tuple[Part, ...]:
        routing, names = (
            Routing(self.n_routed_experts, self.num_experts_per_tok, "sigmoid"),
            Projections("w1", "w3", "w2"),
        )
        return (Mixture(routing, self.intermediate_size, choice_bias="mlp.e_score_correction_bias", projections=names),)

    @classmethod
    def with_present_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        turned, size = fields.get("rotary_dim"), fields.get("head_dim", cls.model_fields["head_dim"].default)
        if isinstance(turned, int) and isinstance(size, int) and size > 0:
            fields = {"partial_rotary_factor": turned / size} | fields
        return super().with_present_names(fields)
