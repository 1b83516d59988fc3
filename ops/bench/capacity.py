"""What everything but the model can carry, and what the server costs to keep."""

import asyncio
import re
import statistics
import sys
import time
from collections.abc import Iterator

from tenure.engine.models.files import ModelFiles
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import BenchServer, LoadClient, fresh_prompt, server
from tenure.ops.settings import Settings

_STREAMS = 256
_IDLE_SECONDS = 65  # long enough to take in a round of the canaries


def gateway(settings: Settings) -> Iterator[Figure]:
    """On the weightless model. The client shares the machine."""
    command = [sys.executable, "-m", "tenure.ops.commands.weightless_server"]
    with server(settings, "--decode-pool-tokens", "262144", command=command) as target:
        seconds = target.drive(lambda client: _short_requests(client, 4000, 32, 8))
        yield Figure("short requests (32 tokens in, 8 out)", 4000 / seconds, "a second", at_least=200)
        rate = statistics.median(target.drive(_streams) for _ in range(3))
        yield Figure(f"tokens over {_STREAMS} streams", rate, "a second", at_least=15_000)


def footprint(settings: Settings) -> Iterator[Figure]:
    weights = sum(file.stat().st_size for file in ModelFiles.locate(settings.model, settings.revision).weight_files())
    with server(settings) as target:
        yield Figure("ready after", target.seconds_to_ready, "s", at_most=10)
        pools = 1e6 * sum(map(int, re.findall(r"(\d+) MB\)", target.banner)))
        resident = []
        for count in (2000, 10_000):  # the first are the warm-up
            target.drive(lambda client, n=count: _short_requests(client, n, 6, 2))
            resident.append(sum(each.memory_info().rss for each in (target.process, *target.process.children())))
        beyond = resident[1] - weights - pools
        yield Figure("resident memory beyond weights and pools", beyond / 1e6, "MB", at_most=700)
        yield Figure("growth over 10,000 requests", (resident[1] - resident[0]) / 1e6, "MB")
        yield Figure("idle", _idle_share(target), "% of a core", at_most=2)


async def _short_requests(client: LoadClient, count: int, prompt: int, output: int) -> float:
    remaining = iter(range(count))

    async def keep_asking() -> None:
        for _ in remaining:
            await client.complete(fresh_prompt(prompt), output)

    start = time.perf_counter()
    await asyncio.gather(*(keep_asking() for _ in range(64)))
    return time.perf_counter() - start


async def _streams(client: LoadClient) -> float:
    async def count_chunks() -> int:
        return b"".join([data async for data in client.stream(fresh_prompt(32), 500)]).count(b"data: {")

    start = time.perf_counter()
    return sum(await asyncio.gather(*(count_chunks() for _ in range(_STREAMS)))) / (time.perf_counter() - start)


def _idle_share(target: BenchServer) -> float:
    time.sleep(3)
    processes = target.process, *target.process.children()
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(_IDLE_SECONDS)
    return 100 * (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / _IDLE_SECONDS
