"""The layers that each `model_type` has."""

from tests.arithmetic.plain import hybrids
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
}


def load(folder, dtype, quantize=None):
    checkpoint = Checkpoint(folder)
    return UNLIKE_LLAMA.get(checkpoint.config["model_type"], PlainModel)(checkpoint, dtype, quantize)
