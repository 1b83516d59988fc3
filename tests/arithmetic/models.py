"""The small models of the golden vectors. A model that has a vector never changes, so add another instead."""


def compressed(kind, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    scheme = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "config_groups": {"group_0": group}}
    return {"quantization_config": scheme}


def fp8(*block):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


def scheme(method, **settings):
    return {"quantization_config": {"quant_method": method} | settings}


def rope(kind, **settings):
    original = {"original_max_position_embeddings": 128} if kind in ("llama3", "yarn") else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | original | settings}


def gemma_ropes(kind, **settings):
    full, sliding = rope(kind, **settings), rope("default", rope_theta=90.0)
    return {
        "rope_parameters": {"full_attention": full["rope_parameters"], "sliding_attention": sliding["rope_parameters"]}
    }


W4A16 = compressed("pack", {"num_bits": 4, "strategy": "group", "group_size": 128})
W4A16_ZEROS = compressed("pack", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False})
W8A16 = compressed("pack", {"num_bits": 8, "strategy": "channel"})
W8A8 = compressed("int", {"num_bits": 8, "strategy": "channel"}, {"type": "int", "num_bits": 8})
FP8_BY_CHANNEL = compressed("float", {"type": "float", "strategy": "channel"}, {"type": "float", "num_bits": 8})
MXFP4 = compressed("mxfp4-pack", {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32})
NVFP4 = compressed("nvfp4-pack", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16})

# No tile divides these sizes, and every tile divides those of ROUND, as in a published model.
ODD = {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 2}
ODD |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 22, "max_position_embeddings": 512}
ODD |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "dtype": "bfloat16"} | rope("default")
ROUND = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
ROUND |= {"head_dim": 64, "num_hidden_layers": 1}
EVEN = {"intermediate_size": 102, "moe_intermediate_size": 38}  # floats of four bits come in pairs

SECOND_SLIDES = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.3}
MULTIPLIERS |= {"logits_scaling": 6}
EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 34, "qk_nope_head_dim": 24, "qk_rope_head_dim": 10, "v_head_dim": 28}
LATENT |= {"num_key_value_heads": 4, "head_dim": None, "rope_interleave": True, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "n_shared_experts": 1}
LATENT |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
INDEXER = {"index_n_heads": 5, "index_head_dim": 16, "index_topk": 8, "indexer_types": ["full", "shared"]}

DELTA_RULE = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 18}
DELTA_RULE |= {"linear_value_head_dim": 21, "linear_conv_kernel_dim": 4}
DELTA_RULE |= {"layer_types": ["linear_attention", "full_attention"]} | rope("default", partial_rotary_factor=0.5)
DELTA_RULE |= {"head_dim": 24}
ROUND_DELTA_RULE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128}
ROUND_DELTA_RULE |= {"linear_value_head_dim": 128, "head_dim": 256, "num_hidden_layers": 2}
SHARED_EXPERT = EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 41}
QWEN3_NEXT = ODD | DELTA_RULE | SHARED_EXPERT | {"model_type": "qwen3_next", "mlp_only_layers": [1]}

LFM2 = ODD | {"layer_types": ["full_attention", "conv"], "conv_L_cache": 3, "conv_bias": False, "head_dim": 18}
LFM2 |= {"norm_eps": 1e-4}
LFM2_MOE = LFM2 | EXPERTS | {"model_type": "lfm2_moe", "num_experts": 7, "num_dense_layers": 1, "use_expert_bias": True}
NEMOTRON = ODD | {"model_type": "nemotron_h", "layer_norm_epsilon": 1e-4, "conv_kernel": 4}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 19, "n_groups": 2, "ssm_state_size": 17, "use_bias": False}
NEMOTRON |= {"use_conv_bias": True, "hybrid_override_pattern": "M-*E", "num_hidden_layers": 4, "n_routed_experts": 6}
NEMOTRON |= {"num_experts_per_tok": 2, "moe_intermediate_size": 37, "moe_shared_expert_intermediate_size": 41}
GRANITE_HYBRID = ODD | MULTIPLIERS | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}
GRANITE_HYBRID |= {"mamba_expand": 2, "mamba_n_heads": 4, "mamba_d_head": 36, "mamba_n_groups": 1, "mamba_d_state": 16}
GRANITE_HYBRID |= {"mamba_d_conv": 3, "mamba_proj_bias": True, "mamba_conv_bias": False, "shared_intermediate_size": 41}

