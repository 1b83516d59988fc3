import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import event, false, select
from sqlalchemy.exc import DBAPIError

from tenure.engine.audit.log import control, sqlite_file
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.store import read_head, read_records, write_link
from tenure.engine.audit.log.tables import TABLES, links, pages
from tenure.engine.audit.records.chain import extend
from tenure.engine.audit.records.facts import (
    AfterFact,
    DeliveryFact,
    Head,
    Kind,
    Note,
    OutcomeFact,
    PageFact,
    PoolFact,
    Record,
    RequestFact,
)
from tenure.engine.audit.replay.catch_up import catch_up
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.replay.parallel import Source
from tenure.engine.audit.replay.recovery import fence_dead_chains
from tenure.engine.audit.times.clock import iso
from tenure.gateway.tenancy import accounts
from tests.support.databases import made_up_note, query, store_chain

KEY = 1 << 40


def page_fact(kind, request=KEY, page=0, count=1):
    return PageFact(int(kind), 0, request, 0, 0, 7, page, count, 1, 0, 4 * count)


def request_fact(key):
    return RequestFact(key, f"req_{key - KEY}", 5, "Zoë's 'shop'", "key_1", None, "ab" * 16, "m", 3)


WORKER = PoolFact(0, "decode-0", "decode", 8, 4, "f")
ONE_OF_EACH = [
    WORKER,
    request_fact(KEY),
    page_fact(Kind.ALLOCATE),
    DeliveryFact(KEY, KEY, 0, 0),
    OutcomeFact(KEY, "completed", None, 2, 2),
    AfterFact(1, 0),
    made_up_note("anything", said="\0é"),
]


def test_a_link_is_the_sha256_of_the_documented_bytes():
    canonical = '[1,3,0,"' + "0" * 64 + '",[[1,1000,"outcomes",[7,"\\u00e9",null,2,0,0,0]]]]'
    head = extend(Head(3), [Record(1, 1000, OutcomeFact(7, "é", None, 2, 0))])
    assert head == (3, 1, hashlib.sha256(canonical.encode()).hexdigest())


def test_what_is_read_back_hashes_to_the_stored_link(any_database):
    head = store_chain(any_database, ONE_OF_EACH)
    with any_database.read() as connection:
        records = read_records(connection, head.chain, 0, head.seq)
        assert read_head(connection, head.chain) == extend(Head(head.chain), records)
    assert [record.fact for record in records] == ONE_OF_EACH
    assert query(any_database, "SELECT time, tenant FROM page_events") == [(iso(records[0].time), "Zoë's 'shop'")]


def test_the_database_refuses_to_change_the_log(any_database):
    store_chain(any_database, ONE_OF_EACH)
    wholesale = "REPLACE INTO {0} SELECT * FROM {0}" if any_database.file else "TRUNCATE {0}"
    for table in [links, *TABLES.values()]:
        for statement in ["UPDATE {0} SET chain = 9", "DELETE FROM {0}", wholesale]:
            with pytest.raises(DBAPIError, match="append-only"), any_database.write() as connection:
                connection.exec_driver_sql(statement.format(table.name))


@pytest.mark.parametrize("order", ["", "ORDER BY seq", "ORDER BY boot, seq", "GROUP BY boot, worker"])
def test_one_requests_pages_are_found_without_a_scan(database, order):
    sql = f"EXPLAIN QUERY PLAN SELECT * FROM page_events WHERE request_id = 'x' {order}"
    plan = [row[-1] for row in query(database, sql)]
    assert not [step for step in plan if step.startswith("SCAN")]
    assert any("cut" in step and "source=?" in step for step in plan)


def test_a_responses_verdict_and_recheck_are_found_without_reading_other_responses_notes(database):
    def steps_with(notes):
        store_chain(database, [Note("binding", None, number, "{}") for number in range(100, 100 + notes)])
        with database.read() as connection:
            steps, driver = [], connection.connection.driver_connection
            driver.set_progress_handler(lambda: steps.append(1), 1)
            connection.exec_driver_sql("SELECT 1 FROM doubted_boots UNION SELECT 1 FROM audit_differences").all()
            driver.set_progress_handler(None, 1)
        return len(steps)

    assert steps_with(1) + 1000 > steps_with(1000)


