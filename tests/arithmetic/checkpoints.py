"""Writes a small checkpoint for a config.json. Its numbers come from a hash, so they are the same for ever."""

import hashlib
import json
import math

import numpy as np
import torch
from safetensors.torch import save_file

from tenure.engine.models.files import ModelFiles

NEVER_QUANTISED = "embed_tokens", "lm_head", "mlp.gate", "weights_proj"


def hashed(name, shape, kind):
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(kind).itemsize)
    return np.frombuffer(data, kind).reshape(shape).copy()


def signed(name, shape, power):
    """Below 2 ** power in size, and mostly far below. Some depths are small throughout, as in a trained matrix."""
    smaller = hashed(f"{name} size", shape, "u1") % 3 + hashed(f"{name} depth", shape[-1:], "u1") % 8 // 3
    return np.ldexp(hashed(name, shape, "<i4") >> 8, power - 23 - smaller.astype(int))


def positive(name, shape, power):
    """Between a half and three halves of 2 ** power."""
    return np.ldexp((hashed(name, shape, "<i4") >> 9) + 2**23, power - 23)


def stored(numbers, dtype):
    """Float32 holds the numbers exactly, and the bits for which `dtype` has no room are cut off."""
    spare = {"float32": 0, "float16": 13, "bfloat16": 16}[dtype]
    cut = numbers.astype(np.float32).view(np.int32) >> spare << spare
    return torch.from_numpy(cut.view(np.float32)).to(getattr(torch, dtype))


def tensors_of(config):
    tensors, scheme = {}, config.get("quantization_config")
    for name, shape in _shapes(config):
        module = name.removesuffix(".weight")
        if len(shape) > 1 and scheme and not module.endswith(NEVER_QUANTISED):
            tensors |= {f"{module}.{part}": tensor for part, tensor in _quantised(module, shape, scheme)}
        else:
            numbers = positive(name, shape, 0) if module.endswith("norm") else signed(name, shape, 0)
            tensors[name] = stored(numbers, config["dtype"])
    return tensors


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors or tensors_of(config), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFiles(str(folder), folder)


def _quantised(name, shape, scheme):
    if scheme["quant_method"] == "fp8":
        blocks = [-(-size // step) for size, step in zip(shape, scheme["weight_block_size"], strict=True)]
        yield "weight", _e4m3(name, shape)
        yield "weight_scale_inv", stored(positive(f"{name} scale", blocks, -9), "float32")
        return
    (rows, depth), weights = shape, scheme["config_groups"]["group_0"]["weights"]
    bits, groups = weights.get("num_bits", 8), -(-depth // weights.get("group_size", depth))
    yield "weight_scale", stored(positive(f"{name} scale", (rows, groups), -1 - bits), "float16")
    if scheme["format"] == "float-quantized":
        yield "weight", _e4m3(name, shape)
    elif scheme["format"] == "int-quantized":
        yield "weight", torch.from_numpy(hashed(name, shape, "i1"))
    else:
        yield "weight_shape", torch.tensor(shape)
        yield "weight_packed", torch.from_numpy(hashed(name, (rows, -(-depth * bits // 32)), "<i4"))
    if not weights.get("symmetric", True):
        yield "weight_zero_point", torch.from_numpy(hashed(f"{name} zero", (-(-rows * bits // 32), groups), "<i4"))


def _e4m3(name, shape):
    codes = hashed(name, shape, "u1")
    codes[codes & 127 == 127] = 0  # these two are NaN
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)


def _shapes(config):
    width = config["hidden_size"]
    yield from _linear("model.embed_tokens", config["vocab_size"], width)
    for number in range(config["num_hidden_layers"]):
        layer, attention = f"model.layers.{number}", _latent_attention if "kv_lora_rank" in config else _attention
        yield f"{layer}.input_layernorm.weight", (width,)
        yield from ((f"{layer}.self_attn.{name}", shape) for name, shape in attention(config, number))
        yield f"{layer}.post_attention_layernorm.weight", (width,)
        yield from ((f"{layer}.{name}", shape) for name, shape in _feed_forward(config, number))
    yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield from _linear("lm_head", config["vocab_size"], width)


def _attention(config, _):
    width, size, biased = config["hidden_size"], config["head_dim"], config.get("attention_bias")
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
        yield from _linear(name, rows, width, biased or config["model_type"] == "qwen2")
    yield from _linear("o_proj", width, queries, biased)
    if config["model_type"].startswith("qwen3"):
        yield from [("q_norm.weight", (size,)), ("k_norm.weight", (size,))]


def _latent_attention(config, number):
    width, heads, biased = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    rank, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    if query_rank:
        yield from _linear("q_a_proj", query_rank, width, biased)
        yield "q_a_layernorm.weight", (query_rank,)
    yield from _linear("q_b_proj" if query_rank else "q_proj", heads * (plain + rotated), query_rank or width)
    yield from _linear("kv_a_proj_with_mqa", rank + rotated, width, biased)
    yield "kv_a_layernorm.weight", (rank,)
    yield from _linear("kv_b_proj", heads * (plain + value), rank)
    yield from _linear("o_proj", width, heads * value, biased)
    if "index_topk" in config and config["indexer_types"][number] == "full":
        heads, size = config["index_n_heads"], config["index_head_dim"]
        yield from _linear("indexer.wq_b", heads * size, query_rank)
        yield from _linear("indexer.wk", size, width)
        yield from _linear("indexer.weights_proj", heads, width)
        yield from [("indexer.k_norm.weight", (size,)), ("indexer.k_norm.bias", (size,))]


def _feed_forward(config, number):
    width, inner = config["hidden_size"], config["intermediate_size"]
    is_dense = number < config.get("first_k_dense_replace", 0) or number in config.get("mlp_only_layers", ())
    if count := config.get("num_local_experts"):
        yield from _linear("block_sparse_moe.router.layer", count, width)
        yield "block_sparse_moe.input_linear.weight", (count, 2 * inner, width)
        yield "block_sparse_moe.output_linear.weight", (count, width, inner)
    elif (count := config.get("num_experts", config.get("n_routed_experts"))) and not is_dense:
        yield from _linear("mlp.gate", count, width)
        for expert in range(count):
            yield from _gated(f"mlp.experts.{expert}", config["moe_intermediate_size"], width)
        if shared := config.get("n_shared_experts"):
            yield "mlp.gate.e_score_correction_bias", (count,)
            yield from _gated("mlp.shared_experts", shared * config["moe_intermediate_size"], width)
    else:
        yield from _gated("mlp", inner, width)


def _gated(name, inner, width):
    yield from _linear(f"{name}.gate_proj", inner, width)
    yield from _linear(f"{name}.up_proj", inner, width)
    yield from _linear(f"{name}.down_proj", width, inner)


def _linear(name, rows, depth, biased=False):
    yield f"{name}.weight", (rows, depth)
    if biased:
        yield f"{name}.bias", (rows,)
