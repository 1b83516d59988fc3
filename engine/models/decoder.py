"""The forward pass, as operations for a back end to compile."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from tenure.engine.models.architecture import Architecture
from tenure.kernels.interface import Attend, Buffer, Embed, GatedProduct, Op, Pick, Product, RmsNorm, StoreKv


class Take(Protocol):
    def __call__(self, name: str, /, *shape: int) -> Tensor: ...


def forward(model: Architecture, take: Take, dtype: torch.dtype) -> Iterator[Op]:
    """Yields as it reads, so that a back end can pack each weight and let the original go."""
    heads, width, inner, epsilon = model.heads, model.width, model.inner, model.epsilon
    widths = {"q": heads.query * heads.size, "k": heads.kv * heads.size, "v": heads.kv * heads.size}
    rotations = model.rope.rotations(model.positions, heads.size)

    hidden, normed = Buffer(width), Buffer(width, dtype)
    qkv, attended = Buffer(sum(widths.values())), Buffer(widths["q"], dtype)
    gated = Buffer(inner, dtype)

    embedding = take("model.embed_tokens.weight", model.vocabulary, width)
    yield Embed(embedding, hidden)

    for layer in range(model.layers):
        own = f"model.layers.{layer}"
        attention, mlp = f"{own}.self_attn", f"{own}.mlp"

        projection = torch.cat([take(f"{attention}.{part}_proj.weight", n, width) for part, n in widths.items()])
        bias = torch.cat([take(f"{attention}.{p}_proj.bias", n) for p, n in widths.items()]) if model.qkv_bias else None
        norms = (
            torch.stack([take(f"{attention}.{p}_norm.weight", heads.size) for p in "qk"]) if model.head_norms else None
        )
        output_bias = take(f"{attention}.o_proj.bias", width) if model.output_bias else None
        yield RmsNorm(hidden, take(f"{own}.input_layernorm.weight", width), epsilon, normed)
        yield Product(normed, projection, qkv, bias=bias)
        yield StoreKv(qkv, rotations, heads, layer, norms, epsilon)
        yield Attend(qkv, heads, layer, attended)
        yield Product(attended, take(f"{attention}.o_proj.weight", width, widths["q"]), hidden, True, output_bias)

        gate, up = (take(f"{mlp}.{part}_proj.weight", inner, width) for part in ("gate", "up"))
        yield RmsNorm(hidden, take(f"{own}.post_attention_layernorm.weight", width), epsilon, normed)
        yield GatedProduct(normed, gate, up, gated)
        yield Product(gated, take(f"{mlp}.down_proj.weight", width, inner), hidden, add=True)

    picked = Buffer(width)
    head = embedding if model.tied else take("lm_head.weight", model.vocabulary, width)
    yield Pick(hidden, picked)
    yield RmsNorm(picked, take("model.norm.weight", width), epsilon, normed)
    yield Product(normed, head, Buffer(model.vocabulary))
