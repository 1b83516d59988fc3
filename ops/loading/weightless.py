"""A model with no weights, for exercising everything around a model at any scale.

A token's KV is the token itself, and a state is a hash of the tokens so far. The next token is a hash of every slot
that was read, in every cache group. So, as with a real model, one wrong or misplaced slot changes the answer.

A page of an adapter is a number that stands for the adapter and the page's place in it. The pages that a row reads give
a shift, which is added to each token that the row takes in.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xxhash

from tenure.engine.api import Adapter, Holder, Sample, pages_for
from tenure.engine.assembly import AdapterFormat, ModelRuntime
from tenure.engine.audit.records.facts import Rule
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.step import Run
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.tables import PageTable
from tenure.engine.models.files import ModelFiles
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.kernels.pool import Payload
from tenure.ops.loading import sizing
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

    def is_zero(self, page: int) -> bool:
        return not self.kv[page].any()

    def finish(self) -> None:
        pass


class WeightlessRunner:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        memories: Sequence[TokenMemory],
        vocabulary: int,
        adapters: TokenMemory | None = None,
    ) -> None:
        self._adapters = adapters
        self._groups = groups
        self._pages = [[page.data for page in memory.kv] for memory in memories]  # views, which are quicker to index
        self._vocabulary = vocabulary
        self.on_launch: Callable[[], None] = lambda: None

    def run(self, runs: Sequence[Run]) -> dict[Holder, list[Sample]]:
        tokens = {run.holder: list(run.tokens) for run in runs}
        for run in runs:
            self._write_tokens(run, run.start, run.tokens)
        results = {
            run.holder: self._samples(run, tokens[run.holder]) for run in runs if run.sample_for or run.score_for
        }
        for index, group in enumerate(self._groups):
            if group.is_state:
                kept = [tokens[run.holder][: len(results[run.holder]) if run.tentative else None] for run in runs]
                states = [self._state(index, run, own) for run, own in zip(runs, kept, strict=True)]
                for run, state in zip(runs, states, strict=True):
                    self._store(index, run.tables[index], 0, [state])
        return results

    def _samples(self, run: Run, tokens: list[int]) -> list[Sample]:
        """Adds the model's own drafts to `tokens`. Its draft model is itself, but wrong one time in four."""
        for end in range(run.end - run.by_model, run.end):
            token = self._next_token(run, tokens)
            tokens.append(token if token % 4 else (token + 1) % self._vocabulary)
            self._write_tokens(run, end, tokens[-1:])
        scored = run.score_for.prompt[run.start + 1 : run.end + 1] if run.score_for else ()
        count = len(tokens) - run.guesses
        samples = [Sample(self._next_token(run, tokens[:count]), 0.0, prompt=tuple(Sample(t, 0.0) for t in scored))]
        while count < len(tokens) and samples[-1].token == tokens[count]:
            count += 1
            samples.append(Sample(self._next_token(run, tokens[:count]), 0.0))
        return samples

    def _shift(self, run: Run) -> int:
        """A zeroed page does nothing, as in a real model."""
        if not (self._adapters and run.adapter_pages):
            return 0
        parts = (int(self._adapters.kv[ref.page, 0]) for ref in run.adapter_pages)
        return sum(place * part for place, part in enumerate(parts, 1))

    def _write_tokens(self, run: Run, start: int, tokens: Sequence[int]) -> None:
        shift = 1 + self._shift(run)
        for index, group in enumerate(self._groups):
            if not group.is_state:
                self._store(index, run.tables[index], start, [token + shift for token in tokens])

    def _store(self, group: int, table: PageTable, start: int, values: Sequence[int]) -> None:
        pages, size = self._pages[group], self._groups[group].slots
        for position, value in enumerate(values, start):
            pages[table[position // size].page][position % size] = value

    def _state(self, group: int, run: Run, tokens: Sequence[int]) -> int:
        """What the run's state is after those of its tokens."""
        state = self._pages[group][run.tables[group][0].page][0]
        shift = 1 + self._shift(run)
        return functools.reduce(lambda state, token: (state * 48_271 + token + shift) % (2**31 - 1), tokens, state)

    def _next_token(self, run: Run, tokens: Sequence[int]) -> int:
        return xxhash.xxh3_64_intdigest(self._read(run, tokens)) % self._vocabulary

    def _read(self, run: Run, tokens: Sequence[int]) -> bytes:
        """Every slot that the position after `tokens` depends on. They are those of the run that come before it."""
        read, end = b"", run.start + len(tokens)
        for index, (group, table) in enumerate(zip(self._groups, run.tables, strict=True)):
            if group.is_state:
                read += self._state(index, run, tokens).to_bytes(_SLOT.itemsize, "little")
                continue
            pages, base = self._pages[index], table.first * group.page_size
            slots = b"".join([pages[page] for page, _ in table.pages])
            read += slots[max(0, group.first_read(end - 1) - base) * _SLOT.itemsize : (end - base) * _SLOT.itemsize]
        return read


def weightless_group(rule: Rule, page_size: int, window: int = 0, name: str = "weightless") -> CacheGroup:
    return CacheGroup(name, rule, _SLOT.itemsize, page_size, window)


def _packed(stored: bytes, adapter: Adapter) -> list[bytes]:
    """Any bytes are an adapter, of whatever rank they are said to have."""
    if hashlib.sha256(stored).hexdigest() != adapter.digest:
        raise ValueError("The adapter's bytes do not have its digest.")
    parts = (xxhash.xxh3_64_intdigest(stored, seed=part) % 2**20 + 1 for part in range(pages_for(adapter.rank)))
    return [part.to_bytes(_SLOT.itemsize, "little") for part in parts]


def weightless_runtime(
    groups: Sequence[CacheGroup],
    pages: Mapping[str, Sequence[int]],
    positions: int,
    vocabulary: int,
    adapter_pages: int = 0,
) -> ModelRuntime:
    """`pages` has, for each role, the size of each cache group's pool."""
    executors = {}
    for role, sizes in pages.items():
        memories = [TokenMemory(size, group.slots) for group, size in zip(groups, sizes, strict=True)]
        adapters = TokenMemory(adapter_pages, 1) if adapter_pages else None
        runner = WeightlessRunner(groups, memories, vocabulary, adapters)
        executors[role] = Executor(memories, runner, adapter_memory=adapters)
    adapter_format = AdapterFormat(_SLOT.itemsize, _packed) if adapter_pages else None
    return ModelRuntime(
        "weightless", positions, vocabulary, frozenset(), tuple(groups), executors, adapters=adapter_format
    )


def load_weightless(settings: Settings, positions: int) -> Loaded[ModelRuntime]:
    """With the tokenizer of the model that the settings name, and their pool sizes."""
    files = ModelFiles.locate(settings.model, settings.revision)
    vocabulary, size = Vocabulary(files), settings.page_size
    prefill, decode = (tokens or positions for tokens in (settings.prefill_pool_tokens, settings.decode_pool_tokens))
    pages = {"prefill": [prefill // size], "decode": [decode // size]}
    adapter_pages = sizing.ADAPTER_PAGES if settings.adapter_pages is None else settings.adapter_pages
    runtime = weightless_runtime([weightless_group(Rule.ALL, size)], pages, positions, len(vocabulary), adapter_pages)
    return Loaded(runtime, vocabulary, ChatTemplate(files, vocabulary), "none", "weightless", "weightless")
