"""Loads a model and gives it two pools. Importing this imports torch."""

import time

import torch

from tenure.engine.assembly import Backing
from tenure.engine.executor import Executor
from tenure.engine.models.checkpoint import Checkpoint
from tenure.engine.models.config import LlamaConfig
from tenure.engine.models.llama import Model, load_llama
from tenure.engine.runner import ModelRunner
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.kernels.choice import KernelsUnavailable, choose_kernels
from tenure.kernels.interface import Span
from tenure.kernels.memory import PageMemory
from tenure.ops import host
from tenure.ops.server import Loaded
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.sizing import pool_pages

_BRIEF_SECONDS = 0.12
_TRIAL_TOKENS = 48


def load(settings: Settings) -> Loaded:
    checkpoint = Checkpoint.locate(settings.model)
    config = LlamaConfig.of(checkpoint)
    vocabulary = Vocabulary(checkpoint)
    template = ChatTemplate(checkpoint, vocabulary)

    # Float16 widens to float32 without loss, and would lose bits as bfloat16.
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if config.dtype == "bfloat16" else "float32"
    try:
        kernels = choose_kernels(settings.kernels, settings.threads or host.usable_cores())
    except KernelsUnavailable as error:
        raise BadSettings(str(error)) from error
    model = load_llama(checkpoint, kernels, getattr(torch, dtype), max(settings.chunk_tokens, settings.max_batch))

    tokens = min(len(vocabulary), config.vocab_size)
    positions, token_bytes = config.max_position_embeddings, model.layout.token_bytes
    executors = {}
    for pool, pages in pool_pages(settings, positions, token_bytes, host.free_memory()).items():
        memory = PageMemory(pages, settings.page_size, model.layout)
        executors[pool] = Executor(memory, ModelRunner(model.program, kernels, memory.kv, tokens))

    ends, prefill, decode = checkpoint.end_tokens(), executors["prefill"], executors["decode"]
    costs = model.doubling_position, _brief_chunk(model, min(_TRIAL_TOKENS, settings.chunk_tokens, positions))
    backing = Backing(model.fingerprint, positions, tokens, ends, token_bytes, prefill, decode, *costs)
    return Loaded(backing, vocabulary, template, dtype, kernels.name, kernels.build)


def _brief_chunk(model: Model, tokens: int) -> int:
    """By timing a step. No choice of chunk changes any output (G8)."""
    scratch, times = PageMemory(1, tokens, model.layout), []
    for _ in range(2):
        start = time.perf_counter()
        model.program.run([Span([0] * tokens, 0, [0], 0)], scratch.kv)
        times.append(time.perf_counter() - start)
    return max(32, int(tokens * _BRIEF_SECONDS / min(times)))
