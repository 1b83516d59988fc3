"""Callers that make as much work for a server as valid requests allow. Each runs until its process is ended."""

import asyncio
import itertools
import json
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import uvloop
from yarl import URL

from tenure.ops.bench.harness import fresh_prompt
from tenure.ops.file_limit import raise_file_limit

_SLOW_QUERY = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
_IDLE_CONNECTIONS = 5000


class NoisyCaller(NamedTuple):
    url: str
    key: str
    admin_url: str
    admin_key: str

    async def send(self, http: aiohttp.ClientSession, path: str, body: bytes | None = None) -> bytes:
        """A refusal is an answer like any other, since a noisy caller just goes on."""
        url, key = (self.admin_url, self.admin_key) if path.startswith("/admin") else (self.url, self.key)
        headers = {"authorization": f"Bearer {key}"}
        with suppress(aiohttp.ClientError):
            async with http.request("POST" if body else "GET", url + path, data=body, headers=headers) as reply:
                return await reply.read()
        return b""


Noise = Callable[[NoisyCaller, aiohttp.ClientSession], Awaitable[None]]


def make(noise: Noise, caller: NoisyCaller) -> None:
    async def run() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await noise(caller, http)

    raise_file_limit()
    uvloop.run(run())


async def plain_traffic(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    await _repeat(4, lambda: caller.send(http, "/v1/completions", _body(max_tokens=random.randint(16, 48))))


async def large_bodies(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    """The bulk of 4 MB is in a field that is ignored, as many small values or as few large ones."""
    fillers: list[object] = [[[]] * 1_300_000, [0] * 990_000, [{"a": "b" * 10}] * 190_000, "x" * 4_000_000]
    bodies = itertools.cycle([_body(metadata=filler) for filler in fillers])
    await _repeat(4, lambda: caller.send(http, "/v1/completions", next(bodies)))


async def many_choices(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    bias = dict.fromkeys(range(1000, 2024), 1)
    await _repeat(4, lambda: caller.send(http, "/v1/completions", _body(n=128, logit_bias=bias, max_tokens=4)))


async def receipts(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    path = f"/v1/receipts/{json.loads(await caller.send(http, '/v1/completions', _body()))['id']}"
    await _repeat(199, lambda: caller.send(http, path))


async def slow_queries(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    query = json.dumps({"query": _SLOW_QUERY, "timeout": 3}).encode()
    await _repeat(16, lambda: caller.send(http, "/admin/audit/sql", query))


async def idle_connections(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    async def hold() -> None:
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(URL(caller.url).host, URL(caller.url).port)
            await reader.read()
            writer.close()
        await asyncio.sleep(1)

    await _repeat(_IDLE_CONNECTIONS, hold)


async def cheap_requests(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    await _repeat(64, lambda: caller.send(http, "/v1/models"))


async def long_texts(caller: NoisyCaller, http: aiohttp.ClientSession) -> None:
    """These are tokenised, and never reach the model."""
    messages = [{"role": "user", "content": " ".join(map(str, fresh_prompt(4000)))}]
    body = json.dumps({"messages": messages}).encode()
    await _repeat(16, lambda: caller.send(http, "/v1/messages/count_tokens", body))


KINDS: dict[str, Noise] = {
    "4 MB bodies": large_bodies,
    "n=128 with a logit_bias": many_choices,
    "199 receipts at once": receipts,
    "16 slow SQL queries": slow_queries,
    "5,000 idle connections": idle_connections,
    "a flood of cheap requests": cheap_requests,
    "long texts to count": long_texts,
}


def _body(**fields: Any) -> bytes:
    request = {"prompt": fresh_prompt(16), "max_tokens": 1, "ignore_eos": True} | fields
    return json.dumps(request, separators=(",", ":")).encode()


async def _repeat(at_once: int, work: Callable[[], Awaitable[object]]) -> None:
    async def for_ever() -> None:
        while True:
            await work()

    await asyncio.gather(*(for_ever() for _ in range(at_once)))
