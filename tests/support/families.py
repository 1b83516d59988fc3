"""A small random checkpoint for each family and for each setting that changes its arithmetic."""

import functools
import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenure.engine.models.files import ModelFiles
from tests.support.models import write_random_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.3,
    "logits_scaling": 6.0,
}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "q_lora_rank": 34,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 10,
    "v_head_dim": 28,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
}
GROUPED = LATENT | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
SPARSE = LATENT | {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 8,  # with fewer heads, the oracle's scores would tie
}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
GATED_SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 29}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
NEMOTRON = {
    "hybrid_override_pattern": "M-*EM",
    "num_hidden_layers": 5,
    "mamba_num_heads": 6,
    "mamba_head_dim": 14,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "moe_shared_expert_intermediate_size": 29,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "mamba_n_heads": 4,
    "mamba_d_state": 10,
    "mamba_chunk_size": 8,
    "shared_intermediate_size": 29,
}
GEMMA = {"sliding_window": 7, "final_logit_softcapping": 3.0, "num_hidden_layers": 4}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 = GEMMA | {"global_head_dim": 40, "vocab_size_per_layer_input": 211, "hidden_size_per_layer_input": 13}
LOCAL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}

FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "shard": "60KB"}),
    "llama, biased and linear": (
        "llama",
        {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}, "stored": torch.float32},
    ),
    "mistral": ("mistral", {"sliding_window": 9, "stored": torch.float16}),
    "ministral": (
        "ministral",
        {
            "sliding_window": 9,
            "layer_types": ["full_attention", "sliding_attention"],
            "num_hidden_layers": 2,
            "head_dim": 24,
        },
    ),
    "qwen2": (
        "qwen2",
        {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": (
        "qwen3_moe",
        QWEN_EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 9, "num_experts_per_tok": 4}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7}),
    "deepseek_v3": ("deepseek_v3", GROUPED | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
    "deepseek_v3, with every option turned": (
        "deepseek_v3",
        GROUPED | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"attention_bias": True}),
    "glm_moe_dsa": ("glm_moe_dsa", SPARSE),
    "qwen3_5": ("qwen3_5_text", DELTA_RULE | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_RULE | GATED_SHARED | {"save_original_format": False}),
    "qwen3_next": ("qwen3_next", DELTA_RULE | GATED_SHARED | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "lfm2": ("lfm2", CONVOLUTIONS | {"block_multiple_of": 7}),
    "lfm2_moe": (
        "lfm2_moe",
        CONVOLUTIONS | QWEN_EXPERTS | {"num_dense_layers": 1, "conv_bias": True, "routed_scaling_factor": 1.7},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"routed_scaling_factor": 2.5}),
    "nemotron_h, with every option turned": (
        "nemotron_h",
        NEMOTRON
        | {"moe_latent_size": 26, "n_group": 2, "norm_topk_prob": False, "use_bias": True, "use_conv_bias": False}
        | {"time_step_limit": (0.3, 1.2), "conv_kernel": 2, "save_original_format": False},
    ),
    "granitemoehybrid": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 9, "save_original_format": False}),
    "granitemoehybrid, dense and with rope": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "gpt_oss": (
        "gpt_oss",
        LOCAL_EXPERTS | {"sliding_window": 7, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 30, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA_4
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"hidden_size_per_layer_input": 0, "num_hidden_layers": 2, "layer_types": None},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA | {"global_head_dim": 40, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "routed_scaling_factor": 2.5}
        | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax_m2": ("minimax_m2", LOCAL_EXPERTS | {"head_dim": 24, "rotary_dim": 12}),
    "deepseek_v32": (
        "deepseek_v32",
        GROUPED
        | {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 8}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 8, "factor": 64.0, "llama_4_scaling_beta": 0.3}
        },
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
}
# One of each kind of arithmetic, for the tests that take longer.
KINDS = ["smollm3", "granitemoe", "deepseek_v3", "glm_moe_dsa in FP8", "glm_moe_dsa with ties"]


