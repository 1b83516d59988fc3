"""Empties a worker's tiers when it stops."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from tenure.engine.offload.tier_cache import TierCache

_PATIENCE_SECONDS = 4


async def close_tiers(caches: Sequence[TierCache]) -> None:
    """A disk that hangs, or refuses to delete, must not keep the log open. What is left on it is logged as lost."""
    for cache in caches:
        cache.drop(cache.pages.values())
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not all(cache.is_empty for cache in caches):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    for cache in caches:
        if not cache.is_empty:
            cache.tier.store.close()
            for pool in cache.pools:
                pool.log_lost()
