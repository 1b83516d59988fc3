"""The small models of the golden vectors. A model that has a vector never changes, so add another instead."""


def compressed(kind, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    scheme = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "config_groups": {"group_0": group}}
    return {"quantization_config": scheme}


def fp8(*block):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


def rope(kind, **settings):
    original = {"original_max_position_embeddings": 128} if kind in ("llama3", "yarn") else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | original | settings}


W4A16 = compressed("pack", {"num_bits": 4, "strategy": "group", "group_size": 128})
W4A16_ZEROS = compressed("pack", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False})
W8A16 = compressed("pack", {"num_bits": 8, "strategy": "channel"})
W8A8 = compressed("int", {"num_bits": 8, "strategy": "channel"}, {"type": "int", "num_bits": 8})
FP8_BY_CHANNEL = compressed("float", {"type": "float", "strategy": "channel"}, {"type": "float", "num_bits": 8})

# No tile divides these sizes, and every tile divides those of ROUND, as in a published model.
ODD = {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 2}
ODD |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 22, "max_position_embeddings": 512}
ODD |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "dtype": "bfloat16"} | rope("default")
ROUND = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
ROUND |= {"head_dim": 64, "num_hidden_layers": 1}

SECOND_SLIDES = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.3}
MULTIPLIERS |= {"logits_scaling": 6}
EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 34, "qk_nope_head_dim": 24, "qk_rope_head_dim": 10, "v_head_dim": 28}
LATENT |= {"num_key_value_heads": 4, "head_dim": None, "rope_interleave": True, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "n_shared_experts": 1}
LATENT |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
INDEXER = {"index_n_heads": 5, "index_head_dim": 16, "index_topk": 8, "indexer_types": ["full", "shared"]}

LLAMA = ODD | {"model_type": "llama"}
QWEN3_MOE = ODD | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True}
DEEPSEEK = ODD | LATENT | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2}
GLM_DSA = ODD | LATENT | INDEXER | {"model_type": "glm_moe_dsa"}

MODELS = {
    "llama": LLAMA | rope("llama3", factor=8, low_freq_factor=1, high_freq_factor=4),
    "llama-biased-float32": LLAMA | rope("linear", factor=3) | {"attention_bias": True, "dtype": "float32"},
    "llama-round": LLAMA | ROUND | {"tie_word_embeddings": True},
    "llama-fp8": LLAMA | ROUND | fp8(128, 128),
    "llama-fp8-by-channel": LLAMA | FP8_BY_CHANNEL,
    "llama-w4a16": LLAMA | ROUND | W4A16,
    "llama-w4a16-zeros": LLAMA | ROUND | W4A16_ZEROS,
    "llama-w8a16": LLAMA | W8A16,
    "llama-w8a8": LLAMA | W8A8,
    "mistral-float16": ODD | {"model_type": "mistral", "sliding_window": 9, "dtype": "float16"},
    "qwen2": ODD | SECOND_SLIDES | {"model_type": "qwen2", "sliding_window": 131, "tie_word_embeddings": True},
    "qwen3": ODD | rope("yarn", factor=4) | {"model_type": "qwen3"},
    "qwen3_moe": QWEN3_MOE | rope("yarn", factor=2.5, attention_factor=1.1, truncate=False, beta_fast=8),
    "qwen3_moe-unnormalised": QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_moe-w4a16": QWEN3_MOE | W4A16,
    "granite": ODD | MULTIPLIERS | {"model_type": "granite", "attention_bias": True},
    "granitemoe": ODD | MULTIPLIERS | {"model_type": "granitemoe", "num_local_experts": 9, "num_experts_per_tok": 4},
    "smollm3": ODD | SECOND_SLIDES | {"model_type": "smollm3", "sliding_window": 7, "no_rope_layers": [1, 0]},
    "deepseek_v3": DEEPSEEK | rope("yarn", factor=4, mscale=0.7, mscale_all_dim=1.3),
    "deepseek_v3-plain": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "deepseek_v3-w8a8": DEEPSEEK | W8A8,
    "glm4_moe_lite": ODD | LATENT | {"model_type": "glm4_moe_lite", "attention_bias": True, "n_shared_experts": 2},
    "glm_moe_dsa": GLM_DSA,
    "glm_moe_dsa-130-keys": GLM_DSA | {"index_topk": 130},
    "glm_moe_dsa-fp8": GLM_DSA | fp8(16, 24),
}
