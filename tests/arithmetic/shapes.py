"""The names and shapes of the tensors that a config.json calls for."""

from tests.arithmetic.plain import encoders

GATED = "gate_proj", "up_proj", "down_proj"
NUMBERED = "w1", "w3", "w2"
NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


def shapes(config):
    return _encoder(config) if "bert" in config["model_type"] else _decoder(config)


def _encoder(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    layers, *attention, first_norm, up, down, second_norm = encoders.names(config)
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    norms, matrices = ["embeddings.LayerNorm"], []
    for number in range(config["num_hidden_layers"]):
        own = f"{layers}.{number}"
        norms += f"{own}.{first_norm}", f"{own}.{second_norm}"
        matrices += [(f"{own}.{name}", width, width) for name in attention]
        matrices += (f"{own}.{up}", inner, width), (f"{own}.{down}", width, inner)
    if "pooling" not in config:
        matrices += zip(encoders.classifier(config), (width, 1), (width, width), strict=True)
    yield from (
        (f"embeddings.{name}_embeddings.weight", (config[n], width)) for name, n in tables.items() if n in config
    )
    yield from ((f"{name}.{part}", (width,)) for name in norms for part in ("weight", "bias"))
    for matrix in matrices:
        yield from _linear(*matrix, biased=True)


def _decoder(config):
    width, family = config["hidden_size"], config["model_type"].partition("_")[0]
    layer = {"lfm2": _lfm2, "nemotron": _nemotron, "gemma4": _gemma4}.get(family, _layer)
    yield from _linear("model.embed_tokens", config["vocab_size"], width)
    if size := config.get("hidden_size_per_layer_input"):
        inputs = size * config["num_hidden_layers"]
        yield from _linear("model.embed_tokens_per_layer", config["vocab_size_per_layer_input"], inputs)
        yield from _linear("model.per_layer_model_projection", inputs, width)
        yield from _norms(size, "model.per_layer_projection_norm")
    for number in range(config["num_hidden_layers"]):
        yield from _under(f"model.layers.{number}", layer(config, number))
    yield from _norms(width, {"lfm2": "model.embedding_norm", "nemotron": "model.norm_f"}.get(family, "model.norm"))
    if not config["tie_word_embeddings"]:
        yield from _linear("lm_head", config["vocab_size"], width)


def _layer(config, number):
    norms = {"gemma3_text": NORMS, "olmo2": NORMS[1::2]}.get(config["model_type"], NORMS[:2])
    yield from _norms(config["hidden_size"], *norms)
    match config.get("layer_types") and config["layer_types"][number]:
        case "linear_attention":
            yield from _under("linear_attn", _delta_rule(config))
        case "mamba":
            sizes = (config[f"mamba_{name}"] for name in ("n_heads", "d_head", "n_groups", "d_state", "d_conv"))
            yield from _under("mamba", _mamba(config, *sizes, config["mamba_proj_bias"], config["mamba_conv_bias"]))
        case _:
            yield from _under(
                "self_attn", _latent_attention(config, number) if "kv_lora_rank" in config else _attention(config)
            )
    yield from _feed_forward(config, number)


def _lfm2(config, number):
    width, biased = config["hidden_size"], config["conv_bias"]
    yield from _norms(width, "operator_norm", "ffn_norm")
    if config["layer_types"][number] == "conv":
        yield from _linear("conv.in_proj", 3 * width, width, biased)
        yield from _convolution("conv.conv", width, config["conv_L_cache"], biased)
        yield from _linear("conv.out_proj", width, width, biased)
    else:
        yield from _under("self_attn", _attention(config, "out_proj"))
        yield from _norms(config["head_dim"], "self_attn.q_layernorm", "self_attn.k_layernorm")
    if "num_experts" not in config or number < config["num_dense_layers"]:
        yield from _network("feed_forward", config["intermediate_size"], width, NUMBERED)
        return
    yield from _linear("feed_forward.gate", config["num_experts"], width)
    yield from _experts("feed_forward", config["num_experts"], config["moe_intermediate_size"], width, NUMBERED)
    if config["use_expert_bias"]:
        yield "feed_forward.expert_bias", (config["num_experts"],)


def _nemotron(config, number):
    width, ungated = config["hidden_size"], GATED[1:]
    yield from _norms(width, "norm")
    match config["hybrid_override_pattern"][number]:
        case "M":
            sizes = map(config.get, ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"))
            yield from _under("mixer", _mamba(config, *sizes, config["use_bias"], config["use_conv_bias"]))
        case "*":
            yield from _under("mixer", _attention(config))
        case "-":
            yield from _network("mixer", config["intermediate_size"], width, ungated)
        case "E":
            count, latent = config["n_routed_experts"], config.get("moe_latent_size")
            yield from _linear("mixer.gate", count, width)
            yield "mixer.gate.e_score_correction_bias", (count,)
            yield from _experts("mixer", count, config["moe_intermediate_size"], latent or width, ungated)
            yield from _network("mixer.shared_experts", config["moe_shared_expert_intermediate_size"], width, ungated)
            if latent:
                yield from _network("mixer", latent, width, ("fc1_latent_proj", "fc2_latent_proj"))


def _gemma4(config, number):
    width, is_full = config["hidden_size"], config["layer_types"][number] == "full_attention"
    shares = number >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    size, has_values = (
        config["global_head_dim" if is_full else "head_dim"],
        not (is_full and config["attention_k_eq_v"]),
    )
    kv_heads = config["num_key_value_heads" if has_values else "num_global_key_value_heads"]
    yield from [*_norms(width, *NORMS), ("layer_scalar", (1,))]
    for part in "q" if shares else "qkv" if has_values else "qk":
        heads = config["num_attention_heads"] if part == "q" else kv_heads
        yield from _linear(f"self_attn.{part}_proj", heads * size, width)
    yield from _norms(size, "self_attn.q_norm", *[] if shares else ["self_attn.k_norm"])
    yield from _linear("self_attn.o_proj", width, config["num_attention_heads"] * size)
    yield from _network("mlp", config["intermediate_size"] * (1 + (shares and config["use_double_wide_mlp"])), width)
    if inner := config["hidden_size_per_layer_input"]:
        yield from _linear("per_layer_input_gate", inner, width)
        yield from _linear("per_layer_projection", width, inner)
        yield from _norms(width, "post_per_layer_input_norm")
    if config["enable_moe_block"]:
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        yield from _norms(width, f"{NORMS[2]}_2", f"{NORMS[3]}_1", f"{NORMS[3]}_2")
        yield from _under(
            "router", [("scale", (width,)), ("per_expert_scale", (count,)), *_linear("proj", count, width)]
        )
        yield from [("experts.gate_up_proj", (count, 2 * inner, width)), ("experts.down_proj", (count, width, inner))]


def _delta_rule(config):
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    rows = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": channels + heads * size, "ba": 2 * heads}
    for name, count in rows.items():
        yield from _linear(f"in_proj_{name}", count, width)
    yield from _convolution("conv1d", channels, config["linear_conv_kernel_dim"])
    yield from [("A_log", (heads,)), ("dt_bias", (heads,)), *_norms(size, "norm")]
    yield from _linear("out_proj", width, heads * size)


def _mamba(config, heads, size, groups, state_size, taps, biased, convolution_bias):
    width, inner, channels = config["hidden_size"], heads * size, heads * size + 2 * groups * state_size
    yield from _linear("in_proj", inner + channels + heads, width, biased)
    yield from _convolution("conv1d", channels, taps, convolution_bias)
    yield from [("A_log", (heads,)), ("dt_bias", (heads,)), ("D", (heads,)), *_norms(inner, "norm")]
    yield from _linear("out_proj", width, inner, biased)


def _attention(config, output="o_proj"):
    width, size, biased = config["hidden_size"], config["head_dim"], config.get("attention_bias")
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    family, gates = config["model_type"], queries if "linear_key_head_dim" in config else 0
    for name, rows in (("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)):
        yield from _linear(name, rows, width, biased or family == "qwen2")
    yield from _linear(output, width, queries, biased and family != "glm4_moe")
    if family in ("olmo2", "minimax_m2"):
        yield from _norms(queries, "q_norm") + _norms(keys, "k_norm")
    elif family.startswith(("qwen3", "gemma")) or config.get("use_qk_norm"):
        yield from _norms(size, "q_norm", "k_norm")
    elif family == "gpt_oss":
        yield "sinks", (config["num_attention_heads"],)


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
    if "index_topk" in config and ("indexer_types" not in config or config["indexer_types"][number] == "full"):
        heads, size = config["index_n_heads"], config["index_head_dim"]
        yield from _linear("indexer.wq_b", heads * size, query_rank)
        yield from _linear("indexer.wk", size, width)
        yield from _linear("indexer.weights_proj", heads, width)
        yield from [("indexer.k_norm.weight", (size,)), ("indexer.k_norm.bias", (size,))]


def _feed_forward(config, number):
    width, inner = config["hidden_size"], config["intermediate_size"]
    is_dense = number < config.get("first_k_dense_replace", 0) or number in config.get("mlp_only_layers", ())
    count = config.get("num_local_experts")
    if config["model_type"] == "gpt_oss":
        yield from _linear("mlp.router", count, width, biased=True)
        for name, rows, depth in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)):
            yield from [(f"mlp.experts.{name}", (count, depth, rows)), (f"mlp.experts.{name}_bias", (count, rows))]
    elif config["model_type"] == "minimax_m2":
        yield from _linear("block_sparse_moe.gate", count, width)
        yield "block_sparse_moe.e_score_correction_bias", (count,)
        yield from _experts("block_sparse_moe", count, inner, width, NUMBERED)
    elif count:
        yield from _linear("block_sparse_moe.router.layer", count, width)
        yield "block_sparse_moe.input_linear.weight", (count, 2 * inner, width)
        yield "block_sparse_moe.output_linear.weight", (count, width, inner)
    elif (count := config.get("num_experts", config.get("n_routed_experts"))) and not is_dense:
        yield from _linear("mlp.gate", count, width)
        yield from _experts("mlp", count, config["moe_intermediate_size"], width)
        if shared := config.get("n_shared_experts"):
            yield "mlp.gate.e_score_correction_bias", (count,)
            yield from _network("mlp.shared_experts", shared * config["moe_intermediate_size"], width)
        if shared := config.get("shared_expert_intermediate_size"):
            yield from _linear("mlp.shared_expert_gate", 1, width)
            yield from _network("mlp.shared_expert", shared, width)
    elif "shared_intermediate_size" not in config:
        yield from _network("mlp", inner, width)
    if shared := config.get("shared_intermediate_size"):
        yield from _linear("shared_mlp.input_linear", 2 * shared, width)
        yield from _linear("shared_mlp.output_linear", width, shared)


def _experts(name, count, inner, width, names=GATED):
    for expert in range(count):
        yield from _network(f"{name}.experts.{expert}", inner, width, names)


def _network(name, inner, width, names=GATED):
    for part in names[:-1]:
        yield from _linear(f"{name}.{part}", inner, width)
    yield from _linear(f"{name}.{names[-1]}", width, inner)


def _convolution(name, channels, taps, biased=False):
    yield f"{name}.weight", (channels, 1, taps)
    if biased:
        yield f"{name}.bias", (channels,)


def _norms(width, *names):
    return [(f"{name}.weight", (width,)) for name in names]


def _under(name, tensors):
    return [(f"{name}.{own}", shape) for own, shape in tensors]


def _linear(name, rows, depth, biased=False):
    yield f"{name}.weight", (rows, depth)
    if biased:
        yield f"{name}.bias", (rows,)
