"""What the log can say. Each kind of fact is a table, and its fields are the columns.

These shapes and codes are the stored format, and are hashed as they stand: docs/audit-log.md says
how to change them. No field may hold a prompt, an output, a token id or an unkeyed digest (A5).
"""

import json
from enum import IntEnum, StrEnum
from typing import Any, ClassVar, NamedTuple, Protocol

MAX_RUN_PAGES = 256
TIERS = "host", "disk"  # the pools to which cached pages are offloaded
ADAPTER_GROUP = "adapters"  # the cache group under which adapters' pages are logged and shown


class Head(NamedTuple):
    """The last record of a chain, and the hash of everything up to it."""

    chain: int
    seq: int = 0
    hash: str = "0" * 64


class Rule(StrEnum):
    """What a step may read of a cache group. It must also read all of that."""

    ALL = "all"  # every position up to its own
    WINDOW = "window"  # a fixed number of positions, which end with its own
    WHOLE = "whole"  # every position of the prompt, later ones too, so that one step must write them all
    STATE = "state"  # one slot, which sums up all the positions before its own
    ADAPTER = "adapter"  # all the pages of its request's adapter, in order. Each has one slot, which no step writes.


class Kind(IntEnum):
    ALLOCATE = 1
    WRITE = 2
    READ = 3
    SHARE = 4
    UNSHARE = 5
    COPY = 6
    SEND = 7
    RECEIVE = 8
    RELEASE = 9
    SCRUB = 10
    QUARANTINE = 11
    LOST = 12
    OPEN = 13  # from now on, steps write these slots in order, and each reads what the pool's rule demands
    CUT = 14  # an OPEN stopped after `slot_count` slots, short of the page's end
    DISCARD = 15  # these slots hold drafted tokens that were rejected, and were not written again
    RELEASE_SOME = 16  # unlike after a RELEASE, the holder goes on with other pages of the pool
    UNSHARE_SOME = 17


class PageFact(NamedTuple):
    """An event on `slot_count` slots of `page_count` neighbouring pages, from `first_slot` of `page`.

    The position of a state is the last one that it sums up. The state from which a sequence starts has none.

    The position of an adapter's page is its index in the adapter, and a WRITE or READ counts its slots up to the
    adapter's end. A WRITE has the adapter's digest, and its owner's pseudonym as `source_digest`. A READ has the
    digest that the worker meant to use, and the step's first position as `source`. It holds for later steps too.
    """

    kind: int
    worker: int  # the pool, as its PoolFact numbers it
    request: int
    sequence: int
    attempt: int
    step: int
    page: int
    page_count: int
    generation: int
    first_slot: int
    slot_count: int
    position: int | None = None  # the first slot's position in the holder's sequence
    transfer: int | None = None  # SEND and RECEIVE. In a tier, also ALLOCATE: the transfer that will fill the pages.
    source: int | None = None  # RECEIVE: the position that was sent. COPY: the source page. CUT: the OPEN's seq.
    digest: str | None = None  # SHARE: the keyed digest of the sharer's tokens, to the run's end
    source_digest: str | None = None  # SHARE: the same for the tokens that the pages were written from

    @property
    def is_recheck(self) -> bool:
        return is_recheck(self.attempt)


def logged_attempt(attempt: int, *, is_recheck: bool) -> int:
    """The stored format has one column for both. It numbers a recheck's attempts from -1 down."""
    return -1 - attempt if is_recheck else attempt


def is_recheck(logged_attempt: int) -> bool:
    return logged_attempt < 0


class PoolFact(NamedTuple):
    """A worker has a new pool. The next record is a note that says which cache group the pool holds."""

    worker: int  # the pool's number, which no other pool of the chain group has
    name: str  # of the worker
    pool: str  # what the pool is for, which is prefill, decode, or one of TIERS
    pages: int
    page_size: int
    fingerprint: str
    tenant: str | None = None  # set if the worker is dedicated to one tenant


class RequestFact(NamedTuple):
    request: int
    request_id: str
    started: int
    tenant: str
    key_id: str
    user_digest: str | None
    trace_id: str | None
    model: str
    prompt_tokens: int | None
    sequences: str | None = None  # if there are several sequences: a JSON list of their prompts' lengths
    reserved_tokens: int = 0  # reserved against the tenant's limits at admission


class DeliveryFact(NamedTuple):
    """Output that the request `producer` generated began to go to the socket of `request`."""

    request: int
    producer: int
    sequence: int
    attempt: int


class Outcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    REJECTED = "rejected"
    FAILED = "failed"
    LOST = "lost"


class OutcomeFact(NamedTuple):
    request: int
    outcome: str
    code: str | None
    generated_tokens: int | None
    delivered_tokens: int | None  # None if a crash left the count unknown, so some may have been delivered
    charged_prompt_tokens: int = 0  # the tokens of the prompts that the engine began to read
    cached_tokens: int = 0  # how many of the charged tokens came from the prefix cache


class AfterFact(NamedTuple):
    """What follows in this chain happened after record `through` of chain `other`, which was durable by then."""

    other: int
    through: int


class Note(NamedTuple):
    """Anything rare: a start or stop, an admin action, a tripped guard, a count of refusals."""

    kind: str
    actor: str | None
    request: int | None
    detail: str  # the fields of a type from notes.py or actions.py, as JSON


Fact = PageFact | PoolFact | RequestFact | DeliveryFact | OutcomeFact | AfterFact | Note


class Record(NamedTuple):
    seq: int
    time: int  # milliseconds since 1970, for people. Order comes from `seq`.
    fact: Fact


class Journal(Protocol):
    @property
    def last_seq(self) -> int: ...

    def append(self, fact: Fact) -> int:
        """Returns the record's sequence number."""


class DurableJournal(Journal, Protocol):
    """A journal that says how much of it is on disk."""

    @property
    def head(self) -> Head: ...

    @property
    def lag_seconds(self) -> float: ...

    @property
    def full(self) -> bool: ...


class NoteDetail(Protocol):
    kind: ClassVar[str]

    def fields(self) -> dict[str, Any]: ...


def note(detail: NoteDetail, request: int | None = None) -> Note:
    return Note(detail.kind, None, request, json.dumps(detail.fields(), sort_keys=True))
