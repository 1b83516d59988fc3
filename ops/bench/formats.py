"""How fast published four-bit weights run beside `--quantize int4`, with random weights in the model's shape.

A step runs on one thread, and the formats take turns. Only that thread's processor time counts, so other work on the
machine matters little.
"""

import dataclasses
import time
from collections.abc import Iterator, Mapping

import torch

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.files import ModelFiles
from tenure.engine.models.vetting import read_config, vetted
from tenure.kernels.choice import choose_kernels
from tenure.kernels.interface import Kernels, Program, Span
from tenure.kernels.shapes import MXFP4, NVFP4, Storage
from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.random_models import random_program
from tenure.ops.settings import Settings

_FORMATS = {"AWQ and GPTQ": Storage("uint4", (1, 128), integer_products=True), "MXFP4": MXFP4, "NVFP4": NVFP4}
_GPT_OSS = {  # one of gpt-oss-20b's 24 layers, with that share of its output head, and a quarter of its experts
    "model_type": "gpt_oss",
    "vocab_size": 201_088 // 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "max_position_embeddings": 4096,
}
_GPT_OSS_FORMATS = {"gpt-oss as published": MXFP4._replace(only_experts=True)}
_PROMPT = 256
# Each has its tokens, how many of them get logits, and its rounds. Beside published weights the head is bfloat16.
_STEPS = {"1 row, no head": (1, 0, 40), "1 row": (1, 1, 40), "16 rows": (16, 16, 15), "prompt": (_PROMPT, 1, 5)}


def formats(settings: Settings) -> Iterator[Figure]:
    shape = read_config(ModelFiles.locate(settings.model, settings.revision, only_config=True)).architecture
    kernels = choose_kernels("cpu", "native", 1, settings.instruction_set)
    yield from _ratios(shape, _FORMATS, kernels)
    yield from _ratios(vetted("gpt-oss", _GPT_OSS).architecture, _GPT_OSS_FORMATS, kernels)


def _ratios(shape: Architecture, storages: Mapping[str, Storage], kernels: Kernels) -> Iterator[Figure]:
    groups = zip(shape.cache_groups(2, _PROMPT), kv_layouts(shape, torch.bfloat16), strict=True)
    pools = [kernels.memory(1, group.slots, layout).kv for group, layout in groups]
    int4 = _program(dataclasses.replace(shape, storage=None, quantize="int4"), kernels)

    def seconds(program: Program, tokens: int, outputs: int) -> float:
        start = time.thread_time()
        program.run([Span(range(tokens), 0, [[0]] * len(pools), outputs)], pools)
        return time.thread_time() - start

    for name, storage in storages.items():
        published = _program(dataclasses.replace(shape, storage=storage), kernels)
        for step, (tokens, outputs, rounds) in _STEPS.items():
            times = [[seconds(program, tokens, outputs) for program in (int4, published)] for _ in range(rounds)]
            target = None if storage == NVFP4 else 0.8
            yield Figure(f"{name}, {step}, to int4", median_ratio(*zip(*times, strict=True)), "x", target)


def _program(shape: Architecture, kernels: Kernels) -> Program:
    return random_program(shape, kernels, torch.bfloat16, _PROMPT)
