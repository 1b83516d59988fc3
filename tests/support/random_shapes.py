"""Encoders and adapters with random weights. They are made without the libraries that read checkpoints."""

import torch

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.builder import Builder
from tenure.engine.models.decoder import forward
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense, Projections
from tenure.engine.models.parts.part import Block
from tenure.engine.models.parts.places import Places
from tenure.kernels.shapes import ERF_GELU
from tenure.ops.bench.random_models import RandomCheckpoint

POSITIONS = 600


def encoder_of(heads, pooling, padding=None):
    width = heads.query * heads.size
    attention = Attention(heads, heads.size**-0.5, None, qkv_bias=True, output_bias=True, bidirectional=True)
    network = Dense(2 * width + 5, projections=Projections("up_proj", None), activation=ERF_GELU, biased=True)
    layer = Block(None, (attention,), norm_of_sum="first_norm"), Block(None, (network,), norm_of_sum="second_norm")
    places = Places(POSITIONS + (0 if padding is None else padding + 1), types=2, padding=padding)
    return Architecture(211, width, (layer,), POSITIONS, layer_inputs=places, last_norm="", pooling=pooling)


def adapter_page_of(shape, dtype, device=None):
    build = Builder(shape, RandomCheckpoint(shape, dtype, device or torch.device("cpu")), dtype)
    for _ in forward(build):
        pass
    return build.adapters.page(dtype)


def random_adapters(kernels, shape, dtype, pages):
    """A pool, in which every page changes every layer. Each back end gets the same numbers."""
    pool = kernels.memory(pages, 1, adapter_page_of(shape, dtype)).kv
    pool[:pages] = torch.randn(pages, *pool.shape[1:], generator=torch.Generator().manual_seed(0)) / 10
    return pool
