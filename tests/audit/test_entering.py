"""Each response gets its entry in the tree, and keeps it whatever is done to the log (A12)."""

import re
import sqlite3
from contextlib import closing

import msgspec
import pytest
from sqlalchemy import Engine, event

from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.receipts import entering
from tenure.engine.audit.receipts.case import find_cases, record_difference
from tenure.engine.audit.receipts.entering import Registrar
from tenure.engine.audit.records.facts import OutcomeFact
from tenure.engine.audit.replay.catch_up import Rebuild
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.tree import tables
from tenure.engine.audit.tree.checking import tree_problems
from tenure.engine.audit.tree.growing import Growth, add_leaf
from tenure.ops.settings import Settings
from tenure.ops.storage.inquiries import open_inquiry
from tests.support.archives import archive, expire, problems
from tests.support.damage import recompute, rows_of
from tests.support.entries import entered, every_entry, findings, registrar_of
from tests.support.incidents import tamper

NO_TREE = "".join(f"DELETE FROM {table.name};" for table in tables.ALL if table is not tables.state)
BYSTANDER = """(SELECT min(request) FROM replay_verdicts
                WHERE verdict = 'clean' AND request NOT IN (SELECT source FROM replay_exposures))"""


def settings_of(tenure):
    return Settings(data_dir=tenure.folder, database_url=tenure.database_url)


def verdicts(tenure, tenant):
    return [entry.verdict for entry in entered(settings_of(tenure), tenant).entries]


@pytest.fixture
def grown(incident):
    """The drill judges nothing until its server has stopped, so its responses are still waiting for their entries."""
    with registrar_of(incident.settings) as grow:
        grow()
    return incident


def test_the_entries_of_an_incident_are_what_the_shadow_tags_say(incident, grown):
    entries = every_entry(incident.settings)
    served = [reply for reply in incident.replies if reply.text is not None]
    ids = {reply.key: reply.request_id for reply in incident.replies}
    assert {entry.request_id for entry in entries} == set(ids.values())
    last = {entry.request_id: entry.verdict for entry in entries}
    assert [last[reply.request_id] for reply in served] == [incident.truth.verdict(reply.key) for reply in served]
    owners = {reply.key: reply.ask.tenant for reply in incident.replies}
    leaks = [reply.key for reply in served if reply.request_id in incident.leaks]
    sources = {ids[source] for key in leaks for source in incident.truth.sources(key) if owners[source] != owners[key]}
    assert {entry.request_id for entry in entries if entry.disclosed} == sources != set()
    assert len(set(entries)) == len(entries) <= len(ids) + len(sources)


def test_a_backlog_is_entered_in_batches_that_any_gateway_can_go_on_with(incident, grown, monkeypatch):
    expected = {entry.request_id: entry for entry in every_entry(incident.settings)}
    tamper(incident.settings.data_dir, NO_TREE, stealthily=True)
    monkeypatch.setattr(entering, "_BATCH", 40)
    with open_inquiry(incident.settings, "test") as inquiry:
        batches = 0
        while next(Registrar(inquiry.database, inquiry.digests).round(), "done") != "done":
            batches += 1
        add_leaf(inquiry.database, now_ms())
    assert batches == len(expected) // 40 > 1
    assert sorted(every_entry(incident.settings), key=str) == sorted(expected.values(), key=str)


