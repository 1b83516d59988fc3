"""What one caller can do to the others: to a quiet tenant, to the kill switch, and to the cost of planning a step."""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from tenure.engine.api import Sampling, Submission
from tenure.engine.assembly import Guards, Limits, build_in_process
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Rule
from tenure.ops.bench import noise
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import BenchServer, LoadClient, NoJournal, connected, fresh_prompt, server
from tenure.ops.loading.weightless import weightless_group, weightless_runtime
from tenure.ops.settings import Settings

_SAMPLES = 100
_WARM_UP_SECONDS = 4
_BATCH = 256


def neighbours(settings: Settings) -> Iterator[Figure]:
    with server(settings) as target:
        with _beside(noise.plain_traffic, target):
            plain, _ = target.drive(partial(_measure, target))
        yield Figure("first token beside plain traffic, p95", plain, "ms")
        switches = []
        for name, kind in noise.KINDS.items():
            with _beside(kind, target):
                wait, switch = target.drive(partial(_measure, target))
            switches.append(switch)
            yield Figure(f"  beside {name}", wait / plain, "x", at_most=2)
        yield Figure("the kill switch beside any of them, at worst", max(switches), "ms", at_most=1000)
    in_turns = zip(_planning_seconds(1, _BATCH), _planning_seconds(2000, 10_000 + _BATCH), strict=True)
    alone, crowded = map(statistics.mean, zip(*list(in_turns)[200:], strict=True))
    yield Figure("planning for one tenant with a full batch", 1000 * alone, "ms")
    yield Figure("  for 2,000 tenants with 10,000 waiting", crowded / alone, "x", at_most=2)


@contextmanager
def _beside(kind: noise.Noise, target: BenchServer) -> Iterator[None]:
    """The noise has a process of its own, so that making it does not delay the client that measures."""
    caller = noise.NoisyCaller(target.url, target.keys[1], target.admin_url, target.admin_key)
    process = multiprocessing.get_context("spawn").Process(target=noise.make, args=(kind, caller))
    process.start()
    try:
        time.sleep(_WARM_UP_SECONDS)
        yield
        if not process.is_alive():
            raise OSError(f"The caller {kind.__name__} stopped before the measurement was over.")
    finally:
        process.kill()
        process.join()


async def _measure(target: BenchServer, quiet: LoadClient) -> tuple[float, float]:
    """In milliseconds: the quiet tenant's p95 to its first token, and the time from the kill switch to a refusal."""
    waits = []
    for _ in range(_SAMPLES):
        await asyncio.sleep(random.uniform(0, 0.2))
        waits.append(await quiet.first_token_ms(fresh_prompt(16), 1))

    operator = {"authorization": f"Bearer {target.admin_key}"}
    async with connected() as http:
        start = time.perf_counter()
        await http.post(f"{target.admin_url}/admin/models/disable", headers=operator)
        if (await http.get(f"{target.url}/ready", raise_for_status=False)).ok:
            raise OSError("The server still serves after the kill switch.")
        switch = time.perf_counter() - start
        await http.post(f"{target.admin_url}/admin/models/enable", headers=operator)
    return statistics.quantiles(waits, n=20)[-1], 1000 * switch


def _planning_seconds(tenants: int, requests: int) -> Iterator[float]:
    """For each step of both workers, on the weightless model. New requests take the places of those that end."""
    pages = {"prefill": [1024], "decode": [8 * _BATCH]}
    runtime, ids = weightless_runtime([weightless_group(Rule.ALL, 32)], pages, 8192, 49_152), count(1)
    limits, journal = Limits(max_requests=requests, max_batch=_BATCH), NoJournal()
    dispatcher, workers = build_in_process(runtime, 8192, limits, Guards(), journal, Digests(b""), ids.__next__)
    for _ in range(600):
        for _ in range(requests - len(dispatcher)):
            prompt, tenant = tuple(fresh_prompt(32)), f"tenant {random.randrange(tenants)}"
            submission = Submission(next(ids), tenant, prompt, random.randint(100, 200), Sampling(), None)
            dispatcher.submit([submission], lambda event: None)
        seconds = 0.0
        for pool, worker in workers.items():
            worker.read_inbox()
            start = time.perf_counter()
            step = worker.plan()
            seconds += time.perf_counter() - start
            if step:
                worker.apply(step, runtime.executors[pool].execute(step))
        yield seconds
