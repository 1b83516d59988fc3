"""The forward pass of every family, as operations for a back end to compile.

It yields as it reads, so that a back end can pack each weight and let the original go. With several ranks, each
reads its own heads, and its own columns of the other products. A lone rank's part is the whole, so it gathers nothing.
"""

import functools
import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from tenure.engine.models.architecture import HEAD_BITS, Architecture, Latent, Layer, Mixture
from tenure.engine.models.exact import sqrt
from tenure.engine.models.rope import rotations
from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, KvLayout, Op
from tenure.kernels.loading import rounded
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.shapes import Heads, Indexer, is_first_to_hold, own_kv_heads
from tenure.kernels.weights import Scaled, Weight, concatenated, dense, rows_of, stacked, transposed

_LATENT_EPSILON = 1e-6  # transformers uses this for the norms inside latent attention, whatever config.json says
_CHOOSING_BITS = 16  # a router's matrix is small, and a choice hangs on it, so it is never quantised
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


class WeightSource(Protocol):
    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        """The module's weight, or those rows of it, in the model's dtype or as a quantised checkpoint stores it."""

    def vector(self, name: str, size: int) -> Tensor:
        """A norm's weight or a bias, in float32."""


def kv_layouts(model: Architecture, dtype: torch.dtype) -> list[KvLayout]:
    """One for each of the model's cache groups."""
    return [KvLayout(shape[:-1], shape[-1], dtype) for shape in model.kv_shapes.values()]