def test_no_query_of_a_round_reads_a_whole_table_that_grows_with_traffic(incident):
    def explain(connection, cursor, statement, parameters, context, many):
        if statement.startswith("SELECT"):
            steps.extend(row[3] for row in cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    tamper(incident.settings.data_dir, NO_TREE, stealthily=True)
    steps = []
    with registrar_of(incident.settings) as grow:
        event.listen(Engine, "before_cursor_execute", explain)
        try:
            grow()
        finally:
            event.remove(Engine, "before_cursor_execute", explain)
    partial_indexes = "ix_tree_entries$", "ix_replay_verdicts$"
    small = "tenants", "tree_state", "tree_waiting", "replay_cursors", "replay_exposures", "audit_workers", "CONSTANT"
    views = r"anon_\d", "doubted_boots", r"\(subquery-\d+\)", r"\(join-\d+\)", "s$", "w$"
    harmless = "|".join([f"^SCAN ({'|'.join(small + views)})", *partial_indexes])
    assert len(steps) > 100
    assert not [step for step in steps if re.match(r"SEARCH audit_(notes|outcomes|links) .*\(chain=\?\)", step)]
    assert {step for step in steps if re.match("SCAN|.*AUTOMATIC", step) and not re.search(harmless, step)} == set()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.long
def test_a_difference_and_the_doubt_that_it_casts_are_new_entries(deploy, database):
    tenure = deploy(database)
    tenure.serve("bank", "clinic")
    [entry] = entered(settings_of(tenure), "clinic").entries
    with open_inquiry(settings_of(tenure), "test") as inquiry:
        record_difference(inquiry, *find_cases(inquiry, [entry.request_id]))
    assert tenure.json("audit", "verify")["problems"] == []  # no server has had the chance to enter it
    tenure("models", "enable", "--repaired")
    tenure.serve("bank")
    assert verdicts(tenure, "bank") == ["clean", "unknown", "clean"]
    first, later = entered(settings_of(tenure), "clinic").entries
    assert (first, later.verdict, later.differed, later.receipt) == (entry, "unknown", True, entry.receipt)


def test_a_clean_verdict_that_was_put_in_place_of_a_finding_is_not_entered_as_clean(incident):
    leak = min(incident.leaks)
    key = f"SELECT request FROM audit_requests WHERE request_id = '{leak}'"
    hide = f"UPDATE replay_verdicts SET verdict = 'clean' WHERE request = ({key});"
    tamper(incident.settings.data_dir, NO_TREE + hide, stealthily=True)
    with registrar_of(incident.settings) as grow:
        grow()
        assert (leak in findings(incident.settings, "unknown"), findings(incident.settings, "clean")) == (True, set())
        with open_inquiry(incident.settings, "test") as inquiry:
            inquiry.update_verdicts(rebuild=Rebuild.ALWAYS)
        grow()
    last = {entry.request_id: entry.verdict for entry in every_entry(incident.settings)}
    assert last == dict(rows_of(incident.settings.data_dir, "SELECT request_id, verdict FROM responses"))


@pytest.mark.parametrize(
    "edit",
    [
        f"UPDATE audit_requests SET started = -5 WHERE request = {BYSTANDER}",
        f"UPDATE audit_requests SET started = 1 << 62 WHERE request = {BYSTANDER}",
        f"UPDATE audit_requests SET sequences = 'x', request_id = x'ff' WHERE request = {BYSTANDER}",
        f"UPDATE audit_requests SET model = CAST(x'ff' AS text) WHERE request = {BYSTANDER}",
        f"UPDATE audit_outcomes SET delivered_tokens = 'many' WHERE request = {BYSTANDER}",
    ],
)
def test_a_response_whose_records_cannot_be_read_keeps_no_other_out(incident, edit):
    tamper(incident.settings.data_dir, f"{NO_TREE}{edit};", stealthily=True)
    with registrar_of(incident.settings) as grow:
        assert "cannot be read" in grow()
    assert len(every_entry(incident.settings)) == len(incident.replies) - 1


@pytest.mark.long
def test_neither_a_forged_outcome_nor_one_tenants_damaged_tree_stops_the_entries_of_others(deploy):
    tenure = deploy()
    server = tenure.start()
    grow = server.service.audit.tree.grow
    for tenant in ("clinic", "clinic", "bank"):
        server.send(tenant)
    grow(even_if_early=True)
    forged = "INSERT INTO audit_outcomes SELECT max(chain), {}, 0, 0, 'x', NULL, 0, 0, 0, 0 FROM audit_outcomes;"
    lost = "DELETE FROM tree_entries WHERE number = 0 AND tenant IN (SELECT tenant FROM tree_entries WHERE number = 1);"
    tamper(tenure.folder, forged.format(10**9) + forged.format("'text'") + lost, stealthily=True)
    for tenant in ("clinic", "bank", "bank"):
        server.send(tenant)
        grow(even_if_early=True)
    assert "an entry near number 0 is missing" in server.service.audit.tree.problem
    assert verdicts(tenure, "bank") == ["clean"] * 3


@pytest.mark.long
def test_the_tree_outlives_archiving_expiry_rotation_erasure_and_copies(deploy):
    tenure = deploy()
    tenure.leak("clinic", "bank")
    tenure("models", "enable")
    settings = settings_of(tenure)
    before = {name: entered(settings, name).entries for name in ("clinic", "bank")}
    assert (before["clinic"][-1].disclosed, before["bank"][-1].verdict) == (True, "exposed")
    assert archive(settings).segments
    assert problems(settings) == []
    assert expire(settings).segments
    tenure("audit", "rotate-key")
    tenure.serve()
    assert {name: entered(settings, name).entries for name in before} == before

    [(salt, hashed)] = rows_of(
        tenure.folder,
        "SELECT salt, m.name FROM tenants t JOIN tree_tenants m USING (pseudonym) WHERE t.name = 'clinic'",
    )
    tenure("tenants", "erase", "clinic")
    with closing(sqlite3.connect(tenure.folder / "tenure.db")) as connection:
        assert not re.search(f"clinic|{salt}", "\n".join(connection.iterdump()))
    tenure("tenants", "create", "clinic")
    tenure.serve("clinic")
    assert verdicts(tenure, "clinic") == ["clean"]
    assert rows_of(tenure.folder, "SELECT name FROM tree_tenants").count((hashed,)) == 1

    tenure("audit", "snapshot", snapshot := tenure.new_path("snapshot"))
    assert entered(Settings(data_dir=snapshot), "bank").entries == before["bank"]
    assert problems(Settings(data_dir=snapshot)) == []
    tenure.restore(tenure.back_up())
    tenure.accept()
    tenure.serve("bank")
    assert entered(settings, "bank").entries[:-1] == before["bank"]
    assert problems(settings) == []


@pytest.mark.long
def test_a_tenant_that_is_erased_during_a_round_leaves_the_tree_whole(deploy, monkeypatch):
    def erase_first(growth, database):
        monkeypatch.undo()
        tenure("tenants", "erase", "clinic")
        return growth.stored(database)

    tenure = deploy()
    tenure.serve("clinic", "bank")
    tamper(tenure.folder, NO_TREE, stealthily=True)
    with registrar_of(settings_of(tenure)) as grow:
        monkeypatch.setattr(Growth, "stored", erase_first)
        assert (grow(), grow()) == (None, None)
    assert (verdicts(tenure, "bank"), problems(settings_of(tenure))) == (["clean"], [])


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ("DELETE FROM tree_leaves WHERE number = 3", "leaf 3 is missing"),
        ("DELETE FROM tree_leaves WHERE number > 0", "it ends after 1 leaves"),
        ("UPDATE tree_leaves SET heads = '[]' WHERE number = 0", "the heads in leaf 0 were altered"),
        ("UPDATE tree_leaves SET time = 0 WHERE number = 3", "the 16 leaves from 0 on"),
        ("UPDATE tree_leaves SET seed = 7 WHERE number = 3", "cannot be read"),
        ("UPDATE tree_nodes SET hash = zeroblob(32) WHERE size = 32", "the 32 leaves from 0 on"),
        ("UPDATE tree_tenants SET name = zeroblob(32) WHERE tenant = 1", "tenant 1 of its directory"),
        ("UPDATE tree_entries SET verdict = 'clean' WHERE verdict = 'exposed'", "do not give their stored hashes"),
        ("UPDATE tree_subtrees SET latest = 0", "do not give their stored hashes"),
        ("DELETE FROM tree_entries; DELETE FROM tree_subtrees; DELETE FROM tree_roots", "committed to"),
    ],
)
def test_verify_names_damage_to_the_tree(incident, grown, edit, problem):
    with open_inquiry(incident.settings, "test") as inquiry:
        for _ in range(32):
            add_leaf(inquiry.database, now_ms(), even_if_early=True)
        with inquiry.database.read() as connection:
            assert list(tree_problems(connection)) == []
        tamper(incident.settings.data_dir, f"{edit};", stealthily=True)
        with inquiry.database.read() as connection:
            assert problem in next(tree_problems(connection))


