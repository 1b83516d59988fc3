import asyncio
from contextlib import contextmanager

import pytest
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.errors import Fenced, LogUnavailable
from tenure.engine.audit.log import control
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.audit.replay.recovery import fence_dead_chains
from tests.support.databases import made_up_note, open_chain, query
from tests.support.system import eventually


class Flaky:
    """Fails commits before they happen while `down`, and the next `lies` commits after they have happened."""

    def __init__(self, database):
        self.database, self.read, self.down, self.lies = database, database.read, False, 0

    @contextmanager
    def write(self):
        if self.down:
            raise OperationalError("", (), OSError("database or disk is full"))
        with self.database.write() as connection:
            yield connection
        if self.lies:
            self.lies -= 1
            raise OperationalError("", (), OSError("connection lost"))


@pytest.fixture
def flaky(any_database):
    return Flaky(any_database)


@pytest.fixture
async def writer(flaky):
    with control.change(flaky.database, "test") as change:
        writer = LogWriter(flaky, open_chain(change, instance="here"), capacity=10)
    writer.task = asyncio.create_task(writer.run())
    yield writer
    writer.task.cancel()


def stored(flaky):
    return [kind for (kind,) in query(flaky.database, "SELECT kind FROM audit_notes WHERE chain > 0 ORDER BY seq")]


async def test_records_are_committed_in_groups_without_being_asked_for(writer, flaky):
    for name in "abc":
        writer.append(made_up_note(name))
    await eventually(lambda: stored(flaky) == ["a", "b", "c"])
    assert query(flaky.database, "SELECT first_seq, last_seq FROM audit_links WHERE chain > 0") == [(1, 3)]


async def test_a_commit_that_only_seemed_to_fail_is_not_repeated(writer, flaky):
    flaky.lies = 1
    await writer.durable(writer.append(made_up_note("once")))
    await writer.durable(writer.append(made_up_note("next")))
    assert (flaky.lies, stored(flaky)) == (0, ["once", "next"])


async def test_a_failing_log_holds_everything_and_loses_nothing(writer, flaky, caplog):
    await writer.durable(early := writer.append(made_up_note("early")))
    flaky.down = True
    with pytest.raises(LogUnavailable, match="disk is full"):
        await writer.durable_or_fail(writer.append(made_up_note("held")))
    for _ in range(9):
        writer.append(made_up_note("held"))
    waits = [
        asyncio.create_task(wait) for wait in (writer.durable(early), writer.durable(writer.last_seq), writer.room())
    ]
    done, _ = await asyncio.wait(waits, timeout=0.3)
    assert (done, writer.accepting, writer.full) == (set(), False, True)
    assert "disk is full" in caplog.text

    flaky.down = False
    await asyncio.gather(*waits)
    assert (writer.accepting, stored(flaky)) == (True, ["early"] + ["held"] * 10)


async def test_a_fenced_writer_stops(writer, flaky):
    with control.change(flaky.database, "server") as change:
        fence_dead_chains(change, "here")
    writer.append(made_up_note("too late"))
    with pytest.raises(Fenced):
        await writer.task
    assert stored(flaky) == ["fenced"]


async def test_a_database_that_has_lost_a_commit_is_not_written_on_as_if_nothing_had_happened(writer, flaky):
    await writer.durable(writer.append(made_up_note("lost in a failover")))
    with flaky.database.write() as connection:
        unlock = (
            "DROP TRIGGER audit_links_no_delete"
            if flaky.database.file
            else "SET LOCAL session_replication_role = replica"
        )
        for statement in (unlock, "DELETE FROM audit_links WHERE chain > 0"):
            connection.exec_driver_sql(statement)
    with pytest.raises(LogUnavailable, match="lost records 1 to 1"):
        await writer.durable_or_fail(writer.append(made_up_note("held")))
