"""A worker's loop. Steps are planned and applied on the event loop, and executed on the model thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol, TypeVar

from tenure.engine.audit.records.facts import note
from tenure.engine.audit.records.notes import RanksFailed
from tenure.engine.audit.writing import LogWriter
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.step import Step, StepResult
from tenure.engine.execution.turns import Demand, Turns
from tenure.engine.ranks.group import RankGroup

T = TypeVar("T")

_LAST_COMMIT_SECONDS = 3


class Planner(Protocol):
    on_post: Callable[[], None]  # the planner calls this when a message arrives

    def plan(self) -> Step: ...

    def plan_ahead(self, running: Step) -> Step: ...

    def apply(self, step: Step, result: StepResult) -> None: ...


class ModelThread(ThreadPoolExecutor):
    """Runs one model's steps. Its workers take turns with each other, and with any other model's that share `turns`."""

    def __init__(self, turns: Turns | None = None, demand: Demand = dict) -> None:
        super().__init__(1, thread_name_prefix="model")
        self.turns = turns or Turns()
        self.index = self.turns.join(demand)  # the model's place among the process's

    def turn(self) -> AbstractAsyncContextManager[None]:
        return self.turns.turn(self.index)


class StepLoop:
    def __init__(
        self, planner: Planner, executor: Executor, room: Callable[[], Awaitable[None]], *, plans_ahead: bool
    ) -> None:
        """`room` returns once there is room for the records and frames that another step would make."""
        self.executing: Step | None = None
        self._planner = planner
        self._executor = executor
        self._room = room
        self._plans_ahead = plans_ahead
        self._posted, self._planned = asyncio.Event(), asyncio.Event()
        planner.on_post = self._posted.set

    async def next_plan(self) -> None:
        """Returns once the worker has read its messages again."""
        self._planned.clear()
        await self._planned.wait()

    async def run(self, thread: ModelThread) -> None:
        """A turn's first step is planned only when the thread is free, so that it includes all that has arrived."""
        while True:
            await self._room()
            async with thread.turn():
                self._posted.clear()
                step = self._planner.plan()
                self._planned.set()
                if step:
                    await self._run_from(step, thread)
            if not step:
                await self._posted.wait()

    async def _run_from(self, step: Step, thread: ModelThread) -> None:
        """While it can plan ahead, one step waits behind the running one, so the device never waits for a plan."""
        running = thread.submit(self._executor.execute, step)
        while self._plans_ahead and not thread.turns.is_wanted:
            await self._room()
            if not (following := self._planner.plan_ahead(step)):
                break
            self._planned.set()
            launch = Future[None]()
            queued = thread.submit(self._execute_after, following, running, launch)
            # Applying a step holds the GIL for long, so it waits until the device has its next work.
            await self._wait(step, launch)
            self._planner.apply(step, running.result())
            step, running = following, queued
        self._planner.apply(step, await self._wait(step, running))

    def _execute_after(self, step: Step, previous: Future[StepResult], launch: Future[None]) -> StepResult:
        def launched() -> None:
            with suppress(InvalidStateError):  # it has been said already, or nobody waits any longer
                launch.set_result(None)

        self._executor.runner.on_launch = launched
        try:
            return self._executor.execute(step, previous.result())  # if that step raised, this one does not run
        finally:
            launched()

    async def _wait(self, step: Step, future: Future[T]) -> T:
        self.executing = step
        result = await asyncio.wrap_future(future)
        self.executing = None
        return result


async def record_failure(log: LogWriter, group: RankGroup) -> None:
    """The process then ends as if it had crashed, so the next start logs the group's pages as lost."""
    log.append(note(RanksFailed(group.failure, group.digests)))
    with suppress(TimeoutError):
        async with asyncio.timeout(_LAST_COMMIT_SECONDS):
            await log.settled()
