"""Every family's layers, as transformers has them, in the page's operations.

It assumes none of a family's defaults, so config.json must state each setting that matters.
"""

import numpy as np

from tests.arithmetic.plain import operations as op
from tests.arithmetic.plain.integers import Integers, groups, quantised
from tests.arithmetic.plain.numbers import narrow
from tests.arithmetic.plain.settings import gain, rotations, sqrt
from tests.arithmetic.plain.weights import Checkpoint


class PlainModel:
    def __init__(self, folder, dtype, quantize=None):
        self.checkpoint, self.dtype, self.quantize = Checkpoint(folder), dtype, quantize
        self.tensors, self.config = self.checkpoint.tensors, self.checkpoint.config
        self.rope = self.config.get("rope_parameters") or {"rope_type": "default"} | self.config
        self.heads = self.config["num_attention_heads"]

    def logits(self, tokens):
        config, r = self.config, self.config.get("residual_multiplier", 1)
        epsilon = config["rms_norm_eps"] / (r * r)
        self.positions = np.arange(len(tokens))
        stream = self.held("model.embed_tokens")[tokens] * (config.get("embedding_multiplier", 1) / r)
        for number in range(config["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            weight = self.tensors[f"{layer}.input_layernorm.weight"]
            attend = self.latent_attention if "kv_lora_rank" in config else self.attention
            x = attend(f"{layer}.self_attn", op.rms_norm(stream, weight, epsilon), abs(weight), number)
            stream = self.linear([f"{layer}.self_attn.o_proj"], x.reshape(len(x), -1), stream=stream)[0]
            weight = self.tensors[f"{layer}.post_attention_layernorm.weight"]
            stream = self.feed_forward(layer, op.rms_norm(stream, weight, epsilon), abs(weight), stream)
        weight = self.tensors["model.norm.weight"] * (1 / config.get("logits_scaling", 1))
        head = self.stored("lm_head" if "lm_head.weight" in self.tensors else "model.embed_tokens")
        [head] = self.matrices([head], abs(weight), self.quantize and "int8")
        return op.product(head, op.rms_norm(stream, weight, epsilon), self.dtype)

    def attention(self, name, x, spread, number):
        config, size = self.config, self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        projected = self.linear([f"{name}.{part}_proj" for part in "qkv"], x, spread)
        q, k, v = (one.reshape(len(x), -1, size) for one in projected)
        if f"{name}.q_norm.weight" in self.tensors:
            q = op.rms_norm(q, self.tensors[f"{name}.q_norm.weight"], config["rms_norm_eps"])
            k = op.rms_norm(k, self.tensors[f"{name}.k_norm.weight"], config["rms_norm_eps"])
        if "no_rope_layers" not in config or config["no_rope_layers"][number]:
            q, k = (op.rope(one, *rotations(self.rope, size // 2, self.positions), False) for one in (q, k))
        k, v = (narrow(one, self.dtype).repeat(self.heads // one.shape[1], 1).swapaxes(0, 1)[None] for one in (k, v))
        slides = "layer_types" not in config or config["layer_types"][number] == "sliding_attention"
        age = self.positions[:, None, None] - self.positions
        seen = (age >= 0) & (age < ((slides and config.get("sliding_window")) or len(x)))
        return op.attention(q, k, v, seen, config.get("attention_multiplier") or 1 / sqrt(size), self.dtype)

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
        expansion = self.held(f"{name}.kv_b_proj").reshape(self.heads, -1, rank)
        key_matrices, value_matrices = expansion[:, :plain], expansion[:, plain:]
        q = np.concatenate([op.product(key_matrices.swapaxes(1, 2), q_plain, dtype), op.rope(q_rotated, *turn)], -1)

        kv = self.linear([f"{name}.kv_a_proj_with_mqa"], x, spread)[0][:, None]
        latent = op.rms_norm(kv[..., :rank], self.tensors[f"{name}.kv_a_layernorm.weight"], 1e-6)
        keys = narrow(np.concatenate([latent, op.rope(kv[..., rank:], *turn)], -1), dtype)[:, 0]

        if "index_topk" not in config:
            self.listed = self.positions[None]
        elif config["indexer_types"][number] == "full":  # the other layers take the latest lists
            self.listed = self.indexer(f"{name}.indexer", x, spread, low, low_spread, turn)
        keys, seen = keys[self.listed][:, None], (self.listed <= self.positions[:, None])[:, None]
        g = gain(self.rope, self.rope.get("mscale_all_dim", 0))
        result = op.attention(q, keys, keys[..., :rank], seen, g * g / sqrt(plain + rotated), dtype)
        return op.product(value_matrices, result, dtype)

    def indexer(self, name, x, spread, low, low_spread, turn):
        [q], [k] = self.linear([f"{name}.wq_b"], low, low_spread), self.linear([f"{name}.wk"], x, spread)
        k = op.layer_norm(k, self.tensors[f"{name}.k_norm.weight"], 1e-6, self.tensors[f"{name}.k_norm.bias"])
        q, k = (op.rope(one.reshape(len(x), -1, k.shape[-1]), *turn) for one in (q, k))
        weights = op.product(self.held(f"{name}.weights_proj"), x, self.dtype)
        return op.indexer(q, weights, narrow(k[:, 0], self.dtype), self.config["index_topk"], self.dtype)

    def feed_forward(self, layer, x, spread, stream):
        if f"{layer}.block_sparse_moe.router.layer.weight" in self.tensors:
            name = f"{layer}.block_sparse_moe"
            gates, ups = np.split(self.tensors[f"{name}.input_linear.weight"], 2, axis=1)
            stored = [[(w, None) for w in part] for part in (gates, ups, self.tensors[f"{name}.output_linear.weight"])]
            return stream + self.experts(f"{name}.router.layer", *stored, x, spread)
        if f"{layer}.mlp.gate.weight" not in self.tensors:
            return self.dense(f"{layer}.mlp", x, spread, stream)
        names = [f"{layer}.mlp.experts.{i}" for i in range(len(self.tensors[f"{layer}.mlp.gate.weight"]))]
        stored = [[self.stored(f"{name}.{part}_proj") for name in names] for part in ("gate", "up", "down")]
        stream = stream + self.experts(f"{layer}.mlp.gate", *stored, x, spread)
        has_shared = self.config.get("n_shared_experts")
        return self.dense(f"{layer}.mlp.shared_experts", x, spread, stream) if has_shared else stream

    def dense(self, name, x, spread, stream):
        gate, up = self.matrices([self.stored(f"{name}.gate_proj"), self.stored(f"{name}.up_proj")], spread)
        inner = op.gated_product(gate, up, x, self.dtype)
        return self.linear([f"{name}.down_proj"], inner, self.quantize and gate.spread * up.spread, stream)[0]

    def experts(self, router, gates, ups, downs, x, spread):
        config = self.config
        chosen, weights = op.routing(
            logits=op.product(self.held(router), x, self.dtype),
            bias=self.tensors.get(f"{router}.e_score_correction_bias"),
            count=config["num_experts_per_tok"],
            normalise=config.get("norm_topk_prob", True),
            scale=config.get("routed_scaling_factor", 1),
            groups=config.get("n_group", 1),
            chosen_groups=config.get("topk_group", 1),
        )
        both, count = self.matrices(gates + ups, spread), len(gates)
        return op.experts(x, chosen, weights, both[:count], both[count:], self.matrices(downs), self.dtype)

    def linear(self, names, x, spread=None, stream=0):
        """One product, with a result for each of its matrices."""
        matrices = self.matrices([self.stored(name) for name in names], spread)
        biases = [self.tensors.get(f"{name}.bias", 0) for name in names]
        return [stream + op.product(w, x, self.dtype) + bias for w, bias in zip(matrices, biases, strict=True)]

    def matrices(self, stored, spread=None, width=None):
        """The matrices of one product, as they are multiplied."""
        if self.quantize:
            return quantised([self.widened(*one) for one in stored], spread, width or self.quantize)
        if self.checkpoint.is_w8a8 and stored[0][1] is not None:
            return [Integers(groups(numbers), groups(scales)[..., 0]) for numbers, scales in stored]
        return [self.widened(*one) for one in stored]

    def stored(self, name, rows=slice(None)):
        return [part if part is None else part[rows] for part in self.checkpoint.matrix(name)]

    def widened(self, numbers, scales):
        return narrow(numbers if scales is None else numbers * scales, self.dtype)

    def held(self, name):
        """A matrix that is never multiplied as integers."""
        return self.widened(*self.stored(name))
