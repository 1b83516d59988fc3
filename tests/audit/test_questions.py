"""Each question, on both databases, against the shadow tags' account of an incident."""

import csv
import io
import json
from collections import Counter
from datetime import datetime

import pytest

from tenure.engine.audit.errors import BadQuestion, NotFound, TooSlow
from tenure.engine.audit.queries import pages, requests, sql, tenant
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.responses import count_verdicts
from tenure.engine.audit.retention.snapshot import take_snapshot
from tenure.engine.audit.times.period import Period
from tenure.gateway.reports import notice, spreadsheet
from tenure.ops.drill.traffic import TENANTS
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry
from tenure.ops.storage.opening import open_database
from tests.support.databases import query
from tests.support.incidents import stage_incident, tamper

EVER = Period()


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def known(request, tmp_path_factory):
    url = request.getfixturevalue("postgres")() if request.param == "postgresql" else None
    return stage_incident(tmp_path_factory.mktemp("incident"), url, seed=1)


@pytest.fixture
def inquiry(known):
    with open_inquiry(known.settings, "the responder") as inquiry:
        yield inquiry


def found(answer):
    return {response["request_id"]: response["source_tenants"] for response in answer["responses"]}


def rows(inquiry, statement, **options):
    return [tuple(row.values()) for row in sql.run_sql(inquiry, statement, **options)["rows"]]


@pytest.mark.parametrize("rebuild", [False, True])
def test_affected_finds_exactly_the_leaks_which_counting_long_prompts_does_not(known, inquiry, rebuild):
    answer = affected(inquiry, EVER, rebuild=rebuild)
    assert found(answer) == known.leaks
    assert 10 < answer["affected_responses"] == len(known.leaks) < sum(len(r.ask.prompt) > 128 for r in known.replies)
    assert (answer["complete"], answer["responses_checked"]) == (True, len(known.replies))
    assert +Counter(answer["verdicts"]) == Counter(known.truth.verdict(r.key) for r in known.replies)
    assert [r["tenant"] for r in answer["recipients"] if r["looks_like_probing"]] == ["researcher"]
    [boot] = answer["boots"]
    assert (boot["window"], boot["workers"][0]["pool_tokens"]) == (256, 128)


def test_the_exposures_view_has_every_pair(known, inquiry):
    ids = {reply.key: reply.request_id for reply in known.replies}
    pairs = {(ids[key], ids[source]) for key in ids for source in known.truth.sources(key)}
    assert set(rows(inquiry, "SELECT request_id, source_request_id FROM exposures WHERE direct OR NOT direct")) == pairs


def test_affected_narrows_to_a_tenant_on_either_side_and_to_a_period(known, inquiry):
    mine = {r.request_id for r in known.replies if r.ask.tenant == "bank"}
    assert found(affected(inquiry, EVER, tenant="bank")) == {
        i: s for i, s in known.leaks.items() if i in mine or "bank" in s
    }

    responses = affected(inquiry, EVER)["responses"]
    middle = responses[len(responses) // 2]["ended_at"]
    instant = round(datetime.fromisoformat(middle).timestamp() * 1000)
    assert set(found(affected(inquiry, Period(since=instant)))) == {
        r["request_id"] for r in responses if r["ended_at"] >= middle
    }
    assert set(found(affected(inquiry, Period(until=instant)))) == {
        r["request_id"] for r in responses if r["started_at"] < middle
    }


def test_a_mistyped_name_is_an_error_and_not_an_all_clear(inquiry):
    for ask in (
        lambda: affected(inquiry, EVER, tenant="bnak"),
        lambda: affected(inquiry, EVER, model="gpt-4"),
        lambda: tenant.report(inquiry, EVER, "bank\0"),
        lambda: requests.find(inquiry, EVER, key_id="key_typo"),
        lambda: pages.page(inquiry, EVER, "decode-7", 0),
        lambda: pages.page(inquiry, EVER, "decode-0", 32),
    ):
        with pytest.raises(BadQuestion):
            ask()
    with pytest.raises(NotFound):
        requests.request(inquiry, "req_0\0")


def test_find_matches_an_end_user_by_the_keyed_digest(known, inquiry):
    ask = known.replies[-1].ask
    expected = [r.request_id for r in known.replies if r.ask[:2] == ask[:2]]
    answer = requests.find(inquiry, EVER, tenant=ask.tenant, user=ask.user)
    assert sorted(r["request_id"] for r in answer["requests"]) == sorted(expected)
    assert requests.find(inquiry, EVER, user=ask.user, limit=1)["matches"] == sum(
        r.ask.user == ask.user for r in known.replies
    )


def test_request_names_who_wrote_each_page_that_it_read(known, inquiry):
    _, _, victim, _, reader, *_ = known.replies  # the opening's first ordinary request, and its first leak
    answer = requests.request(inquiry, f" {reader.request_id}\n")
    assert (answer["verdict"], answer["affected"]) == ("exposed", True)
    assert [entry["event"] for entry in answer["timeline"]][:: len(answer["timeline"]) - 1] == ["request", "completed"]

    decoded = [page for page in answer["pages"] if page["worker"] == "decode-0"]
    assert sum(writer["slots"] for page in decoded for writer in page["written_by"]) == len(reader.ask.prompt) + 31
    assert decoded[0]["written_by"] == [
        {"writer": reader.request_id, "tenant": "bank", "slots": 1},
        {"writer": victim.request_id, "tenant": "clinic", "slots": 15},
    ]
    assert reader.request_id in [row["request_id"] for row in requests.request(inquiry, victim.request_id)["reached"]]


def test_page_lists_its_holders_and_that_nobody_scrubbed_it(known, inquiry):
    holders = pages.page(inquiry, EVER, "decode-0", 0)["holders"]
    assert [holder["request_id"] for holder in holders[:8]] == [reply.request_id for reply in known.replies[:8]]
    assert [holder["clean_when_taken"] for holder in holders[:3]] == [True, False, False]
    assert all(holder["from"] <= holder["until"] and not holder["scrubbed_at"] for holder in holders)


@pytest.mark.parametrize("name", TENANTS)
def test_a_notice_has_all_of_a_tenants_own_and_nothing_of_anyone_elses(known, inquiry, name):
    mine = {reply.key: reply for reply in known.replies if reply.ask.tenant == name}
    others = [reply for reply in known.replies if reply.key not in mine]
    disclosed = [mine[key] for key in mine if any(key in known.truth.sources(other.key) for other in others)]
    report = tenant.report(inquiry, EVER, name)

    assert report["status"] == ("not_affected" if name == "bakery" else "affected")
    assert {r["request_id"] for r in report["received"]["requests"]} == {r.request_id for r in mine.values()} & set(
        known.leaks
    )
    assert {r["request_id"] for r in report["disclosed"]["requests"]} == {r.request_id for r in disclosed}
    assert report["disclosed"]["end_users"] == len({reply.ask.user for reply in disclosed})
    assert len(tenant.reached(inquiry, EVER, name)["requests"]) == len(disclosed)
    for text in (json.dumps(report), notice.markdown(report)):
        assert not [word for reply in others for word in (reply.request_id, reply.ask.tenant) if word in text]


def test_a_name_stays_text_in_a_notice(inquiry):
    report = tenant.report(inquiry, EVER, "bakery") | {"tenant": "<b>[x](y)*"}
    assert notice.markdown(report).startswith(r"# Data isolation notice for \<b\>\[x\]\(y\)\*")


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM replay_verdicts",
        "SELECT 1; DELETE FROM replay_verdicts",
        "COMMIT; DELETE FROM replay_verdicts",
        "WITH gone AS (DELETE FROM replay_verdicts RETURNING 1) SELECT * FROM gone",
        "ATTACH ':memory:' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA query_only = off",
        "SELEKT",
        "",
    ],
)
def test_sql_only_reads(known, inquiry, statement):
    with pytest.raises(BadQuestion):
        sql.run_sql(inquiry, statement)
    assert rows(inquiry, "SELECT count(*) FROM responses WHERE verdict <> 'pending';") == [(len(known.replies),)]


