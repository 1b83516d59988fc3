"""A backup or a snapshot exists only once it is whole, and nothing is deleted that was not meant."""

import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pyarrow.parquet
import pytest

from tests.support.damage import rows_of
from tests.support.deployment import command
from tests.support.incidents import tamper
from tests.support.system import ROOT

COPIES = [["backup"], ["audit", "snapshot"]]
BINDINGS = "SELECT count(*) FROM audit_notes WHERE kind = 'binding'"


@pytest.mark.parametrize("place", ["checkpoints", "archive"])
@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_a_copy_fails_if_some_of_the_evidence_is_out_of_reach(deploy, place, mount_point_stays):
    tenure = deploy(outside=[place])
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    (tenure.root / place).rename(tenure.root / "unmounted")
    if mount_point_stays:
        (tenure.root / place).mkdir()
    for words in COPIES:
        for flags in (True, False):
            assert place in tenure(*words, tenure.root / "copy", status=1, flags=flags).errors
            assert not list(tenure.root.glob("copy*"))
        assert tenure.json(*words, tenure.new_path("partial"), "--partial", flags=False)["missing"]


def killed_in(function, *words):
    """Runs a command that is killed when it first calls a function of the standard library."""
    script = f"""
import os, pathlib, shutil
from tenure.ops import cli
{function} = lambda *_, **__: os.kill(os.getpid(), {signal.SIGKILL:d})
cli.main()
"""
    assert subprocess.run([sys.executable, "-Pc", script, *map(str, words)]).returncode == -signal.SIGKILL


@pytest.mark.parametrize(("function", "exists"), [("shutil.copytree", False), ("pathlib.Path.rmdir", True)])
def test_a_backup_that_was_killed_passes_for_none(deploy, function, exists):
    tenure = deploy()
    tenure.serve("clinic")
    folder = tenure.root / "backups/today"
    (folder if exists else folder.parent).mkdir(parents=True)
    killed_in(function, "backup", folder, "--data-dir", tenure.folder)
    assert folder.exists() == exists
    for left in folder.parent.iterdir():
        for words in (["audit", "verify"], ["serve", "--model", "/absent"]):
            assert "never finished" in command(*words, "--data-dir", left).errors
    if not exists:
        tenure("backup", folder)
        assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("outside", [[], ["archive"]])
def test_an_erasure_removes_what_a_killed_run_left_in_any_archive(deploy, outside):
    tenure = deploy(outside=outside)
    tenure.serve("clinic")
    flags = ["--archive-dir", tenure.archive_dir] if outside else []
    killed_in("pathlib.Path.replace", "audit", "archive", "--before", "0s", "--data-dir", tenure.folder, *flags)
    assert list(tenure.root.rglob("*.parquet*"))
    tenure("tenants", "erase", "clinic", flags=False)
    assert not list(tenure.root.rglob("*.parquet*"))


def test_an_erasure_reaches_the_files_that_a_lost_history_archived(deploy):
    tenure = deploy(outside=["archive"])
    tenure.serve("bank")
    backup = tenure.back_up()
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    tenure.restore(backup)
    tenure.accept()
    pseudonym = tenure.json("tenants", "erase", "clinic")["pseudonym"]
    tables = map(pyarrow.parquet.read_table, tenure.archive_dir.glob("*.parquet"))
    assert {name for table in tables for name in table["tenant"].to_pylist()} == {"bank", pseudonym}


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_bindings_go_with_their_period_and_no_other_note_can_be_deleted(deploy, database):
    tenure = deploy(database)
    tenure.serve("clinic", "bank")
    tenure("audit", "archive", "--before", "0s")
    tenure.serve("clinic")
    tenure("audit", "expire", "--before", "0s", "--yes")
    assert list(tenure.json("audit", "sql", BINDINGS, status=1)["rows"][0].values()) == [1]
    assert tenure.json("audit", "verify")["problems"] == []
    if not tenure.database_url:
        with closing(sqlite3.connect(tenure.folder / "tenure.db")) as connection:
            for kind in ("binding", "chain_opened"):
                with pytest.raises(sqlite3.IntegrityError, match="append-only"):
                    connection.execute("DELETE FROM audit_notes WHERE kind = ?", [kind])


def test_bindings_that_format_2_left_go_with_the_next_expiry_unless_that_would_hide_damage(tmp_path):
    for name in ("sound", "altered"):
        with tarfile.open(ROOT / "tests/releases/format_2/expired_drill.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    sound, altered = tmp_path / "sound/data", tmp_path / "altered/data"
    tamper(altered, "UPDATE audit_notes SET time = 0 WHERE kind = 'binding';")
    expiry = "audit", "expire", "--before", "0s", "--yes", "--data-dir"
    assert [command(*expiry, folder).status for folder in (sound, altered)] == [0, 1]
    assert [rows_of(folder, BINDINGS)[0][0] > 0 for folder in (sound, altered)] == [False, True]
    assert command("audit", "verify", "--data-dir", sound).status == 0


@pytest.mark.parametrize("span", ["6m", "6 m", "1y6m", "1.000d", "1.095 days"])
def test_nothing_is_deleted_or_held_on_a_span_with_two_readings(deploy, span):
    tenure = deploy()
    for words in (
        ["audit", "expire", "--yes", "--before"],
        ["audit", "hold", "case", "--since"],
        ["serve", "--expire-after"],
    ):
        assert "two readings" in tenure(*words, span, status=2).errors


@pytest.mark.parametrize("span", ["6mo", "6min", "1h30m", "0.5d", "1.5d", "2026-01-01 09:30:00.500"])
def test_a_span_with_one_reading_is_taken(deploy, span):
    deploy()("audit", "expire", "--yes", "--before", span)


def test_a_log_cannot_expire_before_it_is_archived(tmp_path):
    (file := tmp_path / "tenure.toml").write_text('archive_after = "7d"\nexpire_after = "6min"\n')
    refused = command("serve", "--config", file, "--data-dir", tmp_path / "data")
    assert (refused.status, "shorter than archive_after" in refused.errors) == (2, True)
