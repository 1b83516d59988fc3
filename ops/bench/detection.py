"""How soon rechecks throw the kill switch for a fault that every guard and the log miss, under the load of `crowd`."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress

import aiohttp
import uvloop

from tenure.engine.assembly import ModelRuntime
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import fresh_prompt
from tenure.ops.bench.in_process import serving
from tenure.ops.bench.workloads import CROWD
from tenure.ops.drill.unseen import BadCell, NeighbourReader
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings

_TRIALS = 3
_LONGEST_SECONDS = 1800
_Fault = type[NeighbourReader | BadCell]
_FAULTS: dict[str, _Fault] = {"neighbouring page": NeighbourReader, "flipped bit": BadCell}


def detection(settings: Settings) -> Iterator[Figure]:
    loaded = load(settings)
    for name, kind in _FAULTS.items():
        fresh = (settings.model_copy(update={"data_dir": settings.data_dir / f"{name} {n}"}) for n in range(_TRIALS))
        trials = [uvloop.run(_trial(own, loaded, kind)) for own in fresh]
        seconds, answered = zip(*trials, strict=True)
        yield Figure(f"{name}, caught after", statistics.median(seconds), "s")
        yield Figure(f"{name}, at the latest", max(seconds), "s")
        yield Figure(f"{name}, responses until then", statistics.median(answered), "responses")


async def _trial(settings: Settings, loaded: Loaded[ModelRuntime], kind: _Fault) -> tuple[float, int]:
    """Returns the seconds until the kill switch was thrown, and how many responses were completed meanwhile."""
    executor, answered = loaded.runtime.executors["decode"], 0
    sound = executor.runner, executor.memories[0]
    async with serving(settings, loaded) as (service, client):

        async def keep_asking() -> None:
            nonlocal answered
            with suppress(aiohttp.ClientResponseError):  # the kill switch ends it
                while True:
                    await client.complete(fresh_prompt(CROWD.prompt), CROWD.output)
                    answered += 1

        kind(loaded.runtime)
        start = time.perf_counter()
        async with asyncio.timeout(_LONGEST_SECONDS):
            await asyncio.gather(*(keep_asking() for _ in range(CROWD.streams)))
        seconds = time.perf_counter() - start
        if "rechecked" not in (service.models.find().switch.reason or ""):
            raise OSError("Requests failed, but not because of a recheck.")
    executor.runner, executor.memories[0] = sound
    return seconds, answered
