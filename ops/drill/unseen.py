"""Faults that every guard and the log miss, because they lie below the page tables. Only a recheck catches them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tenure.engine.api import Holder
from tenure.engine.execution.executor import Executor, Memory, Runner
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.kv.transfer import Payload


class NeighbourReader:
    """A kernel that reads the neighbouring page in place of a sequence's third, which a canary does not have."""

    _INDEX = 2

    def __init__(self, executor: Executor) -> None:
        self.on_launch: Callable[[], None] = lambda: None
        self._real: Runner = executor.runner
        self._pages, self._page_size = executor.memory.pages, executor.memory.page_size
        executor.runner = self

    def run(self, runs: Sequence[Run]) -> Mapping[Holder, RunResult]:
        return self._real.run(list(map(self._misread, runs)))

    def _misread(self, run: Run) -> Run:
        if run.start < (self._INDEX + 1) * self._page_size:  # it still writes where it is told to
            return run
        table = list(run.table)
        table[self._INDEX] = table[self._INDEX]._replace(page=(table[self._INDEX].page + 1) % self._pages)
        return dataclasses.replace(run, table=tuple(table))


class BadCell:
    """A pool in which the lowest bit of one value flips, each time that one page has been received and verified."""

    def __init__(self, executor: Executor, page: int = 0) -> None:
        self._real: Memory = executor.memory
        self._page = page
        self.pages, self.page_size = self._real.pages, self._real.page_size
        executor.memory = self

    def gather(self, page: int, slots: int) -> Payload:
        return self._real.gather(page, slots)

    def scatter(self, page: int, slots: int, payload: Payload) -> None:
        if page == self._page:
            payload = bytes([(data := bytes(payload))[0] ^ 1]) + data[1:]
        self._real.scatter(page, slots, payload)

    def zero(self, page: int) -> None:
        self._real.zero(page)

    def finish(self) -> None:
        self._real.finish()