def test_an_admin_action_and_its_record_commit_together(any_database):
    def create_then_fail():
        with control.change(any_database, "someone") as change:
            accounts.create_tenant(change, "acme")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_then_fail()
    assert query(any_database, "SELECT * FROM tenants") == query(any_database, "SELECT * FROM audit_notes") == []


def test_concurrent_admin_actions_make_one_unbroken_chain(any_database):
    def create(number):
        with control.change(any_database, "someone") as change:
            accounts.create_tenant(change, f"tenant {number}")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(create, range(20)))
    with any_database.read() as connection:
        head = Head(0)
        for record in read_records(connection, 0, 0, 1000):
            head = extend(head, [record])
        assert head == read_head(connection, 0)
    assert head.seq == 40


@pytest.mark.parametrize("replayed", [False, True])
def test_the_next_start_closes_a_dead_chain_and_fences_its_writer(any_database, replayed, monkeypatch):
    facts = [WORKER, *(request_fact(KEY + n) for n in range(3))]
    facts += [
        page_fact(Kind.ALLOCATE, KEY, 0, 2),
        page_fact(Kind.SCRUB, KEY, 0, 2),
        OutcomeFact(KEY, "completed", None, 1, 1),
    ]
    facts += [page_fact(Kind.ALLOCATE, KEY + 1, 1, 2), DeliveryFact(KEY + 1, KEY + 1, 0, 0)]
    facts += [page_fact(Kind.ALLOCATE, KEY + 2, 3), page_fact(Kind.RELEASE, KEY + 2, 3)]
    dead = store_chain(any_database, facts)
    store_chain(any_database, [WORKER, page_fact(Kind.ALLOCATE)], instance="another server's")
    if replayed:  # then recovery has no need of the records that replay has passed
        catch_up(Source(any_database), dead.chain, None, CursorSigner(None, dict))
        monkeypatch.setattr("tenure.engine.audit.replay.recovery.pages", select(pages).where(false()).subquery())

    with control.change(any_database, "server") as change:
        assert fence_dead_chains(change, "here") == [dead.chain]
        assert fence_dead_chains(change, "here") == []
    lost = query(any_database, "SELECT request_id, page FROM page_events WHERE kind = 'lost' ORDER BY page")
    assert lost == [("req_1", 1), ("req_1", 2), ("req_2", 3)]
    outcomes = query(any_database, "SELECT outcome, delivered_tokens FROM audit_outcomes ORDER BY request")
    assert outcomes == [("completed", 1), ("lost", None), ("lost", 0)]
    with pytest.raises(DBAPIError), any_database.write() as connection:
        write_link(connection, dead, [Record(dead.seq + 1, 0, made_up_note("from beyond"))])


def test_sqlite_commits_reach_the_drive_even_on_macos(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "configure", sqlite_file.configure.__wrapped__)  # without the tests' shortcut
    with closing(Database(f"sqlite:///{tmp_path}/tenure.db")) as database:
        settings = {
            name: query(database, f"PRAGMA {name}")[0][0] for name in ("journal_mode", "synchronous", "fullfsync")
        }
    assert settings == {"journal_mode": "wal", "synchronous": 2, "fullfsync": 1}


def test_the_write_ahead_file_shrinks_once_a_long_reader_has_left(database):
    def write(megabytes):
        store_chain(database, [made_up_note("filler", text="x" * (1 << 20))] * megabytes)
        return Path(f"{database.file}-wal").stat().st_size

    with database.read() as reader:
        read_head(reader, 0)
        assert write(40) > 40 << 20
    write(1)
    assert write(1) <= 16 << 20


def test_no_process_can_commit_until_the_checkpoint_after_anothers_commit_is_done(database, monkeypatch):
    """Old versions of SQLite can lose commits if one does."""
    monkeypatch.setattr(sqlite_file, "LOCK_WAIT_SECONDS", 0.05)
    refusals = []

    def commit_elsewhere(*_):  # a connection goes back to the pool after its commit, and so after any checkpoint
        with (
            closing(Database(database.url)) as other,
            pytest.raises(DBAPIError, match="locked") as refusal,
            other.write(),
        ):
            pass
        refusals.append(refusal)

    event.listen(database._engine, "checkin", commit_elsewhere)
    store_chain(database, [WORKER])
    database.fold()
    event.remove(database._engine, "checkin", commit_elsewhere)
    assert len(refusals) == 2
