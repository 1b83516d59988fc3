"""Faults that every guard and the log miss, because they lie below the page tables. Only a recheck catches them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tenure.engine.api import Holder
from tenure.engine.assembly import ModelRuntime
from tenure.engine.execution.executor import Runner
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.kv.tables import PageTable
from tenure.kernels.pool import Memory, Payload


class NeighbourReader:
    """A kernel that reads the neighbouring page in place of a sequence's third, which a canary does not have."""

    _INDEX = 2

    def __init__(self, runtime: ModelRuntime) -> None:
        executor = runtime.executors["decode"]
        self.on_launch: Callable[[], None] = lambda: None
        self._real: Runner = executor.runner
        self._pages, self._page_size = executor.memories[0].pages, runtime.page_size
        executor.runner = self

    def run(self, runs: Sequence[Run]) -> Mapping[Holder, RunResult]:
        return self._real.run(list(map(self._misread, runs)))

    def _misread(self, run: Run) -> Run:
        if run.start < (self._INDEX + 1) * self._page_size:  # it still writes where it is told to
            return run
        pages = list(run.tables[0].pages)
        pages[self._INDEX] = pages[self._INDEX]._replace(page=(pages[self._INDEX].page + 1) % self._pages)
        return dataclasses.replace(run, tables=(PageTable(tuple(pages)), *run.tables[1:]))


class BadCell:
    """A pool in which the lowest bit of one value flips, each time that one page has been received and verified."""

    def __init__(self, runtime: ModelRuntime, page: int = 0) -> None:
        executor = runtime.executors["decode"]
        self._real: Memory = executor.memories[0]
        self._page = page
        self.pages = self._real.pages
        self.gather = self._real.gather
        self.zero = self._real.zero
        self.is_zero = self._real.is_zero
        self.finish = self._real.finish
        executor.memories[0] = self

    def scatter(self, page: int, slots: int, payload: Payload) -> None:
        if page == self._page:
            payload = bytes([(data := bytes(payload))[0] ^ 1]) + data[1:]
        self._real.scatter(page, slots, payload)
