"""The layers that each `model_type` has."""

from tests.arithmetic.plain import adapters, encoders, hybrids, relatives
from tests.arithmetic.plain.model import PlainModel
from tests.arithmetic.plain.weights import Checkpoint

UNLIKE_LLAMA = {
    "qwen3_next": hybrids.QwenHybrid,
    "qwen3_5_text": hybrids.QwenHybrid,
    "qwen3_5_moe_text": hybrids.QwenHybrid,
    "lfm2": hybrids.Lfm2,
    "lfm2_moe": hybrids.Lfm2,
    "granitemoehybrid": hybrids.GraniteHybrid,
    "nemotron_h": hybrids.NemotronH,
    "gpt_oss": relatives.GptOss,
    "gemma3_text": relatives.Gemma3,
    "gemma4_text": relatives.Gemma4,
    "gemma4_unified_text": relatives.Gemma4,
    "minimax_m2": relatives.MiniMax,
    "olmo2": relatives.Olmo2,
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "distilbert"], encoders.Encoder),
}


def load(folder, dtype, quantize=None):
    checkpoint = Checkpoint(folder)
    if "lora" in checkpoint.config:
        return adapters.AdaptedModel(checkpoint, dtype, quantize)
    usual = encoders.Pooled if "pooling" in checkpoint.config else PlainModel
    return UNLIKE_LLAMA.get(checkpoint.config["model_type"], usual)(checkpoint, dtype, quantize)
