"""Real models' shapes with random weights, for a machine with no network."""

import torch
from torch import Tensor

from tenure.engine.models.architecture import Architecture, Latent, Layer, Mixture, Rope
from tenure.engine.models.decoder import Decoder
from tenure.kernels.interface import Kernels, Program
from tenure.kernels.quantising import with_integers
from tenure.kernels.shapes import Heads, Indexer, LatentHeads, Routing, Storage
from tenure.kernels.weights import Weight, rows_of, stored_as

SHAPES = {
    "Qwen3-0.6B": Architecture(
        151_936, 1024, 3072, (Layer(),) * 28, Heads(16, 8, 128), 8192, rope=Rope(1e6), tied=True, head_norms=True
    ),
    "Llama-3.1-8B": Architecture(
        128_256, 4096, 14_336, (Layer(),) * 32, Heads(32, 8, 128), 8192, 1e-5, Rope(5e5, "llama3", 8, 8192, 1, 4)
    ),
    "GLM-5.3, two layers of it": Architecture(
        vocabulary=154_880,
        width=6144,
        inner=12_288,
        layers=(Layer(has_indexer=True), Layer(has_experts=True)),
        attention=Latent(LatentHeads(64, 512, 64), 2048, 192, 256, indexer=Indexer(32, 128, 2048)),
        positions=8192,
        rope=Rope(8e6),
        mixture=Mixture(Routing(256, 8, "sigmoid", scale=2.5), 2048, 2048),
        storage=Storage("e4m3", (128, 128)),
    ),
}


class RandomCheckpoint:
    def __init__(self, shape: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._dtype, self._storage = dtype, shape.storage

    def matrix(self, module: str, *shape: int, rows: range | None = None) -> Weight:
        values = self._random(*shape).to(self._dtype)
        return rows_of(stored_as(values, self._storage) if self._storage and ".layers." in module else values, rows)

    def vector(self, name: str, size: int) -> Tensor:
        return self._random(size) + ("norm.weight" in name)

    def _random(self, *shape: int) -> Tensor:
        scale: float = shape[-1] ** -0.5
        return torch.randn(shape, generator=self._generator, device=self._generator.device) * scale


def random_program(
    shape: Architecture, kernels: Kernels, dtype: torch.dtype, max_rows: int, source: torch.device | None = None
) -> Program:
    """The weights depend only on the `source` device's generator."""
    checkpoint = RandomCheckpoint(shape, dtype, source or kernels.device)
    return kernels.compile(with_integers(Decoder(shape, checkpoint, dtype).forward(), shape.features), dtype, max_rows)
