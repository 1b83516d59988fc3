"""The families that Tenure serves, by their `model_type`. Each names the parts of its layers."""

from tenure.engine.models.config import Config
from tenure.engine.models.families import (
    bert,
    deepseek,
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba_hybrids,
    minimax,
    ministral,
    olmo,
    qwen,
    qwen_hybrids,
)
from tenure.engine.models.wrappers import Wrapper

FAMILIES: dict[str, type[Config]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "ministral": llama.Ministral,
    "ministral3": ministral.Ministral3,
    "smollm3": llama.SmolLm3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen_hybrids.Qwen3Next,
    "qwen3_5_text": qwen_hybrids.Qwen35,
    "qwen3_5_moe_text": qwen_hybrids.Qwen35Moe,
    "lfm2": lfm2.Lfm2,
    "lfm2_moe": lfm2.Lfm2Moe,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "granitemoehybrid": mamba_hybrids.GraniteMoeHybrid,
    "nemotron_h": mamba_hybrids.NemotronH,
    "deepseek_v3": deepseek.DeepseekV3,
    "glm4_moe_lite": deepseek.Glm4MoeLite,
    "glm_moe_dsa": deepseek.GlmMoeDsa,
    "deepseek_v32": deepseek.DeepseekV32,
    "glm4_moe": deepseek.Glm4Moe,
    "minimax_m2": minimax.MiniMaxM2,
    "gpt_oss": gpt_oss.GptOss,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "gemma4_unified_text": gemma.Gemma4Unified,
    "olmo2": olmo.Olmo2,
    "bert": bert.Bert,
    "roberta": bert.Roberta,
    "xlm-roberta": bert.XlmRoberta,
    "camembert": bert.Camembert,
    "distilbert": bert.DistilBert,
}

WRAPPERS = {
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral", tied=True),
}
