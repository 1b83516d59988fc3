"""Closes the chains of servers and workers that died."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection, exists, func, select

from tenure.engine.audit.log.control import Change, registrations
from tenure.engine.audit.log.store import append_facts, has_head, read_head
from tenure.engine.audit.log.tables import deliveries, notes, outcomes, pages, stored_requests
from tenure.engine.audit.log.tables import pools as all_pools
from tenure.engine.audit.records.facts import Fact, Head, Kind, Outcome, OutcomeFact, PageFact, note
from tenure.engine.audit.records.notes import ChainFenced, RunningUsage, UsedSoFar
from tenure.engine.audit.records.versions import VERDICT_RULES_VERSION
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.chain_group import group_of
from tenure.engine.audit.replay.state import ReplayState
from tenure.engine.audit.replay.stored import parse_state


class DeadChain(NamedTuple):
    """The facts that close a dead process's chain. Finding them reads all that replay had not yet reached."""

    head: Head
    facts: list[Fact]

    @classmethod
    def of(cls, connection: Connection, head: Head) -> "DeadChain":
        state, after = _replayed(connection, head.chain)
        pages, requests = (find(connection, head.chain, state, after) for find in (_lost_pages, _lost_requests))
        return cls(head, [*pages, *requests, note(ChainFenced())])

    @classmethod
    def left_by(cls, connection: Connection, instance: str, *, and_workers: bool = False) -> list["DeadChain"]:
        """Returns each chain that `instance` left open. Workers that cannot outlive it are named INSTANCE/NAME."""
        names = {boot.chain: boot.detail.instance for boot in registrations(connection) if not boot.end}
        dead = [chain for chain, name in names.items() if instance in (name, and_workers and name.partition("/")[0])]
        return [cls.of(connection, read_head(connection, chain)) for chain in dead]

    def fence(self, change: Change) -> int:
        """Closes the chain and returns its number. Fails if the chain has grown since it was read.

        The closing link takes the chain's next seq, so a writer that is still alive can never commit, or deliver (A3),
        again.
        """
        change.close_chain(append_facts(change.connection, self.head.chain, self.facts, self.head), fenced=True)
        return self.head.chain


def fence_dead_chains(change: Change, instance: str, *, and_workers: bool = False) -> list[int]:
    """Closes the chains that `instance` left open, and returns their numbers. Only its successor may call this."""
    return [dead.fence(change) for dead in DeadChain.left_by(change.connection, instance, and_workers=and_workers)]


def _replayed(connection: Connection, chain: int) -> tuple[ReplayState, int]:
    """Replay's stored state, and the last record of the chain that it includes. If it is unusable, there is none."""
    cursor = results.read_cursor(connection, lead := group_of(connection, chain).lead)
    is_sound = cursor and not cursor.problems and cursor.basis.startswith(f"{VERDICT_RULES_VERSION}/")
    if cursor and is_sound and all(has_head(connection, head) for head in cursor.heads):
        with suppress(ValueError):
            return parse_state(results.read_state(connection, lead)), cursor.ends.get(chain, 0)
    return ReplayState(), 0


def _lost_pages(connection: Connection, chain: int, state: ReplayState, after: int) -> Iterator[PageFact]:
    """Yields a LOST fact for each page that was not scrubbed. The log must not claim a scrub that nobody saw."""
    sizes = select(all_pools.c.worker, all_pools.c.page_size).where(all_pools.c.chain == chain)
    page_size = {worker: size for worker, size in connection.execute(sizes)}
    pools = {worker: pool for worker, pool in state.pools.items() if pool.chain == chain}
    later = pages.c.chain == chain, pages.c.seq > after
    steps = select(pages.c.worker, func.max(pages.c.step)).where(*later).group_by(pages.c.worker)
    last_step = {worker: pool.step for worker, pool in pools.items()}
    last_step |= {worker: step for worker, step in connection.execute(steps)}

    unscrubbed = {(worker, page): holder for worker, pool in pools.items() for page, holder in pool.unscrubbed.items()}
    runs = [(worker, run) for worker, pool in pools.items() for run in pool.runs]
    unscrubbed |= {(worker, page): run.allocation for worker, run in runs for page in range(run.page, run.stop)}
    ends = select(pages).where(*later, pages.c.kind.in_([int(Kind.ALLOCATE), int(Kind.SCRUB)]))
    for row in connection.execute(ends.order_by(pages.c.seq), execution_options={"yield_per": 10_000}):
        for page in range(row.page, row.page + row.page_count):
            if row.kind == Kind.ALLOCATE:
                unscrubbed[row.worker, page] = row.request, row.sequence, row.attempt, row.generation
            else:
                unscrubbed.pop((row.worker, page), None)

    for (worker, page), (request, sequence, attempt, generation) in sorted(unscrubbed.items()):
        place = page, 1, generation, 0, page_size[worker]
        yield PageFact(int(Kind.LOST), worker, request, sequence, attempt, last_step[worker], *place)


def _lost_requests(connection: Connection, chain: int, state: ReplayState, after: int) -> Iterator[OutcomeFact]:
    """Charges each request what it was last noted to have used. One that had sent no output costs nothing."""
    requests = stored_requests.c
    delivering = exists().where(deliveries.c.request == requests.request)
    unfinished = select(requests.seq, requests.request, requests.prompt_tokens, delivering).where(
        ~exists().where(outcomes.c.request == requests.request)
    )
    # Adding 0 keeps SQLite from reading the whole chain by its primary key, when it should look up these requests.
    running = connection.execute(unfinished.where(requests.chain + 0 == chain, requests.request.in_(state.responses)))
    newer = connection.execute(unfinished.where(requests.chain == chain, requests.seq > after))
    lost = sorted({*map(tuple, running), *map(tuple, newer)})
    streams = {request: seq for seq, request, _, began in lost if began}
    noted = _last_noted(connection, chain, streams, after=min(streams.values())) if streams else {}
    for _, request, prompt_tokens, began in lost:
        # A stream has no note if an older release served it. Its prompt at least was read.
        used = noted.get(request) or UsedSoFar(prompt_tokens if began else 0, 0, 0)
        yield OutcomeFact(
            request,
            Outcome.LOST.value,
            code=None,
            generated_tokens=used.generated_tokens,
            delivered_tokens=None if began else 0,
            charged_prompt_tokens=used.prompt_tokens,
            cached_tokens=used.cached_tokens,
        )


def _last_noted(connection: Connection, chain: int, requests: Collection[int], *, after: int) -> dict[int, UsedSoFar]:
    """The newest totals of those of `requests` that have any. It reads backwards, and not beyond record `after`."""
    found: dict[int, UsedSoFar] = {}
    details = select(notes.c.detail).where(
        notes.c.chain == chain, notes.c.kind == RunningUsage.kind, notes.c.seq > after
    )
    with connection.execute(details.order_by(notes.c.seq.desc()), execution_options={"yield_per": 100}) as rows:
        for (detail,) in rows:
            if noted := RunningUsage.read(detail):
                found = {request: used for request, used in noted.requests.items() if request in requests} | found
            if len(found) == len(requests):
                break
    return found
