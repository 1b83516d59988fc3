"""The Llama forward pass, as operations for a back end to compile."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from tenure.engine.models.checkpoint import Checkpoint
from tenure.engine.models.config import LlamaConfig
from tenure.engine.models.weights import Weights
from tenure.kernels.interface import (
    Attend,
    Buffer,
    Embed,
    GatedProduct,
    Heads,
    Kernels,
    Op,
    Pick,
    Product,
    Program,
    RmsNorm,
    StoreKv,
)
from tenure.kernels.memory import KvLayout


@dataclass(frozen=True)
class Model:
    program: Program
    layout: KvLayout
    doubling_position: float  # where attention over the past costs a token as much as its products do
    fingerprint: str  # equal fingerprints give equal bits (G8)


def load_llama(checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, max_rows: int) -> Model:
    config = LlamaConfig.of(checkpoint)
    weights = Weights(checkpoint, dtype)
    program = kernels.compile(_forward(config, weights, dtype), dtype, max_rows)
    layout = KvLayout((config.num_hidden_layers, 2, config.kv_heads), config.head_size, dtype)
    # Torch computes the rotations and the log-probabilities, whichever kernels run.
    torch_build = f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
    identity = f"{weights.digest()} {dtype} {config.model_dump_json()} {kernels.build} {torch_build}"
    return Model(program, layout, _doubling_position(config), xxhash.xxh3_128_hexdigest(identity.encode()))


def _doubling_position(config: LlamaConfig) -> float:
    """By counting multiplications in a layer. Attention does its own at about two thirds of a product's rate."""
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    products = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return 2 / 3 * products / (2 * queries)


def _forward(config: LlamaConfig, weights: Weights, dtype: torch.dtype) -> Iterator[Op]:
    """Yields as it reads, so that a back end can pack each weight and let the original go."""
    heads = Heads(config.num_attention_heads, config.kv_heads, config.head_size)
    width, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
    query_width, kv_width = heads.query * heads.size, heads.kv * heads.size
    rotations = _rotations(config)

    hidden, normed = Buffer(width), Buffer(width, dtype)
    qkv, attended = Buffer(query_width + 2 * kv_width), Buffer(query_width, dtype)
    gated = Buffer(inner, dtype)

    embedding = weights.take("model.embed_tokens.weight", config.vocab_size, width)
    yield Embed(embedding, hidden)

    for layer in range(config.num_hidden_layers):

        def take(name: str, *shape: int, layer: int = layer) -> Tensor:
            return weights.take(f"model.layers.{layer}.{name}.weight", *shape)

        projections = [
            take("self_attn.q_proj", query_width, width),
            take("self_attn.k_proj", kv_width, width),
            take("self_attn.v_proj", kv_width, width),
        ]
        yield RmsNorm(hidden, take("input_layernorm", width), epsilon, normed)
        yield Product(normed, torch.cat(projections), qkv)
        yield StoreKv(qkv, rotations, heads, layer)
        yield Attend(qkv, heads, layer, attended)
        yield Product(attended, take("self_attn.o_proj", width, query_width), hidden, add=True)

        yield RmsNorm(hidden, take("post_attention_layernorm", width), epsilon, normed)
        yield GatedProduct(normed, take("mlp.gate_proj", inner, width), take("mlp.up_proj", inner, width), gated)
        yield Product(gated, take("mlp.down_proj", width, inner), hidden, add=True)

    picked = Buffer(width)
    head = embedding if config.tie_word_embeddings else weights.take("lm_head.weight", config.vocab_size, width)
    yield Pick(hidden, picked)
    yield RmsNorm(picked, weights.take("model.norm.weight", width), epsilon, normed)
    yield Product(normed, head, Buffer(config.vocab_size))


def _rotations(config: LlamaConfig) -> Tensor:
    """[positions, 2 (cos, sin), head size / 2]. The angles are float32, as they were in training."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies = 1 / config.rope_parameters.rope_theta**exponents
    angles = torch.outer(torch.arange(config.max_position_embeddings, dtype=torch.float32), frequencies).double()
    return torch.stack([angles.cos(), angles.sin()], dim=1).float()
