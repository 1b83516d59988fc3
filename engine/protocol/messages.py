"""Every message between a dispatcher and a worker, or between two workers.

One attempt at a sequence goes like this:

    dispatcher -> decode    Assignment
    decode -> dispatcher    Reserved, once it has pages for the whole context
    dispatcher -> prefill   Prefill
    prefill -> decode       a PageFrame for each page, and then a Seal
    decode -> dispatcher    an Output for each token

Either worker can end the attempt with Failure or Preempted, and the dispatcher with Withdraw.

A request that ends at prefill has no decode worker, and nor has a recheck. The dispatcher sends their Assignment to a
prefill worker, which answers with one Output, or with Recomputed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tenure.engine.api import Adapter, Event, Holder, Preempted, Sample, TenantPolicy, WorkerStatus
from tenure.engine.audit.records.facts import Head
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.transfer import Frame


class Address(NamedTuple):
    """Where a worker listens. A worker in the dispatcher's own process has only a number."""

    worker: int  # identifies one start of one worker, because another worker may later reuse the port
    host: str = ""
    port: int = 0


@dataclass(frozen=True, slots=True)
class Hello:
    """The first message to a worker on any channel."""

    worker: int  # the worker that the sender means to reach
    from_dispatcher: bool


@dataclass(frozen=True, slots=True)
class Ping:
    """Shows that the sender is alive, and that no message before this one was lost."""


@dataclass(frozen=True, slots=True)
class Prefill:
    assignment: Assignment
    destination: Address


@dataclass(frozen=True, slots=True)
class Withdraw:
    """This attempt is over, whether or not the worker had begun it."""

    holder: Holder
    transfer: int


@dataclass(frozen=True, slots=True)
class Tick:
    """A second has passed. A worker sends this to its own scheduler, which has no other clock."""


@dataclass(frozen=True, slots=True)
class Purge:
    """Empty the prefix cache, and evict each adapter as soon as it is not in use."""


@dataclass(frozen=True, slots=True)
class ForgetAdapters:
    """Evict each of these as soon as it is not in use."""

    adapters: tuple[Adapter, ...]


@dataclass(frozen=True, slots=True)
class Policies:
    by_tenant: Mapping[str, TenantPolicy]


@dataclass(frozen=True, slots=True)
class Drain:
    """Finish what is running, scrub every page, close the log and stop."""


@dataclass(frozen=True, slots=True)
class Reserved:
    """The decode worker has pages for the whole context, so prefill will never have to wait for it."""

    holder: Holder


Score = tuple[int, float | None, bytes]  # what a recheck compares


def score_of(sample: Sample) -> Score:
    return sample.token, sample.logprob, sample.vector


@dataclass(frozen=True, slots=True)
class Recomputed:
    """What a recheck gave, in the order in which it was first served. It may end at the first token that differs."""

    holder: Holder
    scores: tuple[Score, ...] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Disconnected:
    """A prefill worker has lost its channel to this decode worker, and with it any frames that were on their way."""

    worker: int


@dataclass(frozen=True, slots=True)
class Status:
    """A worker in another process sends this every second."""

    summary: WorkerStatus
    usable_tokens: int
    others_tokens: int  # the tokens that other dispatchers have assigned to this worker
    draining: bool
    adapter_room: int  # the pages of its pool of adapters


Order = Assignment | Withdraw | Tick | Purge | ForgetAdapters | Policies  # what a scheduler is given
Report = Event | Reserved | Preempted | Recomputed  # what a scheduler says about an attempt
Message = Hello | Ping | Head | Prefill | Drain | Disconnected | Status | Order | Report | Frame
