"""A real primary and its synchronous standby. No commit counts until the standby has it, however its wait ended."""

import asyncio
import os
import socket

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.cluster import roster
from tenure.gateway.tenancy import accounts, leaving
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tests.support.databases import made_up_note, open_chain, running_postgres
from tests.support.system import eventually, wait_for

WAITING = "SELECT pid, query_start FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


class Pair:
    def __init__(self, primary, standby):
        self.primary, self.standby = primary, standby

    def waits(self):
        return set(self.primary.execute(WAITING))

    def on_standby(self, url, statement):
        return self.standby.execute(statement, url.rpartition("/")[2])

    async def interrupt(self, function, unless):
        """Ends the waits for the standby, and returns once there is a new one or `unless` is true."""
        waits = await eventually(self.waits)
        for pid, _ in waits:
            self.primary.execute(f"SELECT {function}({pid})")
        await eventually(lambda: self.waits() - waits or unless())


@pytest.fixture(scope="module")
def servers():
    with running_postgres() as primary, running_postgres(primary=primary) as standby:
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        wait_for(lambda: primary.execute("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        yield Pair(primary, standby)


@pytest.fixture
async def pair(servers):
    """The standby comes back before the event loop closes, since that waits for every thread that is committing."""
    yield servers
    if not servers.standby.is_running:
        servers.standby.start()


@pytest.fixture
def url(pair):
    return pair.primary()


@pytest.fixture
def log(tmp_path, url):
    with open_database(Settings(data_dir=tmp_path, database_url=url), create=True) as database:
        yield database


@pytest.fixture
async def writer(log):
    with control.change(log, "test") as change:
        writer = LogWriter(log, open_chain(change, instance="here"))
    task = asyncio.create_task(writer.run())
    yield writer
    task.cancel()


def in_background(database, action, *arguments):
    def change():
        with control.change(database, "test") as change:
            return action(change, *arguments)

    return asyncio.create_task(asyncio.to_thread(change))


async def assert_held_until_the_standby_is_back(pair, waiting):
    assert not waiting.done()
    pair.standby.start()
    return await waiting


@pytest.mark.parametrize("function", ["pg_terminate_backend", "pg_cancel_backend"])
async def test_a_record_is_not_durable_because_its_wait_was_ended(pair, url, writer, function):
    pair.standby.crash()
    durable = asyncio.create_task(writer.durable(writer.append(made_up_note("once"))))
    for _ in range(3):
        await pair.interrupt(function, unless=durable.done)
        assert writer.head.seq == 0
    await assert_held_until_the_standby_is_back(pair, durable)
    await eventually(lambda: pair.on_standby(url, "SELECT kind FROM audit_notes WHERE chain > 0") == [("once",)])


async def test_nor_because_the_primary_restarted(pair, writer):
    pair.standby.crash()
    durable = asyncio.create_task(writer.durable(writer.append(made_up_note("once"))))
    await eventually(pair.waits)
    pair.primary.crash()
    pair.primary.start()
    await eventually(lambda: pair.waits() or durable.done())
    await assert_held_until_the_standby_is_back(pair, durable)


async def test_nor_because_its_connection_was_cut(pair, url, log, writer):
    sockets = []
    event.listen(log._engine, "checkout", lambda connection, *_: sockets.append(connection.fileno()))
    pair.standby.crash()
    durable = asyncio.create_task(writer.durable(writer.append(made_up_note("once"))))
    await eventually(pair.waits)
    with socket.socket(fileno=os.dup(sockets[-1])) as connection:
        connection.shutdown(socket.SHUT_RDWR)

    # The backend goes on waiting with its rows unseen, so the retry inserts them again and waits for its lock.
    await eventually(lambda: pair.primary.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
    await pair.interrupt("pg_terminate_backend", unless=durable.done)
    await assert_held_until_the_standby_is_back(pair, durable)
    await eventually(lambda: pair.on_standby(url, "SELECT kind FROM audit_notes WHERE chain > 0") == [("once",)])


@pytest.mark.parametrize(
    "setting", ["client_min_messages = error", "synchronous_commit = off", "statement_timeout = 500"]
)
async def test_a_change_outlasts_a_cancelled_wait_whatever_the_sessions_settings(pair, url, log, setting):
    pair.primary.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    log.close()
    pair.standby.crash()
    created = in_background(log, accounts.create_tenant, "acme")
    await pair.interrupt("pg_cancel_backend", unless=created.done)
    await asyncio.wait([created], timeout=0.7)
    assert (await assert_held_until_the_standby_is_back(pair, created)).api_key
    await eventually(lambda: pair.on_standby(url, "SELECT name FROM tenants") == [("acme",)])


async def test_a_change_that_another_process_finds_already_made_still_waits(pair, url, log):
    await in_background(log, accounts.create_tenant, "acme")
    pair.standby.crash()
    first = in_background(log, leaving.close_tenant, "acme")
    await pair.interrupt("pg_terminate_backend", unless=first.done)
    with pytest.raises(OperationalError):
        await first

    again = in_background(other := Database(url), leaving.close_tenant, "acme")
    await eventually(lambda: pair.waits() or again.done())
    await assert_held_until_the_standby_is_back(pair, again)
    other.close()


async def test_remote_apply_is_not_weakened(pair, url, log):
    pair.primary.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = remote_apply")
    log.close()
    pair.standby.execute("SELECT pg_wal_replay_pause()")
    try:
        await eventually(lambda: pair.standby.execute("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])
        created = in_background(log, accounts.create_tenant, "acme")
        await eventually(lambda: pair.waits() or created.done())
        assert not (await asyncio.wait([created], timeout=0.5))[0]
    finally:
        pair.standby.execute("SELECT pg_wal_replay_resume()")
    await created
    assert pair.on_standby(url, "SELECT name FROM tenants") == [("acme",)]


async def test_a_servers_output_is_held_until_the_standby_has_its_records(pair, url, serve):
    server = await serve(database_url=url)
    script = server.says("held back")
    script.allowed.clear()
    asking = asyncio.create_task(server.complete())
    await eventually(lambda: server.sql("SELECT 1 FROM audit_requests"))
    pair.standby.crash()
    try:
        script.allowed.set()
        for function in ["pg_terminate_backend", "pg_cancel_backend"] * 3:
            await pair.interrupt(function, unless=asking.done)
        assert not asking.done()
    finally:
        pair.standby.start()
    assert (await asking).json["choices"][0]["text"] == "held back"


@pytest.fixture
def postgres(pair):
    return pair.primary


@pytest.mark.parametrize("function", ["pg_terminate_backend", "pg_cancel_backend"])
async def test_a_worker_does_not_start_until_the_standby_has_its_registration(pair, cluster, function):
    name = cluster.change(roster.add, "decode")
    pair.standby.crash()
    try:
        started = asyncio.create_task(cluster.start(name))
        await pair.interrupt(function, unless=started.done)
        assert not started.done()
    finally:
        pair.standby.start()
    await started
    with cluster.database.read() as connection:
        assert len([boot for boot in control.registrations(connection) if not boot.end]) == 1
