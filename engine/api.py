"""All that the gateway sees of the engine. Every message is plain data, except for a compiled grammar."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol, runtime_checkable

ROLES = "prefill", "decode"
ADAPTER_PAGE_RANK = 16  # a page holds this many ranks of every adaptable layer

FinishReason = Literal["stop", "length"]
Task = Literal["generate", "embed", "rerank"]  # what a model does


def roles_of(task: Task) -> tuple[str, ...]:
    """A model that generates nothing has no decode worker."""
    return ROLES if task == "generate" else ("prefill",)


class Holder(NamedTuple):
    """One attempt at one sequence of a request: the unit that holds pages."""

    request: int
    sequence: int
    attempt: int
    is_recheck: bool = False  # it computes a sequence again after that has ended, and none of its output is delivered


class State(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    TRANSFERRING = "transferring"
    DECODING = "decoding"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"


class GrammarState(Protocol):
    """One sequence's place in a grammar."""

    def advance(self, tokens: Sequence[int]) -> None: ...

    def allowed(self) -> bytes | str | None:
        """A bitmask of the allowed tokens, lowest id first, or None if all are, or a string that says why none is."""


@runtime_checkable
class Grammar(Protocol):
    """A grammar for constrained output. It is compiled for one request, and never reused for another."""

    @property
    def source(self) -> str:
        """The grammar's text, from which a worker in another process compiles it again."""

    def start(self) -> GrammarState: ...


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside the chosen token
    ignore_eos: bool = False
    score_prompt: bool = False  # report log-probabilities for the prompt too
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: Grammar | None = None
    speculate: bool = True  # it changes no bit of the output, but only when tokens arrive


class Adapter(NamedTuple):
    """A LoRA adapter as the engine knows it: by its owner and its content, and never by its name."""

    tenant: str | None  # its owner, or None if it is offered to all
    pseudonym: str | None  # of its owner, as the log has it
    digest: str
    rank: int  # the highest of any of its layers


def pages_for(rank: int) -> int:
    return -(-rank // ADAPTER_PAGE_RANK)


# Returns an adapter's stored bytes, or raises LookupError if it has been removed. It blocks, so it runs on a thread.
AdapterSource = Callable[[Adapter], bytes]


@dataclass(frozen=True, slots=True)
class Submission:
    """One sequence: one choice for one prompt."""

    request: int
    tenant: str
    prompt: tuple[int, ...]
    max_tokens: int | None
    sampling: Sampling
    cache_salt: str | None = None  # None keeps the request away from the prefix cache
    sequence: int = 0
    choice: int = 0
    adapter: Adapter | None = None
    second_text: int | None = None  # for a reranker: the position at which the tokens of the second type begin


class Sample(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    prompt: tuple["Sample", ...] = ()  # the prompt's scores from its second token on, sent with the first output
    vector: bytes = b""  # little-endian float32: the prompt's embedding, or a reranker's one score


@dataclass(frozen=True, slots=True)
class Progress:
    holder: Holder
    state: State
    cached_tokens: int = 0  # prefix cache hits, reported when prefill begins and again when decode begins


@dataclass(slots=True)  # not frozen: one is built for each token, and a frozen one takes three times as long
class Output:
    holder: Holder
    tenant: str
    index: int  # how many tokens of the sequence came before
    sample: Sample
    finish: FinishReason | None
    evidence: int  # the seq of the log record that must be durable before this token may be delivered (A3)


@dataclass(frozen=True, slots=True)
class Failure:
    holder: Holder
    code: str
    detail: str  # for the operator. It names pages and counts, never content.
    guard: str | None = None


@dataclass(frozen=True, slots=True)
class Preempted:
    """A worker has given up an attempt's pages. The dispatcher starts another, so the gateway never sees this."""

    holder: Holder


Event = Progress | Output | Failure


class Rechecked(NamedTuple):
    """What came of computing one sequence again."""

    sequence: int
    result: Literal["matched", "differed", "skipped"]
    worker: str | None = None
    token: int | None = None  # the index of the first output token that differed
    failure: Failure | None = None  # set if that is why it was skipped


class Rejected(Exception):
    """The request can never be served as it stands."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Overloaded(Exception):
    """The request could be served, but not now."""


class TenantPolicy(NamedTuple):
    """The part of a tenant's settings that the workers enforce."""

    weight: float = 1.0
    cache_tokens: int | None = None  # the most that the tenant may leave in the prefix cache
    kv_tokens: int | None = None  # the most that its running sequences may hold in a decode pool, in whole pages
    speculation: bool = True
    is_suspended: bool = False  # or erased, so none of its adapters may stay in memory


class TierStatus(NamedTuple):
    """A prefill worker's part of an offload tier."""

    size_bytes: int  # of the whole tier, which the models of one process share
    used_bytes: int
    cache_groups: dict[str, dict[str, int]]  # the number of pages in each state
    pages: dict[str, int]  # since the worker started, by what became of them


class WorkerStatus(NamedTuple):
    name: str
    pool: str
    page_size: int
    pages: dict[str, int]  # the number of pages in each state, in the pool of the model's first cache group
    runs: list[tuple[str, str | None, int]]  # a map of that pool, as runs of (state, tenant, page count)
    cache_groups: dict[str, dict[str, int]]  # like `pages`, for each cache group by its name
    log_lag: float = 0  # the age in seconds of the oldest uncommitted record, if the worker has its own chain
    drafted: int = 0  # tokens since the worker started, for all tenants together
    drafts_kept: int = 0
    model: str | None = None  # set if the server has several
    pool_bytes: int = 0  # of all cache groups
    tiers: Mapping[str, TierStatus] = {}  # by the name of their pool: host or disk


class Engine(Protocol):
    @property
    def window(self) -> int:
        """The most tokens, prompt and output together, that the launch gate found room for."""

    def submit(
        self,
        submissions: Sequence[Submission],
        notify: Callable[[Event], None],
        on_recheck: Callable[[Rechecked], None] | None = None,
    ) -> bool:
        """Admits all of a request's sequences, or raises. Returns False if they ask for nothing to be computed.

        Each sequence's events end with a finish or a failure. With `on_recheck`, each sequence that had any output
        and did not fail is later computed again. Neither callback may call the engine.
        """

    def cancel(self, request: int, sequence: int) -> None:
        """Aborts the sequence. Does nothing if it has already ended."""

    def interrupt(self, code: str, detail: str, tenants: frozenset[str] | None = None) -> None:
        """Fails the requests of `tenants`, or every request if `tenants` is None, and drops their rechecks."""

    def set_policies(self, policies: Mapping[str, TenantPolicy]) -> None: ...

    def purge(self) -> None:
        """Evicts every cached page that is not in use, in every tier, and every adapter as soon as it is idle."""

    def forget_adapters(self, adapters: Collection[Adapter]) -> None:
        """Has every worker scrub these adapters' pages, as soon as the sequences that already use them have ended."""

    def obstacle(self) -> str | None:
        """Returns why a request that fills the context window could not be served now, or None if it could."""

    def workers(self) -> list[WorkerStatus]: ...
