"""A model with no weights, for exercising everything around a model at any scale.

A token's KV is the token itself, and the next token is a hash of every slot that was read. So, as
with a real model, one wrong or misplaced slot changes the answer.
"""

from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from tenure.engine.api import Holder, Sample
from tenure.engine.assembly import ModelRuntime
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.step import Run
from tenure.engine.kv.transfer import Payload
from tenure.engine.models.files import ModelFiles
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops.loading.boot import Loaded
from tenure.ops.settings import Settings

_SLOT = np.dtype("<i4")


class TokenMemory:
    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self.kv = np.zeros((pages, page_size), _SLOT)  # token + 1, so that a scrubbed slot is no token

    def gather(self, page: int, slots: int) -> bytes:
        return self.kv[page, :slots].tobytes()

    def scatter(self, page: int, slots: int, payload: Payload) -> None:
        self.kv[page, :slots] = np.frombuffer(bytes(payload), _SLOT)

    def zero(self, page: int) -> None:
        self.kv[page] = 0

    def finish(self) -> None:
        pass


class WeightlessRunner:
    def __init__(self, memory: TokenMemory, vocabulary: int) -> None:
        self._pages = [page.data for page in memory.kv]  # views, which are quicker to index than NumPy's
        self._page_size = memory.page_size
        self._vocabulary = vocabulary
        self.on_launch: Callable[[], None] = lambda: None

    def run(self, runs: Sequence[Run]) -> dict[Holder, list[Sample]]:
        for run in runs:
            self._write(run, run.start, run.tokens)
        return {run.holder: self._samples(run) for run in runs if run.sample_for or run.score_for}

    def _samples(self, run: Run) -> list[Sample]:
        first = run.end - run.guesses
        drafted = list(run.tokens[first - run.start :])
        for end in range(run.end - run.by_model, run.end):  # its draft model is itself, but wrong one time in four
            token = self._next_token(run, end)
            drafted.append(token if token % 4 else (token + 1) % self._vocabulary)
            self._write(run, end, drafted[-1:])
        scored = run.score_for.prompt[run.start + 1 : run.end + 1] if run.score_for else ()
        samples = [Sample(self._next_token(run, first), 0.0, prompt=tuple(Sample(known, 0.0) for known in scored))]
        while len(samples) <= len(drafted) and samples[-1].token == drafted[len(samples) - 1]:
            samples.append(Sample(self._next_token(run, first + len(samples)), 0.0))
        return samples

    def _write(self, run: Run, start: int, tokens: Sequence[int]) -> None:
        pages, size = self._pages, self._page_size
        for position, token in enumerate(tokens, start):
            pages[run.table[position // size].page][position % size] = token + 1

    def _next_token(self, run: Run, end: int) -> int:
        slots = b"".join([self._pages[page] for page, _ in run.table])[: end * _SLOT.itemsize]
        return xxhash.xxh3_64_intdigest(slots) % self._vocabulary


def weightless_runtime(
    prefill_pages: int, decode_pages: int, page_size: int, positions: int, vocabulary: int
) -> ModelRuntime:
    memories = {"prefill": TokenMemory(prefill_pages, page_size), "decode": TokenMemory(decode_pages, page_size)}
    executors = {pool: Executor(memory, WeightlessRunner(memory, vocabulary)) for pool, memory in memories.items()}
    return ModelRuntime("weightless", positions, vocabulary, frozenset(), _SLOT.itemsize, executors)


def load_weightless(settings: Settings, positions: int) -> Loaded[ModelRuntime]:
    """With the tokenizer of the model that the settings name, and their pool sizes."""
    files = ModelFiles.locate(settings.model, settings.revision)
    vocabulary, size = Vocabulary(files), settings.page_size
    prefill, decode = (tokens or positions for tokens in (settings.prefill_pool_tokens, settings.decode_pool_tokens))
    runtime = weightless_runtime(prefill // size, decode // size, size, positions, len(vocabulary))
    return Loaded(runtime, vocabulary, ChatTemplate(files, vocabulary), "none", "weightless", "weightless")
