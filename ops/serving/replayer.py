"""Decides where a server's live replay runs: on a thread at first, and in a process of its own once it is costly.

Each round loads and stores what replay knows of every page that is held. With the pools of a GPU or a cell, that would
keep the interpreter from the gateway's requests for seconds.
"""

import logging
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tenure.engine.audit.questions import Inquiry, ReplayRound
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import DataDir
from tenure.ops.storage.spread import prepare_process, process_pool

log = logging.getLogger(__name__)

_LARGE_STATE_BYTES = 1_000_000  # about 7,000 pages, for which a round takes 50 ms


class Replayer:
    def __init__(self, settings: Settings, inquiry: Inquiry) -> None:
        self._settings = settings
        self._inquiry = inquiry
        self._process: ProcessPoolExecutor | None = None

    def catch_up(self, chain: int) -> ReplayRound:
        if self._process:
            try:
                return self._process.submit(_catch_up_apart, self._settings, chain).result()
            except BrokenProcessPool:
                log.warning("The process that replays the log has died. The server does this round itself.")
                self.close()
        if (done := self._inquiry.replay_round(chain)).state_bytes > _LARGE_STATE_BYTES:
            self._process = process_pool(1, _prepare)
        return done

    def close(self) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server needs one more round after Ctrl-C
    prepare_process(niceness=0)


def _catch_up_apart(settings: Settings, chain: int) -> ReplayRound:
    data_dir = DataDir(settings)
    with data_dir.database(create=False) as database:
        return data_dir.inquiry_into(database, "server").replay_round(chain)
