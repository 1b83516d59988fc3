"""The families that keep a state, as transformers has them."""

import numpy as np

from tests.arithmetic.plain import operations as op
from tests.arithmetic.plain.model import PlainModel
from tests.arithmetic.plain.numbers import relu_squared, sigmoid, silu
from tests.arithmetic.plain.settings import rates, sqrt


class QwenHybrid(PlainModel):
    norms_add_one = True

    def mixer(self, layer, number, x, spread, stream):
        if self.config["layer_types"][number] == "full_attention":
            return super().mixer(layer, number, x, spread, stream)
        name, tensors, config = f"{layer}.linear_attn", self.tensors, self.config
        key_heads, key_size = config["linear_num_key_heads"], config["linear_key_head_dim"]
        heads, size, keys = config["linear_num_value_heads"], config["linear_value_head_dim"], key_heads * key_size
        if config["model_type"] == "qwen3_next":  # each key head's rows lie together
            rows = np.arange(2 * keys + 2 * heads * size).reshape(key_heads, -1)
            q, k, v, z = map(np.ravel, np.split(rows, np.cumsum([key_size, key_size, heads * size // key_heads]), 1))
            [qkv], [z] = (self.linear([f"{name}.in_proj_qkvz"], x, spread, rows=own) for own in (np.r_[q, k, v], z))
            ba = self.unquantised(f"{name}.in_proj_ba", x).reshape(len(x), key_heads, 2, -1)
            b, a = (ba[:, :, half].reshape(len(x), -1) for half in (0, 1))
        else:
            [qkv], [z] = (self.linear([f"{name}.in_proj_{part}"], x, spread) for part in ("qkv", "z"))
            b, a = (self.unquantised(f"{name}.in_proj_{part}", x) for part in "ba")
        q, k, v = np.split(silu(op.convolution(qkv, tensors[f"{name}.conv1d.weight"], 0)), [keys, 2 * keys], 1)
        qkv = in_heads(q, key_heads), in_heads(k, key_heads), in_heads(v, heads)
        y = op.scan(*qkv, a, *constants(tensors, name), b=b, scale=1 / sqrt(key_size))
        y = silu(z) * op.rms_norm(y, tensors[f"{name}.norm.weight"], self.epsilon).reshape(z.shape)
        return self.linear([f"{name}.out_proj"], y, stream=stream)[0]

    def feed_forward(self, layer, x, spread, stream):
        stream = super().feed_forward(layer, x, spread, stream)
        if f"{layer}.mlp.gate.weight" not in self.tensors:
            return stream
        score = self.unquantised(f"{layer}.mlp.shared_expert_gate", x)
        return stream + sigmoid(score) * self.dense(f"{layer}.mlp.shared_expert", x, spread)


class Lfm2(PlainModel):
    last_norm = "model.embedding_norm"
    head_norms = "q_layernorm", "k_layernorm"
    output = "out_proj"
    projections = "w1", "w3", "w2"
    routing_epsilon = 1e-6

    def layer(self, layer, number, stream):
        stream = self.mixer(layer, number, *self.normed(f"{layer}.operator_norm", stream), stream)
        name, (x, spread) = f"{layer}.feed_forward", self.normed(f"{layer}.ffn_norm", stream)
        if f"{name}.gate.weight" not in self.tensors:
            return self.dense(name, x, spread, stream)
        choice = self.routing(f"{name}.gate", x, self.tensors.get(f"{name}.expert_bias", 0))
        return stream + self.experts(choice, self.separate(f"{name}.experts"), x, spread)

    def mixer(self, layer, number, x, spread, stream):
        if self.config["layer_types"][number] == "full_attention":
            return super().mixer(layer, number, x, spread, stream)
        name, thirds = f"{layer}.conv", np.arange(3 * x.shape[1]).reshape(3, -1)
        [b], [c], [x] = (self.linear([f"{name}.in_proj"], x, spread, rows=rows) for rows in thirds)
        y = c * op.convolution(b * x, self.tensors[f"{name}.conv.weight"], self.bias(f"{name}.conv"))
        return self.linear([f"{name}.out_proj"], y, stream=stream)[0]


class MambaHybrid(PlainModel):
    def mamba(self, name, groups, x, spread, stream):
        tensors, weight = self.tensors, self.tensors[f"{name}.norm.weight"]
        heads, inner, channels = len(tensors[f"{name}.D"]), len(weight), len(tensors[f"{name}.conv1d.weight"])
        *rows, last = np.split(np.arange(inner + channels + heads), [inner, inner + channels])
        [z], [xbc] = (self.linear([f"{name}.in_proj"], x, spread, rows=own) for own in rows)
        a = self.unquantised(f"{name}.in_proj", x, last)
        xbc = silu(op.convolution(xbc, tensors[f"{name}.conv1d.weight"], self.bias(f"{name}.conv1d")))
        x, b, c = np.split(xbc, [inner, (inner + channels) // 2], 1)
        qkv = in_heads(c, groups), in_heads(b, groups), in_heads(x, heads)
        limits = self.config.get("time_step_limit", (0, np.inf))
        y = op.scan(*qkv, a, *constants(tensors, name), skip=tensors[f"{name}.D"][:, None], limits=limits)
        y = op.rms_norm(in_heads(silu(z) * y.reshape(z.shape), groups), weight.reshape(groups, -1), self.epsilon)
        return self.linear([f"{name}.out_proj"], y.reshape(z.shape), abs(weight), stream)[0]

    def rope_of(self, number):
        return self.rope if self.config.get("position_embedding_type") == "rope" else None


class GraniteHybrid(MambaHybrid):
    def mixer(self, layer, number, x, spread, stream):
        if self.config["layer_types"][number] == "attention":
            return super().mixer(layer, number, x, spread, stream)
        return self.mamba(f"{layer}.mamba", self.config["mamba_n_groups"], x, spread, stream)

    def feed_forward(self, layer, x, spread, stream):
        if self.config["num_local_experts"]:
            stream = super().feed_forward(layer, x, spread, stream)
        name, halves = f"{layer}.shared_mlp", np.arange(2 * self.config["shared_intermediate_size"]).reshape(2, -1)
        stored = [*(self.stored(f"{name}.input_linear", rows) for rows in halves), self.stored(f"{name}.output_linear")]
        return self.gated(stored, x, spread, stream)


class NemotronH(MambaHybrid):
    last_norm = "model.norm_f"
    projections = "up_proj", "down_proj"

    def layer(self, layer, number, stream):
        name, (x, spread) = f"{layer}.mixer", self.normed(f"{layer}.norm", stream)
        match self.config["hybrid_override_pattern"][number]:
            case "M":
                return self.mamba(name, self.config["n_groups"], x, spread, stream)
            case "*":
                return self.mixer(layer, number, x, spread, stream, "mixer")
            case "-":
                return self.dense(name, x, spread, stream)
        choice = self.routing(f"{name}.gate", x, self.tensors[f"{name}.gate.e_score_correction_bias"])
        stored = self.separate(f"{name}.experts")
        if self.config.get("moe_latent_size"):
            y = self.experts(choice, stored, *self.linear([f"{name}.fc1_latent_proj"], x, spread), None)
            [stream] = self.linear([f"{name}.fc2_latent_proj"], y, stream=stream)
        else:
            stream = stream + self.experts(choice, stored, x, spread)
        return self.dense(f"{name}.shared_experts", x, spread, stream)

    def dense(self, name, x, spread, stream):
        inner = relu_squared(*self.linear([f"{name}.up_proj"], x, spread))
        return self.linear([f"{name}.down_proj"], inner, stream=stream)[0]

    def experts(self, choice, stored, x, spread):
        ups, downs, dtype = self.matrices(stored[0], spread), self.matrices(stored[1]), self.dtype
        return op.experts(
            x, *choice, lambda i, x: op.product(downs[i], relu_squared(op.product(ups[i], x, dtype)), dtype)
        )


def in_heads(x, heads):
    return x.reshape(len(x), heads, -1)


def constants(tensors, name):
    return tensors[f"{name}.dt_bias"], rates(tensors[f"{name}.A_log"])
