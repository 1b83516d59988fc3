"""Every way of altering the log is found, and none of them yields an all-clear."""

import os
import shutil
import subprocess

import pytest

from tenure.engine.audit.log import control, switch
from tenure.engine.audit.log.store import read_links, read_records
from tenure.engine.audit.log.tables import TABLES
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.pages import page
from tenure.engine.audit.queries.requests import request
from tenure.engine.audit.queries.tenant import report
from tenure.engine.audit.records.chain import extend
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.replay import follower
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.provenance import Provenance
from tenure.engine.audit.times.period import Period
from tenure.gateway.reports import notice
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import checkpoints_of
from tenure.ops.storage.inquiries import open_inquiry
from tenure.ops.storage.opening import open_database
from tests.support.damage import retally
from tests.support.databases import query
from tests.support.incidents import on_every_table, stage_incident, tamper
from tests.support.processes import TENURE
from tests.support.system import require

BOOT = 13  # after six tenants and their keys
A_READ = "(SELECT max(seq) FROM audit_pages WHERE kind = 3 AND seq < 500)"
HALF = "(SELECT max(last_seq) FROM audit_links WHERE last_seq < 500)"
BANK, SCHOOL = (f"(SELECT pseudonym FROM tenants WHERE name = '{name}')" for name in ("bank", "school"))


ALTERATIONS = {
    "edited": (f"UPDATE audit_pages SET slot_count = 1, step = 0 WHERE seq = {A_READ};", "do not match their hash"),
    "retyped": (f"UPDATE audit_pages SET page = x'00' WHERE seq = {A_READ};", "do not match their hash"),
    "retyped as what JSON calls null": (
        "UPDATE audit_pages SET transfer = 9e999 WHERE kind = 1;",
        "do not match their hash",
    ),
    "request retyped": ("UPDATE audit_requests SET tenant = x'ff', prompt_tokens = 9e999;", "do not match their hash"),
    "renamed": (f"UPDATE audit_requests SET tenant = {BANK} WHERE tenant = {SCHOOL};", "do not match their hash"),
    "names swapped": (
        "UPDATE tenants SET name = 'x' WHERE name = 'bank'; UPDATE tenants SET name = 'bank' WHERE name = 'school';",
        "do not give its pseudonym",
    ),
    "name removed": ("DELETE FROM tenants WHERE name <> 'bakery';", "no signed act erased it"),
    "marked as archived": (f"INSERT INTO audit_archived VALUES ({BOOT}, 400);", "signed acts account for 0"),
    "marked as expired": (f"INSERT INTO audit_expired VALUES ({BOOT}, 400);", "signed acts account for 0"),
    "removed": (f"DELETE FROM audit_pages WHERE seq = {A_READ};", "was removed"),
    "inserted": (
        f"INSERT INTO audit_notes VALUES ({BOOT}, 400, 0, 'x', NULL, NULL, '{{}}');",
        "record 400 was inserted",
    ),
    "appended": (
        f"INSERT INTO audit_notes VALUES ({BOOT}, 99999, 0, 'x', NULL, NULL, '{{}}');",
        "99999 of audit_notes is in no link",
    ),
    "reordered": (
        "UPDATE audit_workers SET seq = -seq; UPDATE audit_workers SET seq = 8 + seq;",  # pools are records 1, 3, 5, 7
        "do not match their hash",
    ),
    "link removed": (f"DELETE FROM audit_links WHERE last_seq = {HALF};", "are missing"),
    "link edited": (f"UPDATE audit_links SET hash = 'f' WHERE last_seq = {HALF};", "do not match their hash"),
    "link garbled": (f"UPDATE audit_links SET last_seq = 'x' WHERE last_seq = {HALF};", f"Chain {BOOT}"),
    "tail cut": (on_every_table(f"chain = {BOOT} AND {{}} > {HALF}"), "tail was cut off"),
    "tail and close cut": (
        on_every_table(f"chain = {BOOT} AND {{0}} > {HALF} OR chain = 0 AND {{0}} > {BOOT}"),
        f"Chain {BOOT}: its tail was cut off",
    ),
    "writer removed": (on_every_table(f"chain = {BOOT} OR chain = 0 AND {{}} >= {BOOT}"), "missing altogether"),
    "admin action edited": (
        "UPDATE audit_notes SET actor = 'nobody' WHERE chain = 0 AND seq = 3;",
        "Chain 0: records 3 to 3",
    ),
    "registration garbled": (
        f"UPDATE audit_notes SET detail = '[' WHERE chain = 0 AND seq = {BOOT};",
        "not registered",
    ),
    "last admin link removed": (
        "DELETE FROM audit_links WHERE chain = 0 AND last_seq = (SELECT max(seq) FROM audit_notes WHERE chain = 0);",
        "is in no link",
    ),
    "everything removed": (on_every_table("{} > 0"), "another log"),
}