def test_sql_has_limits_of_time_and_rows(inquiry):
    with pytest.raises(TooSlow):
        sql.run_sql(
            inquiry, "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n", seconds=0.1
        )
    answer = sql.run_sql(inquiry, "SELECT tenant FROM responses WHERE tenant LIKE '%n%'", limit=2)
    assert (len(answer["rows"]), answer["truncated"]) == (2, True)


def test_text_in_a_csv_stays_text(inquiry):
    answer = sql.run_sql(inquiry, """SELECT '=1+1' AS "@a", ' +x' AS b, -5 AS b, 'one,"two"' AS c""")
    assert list(csv.reader(io.StringIO(spreadsheet.as_csv(answer)))) == [
        ["'@a", "b", "b_3", "c"],
        ["'=1+1", "' +x", "-5", 'one,"two"'],
    ]


def test_every_question_goes_on_the_record_without_the_end_users_name(inquiry):
    requests.find(inquiry, EVER, user="ZEBRA")
    sql.run_sql(inquiry, "SELECT 'it''s ZEBRA', 'req_0a' -- ZEBRA")
    asked = query(inquiry.database, "SELECT actor, detail FROM audit_notes WHERE chain = 0 ORDER BY seq DESC LIMIT 2")
    assert [(actor, json.loads(detail)["question"]) for actor, detail in asked] == [
        ("the responder", q) for q in ("sql", "find")
    ]
    assert json.loads(asked[0].detail)["query"] == "SELECT ?, 'req_0a' ?"
    assert "ZEBRA" not in str(asked)


def test_a_snapshot_verifies_answers_alike_and_holds_no_secret(known, inquiry, tmp_path):
    inquiry.update_verdicts()
    assert inquiry.verify()["problems"] == []
    take_snapshot(inquiry, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["SNAPSHOT.txt", "checkpoints", "tenure.db"]
    taken = (tmp_path / "tenure.db").read_bytes()
    assert not any(b"PRIVATE" in file.read_bytes() for file in tmp_path.rglob("*.*"))
    with open_inquiry(Settings(data_dir=tmp_path), "another") as copy:
        assert copy.verify()["ok"]
        assert found(affected(copy, EVER)) == known.leaks
        assert rows(copy, "SELECT * FROM api_keys") == []
    assert (tmp_path / "tenure.db").read_bytes() == taken


@pytest.mark.parametrize(
    "script",
    [
        "",
        "DELETE FROM replay_verdicts WHERE request % 3 = 0;",
        "UPDATE replay_verdicts SET verdict = 'pending' WHERE request % 3 = 0;",
        "DELETE FROM audit_requests WHERE request % 3 = 0;",
    ],
)
def test_the_count_of_verdicts_agrees_with_the_view(incident, script):
    tamper(incident.settings.data_dir, script)
    with open_database(incident.settings, create=False) as database, database.read() as connection:
        in_view = connection.exec_driver_sql("SELECT verdict, count(*) FROM responses GROUP BY 1").all()
        assert +Counter(count_verdicts(connection)) == dict(in_view)
