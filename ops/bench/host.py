"""The host's time for a decode step of 256 sequences, on a weightless model whose device only lets time pass.

The scheduler, the guards, the recorder, both threads and the GPU path's own preparation of a step are the real ones.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import cast

import torch
import uvloop
from torch import Tensor

from tenure.engine.api import ROLES, Sampling, Submission
from tenure.engine.assembly import Guards, Limits, ModelRuntime, build_in_process
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Rule
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.loop import ModelThread, StepLoop
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.scheduling.worker import Worker
from tenure.kernels.bounds import Bounds
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.interface import Draw, Kernels, Program, Span
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import NoJournal
from tenure.ops.host import settle
from tenure.ops.loading.weightless import TokenMemory, weightless_group
from tenure.ops.settings import Settings

_SEQUENCES, _LENGTHS = 256, (512, 16_384)
_DEVICE_SECONDS = 0.015  # about what an H100 would take for such a step of an 8B model
_STEPS, _ROUNDS = 64, 3  # a turn spans whole pages, so that it includes the steps that allocate
_OUTPUT_TOKENS = 2048


class _Device:
    """It has what a step needs of the kernels and of the program. It notes how long it stands idle before each step."""

    def __init__(self, most_rows: int) -> None:
        self.step_seconds, self.waits = 0.0, list[float]()
        self._busy_until = 0.0
        self._bounds, self._batch = Bounds(torch.float32, most_rows), Batch(most_rows, 1 << 20, torch.device("cpu"))
        self._logits = torch.zeros(most_rows, 1)

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        self._bounds.check(spans, pools)
        self._batch.load(spans, [1])
        now = time.perf_counter()
        self.waits.append(now - self._busy_until)
        self._busy_until = now + self.step_seconds
        return self._logits[: sum(span.outputs for span in spans)]

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        if (left := self._busy_until - time.perf_counter()) > 0:
            time.sleep(left)
        return [0] * len(draws)


def host(settings: Settings) -> Iterator[Figure]:
    for length in _LENGTHS:
        device = _Device(max(length, _SEQUENCES))
        worker, executor = _decoding(device, length, settings.page_size)
        settle()
        device.step_seconds, waits = _DEVICE_SECONDS, {False: list[float](), True: list[float]()}
        for plans_ahead in [False, True] * _ROUNDS:
            waits[plans_ahead] += uvloop.run(_waits(device, worker, executor, plans_ahead))
        name = f"host, {length:,} tokens each"
        yield Figure(f"{name}: planning ahead", 1000 * statistics.median(waits[True]), "ms", at_most=1.5)
        yield Figure(f"{name}: in turn", 1000 * statistics.median(waits[False]), "ms")


def _decoding(device: _Device, length: int, page_size: int) -> tuple[Worker, Executor]:
    """A decode worker whose sequences have all come through prefill."""
    pages, executors, ids = _SEQUENCES * -(-(length + _OUTPUT_TOKENS) // page_size), {}, count(1)
    for role in ROLES:
        pool = torch.zeros(pages, 0, 2, 0, page_size, 0)
        runner = ModelRunner(cast(Program, device), cast(Kernels, device), [pool], 1, has_states=False)
        executors[role] = Executor([TokenMemory(pages, page_size)], runner)
    window, limits = length + _OUTPUT_TOKENS, Limits(max_batch=_SEQUENCES, chunk_tokens=length)
    runtime = ModelRuntime("weightless", window, 1, frozenset(), (weightless_group(Rule.ALL, page_size),), executors)
    dispatcher, workers = build_in_process(runtime, window, limits, Guards(), NoJournal(), Digests(b""), ids.__next__)
    for _ in range(_SEQUENCES):
        submission = Submission(next(ids), "tenant", (0,) * length, _OUTPUT_TOKENS, Sampling(), None)
        dispatcher.submit([submission], lambda event: None)
    rows = 0
    while rows < _SEQUENCES:
        for role, worker in workers.items():
            if step := worker.plan():
                worker.apply(step, executors[role].execute(step))
        rows = len(step.runs)
    return workers["decode"], executors["decode"]


async def _waits(device: _Device, worker: Worker, executor: Executor, plans_ahead: bool) -> list[float]:
    device.waits.clear()
    with ModelThread() as thread:
        loop = StepLoop(worker, executor, lambda: asyncio.sleep(0), plans_ahead=plans_ahead)
        stepping = asyncio.create_task(loop.run(thread))
        while len(device.waits) <= _STEPS and not stepping.done():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        async with thread.turn():  # every step has been applied by then
            stepping.cancel()
    return device.waits[1 : _STEPS + 1]
