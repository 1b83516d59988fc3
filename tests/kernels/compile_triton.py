"""Compiles every Triton kernel for a GPU that is not here, with the arguments of real launches. Prints what it made."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tenure.engine.models.architecture import Layer
from tenure.engine.models.decoder import kv_layouts
from tenure.kernels.gpu.backend import GpuKernels
from tenure.kernels.interface import Draw, Span
from tenure.kernels.shapes import WHOLE, Storage
from tenure.ops.bench.random_models import SHAPES, random_program


def main(capability, dtype):
    target, compiled, launch = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    here = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**here))

    def only_compile(self, *arguments, **options):
        kernel = launch(self, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = [kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"])]

    triton.JITFunction.run = only_compile
    kernels = GpuKernels(torch.device("cpu"))
    qwen, glm = SHAPES["Qwen3-0.6B"], SHAPES["GLM-5.3, two layers of it"]
    grouped = glm.mixture._replace(
        routing=glm.mixture.routing._replace(experts=16, groups=8, chosen_groups=4), inner=256
    )
    small = dataclasses.replace(qwen, layers=(Layer(),), vocabulary=1280, inner=1024)
    for shape in (
        dataclasses.replace(qwen, layers=(Layer(), Layer(False, 4096)), vocabulary=12_800, qkv_bias=True),
        dataclasses.replace(glm, vocabulary=1280, width=1024, inner=1024, mixture=grouped),
        dataclasses.replace(small, quantize="int4"),
        dataclasses.replace(small, storage=Storage("int8", (1, WHOLE), integer_products=True)),
        dataclasses.replace(small, storage=Storage("int4", (1, 128))),
    ):
        program = random_program(shape, kernels, dtype, 2048)
        memories = [kernels.memory(64, 32, layout) for layout in kv_layouts(shape, dtype)]
        for rows in (1, 2048):
            logits = program.run([Span([0] * rows, 0, [range(64)] * len(memories), 1)], [one.kv for one in memories])
    kernels.sample(logits, [Draw(1, 0, 1, 0, 0)])
    [memory] = memories
    payload = memory.gather(0, 32)
    payload.crc32c(), memory.scatter(1, 32, payload), memory.zero(0)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
