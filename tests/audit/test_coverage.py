"""Each edge of the evidence, from the command line and over HTTP (A8)."""

import asyncio
import json
import shutil

import pytest

from tenure.engine.audit.errors import NotTheOriginal
from tenure.engine.audit.times.clock import from_iso, iso, now_ms
from tenure.ops.drill import broken
from tests.releases.surface import run
from tests.support import damage
from tests.support.history import Unalarmed
from tests.support.incidents import stage_incident

HOUR = 3_600_000


def audit(folder, *words):
    status, answer = run("audit", *words, "--data-dir", folder)
    assert status == (not answer.get("complete", answer.get("ok", True)))
    return answer


def spans(answer):
    return [(gap["since"], gap["until"]) for gap in answer["evidence"]["uncovered"]]


@pytest.fixture
def stopped(incident):
    return incident.settings.data_dir


def test_a_stopped_servers_log_is_clear_from_its_first_record_to_its_last_checkpoint(stopped, tenure):
    [(first,)] = damage.rows_of(stopped, "SELECT time FROM audit_notes WHERE chain = 0 AND seq = 1")
    covers = {"from": iso(first), "through": damage.checkpoints_in(stopped)[-1]["time"]}
    tenure("tenants", "create", "later")  # neither this record nor those of the questions move the end
    leak = audit(stopped, "affected")["responses"][0]["request_id"]
    for question in (
        ["affected"],
        ["find"],
        ["request", leak],
        ["page", "decode-0", 0],
        ["reached", "bank"],
        ["verify"],
    ):
        evidence = audit(stopped, *question)["evidence"]
        assert (evidence["covers"], evidence["uncovered"]) == (covers, [])
    assert audit(stopped, "sql", "SELECT 1")["evidence"]["covers"] == covers

    for period in ([], ["--since", covers["from"], "--until", covers["through"]]):
        assert audit(stopped, "report", "bakery", *period)["status"] == "not_affected"
    notice = tenure("audit", "report", "bakery").stdout
    assert f"**You were not affected** from {covers['from']} through {covers['through']}." in notice


def test_time_before_the_log_after_its_end_or_in_the_future_is_named_and_never_cleared(stopped, tenure):
    covers = audit(stopped, "affected")["evidence"]["covers"]
    start, end = covers["from"], iso(from_iso(covers["through"]) + 1)
    early, earlier, future = iso(from_iso(start) - HOUR), iso(from_iso(start) - 2 * HOUR), iso(now_ms() + HOUR)
    for period, uncovered, cleared in [
        (["--since", earlier, "--until", early], [(earlier, early)], []),
        (["--until", early], [(None, early)], []),
        (["--since", end], [(end, None)], []),
        (["--since", early], [(early, start)], [covers]),
        (["--until", future], [(end, future)], [covers]),
        (["--since", early, "--until", future], [(early, start), (end, future)], [covers]),
    ]:
        report = audit(stopped, "report", "bakery", *period)
        assert (report["status"], spans(report), report["cleared"]) == ("undetermined", uncovered, cleared)
        for question in (["affected", "--tenant"], ["reached"], ["find", "--verdict", "exposed", "--tenant"]):
            assert not audit(stopped, *question, "bakery", *period)["complete"]

    notice = tenure("audit", "report", "bakery", *period, status=1).stdout
    assert "not affected" not in notice
    assert f"From {early} to {start}: The log had not begun." in notice
    assert f"From {end} to {future}: The evidence ends before this." in notice


def test_a_count_that_found_leaks_is_a_lower_bound_only_where_records_may_be_missing(stopped):
    answer = audit(stopped, "affected", "--since", "14d")
    assert (answer["complete"], len(spans(answer))) == (True, 1)
    assert audit(stopped, "affected", "--until", "tomorrow")["headline"].startswith("At least")


@pytest.mark.parametrize("label", ["kept", "removed"])
def test_a_snapshot_that_was_cut_back_with_its_checkpoints_says_where_it_ends(stopped, tmp_path, label):
    audit(stopped, "snapshot", copy := tmp_path / "evidence")
    first = damage.checkpoints_in(copy)[0]
    damage.cut_log(copy, first), damage.cut_checkpoints(copy, first)
    if label == "removed":
        (copy / "checkpoints/COPY.json").unlink()
    audit(copy, "snapshot", tmp_path / "again")

    for folder in (copy, tmp_path / "again"):
        answer = audit(folder, "affected")
        assert (answer["complete"], answer["evidence"]["covers"]["through"]) == (False, first["time"])
        assert answer["headline"].startswith("This is no all-clear")
        assert "never closed its log" in answer["evidence"]["uncovered"][0]["reason"]
        assert audit(folder, "report", "clinic")["status"] == "undetermined"


