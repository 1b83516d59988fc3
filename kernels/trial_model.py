"""The small random model of the start-up test. It has every operation that the real model needs.

A choice of experts or keys hangs on the last bit of a score, so two sound back ends could choose differently. Here the
scores come from small whole numbers. Every back end computes those exactly, and they have many exact ties.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, KvLayout, Op
from tenure.kernels.shapes import Features, Heads, Indexer, LatentHeads, Routing
from tenure.kernels.weights import Weight, stored_as

_WIDTH, _INNER, _VOCABULARY = 80, 24, 112
_HEAD_SIZE = 8  # of a latent head's query and value, outside the latent space
_SEEN = 6  # keys, through a window or an indexer. They are so few that one wrong key shows.


class TrialModel:
    def __init__(self, features: Features, dtype: torch.dtype, positions: int) -> None:
        self._features, self._dtype, self._positions = features, dtype, positions
        self._generator = torch.Generator().manual_seed(1)
        self._hidden, self._normed = Buffer(_WIDTH), Buffer(_WIDTH, dtype)

    @property
    def layout(self) -> KvLayout:
        heads, indexer = self._features.heads, self._features.indexer
        if isinstance(heads, Heads):
            return KvLayout((1, 2, heads.kv), heads.size, self._dtype)
        return KvLayout((), heads.rank + heads.rotated + (indexer.size if indexer else 0), self._dtype)

    def random_kv(self, tokens: int) -> Tensor:
        return self._random(tokens, *self.layout.planes, self.layout.width, spread=1).round().to(self._dtype)

    def forward(self) -> Iterator[Op]:
        heads, hidden, normed = self._features.heads, self._hidden, self._normed
        yield op.Embed(self._random(_VOCABULARY, _WIDTH).to(self._dtype), hidden, scale=1.5)
        yield op.RmsNorm(hidden, 1 + self._random(_WIDTH), 1e-6, normed)
        yield from self._attention(heads) if isinstance(heads, Heads) else self._latent_attention(heads)
        if routing := self._features.routing:
            yield from self._experts(routing)

        picked, gated = Buffer(_WIDTH), Buffer(_WIDTH, self._dtype)
        yield op.Pick(hidden, picked)
        yield op.RmsNorm(picked, 1 + self._random(_WIDTH), 1e-6, normed)
        yield op.GatedProduct(normed, self._matrix(_WIDTH, _WIDTH), self._matrix(_WIDTH, _WIDTH), gated)
        yield op.Product(gated, self._random(_VOCABULARY, _WIDTH).to(self._dtype), Buffer(_VOCABULARY))

    def _attention(self, heads: Heads) -> Iterator[Op]:
        qkv, attended = Buffer((heads.query + 2 * heads.kv) * heads.size), Buffer(heads.query * heads.size, self._dtype)
        yield op.Product(self._normed, self._matrix(qkv.width, _WIDTH), qkv, bias=self._random(qkv.width, spread=0.3))
        yield op.StoreKv(qkv, self._rotations(heads.size), heads, 0, 1.2 + self._random(2, heads.size), 1e-6)
        for window in (None, _SEEN) if self._features.slides else (None,):
            yield op.Attend(qkv, heads, 0, heads.size**-0.5, attended, window)
            yield op.Product(attended, self._matrix(_WIDTH, attended.width), self._hidden, add=True)

    def _latent_attention(self, heads: LatentHeads) -> Iterator[Op]:
        (count, rank, rest), rotations, chosen = heads, self._rotations(heads.rotated), None
        plain, queries = Buffer(count * _HEAD_SIZE, self._dtype), Buffer(count * rank)
        rotated, vector, attended = Buffer(count * rest), Buffer(rank + rest), Buffer(count * rank, self._dtype)
        for out in (plain, rotated, vector):
            yield op.Product(self._normed, self._matrix(out.width, _WIDTH), out)
        yield op.HeadProduct(plain, self._matrix(count, rank, _HEAD_SIZE), queries)
        yield op.Rotate(rotated, rotations, count, 0, interleaved=True)
        yield op.Normalise(rotated, 1 + self._random(rotated.width), 1e-6, self._random(rotated.width, spread=1))
        yield op.Normalise(vector, 1 + self._random(rank), 1e-6)
        yield op.Rotate(vector, rotations, 1, rank, interleaved=False)
        yield op.StoreRow(vector, 0)
        if indexer := self._features.indexer:
            chosen = Buffer(_SEEN, torch.int32)
            yield from self._indexer(indexer._replace(top_k=_SEEN), vector.width, chosen)
        yield op.AttendLatent(queries, rotated, heads, 0, 1.5 * vector.width**-0.5, chosen, attended)
        yield op.HeadProduct(attended, self._matrix(count, _HEAD_SIZE, rank), plain)
        yield op.Product(plain, self._matrix(_WIDTH, plain.width), self._hidden, add=True)

    def _indexer(self, indexer: Indexer, offset: int, chosen: Buffer) -> Iterator[Op]:
        queries, weights, key = Buffer(indexer.heads * indexer.size), Buffer(indexer.heads), Buffer(indexer.size)
        for out, nonzero in ((queries, 2 * indexer.heads), (weights, 3), (key, indexer.size)):
            numbers = self._random(_VOCABULARY, out.width, spread=1).sign()
            kept = torch.rand(numbers.shape, generator=self._generator) < nonzero / out.width
            yield op.Embed((numbers * kept).to(self._dtype), out)  # mostly zeros, so that scores are few and tie
        yield op.StoreRow(key, offset)
        yield op.ChooseKeys(queries, weights, indexer, offset, chosen)

    def _experts(self, routing: Routing) -> Iterator[Op]:
        count, logits, bias = routing.experts, Buffer(routing.experts), None
        yield op.Embed(torch.randint(1, 3, (_VOCABULARY, count), generator=self._generator).to(self._dtype), logits)
        if routing.scoring == "sigmoid":
            bias = self._random(count, spread=0.1).repeat_interleave(3)[:count]  # three neighbours may tie
            bias += torch.arange(count) % (count // routing.groups) == 0  # each group's first is wanted, if allowed
        gate, up = self._matrix(count, _INNER, _WIDTH), self._matrix(count, _INNER, _WIDTH)
        down = self._matrix(count, _WIDTH, _INNER)
        yield op.Experts(self._normed, logits, routing, bias, gate, up, down, self._hidden)

    def _rotations(self, size: int) -> Tensor:
        angles = self._random(self._positions, size // 2, spread=3)
        return torch.stack([angles.cos(), angles.sin()], 1)

    def _matrix(self, *shape: int) -> Weight:
        values, storage = self._random(*shape).to(self._dtype), self._features.storage
        return stored_as(values, storage) if storage else values

    def _random(self, *shape: int, spread: float | None = None) -> Tensor:
        values: Tensor = torch.randn(shape, generator=self._generator) * (spread or shape[-1] ** -0.5)
        return values
