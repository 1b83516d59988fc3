"""Long logs for the benchmarks. The real engine writes a sample on a weightless model, which is then repeated."""

import asyncio
import gc
import random
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, suppress

from sqlalchemy import Connection

from tenure.engine.api import Sampling
from tenure.engine.audit import control
from tenure.engine.audit.log.store import read_links, read_records, write_link
from tenure.engine.audit.records import facts
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Fact, Record
from tenure.engine.audit.records.notes import Alive, WorkerStopped
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.writing import read_head
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.outlet import unrendered
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.service import Service
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.loading.weightless import load_weightless
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.opening import open_database, server_lock

_CLIENTS = 48
_WINDOW = 4096
_POOLS = {"page_size": 16, "prefill_pool_tokens": 4 * _WINDOW, "decode_pool_tokens": 2 * _WINDOW, "chunk_tokens": 1024}
_ID_STEP = 1 << 24  # more than the ids that one sample uses


@asynccontextmanager
async def weightless_service(settings: Settings) -> AsyncIterator[Service]:
    settings = settings.model_copy(update=_POOLS)
    with server_lock(settings), open_database(settings, create=True) as database:
        async with running(Parts(settings, [load_weightless(settings, _WINDOW)], database)) as service:
            yield service


async def write_sample(settings: Settings, at_least: int) -> None:
    """Serves requests until the log has that many page events."""
    async with weightless_service(settings) as service:
        database = service.audit.inquiry.database
        with control.change(database, "bench") as change:
            callers = [Caller(accounts.create_tenant(change, f"t{n}").key_id, f"t{n}") for n in range(20)]
        await service.controls.reloaded()

        def count_since(seq: int) -> tuple[int, int]:
            counted = f"""SELECT coalesce(sum(CASE kind WHEN 13 THEN 2 WHEN 14 THEN 0 ELSE page_count END), 0), max(seq)
                          FROM audit_pages WHERE chain = {service.audit.log.head.chain} AND seq > {seq}"""
            with database.read() as connection:
                events, last = connection.exec_driver_sql(counted).one()
            return events, last or seq

        clients = [asyncio.create_task(_client(service, callers, seed)) for seed in range(_CLIENTS)]
        events = seq = 0
        while events < at_least:
            for failed in (await asyncio.wait(clients, timeout=0.5))[0]:
                failed.result()
            more, seq = await asyncio.to_thread(count_since, seq)
            events += more
            print(f"\rWriting a sample: {events:,} page events", end="", file=sys.stderr)
        print(file=sys.stderr)
        for client in clients:
            client.cancel()
        await asyncio.wait(clients)


async def _client(service: Service, callers: list[Caller], seed: int) -> None:
    """Mixed lengths, some shared prefixes and some hang-ups, in a pool small enough to preempt and fragment."""
    chance = random.Random(seed)
    while True:
        length = min(_WINDOW // 2, 1 + int(chance.lognormvariate(4.9, 0.9)))
        first = chance.randrange(3) if chance.random() < 0.3 else chance.randrange(40_000)
        generation = Generation([range(first, first + length)], 1 + int(chance.expovariate(1 / 40)), Sampling())
        with suppress(ConnectionError), Exchange(service, chance.choice(callers), "text_completion", {}) as exchange:
            await exchange.admit(generation)
            if chance.random() < 0.9:
                await exchange.outlet.whole(unrendered)
            else:
                async with aclosing(exchange.outlet.stream(unrendered)) as bursts:
                    await anext(bursts)
                raise ConnectionResetError


def repeat(sample: Settings, target: Settings, times: int) -> None:
    """Makes the target a log of one signed boot, in which the sample's traffic recurs under new ids."""
    with open_database(sample, create=False) as database, database.read() as connection:
        [boot] = control.registrations(connection)
        links = list(_links_of(connection, boot.chain))
    gc.freeze()  # or every collection would walk the sample's records
    with open_database(target, create=True) as database:
        (home := home_of(target, database)).create_first_keys()
        with control.change(database, "bench") as change:
            head = change.open_chain(boot.detail)
        for number in range(times):
            print(f"\rRepeating the sample: {number + 1} of {times}", end="", file=sys.stderr)
            before = head.seq
            with database.write() as connection:
                for link in links:
                    now = now_ms()
                    records = [Record(before + seq, now, _again(fact, number, before, now)) for seq, _, fact in link]
                    head = write_link(connection, head, records)
        print(file=sys.stderr)
        with control.change(database, "bench") as change:
            change.close_chain(head)
            heads = [read_head(change.connection, CONTROL_CHAIN), head]
    home.checkpoint_writer(head.chain).write(now_ms(), heads)


def _links_of(connection: Connection, chain: int) -> Iterator[list[Record]]:
    """Tenants are given by name, since the new log does not have the sample's pseudonyms."""
    end = read_head(connection, chain).seq
    for link in read_links(connection, chain, 0, end, end):
        yield [
            Record(seq, time, fact._replace(tenant=control.known_name(connection, fact.tenant)))
            if isinstance(fact, facts.RequestFact)
            else Record(seq, time, fact)
            for seq, time, fact in read_records(connection, chain, link.first_seq - 1, link.last_seq)
        ]


def _again(fact: Fact, number: int, records_before: int, now: int) -> Fact:
    shift = number * _ID_STEP
    match fact:
        case facts.PageFact(request=request, transfer=transfer, source=source):
            source = records_before + (source or 0) if fact.kind == facts.Kind.CUT else source
            return fact._replace(request=request + shift, transfer=transfer and transfer + shift, source=source)
        case facts.RequestFact():
            return fact._replace(request=fact.request + shift, request_id=f"{fact.request_id}{number:02}", started=now)
        case facts.DeliveryFact():
            return fact._replace(request=fact.request + shift, producer=fact.producer + shift)
        case facts.OutcomeFact():
            return fact._replace(request=fact.request + shift)
        case facts.PoolFact() | facts.Note(kind=WorkerStopped.kind):  # the same pools serve every repeat
            return fact if isinstance(fact, facts.PoolFact) and not number else facts.note(Alive())
    return fact