def test_a_period_takes_in_a_request_whose_data_was_read_after_it(stopped, incident):
    _, _, victim, _, reader, *_ = incident.replies
    until = audit(stopped, "request", reader.request_id)["started_at"]
    report = audit(stopped, "report", "clinic", "--until", until)
    assert victim.request_id in [row["request_id"] for row in report["disclosed"]["requests"]]
    assert audit(stopped, "reached", "clinic", "--until", until)["requests"]
    for whom in ([], ["--tenant", "clinic"]):
        assert reader.request_id in [
            r["request_id"] for r in audit(stopped, "affected", "--until", until, *whom)["responses"]
        ]
    assert audit(stopped, "report", reader.ask.tenant, "--until", until)["status"] == "not_affected"


@pytest.mark.parametrize(
    ("waves", "headline", "finding"), [(1, "were blank", "faulty"), (4, "were crossed", "your own")]
)
def test_crossed_and_blank_responses_come_first_and_are_no_all_clear(tenure, waves, headline, finding):
    stage_incident(tenure.data_dir, waves=waves)
    first_line = tenure("audit", "affected").stdout.splitlines()[0]
    assert first_line.startswith(f"1 of {waves} responses {headline}")
    notice = tenure("audit", "report", "clinic").stdout
    assert finding in notice.split("\n\n")[1]
    assert ("not affected" in notice, audit(tenure.data_dir, "report", "clinic")["status"]) == (False, "affected")


async def test_a_live_log_and_its_fresh_snapshot_are_clear_through_the_latest_response(serve, tmp_path, database_url):
    server = await serve(database_url=database_url)
    where = ["--database-url", database_url] * bool(database_url)
    await server.complete()
    asked = iso(now_ms())
    answers = [(await server.ask("GET", "/admin/audit/report/acme?until=now")).json]
    answers.append(await asyncio.to_thread(audit, tmp_path / "data", "report", "acme", "--until", "now", *where))
    await asyncio.to_thread(audit, tmp_path / "data", "snapshot", tmp_path / "evidence", *where)
    answers.append(await asyncio.to_thread(audit, tmp_path / "evidence", "report", "acme"))
    for answer in answers:
        assert (answer["status"], spans(answer), answer["verdicts"]["clean"]) == ("not_affected", [], 1)
        assert answer["evidence"]["covers"]["through"] >= asked

    after_the_copy = await asyncio.to_thread(audit, tmp_path / "evidence", "report", "acme", "--until", "now")
    assert after_the_copy["status"] == "undetermined"
    table = await server.ask("GET", "/admin/audit/sql?query=SELECT 1&format=csv")
    assert table.headers["x-tenure-covers-through"] >= asked


@pytest.mark.parametrize("database_url", [pytest.param("sqlite", marks=pytest.mark.long), "postgresql"], indirect=True)
async def test_verdicts_stay_right_and_signed_when_rebuilds_run_beside_traffic(serve, database_url):
    parts = {"guards": broken.only(), "auditor": Unalarmed}
    server = await serve(parts, context_window=256, prefill_pool_tokens=64, database_url=database_url)
    other = server.tenant("other")

    async def traffic():
        for _ in range(25):
            await server.complete([7] * 60, key=other), await server.complete([8] * 100)
            await server.service.audit.auditor.next_round()

    sending, counts = asyncio.create_task(traffic()), []
    while not sending.done():
        answer = (await server.ask("GET", "/admin/audit/affected?rebuild=true")).json
        counts.append(answer["affected_responses"])
        assert (answer["complete"], answer["evidence"]["problems"]) == (True, [])
    await server.settle()
    assert counts == sorted(counts)
    assert (await server.ask("GET", "/admin/audit/affected")).json["affected_responses"] == 25
    assert (await server.ask("GET", "/admin/audit/verify")).json["problems"] == []


async def test_a_receipt_does_not_sign_a_verdict_that_was_edited_to_clean(serve):
    server = await serve({"guards": broken.only(), "auditor": Unalarmed}, context_window=256, prefill_pool_tokens=64)
    path = f"/v1/receipts/{(await server.complete([8] * 100)).request_id}"
    assert (await server.call("GET", path)).json["verdict"] == "blank"
    with server.database.write() as connection:
        connection.exec_driver_sql("UPDATE replay_verdicts SET verdict = 'clean'")
    assert (await server.call("GET", path)).json["verdict"] == "unknown"


