"""The layers of Llama and its near relatives, as transformers has them, in the page's operations.

It assumes none of a family's defaults, so config.json must state each setting that matters.
"""

import numpy as np

from tests.arithmetic.plain import operations as op
from tests.arithmetic.plain.integers import Integers, groups, of_four_bits, quantised
from tests.arithmetic.plain.numbers import narrow, sigmoid, silu
from tests.arithmetic.plain.settings import gain, query_scales, rotations, sqrt


class PlainModel:
    """A mixer or a network takes its input x with that input's spread, and adds its result to `stream`."""

    last_norm = "model.norm"
    norms_add_one = False
    head_norms = "q_norm", "k_norm"
    output = "o_proj"
    projections = "gate_proj", "up_proj", "down_proj"
    activation = staticmethod(silu)
    routing_epsilon = 1e-20

    def __init__(self, checkpoint, dtype, quantize=None):
        self.checkpoint, self.dtype, self.quantize = checkpoint, dtype, quantize
        self.tensors, self.config = checkpoint.tensors, checkpoint.config
        self.rope = self.config.get("rope_parameters") or {"rope_type": "default"} | self.config
        self.heads, self.r = self.config["num_attention_heads"], self.config.get("residual_multiplier", 1)
        epsilons = "norm_eps", "layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps"
        self.epsilon = next(filter(None, map(self.config.get, epsilons)))

    def last_layer(self, tokens):
        self.positions, stream = np.arange(len(tokens)), self.embedded(tokens)
        for number in range(self.config["num_hidden_layers"]):
            stream = self.layer(f"model.layers.{number}", number, stream)
        return stream

    def logits(self, tokens):
        x, spread = self.normed(self.last_norm, self.last_layer(tokens), 1 / self.config.get("logits_scaling", 1))
        head = self.stored("lm_head" if "lm_head.weight" in self.tensors else "model.embed_tokens")
        return op.product(*self.matrices([head], spread, self.quantize and "int8"), x, self.dtype)

    def embedded(self, tokens):
        return self.held("model.embed_tokens")[tokens] * (self.config.get("embedding_multiplier", 1) / self.r)

    def layer(self, layer, number, stream):
        stream = self.mixer(layer, number, *self.normed(f"{layer}.input_layernorm", stream), stream)
        return self.feed_forward(layer, *self.normed(f"{layer}.post_attention_layernorm", stream), stream)

    def normed(self, name, stream, factor=1):
        """The norm's output, and its spread."""
        weight = self.norm_weight(name) * factor
        return op.rms_norm(stream, weight, self.epsilon / (self.r * self.r)), abs(weight)

    def norm_weight(self, name):
        return self.tensors[f"{name}.weight"] + self.norms_add_one

    def mixer(self, layer, number, x, spread, stream=0, name="self_attn"):
        attend = self.latent_attention if "kv_lora_rank" in self.config else self.attention
        x = attend(f"{layer}.{name}", x, spread, number).reshape(len(x), -1)
        return self.linear([f"{layer}.{name}.{self.output}"], x, stream=stream)[0]

    def attention(self, name, x, spread, number):
        config, size = self.config, self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        rows = np.arange(len(self.stored(f"{name}.q_proj")[0])).reshape(self.heads, -1)  # a query, and any gate
        q, k, v = self.linear([f"{name}.{part}_proj" for part in "qkv"], x, spread, rows=rows[:, :size].ravel())
        if f"{name}.{self.head_norms[0]}.weight" in self.tensors:
            q, k = (self.in_parts(f"{name}.{norm}", one) for norm, one in zip(self.head_norms, (q, k), strict=True))
        q, k, v = (one.reshape(len(x), -1, size) for one in (q, k, v))
        if rope := self.rope_of(number):
            pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
            q, k = (op.rope(one, *rotations(rope, pairs, self.positions), False) for one in (q, k))
        if "llama_4_scaling_beta" in self.rope:
            q = q * query_scales(self.rope, self.positions)[:, None, None]
        scale = config.get("attention_multiplier") or 1 / sqrt(config.get("query_pre_attn_scalar", size))
        result = self.attend(q, k, v, number, scale, self.tensors.get(f"{name}.sinks")).reshape(len(x), -1)
        if rows.shape[1] == size:
            return result
        return sigmoid(*self.linear([f"{name}.q_proj"], x, spread, rows=rows[:, size:].ravel())) * result

    def attend(self, q, k, v, number, scale, sinks=None):
        config, age = self.config, self.positions[:, None, None] - self.positions
        k, v = (narrow(one, self.dtype).repeat(self.heads // one.shape[1], 1).swapaxes(0, 1)[None] for one in (k, v))
        slides = "layer_types" not in config or config["layer_types"][number] == "sliding_attention"
        seen = (age >= 0) & (age < ((slides and config.get("sliding_window")) or len(q)))
        return op.attention(q, k, v, seen, scale, self.dtype, sinks)

    def in_parts(self, name, x):
        """A norm of each part of x that is as wide as the weight: a head, or the whole."""
        weight = self.norm_weight(name)
        return op.rms_norm(x.reshape(len(x), -1, len(weight)), weight, self.epsilon).reshape(x.shape)

    def rope_of(self, number):
        return self.rope if "no_rope_layers" not in self.config or self.config["no_rope_layers"][number] else None

    def latent_attention(self, name, x, spread, number):
        config, dtype = self.config, self.dtype
        rank, plain, rotated = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        turn = *rotations(self.rope, rotated // 2, self.positions), config["rope_interleave"]

        low, low_spread, projection = x, spread, f"{name}.q_proj"
        if config["q_lora_rank"]:
            weight, projection = self.tensors[f"{name}.q_a_layernorm.weight"], f"{name}.q_b_proj"
            low, low_spread = op.rms_norm(self.linear([f"{name}.q_a_proj"], x, spread)[0], weight, 1e-6), abs(weight)
        is_plain = np.arange(self.heads * (plain + rotated)) % (plain + rotated) < plain
        parts = [self.matrices([self.stored(projection, rows)], low_spread)[0] for rows in (is_plain, ~is_plain)]
        q_plain, q_rotated = (op.product(part, low, dtype).reshape(len(x), self.heads, -1) for part in parts)
        key_matrices, value_matrices = self.head_matrices(f"{name}.kv_b_proj", plain)
        q = np.concatenate([op.product(key_matrices, q_plain, dtype), op.rope(q_rotated, *turn)], -1)

        kv = self.linear([f"{name}.kv_a_proj_with_mqa"], x, spread)[0][:, None]
        latent = op.rms_norm(kv[..., :rank], self.tensors[f"{name}.kv_a_layernorm.weight"], 1e-6)
        keys = narrow(np.concatenate([latent, op.rope(kv[..., rank:], *turn)], -1), dtype)[:, 0]

        if "index_topk" not in config:
            self.listed = self.positions[None]
        elif f"{name}.indexer.wk.weight" in self.tensors:  # the other layers take the latest lists
            self.listed = self.indexer(f"{name}.indexer", x, spread, low, low_spread, turn[:2])
        keys, seen = keys[self.listed][:, None], (self.listed <= self.positions[:, None])[:, None]
        g = gain(self.rope, self.rope.get("mscale_all_dim", 0))
        result = op.attention(q, keys, keys[..., :rank], seen, g * g / sqrt(plain + rotated), dtype)
        return op.product(value_matrices, result, dtype)

    def head_matrices(self, name, plain):
        """Each head's key matrix, transposed, and its value matrix."""
        expansion = self.held(name).reshape(self.heads, -1, self.config["kv_lora_rank"])
        return expansion[:, :plain].swapaxes(1, 2), expansion[:, plain:]

    def indexer(self, name, x, spread, low, low_spread, turn):
        [q], [k] = self.linear([f"{name}.wq_b"], low, low_spread), self.linear([f"{name}.wk"], x, spread)
        k = op.layer_norm(k, self.tensors[f"{name}.k_norm.weight"], 1e-6, self.tensors[f"{name}.k_norm.bias"])
        interleaved = self.config["model_type"] == "glm_moe_dsa"
        q, k = (op.rope(one.reshape(len(x), -1, k.shape[-1]), *turn, interleaved) for one in (q, k))
        weights = self.unquantised(f"{name}.weights_proj", x)
        return op.indexer(q, weights, narrow(k[:, 0], self.dtype), self.config["index_topk"], self.dtype)

    def feed_forward(self, layer, x, spread, stream=0):
        if f"{layer}.block_sparse_moe.router.layer.weight" in self.tensors:
            name = f"{layer}.block_sparse_moe"
            choice = self.routing(f"{name}.router.layer", x)
            return stream + self.experts(
                choice, self.stacked(name, "input_linear.weight", "output_linear.weight"), x, spread
            )
        if f"{layer}.mlp.gate.weight" not in self.tensors:
            return self.dense(f"{layer}.mlp", x, spread, stream)
        choice = self.routing(f"{layer}.mlp.gate", x, self.tensors.get(f"{layer}.mlp.gate.e_score_correction_bias"))
        stream = stream + self.experts(choice, self.separate(f"{layer}.mlp.experts"), x, spread)
        has_shared = self.config.get("n_shared_experts")
        return self.dense(f"{layer}.mlp.shared_experts", x, spread, stream) if has_shared else stream

    def dense(self, name, x, spread, stream=0):
        return self.gated([self.stored(f"{name}.{part}") for part in self.projections], x, spread, stream)

    def gated(self, stored, x, spread, stream):
        gate, up = self.matrices(stored[:2], spread)
        inner = op.gated_product(gate, up, x, self.dtype, self.activation)
        [down] = self.matrices(stored[2:], self.quantize and gate.spread * up.spread)
        return stream + op.product(down, inner, self.dtype)

    def routing(self, router, x, bias=None):
        config = self.config
        return op.routing(
            logits=self.unquantised(router, x),
            bias=bias,
            count=config.get("num_experts_per_tok") or config["top_k_experts"],
            normalise=config.get("norm_topk_prob", True),
            scale=config.get("routed_scaling_factor", 1),
            groups=config.get("n_group", 1),
            chosen_groups=config.get("topk_group", 1),
            epsilon=self.routing_epsilon,
        )

    def separate(self, name):
        """The experts' gates, their ups and their downs, where each expert has tensors of its own."""
        count = next(filter(None, map(self.config.get, ("num_experts", "n_routed_experts", "num_local_experts"))))
        return [[self.stored(f"{name}.{i}.{part}") for i in range(count)] for part in self.projections]

    def stacked(self, name, gate_and_up, down):
        """The same, where two tensors hold them all."""
        both, downs = (self.tensors[f"{name}.{part}"] for part in (gate_and_up, down))
        return [[(w, None) for w in part] for part in (*np.split(both, 2, axis=1), downs)]

    def experts(self, choice, stored, x, spread):
        gates, ups, downs = stored
        both, downs = self.matrices(gates + ups, spread), self.matrices(downs)

        def network(i, x):
            inner = op.gated_product(both[i], both[len(gates) + i], x, self.dtype, self.activation)
            return op.product(downs[i], inner, self.dtype)

        return op.experts(x, *choice, network)

    def linear(self, names, x, spread=None, stream=0, rows=slice(None)):
        """One product, with a result for each of its matrices. Of the first, it takes only those rows."""
        parts = [(names[0], rows)] + [(name, slice(None)) for name in names[1:]]
        matrices = self.matrices([self.stored(*part) for part in parts], spread)
        biases = [self.bias(*part) for part in parts]
        return [stream + op.product(w, x, self.dtype) + bias for w, bias in zip(matrices, biases, strict=True)]

    def unquantised(self, name, x, rows=slice(None)):
        """A product that is never one of integers."""
        numbers, scales, *orders = self.stored(name, rows)
        order = orders[0][0] if orders else slice(None)
        return op.product(self.widened(numbers, scales)[:, order], x[:, order], self.dtype) + self.bias(name, rows)

    def bias(self, name, rows=slice(None)):
        return self.tensors[f"{name}.bias"][rows] if f"{name}.bias" in self.tensors else 0

    def matrices(self, stored, spread=None, width=None):
        """The matrices of one product, as they are multiplied."""
        if self.quantize:
            return quantised([self.widened(*one) for one in stored], spread, width or self.quantize)
        if self.checkpoint.is_w8a8 and stored[0][1] is not None:
            return [Integers(groups(numbers), groups(scales)[..., 0]) for numbers, scales in stored]
        if all(len(one) == 3 for one in stored):
            return [self.reordered(*one) for one in stored]
        return [self.widened(*one) for one in stored]

    def reordered(self, numbers, scales, orders):
        stored, checkpoint = (numbers[:, orders[0]], scales[:, orders[0]]), self.checkpoint
        if self.dtype == "bfloat16" and checkpoint.has_four_bits:
            return op.Reordered(of_four_bits(*stored, checkpoint.group_size, checkpoint.is_e2m1), orders[0])
        return op.Reordered(self.widened(*stored), orders[0])

    def stored(self, name, rows=slice(None)):
        return rows_of(self.checkpoint.matrix(name), rows)

    def widened(self, numbers, scales, _order=None):
        return narrow(numbers if scales is None else numbers * scales, self.dtype)

    def held(self, name):
        """A table, or a matrix that is neither reordered nor multiplied as integers."""
        return self.widened(*self.stored(name))


def rows_of(stored, rows):
    return [part if part is None else part[rows] for part in stored]
