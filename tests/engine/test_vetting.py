"""A config that cannot be served is refused from config.json alone, by the name of the setting that is the cause."""

import json

import pytest

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.vetting import read_config
from tests.arithmetic.models import scheme

SIZES = {"vocab_size": 99, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 6}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
NEMOTRON = {"hybrid_override_pattern": "M*E-"}
GRANITE = {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 4}


def compressed(settings=None, **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | changes
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return {"quantization_config": scheme | {"format": "pack-quantized"} | (settings or {})}


@pytest.fixture
def read(tmp_path):
    def read(family, **settings):
        (tmp_path / "config.json").write_text(
            json.dumps(SIZES | {"num_key_value_heads": 2, "model_type": family} | settings)
        )
        return read_config(ModelFiles.locate(str(tmp_path))).architecture

    return read


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {}, "model_type is 'gpt2'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ("llama", {"rope_scaling": {"type": "yarn", "mscale": 0.7}}, "mscale is 0.7"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "Only LlamaForCausalLM"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"num_key_value_heads": 4}, "must divide"),
        ("llama", {"head_dim": 7}, "head_dim is 7"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"sliding_window": 128}, "sliding_window is 128"),
        ("llama", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config.quant_method"),
        ("llama", scheme("hqq"), "quant_method is 'hqq'"),
        ("llama", scheme("awq", version="GEMV"), "version is 'gemv'"),
        ("llama", scheme("awq", zero_point=False), "zero_point is False"),
        ("llama", scheme("awq", backend="llm-awq"), "backend is 'llm-awq'"),
        ("llama", scheme("gptq", bits=3), "bits is 3"),
        ("llama", scheme("gptq", bits=4, group_size=0), "group_size is 0"),
        ("llama", scheme("gptq", bits=4, checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("llama", scheme("gptq", bits=4, dynamic={".*down_proj": {"bits": 8}}), "dynamic is"),
        ("llama", scheme("modelopt", quant_algo="W4A8_AWQ"), "quant_algo is 'W4A8_AWQ'"),
        ("llama", {"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt is 'e5m2'"),
        ("llama", {"quantization_config": FP8 | {"activation_scheme": "mixed"}}, "activation_scheme is 'mixed'"),
        ("llama", {"quantization_config": FP8 | {"weight_block_size": [0, 1]}}, "weight_block_size.0 is 0"),
        ("llama", compressed(type="float"), "group_size is 128. .* NVFP4"),
        ("llama", compressed(num_bits=3), "weights.num_bits is 3"),
        ("llama", compressed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        ("llama", compressed(group_size=None), "group_size is None"),
        ("llama", compressed(num_bits=8, symmetric=False), "symmetric is False"),
        ("llama", compressed({"format": "marlin-24"}), "format is 'marlin-24'"),
        ("llama", compressed({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparsity_config is"),
        ("llama", compressed({"transform_config": {"config_groups": {}}}), "transform_config is"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "layer_types .* use_sliding_window"),
        ("qwen3", {"layer_types": ["linear_attention"] * 4}, "'linear_attention'"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types .* each of the 4 layers"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts_per_tok is 8"),
        ("qwen3_moe", {"num_experts": -1}, "num_experts is -1"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("granite", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"scoring_func": None}, "scoring_func is None"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5"),
        ("deepseek_v3", {"topk_group": 9}, "topk_group is 9"),
        ("deepseek_v3", {"kv_lora_rank": None}, "kv_lora_rank is None"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7"),
        ("deepseek_v3", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("deepseek_v3", {"layer_types": ["indexed_attention"] * 4}, "layer_types"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave is False"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave is False"),
        ("glm_moe_dsa", {"q_lora_rank": None}, "q_lora_rank is None"),
        ("glm_moe_dsa", {"index_topk": None}, "index_topk is None"),
        ("glm_moe_dsa", {"index_head_dim": 32}, "index_head_dim is 32"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFFF"}, "index_topk_pattern is 'SFFF'"),
        ("glm_moe_dsa", {"index_topk_pattern": "FXFF"}, "index_topk_pattern is 'FXFF'"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 4}, "indexer_types .* its own"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave is True"),
        ("gpt_oss", {"sliding_window": None, "layer_types": ["sliding_attention"] * 4}, "needs a sliding_window"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 9.0}}, "rope_parameters is {'rope_theta': 9.0}"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "sliding_attention.rope"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}}, "proportional"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma4_text", {"vocab_size_per_layer_input": 98}, "vocab_size_per_layer_input is 98"),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 4}, "top_k_experts is None"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config .* the same heads"),
        ("gemma4_text", {"per_layer_config": {"3": {"sliding_window": 8}}}, "per_layer_config.3.sliding_window is 8"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is 0.1"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1, 0]}, "attn_type_list.1 is 0"),
        ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm is False"),
        ("qwen3_5", {}, "text_config is None"),
        ("qwen3_5", {"text_config": {"model_type": "gpt2"}}, "model_type is 'gpt2'"),
        ("qwen3_5", {"text_config": SIZES, "architectures": ["Qwen3_5Model"]}, "Only Qwen3_5ForConditional"),
        ("qwen3_5", {"text_config": SIZES, "quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt is 'e5m2'"),
        ("qwen3_5", {"text_config": SIZES | {"quantization_config": FP8 | {"fmt": "e5m2"}}}, "fmt is 'e5m2'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5_text", {"head_dim": 20}, "partial_rotary_factor is 0.25.* not 5"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "linear_num_key_heads is 5"),
        ("qwen3_next", {"full_attention_interval": 5}, "must be an attention layer"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache is 1"),
        ("lfm2", {"block_ff_dim": 1}, "block_ff_dim is 1"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"] * 2}, "'sliding_attention'"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern.2 is 'X'"),
        ("nemotron_h", {"hybrid_override_pattern": "M-"}, "hybrid_override_pattern .* must be an attention layer"),
        ("nemotron_h", NEMOTRON | {"mlp_hidden_act": "gelu"}, "mlp_hidden_act is 'gelu'"),
        ("nemotron_h", NEMOTRON | {"mlp_bias": True}, "mlp_bias is True"),
        ("nemotron_h", NEMOTRON | {"mamba_n_groups": 5}, "mamba_n_groups is 5"),
        ("nemotron_h", NEMOTRON | {"time_step_limit": [2, 1]}, "time_step_limit is"),
        ("granitemoehybrid", GRANITE | {"mamba_n_heads": 5}, "mamba_n_heads is 5"),
        ("granitemoehybrid", GRANITE | {"mamba_d_head": 5}, "mamba_d_head is 5"),
        ("granitemoehybrid", GRANITE | {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("granitemoehybrid", GRANITE | {"position_embedding_type": "alibi"}, "'alibi'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(read, family, change, named):
    with pytest.raises(ModelError, match=named):
        read(family, **change)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"residual_multiplier": 0.5, "num_local_experts": 8, "no_rope_layers": [0] * 4}),
        ("mistral", {}),
        ("mistral", {"use_sliding_window": False, "sliding_window": 9}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 3}),
        ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 3, "num_local_experts": 9}),
        ("granitemoe", {}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
        ("deepseek_v3", {}),
        ("glm4_moe_lite", {}),
        ("glm_moe_dsa", {"index_topk_freq": 2}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSSF", "num_experts": 16, "first_k_dense_replace": 2}),
        ("glm_moe_dsa", {"layer_types": ["deepseek_sparse_attention"] * 4}),
        ("qwen3_5", {"text_config": SIZES | {"num_key_value_heads": 2, "full_attention_interval": 2}}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_next", {"decoder_sparse_step": 2}),
        ("lfm2", {"full_attn_idxs": [2], "block_ff_dim": 6656, "tie_embedding": False}),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"] * 2}),
        ("nemotron_h", NEMOTRON | {"mamba_d_conv": 3}),
        ("granitemoehybrid", GRANITE),
        ("gpt_oss", {}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_theta": 9.0, "rope_local_base_freq": 5.0}),
        ("gemma4_text", {"num_hidden_layers": 8, "sliding_window_pattern": 2, "num_global_key_value_heads": 1}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("glm4_moe", {"num_nextn_predict_layers": 0}),
        ("minimax_m2", {"rotary_dim": 32}),
        ("deepseek_v32", {}),
        ("ministral", {}),
        ("ministral3", {}),
        ("gemma4_unified", {"text_config": SIZES | {"num_key_value_heads": 2}}),
        ("mistral3", {"text_config": SIZES | {"num_key_value_heads": 2}}),
        ("olmo2", {}),
    ],
)
def test_a_config_that_leaves_much_out_means_what_transformers_takes_it_to(read, tmp_path, family, settings):
    """Transformers writes every setting out, so reading its copy again must give the same architecture."""
    from transformers import AutoConfig

    terse = read(family, **settings)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_config(ModelFiles.locate(str(tmp_path))).architecture == terse
