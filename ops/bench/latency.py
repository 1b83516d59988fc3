"""What a chat feels: the next turn's first token, and pauses while someone else's long prompt is read."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Iterator

from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.harness import LoadClient, fresh_prompt, server
from tenure.ops.settings import Settings

_ROUNDS = 3
_DROPPED_TOKENS = 4  # at the end of a turn's prompt, which many chat templates leave out of the next


def latency(settings: Settings) -> Iterator[Figure]:
    with server(settings) as target:
        yield from target.drive(_next_turn, tenants=(0, 1))
        yield from target.drive(_pauses, tenants=(0, 1))


async def _next_turn(ours: LoadClient, theirs: LoadClient) -> list[Figure]:
    async def first_token(client: LoadClient, prompt: list[int], *, cached: bool) -> float:
        start = time.perf_counter()
        usage = await client.complete(prompt, 1)
        if bool(usage["prompt_tokens_details"]["cached_tokens"]) != cached:
            raise OSError(f"The cache did not behave as it should: {usage}")
        return time.perf_counter() - start

    colds, warms, others = list[float](), list[float](), list[float]()
    for _ in range(_ROUNDS):
        history = fresh_prompt(2000)
        await ours.complete(history + fresh_prompt(_DROPPED_TOKENS), 1)
        turn = history + fresh_prompt(40)
        warms.append(await first_token(ours, turn, cached=True))
        others.append(await first_token(theirs, turn, cached=False))
        colds.append(await first_token(ours, fresh_prompt(len(turn)), cached=False))
    return [
        Figure("first token, 2,040 tokens cold", 1000 * statistics.median(colds), "ms"),
        Figure("first token, after 2,000 of them", 1000 * statistics.median(warms), "ms"),
        Figure("sooner by", median_ratio(colds, warms), "x", at_least=10),
        Figure("another tenant's same prompt, to cold", median_ratio(others, colds), "x"),
    ]


async def _pauses(chatting: LoadClient, reading: LoadClient) -> list[Figure]:
    arrivals: list[list[float]] = [[] for _ in range(4)]
    chatting.options["speculate"] = False  # drafts could end these streams too soon

    async def listen(times: list[float]) -> None:
        async for _ in chatting.stream(fresh_prompt(32), 4000):
            times.append(time.perf_counter())

    streams = [asyncio.create_task(listen(times)) for times in arrivals]
    await asyncio.sleep(1)
    for _ in range(_ROUNDS):
        await reading.complete(fresh_prompt(4096), 1)
    for stream, times in zip(streams, arrivals, strict=True):
        if stream.done():
            stream.result()
            raise OSError("A stream ended before the long prompts did.")
        stream.cancel()
        times.append(time.perf_counter())
    longest = max(later - earlier for times in arrivals for earlier, later in itertools.pairwise(times))
    return [Figure("longest pause beside a 4,096-token prompt", 1000 * longest, "ms", at_most=250)]
