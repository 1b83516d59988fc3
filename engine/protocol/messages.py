"""Every message between a dispatcher and a worker, or between two workers.

One attempt at a sequence goes like this:

    dispatcher -> decode    Assignment
    decode -> dispatcher    Reserved, once it has pages for the whole context
    dispatcher -> prefill   Prefill
    prefill -> decode       a PageFrame for each page, and then a Seal
    decode -> dispatcher    an Output for each token

Either worker can end the attempt with Failure, decode also with Preempted, and the dispatcher with Withdraw.

A request that ends at prefill has no decode worker, and nor has a recheck. The dispatcher sends their Assignment to a
prefill worker, which answers with one Output, or with Recomputed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from tenure.engine.api import Event, Holder, TenantPolicy, WorkerStatus
from tenure.engine.audit.records.facts import Head
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.transfer import Frame


class Address(NamedTuple):
    """Where a worker listens. A worker in the dispatcher's own process has only a number."""

    worker: int  # identifies one start of one worker, because another worker may later reuse the port
    host: str = ""
    port: int = 0


class Hello(Struct, frozen=True):
    """The first message to a worker on any channel."""

    worker: int  # the worker that the sender means to reach
    from_dispatcher: bool


class Ping(Struct, frozen=True):
    """Shows that the sender is alive, and that no message before this one was lost."""


class Prefill(Struct, frozen=True):
    assignment: Assignment
    destination: Address


class Withdraw(Struct, frozen=True):
    """This attempt is over, whether or not the worker had begun it."""

    holder: Holder
    transfer: int


class Tick(Struct, frozen=True):
    """A second has passed. A worker sends this to its own scheduler, which has no other clock."""


class Purge(Struct, frozen=True):
    """Empty the prefix cache."""


class Policies(Struct, frozen=True):
    by_tenant: Mapping[str, TenantPolicy]


class Drain(Struct, frozen=True):
    """Finish what is running, scrub every page, close the log and stop."""


class Reserved(Struct, frozen=True):
    """The decode worker has pages for the whole context, so prefill will never have to wait for it."""

    holder: Holder


class Preempted(Struct, frozen=True):
    holder: Holder


Score = tuple[int, float | None]  # a token and its log-probability


@dataclass(frozen=True, slots=True)
class Recomputed:
    """What a recheck gave, in the order in which it was first served. It may end at the first token that differs."""

    holder: Holder
    scores: tuple[Score, ...] = field(repr=False)  # a Struct could not keep these out of its repr (A5)


class Disconnected(Struct, frozen=True):
    """A prefill worker has lost its channel to this decode worker, and with it any frames that were on their way."""

    worker: int


class Status(Struct, frozen=True):
    """A worker in another process sends this every second."""

    summary: WorkerStatus
    usable_tokens: int
    others_tokens: int  # the tokens that other dispatchers have assigned to this worker
    draining: bool


Order = Assignment | Withdraw | Tick | Purge | Policies  # what a scheduler is given
Report = Event | Reserved | Preempted | Recomputed  # what a scheduler says about an attempt
Message = Hello | Ping | Head | Prefill | Drain | Disconnected | Status | Order | Report | Frame
