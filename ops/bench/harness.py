"""What the benchmarks share."""

import os
import random
import re
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import aiohttp
import psutil
import uvloop

from tenure.engine.audit import control
from tenure.engine.audit.records.facts import Fact, Head
from tenure.gateway.protocols.framing import CHUNKS
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.keys import Role
from tenure.ops.bench import SERVER_SETTINGS
from tenure.ops.bench.workloads import TOKEN_IDS
from tenure.ops.settings import Settings, flag
from tenure.ops.storage.opening import open_database

T = TypeVar("T")

COMMAND = (sys.executable, "-m", "tenure.ops")
WEIGHTS = 1, 1, 3  # of the tenants of a server under test
_SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}


class NoJournal:
    """For an engine whose facts are made, and not kept."""

    last_seq, head, lag_seconds, full = 0, Head(0), 0.0, False

    def append(self, fact: Fact) -> int:
        return 0


class BenchServer(NamedTuple):
    """A server under test."""

    url: str
    keys: Sequence[str]
    process: psutil.Process
    seconds_to_ready: float
    banner: str
    admin_key: str

    @property
    def admin_url(self) -> str:
        return str(re.findall(r"admin +(\S+)", self.banner)[0])

    def drive(self, scenario: Callable[..., Awaitable[T]], tenants: Sequence[int] = (0,)) -> T:
        """Runs `scenario` with a client for each of the tenants, which are indexes into WEIGHTS."""

        async def run() -> T:
            async with connected() as http:
                return await scenario(*(LoadClient(http, self.url, self.keys[tenant]) for tenant in tenants))

        return uvloop.run(run())


@contextmanager
def server(settings: Settings, *flags: str, command: Sequence[str] = (*COMMAND, "serve")) -> Iterator[BenchServer]:
    with open_database(settings, create=True) as database, control.change(database, "bench") as change:
        keys = [accounts.create_tenant(change, secrets.token_hex(4), {"weight": w}).api_key for w in WEIGHTS]
        admin_key = accounts.create_admin(change, secrets.token_hex(4), Role.OPERATOR).api_key
    shared = settings.model_dump(mode="json", include={*SERVER_SETTINGS, "generation_config"}, exclude_none=True)
    given = shared | {"data_dir": settings.data_dir, "port": 0, "admin_port": 0, "log_level": "warning"}
    arguments = [*command, *(word for name, value in given.items() for word in (flag(name), str(value))), *flags]

    start, banner = time.perf_counter(), ""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment()) as child:
        try:
            for line in child.stdout or ():
                banner += line
                if ready := re.match(r"Tenure is ready at (\S+)", line):
                    seconds = time.perf_counter() - start
                    yield BenchServer(ready[1], keys, psutil.Process(child.pid), seconds, banner, admin_key)
                    return
            raise OSError("The server under test did not start.")
        finally:
            child.terminate()


def environment() -> dict[str, str]:
    """Without the user's own settings, which could lead a benchmark into a real log."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TENURE_")}


class LoadClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, key: str) -> None:
        self._http = http
        self._url = url
        self._headers = {"authorization": f"Bearer {key}"}
        self.options: dict[str, Any] = dict(_SAMPLING)  # for every request

    async def complete(self, prompt: Sequence[int], tokens: int) -> dict[str, Any]:
        """Returns the usage."""
        async with self._post(prompt, tokens, stream=False) as reply:
            usage: dict[str, Any] = (await reply.json())["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise OSError(f"The server reports {usage} for {len(prompt)} tokens in and {tokens} out.")
        return usage

    async def chat(self, text: str, **options: float) -> dict[str, Any]:
        """Returns the usage."""
        body = {"messages": [{"role": "user", "content": text}]} | self.options | options
        async with self._http.post(f"{self._url}/v1/chat/completions", json=body, headers=self._headers) as reply:
            usage: dict[str, Any] = (await reply.json())["usage"]
        return usage

    async def embed(self, model: str, texts: Sequence[str]) -> list[str]:
        """Returns each vector in base64, which OpenAI's clients ask for."""
        body = {"model": model, "input": texts, "encoding_format": "base64"}
        async with self._http.post(f"{self._url}/v1/embeddings", json=body, headers=self._headers) as reply:
            return [one["embedding"] for one in (await reply.json())["data"]]

    async def stream(self, prompt: Sequence[int], tokens: int) -> AsyncIterator[bytes]:
        """The bytes, as they arrive, without keep-alives, which would be timed as tokens."""
        async with self._post(prompt, tokens, stream=True) as reply:
            async for data in reply.content.iter_any():
                if b'data: {"error"' in data:
                    raise OSError(f"A stream failed: {data!r}")
                if output := data.replace(CHUNKS.keep_alive, b""):
                    yield output

    async def first_token_ms(self, prompt: Sequence[int], tokens: int) -> float:
        start = time.perf_counter()
        arrivals = [time.perf_counter() async for _ in self.stream(prompt, tokens)]
        return 1000 * (arrivals[0] - start)

    def _post(
        self, prompt: Sequence[int], tokens: int, *, stream: bool
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
        return self._http.post(f"{self._url}/v1/completions", json=body | self.options, headers=self._headers)


def connected() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=900)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout, raise_for_status=True)


def fresh_prompt(tokens: int) -> list[int]:
    """Random, so that no cache helps."""
    return random.choices(TOKEN_IDS, k=tokens)
