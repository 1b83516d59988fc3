"""The forward pass of every family, as operations for a back end to compile.

It yields as it reads, so that a back end can pack each weight and let the original go.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tenure.engine.models.architecture import HEAD_BITS, Architecture, Layer
from tenure.engine.models.builder import Builder
from tenure.engine.models.exact import sqrt
from tenure.engine.models.parts.part import STATE
from tenure.engine.models.pooling import Mode, Pooling
from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, KvLayout, Op
from tenure.kernels.shapes import IDENTITY, Activation
from tenure.kernels.weights import dense, rows_of

_TAKES: dict[Mode, op.Take] = {"cls": "first", "mean": "mean", "lasttoken": "own"}
_LEAST_SQUARE = 1e-24  # of a length that is divided by, so that a vector of zeros stays one


def kv_layouts(model: Architecture, dtype: torch.dtype) -> list[KvLayout]:
    """One for each of the model's cache groups."""
    return [
        KvLayout(shape[:-1], shape[-1], torch.float32 if cache == STATE else dtype)
        for cache, shape in model.caches.items()
    ]


def forward(build: Builder) -> Iterator[Op]:
    model = build.model
    embedding = dense(build.matrix("model.embed_tokens", model.vocabulary, model.width))
    yield from _embed(build, embedding, build.hidden, model.multipliers.embedding / model.multipliers.residual)
    if model.layer_inputs:
        yield from model.layer_inputs.forward(build, "model", build.hidden, build.hidden, add=True)
    for number, layer in enumerate(model.layers):
        yield from _layer(build, f"model.layers.{number}", layer)
    yield from _pooled(build, model.pooling) if model.pooling else _head(build, model.last_norm, embedding)


def next_token_layer(build: Builder, own: str) -> Iterator[Op]:
    """The extra layer that only drafts (MTP). Before a step, `hidden` gets the state before each token."""
    model, hidden, normed, embedded = build.model, build.hidden, build.normed, Buffer(build.model.width)
    embedding = dense(build.matrix("model.embed_tokens", model.vocabulary, model.width))
    of_token, of_state = dense(build.own_matrix(f"{own}.eh_proj", model.width, 2 * model.width)).chunk(2, dim=1)
    yield op.Normalise(hidden, build.norm_weight(model.last_norm, model.width), build.epsilon)
    yield build.norm(f"{own}.hnorm", hidden, normed)
    yield op.Product(normed, of_state, build.part(hidden))
    yield from _embed(build, embedding, embedded)
    yield build.norm(f"{own}.enorm", embedded, normed)
    yield op.Product(normed, of_token, build.part(hidden), add=True)
    yield from build.gather(hidden)
    yield from _layer(build, own, model.layers[0])
    yield from _head(build, f"{own}.shared_head.norm", embedding)


def _embed(build: Builder, table: Tensor, out: Buffer, scale: float = 1) -> Iterator[Op]:
    yield op.Embed(build.own_columns(table), build.part(out), scale)
    yield from build.gather(out)


def _layer(build: Builder, own: str, layer: Layer) -> Iterator[Op]:
    for block in layer:
        yield from block.forward(build, own, build.hidden, build.hidden, add=True)


def _pooled(build: Builder, pooling: Pooling) -> Iterator[Op]:
    """Every rank computes all of it. Only the last token's row can meet a `last_norm`, so that follows the pick."""
    model, vector = build.model, Buffer(build.model.width)
    yield op.Pick(build.hidden, vector, _TAKES[pooling.mode])
    if model.last_norm:
        yield build.norm(model.last_norm, vector, vector := Buffer(model.width))
    for layer in pooling.layers:
        x, result = build.input("pooled", vector.width), Buffer(layer.width)
        yield op.Activate(vector, IDENTITY, x)
        yield build.small_product(layer.module, x, result, biased=layer.biased, unquantised=True)
        yield op.Activate(result, layer.activation, vector := result)
    if pooling.normalised:  # the root of the mean square is the length over the root of the width
        weight = torch.tensor([1 / sqrt(vector.width)] * vector.width, dtype=torch.float32)
        yield op.RmsNorm(vector, weight, _LEAST_SQUARE / vector.width, vector := Buffer(vector.width))
    if (kept := pooling.dimensions(model.width)) < vector.width:
        yield op.Copy(vector, range(kept), Buffer(kept))


def _head(build: Builder, norm: str, embedding: Tensor) -> Iterator[Op]:
    model, picked, logits = build.model, Buffer(build.model.width), Buffer(build.model.vocabulary)
    yield op.Pick(build.hidden, picked)
    yield build.norm(norm, picked, build.normed, model.multipliers.logits)
    rows = build.ranks.part(model.vocabulary)
    head = rows_of(embedding, rows) if model.tied else build.own_matrix("lm_head", *embedding.shape)
    lora = build.lora("lm_head", build.normed, model.vocabulary, [rows])
    yield op.Product(build.normed, head, build.part(logits), least_bits=HEAD_BITS, lora=[lora])
    if model.logit_cap:
        yield op.Activate(build.part(logits), Activation("soft_cap", model.logit_cap), build.part(logits))
    yield from build.gather(logits)
