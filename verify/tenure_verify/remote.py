"""The only module that uses the network. `watch` asks a server and its witnesses through it, and trusts neither."""

import hashlib
import http.client
import queue
import threading
import urllib.parse
import urllib.request
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from .entries import Hash
from .excerpts import Excerpt

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_MOST_BYTES = 1 << 28


class Unanswered(Exception):
    """No usable answer came. That proves nothing against the log."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Consistency(msgspec.Struct):
    hashes: list[Hash]


class OwnEntries(msgspec.Struct):
    tenant: str
    excerpt: Excerpt


@dataclass(frozen=True)
class WatchedServer:
    url: str
    api_key: str | None = field(repr=False)

    def checkpoint(self) -> str:
        return _get(f"{self.url}/v1/log/checkpoint")

    def consistency(self, *, old_size: int, size: int) -> list[bytes]:
        if old_size in (0, size):
            return []
        return self._json(_Consistency, "consistency", {"from": old_size, "to": size}).hashes

    def entries(self, leaves: range, *, size: int, period: range) -> OwnEntries:
        times = {"since": period.start, "until": period.stop} if period else {}
        return self._json(OwnEntries, "entries", {"size": size, "from": leaves.start, "to": leaves.stop, **times})

    def _json(self, kind: type[T], route: str, query: dict[str, int]) -> T:
        url = f"{self.url}/v1/log/{route}?{urllib.parse.urlencode(query)}"
        try:
            return msgspec.json.decode(_get(url, self.api_key), type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise Unanswered(f"The answer of {url} cannot be read: {error}.") from error


def witnessed_checkpoint(url: str, *, origin: str) -> str:
    """The latest that a witness has cosigned, from the monitoring endpoint of c2sp.org/tlog-witness."""
    return _get(f"{url}/{hashlib.sha256(origin.encode()).hexdigest()}/checkpoint")


def _get(url: str, api_key: str | None = None) -> str:
    """It waits for another thread, since a socket's timeout lets a server that trickles stall it for ever."""
    answers = queue.SimpleQueue[str | Unanswered]()
    threading.Thread(target=lambda: answers.put(_answer(url, api_key)), daemon=True).start()
    try:
        answer = answers.get(timeout=_TIMEOUT_SECONDS)
    except queue.Empty:
        answer = Unanswered(f"{url} gave no whole answer in {_TIMEOUT_SECONDS} seconds.")
    if isinstance(answer, Unanswered):
        raise answer
    return answer


def _answer(url: str, api_key: str | None) -> str | Unanswered:
    """It follows no redirect, so a server cannot send it, or the key, anywhere else."""
    opener = urllib.request.OpenerDirector()
    for handler in (urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
        opener.add_handler(handler)
    headers = {"User-Agent": "tenure-verify"} | ({"Authorization": f"Bearer {api_key.strip()}"} if api_key else {})
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS) as response:
            text: str = response.read(_MOST_BYTES).decode()
    except (OSError, ValueError, http.client.HTTPException) as error:
        return Unanswered(f"{url} gave no answer: {getattr(error, 'reason', error)}.")
    if response.status != http.HTTPStatus.OK:
        return Unanswered(f"{url} answered with HTTP {response.status}: {text[:200].strip()}", response.status)
    return text
