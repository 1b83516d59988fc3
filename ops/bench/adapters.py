"""The rate of sixteen streams that each have an adapter of their own, against that of the base model."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial

import aiohttp

from tenure.gateway.tenancy.adapters.bases import read_bases
from tenure.gateway.tenancy.adapters.store import EVERYONE
from tenure.ops.bench.figure import Figure, median_ratio
from tenure.ops.bench.harness import BenchServer, LoadClient, connected, fresh_prompt, server
from tenure.ops.bench.random_files import write_random_adapter
from tenure.ops.bench.workloads import CROWD, Workload
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.opening import open_database

_RANK = 16
_ROUNDS = 7
# The second is the worst case: nearly every step reads all sixteen adapters, and uses each of their numbers once.
_WORKLOADS = {"crowd": (CROWD, 0.8), "decoding": (CROWD._replace(prompt=8, output=128), None)}


def adapters(settings: Settings) -> Iterator[Figure]:
    """Each adapter changes every linear layer of the blocks. Speculation is off, since the adapters are random."""
    names = [f"adapter-{number}" for number in range(CROWD.streams)]
    with server(settings, "--prefix-cache-seconds", "0", "--speculate", "off") as target:
        with open_database(settings, create=False) as database, database.read() as connection:
            layers = read_bases(connection)[0].layers
        if not layers:
            raise BadSettings(f"{settings.model} takes no adapters.")
        for seed, name in enumerate(names):
            write_random_adapter(layers, folder := settings.data_dir / "peft", rank=_RANK, seed=seed, only="layers")
            asyncio.run(_add(target, name, {path.name: path.read_bytes() for path in folder.iterdir()}))

        def rate(work: Workload, models: Sequence[str]) -> float:
            return target.drive(partial(_rate, work, models), tenants=[0] * work.streams)

        rate(CROWD._replace(prompt=8, output=4), names)  # loads them
        for name, (work, least) in _WORKLOADS.items():
            base, adapted = zip(*((rate(work, ()), rate(work, names)) for _ in range(_ROUNDS)), strict=True)
            yield Figure(f"{name}, the base model", statistics.median(base), "tokens/s")
            yield Figure(f"{name}, sixteen adapters", statistics.median(adapted), "tokens/s")
            yield Figure(f"{name}, ratio", median_ratio(adapted, base), "x", at_least=least)


async def _add(target: BenchServer, name: str, files: dict[str, bytes]) -> None:
    form = aiohttp.FormData()
    for filename, content in files.items():
        form.add_field("files", content, filename=filename)
    query, headers = {"tenant": EVERYONE, "name": name}, {"authorization": f"Bearer {target.admin_key}"}
    async with connected() as http:
        await http.post(f"{target.admin_url}/admin/adapters", params=query, data=form, headers=headers)


async def _rate(work: Workload, models: Sequence[str], *clients: LoadClient) -> float:
    for client, model in zip(clients, models, strict=False):
        client.options["model"] = model
    prompts, start = [fresh_prompt(work.prompt) for _ in clients], time.perf_counter()
    await asyncio.gather(*map(LoadClient.complete, clients, prompts, [work.output] * len(clients)))
    return work.counted_tokens / (time.perf_counter() - start)
