"""The share of the processor that safety takes on `crowd`, by timers around each part of it.

The difference between a run with it and one without would be lost in the noise.
"""

import asyncio
import functools
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import uvloop

from tenure.engine.audit.receipts.binder import Binder
from tenure.engine.audit.writing import LogWriter
from tenure.engine.execution import executor, sampling
from tenure.engine.execution.step import Step, StepResult
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission, Assignment
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.recorder import Recorder
from tenure.engine.scheduling.rechecks import RecheckQueue
from tenure.engine.scheduling.recomputing import Recomputer
from tenure.gateway.generation import request_record
from tenure.gateway.generation.delivery import DeliveryChecker
from tenure.gateway.protocols import answering
from tenure.gateway.watchdog.auditor import Auditor
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.kernels.memory import PageMemory
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.in_process import serving
from tenure.ops.bench.race import random_lap
from tenure.ops.bench.workloads import CROWD
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings

_RESPONSES = 400
_PARTS: dict[str, list[tuple[object, str]]] = {
    "guards": [
        (Admission, "admit confirm"),
        (TransferVerifier, "check_frame check_destination check_complete"),
        (executor, "checksum"),
        (Assignment, "manifest"),
        (AccessChecker, "check check_copy check_source"),
        (DeliveryChecker, "check"),
    ],
    "scrubbing": [(Scrubber, "retire take_due zeroed"), (PageMemory, "zero")],
    "the log": [
        (Recorder, "allocated shared unshared released"),
        (Pools, "executed evidence"),
        (LogWriter, "append _commit"),
    ],
    "bindings": [(Binder, "__init__ begin add binding"), (answering, "canonical_event"), (request_record, "sealed")],
    "replay and checkpoints": [(Auditor, "judge sign")],
    "the tree": [(TreeKeeper, "grow")],
    "rechecks": [(RecheckQueue, "add receive"), (Recomputer, "plan apply"), (sampling, "with_logprobs")],
}


class Timers:
    def __init__(self) -> None:
        self.nanoseconds = Counter[str]()
        self._inside = threading.local()

    def around(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            if getattr(self._inside, "timer", False):
                return function(*arguments, **options)
            self._inside.timer, start = True, time.thread_time_ns()
            try:
                return function(*arguments, **options)
            finally:
                self.nanoseconds[part] += time.thread_time_ns() - start
                self._inside.timer = False

        return timed

    def around_rechecks(self, execute: Callable[..., StepResult]) -> Callable[..., StepResult]:
        """A recheck has its steps to itself. The kernels have threads of their own, so this counts every thread."""

        def timed(own: executor.Executor, step: Step, *more: StepResult) -> StepResult:
            start, result = time.process_time_ns(), execute(own, step, *more)
            if step.runs and step.runs[0].holder.is_recheck:
                self.nanoseconds["rechecks"] += time.process_time_ns() - start
            return result

        return timed


def overhead(settings: Settings) -> Iterator[Figure]:
    timers = Timers()
    with ExitStack() as patches:
        for part, places in _PARTS.items():
            for owner, names in places:
                for name in names.split():
                    patches.enter_context(patch.object(owner, name, timers.around(part, getattr(owner, name))))
        execute = timers.around_rechecks(executor.Executor.execute)
        patches.enter_context(patch.object(executor.Executor, "execute", execute))
        spent, total = uvloop.run(_crowds(settings, timers))
    for part in _PARTS:
        yield Figure(part, 100 * spent[part] / total, "% of processor time")
    yield Figure("together", 100 * spent.total() / total, "% of processor time", at_most=4)


async def _crowds(settings: Settings, timers: Timers) -> tuple[Counter[str], int]:
    async with serving(settings, load(settings)) as (service, client):
        timers.nanoseconds.clear()
        start, results = time.process_time_ns(), service.metrics.recheck_results
        # A random choice of so few responses would make the figure a matter of luck, so exactly the share is chosen.
        draws = itertools.cycle(n / _RESPONSES for n in range(_RESPONSES))
        with patch.object(random.SystemRandom, "random", lambda _: next(draws)):
            for _ in range(_RESPONSES // CROWD.streams):
                await random_lap(CROWD, client)
                service.models.find().engine.purge()  # so that cached pages' scrubbing is counted too
        while results.total() < settings.recheck_share * _RESPONSES:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await service.audit.auditor.next_round()
        return timers.nanoseconds.copy(), time.process_time_ns() - start