@pytest.mark.parametrize("how", ["drops", "rewrites"])
def test_verify_names_a_leak_that_a_server_kept_out_of_the_tree(deploy, monkeypatch, how):
    def dishonest(*arguments):
        if not (entry := honest(*arguments)) or entry.verdict != "exposed":
            return entry
        return None if how == "drops" else msgspec.structs.replace(entry, verdict="clean")

    honest, tenure = entering._entry, deploy()
    monkeypatch.setattr(entering, "_entry", dishonest)
    tenure.leak("clinic", "bank")
    [(leak,)] = rows_of(tenure.folder, "SELECT request_id FROM responses WHERE verdict = 'exposed'")
    what = "the response" if how == "drops" else "a finding about the response"
    assert tenure.json("audit", "verify", status=1)["problems"] == [f"The log's Merkle tree leaves out {what} {leak}."]


@pytest.mark.parametrize("is_archived", [False, pytest.param(True, marks=pytest.mark.long)])
def test_verify_names_a_chain_that_was_rewritten_and_signed_anew(deploy, is_archived):
    tenure = deploy()
    tenure.serve("clinic")
    settings, [(chain,)] = settings_of(tenure), rows_of(tenure.folder, "SELECT chain FROM audit_outcomes")
    tamper(tenure.folder, "UPDATE audit_requests SET trace_id = 'other'; DELETE FROM replay_cursors;")
    recompute(tenure.folder)
    for file in (tenure.folder / "checkpoints").glob("*.jsonl"):
        file.unlink()
    with open_inquiry(settings, "test") as inquiry, inquiry.database.read() as connection:
        inquiry.home.checkpoint_writer(chain).write(now_ms(), [read_head(connection, each) for each in (0, chain)])
    tenure("audit", "affected", "--rebuild")
    if is_archived:
        assert archive(settings).segments
    assert [f"Chain {chain} was cut or rewritten" in each for each in problems(settings)] == [False, True]
    assert tenure.cleared("clinic") == ("undetermined", [])
    tamper(tenure.folder, NO_TREE, stealthily=True)
    assert problems(settings) == []  # nothing but the tree gave it away


@pytest.mark.long
def test_a_response_that_a_crash_cut_short_is_entered_by_the_next_server(deploy, monkeypatch):
    tenure = deploy()
    server = tenure.start()
    append = server.service.audit.log.append
    monkeypatch.setattr(server.service.audit.log, "append", lambda fact: isinstance(fact, OutcomeFact) or append(fact))
    server.send("clinic")
    tenure.crash()
    tenure.serve()
    [entry] = entered(settings_of(tenure), "clinic").entries
    assert (entry.outcome, entry.delivered_tokens) == ("lost", None)
