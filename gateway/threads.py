"""Threads for slow work. There is no shared pool, in which a kill switch could queue behind a tenant's prompts."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS_FOR_A_TENANT = 2


async def on_own_thread(work: Callable[[], T]) -> T:
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(work))
    finally:
        thread.shutdown(wait=False)


class TenantThreads:
    """Work whose size a tenant chooses, such as tokenising. A tenant's backlog waits behind its own work only."""

    def __init__(self) -> None:
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_THREADS_FOR_A_TENANT))

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        turn = self._turns[tenant]
        await turn.acquire()
        running = asyncio.ensure_future(on_own_thread(work))

        def ended(_: object) -> None:  # not before, since hanging up does not stop the thread
            turn.release()
            if not running.cancelled():
                running.exception()

        running.add_done_callback(ended)
        return await asyncio.shield(running)