GPT_OSS = ODD | SECOND_SLIDES | {"model_type": "gpt_oss", "sliding_window": 9, "attention_bias": True}
GPT_OSS |= {"num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 2.2, "swiglu_alpha": 1.702}
GEMMA = ODD | {"tie_word_embeddings": True, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA3 = GEMMA | gemma_ropes("linear", factor=8) | {"model_type": "gemma3_text", "query_pre_attn_scalar": 30}
GEMMA4 = GEMMA | gemma_ropes("proportional", partial_rotary_factor=0.25) | {"model_type": "gemma4_text"}
GEMMA4 |= {"global_head_dim": 44, "attention_k_eq_v": False, "num_kv_shared_layers": 0, "use_double_wide_mlp": True}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False, "final_logit_softcapping": 7.0}
SHARED_KV = {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
SHARED_KV |= {"hidden_size_per_layer_input": 13, "vocab_size_per_layer_input": 211, "intermediate_size": 43}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 37}
GEMMA_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
PARTIAL_ROPE = rope("default", partial_rotary_factor=0.5) | {"head_dim": 24}
GLM4_MOE = ODD | PARTIAL_ROPE | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True}
GLM4_MOE |= {"first_k_dense_replace": 1, "n_routed_experts": 6, "num_experts_per_tok": 3, "n_shared_experts": 1}
GLM4_MOE |= {"moe_intermediate_size": 37}
MINIMAX = ODD | PARTIAL_ROPE | {"model_type": "minimax_m2", "num_local_experts": 6, "num_experts_per_tok": 3}
DEEPSEEK_V32 = ODD | LATENT | {"model_type": "deepseek_v32", "index_n_heads": 5, "index_head_dim": 16, "index_topk": 8}
GROWING_QUERIES = rope("yarn", factor=4, original_max_position_embeddings=7, llama_4_scaling_beta=0.1)

