"""A copy is not the original (A10)."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tenure.engine.audit.errors import NotTheOriginal
from tenure.engine.audit.times.clock import iso
from tests.support.databases import running_postgres
from tests.support.deployment import command
from tests.support.incidents import tamper
from tests.support.system import ROOT, require, wait_for

OUTSIDE = "checkpoints", "archive"


def is_cleared(tenure, name, incident):
    return any(since <= iso(incident.since) <= through for since, through in tenure.cleared(name)[1])


def files_in(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("database", "how"),
    [("sqlite", "replace"), ("sqlite", "overwrite"), ("sqlite", "beside"), ("postgresql", "replace")],
)
def test_the_time_since_a_stopped_folder_was_copied_is_not_cleared(deploy, database, how):
    tenure = deploy(database)
    tenure.serve("clinic")
    copy, before = tenure.copy(), tenure.cleared("clinic")
    leak = tenure.leak("clinic", "bank")
    tenure.restore(copy, how)

    # It answers as far as it knows. Files that were written over leave later checkpoints, which contradict it.
    assert tenure.cleared("clinic") == (("undetermined", []) if how == "overwrite" else before)
    assert "accept-restore" in tenure.json("audit", "affected", status=None)["evidence"]["caveats"][0]
    assert "tenure audit accept-restore" in tenure("serve", "--model", "/absent", status=1).errors
    assert "Nothing was changed" in tenure("audit", "accept-restore").printed
    with pytest.raises(NotTheOriginal):
        tenure.start()

    tenure.accept("--reason", "the disk died")
    tenure.serve("clinic")
    status, cleared = tenure.cleared("clinic")
    assert (status, cleared[0], len(cleared)) == ("undetermined", *before[1], 2)
    assert not is_cleared(tenure, "clinic", leak)
    assert tenure.json("audit", "verify")["problems"] == []


def test_a_copy_of_a_running_server_is_noticed_even_over_the_files_of_one_that_crashed(deploy):
    tenure = deploy()
    server = tenure.start(leaky=True)
    server.send("clinic")
    copy = tenure.copy()
    leak = server.send("bank", over_long=True)
    server.service.audit.auditor.sign()
    tenure.crash()
    tenure.restore(copy, "overwrite")
    assert tenure.accept()["accepted"]
    tenure.serve()
    assert not is_cleared(tenure, "clinic", leak)


@pytest.mark.parametrize("accepted_with_the_flag", [True, False])
def test_a_restore_is_recorded_wherever_the_checkpoints_are(deploy, accepted_with_the_flag):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    backup, leak = tenure.back_up(), tenure.leak("clinic", "bank")
    tenure.restore(backup)
    with pytest.raises(NotTheOriginal, match="is a backup"):
        tenure.start()
    tenure("audit", "accept-restore", "--yes", flags=accepted_with_the_flag)
    tenure.serve("bank")
    assert len(tenure.json("audit", "verify")["evidence"]["restores"]) == 1
    assert (tenure.cleared("clinic")[0], is_cleared(tenure, "clinic", leak)) == ("undetermined", False)
    assert len(list(tenure.checkpoint_dir.glob("orphaned/*.jsonl"))) == 1


@pytest.mark.parametrize("kind", ["copy", "back_up"])
def test_a_newer_copy_gets_back_the_checkpoints_that_the_restore_of_an_older_one_set_aside(deploy, kind):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    older = tenure.copy()
    tenure.serve("bank")
    newer, [(_, signed_through)] = getattr(tenure, kind)(), tenure.cleared("bank")[1]
    tenure.restore(older)
    tenure.accept()
    leak = tenure.leak("clinic", "bakery")
    tenure.restore(newer)
    assert tenure.accept()["copy_ends_at"] == signed_through
    tenure.serve("clinic")
    assert tenure.json("audit", "verify")["ok"]
    assert tenure.cleared("bank")[1][0][1] == signed_through
    assert not is_cleared(tenure, "clinic", leak)


def test_a_backup_can_be_restored_with_new_places_for_its_checkpoints_and_archive(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    tenure.restore(tenure.back_up())
    tenure.checkpoint_dir, tenure.archive_dir = tenure.root / "checkpoints", tenure.root / "archive"
    tenure.accept("--nothing-ran")
    tenure.serve("bank")
    assert tenure.cleared("clinic")[0] == "not_affected"


def test_the_operators_word_that_nothing_ran_clears_the_time_and_is_quoted(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    tenure.restore(tenure.copy())
    tenure.accept("--nothing-ran", "--reason", "a move for the bank")
    tenure.serve("clinic")
    notice, report = tenure("audit", "report", "clinic").printed, tenure.json("audit", "report", "clinic")
    assert (report["status"], report["evidence"]["restores"][0]["nothing_ran"]) == ("not_affected", True)
    assert ("nothing ran" in notice, "bank" in notice + str(report)) == (True, False)
    assert "a move for the bank" in tenure.json("audit", "affected")["evidence"]["caveats"][0]


def test_that_word_counts_only_under_its_signature(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    tenure.restore(tenure.copy())
    tenure.accept()
    forged = "json_set(detail, '$.nothing_ran', json('true'))"
    tamper(tenure.folder, f"UPDATE audit_notes SET detail = {forged} WHERE kind = 'backup_restored';")
    assert not tenure.json("audit", "affected", status=1)["evidence"]["restores"][0]["nothing_ran"]


@pytest.mark.parametrize("sign", ["was signed later", "a server was running"])
def test_that_word_is_refused_where_the_evidence_contradicts_it(deploy, sign):
    tenure = deploy(outside=["checkpoints"] if "signed" in sign else [])
    tenure.start() if "running" in sign else tenure.serve("clinic")
    backup = tenure.back_up()
    tenure.stop() if "running" in sign else tenure.serve("clinic")
    tenure.restore(backup)
    assert sign in tenure("audit", "accept-restore", "--yes", "--nothing-ran", status=2).errors
    assert tenure.json("audit", "accept-restore")["is_copy"]


def test_a_copy_writes_nothing_to_what_it_shares_with_the_original(deploy):
    tenure = deploy(outside=OUTSIDE)
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    tenure.serve("clinic")
    copy = tenure.copy()
    tenure("audit", "hold", "case 7")
    before, tenure.folder = files_in(tenure.checkpoint_dir, tenure.archive_dir), copy.folder
    for words in (
        "audit expire --before 0s --yes",
        "audit archive --before 0s",
        "audit rotate-key",
        "audit accept-loss signing.key",
        "tenants erase clinic",
    ):
        for flags in (True, False):
            assert "accept-restore" in tenure(*words.split(), status=1, flags=flags).errors
    tenure("tenants", "suspend", "bank"), tenure("audit", "hold", "another"), tenure("audit", "accept-restore")
    assert files_in(tenure.checkpoint_dir, tenure.archive_dir) == before


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_database_that_was_put_back_alone_is_not_the_original(deploy, database):
    tenure = deploy(database)
    tenure.serve("clinic")
    copy = tenure.copy()
    leak = tenure.leak("clinic", "bank")
    if tenure.database_url:
        tenure.database_url = copy.database_url
    else:
        shutil.copyfile(copy.folder / "tenure.db", tenure.folder / "tenure.db")
    with pytest.raises(NotTheOriginal):
        tenure.start()
    tenure.accept()
    tenure.serve()
    assert not is_cleared(tenure, "clinic", leak)
    assert tenure.json("audit", "verify")["problems"] == []


def test_a_remount_a_new_owner_and_a_new_host_name_make_no_copy(deploy, tmp_path):
    require(shutil.which("unshare") and os.geteuid() == 0, "root, to mount")
    tenure = deploy()
    tenure.serve("clinic")
    (tmp_path / "mounted").mkdir()
    script = """
        hostname another && mount --bind "$1" "$2" && chown -R 10001 "$2" && chmod -R g+rw "$2" &&
        exec "$0" -P -m tenure.ops audit accept-restore --json --data-dir "$2"
    """
    words = ["unshare", "--mount", "--uts", "sh", "-c", script, sys.executable, tenure.folder, tmp_path / "mounted"]
    assert not json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["is_copy"]


def test_a_failover_and_a_new_name_for_the_database_make_no_copy(deploy):
    with running_postgres() as primary, running_postgres(primary=primary) as standby:
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        wait_for(lambda: primary.execute("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        tenure = deploy(postgres=primary)
        tenure.start().send("clinic")
        tenure.crash()
        primary.crash()
        standby.promote()
        standby.execute("ALTER DATABASE test0 RENAME TO audit")
        tenure.database_url = standby.url_of("audit")
        tenure.serve("clinic")
        assert tenure.json("audit", "report", "clinic")["evidence"]["restores"] == []


def test_a_move_into_postgresql_takes_the_original_along(deploy, postgres):
    tenure, url = deploy(), postgres()
    tenure.serve("clinic")
    tenure("database", "move", url)
    (tenure.folder / "tenure.db.moved").rename(tenure.folder / "tenure.db")
    assert tenure.json("audit", "accept-restore")["is_copy"]
    (tenure.folder / "tenure.db").unlink()
    tenure.database_url = url
    tenure.serve("clinic")
    assert tenure.cleared("clinic")[0] == "not_affected"


@pytest.mark.parametrize(
    ("name", "lock", "is_copy"),
    [("format_2/served", True, False), ("format_2/backup", False, True), ("format_1/served", False, True)],
)
def test_an_older_format_is_taken_as_the_original_unless_it_is_a_backup(tmp_path, name, lock, is_copy):
    with tarfile.open(ROOT / f"tests/releases/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    if not lock:  # that is all that tells a backup of format 1 from its original
        (tmp_path / "data/serve.lock").unlink(missing_ok=True)
    where = "--data-dir", tmp_path / "data"
    assert ("accept-restore" in command("serve", "--model", "/absent", *where).errors) == is_copy
    assert command("audit", "accept-restore", "--yes", "--json", *where).json["accepted"] == is_copy
    assert command("audit", "verify", *where).status == 0


def test_an_export_never_uses_an_id_twice_and_says_what_became_of_an_old_cursor(deploy):
    def export(*flags):
        return list(map(json.loads, tenure("audit", "export", *flags).printed.splitlines()))

    tenure = deploy()
    tenure.start().send("clinic")
    backup, shared = tenure.back_up(), export()
    tenure.server.send("bank")
    lost_cursor = next(event for event in reversed(export()) if event["kind"] == "response")["cursor"]
    tenure.stop()
    tenure.serve("bank")
    lost = export()
    tenure.restore(backup)
    tenure("tenants", "create", "made on the copy"), tenure.accept()
    tenure.serve("bakery", "bakery")

    events = {}
    for event in (*lost, *export()):
        assert events.setdefault(event["id"], event)["time"] == event["time"]
    assert len({event["cursor"] for event in events.values()}) == len(events)
    for cursor in (lost_cursor, lost[-1]["cursor"]):
        assert "The log was restored at" in tenure("audit", "export", "--after", cursor, status=2).errors
    first_response = next(event for event in shared if event["kind"] == "response")
    assert "backup_restored" in [event["kind"] for event in export("--after", first_response["cursor"])]
