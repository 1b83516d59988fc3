"""Expired time is never cleared, later time still is, and no leak is forgotten."""

import pytest

from tenure.engine.audit.queries import pages, requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.sql import run_sql
from tenure.engine.audit.queries.tenant import report
from tenure.engine.audit.receipts.issuing import receipt
from tenure.engine.audit.times.clock import from_iso, iso
from tenure.engine.audit.times.period import Period
from tenure.ops.storage.opening import open_database
from tests.support.archives import archive, ask, expire, problems, use_small_segments
from tests.support.incidents import stage_incident, tamper

EXPOSURES = "SELECT * FROM exposures ORDER BY request_id, source_request_id"
FIRST_CLEAN = "SELECT request_id FROM responses WHERE verdict = 'clean' ORDER BY started_at LIMIT 1"
STRADDLING = """
    SELECT r.request_id, r.started_at FROM exposures x JOIN responses r USING (request_id)
    JOIN responses s ON s.request_id = x.source_request_id WHERE s.ended_at < r.started_at ORDER BY r.started_at
"""


def expire_the_source_of_a_later_leak(settings):
    """Returns the segments that expired, and the id of the response that read from them afterwards."""
    leaks = ask(settings, run_sql, STRADDLING)["rows"]
    leak = leaks[len(leaks) // 2]
    archive(settings, from_iso(leak["started_at"]))
    return expire(settings).segments, leak["request_id"]


def test_what_expired_is_never_cleared_and_its_taint_is_remembered(tmp_path, database_url, monkeypatch):
    use_small_segments(monkeypatch)
    settings = (incident := stage_incident(tmp_path, database_url)).settings
    exposures, whole = ask(settings, run_sql, EXPOSURES)["rows"], ask(settings, affected, Period())
    was_clean = ask(settings, run_sql, FIRST_CLEAN)["rows"][0]["request_id"]
    gone, leak = expire_the_source_of_a_later_leak(settings)
    assert (len(gone) > 1, list((tmp_path / "archive").iterdir())) == (True, [])
    later, early = Period(gone[-1].until), Period(gone[0].first_time, gone[0].last_time)

    with open_database(settings, create=False) as database, database.write() as connection:
        for table in ("cursors", "verdicts", "exposures", "waypoints"):  # so that all must come from what is left
            connection.exec_driver_sql(f"DELETE FROM replay_{table}")
    for rebuild in (False, True):
        answer = ask(settings, affected, Period(), rebuild=rebuild)
        assert (answer["complete"], answer["responses"]) == (False, whole["responses"])
        assert answer["evidence"]["covers"]["from"] == iso(later.since)
        assert 0 < answer["verdicts"]["unknown"] == whole["verdicts"]["clean"] - answer["verdicts"]["clean"]
        assert (ask(settings, run_sql, EXPOSURES)["rows"], problems(settings)) == (exposures, [])
        assert ask(settings, affected, later)["complete"]

    statuses = [ask(settings, report, period, "bakery")["status"] for period in (Period(), early, later)]
    assert statuses == ["undetermined", "undetermined", "not_affected"]
    told = ask(settings, requests.request, leak)
    assert sorted({source["source_tenant"] for source in told["sources"]} - {told["tenant"]}) == incident.leaks[leak]
    assert ask(settings, requests.request, incident.replies[-1].request_id)["complete"]
    first = ask(settings, requests.request, was_clean)
    assert (first["complete"], first["verdict"], first["pages"]) == (False, "unknown", [])
    assert ask(settings, pages.page, Period(), "decode", 0)["holders"][0]["clean_when_taken"] is None
    with open_database(settings, create=False) as database, database.read() as connection:
        assert receipt(connection, None, first["tenant"], first["request_id"]).verdict == "unknown"

    assert archive(settings).segments[0].number == len(gone)
    assert expire(settings).segments
    assert (ask(settings, affected, Period(), rebuild=True)["responses"], problems(settings)) == (
        whole["responses"],
        [],
    )


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "UPDATE audit_requests SET started = 0 WHERE seq = (SELECT min(seq) FROM audit_requests);",
            "kept from the expired segment",
        ),
        ("DELETE FROM audit_notes WHERE kind = 'expiry_remainder';", "what was kept of the expired segment"),
        ("DELETE FROM audit_notes WHERE kind = 'segment_expired'; DELETE FROM audit_expired;", "is missing from"),
        ("DELETE FROM audit_expired;", "marked as expired"),
        (
            "UPDATE replay_verdicts SET verdict = 'clean' WHERE request = (SELECT min(request) FROM replay_exposures);",
            "stored verdict",
        ),
    ],
    ids=["kept record", "remainder", "act", "index", "finding"],
)
def test_what_is_kept_of_an_expired_segment_is_verified(incident, script, expected):
    expire_the_source_of_a_later_leak(incident.settings)
    tamper(incident.settings.data_dir, script, stealthily=True)
    assert expected in " ".join(problems(incident.settings))
    assert ask(incident.settings, report, Period(), "bakery")["status"] == "undetermined"


def test_nothing_expires_unasked_or_under_a_legal_hold(incident, tenure, monkeypatch):
    use_small_segments(monkeypatch)
    segments = archive(incident.settings).segments
    folder, held = incident.settings.data_dir / "archive", segments[1].until
    kept = sum(segment.until > held for segment in segments)  # one request can span several segments
    assert "With --yes" in tenure("audit", "expire", "--before", "now", status=2).stderr
    assert tenure.json("audit", "expire", "--before", "1d", "--yes")["segments"] == 0
    tenure("audit", "hold", "case 7", "--since", iso(held), "--reason", "A court's order")
    assert len(list(folder.iterdir())) == 2 * len(segments)

    answer = tenure.json("audit", "expire", "--before", "now", "--yes", status=1)
    assert (answer["segments"], answer["holds"]) == (len(segments) - kept, ["case 7"])
    assert ask(incident.settings, report, Period(held), "bakery")["status"] == "not_affected"
    assert "case 7" in tenure("tenants", "erase", "bank", status=1).stderr
    assert [hold["reason"] for hold in tenure.json("audit", "holds")["holds"]] == ["A court's order"]

    tenure("audit", "release-hold", "case 7")
    assert tenure.json("audit", "expire", "--before", "now", "--yes")["segments"] == kept > 0
    assert all(segment["expired"] for segment in tenure.json("audit", "segments")["segments"])
    assert not list(folder.iterdir())
