"""Real models' shapes with random weights, for a machine with no network."""

from typing import Any

import torch
from torch import Tensor

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.builder import Builder
from tenure.engine.models.decoder import forward
from tenure.engine.models.vetting import vetted
from tenure.kernels.interface import Kernels, Program
from tenure.kernels.quantising import with_integers
from tenure.kernels.weights import Weight, rows_of, stored_as

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


def shape_of(family: str, *sizes: int, **settings: Any) -> Architecture:
    """The settings are those of config.json. `sizes` gives the five in `_SIZES`."""
    fields = {"model_type": family, "max_position_embeddings": 8192} | dict(zip(_SIZES, sizes, strict=True))
    return vetted(family, fields | settings).architecture


SHAPES = {
    "Qwen3-0.6B": shape_of(
        "qwen3", 151_936, 1024, 3072, 28, 16, num_key_value_heads=8, rope_theta=1e6, tie_word_embeddings=True
    ),
    "Llama-3.1-8B": shape_of("llama", 128_256, 4096, 14_336, 32, 32, num_key_value_heads=8, rope_theta=5e5),
    "GLM-5.3, two layers of it": shape_of(
        "glm_moe_dsa",
        *(154_880, 6144, 12_288, 2, 64),
        first_k_dense_replace=1,
        index_topk_pattern="FS",
        rope_theta=8e6,
        quantization_config={"quant_method": "fp8"},
    ),
}


class RandomCheckpoint:
    def __init__(self, shape: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._dtype, self._storage = dtype, shape.storage

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        values = self._random(*shape).to(self._dtype)
        return rows_of(stored_as(values, self._storage) if self._storage and ".layers." in module else values, rows)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._random(*shape) + ("norm.weight" in name)

    def __contains__(self, name: str) -> bool:
        return False

    def _random(self, *shape: int) -> Tensor:
        scale: float = shape[-1] ** -0.5
        return torch.randn(shape, generator=self._generator, device=self._generator.device) * scale


def random_program(
    shape: Architecture, kernels: Kernels, dtype: torch.dtype, max_rows: int, source: torch.device | None = None
) -> Program:
    """The weights depend only on the `source` device's generator."""
    checkpoint = RandomCheckpoint(shape, dtype, source or kernels.device)
    ops = with_integers(forward(Builder(shape, checkpoint, dtype)), shape.quantize, shape.storage)
    return kernels.compile(ops, dtype, max_rows)
