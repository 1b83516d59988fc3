"""Latent attention (MLA). A token keeps one short vector, from which every head's key and value follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tenure.engine.audit.records.facts import Rule
from tenure.engine.models.parts.part import Cache, Part, WeightCount
from tenure.engine.models.rope import Rope
from tenure.kernels.shapes import Indexer, LatentHeads

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Lora, Op

_EPSILON = 1e-6  # transformers uses this for the norms inside latent attention, whatever config.json says
_CACHE = Cache("full_attention", Rule.ALL)  # one vector for all layers, the indexers' keys included


@dataclass(frozen=True)
class LatentAttention(Part):
    heads: LatentHeads
    query_rank: int | None  # queries pass through a vector of this size, if there is one
    plain: int  # the numbers of a head's key that rope does not turn
    value: int
    scale: float  # of the scores
    rope: Rope
    interleaved: bool = True
    biased: bool = False
    indexer: Indexer | None = None
    indexer_interleaved: bool = True
    shares_indexer: bool = False  # it has none of its own, and attends to the keys that the last one chose

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        """No key or value is ever expanded. Each head's key matrix turns its query into the latent space instead, and
        its value matrix turns the attended latent vector back. Prefill and decode both do so, for the same bits (G8).
        """
        import torch

        from tenure.kernels import interface as op
        from tenure.kernels.weights import concatenated, stacked, transposed

        own, source, rotations = f"{layer}.self_attn", x, build.rotations(self.rope)
        (all_heads, rank, rotated), query_rank, plain, value = self.heads, self.query_rank, self.plain, self.value
        heads = self.of_one(build.ranks.count).heads
        if query_rank:
            low, source = build.buffer("low queries", query_rank), build.input("normed queries", query_rank)
            yield build.small_product(f"{own}.q_a_proj", x, low, biased=self.biased)
            yield op.RmsNorm(low, build.vector(f"{own}.q_a_layernorm.weight", query_rank), _EPSILON, source)
        query_module = f"{own}.q_b_proj" if query_rank else f"{own}.q_proj"
        both = build.own_matrix(query_module, all_heads * (plain + rotated), source.width)
        plain_rows, rotated_rows = build.split_heads(both, plain, rotated)
        both = build.own_matrix(f"{own}.kv_b_proj", all_heads * (plain + value), rank)
        key_rows, value_rows = build.split_heads(both, plain, value)

        plain_queries, queries = build.input("plain", heads.query * plain), build.buffer("queries", heads.query * rank)
        rotated_queries = build.buffer("rotated", heads.query * rotated)
        outputs = all_heads * (plain + rotated)
        kinds = build.split_rows(build.ranks.part(outputs), plain, rotated)
        plain_lora, rotated_lora = ([build.lora(query_module, source, outputs, rows)] for rows in kinds)
        key_lora, value_lora = self._lora_by_head(build, f"{own}.kv_b_proj")
        yield op.Product(source, concatenated(plain_rows), plain_queries, lora=plain_lora)
        yield op.HeadProduct(plain_queries, transposed(stacked(key_rows)), queries, key_lora)
        yield op.Product(source, concatenated(rotated_rows), rotated_queries, lora=rotated_lora)
        yield op.Rotate(rotated_queries, rotations, heads.query, 0, self.interleaved)

        vector, (_, offset) = build.buffer("latent", rank + rotated), build.keep(_CACHE, rank + rotated)
        yield build.small_product(f"{own}.kv_a_proj_with_mqa", x, vector, biased=self.biased)
        yield op.Normalise(vector, build.vector(f"{own}.kv_a_layernorm.weight", rank), _EPSILON)
        yield op.Rotate(vector, rotations, 1, rank, self.interleaved)
        yield op.StoreRow(vector, offset)

        chosen = build.buffer("chosen", self.indexer.top_k, torch.int32) if self.indexer else None
        if chosen and self._own_indexer:
            yield from self._choose(build, f"{own}.indexer", self._own_indexer, x, source, chosen)
        attended, values = build.input("attended", heads.query * rank), build.input("values", all_heads * value)
        yield op.AttendLatent(queries, rotated_queries, heads, offset, self.scale, chosen, attended)
        yield op.HeadProduct(attended, stacked(value_rows), build.part(values), value_lora)
        yield from build.gather(values)
        yield build.output(f"{own}.o_proj", values, out, add=add, biased=self.biased)

    def _lora_by_head(self, build: Builder, module: str) -> tuple[list[Lora], list[Lora]]:
        """For the key matrices, which are used transposed, and for the value matrices."""
        rank, plain, value = self.heads.rank, self.plain, self.value
        outputs = self.heads.query * (plain + value)
        backwards = build.adapters.take(module, outputs, rank, transposed=True)
        forwards = build.adapters.take(module, rank, outputs)
        key_rows, value_rows = build.split_rows(build.ranks.part(outputs), plain, value)
        keys = [
            backwards._replace(a=backwards.a + rows.start, inputs=range(n * plain, (n + 1) * plain), at=n * rank)
            for n, rows in enumerate(key_rows)
        ]
        values = [
            forwards._replace(
                inputs=range(n * rank, (n + 1) * rank), b=forwards.b[rows.start : rows.stop], at=n * value
            )
            for n, rows in enumerate(value_rows)
        ]
        return keys, values

    def _choose(
        self, build: Builder, own: str, indexer: Indexer, x: Buffer, source: Buffer, chosen: Buffer
    ) -> Iterator[Op]:
        """The published model also scales the scores by positive constants, which cannot change their order."""
        from tenure.kernels import interface as op

        queries, key = build.buffer("index queries", indexer.heads * indexer.size), build.buffer("key", indexer.size)
        weights, (_, offset) = build.buffer("index weights", indexer.heads), build.keep(_CACHE, indexer.size)
        weight, bias = (build.vector(f"{own}.k_norm.{part}", indexer.size) for part in ("weight", "bias"))
        yield build.small_product(f"{own}.wq_b", source, queries)
        yield op.Rotate(queries, build.rotations(self.rope), indexer.heads, 0, self.indexer_interleaved)
        yield build.small_product(f"{own}.wk", x, key)
        yield op.Normalise(key, weight, _EPSILON, bias)
        yield op.Rotate(key, build.rotations(self.rope), 1, 0, self.indexer_interleaved)
        yield op.StoreRow(key, offset)
        yield build.small_product(f"{own}.weights_proj", x, weights, unquantised=True)
        yield op.ChooseKeys(queries, weights, indexer, offset, chosen)

    @property
    def _own_indexer(self) -> Indexer | None:
        return None if self.shares_indexer else self.indexer

    @property
    def settings(self) -> dict[str, Any]:
        heads, indexer = self.heads, self.indexer
        return {
            "latent_attention": (heads.query, heads.rank, heads.rotated, self.plain, self.value),
            "query_rank": self.query_rank,
            "scale": self.scale,
            "rope": self.rope.settings,
            "interleaved": self.interleaved,
            "biased": self.biased,
            "indexer": indexer and (indexer.heads, indexer.size, indexer.top_k),
            "indexer_pairs_halves": not self.indexer_interleaved,
            "shares_indexer": self.shares_indexer,
        }

    def weights(self, width: int, ranks: int) -> WeightCount:
        (heads, rank, rotated), source = self.of_one(ranks).heads, self.query_rank or width
        queries = width * (self.query_rank or 0) + source * heads * (self.plain + rotated)
        total = queries + width * (rank + rotated) + heads * (rank * (self.plain + self.value) + self.value * width)
        if indexer := self._own_indexer:
            total += source * indexer.heads * indexer.size + width * (indexer.size + indexer.heads)
        return WeightCount(total)

    @property
    def kept(self) -> dict[Cache, int]:
        return {_CACHE: self.heads.rank + self.heads.rotated + (self._own_indexer.size if self._own_indexer else 0)}

    @property
    def growth(self) -> int:
        if self.indexer:
            return 0 if self.shares_indexer else self.indexer.heads * self.indexer.size
        return self.heads.query * (2 * self.heads.rank + self.heads.rotated)

    def can_split(self, ranks: int) -> bool:
        return self.heads.query % ranks == 0

    def of_one(self, ranks: int) -> LatentAttention:
        return replace(self, heads=self.heads._replace(query=self.heads.query // ranks))
