"""A chat's next turn, when the pool holds only an eighth of the conversations and the rest have been offloaded."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.harness import LoadClient, fresh_prompt, server
from tenure.ops.settings import Settings

_HISTORY_TOKENS = 2000
_TURN_TOKENS = 40
_DROPPED_TOKENS = 4  # at the end of a turn's prompt, which many chat templates leave out of the next
_WINDOW = 2048
_POOL_TOKENS = 2 * _WINDOW  # room for two conversations, which is the least that starts without a warning
_CONVERSATIONS = 18
_TIERS = {"host memory": "--offload-memory", "disk": "--offload-disk"}


def offload(settings: Settings) -> Iterator[Figure]:
    pools = "--prefill-pool-tokens", str(_POOL_TOKENS), "--decode-pool-tokens", str(_POOL_TOKENS)
    limits = "--context-window", str(_WINDOW), "--prefix-cache-seconds", "1h"
    for tier, flag in _TIERS.items():
        with server(settings, *pools, *limits, flag, "3GB") as target:
            yield from target.drive(partial(_next_turns, tier))


async def _next_turns(tier: str, client: LoadClient) -> list[Figure]:
    """Each conversation's turn comes after all the others', so none of it is left in the pool."""

    async def first_token(prompt: list[int], *, least_cached: int) -> float:
        start = time.perf_counter()
        usage = await client.complete(prompt, 1)
        if usage["prompt_tokens_details"]["cached_tokens"] < least_cached:
            raise OSError(f"A conversation did not come back from {tier}: {usage}")
        return time.perf_counter() - start

    histories = [fresh_prompt(_HISTORY_TOKENS) for _ in range(_CONVERSATIONS)]
    colds = [await first_token(one + fresh_prompt(_DROPPED_TOKENS), least_cached=0) for one in histories]
    turns = [one + fresh_prompt(_TURN_TOKENS) for one in histories]
    warms = [await first_token(turn, least_cached=_HISTORY_TOKENS * 9 // 10) for turn in turns]
    return [
        Figure(f"first token, cold, beside {tier}", 1000 * statistics.median(colds), "ms"),
        Figure(f"next turn's first token, from {tier}", 1000 * statistics.median(warms), "ms"),
        Figure(f"sooner by, from {tier}", median_ratio(colds, warms), "x", at_least=10),
    ]
