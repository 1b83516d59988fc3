"""HTTP requests to the server under test."""

import asyncio
import json
from collections.abc import Awaitable
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import aiohttp

from tenure.ops.check.findings import CheckFailed

Json = dict[str, Any]
T = TypeVar("T")


class HttpError(CheckFailed):
    def __init__(self, request: str, status: int, message: str) -> None:
        super().__init__(f"{request} got HTTP {status}: {message[:300]}")
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server objects to the request's body, and not to its key or its rate."""
        return self.status in (400, 413, 422)


class HttpResponse(NamedTuple):
    request: str
    status: int
    text: str
    seconds: float

    def json(self) -> Json:
        """Raises HttpError unless the response is a JSON object with status 200."""
        try:
            body = json.loads(self.text)
        except ValueError:
            body = None
        if self.status == 200 and isinstance(body, dict):
            return body
        message = lookup(body, "error", "message") or lookup(body, "message") or lookup(body, "detail")
        raise HttpError(self.request, self.status, str(message or "it is not an answer in OpenAI's format"))


class Client:
    """Calls the server with one API key, or with none."""

    def __init__(self, http: aiohttp.ClientSession, url: str, *, key: str | None) -> None:
        self._http = http
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.key = (key or "").strip()

    async def call(self, path: str, body: Json | None = None) -> HttpResponse:
        method, url, start = "GET" if body is None else "POST", self.url + path, perf_counter()
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            async with self._http.request(method, url, json=body, headers=headers, allow_redirects=False) as reply:
                text = await reply.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise CheckFailed(f"{method} {url} failed: {str(error) or 'no answer in time'}") from error
        return HttpResponse(f"{method} {path}", reply.status, text, perf_counter() - start)


def lookup(document: Any, *path: str | int) -> Any:
    """Returns the value at a path in a JSON document, or None if there is none."""
    try:
        for step in path:
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document


async def together(*requests: Awaitable[T]) -> list[T]:
    """Runs requests concurrently. All of them end before an error is raised, so that none disturbs the next check."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
