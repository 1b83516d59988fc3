"""Reads and packs a worker's adapters on threads of their own, so that neither the event loop nor a step waits."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tenure.engine.api import Adapter, AdapterSource
from tenure.engine.execution.step import AdapterPacker, AdapterRead

log = logging.getLogger(__name__)


class AdapterReader:
    def __init__(self, source: AdapterSource, pack: AdapterPacker, post: Callable[[AdapterRead], None]) -> None:
        self._source = source
        self._pack = pack
        self._post = post
        self._threads = ThreadPoolExecutor(thread_name_prefix="adapters")  # so that slow reads use up nobody else's

    def __call__(self, adapter: Adapter, generation: int) -> None:
        reading = asyncio.get_running_loop().run_in_executor(
            self._threads, read_adapter, self._source, self._pack, adapter, generation
        )
        reading.add_done_callback(lambda done: self._post(done.result()))


def read_adapter(source: AdapterSource, pack: AdapterPacker, adapter: Adapter, generation: int) -> AdapterRead:
    stored = None
    try:
        return AdapterRead(generation, pack(stored := source(adapter), adapter))
    except Exception as error:  # whatever is wrong with one adapter fails only its own requests
        if stored is None and isinstance(error, LookupError):
            return AdapterRead(generation, is_removed=True)
        log.error("The adapter with the digest %s cannot be loaded: %s", adapter.digest, error)
        return AdapterRead(generation)