def ask(incident, question, *arguments, **options):
    with open_inquiry(incident.settings, "test", options.pop("pinned", ())) as inquiry:
        return question(inquiry, *arguments, **options)


def problems(incident, **options):
    return " ".join(ask(incident, lambda inquiry: inquiry.verify(), **options)["problems"])


def recompute(incident):
    """What a careful attacker does next."""
    with open_database(incident.settings, create=False) as database, database.read() as connection:
        script, head = "", Head(BOOT)
        for link in read_links(connection, BOOT, 0, 10**9, 10**9):
            head = extend(head, read_records(connection, BOOT, head.seq, link.last_seq))
            script += f"UPDATE audit_links SET hash = '{head.hash}' WHERE chain = {BOOT} AND last_seq = {head.seq};"
    tamper(incident.settings.data_dir, script + on_every_table(f"chain = 0 AND {{}} > {BOOT}"))


def test_an_untouched_log_verifies_with_only_the_public_key(incident):
    shutil.rmtree(incident.settings.data_dir / "secrets")
    answer = ask(incident, lambda inquiry: inquiry.verify())
    assert (answer["ok"], answer["problems"]) == (True, [])
    with open_database(incident.settings, create=False) as database:
        assert answer["records"] + 1 == sum(
            query(database, f"SELECT count(*) FROM {t.name}")[0][0] for t in TABLES.values()
        )


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_an_alteration_is_found_and_clears_nobody(incident, alteration):
    script, expected = ALTERATIONS[alteration]
    tamper(incident.settings.data_dir, script)
    assert expected in problems(incident)

    answer = ask(incident, affected, Period())
    assert not answer["complete"]
    assert {response["request_id"] for response in answer["responses"]} <= set(incident.leaks)
    verdict = ask(incident, report, Period(), "bakery")
    assert verdict["status"] == "undetermined"
    assert "not affected" not in notice.markdown(verdict)
    assert expected in problems(incident), "asking changed the evidence"
    with open_database(incident.settings, create=False) as database, control.change(database, "test") as change:
        switch.disable(change, None, "it still works")


def test_damage_makes_unknown_only_what_it_could_have_touched(incident):
    tamper(incident.settings.data_dir, ALTERATIONS["removed"][0])
    verdicts = ask(incident, affected, Period())["verdicts"]
    assert 0 < verdicts["unknown"] < verdicts["clean"]
    assert verdicts["exposed"] > len(incident.leaks) / 2


