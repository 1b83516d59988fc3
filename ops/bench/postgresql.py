"""The log in PostgreSQL: how fast it can be written and replayed, and what a cluster's requests add to it."""

import asyncio
import random
import secrets
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import uvloop
from opentelemetry.metrics import NoOpMeter
from sqlalchemy import URL, create_engine

from tenure.engine.api import ROLES, Sampling
from tenure.engine.audit import control
from tenure.engine.audit.log.store import append_facts, read_records
from tenure.engine.audit.log.tables import TABLES
from tenure.engine.audit.records.actions import ChainOpened
from tenure.engine.audit.records.facts import Fact, Kind, OutcomeFact, PageFact, PoolFact, RequestFact, note
from tenure.engine.audit.records.notes import Alive
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import catch_up
from tenure.engine.audit.replay.chain_group import group_of
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.replay.parallel import Source
from tenure.engine.audit.writing import Database, LogWriter
from tenure.engine.cluster import roster
from tenure.engine.cluster.trust import Trust
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.outlet import unrendered
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.service import Service
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.harness import fresh_prompt
from tenure.ops.cluster.worker import WorkerSpec, work
from tenure.ops.host import usable_cores
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.remote import Remote
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tenure.ops.storage.spread import process_pool

_RECORDS, _COMMITS = 500_000, 2000
_CLIENTS, _REQUESTS_EACH = 64, 16
_CELLS = 4  # or as many as there are cores
_HELD_PAGES = 100_000


def postgresql(settings: Settings) -> Iterator[Figure]:
    if not settings.database_url or Database(settings.database_url).file:
        print("Skipping postgresql. It needs a --database-url whose role may create a database.", file=sys.stderr)
        return
    with _scratch(settings) as (own, database):
        chains = [uvloop.run(_serve_traffic(own, database, f"cell-{n}")) for n in range(min(_CELLS, usable_cores()))]
        yield Figure("live replay of one cell", _replay_rate(database, chains[:1]), "records a second")
        yield Figure(f"live replay of {len(chains)} cells at once", _replay_rate(database, chains), "records a second")
        requests = len(chains) * _CLIENTS * _REQUESTS_EACH
        with database.read() as connection:
            ends = {number: end for chain in chains for number, end in group_of(connection, chain).ends.items()}
            traffic = [
                record.fact for number, end in ends.items() for record in read_records(connection, number, 0, end)
            ]
            events = connection.exec_driver_sql("SELECT count(*) FROM page_events").scalar_one()
            facts = " + ".join(f"pg_total_relation_size('{table.name}')" for table in TABLES.values())
            link = "pg_total_relation_size('audit_links') / (SELECT count(*) FROM audit_links)"
            fact_bytes, link_bytes = connection.exec_driver_sql(f"SELECT {facts}, {link}").one()
        yield Figure("a request of about 1,000 tokens in, 250 out", len(traffic) / requests, "records")
        yield Figure("the same, with indexes", fact_bytes / requests, "bytes")
        yield Figure("a commit's link", link_bytes, "bytes")
        yield Figure("page events in such a request", events / requests, "")
        yield Figure("a round of replay, for each page that is held", 1e6 * _seconds_a_page(database), "µs")

    repeats = _RECORDS // len(traffic) + 1
    with _scratch(settings) as (_, database):
        rate = events * repeats / uvloop.run(_write(database, traffic * repeats))
        yield Figure("page events into PostgreSQL, of that traffic", rate, "a second", at_least=50_000)
        seconds = uvloop.run(_write(database, _lone_pages()))
        yield Figure("page events, with no runs of pages", _RECORDS / seconds, "a second")
        seconds = uvloop.run(_write(database, traffic[:_COMMITS], each_alone=True))
        yield Figure("commits of one chain", _COMMITS / seconds, "a second")


@contextmanager
def _scratch(settings: Settings) -> Iterator[tuple[Settings, Database]]:
    server, name = Database(str(settings.database_url)).url, f"tenure_bench_{secrets.token_hex(4)}"
    url = server.set(database=name).render_as_string(hide_password=False)
    pools = {"decode_pool_tokens": 1 << 17, "prefill_pool_tokens": 1 << 16}
    own = settings.model_copy(update={"database_url": url, **pools})
    with closing(create_engine(server, isolation_level="AUTOCOMMIT").connect()) as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            with open_database(own, create=True) as database:
                yield own, database
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def _replay_rate(database: Database, chains: Sequence[int]) -> float:
    """Records a second, with each cell judged from its start by a process of its own, as its gateway would do it."""
    with database.write() as connection:
        groups = [group_of(connection, chain) for chain in chains]
        for group in groups:
            results.forget(connection, group.lead)
    with process_pool(len(chains)) as pool:
        begun, ended = zip(*pool.map(_judge, [database.url] * len(chains), chains), strict=True)
    return sum(sum(group.ends.values()) for group in groups) / float(max(ended) - min(begun))


