"""Lists of responses as CSV, and the lists that lie behind the counts."""

import csv
import io
import json
from collections import Counter

from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.requests import find
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import moment
from tenure.engine.audit.times.period import Period
from tenure.gateway.reports.spreadsheet import affected_csv
from tests.support.archives import ask


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_every_row_says_what_the_evidence_covers(incident, tenure):
    covers = tenure.json("audit", "affected")["evidence"]["covers"]
    rows = rows_of(tenure("audit", "affected", "--csv").stdout)
    assert {row["request_id"]: json.loads(row["source_tenants"]) for row in rows} == incident.leaks
    assert {(row["complete"], row["covers_from"], row["covers_through"]) for row in rows} == {
        ("True", *covers.values())
    }

    newest = rows_of(tenure("audit", "find", "--csv", "--limit", 2).stdout)
    assert [row["matches"] for row in newest] == [str(len(incident.replies))] * 2


def test_an_export_with_no_responses_is_no_all_clear(incident, tenure):
    [row] = rows_of(tenure("audit", "affected", "--csv", "--until", "2020-01-01", status=1).stdout)
    assert (row["request_id"], row["complete"], row["until"]) == ("", "False", "2020-01-02T00:00:00.000Z")
    assert "no all-clear" in row["headline"]
    assert "had not begun" in json.loads(row["uncovered"])[0]["reason"]


def test_a_name_is_never_a_formula(incident):
    answer = ask(incident.settings, affected, Period())
    answer["responses"][0] |= {"tenant": "=1+1", "source_tenants": ['@a", b', "é"]}
    row = rows_of(affected_csv(answer))[0]
    assert (row["tenant"], json.loads(row["source_tenants"])) == ("'=1+1", ['@a", b', "é"])


def test_with_readers_find_lists_exactly_what_affected_counts(incident):
    everything = ask(incident.settings, find, Period())["requests"]
    source = next(row for row in everything if row["reached_responses"])
    period = Period(None, moment(source["started_at"], now_ms()) + 1)  # it ends before anyone read that request
    for tenant in (None, source["tenant"]):
        counted = +Counter(ask(incident.settings, affected, period, tenant=tenant)["verdicts"])
        listed = ask(incident.settings, find, period, tenant, with_readers=True)["requests"]
        assert Counter(row["verdict"] for row in listed) == counted
        assert ask(incident.settings, find, period, tenant)["matches"] < counted.total()


def test_the_command_line_leads_with_whom_a_clean_request_reached(incident, tenure):
    everything = ask(incident.settings, find, Period())["requests"]
    source = next(row for row in everything if row["reached_responses"] and row["verdict"] == "clean")
    first_line = tenure("audit", "request", source["request_id"]).stdout.splitlines()[0]
    assert f"read by {source['reached_responses']} other" in first_line