def test_a_recomputed_chain_is_found_by_the_checkpoints_alone(incident):
    tamper(incident.settings.data_dir, "UPDATE audit_requests SET tenant = 'bank';")
    recompute(incident)
    assert f"Chain {BOOT}: it was recomputed between records" in problems(incident)
    answer = ask(incident, affected, Period())
    assert (answer["complete"], answer["verdicts"]["unknown"] > 0) == (False, True)

    shutil.rmtree(incident.settings.data_dir / "checkpoints")
    caveats = " ".join(ask(incident, affected, Period())["evidence"]["caveats"])
    assert "No signed checkpoint" in caveats
    assert f"Boot {BOOT} was never closed" in caveats


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE replay_verdicts SET verdict = 'clean' WHERE request = {}",
        "DELETE FROM replay_verdicts WHERE request = {}",
        "DELETE FROM replay_exposures WHERE request = {}",
    ],
)
def test_an_edited_verdict_is_found_and_a_rebuild_restores_it(incident, statement):
    leak = next(reply for reply in incident.replies if reply.request_id in incident.leaks)
    with open_database(incident.settings, create=False) as database, database.write() as connection:
        connection.exec_driver_sql(statement.format(leak.key))
    assert not ask(incident, affected, Period())["complete"]
    assert ask(incident, report, Period(), "bakery")["status"] == "undetermined"
    assert leak.request_id in problems(incident)
    assert ask(incident, affected, Period(), rebuild=True)["affected_responses"] == len(incident.leaks)
    assert problems(incident) == ""


def test_a_forged_tally_is_not_signed_and_so_is_not_believed(incident):
    tamper(
        incident.settings.data_dir, "UPDATE replay_verdicts SET verdict = 'clean'; DELETE FROM replay_exposures;", True
    )
    retally(incident.settings.data_dir)
    answer = ask(incident, affected, Period())
    assert (answer["complete"], answer["affected_responses"]) == (True, len(incident.leaks))


def test_signed_verdicts_spare_a_question_the_replay_even_on_a_snapshot(incident, tenure, tmp_path, monkeypatch):
    tenure("audit", "snapshot", tmp_path / "evidence")
    monkeypatch.setattr(Provenance, "_event", None)
    for folder in (incident.settings.data_dir, tmp_path / "evidence"):
        incident.settings = Settings(data_dir=folder)
        answer = ask(incident, affected, Period())
        assert (answer["complete"], answer["affected_responses"]) == (True, len(incident.leaks))


def test_a_rebuild_never_shows_a_settled_verdict_as_anything_else(incident, monkeypatch):
    seen, advance = set(), Follower.advance
    with open_database(incident.settings, create=False) as database:

        def look_and_advance(*arguments):
            seen.add(tuple(map(tuple, query(database, "SELECT request_id, verdict FROM responses ORDER BY 1"))))
            return advance(*arguments)

        monkeypatch.setattr(follower, "_BATCH_RECORDS", 100)
        monkeypatch.setattr(Follower, "advance", look_and_advance)
        assert ask(incident, affected, Period(), rebuild=True)["affected_responses"] == len(incident.leaks)
    [verdicts] = seen
    assert "pending" not in dict(verdicts).values()


def test_on_a_damaged_log_nobody_is_named_as_the_writer_of_slots_that_replay_did_not_see(incident):
    leak = next(reply for reply in incident.replies if reply.request_id in incident.leaks)
    tamper(incident.settings.data_dir, f"UPDATE audit_pages SET time = 0 WHERE request = {leak.key} AND kind = 3;")
    kept = ask(incident, request, leak.request_id)
    assert (kept["verdict"], kept["complete"]) == ("exposed", False)  # as it was found before the damage
    tamper(incident.settings.data_dir, "DELETE FROM replay_verdicts; DELETE FROM replay_exposures;")
    answer = ask(incident, request, leak.request_id)
    writers = {writer["writer"] for read in answer["pages"] for writer in read["written_by"]}
    assert (answer["verdict"], answer["complete"], writers) == ("unknown", False, {"unknown"})
    assert True not in {
        holder["clean_when_taken"] for holder in ask(incident, page, Period(), "decode-0", 0)["holders"]
    }


def test_a_view_that_hides_rows_is_found(incident):
    tamper(
        incident.settings.data_dir,
        "DROP VIEW exposures; CREATE VIEW exposures AS SELECT 1; DELETE FROM page_kinds WHERE code = 3;",
    )
    assert "view exposures" in problems(incident)
    assert "table page_kinds" in problems(incident)


