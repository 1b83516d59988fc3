"""Runs a server's live replay in a process of its own.

Each round loads and stores what replay knows of every page that is held. With the pools of a GPU or a cell, that would
keep the interpreter from the gateway's requests for seconds.
"""

import functools
import logging
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tenure.engine.audit.questions import Inquiry, ReplayRound
from tenure.engine.audit.writing import Database
from tenure.ops.settings import STORAGE, Settings
from tenure.ops.storage.data_dir import database_url, home_of
from tenure.ops.storage.inquiries import inquiry_into
from tenure.ops.storage.spread import prepare_process, process_pool

log = logging.getLogger(__name__)


class Replayer:
    def __init__(self, settings: Settings) -> None:
        self._storage = Settings(**settings.model_dump(include=set(STORAGE)))
        self._process = _start()

    def catch_up(self, chain: int) -> ReplayRound:
        try:
            return self._process.submit(_round_apart, self._storage, chain).result()
        except BrokenProcessPool:
            log.warning("The process that replays the log has died, and is started again.")
            self._process = _start()
            return self._process.submit(_round_apart, self._storage, chain).result()

    def close(self) -> None:
        self._process.shutdown()


def _start() -> ProcessPoolExecutor:
    pool = process_pool(1, functools.partial(prepare_process, niceness=0))
    pool.submit(signal.signal, signal.SIGINT, signal.SIG_IGN)  # the server needs one more round after Ctrl-C
    return pool


def _round_apart(storage: Settings, chain: int) -> ReplayRound:
    return _inquiry(storage).replay_round(chain)


@functools.cache
def _inquiry(storage: Settings) -> Inquiry:
    """The process keeps the database open for as long as it lives."""
    (database := Database(database_url(storage))).watch()
    return inquiry_into(home_of(storage, database), "server")
