"""Puts the engine's core together from its parts. Nothing here has a socket, a clock or a thread."""

import math
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass

from tenure.engine.audit.digests import Digests
from tenure.engine.audit.facts import Journal, WorkerFact
from tenure.engine.audit.recorder import Recorder
from tenure.engine.decode import Batch, DecodeScheduler
from tenure.engine.dispatcher import Dispatcher
from tenure.engine.executor import Executor
from tenure.engine.frames import Frame
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.launch import LaunchGate
from tenure.engine.guards.namespace import Namespace
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.messages import Order
from tenure.engine.pages import PagePool
from tenure.engine.prefill import ChunkBudget, PrefillScheduler
from tenure.engine.prefix_cache import PrefixCache
from tenure.engine.station import Station


@dataclass(frozen=True)
class Guards:
    """G1 to G6. No setting reaches these: to replace one, a program must bring its own class."""

    launch: type[LaunchGate] = LaunchGate
    admission: type[Admission] = Admission
    transfer: type[TransferVerifier] = TransferVerifier
    access: type[AccessChecker] = AccessChecker
    scrub: type[Scrubber] = Scrubber
    namespace: type[Namespace] = Namespace


@dataclass(frozen=True)
class Limits:
    max_requests: int = 1024
    max_batch: int = 256
    chunk_tokens: int = 256
    cache_seconds: int = 300
    min_batch: int = 16
    sent_bytes: int = 256 << 20  # in one step
    patience_seconds: int = 120  # with a silent sender


@dataclass(frozen=True)
class Backing:
    """A loaded model and its two pools, as far as the core needs to know them."""

    fingerprint: str
    positions: int
    vocabulary: int
    end_tokens: frozenset[int]
    token_bytes: int
    prefill: Executor
    decode: Executor
    doubling_position: float = math.inf  # see ChunkBudget
    chunk_tokens: int = 256  # what suits the device, where nobody says otherwise
    brief_chunk: int = sys.maxsize  # the tokens that one step can take without making others wait noticeably
    free_rows: int = 16  # about where a decode step stops waiting for memory, and more rows begin to cost time

    @property
    def executors(self) -> dict[str, Executor]:
        return {"prefill": self.prefill, "decode": self.decode}

    def window(self, configured: int | None, guards: Guards) -> int:
        pools = {pool: e.memory.pages * e.memory.page_size for pool, e in self.executors.items()}
        return guards.launch().choose_window(configured, self.positions, pools)


class Core:
    """The dispatcher and both schedulers. Whoever builds it carries their messages and runs their steps."""

    def __init__(
        self,
        backing: Backing,
        window: int,
        limits: Limits,
        guards: Guards,
        journal: Journal,
        digests: Digests,
        mint_id: Callable[[], int],
        to_prefill: Callable[[Order], None],
        to_decode: Callable[[Order | Frame], None],
    ) -> None:
        self.admission = guards.admission(window, backing.vocabulary, lambda: secrets.randbits(63))
        self.dispatcher = Dispatcher(to_prefill, to_decode, mint_id, limits.max_requests)

        self.stations: dict[str, Station] = {}
        for worker, (name, executor) in enumerate(backing.executors.items()):
            pages, page_size = executor.memory.pages, executor.memory.page_size
            journal.append(WorkerFact(worker, worker_name(name), name, pages, page_size, backing.fingerprint))
            recorder = Recorder(journal, worker, page_size)
            pool = PagePool(pages, page_size, recorder)
            checks = self.admission, guards.access(), guards.scrub(pool)
            self.stations[name] = Station(worker_name(name), name, backing.fingerprint, pool, recorder, *checks)

        report = self.dispatcher.receive
        verifier = guards.transfer(backing.decode.memory.page_size, backing.token_bytes)
        cache = PrefixCache(self.stations["prefill"], guards.namespace(), digests, limits.cache_seconds)
        brief = min(limits.chunk_tokens, backing.brief_chunk)
        chunk = ChunkBudget(
            lambda: brief if len(self.dispatcher) > 1 else limits.chunk_tokens,
            backing.doubling_position,
            max(1, limits.sent_bytes // backing.token_bytes),
        )
        self.prefill = PrefillScheduler(self.stations["prefill"], cache, chunk, report, to_decode)
        batch = Batch(
            limits.max_batch, limits.min_batch, max(limits.min_batch, min(limits.max_batch, backing.brief_chunk))
        )
        self.decode = DecodeScheduler(
            self.stations["decode"], verifier, backing.end_tokens, batch, limits.patience_seconds, report
        )


def worker_name(pool: str) -> str:
    return f"{pool}-0"