def test_an_edited_checkpoint_is_found_and_a_torn_last_line_is_not_one(incident):
    [file] = checkpoints_of(incident.settings).files()
    file.write_bytes(file.read_bytes() + b'{"object":"tenure.check')
    assert problems(incident) == ""
    file.write_bytes(file.read_bytes().replace(b'"time":"2', b'"time":"1', 1))
    assert "line 1: it was altered after it was signed" in problems(incident)


def test_old_checkpoints_verify_after_a_rotation_and_only_pinned_keys_are_believed(incident, tenure):
    keys = checkpoints_of(incident.settings).key_folder
    [old] = keys.iterdir()
    new = keys / f"{tenure.json('audit', 'rotate-key')['key_id']}.pem"
    assert problems(incident) == problems(incident, pinned=[old, new]) == ""
    assert "not among the trusted" in problems(incident, pinned=[new])


def test_postgresql_notices_a_disabled_trigger_too(postgres, tmp_path):
    incident = stage_incident(tmp_path, postgres(), waves=8)
    assert ask(incident, affected, Period())["complete"]
    with open_database(incident.settings, create=False) as database, database.write() as connection:
        connection.exec_driver_sql("ALTER TABLE audit_pages DISABLE TRIGGER ALL")
        connection.exec_driver_sql("DELETE FROM audit_pages WHERE kind = 3")
        connection.exec_driver_sql("ALTER TABLE audit_pages ENABLE TRIGGER ALL")
    assert not ask(incident, affected, Period())["complete"]
    assert "was removed" in problems(incident)


def test_the_database_alone_is_enough_and_the_answer_says_what_it_lacked(incident, tmp_path):
    (tmp_path / "alone").mkdir()
    shutil.copy(incident.settings.data_dir / "tenure.db", tmp_path / "alone")
    incident.settings = Settings(data_dir=tmp_path / "alone")
    answer = ask(incident, affected, Period())
    assert (answer["complete"], answer["affected_responses"]) == (True, len(incident.leaks))
    assert answer["evidence"]["covers"] == {"from": None, "through": None}
    assert not ask(incident, affected, Period(), tenant="bakery")["complete"]
    assert ask(incident, report, Period(), "bakery")["status"] == "undetermined"
    copied, unsigned = answer["evidence"]["caveats"]
    assert ("is a copy" in copied, "No signed checkpoint" in unsigned) == (True, True)
    assert [path.name for path in (tmp_path / "alone").iterdir()] == ["tenure.db"]


def test_forensics_works_on_a_read_only_mount(incident):
    require(shutil.which("unshare") and os.geteuid() == 0, "root, to mount")
    folder = incident.settings.data_dir
    script = 'mount --bind "$1" "$1" && mount -o remount,ro,bind "$1" && export TENURE_DATA_DIR="$1" && '
    script += '"$0" audit verify && "$0" audit affected --rebuild'
    printed = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, TENURE, folder], capture_output=True, text=True, check=True
    ).stdout
    assert f"{len(incident.leaks)} of {len(incident.replies)} responses were affected" in printed
    assert f"Evidence: {folder}/tenure.db" in printed
    assert "read-only" in printed


def test_an_edit_that_keeps_the_tally_still_clears_nobody(incident):
    with open_database(incident.settings, create=False) as database, database.write() as connection:
        connection.exec_driver_sql("UPDATE replay_exposures SET source = -source")
    assert ask(incident, report, Period(), "bakery")["status"] == "undetermined"


def test_a_locked_database_can_still_be_questioned_and_preserved(incident, tenure, tmp_path):
    with open_database(incident.settings, create=False) as database, database.write():
        assert "The database is locked" in tenure("audit", "affected").stdout
        tenure("audit", "snapshot", tmp_path / "evidence")
    incident.settings = Settings(data_dir=tmp_path / "evidence")
    assert ask(incident, affected, Period())["affected_responses"] == len(incident.leaks)
