"""Real models' shapes with random weights, for a machine with no network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.builder import Builder
from tenure.engine.models.decoder import forward
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense, Mixture
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.parts.part import Block, Part
from tenure.engine.models.parts.recurrent import DeltaRule
from tenure.engine.models.rope import Rope
from tenure.kernels.interface import Kernels, Program
from tenure.kernels.quantising import with_integers
from tenure.kernels.shapes import Heads, Indexer, LatentHeads, Recurrence, Routing, Storage
from tenure.kernels.weights import Weight, rows_of, stored_as


def shape_of(
    vocabulary: int, width: int, layers: Sequence[tuple[Part, ...]], positions: int = 8192, **more: Any
) -> Architecture:
    """Each layer is a mixer, and then its feed-forward parts. No config is read, so this needs no pydantic."""
    blocks = ((Block("input_layernorm", own[:1]), Block("post_attention_layernorm", own[1:])) for own in layers)
    return Architecture(vocabulary, width, tuple(blocks), positions, **more)


def attention_of(heads: Heads, rope: Rope | None = None, **more: Any) -> Attention:
    return Attention(heads, heads.size**-0.5, rope or Rope(heads.size, 1e6), **more)


_NORMS = "q_norm", "k_norm"
_LATENT = LatentAttention(
    LatentHeads(64, 512, 64), 2048, 192, 256, 1 / 16, Rope(64, 8e6), indexer=Indexer(32, 128, 2048)
)
_EXPERTS = Mixture(Routing(256, 8, "sigmoid", scale=2.5), 2048, choice_bias="mlp.gate.e_score_correction_bias")
_DELTA_RULE = DeltaRule(Recurrence(48, 16, 128, 128, delta_rule=True), 4)
_GATED = attention_of(Heads(24, 4, 256), rope=Rope(64, 1e7), head_norms=_NORMS, gated=True)

SHAPES = {
    "Qwen3-0.6B": shape_of(
        151_936, 1024, [(attention_of(Heads(16, 8, 128), head_norms=_NORMS), Dense(3072))] * 28, tied=True
    ),
    "Llama-3.1-8B": shape_of(128_256, 4096, [(attention_of(Heads(32, 8, 128)), Dense(14_336))] * 32),
    "Qwen3.5-27B, eight layers of it": shape_of(
        248_320, 5120, [(mixer, Dense(17_408)) for mixer in (*[_DELTA_RULE] * 3, _GATED) * 2]
    ),
    "GLM-5.3, two layers of it": shape_of(
        154_880,
        6144,
        [
            (_LATENT, Dense(12_288)),
            (replace(_LATENT, shares_indexer=True), _EXPERTS, Dense(2048, "mlp.shared_experts")),
        ],
        storage=Storage("e4m3", (128, 128)),
    ),
}


class RandomCheckpoint:
    def __init__(self, shape: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._dtype, self._storage = dtype, shape.storage

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        values = self._random(*shape).to(self._dtype)
        if self._storage and (".experts" if self._storage.only_experts else ".layers.") in module:
            return rows_of(stored_as(values, self._storage), rows)
        return rows_of(values, rows)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._random(*shape) + ("norm.weight" in name)

    def __contains__(self, name: str) -> bool:
        """Only the experts of gpt-oss ask, since their layout depends on how they are stored."""
        return name.endswith("_blocks")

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
