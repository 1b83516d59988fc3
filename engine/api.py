"""All that the gateway sees of the engine. Every message is plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from tenure.engine.audit.facts import Holder
from tenure.engine.lifecycle import State

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside the chosen token
    ignore_eos: bool = False


@dataclass(frozen=True, slots=True)
class Submission:
    request: int
    tenant: str
    prompt: tuple[int, ...]
    max_tokens: int | None
    sampling: Sampling
    cache_salt: str | None = None  # None keeps the request away from the prefix cache


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Progress:
    holder: Holder
    state: State
    cached_tokens: int = 0  # as prefill begins


@dataclass(frozen=True, slots=True)
class Output:
    holder: Holder
    tenant: str
    index: int  # how many tokens of the sequence came before
    sample: Sample
    finish: FinishReason | None
    evidence: int  # the log record that must be durable before this may leave (A3)


@dataclass(frozen=True, slots=True)
class Failure:
    holder: Holder
    code: str
    detail: str  # for the operator. It names pages and counts, never content.
    guard: str | None = None


Event = Progress | Output | Failure


class Rejected(Exception):
    """The request can never be served as it stands."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Overloaded(Exception):
    """The request could be served, but not now."""


class WorkerStatus(NamedTuple):
    name: str
    pool: str
    page_size: int
    pages: dict[str, int]  # by state


class Events(Protocol):
    async def get(self) -> Event: ...


class Engine(Protocol):
    @property
    def window(self) -> int:
        """The most tokens, prompt and output together, that the launch gate found room for."""

    def submit(self, submission: Submission) -> Events | None:
        """Admits the request or raises. Events end with a finish or a failure; None means no work is due."""

    def cancel(self, request: int) -> None:
        """Harmless if the request has already ended."""

    def interrupt(self, code: str, detail: str) -> None:
        """Ends every request with a failure."""

    def purge(self, tenants: frozenset[str] | None) -> None:
        """Evicts these tenants' cached pages, or everyone's."""

    def obstacle(self) -> str | None:
        """Why a full window could not be served now, if so."""

    def workers(self) -> list[WorkerStatus]: ...