class Decoder:
    def __init__(self, model: Architecture, checkpoint: WeightSource, dtype: torch.dtype, ranks: Ranks = ALONE) -> None:
        self.model, self.dtype, self.ranks = model, dtype, ranks
        self._matrix, self._vector = checkpoint.matrix, checkpoint.vector
        self.hidden, self._normed = Buffer(model.width), Buffer(model.width, dtype)
        self._buffer = functools.cache(lambda _name, width, dtype=torch.float32: Buffer(width, dtype))  # for all layers
        self._kept = 0  # numbers of a token's latent vector that the layers so far have taken

        attention = model.attention
        turned = attention.size if isinstance(attention, Heads) else attention.heads.rotated
        self._rotations = rotations(model.rope, model.positions, turned)
        # `hidden` holds the residual stream divided by its multiplier, so that each block simply adds to it.
        self._epsilon = model.epsilon / (model.multipliers.residual * model.multipliers.residual)

    def forward(self) -> Iterator[Op]:
        model = self.model
        embedding = dense(self._matrix("model.embed_tokens", model.vocabulary, model.width))
        yield from self._embed(embedding, self.hidden, model.multipliers.embedding / model.multipliers.residual)
        for number, layer in enumerate(model.layers):
            yield from self._layer(f"model.layers.{number}", layer, number)
        yield from self._head("model.norm", embedding)

    def next_token_layer(self, own: str) -> Iterator[Op]:
        """The extra layer that only drafts (MTP). Before a step, `hidden` gets the state before each token."""
        model, hidden, normed, embedded = self.model, self.hidden, self._normed, Buffer(self.model.width)
        embedding = dense(self._matrix("model.embed_tokens", model.vocabulary, model.width))
        both = self._own_matrix(f"{own}.eh_proj", model.width, 2 * model.width)
        of_token, of_state = dense(both).chunk(2, dim=1)
        yield op.Normalise(hidden, self._vector("model.norm.weight", model.width), self._epsilon)
        yield self._norm(f"{own}.hnorm", hidden)
        yield op.Product(normed, of_state, self._part(hidden))
        yield from self._embed(embedding, embedded)
        yield self._norm(f"{own}.enorm", embedded)
        yield op.Product(normed, of_token, self._part(hidden), add=True)
        yield from self._gather(hidden)
        yield from self._layer(own, model.layers[0], 0)
        yield from self._head(f"{own}.shared_head.norm", embedding)

    def _layer(self, own: str, layer: Layer, number: int) -> Iterator[Op]:
        model = self.model
        yield self._norm(f"{own}.input_layernorm", self.hidden)
        if isinstance(model.attention, Heads):
            yield from self._attention(f"{own}.self_attn", model.attention, layer, number)
        else:
            yield from self._latent_attention(f"{own}.self_attn", model.attention, layer)
        yield from self._gather(self.hidden)

        yield self._norm(f"{own}.post_attention_layernorm", self.hidden)
        if model.mixture and layer.has_experts:
            yield from self._experts(own, model.mixture)
        else:
            yield from self._feed_forward(f"{own}.mlp", model.inner)
        yield from self._gather(self.hidden)

    def _embed(self, table: Tensor, out: Buffer, scale: float = 1) -> Iterator[Op]:
        yield op.Embed(self._own_columns(table), self._part(out), scale)
        yield from self._gather(out)

    def _head(self, norm: str, embedding: Tensor) -> Iterator[Op]:
        model, picked, logits = self.model, Buffer(self.model.width), Buffer(self.model.vocabulary)
        yield op.Pick(self.hidden, picked)
        yield self._norm(norm, picked, model.multipliers.logits)
        rows = self.ranks.part(model.vocabulary)
        head = rows_of(embedding, rows) if model.tied else self._own_matrix("lm_head", *embedding.shape)
        yield op.Product(self._normed, head, self._part(logits), least_bits=HEAD_BITS)
        yield from self._gather(logits)

    def _norm(self, module: str, x: Buffer, multiplier: float = 1) -> op.RmsNorm:
        factor = torch.tensor(multiplier, dtype=torch.float32)
        weight = rounded(self._vector(f"{module}.weight", x.width), torch.float32, factor)
        return op.RmsNorm(x, weight, self._epsilon, self._normed)

    def _attention(self, own: str, all_heads: Heads, layer: Layer, number: int) -> Iterator[Op]:
        model, ranks, size, bias, norms = self.model, self.ranks, all_heads.size, None, None
        query, kv = ranks.part(all_heads.query), own_kv_heads(all_heads.kv, ranks.number, ranks.count)
        heads, is_copy = Heads(len(query), len(kv), size), not is_first_to_hold(all_heads.kv, ranks.number, ranks.count)
        widths = all_heads.query * size, all_heads.kv * size, all_heads.kv * size
        rows = [range(part.start * size, part.stop * size) for part in (query, kv, kv)]
        parts = list(zip((f"{own}.{name}_proj" for name in "qkv"), widths, rows, strict=True))
        projection = concatenated([self._matrix(name, n, model.width, rows=rows) for name, n, rows in parts])
        if model.qkv_bias:
            bias = torch.cat([self._vector(f"{name}.bias", n)[rows.start : rows.stop] for name, n, rows in parts])
        if model.head_norms:
            norms = torch.stack([self._vector(f"{own}.{part}_norm.weight", size) for part in "qk"])

        qkv, attended = self._buffer("qkv", projection.shape[0]), self._buffer("attended", widths[0], self.dtype)
        scale = model.attention_scale or 1 / sqrt(size)
        yield op.Product(self._normed, projection, qkv, bias=bias, repeated=2 * size * is_copy)
        group, place = model.place_of(number)
        yield op.StoreKv(qkv, self._rotations if layer.rope else None, heads, place, norms, model.epsilon, group)
        yield op.Attend(qkv, heads, place, scale, self._part(attended), layer.sliding_window, group)
        yield from self._add_to_hidden(f"{own}.o_proj", attended, biased=model.output_bias)

    def _latent_attention(self, own: str, latent: Latent, layer: Layer) -> Iterator[Op]:
        """No key or value is ever expanded. Each head's key matrix turns its query into the latent space instead, and
        its value matrix turns the attended latent vector back. Prefill and decode both do so, for the same bits (G8).
        """
        model, dtype, source = self.model, self.dtype, self._normed
        (all_heads, rank, rotated), query_rank, plain, value, interleaved, indexer = latent
        heads = all_heads // self.ranks.count
        if query_rank:
            low, source = self._buffer("low queries", query_rank), self._buffer("normed queries", query_rank, dtype)
            yield self._linear(f"{own}.q_a_proj", self._normed, low, biased=model.qkv_bias)
            yield op.RmsNorm(low, self._vector(f"{own}.q_a_layernorm.weight", query_rank), _LATENT_EPSILON, source)
        query_module = f"{own}.q_b_proj" if query_rank else f"{own}.q_proj"
        both = self._own_matrix(query_module, all_heads * (plain + rotated), source.width)
        plain_rows, rotated_rows = _split_heads(both, plain, rotated)
        both = self._own_matrix(f"{own}.kv_b_proj", all_heads * (plain + value), rank)
        key_rows, value_rows = _split_heads(both, plain, value)

        plain_queries, queries = self._buffer("plain", heads * plain, dtype), self._buffer("queries", heads * rank)
        rotated_queries = self._buffer("rotated", heads * rotated)
        yield op.Product(source, concatenated(plain_rows), plain_queries)
        yield op.HeadProduct(plain_queries, transposed(stacked(key_rows)), queries)
        yield op.Product(source, concatenated(rotated_rows), rotated_queries)
        yield op.Rotate(rotated_queries, self._rotations, heads, 0, interleaved)

        vector, offset = self._buffer("latent", latent.kept), self._keep(latent.kept)
        yield self._linear(f"{own}.kv_a_proj_with_mqa", self._normed, vector, biased=model.qkv_bias)
        yield op.Normalise(vector, self._vector(f"{own}.kv_a_layernorm.weight", rank), _LATENT_EPSILON)
        yield op.Rotate(vector, self._rotations, 1, rank, interleaved)
        yield op.StoreRow(vector, offset)

        chosen = self._buffer("chosen", indexer.top_k, torch.int32) if indexer else None
        if indexer and chosen and layer.has_indexer:
            yield from self._indexer(f"{own}.indexer", indexer, source, chosen)
        attended = self._buffer("attended", heads * rank, dtype)
        values = self._buffer("values", all_heads * value, dtype)
        scale, own_heads = model.attention_scale or 1 / sqrt(plain + rotated), latent.heads._replace(query=heads)
        yield op.AttendLatent(queries, rotated_queries, own_heads, offset, scale, chosen, attended)
        yield op.HeadProduct(attended, stacked(value_rows), self._part(values))
        yield from self._add_to_hidden(f"{own}.o_proj", values, biased=model.output_bias)

    def _indexer(self, own: str, indexer: Indexer, source: Buffer, chosen: Buffer) -> Iterator[Op]:
        """The published model also scales the scores by positive constants, which cannot change their order."""
        queries, key = self._buffer("index queries", indexer.heads * indexer.size), self._buffer("key", indexer.size)
        weights, offset = self._buffer("index weights", indexer.heads), self._keep(indexer.size)
        weight, bias = (self._vector(f"{own}.k_norm.{part}", indexer.size) for part in ("weight", "bias"))
        yield self._linear(f"{own}.wq_b", source, queries)
        yield op.Rotate(queries, self._rotations, indexer.heads, 0, interleaved=True)
        yield self._linear(f"{own}.wk", self._normed, key)
        yield op.Normalise(key, weight, _LATENT_EPSILON, bias)
        yield op.Rotate(key, self._rotations, 1, 0, interleaved=True)
        yield op.StoreRow(key, offset)
        yield self._linear(f"{own}.weights_proj", self._normed, weights, least_bits=_CHOOSING_BITS)
        yield op.ChooseKeys(queries, weights, indexer, offset, chosen)

    def _feed_forward(self, own: str, inner: int) -> Iterator[Op]:
        gated = self._buffer("gated", inner, self.dtype)
        gate, up = (self._own_matrix(f"{own}.{part}", inner, self.model.width) for part in _PROJECTIONS[:2])
        yield op.GatedProduct(self._normed, gate, up, self._part(gated))
        yield from self._add_to_hidden(f"{own}.down_proj", gated)

    def _experts(self, layer: str, mixture: Mixture) -> Iterator[Op]:
        routing, inner, width = mixture.routing, mixture.inner, self.model.width
        count, logits, bias = routing.experts, self._buffer("router", routing.experts), None
        router = "block_sparse_moe.router.layer" if mixture.fused else "mlp.gate"
        yield self._linear(f"{layer}.{router}", self._normed, logits, least_bits=_CHOOSING_BITS)
        if mixture.fused:
            rows, both = self.ranks.part(inner), f"{layer}.block_sparse_moe.input_linear"
            gate, up = (
                self._matrix(both, count, 2 * inner, width, rows=range(first + rows.start, first + rows.stop))
                for first in (0, inner)
            )
            down = self._own_matrix(f"{layer}.block_sparse_moe.output_linear", count, width, inner)
        else:
            gate, up, down = (
                stacked([self._own_matrix(f"{layer}.mlp.experts.{n}.{part}", *shape) for n in range(count)])
                for part, shape in zip(_PROJECTIONS, [(inner, width), (inner, width), (width, inner)], strict=True)
            )
        if routing.scoring == "sigmoid":
            bias = self._vector(f"{layer}.mlp.gate.e_score_correction_bias", count)
        yield op.Experts(self._normed, logits, routing, bias, gate, up, down, self._part(self.hidden), self.ranks)
        if mixture.shared_inner:
            yield from self._feed_forward(f"{layer}.mlp.shared_experts", mixture.shared_inner)

    def _linear(self, module: str, x: Buffer, out: Buffer, *, biased: bool = False, least_bits: int = 4) -> op.Product:
        """A small product, which every rank makes in full."""
        bias = self._vector(f"{module}.bias", out.width) if biased else None
        matrix, repeated = self._matrix(module, out.width, x.width), out.width if self.ranks.number else 0
        return op.Product(x, matrix, out, bias=bias, least_bits=least_bits, repeated=repeated)

    def _add_to_hidden(self, module: str, x: Buffer, *, biased: bool = False) -> Iterator[Op]:
        """Each rank has computed its part of `x`. It needs all of it, to make its own columns of the product."""
        width = self.model.width
        bias = self._own_columns(self._vector(f"{module}.bias", width)) if biased else None
        yield from self._gather(x)
        yield op.Product(x, self._own_matrix(module, width, x.width), self._part(self.hidden), add=True, bias=bias)

    def _own_matrix(self, module: str, *shape: int) -> Weight:
        return self._matrix(module, *shape, rows=self.ranks.part(shape[-2]))

    def _own_columns(self, values: Tensor) -> Tensor:
        columns = self.ranks.part(values.shape[-1])
        return values if self.ranks.count == 1 else values[..., columns.start : columns.stop]

    def _part(self, whole: Buffer) -> Buffer:
        return whole if self.ranks.count == 1 else self._buffer(whole, len(self.ranks.part(whole.width)), whole.dtype)

    def _gather(self, whole: Buffer) -> Iterator[Op]:
        if self.ranks.count > 1:
            yield op.Gather(self._part(whole), self.ranks, whole)

    def _keep(self, numbers: int) -> int:
        """Takes the next part of a token's latent vector, and returns its offset."""
        self._kept += numbers
        return self._kept - numbers


def _split_heads(weight: Weight, first: int, second: int) -> tuple[list[Weight], list[Weight]]:
    """Each head has `first` rows of one kind and then `second` of another. Returns each kind, by head."""
    if isinstance(weight, Scaled):  # a back end picks its method by the blocks, so they must be alike on every rank
        weight = weight.with_block(math.gcd(weight.block[0], first, second), weight.block[1])
    starts = range(0, weight.shape[0], first + second)
    firsts = [rows_of(weight, range(at, at + first)) for at in starts]
    return firsts, [rows_of(weight, range(at + first, at + first + second)) for at in starts]
