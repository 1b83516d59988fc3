"""Compiles every Triton kernel for a GPU that is not here, with the arguments of real launches. Prints what it made."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tenure.engine.models.decoder import kv_layouts
from tenure.kernels.gpu.backend import GpuKernels
from tenure.kernels.interface import Draw, Span
from tenure.kernels.shapes import WHOLE, Storage
from tenure.ops.bench.random_models import random_program, shape_of


def main(capability, dtype):
    target, compiled, launch = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    here = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**here))

    def only_compile(self, *arguments, **options):
        kernel = launch(self, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = [kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"])]

    triton.JITFunction.run = only_compile
    kernels = GpuKernels(torch.device("cpu"))
    qwen = {"num_key_value_heads": 8, "use_sliding_window": True, "max_window_layers": 1}
    glm = {"first_k_dense_replace": 1, "index_topk_pattern": "FS", "quantization_config": {"quant_method": "fp8"}}
    grouped = {"n_routed_experts": 16, "n_group": 8, "topk_group": 4, "moe_intermediate_size": 256}
    small = shape_of("qwen3", 1280, 1024, 1024, 1, 16, **qwen)
    for shape in (
        shape_of("qwen3", 12_800, 1024, 3072, 2, 16, **qwen, attention_bias=True),
        shape_of("glm_moe_dsa", 1280, 1024, 1024, 2, 64, **glm, **grouped),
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
