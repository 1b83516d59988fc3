"""The same question, put to Tenure's engine and to the plain implementation: logits, tokens and log-probabilities."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from tenure.engine.adapters.peft import read_peft
from tenure.engine.api import Holder, Sample, Sampling
from tenure.engine.execution.logits_processors import Wanted
from tenure.engine.execution.sampling import sample
from tenure.engine.execution.step import Run
from tenure.engine.guards.admission import Admitted
from tenure.engine.models.model import load_model
from tests.arithmetic.plain import families, sampling
from tests.support.forward import logits_of
from tests.support.vector_models import vectors_of

CHUNKS = 1, 3, 1, 2, 5, 4, 9, 70  # steps of these sizes take every path that depends on the number of rows


class Question(NamedTuple):
    """What follows this output, with these settings?"""

    prompt: list[int]
    output: list[int]
    settings: dict
    seed: int = 0
    choice: int = 0
    logprobs: int = 5


def _on_each(all_kernels, files, dtype, quantize, max_rows):
    """Reading and quantising the weights use no instruction set, so they are done once, and the operations are kept."""
    keeper = SimpleNamespace(arithmetic=all_kernels[0].arithmetic, compile=lambda ops, *rest: (list(ops), *rest))
    keeper.arrange_lora = all_kernels[0].arrange_lora
    loaded = load_model(files, keeper, getattr(torch, dtype), max_rows, quantize)
    for kernels in all_kernels:
        fingerprint = loaded.fingerprint._replace(arithmetic=kernels.arithmetic)
        yield replace(loaded, kernels=kernels, program=kernels.compile(*loaded.program), fingerprint=fingerprint)


def engine_logits(all_kernels, files, dtype, quantize, tokens):
    """For each of the kernels, every position's logits and the fingerprint."""
    adapters = [read_peft(folder) for folder in files.folder.glob("adapter")]
    for model in _on_each(all_kernels, files, dtype, quantize, max(CHUNKS)):
        yield logits_of(model, [tokens], chunks=CHUNKS, adapters=adapters)[0].numpy(), model.fingerprint


def engine_vectors(all_kernels, files, dtype, quantize, prompts):
    """The same for a model that gives each prompt a vector. A prompt's second half is its second text."""
    for model in _on_each(all_kernels, files, dtype, quantize, sum(map(len, prompts))):
        yield vectors_of(model, prompts, [len(tokens) // 2 for tokens in prompts]).numpy(), model.fingerprint


def plain_vectors(files, dtype, quantize, prompts):
    model = families.load(files.folder, dtype, quantize)
    with np.errstate(all="ignore"):
        return np.stack([model.vector(tokens, len(tokens) // 2) for tokens in prompts])


def plain_logits(files, dtype, quantize, tokens):
    with np.errstate(all="ignore"):
        return families.load(files.folder, dtype, quantize).logits(tokens)


def engine_sample(kernels, logits, question):
    """The token, its log-probability and the best tokens with theirs, or None if the request fails."""
    prompt, output, settings, seed, choice, logprobs = question
    request = Admitted(1, "tenant", tuple(prompt), 1, Sampling(logprobs=logprobs, **settings), seed, None, 0, choice)
    run = Run(Holder(1, 0, 0), "tenant", (), 0, prompt + output, request, output)
    [result] = sample(kernels, torch.from_numpy(logits)[None], [Wanted(run, request, 0, ())]).values()
    return result[0][:3] if isinstance(result, list) and isinstance(result[0], Sample) else None


def plain_sample(logits, question):
    prompt, output, settings, seed, choice, logprobs = question
    penalties = {name: value for name, value in settings.items() if name.endswith(("_penalty", "_bias"))}
    filters = {name: value for name, value in settings.items() if name not in penalties}
    u = sampling.uniform(seed, choice, len(prompt) + len(output))
    with np.errstate(all="ignore"):
        token = sampling.token(sampling.penalised(logits, prompt, output, **penalties), u, **filters)
        return None if token is None else (token, *sampling.logprobs(logits, token, logprobs))
