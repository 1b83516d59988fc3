"""A thread that does a store's jobs in order."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class JobThread:
    """Unlike the threads of a ThreadPoolExecutor, one that hangs on a disk does not keep the process from ending."""

    def __init__(self, name: str, first_job: Callable[[], object] = lambda: None) -> None:
        self._is_stopped = False
        self._jobs = queue.SimpleQueue[Callable[[], object] | None]()
        self._jobs.put(first_job)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], done: Callable[[list[Result]], None]) -> None:
        """Calls `done` on the event loop, unless the thread has been stopped by then."""
        loop = asyncio.get_running_loop()

        def report(results: list[Result]) -> None:
            if not self._is_stopped:
                done(results)

        def job() -> None:
            results = list(map(work, items))
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(report, results)

        self._jobs.put(job)

    def stop(self, last_job: Callable[[], object] = lambda: None, *, seconds: float = 0) -> None:
        """Waits up to `seconds` for its jobs."""
        if not self._is_stopped:
            self._is_stopped = True
            self._jobs.put(last_job)
            self._jobs.put(None)
            self._thread.join(seconds)

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it may hold pages
