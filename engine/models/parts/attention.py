"""Grouped-query attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tenure.engine.audit.records.facts import Rule
from tenure.engine.models.parts.part import Cache, Part, WeightCount
from tenure.engine.models.rope import Rope
from tenure.kernels.shapes import SIGMOID, Heads, is_first_to_hold, own_kv_heads

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


@dataclass(frozen=True)
class Attention(Part):
    heads: Heads
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: tuple[str, str] | None = None  # of each query head and each key head, before rope
    gated: bool = False  # q_proj follows each head's query with a gate for its result
    name: str = "self_attn"
    output: str = "o_proj"

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        import torch

        from tenure.kernels import interface as op
        from tenure.kernels.weights import concatenated

        own, ranks, (all_queries, all_kv, size) = f"{layer}.{self.name}", build.ranks, self.heads
        query, kv = ranks.part(all_queries), own_kv_heads(all_kv, ranks.number, ranks.count)
        heads, is_copy = Heads(len(query), len(kv), size), not is_first_to_hold(all_kv, ranks.number, ranks.count)
        shares = ("q", all_queries, query, size * (1 + self.gated)), ("k", all_kv, kv, size), ("v", all_kv, kv, size)
        matrices, biases = [], []
        for name, count, share, each in shares:
            module, rows = f"{own}.{name}_proj", range(share.start * each, share.stop * each)
            matrices.append(build.matrix(module, count * each, x.width, rows=rows))
            if self.qkv_bias:
                biases.append(build.vector(f"{module}.bias", count * each)[rows.start : rows.stop])
        gates, gate_bias = build.buffer("gates", heads.query * size), None
        if self.gated:
            matrices[0], gate = map(concatenated, build.split_heads(matrices[0], size, size))
            if biases:
                biases[0], gate_bias = (half.flatten() for half in biases[0].view(-1, 2, size).unbind(1))
            yield op.Product(x, gate, gates, bias=gate_bias)

        projection = concatenated(matrices)
        qkv, attended = build.buffer("qkv", projection.shape[0]), build.input("attended", all_queries * size)
        yield op.Product(x, projection, qkv, bias=torch.cat(biases) if biases else None, repeated=2 * size * is_copy)
        names, (group, place) = self.head_norms, build.keep(self.cache, 1)
        norms = torch.stack([build.norm_weight(f"{own}.{name}", size) for name in names]) if names else None
        rotations = build.rotations(self.rope) if self.rope else None
        yield op.StoreKv(qkv, rotations, heads, place, norms, build.model.epsilon, group)
        result = build.buffer("ungated", gates.width) if self.gated else build.part(attended)
        yield op.Attend(qkv, heads, place, self.scale, result, self.window, group)
        if self.gated:
            yield op.Activate(gates, SIGMOID, build.part(attended), times=result)
        yield from build.gather(attended)
        yield build.output(f"{own}.{self.output}", attended, out, add=add, biased=self.output_bias)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "attention": (self.heads.query, self.heads.kv, self.heads.size),
            "scale": self.scale,
            "rope": self.rope and self.rope.settings,
            "window": self.window,
            "qkv_bias": self.qkv_bias,
            "output_bias": self.output_bias,
            "head_norms": bool(self.head_norms),
            "gated": self.gated,
        }

    def weights(self, width: int, ranks: int) -> WeightCount:
        query, kv, size = self.of_one(ranks).heads
        return WeightCount(width * ((2 + self.gated) * query + 2 * kv) * size)

    @property
    def cache(self) -> Cache:
        """It is named as config.json names such layers."""
        unit = 2, self.heads.kv, self.heads.size
        if self.window:
            return Cache("sliding_attention", Rule.WINDOW, self.window, unit)
        return Cache("full_attention", Rule.ALL, 0, unit)

    @property
    def kept(self) -> dict[Cache, int]:
        return {self.cache: 1}

    @property
    def growth(self) -> int:
        return 0 if self.window else 2 * self.heads.query * self.heads.size

    def can_split(self, ranks: int) -> bool:
        query, kv, _ = self.heads
        return query % ranks == 0 and (kv % ranks == 0 or ranks % kv == 0)

    def of_one(self, ranks: int) -> Attention:
        query, kv, size = self.heads
        return replace(self, heads=Heads(query // ranks, max(1, kv // ranks), size))