async def test_the_time_between_a_backup_and_its_restoring_is_never_cleared(serve, stopped, tenure, tmp_path):
    end = from_iso(audit(stopped, "affected")["evidence"]["covers"]["through"])
    await asyncio.to_thread(tenure, "backup", tmp_path / "backup")
    shutil.rmtree(stopped)
    shutil.copytree(tmp_path / "backup", stopped)
    await asyncio.to_thread(audit, stopped, "accept-restore", "--yes")
    server = await serve()

    report = (await server.ask("GET", "/admin/audit/report/bakery")).json
    [(since, until)] = spans(report)
    assert (report["status"], since, len(report["cleared"])) == ("undetermined", iso(end + 1), 2)
    assert (await server.ask("GET", f"/admin/audit/report/bakery?since={until}")).json["status"] == "not_affected"


def cut_back(folder, checkpoints_too=True):
    first = damage.checkpoints_in(folder)[0]
    damage.cut_log(folder, first, stealthily=True)
    if checkpoints_too:
        damage.cut_checkpoints(folder, first)


def test_a_label_alone_does_not_make_a_cut_log_a_whole_snapshot(stopped):
    cut_back(stopped)
    label = {"through": damage.checkpoints_in(stopped)[-1]["time"], "whole": True}
    (stopped / "checkpoints/COPY.json").write_text(json.dumps(label))
    assert audit(stopped, "report", "clinic")["status"] == "undetermined"


async def test_a_start_on_a_log_that_was_cut_back_with_its_checkpoints_does_not_vouch_for_it(serve, stopped):
    cut_back(stopped)
    with pytest.raises(NotTheOriginal, match=r"last-checkpoint\.json has signed"):
        await serve()
    await asyncio.to_thread(audit, stopped, "accept-restore", "--yes")
    server = await serve()
    report = (await server.ask("GET", "/admin/audit/report/clinic")).json
    [gap] = report["evidence"]["uncovered"]
    assert (report["status"], "cut back" in gap["reason"]) == ("undetermined", True)

    asked = (await server.ask("GET", f"/admin/audit/request/{(await server.complete()).request_id}")).json
    assert (asked["verdict"], asked["complete"]) == ("clean", True)


async def test_a_notice_names_a_crash_since_nothing_signed_tells_it_from_a_rolled_back_disk(serve, stopped):
    cut_back(stopped)
    (stopped / "last-checkpoint.json").unlink()
    server = await serve()
    [crash] = (await server.ask("GET", "/admin/audit/report/clinic")).json["evidence"]["crashes"]
    notice = (await server.ask("GET", "/admin/audit/report/clinic?format=markdown")).text
    assert f"stopped abruptly after its last checkpoint, of {crash['since']}" in notice


async def test_newer_checkpoints_than_the_database_are_set_aside_only_by_a_recorded_loss(serve, stopped, tenure):
    cut_back(stopped, checkpoints_too=False)
    assert not (await asyncio.to_thread(audit, stopped, "verify"))["ok"]
    await asyncio.to_thread(tenure, "audit", "accept-loss", "database")
    server = await serve()
    report = (await server.ask("GET", "/admin/audit/report/clinic")).json
    [(_, until)] = spans(report)
    assert (report["status"], len(list(stopped.glob("checkpoints/orphaned/*")))) == ("undetermined", 1)
    assert (await server.ask("GET", f"/admin/audit/report/clinic?since={until}")).json["status"] == "not_affected"
    assert (await server.ask("GET", "/admin/audit/verify")).json["ok"]


async def test_the_time_of_a_lost_database_is_named_as_lost(serve, stopped, tenure):
    (stopped / "tenure.db").unlink()
    await asyncio.to_thread(tenure, "audit", "accept-loss", "database")
    server = await serve()
    await server.complete()
    for path in ("report/acme", "report/acme?since=14d", "find"):
        answer = (await server.ask("GET", f"/admin/audit/{path}")).json
        assert not answer["complete"]
        assert "The log of this time was lost." in [gap["reason"] for gap in answer["evidence"]["uncovered"]]


def test_a_corrupt_file_gets_a_plain_error(stopped, tenure):
    [(page, size)] = damage.rows_of(
        stopped, "SELECT max(pageno), pgsize FROM dbstat WHERE name = 'audit_pages' AND pagetype = 'leaf'"
    )
    with (stopped / "tenure.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    assert tenure("audit", "verify", status=1).stderr.startswith("Error: The database failed")
