"""The families without a state that differ most from Llama, as transformers has them."""

import numpy as np

from tests.arithmetic.plain import operations as op
from tests.arithmetic.plain.model import PlainModel, rows_of
from tests.arithmetic.plain.numbers import gelu, soft_cap
from tests.arithmetic.plain.settings import rotations, sqrt


class GptOss(PlainModel):
    def feed_forward(self, layer, x, spread, stream):
        name, dtype, config = f"{layer}.mlp.experts", self.dtype, self.config
        whole, downs = (self.checkpoint.experts(f"{name}.{part}_proj") for part in ("gate_up", "down"))
        both = [rows_of(w, np.s_[first::2]) for w in whole for first in (0, 1)]  # rows of gate and up alternate
        both, downs = self.matrices(both, spread), self.matrices(downs)

        def network(i, x):
            biases = self.tensors[f"{name}.gate_up_proj_bias"][i]
            g, u = (op.product(both[2 * i + first], x, dtype) + biases[first::2] for first in (0, 1))
            inner = op.clamped_gating(g, u, config["swiglu_limit"], config["swiglu_alpha"])
            return op.product(downs[i], inner, dtype) + self.tensors[f"{name}.down_proj_bias"][i]

        return stream + op.experts(x, *self.routing(f"{layer}.mlp.router", x), network)


class MiniMax(PlainModel):
    projections = "w1", "w3", "w2"

    def feed_forward(self, layer, x, spread, stream):
        name = f"{layer}.block_sparse_moe"
        choice = self.routing(f"{name}.gate", x, self.tensors[f"{name}.e_score_correction_bias"])
        return stream + self.experts(choice, self.separate(f"{name}.experts"), x, spread)


class Olmo2(PlainModel):
    def layer(self, layer, number, stream):
        stream = stream + self.normed(f"{layer}.post_attention_layernorm", self.mixer(layer, number, stream, None))[0]
        return stream + self.normed(f"{layer}.post_feedforward_layernorm", self.feed_forward(layer, stream, None))[0]


class Gemma3(PlainModel):
    norms_add_one = True
    activation = staticmethod(gelu)

    def logits(self, tokens):
        logits, cap = super().logits(tokens), self.config.get("final_logit_softcapping")
        return soft_cap(logits, cap) if cap else logits

    def embedded(self, tokens):
        return self.held("model.embed_tokens")[tokens] * sqrt(self.config["hidden_size"])

    def layer(self, layer, number, stream):
        y = self.mixer(layer, number, *self.normed(f"{layer}.input_layernorm", stream))
        stream = stream + self.normed(f"{layer}.post_attention_layernorm", y)[0]
        y = self.dense(f"{layer}.mlp", *self.normed(f"{layer}.pre_feedforward_layernorm", stream))
        return stream + self.normed(f"{layer}.post_feedforward_layernorm", self.with_experts(layer, y, stream))[0]

    def with_experts(self, layer, y, stream):
        return y

    def rope_of(self, number):
        return self.rope[self.config["layer_types"][number]]


class Gemma4(Gemma3):
    norms_add_one = False

    def embedded(self, tokens):
        stream, self.latest_kv = super().embedded(tokens), {}
        if size := self.config["hidden_size_per_layer_input"]:
            table = self.held("model.embed_tokens_per_layer")[tokens].reshape(len(tokens), -1, size)
            projected = self.linear(["model.per_layer_model_projection"], stream)[0].reshape(table.shape)
            weight = self.norm_weight("model.per_layer_projection_norm")
            self.inputs = table * sqrt(size) + op.rms_norm(projected, weight, self.epsilon * stream.shape[1])
        return stream

    def layer(self, layer, number, stream):
        stream = super().layer(layer, number, stream)
        if self.config["hidden_size_per_layer_input"]:
            y = gelu(*self.linear([f"{layer}.per_layer_input_gate"], stream)) * self.inputs[:, number] * sqrt(0.5)
            [y] = self.linear([f"{layer}.per_layer_projection"], y)
            stream = stream + self.normed(f"{layer}.post_per_layer_input_norm", y)[0]
        return stream * self.tensors[f"{layer}.layer_scalar"]

    def attention(self, name, x, spread, number):
        """A layer without keys of its own takes the latest KV of its kind. One without values uses its keys."""
        kind, size = self.config["layer_types"][number], len(self.tensors[f"{name}.q_norm.weight"])
        names = [f"{name}.{part}_proj" for part in "qkv" if f"{name}.{part}_proj.weight" in self.tensors]
        q, *kv = (one.reshape(len(x), -1, size) for one in self.linear(names, x, spread))
        turn = *rotations(self.rope_of(number), size // 2, self.positions), False
        if kv:
            k = op.rope(self.in_parts(f"{name}.k_norm", kv[0]), *turn)
            self.latest_kv[kind] = k, op.rms_norm(kv[-1], 1, self.epsilon)
        return self.attend(op.rope(self.in_parts(f"{name}.q_norm", q), *turn), *self.latest_kv[kind], number, 1)

    def with_experts(self, layer, y, stream):
        if not self.config["enable_moe_block"]:
            return y
        weight = self.tensors[f"{layer}.router.scale"] * (1 / sqrt(stream.shape[1]))
        chosen, weights = self.routing(f"{layer}.router.proj", op.rms_norm(stream, weight, self.epsilon))
        choice = chosen, weights * self.tensors[f"{layer}.router.per_expert_scale"][chosen]
        stored = self.stacked(f"{layer}.experts", "gate_up_proj", "down_proj")
        z = self.experts(choice, stored, *self.normed(f"{layer}.pre_feedforward_layernorm_2", stream))
        after = f"{layer}.post_feedforward_layernorm"
        return self.normed(f"{after}_1", y)[0] + self.normed(f"{after}_2", z)[0]
