"""Closes the chains of servers and workers that died."""

from collections.abc import Iterator

from sqlalchemy import Connection, exists, func, select

from tenure.engine.audit.chain import Head
from tenure.engine.audit.control import Change, close_chain, registrations
from tenure.engine.audit.facts import Fact, Kind, Outcome, OutcomeFact, PageFact, note
from tenure.engine.audit.store import append_facts, read_head
from tenure.engine.audit.tables import deliveries, outcomes, pages, requests, workers


def fence_dead_chains(change: Change, instance: str, *, and_workers: bool = False) -> list[int]:
    """Ends every chain that `instance` left open. The caller is its successor.

    Workers that cannot outlive it are named INSTANCE/NAME.
    """
    names = {boot.chain: str(boot.detail.get("instance")) for boot in registrations(change.connection) if not boot.end}
    dead = [chain for chain, name in names.items() if (name.partition("/")[0] if and_workers else name) == instance]
    for chain in dead:
        fence(change, read_head(change.connection, chain))
    return dead


def fence(change: Change, head: Head) -> None:
    """Ends a chain at `head`, or fails if it has moved on.

    The closing link takes the chain's next place, so even a writer that lives on can never commit
    again, and by A3 can deliver nothing more.
    """
    connection, chain = change.connection, head.chain
    facts: list[Fact] = [*_lost_pages(connection, chain), *_lost_requests(connection, chain), note("fenced")]
    close_chain(change, append_facts(connection, chain, facts, head), fenced=True)


def _lost_pages(connection: Connection, chain: int) -> Iterator[PageFact]:
    """Nobody saw these scrubbed, so the log must not say that they were."""
    sizes = select(workers.c.worker, workers.c.page_size).where(workers.c.chain == chain)
    page_size = {worker: size for worker, size in connection.execute(sizes)}
    steps = select(pages.c.worker, func.max(pages.c.step)).where(pages.c.chain == chain).group_by(pages.c.worker)
    last_step = {worker: step for worker, step in connection.execute(steps)}

    unscrubbed: dict[tuple[int, int], PageFact] = {}
    ends = select(pages).where(pages.c.chain == chain, pages.c.kind.in_([int(Kind.ALLOCATE), int(Kind.SCRUB)]))
    for row in connection.execute(ends.order_by(pages.c.seq), execution_options={"yield_per": 10_000}):
        fact = PageFact(*row[3:])
        for page in range(fact.page, fact.page + fact.page_count):
            if fact.kind == Kind.ALLOCATE:
                unscrubbed[fact.worker, page] = fact
            else:
                unscrubbed.pop((fact.worker, page), None)

    for (worker, page), fact in sorted(unscrubbed.items()):
        yield fact._replace(
            kind=int(Kind.LOST), step=last_step[worker], page=page, page_count=1, slot_count=page_size[worker]
        )


def _lost_requests(connection: Connection, chain: int) -> Iterator[OutcomeFact]:
    delivering = exists().where(deliveries.c.request == requests.c.request)
    unfinished = select(requests.c.request, requests.c.prompt_tokens, delivering).where(
        requests.c.chain == chain, ~exists().where(outcomes.c.request == requests.c.request)
    )
    for request, prompt_tokens, began in connection.execute(unfinished.order_by(requests.c.seq)):
        yield OutcomeFact(request, Outcome.LOST.value, None, None, None if began else 0, prompt_tokens if began else 0)