@pytest.fixture(scope="session")
def family_checkpoint(tmp_path_factory):
    """Gives a checkpoint by its name in FAMILIES, which may be followed by one of the endings below."""
    endings = {" in FP8": to_fp8, " in static FP8": to_static_fp8, " in MXFP4": to_mxfp4, " with ties": with_ties}

    @functools.cache
    def checkpoint(name):
        folder = tmp_path_factory.mktemp("family")
        for ending, change in endings.items():
            if name.endswith(ending):
                return change(checkpoint(name.removesuffix(ending)), folder)
        family, options = FAMILIES[name]
        return write_random_model(folder, family, **options)

    return checkpoint


def rewritten(source, folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(source.read_json("config.json") | settings))
    return ModelFiles(str(folder), folder)


def to_fp8(source, folder, block=(16, 24)):
    """Most matrices end in a part block. The folder `dequantised` gets the same weights in float32, for the oracle."""
    tensors, exact = load_file(source.folder / "model.safetensors"), {}
    for name, weight in list(tensors.items()):
        exact[name] = weight.float()
        if weight.ndim == 2 and ".layers." in name and not name.endswith(("mlp.gate.weight", "weights_proj.weight")):
            counts = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            numbers, scales = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(counts)
            for i, j in itertools.product(*map(range, counts)):
                part = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
                scales[i, j] = exact[name][part].abs().max() / 448
                numbers[part] = (exact[name][part] / scales[i, j]).to(numbers.dtype)
                exact[name][part] = numbers[part].float() * scales[i, j]
            tensors |= {name: numbers, f"{name}_scale_inv": scales}
    rewritten(source, folder / "dequantised", exact)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return rewritten(source, folder, tensors, quantization_config=scheme)


def to_static_fp8(source, folder):
    """As Ministral 3 is published: each matrix has one scale for its weights, and one for its activations."""
    blocked = to_fp8(source, folder, block=(999, 999))
    tensors = load_file(blocked.file("model.safetensors"))
    for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
        tensors |= {name: tensors[name].view(()), name.replace("weight_scale_inv", "activation_scale"): torch.ones(())}
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return rewritten(source, folder, tensors, quantization_config=scheme)


def to_mxfp4(source, folder):
    """gpt-oss with new random experts, as it is published. The folder `dequantised` gets them in float32."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, chance = load_file(source.file("model.safetensors")), torch.Generator().manual_seed(0)
    exact = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, depth, columns = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, columns, -(-depth // 32), 16), dtype=torch.uint8, generator=chance)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=chance)
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[:, :depth].contiguous()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rewritten(source, folder / "dequantised", exact)
    return rewritten(source, folder, tensors, quantization_config={"quant_method": "mxfp4"})


def with_ties(source, folder):
    """Every router scores its experts in equal pairs. The first indexer scores all keys alike, and the others many."""
    tensors = load_file(source.folder / "model.safetensors")
    for name, weight in tensors.items():
        if ".mlp.gate." in name:
            weight[1::2] = weight[:-1:2]
        elif "weights_proj" in name:
            weight[0 if ".layers.0." in name else 1 :] = 0  # one head's score is often cut to zero
    return rewritten(source, folder, tensors)


def with_next_token_layer(source, folder, name="glm_moe_dsa"):
    """The folder `layer` gets the same layer as a model of its own, with the source's head, for the oracle."""
    (family, options), tensors = FAMILIES[name], load_file(source.file("model.safetensors"))
    alone = options | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
    layer = write_random_model(folder / "layer", family, seed=1, **alone)
    own = load_file(layer.file("model.safetensors")) | {"lm_head.weight": tensors["lm_head.weight"]}
    rewritten(layer, layer.folder, own)

    config = source.read_json("config.json")
    prefix, width = f"model.layers.{config['num_hidden_layers']}.", config["hidden_size"]
    tensors |= {name.replace("model.layers.0.", prefix): value for name, value in own.items() if ".layers." in name}
    tensors |= {f"{prefix}{norm}.weight": torch.rand(width) + 0.5 for norm in ("enorm", "hnorm")}
    tensors[f"{prefix}eh_proj.weight"] = torch.randn(width, 2 * width) / 10
    tensors[f"{prefix}shared_head.norm.weight"] = own["model.norm.weight"]
    return rewritten(source, folder, tensors, num_nextn_predict_layers=1)


def servable(source, folder, tokenizer):
    """A copy with a real tokenizer. Only the model's own few tokens can be sent to it."""
    shutil.copytree(source.folder, folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer.file(name), folder)
    return str(folder)
