"""Real models' shapes with random weights, for a machine with no network."""

import torch
from torch import Tensor

from tenure.engine.models.architecture import Architecture, Rope
from tenure.engine.models.decoder import forward
from tenure.kernels.interface import Heads, Kernels, Program

SHAPES = {
    "Qwen3-0.6B": Architecture(
        151_936, 1024, 3072, 28, Heads(16, 8, 128), 8192, rope=Rope(1e6), tied=True, head_norms=True
    ),
    "Llama-3.1-8B": Architecture(
        128_256, 4096, 14_336, 32, Heads(32, 8, 128), 8192, 1e-5, Rope(5e5, "llama3", 8, 8192, 1, 4)
    ),
}


def random_program(
    shape: Architecture, kernels: Kernels, dtype: torch.dtype, max_rows: int, source: torch.device | None = None
) -> Program:
    """The weights depend only on the `source` device's generator."""
    generator = torch.Generator(source or kernels.device).manual_seed(0)

    def take(name: str, /, *size: int) -> Tensor:
        values: Tensor = torch.randn(size, generator=generator, device=generator.device) * size[-1] ** -0.5
        return (values + 1 if "norm" in name else values).to(dtype)

    return kernels.compile(forward(shape, take, dtype), dtype, max_rows)
