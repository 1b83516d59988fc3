"""The kinds of note that a server or a worker writes in its own chain. actions.py has those of the control chain."""

from collections.abc import Sequence
from typing import NamedTuple

from tenure.engine.audit.records.stored import Stored


class Alive(Stored, frozen=True):
    """A heartbeat, which keeps an idle chain of a cluster from being fenced off."""


class WorkerStopped(Stored, frozen=True):
    worker: str


class ChainFenced(Stored, frozen=True):
    kind = "fenced"


class RanksFailed(Stored, frozen=True):
    cause: str | None
    digests: Sequence[str]


class RefusalCount(Stored, frozen=True):
    kind = "refusals"
    tenant: str
    code: str
    count: int
    since: int


class AdapterRequested(Stored, frozen=True):
    """The adapter that the request's `model` named."""

    digest: str
    tenant: str | None  # its owner, or None if it is offered to all


class RequestFailed(Stored, frozen=True):
    guard: str | None
    detail: str


class GuardTrip(RequestFailed, frozen=True):
    kind = "guard_tripped"


class OutputWithheld(Stored, frozen=True):
    """A request was logged as completed, and then its last output could not be sent."""


class SealedBinding(Stored, frozen=True):
    kind = "binding"
    sealed: str


class UsedSoFar(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class RunningUsage(Stored, frozen=True, omit_defaults=False):
    """The totals of the streams that have advanced, by which they can still be charged if their server dies."""

    requests: dict[int, UsedSoFar]


class CanaryUnanswered(Stored, frozen=True):
    tenant: str
    reason: str


class RecheckMatched(Stored, frozen=True):
    worker: str | None


class RecheckDiffered(Stored, frozen=True):
    request_id: str
    chain: int
    sequence: int
    token_index: int | None
    worker: str | None
    fingerprint: str | None = None


class CanaryMismatched(Stored, frozen=True):
    request_id: str
    chain: int
    fingerprint: str | None = None
    baseline_chain: int | None = None  # the boot that gave the baseline, if that may have been the wrong answer
