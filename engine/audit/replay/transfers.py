"""Follows slots from one pool to another. They keep their writer and their positions, wherever they land."""

from collections.abc import Iterator

from tenure.engine.audit.records.facts import Kind, PageFact
from tenure.engine.audit.replay import tier_runs
from tenure.engine.audit.replay.state import NOBODY_KNOWS, Content, Offload, Pool, ReplayState, TierRun, clip, overwrite


def pages_of(fact: PageFact, size: int) -> list[tuple[int, int, int, int]]:
    """Each page of a run, its first and end slots, and the position of its slot 0."""
    start, end, base = fact.first_slot, fact.first_slot + fact.slot_count, (fact.position or 0) - fact.first_slot
    if fact.page_count == 1:  # the usual case
        return [(fact.page, start, (size if end > size else end), base)]
    return [
        (fact.page + n, 0 if n else start, min(size, end - n * size), base + n * size) for n in range(fact.page_count)
    ]


def held_in(pool: Pool, page: int, generation: int) -> tuple[Content, int | None]:
    """What a page holds, and the writer that it was allocated to."""
    if not pool.is_tier:
        return pool.content.get(page, ()), pool.allocated_to.get(page)
    run = tier_runs.page_of(pool, page)
    if run and run.content and run.allocation[-1] == generation:
        return run.content, run.allocated_to
    return ((0, pool.page_size, NOBODY_KNOWS, 0),), NOBODY_KNOWS  # as when an old file has been brought back


def send(state: ReplayState, fact: PageFact, pool: Pool) -> None:
    frames = state.in_flight.setdefault(fact.transfer or 0, {}).setdefault(pool.group, {})
    for page, start, end, base in pages_of(fact, pool.page_size):
        content, _ = held_in(pool, page, fact.generation)
        frames[base] = content if content and content[-1][1] <= end else clip(content, start, end)


def receive(state: ReplayState, fact: PageFact, pool: Pool, key: int) -> None:
    """A page from a tier can be shared again, for its first writer, if the receiver's own share vouched for that."""
    for page, start, end, base, sent in _arriving(state, fact, pool):
        old = pool.content.get(page)
        pool.content[page] = overwrite(old, start, end, sent) if old else sent
        if sent and pool.allocated_to.get(page) == key and state.writers[key].shares.get(sent[0][2], 0) >= base + end:
            pool.allocated_to[page] = sent[0][2]


def offload(state: ReplayState, fact: PageFact, pool: Pool) -> None:
    """Follows cached pages into a tier. The request that they are logged under has no part in that."""
    transfer, allocation = fact.transfer or 0, (fact.request, fact.sequence, fact.attempt, fact.generation)
    allocated_to = state.offloads.setdefault(transfer, Offload(fact.worker)).allocated_to
    if fact.kind == Kind.ALLOCATE and pool.is_tier:
        tier_runs.put(pool, TierRun(fact.page, fact.page + fact.page_count, allocation, (), NOBODY_KNOWS))
    elif fact.kind == Kind.SEND:
        send(state, fact, pool)
        for page, _, _, base in pages_of(fact, pool.page_size):
            # If the page has been allocated again, the digest that goes with it is not its new holder's.
            is_current = pool.is_tier or pool.unscrubbed.get(page, ())[-1:] == (fact.generation,)
            writer = held_in(pool, page, fact.generation)[1]
            allocated_to[base] = writer if writer and is_current else NOBODY_KNOWS
    elif fact.kind == Kind.RECEIVE and pool.is_tier:
        for page, _, _, base, sent in _arriving(state, fact, pool):
            tier_runs.put(pool, TierRun(page, page + 1, allocation, sent, allocated_to.pop(base, NOBODY_KNOWS)))
        if not allocated_to:
            end_offload(state, transfer)
    else:
        raise ValueError(f"no page event of kind {fact.kind} in that pool is part of an offload")


def end_offload(state: ReplayState, transfer: int) -> None:
    del state.offloads[transfer]
    state.in_flight.pop(transfer, None)


def _arriving(state: ReplayState, fact: PageFact, pool: Pool) -> Iterator[tuple[int, int, int, int, Content]]:
    """As `pages_of`, with what was sent for each page."""
    frames = state.in_flight.get(fact.transfer or 0, {}).get(pool.group, {})
    shift = (fact.source or 0) - (fact.position or 0)
    for page, start, end, base in pages_of(fact, pool.page_size):
        sent = frames.get(base + shift, ((start, end, NOBODY_KNOWS, 0),))
        yield page, start, end, base, clip(sent, start, end) if sent and sent[-1][1] > end else sent
