"""What replay knows of one chain group at one point. Its size grows with the pools, not with the log.

These classes are stored, and signed at expiry. stored.py says what a change to any of them needs.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from tenure.engine.audit.records.facts import Rule

Ranges = list[tuple[int, int]]  # sorted, disjoint, and half-open

# Slots `start` to `end` of a page, their writer, and the position that slot 0 would have had for that writer.
Extent = tuple[int, int, int, int]
Content = tuple[Extent, ...]  # in order. A slot in no extent is unwritten or scrubbed.

NOBODY_KNOWS = 0  # the writer of slots whose history is missing
ANY_READ = "*"  # as a key of `Response.borrowed`, this says that some of the response's reads may be missing
ADAPTER = "adapter"  # in `Response.borrowed`, a writer "adapter DIGEST OWNER". One that is offered to all has no owner.
DIFFERED = "differed"  # under ANY_READ, this says that the output was not what its logged reads give


class Verdict(StrEnum):
    """Worst first. A response gets the first that applies."""

    EXPOSED = "exposed"
    CROSSED = "crossed"
    BLANK = "blank"
    UNKNOWN = "unknown"
    PENDING = "pending"
    CLEAN = "clean"


RANK = {verdict: rank for rank, verdict in enumerate(Verdict)}


@dataclass(slots=True)
class Taint:
    """The writer's slots from position `since` on were computed from these `tokens` of another request.

    The source may be an adapter instead, which has no tokens.
    """

    tenant: str | None
    since: int
    tokens: Ranges
    adapter: str | None = None  # its digest


@dataclass(slots=True)
class Reading:
    """How far a writer's latest step has come in one cache group."""

    step: tuple[int, int] = (-1, -1)  # the pool and step of its latest write
    writing_to: int = 0  # one past that step's last position
    read_in: tuple[int, int] = (-1, -1)  # the pool and step of its latest read
    reach: int = 0  # one past the last position that that step read
    read_short: bool = False  # so far, that step's reads end before its writes do


@dataclass(slots=True)
class Writer:
    """One attempt at one sequence, as the origin of slots. What it has read is in all that it writes, in any pool."""

    request: int
    sequence: int
    attempt: int  # as it is logged
    tenant: str | None
    writing_from: int = 0  # the first position of its latest step
    readings: dict[str, Reading] = field(default_factory=dict)  # by cache group
    taints: dict[int, Taint] = field(default_factory=dict)  # by source request
    flaws: dict[Verdict, int] = field(default_factory=dict)  # the first position that is blank, or unknown
    shares: dict[int, int] = field(default_factory=dict)  # by writer: the position up to which it shares its slots
    discarded: Ranges = field(default_factory=list)  # the positions whose slots it left holding rejected drafts
    adapted: set[bool] = field(default_factory=set)  # `Pool.decodes` of each pool of adapters that it has read

    @property
    def holder(self) -> tuple[int, int, int]:
        return self.request, self.sequence, self.attempt


@dataclass(slots=True)
class Exposure:
    direct: bool = False
    slots: Ranges = field(default_factory=list)  # the reader's positions
    tokens: Ranges = field(default_factory=list)  # the source's positions
    adapter: str | None = None  # set if the source is an adapter, to its digest
    owner: str | None = None  # of that adapter


@dataclass(slots=True)
class Response:
    tenant: str | None
    prompts: list[int]  # the length of each sequence's prompt
    verdict: Verdict = Verdict.PENDING
    ended: bool = False
    # Whether every pool that the response touched had held only its tenant's pages. None if it touched no pool.
    dedicated: bool | None = None
    damaged: bool = False  # some of its records may be missing or altered
    differed: bool = False  # its output was found to be wrong when it was computed again
    delivering: set[tuple[int, int]] = field(default_factory=set)  # the sequences and attempts that sent output
    writers: list[int] = field(default_factory=list)
    producers: list[int] = field(default_factory=list)  # other requests' writers whose output it was sent
    holding: set[tuple[int, int]] = field(default_factory=set)  # each (pool, writer) that still holds pages
    transfers: set[int] = field(default_factory=set)
    exposures: dict[int, Exposure] = field(default_factory=dict)  # by source request, or by `adapter_source`
    # The positions that the response read but had not written: by "POOL SEQUENCE ATTEMPT", then by who wrote them.
    borrowed: dict[str, dict[str, Ranges]] = field(default_factory=dict)
    adapter: str | None = None  # the digest of the one that it asked for


