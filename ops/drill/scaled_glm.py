"""A stand-in for GLM-5.3 with KV a thousandth of the size, so that the drill can use the incident's real token counts.

The real model's KV is one vector for each token, with a part for each of its 78 layers and 21 indexers. The stand-in
has the same parts, but each is one byte. It has no weights: the next token is a hash of every byte that was read.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash

from tenure.engine.api import Holder, Sample
from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit.records.facts import Rule
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.step import Run
from tenure.engine.kv.groups import CacheGroup
from tenure.kernels.interface import KvLayout
from tenure.kernels.memory import PageMemory
from tenure.ops.drill.traffic import Sizes

_LAYERS, _INDEXERS = 78, 21
LAYOUT = KvLayout((), _LAYERS + _INDEXERS, torch.uint8)


class _Runner:
    def __init__(self, memory: PageMemory, vocabulary: int) -> None:
        self.on_launch: Callable[[], None] = lambda: None
        self._kv = memory.kv.numpy()
        # No byte is zero, so that none looks scrubbed.
        self._vectors = np.random.default_rng(0).integers(1, 256, (vocabulary, LAYOUT.width), np.uint8)

    def run(self, runs: Sequence[Run]) -> dict[Holder, list[Sample]]:
        for run in runs:
            index, slot = np.divmod(np.arange(run.start, run.end), self._kv.shape[1])
            pages = np.array([ref.page for ref in run.tables[0].pages])
            self._kv[pages[index], slot] = self._vectors[np.array(run.tokens)]
        return {run.holder: [Sample(self._next_token(run), 0.0)] for run in runs if run.sample_for}

    def _next_token(self, run: Run) -> int:
        digest, page_size = xxhash.xxh3_64(), self._kv.shape[1]
        for start, (page, _) in zip(range(0, run.end, page_size), run.tables[0].pages, strict=False):
            digest.update(self._kv[page, : run.end - start].data)
        return digest.intdigest() % len(self._vectors)


def scaled_glm(sizes: Sizes, vocabulary: int) -> ModelRuntime:
    tokens = {"prefill": sizes.prefill_pool, "decode": sizes.decode_pool}
    memories = {pool: PageMemory(count // sizes.page, sizes.page, LAYOUT) for pool, count in tokens.items()}
    executors = {pool: Executor([memory], _Runner(memory, vocabulary)) for pool, memory in memories.items()}
    group = CacheGroup("full_attention", Rule.ALL, LAYOUT.token_bytes, sizes.page)
    return ModelRuntime("scaled GLM-5.3", sizes.window, vocabulary, frozenset(), (group,), executors)
