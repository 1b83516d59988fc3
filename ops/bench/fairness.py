"""Whether a busy engine is shared by weight, and whether a light tenant feels a heavy one's backlog."""

import asyncio
import random
import statistics
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial

from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import LoadClient, fresh_prompt, server
from tenure.ops.settings import Settings

_BACKLOG = 200
_SAMPLES = 60
_STREAMS = 32
_WARM_UP_SECONDS, _SECONDS = 15, 60


def fairness(settings: Settings) -> Iterator[Figure]:
    with server(settings) as target:
        for prompt in (64, 4000):
            yield from target.drive(partial(_beside_a_backlog, prompt), tenants=(0, 1))
        yield from target.drive(_by_weight, tenants=(1, 2))


@asynccontextmanager
async def _busy(client: LoadClient, streams: int, prompt: int = 64) -> AsyncIterator[Counter[str]]:
    """Keeps that many requests open, and counts the tokens that arrive. A refusal ends the benchmark."""
    counts = Counter[str]()

    async def keep_asking() -> None:
        while True:
            async for data in client.stream(fresh_prompt(prompt), random.randint(32, 96)):
                counts["tokens"] += data.count(b"data: {")

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_asking()) for _ in range(streams)]
        yield counts
        for task in tasks:
            task.cancel()


async def _beside_a_backlog(prompt: int, heavy: LoadClient, light: LoadClient) -> list[Figure]:
    waits = []
    async with _busy(heavy, _BACKLOG, prompt):
        for _ in range(_SAMPLES):
            await asyncio.sleep(random.uniform(0.5, 1.5))
            waits.append(await light.first_token_ms(fresh_prompt(64), 8))
    name = f"first token beside {_BACKLOG} x {prompt}"
    return [
        Figure(f"{name}, median", statistics.median(waits), "ms"),
        Figure(f"{name}, p95", statistics.quantiles(waits, n=20)[-1], "ms", at_most=1000),
    ]


async def _by_weight(one: LoadClient, three: LoadClient) -> list[Figure]:
    async with _busy(one, _STREAMS) as less, _busy(three, _STREAMS) as more:
        await asyncio.sleep(_WARM_UP_SECONDS)
        less.clear()
        more.clear()
        await asyncio.sleep(_SECONDS)
        ratio = more["tokens"] / less["tokens"]
    return [
        Figure("tokens at weight 3, to weight 1", ratio, "x"),
        Figure("off by", abs(ratio / 3 - 1) * 100, "%", at_most=10),
    ]
