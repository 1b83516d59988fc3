"""Archiving changes where the log is, and no answer."""

import asyncio
import itertools
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import duckdb
import pyarrow.parquet
import pytest
from sqlalchemy.exc import DBAPIError

from tenure.engine.audit.queries import requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.sql import run_sql
from tenure.engine.audit.queries.tenant import report
from tenure.engine.audit.times.clock import from_iso
from tenure.engine.audit.times.period import Period
from tenure.ops.drill.traffic import TENANTS
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tests.support.archives import ALL_EVENTS, archive, ask, events, every_answer, expire, problems, use_small_segments
from tests.support.databases import query
from tests.support.incidents import stage_incident, tamper
from tests.support.killing import stop_after_writes
from tests.support.pages import section
from tests.support.system import ROOT, wait_for


@pytest.fixture
def archived(incident, monkeypatch):
    use_small_segments(monkeypatch, 1000)
    assert len(archive(incident.settings).segments) > 1
    incident.folder = incident.settings.data_dir / "archive"
    return incident


def in_duckdb(folder, sql=ALL_EVENTS):
    with duckdb.connect() as connection:
        connection.execute(f"CREATE VIEW page_events AS FROM '{folder}/*.parquet'")
        return connection.sql(sql).to_arrow_table().to_pylist()


def size_of_pages(settings):
    with open_database(settings, create=False) as database:
        if database.file:
            return database.file.stat().st_size
        return query(database, "SELECT pg_total_relation_size('audit_pages')")[0][0]


