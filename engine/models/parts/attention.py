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
    from torch import Tensor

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
    value_norm: bool = False  # with `head_norms`, each value head has one too, without weights
    wide_norms: bool = False  # one norm spans all query heads, and another all key heads
    keys_as_values: bool = False  # as they are before their norm and rope
    shares_kv: bool = False  # it keeps none, and attends to that of the last layer in its cache group
    sinks: bool = False  # each head's softmax has one more score, which is learnt and has no value
    gated: bool = False  # q_proj follows each head's query with a gate for its result
    bidirectional: bool = False  # each token sees the whole prompt, so no later step reads this layer's KV
    overwrites_kv: bool = False  # it stores its KV over that of the last layer in its cache group
    name: str = "self_attn"
    output: str = "o_proj"

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        from tenure.kernels import interface as op

        own, heads, rope = f"{layer}.{self.name}", self.of_one(build.ranks.count).heads, self.rope
        stored = heads._replace(kv=0) if self.shares_kv else heads
        qkv = build.buffer("qkv", (stored.query + 2 * stored.kv) * heads.size)
        gates = build.buffer("gates", heads.query * heads.size)
        attended = build.input("attended", self.heads.query * heads.size)
        yield from self._project(build, own, x, qkv, gates)
        if self.wide_norms:
            yield from self._normalise_across_heads(build, own, qkv)

        group, place = build.keep(self.cache, self.kept[self.cache])
        place -= self.shares_kv or self.overwrites_kv
        rotations, scales = (build.rotations(rope), build.query_scales(rope)) if rope else (None, None)
        yield op.StoreKv(qkv, rotations, stored, place, self._norms(build, own), build.model.epsilon, group, scales)
        sinks = build.own_columns(build.vector(f"{own}.sinks", self.heads.query)) if self.sinks else None
        result = build.buffer("ungated", gates.width) if self.gated else build.part(attended)
        yield op.Attend(qkv, heads, place, self.scale, result, self.window, group, sinks, self.bidirectional)
        if self.gated:
            yield op.Activate(gates, SIGMOID, build.part(attended), times=result)
        yield from build.gather(attended)
        yield build.output(f"{own}.{self.output}", attended, out, add=add, biased=self.output_bias)

    def _project(self, build: Builder, own: str, x: Buffer, qkv: Buffer, gates: Buffer) -> Iterator[Op]:
        import torch

        from tenure.kernels import interface as op
        from tenure.kernels.weights import concatenated

        ranks, size, matrices, biases = build.ranks, self.heads.size, [], []
        lora: list[op.Lora] = []
        for name in self._projections:
            (count, share), each = self._share(build, name), size * (1 + (self.gated and name == "q"))
            module, rows = f"{own}.{name}_proj", range(share.start * each, share.stop * each)
            matrices.append(build.matrix(module, count * each, x.width, rows=rows))
            kept = [rows]
            if each > size:
                kept, gate_rows = build.split_rows(rows, size, size)
                gate_lora = build.lora(module, x, count * each, gate_rows)
            lora.append(build.lora(module, x, count * each, kept, at=sum(len(earlier.b) for earlier in lora)))
            if self.qkv_bias:
                biases.append(build.vector(f"{module}.bias", count * each)[rows.start : rows.stop])
        if self.gated:
            matrices[0], gate = map(concatenated, build.split_heads(matrices[0], size, size))
            gate_bias = None
            if biases:
                biases[0], gate_bias = (half.flatten() for half in biases[0].view(-1, 2, size).unbind(1))
            yield op.Product(x, gate, gates, bias=gate_bias, lora=[gate_lora])

        projection, is_copy = concatenated(matrices), not is_first_to_hold(self.heads.kv, ranks.number, ranks.count)
        projected = build.buffer("qkv", projection.shape[0])
        bias, repeated = torch.cat(biases) if biases else None, (len(matrices) - 1) * size * is_copy
        yield op.Product(x, projection, projected, bias=bias, repeated=repeated, lora=lora)
        if projected is not qkv:  # the keys serve as the values too
            yield op.Copy(projected, range(projected.width), qkv)
            yield op.Copy(projected, range(gates.width, projected.width), qkv, projected.width)

    def _normalise_across_heads(self, build: Builder, own: str, qkv: Buffer) -> Iterator[Op]:
        """Each rank gathers all heads, normalises them as a lone rank would, and takes its own back."""
        from tenure.kernels import interface as op

        size, at = self.heads.size, 0
        for name in "qk":
            count, share = self._share(build, name)
            whole, normed = build.buffer("all heads", count * size), build.buffer("all heads, normed", count * size)
            part, shift = build.ranks.part(whole.width), at - share.start * size
            yield op.Copy(qkv, range(part.start + shift, part.stop + shift), build.part(whole))
            yield from build.gather(whole)
            yield op.RmsNorm(whole, build.norm_weight(f"{own}.{name}_norm", whole.width), build.model.epsilon, normed)
            yield op.Copy(normed, range(share.start * size, share.stop * size), qkv, at)
            at += len(share) * size

    def _norms(self, build: Builder, own: str) -> Tensor | None:
        import torch

        if not self.head_norms:
            return None
        names = self.head_norms[:1] if self.shares_kv else self.head_norms
        weights = [build.norm_weight(f"{own}.{name}", self.heads.size) for name in names]
        return torch.stack(weights + [torch.ones_like(weights[0])] * (self.shares_kv or self.value_norm))

    def _share(self, build: Builder, projection: str) -> tuple[int, range]:
        """How many heads that projection has, and which are this rank's."""
        (query, kv, _), ranks = self.heads, build.ranks
        return (query, ranks.part(query)) if projection == "q" else (kv, own_kv_heads(kv, ranks.number, ranks.count))

    @property
    def _projections(self) -> str:
        return "q" if self.shares_kv else "qk" if self.keys_as_values else "qkv"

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
            "value_norm": self.value_norm,
            "wide_norms": self.wide_norms,
            "keys_as_values": self.keys_as_values,
            "shares_kv": self.shares_kv,
            "sinks": self.sinks,
            "gated": self.gated,
            "bidirectional": self.bidirectional,
        }

    def weights(self, width: int, ranks: int) -> WeightCount:
        query, kv, size = self.of_one(ranks).heads
        return WeightCount(width * ((2 + self.gated) * query + (len(self._projections) - 1) * kv) * size)

    @property
    def cache(self) -> Cache:
        """It is named as config.json names such layers."""
        unit = 2, self.heads.kv, self.heads.size
        if self.window:
            return Cache("sliding_attention", Rule.WINDOW, self.window, unit)
        return Cache("full_attention", Rule.ALL, 0, unit)

    @property
    def kept(self) -> dict[Cache, int]:
        return {self.cache: 0 if self.shares_kv or self.overwrites_kv else 1}

    @property
    def growth(self) -> int:
        return 0 if self.window else 2 * self.heads.query * self.heads.size

    def can_split(self, ranks: int) -> bool:
        query, kv, size = self.heads
        if self.wide_norms and ranks > kv * size:
            return False
        return query % ranks == 0 and (kv % ranks == 0 or ranks % kv == 0)

    def of_one(self, ranks: int) -> Attention:
        query, kv, size = self.heads
        return replace(self, heads=Heads(query // ranks, max(1, kv // ranks), size))