@dataclass(slots=True)
class AdapterPage:
    owner: str | None  # None if the adapter is offered to all
    digest: str
    part: int
    parts: int


class TierRun(NamedTuple):
    """Neighbouring pages of a tier, of which each holds the positions after those of the one before."""

    page: int
    stop: int  # one past its last page
    allocation: tuple[int, int, int, int]  # as in `Pool.unscrubbed`
    content: Content  # of its first page. If it has none, nobody knows what they hold.
    allocated_to: int  # of the pages that they are copies of


@dataclass(slots=True)
class Pool:
    chain: int
    pages: int
    page_size: int
    tenant: str | None  # the tenant that the pool is dedicated to, until any other tenant touches it
    decodes: bool  # a decode pool receives each prompt's slots by transfer, and computes none of them
    group: str  # the name of its cache group
    rule: Rule = Rule.ALL
    window: int = 0
    is_tier: bool = False  # it keeps copies of cached pages, and no step runs on it
    runs: list[TierRun] = field(default_factory=list)  # in order. A tier has these in place of the tables by page.
    allocated_to: dict[int, int] = field(default_factory=dict)  # the writer that last took each page, or its source
    # For each page that is not yet scrubbed, its allocation's request, sequence, attempt and generation. This and
    # `step` spare the recovery from a crash a reading of the whole chain.
    unscrubbed: dict[int, tuple[int, int, int, int]] = field(default_factory=dict)
    step: int = 0  # of the pool's latest record
    content: dict[int, Content] = field(default_factory=dict)
    before_open: dict[int, Content] = field(default_factory=dict)  # each page before its OPEN, for a CUT to restore
    adapter_pages: dict[int, AdapterPage] = field(default_factory=dict)  # what a pool of adapters holds

    def first_read(self, position: int) -> int:
        """The first position that a step which starts at `position` must read."""
        return max(0, position + 1 - self.window) if self.rule is Rule.WINDOW else 0


@dataclass(slots=True)
class Offload:
    """A transfer into a tier. It belongs to no response, so it changes no verdict."""

    pool: int  # of the tier
    allocated_to: dict[int, int] = field(default_factory=dict)  # of each page that has been sent, by position


@dataclass(slots=True)
class ReplayState:
    pools: dict[int, Pool] = field(default_factory=dict)
    writers: dict[int, Writer] = field(default_factory=dict)  # keyed by the chain and seq of each writer's first fact
    responses: dict[int, Response] = field(default_factory=dict)  # those whose verdict is not yet final
    # The running rechecks, by request. They are followed so that their slots have a writer, and get no verdict.
    rechecks: dict[int, Response] = field(default_factory=dict)
    in_flight: dict[int, dict[str, dict[int, Content]]] = field(default_factory=dict)  # by transfer, group and position
    offloads: dict[int, Offload] = field(default_factory=dict)  # by transfer, until all of its pages have arrived
    lately_tainted: list[int] = field(default_factory=list)  # finished, tainted writers, whose output may yet go astray
    clean: int = 0  # how many responses have been judged clean
    damaged: bool = False  # some records have failed verification

    @property
    def running(self) -> list[tuple[int, Response]]:
        return [*self.responses.items(), *self.rechecks.items()]

    def prune(self) -> None:
        """Forgets each writer that no slot, transfer or unfinished response refers to, unless it was lately tainted."""
        contents = [
            c for pool in self.pools.values() for pages in (pool.content, pool.before_open) for c in pages.values()
        ]
        contents += [run.content for pool in self.pools.values() for run in pool.runs]
        contents += [c for groups in self.in_flight.values() for frames in groups.values() for c in frames.values()]
        needed = {extent[2] for content in contents for extent in content}
        needed.update(self.lately_tainted, *(r.writers + r.producers for _, r in self.running))
        self.writers = {key: writer for key, writer in self.writers.items() if key in needed}