def _judge(url: URL, chain: int) -> tuple[float, float]:
    with closing(Database(url)) as database:
        start = time.time()
        catch_up(Source(database), chain, None, CursorSigner(None, dict))
        return start, time.time()


def _seconds_a_page(database: Database) -> float:
    """Each round of replay loads and stores what it knows of every page that is held, however few records are new."""
    signer, key = CursorSigner(None, dict), 1 << 50
    facts: list[Fact] = [PoolFact(0, "full", "prefill", _HELD_PAGES, 32, "")]
    for page in range(0, _HELD_PAGES, 32):  # cached prompts of 1,024 tokens
        facts.append(RequestFact(key + page, "", 0, "bench", "", None, None, "", 1024))
        for kind in (Kind.ALLOCATE, Kind.WRITE, Kind.READ, Kind.RELEASE):
            facts.append(PageFact(kind.value, 0, key + page, 0, 0, page, page, 32, 1, 0, 1024, 0))
        facts.append(OutcomeFact(key + page, "completed", None, 0, 0))
    with control.change(database, "bench") as change:
        chain = change.open_chain(ChainOpened.of({"instance": "bench"})).chain
    for new in (facts, [note(Alive())]):  # only the second round is timed
        with database.write() as connection:
            append_facts(connection, chain, new)
        start = time.perf_counter()
        catch_up(Source(database), chain, None, signer)
    return (time.perf_counter() - start) / _HELD_PAGES


def _lone_pages() -> Iterator[Fact]:
    """The worst case: each event is a row."""
    for n in range(_RECORDS):
        request = (1 << 40) + n // 10_000 * 256 + n % 256  # a batch's worth are running at any time
        yield PageFact(Kind.WRITE.value, 1, request, 0, 0, n // 256, n * 7 % 20_000, 1, n, 0, 32, n % 4096)


async def _write(database: Database, facts: Iterable[Fact], *, each_alone: bool = False) -> float:
    """Seconds to make them durable, hashed into one chain."""
    with control.change(database, "bench") as change:
        writer = LogWriter(database, change.open_chain(ChainOpened.of({"instance": "bench"})))
    async with asyncio.TaskGroup() as tasks:
        writing, start = tasks.create_task(writer.run()), time.perf_counter()
        for fact in facts:
            if (seq := writer.append(fact)) % 1000 == 0:
                await asyncio.sleep(0)
                await writer.room()
            if each_alone:
                await writer.durable(seq)
        await writer.durable(writer.last_seq)
        writing.cancel()
    return time.perf_counter() - start


async def _serve_traffic(settings: Settings, database: Database, cell: str) -> int:
    """A weightless cell in this process. Returns the gateway's chain."""
    secret, loaded = secrets.token_bytes(32), load_weightless(settings, 8192)
    async with asyncio.TaskGroup() as tasks:
        for pool in ROLES:
            with control.change(database, "bench") as change:
                roster.set_count(change, pool, 1, cell)
                *_, place = roster.read_roster(change.connection).values()
            spec, started = (
                WorkerSpec(settings, str(settings.database_url), place, secret, "bench", secret),
                asyncio.Event(),
            )
            listener = socket.create_server(("127.0.0.1", 0))
            tasks.create_task(work(spec, loaded, listener, NoOpMeter("bench"), started.set))
            await started.wait()
        remote = Remote.found(settings.model_copy(update={"ray": "local"}), database, Trust.of(secret), "")
        text = loaded.vocabulary, loaded.template
        async with running(Parts(settings, [Loaded(remote, *text, "none", "none", "none")], database)) as service:
            await asyncio.gather(*(_client(service) for _ in range(_CLIENTS)))
    return service.audit.log.head.chain


async def _client(service: Service) -> None:
    for _ in range(_REQUESTS_EACH):
        with Exchange(service, Caller("bench", "bench"), "text_completion", {}) as exchange:
            prompt = fresh_prompt(random.randint(200, 1800))
            await exchange.admit(Generation([prompt], random.randint(50, 450), Sampling()))
            await exchange.outlet.whole(unrendered)