@pytest.mark.parametrize("database_url", [pytest.param("sqlite", marks=pytest.mark.long), "postgresql"], indirect=True)
def test_every_answer_is_the_same_before_and_after_and_the_space_comes_back(tmp_path, database_url, monkeypatch):
    incident = stage_incident(tmp_path, database_url)
    settings, about = incident.settings, ([*list(incident.leaks)[:2], incident.replies[-1].request_id], TENANTS[::2])
    before, size, rows = every_answer(settings, *about), size_of_pages(settings), events(settings)
    assert all(answer["complete"] for answer in before)

    use_small_segments(monkeypatch)
    first = archive(settings, from_iso(rows[len(rows) // 2]["time"]))
    assert 0 < sum(segment.page_events for segment in first.segments) <= len(rows) // 2
    assert every_answer(settings, *about) == before
    assert (archive(settings).problems, archive(settings).segments) == ([], [])
    assert (every_answer(settings, *about), problems(settings)) == (before, [])

    assert in_duckdb(tmp_path / "archive") == rows
    assert size_of_pages(settings) < size - 50_000
    with open_database(settings, create=False) as database:
        assert query(database, "SELECT count(*) FROM audit_pages") == [(0,)]


def test_the_database_lets_only_archived_rows_go(tmp_path, database_url):
    settings = stage_incident(tmp_path, database_url, waves=10).settings
    rows = events(settings)
    assert archive(settings, from_iso(rows[len(rows) // 2]["time"])).segments
    with open_database(settings, create=False) as database:
        for table in ("audit_pages", "audit_links", "audit_archived", "audit_requests"):
            with pytest.raises(DBAPIError, match="append-only"), database.write() as connection:
                connection.exec_driver_sql(f"DELETE FROM {table} WHERE chain > 0")


def rewrite(file, _):
    table = pyarrow.parquet.read_table(file)
    pyarrow.parquet.write_table(table.slice(1), file)


def flip_a_bit(file, _):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def swap(file, other):
    contents = file.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    file.write_bytes(contents[1])


def remove(file, _):
    file.unlink()


@pytest.mark.parametrize(
    ("suffix", "harm"), [("parquet", rewrite), *itertools.product(["parquet", "zip"], [flip_a_bit, swap, remove])]
)
def test_a_file_that_is_edited_swapped_or_missing_is_found_and_clears_nobody(archived, suffix, harm):
    settings, (file, other, *_) = archived.settings, sorted(archived.folder.glob(f"*.{suffix}"))
    first = archived.replies[0].request_id
    original = shutil.copytree(archived.folder, archived.folder.with_name("original"))
    harm(file, other)

    assert any(file.name in problem for problem in problems(settings))
    assert ask(settings, report, Period(), "bakery")["status"] == "undetermined"
    assert not ask(settings, affected, Period(), rebuild=True)["complete"]
    assert not ask(settings, requests.request, first)["complete"]
    assert not ask(settings, run_sql, ALL_EVENTS)["complete"]
    refused = expire(settings)  # expiry must not turn damage into a record of removal
    assert (refused.segments, file.name in " ".join(refused.problems)) == ([], True)

    shutil.copytree(original, archived.folder, dirs_exist_ok=True)
    assert ask(settings, affected, Period(), rebuild=True)["complete"]
    assert problems(settings) == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("UPDATE audit_requests SET started = started + 1;", "do not match their hash"),
        ("DELETE FROM audit_archived;", "signed acts account for"),
        (
            "UPDATE audit_notes SET detail = json_set(detail, '$.until', 1) WHERE kind = 'segment_archived';",
            "account for 0",
        ),
        (
            "INSERT INTO audit_pages VALUES (13, 50, 0, 14, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, '', '');",
            "was inserted",
        ),
        ("UPDATE audit_links SET hash = 'f' WHERE chain > 0;", "recomputed"),
    ],
    ids=["kept record", "index", "act", "inserted", "head"],
)
def test_what_stays_in_the_database_is_still_verified(archived, script, expected):
    tamper(archived.settings.data_dir, script, stealthily=True)
    assert expected in " ".join(problems(archived.settings))


def test_a_damaged_log_is_not_archived(incident, tenure):
    tamper(incident.settings.data_dir, "UPDATE audit_pages SET step = step + 1 WHERE seq = 50;", stealthily=True)
    answer = tenure.json("audit", "archive", "--before", "now", status=1)
    assert (answer["segments"], "do not match their hash" in answer["problems"][0]) == (0, True)
    assert not list(incident.settings.data_dir.glob("archive/*"))


@pytest.mark.parametrize("command", [("audit", "snapshot"), ("backup",)])
def test_a_copy_takes_the_archive_in(incident, tenure, tmp_path, command):
    rows = events(incident.settings)
    assert tenure.json("audit", "archive", "--before", "now", "--archive-dir", tmp_path / "cold")["page_events"] == len(
        rows
    )
    tenure(*command, tmp_path / "copy")  # the log says where the archive is
    shutil.rmtree(tmp_path / "cold")
    copy = Settings(data_dir=tmp_path / "copy")
    assert (problems(copy), events(copy) == rows) == ([], True)


def test_the_archive_can_be_in_an_object_store(incident, tenure, s3, tmp_path, monkeypatch):
    use_small_segments(monkeypatch, 1000)
    settings, rows = incident.settings.model_copy(update={"archive_dir": s3}), events(incident.settings)
    first, *_ = archive(settings).segments
    assert not (settings.data_dir / "archive").exists()
    assert (tenure.json("audit", "verify")["ok"], events(settings) == rows) == (True, True)
    tenure("audit", "snapshot", tmp_path / "copy")
    assert in_duckdb(tmp_path / "copy/archive") == rows

    store, folder = pyarrow.fs.FileSystem.from_uri(s3)
    listed = len(store.get_file_info(pyarrow.fs.FileSelector(folder)))
    assert expire(settings, first.last_time + 1).segments[0] == first
    left = store.get_file_info(pyarrow.fs.FileSelector(folder))
    assert (len(left) <= listed - 2, problems(settings)) == (True, [])
    store.delete_file(left[0].path)
    assert any("is missing from s3://" in problem for problem in problems(settings))


@pytest.mark.parametrize("verb", ["archive", "expire"])
def test_a_kill_after_any_write_loses_nothing_and_counts_nothing_twice(tmp_path, verb, monkeypatch):
    incident = stage_incident(tmp_path / "data", waves=25 if verb == "archive" else 50)
    rows, leaks = events(incident.settings), ask(incident.settings, affected, Period())["responses"]
    use_small_segments(monkeypatch, 1000)
    if verb == "expire":
        archive(incident.settings)
    script = f"import sys; sys.path.append({str(ROOT)!r}); from tests.support.killing import main; main(*sys.argv[1:])"
    subprocess.run([sys.executable, "-P", "-c", script, verb, tmp_path / "data", tmp_path / "killed"], check=True)

    copies = [Settings(data_dir=folder) for folder in (tmp_path / "killed").iterdir()]
    assert (len(copies) > 6, len(leaks) > 0) == (True, True)
    for copy in copies:
        left, folder = events(copy), copy.data_dir / "archive"
        assert problems(copy) == []
        assert left == (rows if verb == "archive" else rows[len(rows) - len(left) :])
        if published := list(folder.glob("*.parquet")) and in_duckdb(folder):
            seqs = {row["seq"] for row in published}
            assert [row for row in rows if row["seq"] in seqs] == published

        assert (archive if verb == "archive" else expire)(copy).problems == []
        assert in_duckdb(folder) == rows if verb == "archive" else not list(folder.iterdir())
        assert not list(folder.glob("*.pending"))
        assert ask(copy, affected, Period(), rebuild=True)["responses"] == leaks


def test_on_postgresql_runs_that_keep_stopping_get_there_in_the_end(tmp_path, postgres):
    settings = stage_incident(tmp_path, postgres(), waves=25).settings
    rows = events(settings)

    def stop():
        raise KeyboardInterrupt

    for count in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch:
            stop_after_writes(patch, count, stop)
            try:
                archive(settings)
                break
            except KeyboardInterrupt:
                pass
        assert events(settings) == rows
    assert (count > 4, problems(settings), in_duckdb(tmp_path / "archive") == rows) == (True, [], True)


@pytest.mark.parametrize("vacuum", ["INCREMENTAL", "NONE"], ids=["a new file", "a file of format 1"])
async def test_a_server_goes_on_while_its_log_is_archived_and_its_file_shrinks(serve, tenure, tmp_path, vacuum):
    tenure("tenants", "create", "other")
    with closing(sqlite3.connect(file := tmp_path / "data/tenure.db")) as connection:
        connection.executescript(f"PRAGMA auto_vacuum = {vacuum}; VACUUM")
    server = await serve(page_size=2)
    replies = [await server.complete(list(range(10 + n, 300)), max_tokens=100) for n in range(20)]
    await server.settle()
    script = server.says("Held up")
    script.allowed.clear()
    running = asyncio.create_task(server.complete())
    try:
        before = (await server.ask("GET", f"/admin/audit/request/{replies[0].request_id}")).json
        server.database.fold()
        size = file.stat().st_size
        assert (await asyncio.to_thread(tenure.json, "audit", "archive", "--before", "now"))["page_events"] > 10_000
    finally:
        script.allowed.set()
    assert (file.stat().st_size < size, (await running).status, (await server.complete()).status) == (True, 200, 200)
    after = (await server.ask("GET", f"/admin/audit/request/{replies[0].request_id}")).json
    assert after | {"evidence": None} == before | {"evidence": None}
    assert (await server.ask("GET", "/admin/audit/verify")).json["problems"] == []


@pytest.mark.long
def test_a_server_archives_and_expires_by_itself_and_recovers_from_a_crash_afterwards(launch, tenure, tiny_model):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    server = launch("--model", tiny_model, "--archive-after", "1s", "--page-size", "4")
    answer = server.sdk(key).completions.create(model=str(tiny_model), prompt="Keep this in the cache. " * 5)
    held = f"SELECT DISTINCT pool, page FROM page_events WHERE request_id = '{answer.id}' AND kind = '{{}}' ORDER BY 2"
    wait_for(
        lambda: (
            not tenure.json("audit", "sql", "SELECT 1 FROM audit_pages WHERE kind = 5")["rows"]
            and "Archived" in server.output
        ),
        seconds=240,  # archiving has a low priority, so it is slow beside other tests
    )
    cached = tenure.json("audit", "sql", held.format("unshare"))["rows"]
    server.kill()

    server = launch("--model", tiny_model)
    assert tenure.json("audit", "sql", held.format("lost"))["rows"] == cached != []
    assert server.stop() == 0
    server = launch("--model", tiny_model, "--expire-after", "1s")
    wait_for(lambda: "Expired" in server.output, seconds=240)
    assert server.stop() == 0
    assert tenure.json("audit", "request", answer.id, status=1)["verdict"] == "unknown"
    assert tenure.json("audit", "verify")["problems"] == []


def test_the_documented_queries_run_in_duckdb(archived, monkeypatch):
    blocks = section("audit-log.md", "The archive").split("```sql\n")[1:]
    setup, *queries = [block.partition("```")[0] for block in blocks]
    monkeypatch.chdir(archived.settings.data_dir)
    with duckdb.connect() as connection:
        connection.execute(setup)
        assert len(queries) >= 3
        for sql in queries:
            sql = sql.replace("req_...", next(iter(archived.leaks)))
            assert (
                connection.execute(sql).fetchall()
                == [tuple(row.values()) for row in ask(archived.settings, run_sql, sql)["rows"]]
                != []
            )


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["audit", "archive", "--before", "soon"], "is not a time"),
        (["audit", "archive", "--before", "now", "--archive-dir", "s3://me:secret@bucket"], "may not hold a password"),
        (["serve", "--archive-after", "2026-01-01"], "should be a span"),
        (["serve", "--expire-after", "30"], "should be a span"),
    ],
)
def test_a_bad_flag_is_named(incident, tenure, words, named):
    error = tenure(*words, status=2).stderr
    assert (named in error, "secret@" in error) == (True, False)
