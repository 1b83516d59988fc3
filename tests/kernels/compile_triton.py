"""Compiles every Triton kernel for a GPU that is not here, with the arguments of real launches. Prints what it made."""

import dataclasses
import itertools
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense, Mixture
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.pooling import Linear, Pooling
from tenure.kernels.gpu.backend import GpuKernels
from tenure.kernels.interface import Draw, Span
from tenure.kernels.shapes import MXFP4, NVFP4, TANH, WHOLE, Activation, Heads, Routing, Storage
from tenure.ops.bench.random_models import SHAPES, random_program, shape_of
from tests.support.random_shapes import adapter_page_of, encoder_of
from tests.support.trials import GELU, PUBLISHED, published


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
    [attention, *_], [latent, _] = qwen.each(Attention), glm.each(LatentAttention)
    sliding = dataclasses.replace(attention, window=4096, qkv_bias=True)
    grouped = Mixture(Routing(16, 8, "sigmoid", groups=8, chosen_groups=4), 256, choice_bias="bias")
    small = shape_of(1280, 1024, [(attention, Dense(1024))])
    for shape in (
        shape_of(12_800, 1024, [(attention, Dense(3072)), (sliding, Dense(3072, activation=GELU))]),
        shape_of(1280, 1024, [(latent, Dense(1024)), (latent, grouped)], storage=glm.storage),
        dataclasses.replace(small, quantize="int4"),
        dataclasses.replace(small, storage=Storage("int8", (1, WHOLE), integer_products=True)),
        dataclasses.replace(small, storage=Storage("int4", (1, 128))),
        *(dataclasses.replace(small, storage=storage) for storage in (Storage("uint4", (1, 128)), NVFP4)),
    ):
        program = random_program(shape, kernels, dtype, 2048)
        memories = [kernels.memory(64, 32, layout) for layout in kv_layouts(shape, dtype)]
        adapters = kernels.memory(1, 1, adapter_page_of(shape, dtype)).kv
        for rows, adapter in itertools.product((1, 2048), ([], [0])):
            span = Span([0] * rows, 0, [range(64)] * len(memories), 1, adapter=adapter)
            logits = program.run([span], [one.kv for one in memories], adapters)
    kernels.sample(logits, [Draw(1, 0, 1, 0, 0)])
    [memory] = memories
    payload = memory.gather(0, 32)
    payload.crc32c(), memory.scatter(1, 32, payload), memory.zero(0)

    score = Linear("hidden", 768, TANH), Linear("score", 1, Activation("sigmoid"))
    for shape in (
        encoder_of(Heads(12, 12, 32), Pooling("embed", "mean", normalised=True)),
        encoder_of(Heads(12, 12, 64), Pooling("rerank", "cls", layers=score), padding=1),
    ):
        kv = kernels.memory(1, 32, kv_layouts(shape, dtype)[0]).kv
        random_program(shape, kernels, dtype, 4).run([Span([0] * 4, 0, [[0]], 1)], [kv])

    for name in PUBLISHED:
        trial = published(name, dtype, MXFP4 if name == "gpt-oss" else None).trial()
        program = kernels.compile(trial.forward(), dtype, 4)
        pools = [kernels.memory(1, 32, layout).kv for layout in trial.kv_layouts]
        pools += [kernels.memory(1, 1, layout).kv for layout in trial.state_layouts]
        for outputs in (1, 4):  # as a prompt, and as a decode step
            program.run([Span([0] * 4, 0, [[0]] * len(pools), outputs)], pools)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