def adapter_source(owner: str, digest: str) -> int:
    """The key under which an adapter stands among a response's sources. It is negative, so no request has it."""
    return -1 - (int.from_bytes(hashlib.sha256(ascii((owner, digest)).encode()).digest()[:8]) >> 2)


def overwrite(content: Content, start: int, end: int, new: Content) -> Content:
    """Replaces slots `start` to `end`. A short write leaves the older tail in place."""
    joined: list[Extent] = []
    for extent in (*clip(content, 0, start), *new, *clip(content, end, 1 << 31)):
        if joined and joined[-1][1] == extent[0] and joined[-1][2:] == extent[2:]:
            extent = (joined.pop()[0], *extent[1:])
        joined.append(extent)
    return tuple(joined)


def clip(content: Content, start: int, end: int) -> Content:
    return tuple(
        [(max(a, start), min(b, end), writer, base) for a, b, writer, base in content if max(a, start) < min(b, end)]
    )


def union(ranges: Ranges, more: Ranges) -> Ranges:
    joined: Ranges = []
    for start, end in sorted(ranges + more):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def are_equivalent(one: ReplayState, other: ReplayState) -> bool:
    """Whether replay would go on alike from both. In a cluster, a writer's key depends on which chain came first."""
    return one == other or _keyed_by_holder(one) == _keyed_by_holder(other)


def _keyed_by_holder(state: ReplayState) -> ReplayState:
    """A copy in which each writer's key is its rank by holder. All writers that were pruned share the key -1."""
    order = sorted(state.writers, key=lambda key: (state.writers[key].holder, key))
    keys = defaultdict(lambda: -1, {NOBODY_KNOWS: NOBODY_KNOWS} | {key: rank for rank, key in enumerate(order, 1)})

    def with_ranks(content: Content) -> Content:
        return tuple((a, b, keys[key], base) for a, b, key, base in content)

    def rekeyed(pages: dict[int, Content]) -> dict[int, Content]:
        return {page: with_ranks(content) for page, content in pages.items()}

    pools = {
        number: replace(
            pool,
            allocated_to={page: keys[key] for page, key in pool.allocated_to.items()},
            content=rekeyed(pool.content),
            before_open=rekeyed(pool.before_open),
            runs=[
                run._replace(content=with_ranks(run.content), allocated_to=keys[run.allocated_to]) for run in pool.runs
            ],
        )
        for number, pool in state.pools.items()
    }
    writers = {
        keys[key]: replace(writer, shares={keys[k]: end for k, end in writer.shares.items() if k in state.writers})
        for key, writer in state.writers.items()
    }

    def with_keys(responses: dict[int, Response]) -> dict[int, Response]:
        return {
            request: replace(
                response,
                writers=sorted(keys[key] for key in response.writers),
                producers=[keys[key] for key in response.producers],
                holding={(pool, keys[key]) for pool, key in response.holding},
            )
            for request, response in responses.items()
        }

    return replace(
        state,
        pools=pools,
        writers=writers,
        responses=with_keys(state.responses),
        rechecks=with_keys(state.rechecks),
        in_flight={t: {name: rekeyed(own) for name, own in groups.items()} for t, groups in state.in_flight.items()},
        offloads={
            transfer: replace(one, allocated_to={position: keys[key] for position, key in one.allocated_to.items()})
            for transfer, one in state.offloads.items()
        },
        lately_tainted=[keys[key] for key in state.lately_tainted],
    )