# `pooling` stands for the files of sentence-transformers. An encoder without it is a reranker.
ENCODER = {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 4, "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "dtype": "float32"}
BERT = ENCODER | {"model_type": "bert", "type_vocab_size": 2}
ROBERTA = ENCODER | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 117}  # each prompt's third token
MEAN = {"pooling": {"mode": "mean", "normalised": True}}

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
    "llama-awq": LLAMA | ROUND | {"intermediate_size": 328} | scheme("awq", group_size=128),
    "llama-gptq-by-row": LLAMA | scheme("gptq", bits=4, group_size=-1, checkpoint_format="gptq_v2"),
    "llama-gptq-8-bits": LLAMA | scheme("gptq", bits=8, group_size=32, desc_act=True),
    "llama-nvfp4": LLAMA | EVEN | NVFP4,
    "llama-modelopt-fp8": LLAMA | scheme("modelopt", quant_algo="FP8"),
    "llama-modelopt-nvfp4": LLAMA | EVEN | scheme("modelopt", quant_algo="NVFP4"),
    "mistral-float16": ODD | {"model_type": "mistral", "sliding_window": 9, "dtype": "float16"},
    "qwen2": ODD | SECOND_SLIDES | {"model_type": "qwen2", "sliding_window": 131, "tie_word_embeddings": True},
    "qwen3": ODD | rope("yarn", factor=4) | {"model_type": "qwen3"},
    "qwen3_moe": QWEN3_MOE | rope("yarn", factor=2.5, attention_factor=1.1, truncate=False, beta_fast=8),
    "qwen3_moe-unnormalised": QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_moe-w4a16": QWEN3_MOE | W4A16,
    "qwen3_moe-mxfp4": QWEN3_MOE | EVEN | MXFP4,
    "granite": ODD | MULTIPLIERS | {"model_type": "granite", "attention_bias": True},
    "granitemoe": ODD | MULTIPLIERS | {"model_type": "granitemoe", "num_local_experts": 9, "num_experts_per_tok": 4},
    "smollm3": ODD | SECOND_SLIDES | {"model_type": "smollm3", "sliding_window": 7, "no_rope_layers": [1, 0]},
    "deepseek_v3": DEEPSEEK | rope("yarn", factor=4, mscale=0.7, mscale_all_dim=1.3),
    "deepseek_v3-plain": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "deepseek_v3-w8a8": DEEPSEEK | W8A8,
    "deepseek_v3-gptq": DEEPSEEK | scheme("gptq", bits=4, group_size=32, desc_act=True),
    "glm4_moe_lite": ODD | LATENT | {"model_type": "glm4_moe_lite", "attention_bias": True, "n_shared_experts": 2},
    "glm_moe_dsa": GLM_DSA,
    "glm_moe_dsa-130-keys": GLM_DSA | {"index_topk": 130},
    "glm_moe_dsa-fp8": GLM_DSA | fp8(16, 24),
    "qwen3_5": ODD | DELTA_RULE | {"model_type": "qwen3_5_text", "attention_bias": True},
    "qwen3_5-round": ODD | DELTA_RULE | ROUND | ROUND_DELTA_RULE | {"model_type": "qwen3_5_text"},
    "qwen3_5-awq": ODD | DELTA_RULE | scheme("awq", group_size=32) | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": ODD | DELTA_RULE | SHARED_EXPERT | {"model_type": "qwen3_5_moe_text", "dtype": "float32"},
    "qwen3_next": QWEN3_NEXT,
    "qwen3_next-fp8": QWEN3_NEXT | fp8(16, 24),
    "lfm2": LFM2 | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False, "conv_bias": True},
    "lfm2_moe": LFM2_MOE | {"routed_scaling_factor": 1.5},
    "lfm2_moe-unbiased": LFM2_MOE | {"use_expert_bias": False, "norm_topk_prob": False},
    "nemotron_h": NEMOTRON | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5},
    "nemotron_h-latent": NEMOTRON | {"moe_latent_size": 30, "time_step_limit": [0.1, 1.1]},
    "nemotron_h-w8a8": NEMOTRON | W8A8,
    "nemotron_h-gptq": NEMOTRON | scheme("gptq", bits=4, group_size=32, desc_act=True),
    "granitemoehybrid": GRANITE_HYBRID | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "granitemoehybrid-dense": GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "gpt_oss": GPT_OSS | rope("yarn", factor=4, truncate=False) | {"intermediate_size": 37},
    "gpt_oss-mxfp4": GPT_OSS | scheme("mxfp4") | {"hidden_size": 96, "intermediate_size": 32},
    "gemma3": GEMMA3,
    "gemma4": GEMMA4 | SHARED_KV,
    "gemma4-experts": GEMMA4 | GEMMA_EXPERTS,
    "glm4_moe": GLM4_MOE,
    "minimax_m2": MINIMAX | {"intermediate_size": 37},
    "deepseek_v32": DEEPSEEK_V32 | rope("yarn", factor=4, mscale=1, mscale_all_dim=1),
    "gemma4_unified": GEMMA4 | {"model_type": "gemma4_unified_text"},
    "ministral": ODD | SECOND_SLIDES | {"model_type": "ministral", "sliding_window": 9},
    "ministral3": ODD | GROWING_QUERIES | {"model_type": "ministral3"},
    "olmo2": ODD | {"model_type": "olmo2"},
    "bert": BERT | MEAN,
    "bert-round": BERT | MEAN | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1},
    "bert-reranker": BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 1},
    "roberta-reranker": ROBERTA
    | {"model_type": "roberta", "architectures": ["RobertaForSequenceClassification"], "num_labels": 1},
    "xlm-roberta": ROBERTA | {"model_type": "xlm-roberta", "pooling": {"mode": "cls", "normalised": True}},
    "camembert": ROBERTA | {"model_type": "camembert", "pooling": {"mode": "mean", "normalised": False}},
    "distilbert": ENCODER | MEAN | {"model_type": "distilbert"},
    "qwen3-embedding": ODD | {"model_type": "qwen3", "pooling": {"mode": "lasttoken", "normalised": True}},
}
# `lora` stands for the config of an adapter, which changes nearly every linear layer.
MODELS["llama-lora"] = MODELS["llama"] | {"lora": {"r": 37, "lora_alpha": 7, "use_rslora": True}}
MODELS["deepseek_v3-lora"] = MODELS["deepseek_v3"] | {"lora": {"r": 5, "lora_alpha": 3, "use_rslora": False}}
