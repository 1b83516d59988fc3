"""Chooses a worker: a dedicated one if the tenant has any, and then by load and by likely prefix cache hits."""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tenure.engine.api import ROLES, WorkerStatus
from tenure.engine.guards.admission import Admitted
from tenure.engine.guards.namespace import Namespace
from tenure.engine.kv.groups import UNLIMITED
from tenure.engine.protocol.channel import Channel
from tenure.engine.protocol.messages import Address

_REMEMBERED_PREFIXES = 200_000
_AVOID_SECONDS = 60  # how long a pair of workers is avoided after their channel broke, if there are others


class PeerStatus(Protocol):
    """A worker's latest Status message, or the worker itself if it is in this process."""

    @property
    def summary(self) -> WorkerStatus: ...

    @property
    def usable_tokens(self) -> int: ...

    @property
    def others_tokens(self) -> int: ...

    @property
    def draining(self) -> bool: ...

    @property
    def adapter_room(self) -> int: ...


class Processor(NamedTuple):
    """A kind of processor. All kinds give the same bits, but each has its own silicon and its own code to go wrong."""

    name: str | None = None
    instruction_set: str | None = None


@dataclass(eq=False)
class Peer:
    """A worker, as a dispatcher knows it."""

    address: Address
    pool: str
    tenant: str | None = None  # set if the worker is dedicated to one tenant
    processor: Processor = field(default_factory=Processor)
    channel: Channel | None = None
    status: PeerStatus | None = None  # None while the worker cannot be reached
    refused: bool = False  # the launch gate refused the worker. It has a channel only so that it can be drained.
    draining: bool = False
    tokens: int = 0  # the context tokens of the attempts that this dispatcher has placed on the worker
    last_chosen: int = 0

    @property
    def takes_work(self) -> bool:
        return self.status is not None and not (self.refused or self.draining or self.status.draining)

    @property
    def load(self) -> int:
        return self.tokens + (self.status.others_tokens if self.status else 0)


class Router:
    def __init__(self, namespace: Namespace, page_size: int) -> None:
        self.peers: Mapping[int, Peer] = {}  # by worker number. It is replaced whole, since other threads read it.
        self.dedicated: Collection[tuple[str | None, str]] = ()  # the tenants and pools that have workers of their own
        self._namespace = namespace
        self._page_size = page_size
        self._last_sent_to = OrderedDict[Hashable, int]()  # the prefill worker that last got each prefix
        self._avoided: dict[tuple[int, int], int] = {}  # seconds left, by prefill worker and decode worker
        self._clock = itertools.count(1)

    def reachable(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.status]

    def open_to(self, tenant: str | None, pool: str) -> list[Peer]:
        """A tenant with dedicated workers waits for those, and never falls back on shared ones."""
        owner = tenant if (tenant, pool) in self.dedicated else None
        return [peer for peer in self.peers.values() if peer.pool == pool and peer.tenant == owner and peer.takes_work]

    def adapter_room(self, tenant: str) -> int:
        """The pages of the smallest pool of adapters that the tenant's sequences may be sent to."""
        peers = (peer for pool in ROLES for peer in self.open_to(tenant, pool))
        return min((peer.status.adapter_room for peer in peers if peer.status), default=UNLIMITED)

    def choose_decode(self, request: Admitted) -> Peer | None:
        """Returns None unless both kinds of worker can be reached, so that no sequence holds pages while it waits."""
        prefills, decodes = self.open_to(request.tenant, "prefill"), self.open_to(request.tenant, "decode")
        connected = [decode for decode in decodes if any(self._can_send(prefill, decode) for prefill in prefills)]
        return self._least_loaded(connected or decodes, {}) if prefills and decodes else None

    def choose_prefill(self, request: Admitted, decode: Peer | None) -> Peer | None:
        """A wrong guess at the cache only costs time, because the worker's own cache compares tenant and tokens."""
        prefills = self.open_to(request.tenant, "prefill")
        if len(prefills) < 2:
            return next(iter(prefills), None)
        prefixes = dict(self._prefixes(request))
        cached = {self._last_sent_to.get(key): tokens for key, tokens in prefixes.items()}
        connected = [peer for peer in prefills if decode and self._can_send(peer, decode)]
        peer = self._least_loaded(connected or prefills, cached)
        for key in prefixes:
            self._last_sent_to[key] = peer.address.worker
            self._last_sent_to.move_to_end(key)
        while len(self._last_sent_to) > _REMEMBERED_PREFIXES:
            self._last_sent_to.popitem(last=False)
        return peer

    def avoid(self, *, prefill: int, decode: int) -> None:
        self._avoided[prefill, decode] = _AVOID_SECONDS

    def tick(self) -> None:
        self._avoided = {pair: seconds - 1 for pair, seconds in self._avoided.items() if seconds}

    def _can_send(self, prefill: Peer, decode: Peer) -> bool:
        return (prefill.address.worker, decode.address.worker) not in self._avoided

    def _least_loaded(self, peers: Sequence[Peer], cached: Mapping[int | None, int]) -> Peer:
        peer = min(peers, key=lambda peer: (peer.load - cached.get(peer.address.worker, 0), peer.last_chosen))
        peer.last_chosen = next(self._clock)
        return peer

    def _prefixes(self, request: Admitted) -> Iterator[tuple[Hashable, int]]:
        """Yields per-tenant keys (G6) for prefixes of doubling length, so that a long prompt costs few entries."""
        tokens = self._page_size
        while request.cache_salt is not None and tokens < len(request.prompt):
            digest = hash(request.prompt[:tokens])
            yield (
                self._namespace.key(request.tenant, request.cache_salt, request.adapter_digest, None, (digest,)),
                tokens,
            )
            tokens *= 2
