"""Doubt spreads as far as its cause, and a finding is never lost (A8, A11)."""

import json
import platform
import shutil
import sys

import pytest

from tenure.engine.audit.receipts.case import find_cases, record_difference
from tenure.ops import host
from tenure.ops.storage.inquiries import open_inquiry
from tests.support.incidents import small_pools, tamper

VERDICTS = "SELECT verdict FROM responses ORDER BY boot"
FINDINGS = "SELECT * FROM responses LEFT JOIN exposures USING (request_id) ORDER BY request_id, source_request_id"


def verdicts(tenure):
    return [row["verdict"] for row in tenure.json("audit", "sql", VERDICTS, status=None)["rows"]]


def rechecks(tenure):
    rows = tenure.json("audit", "sql", "SELECT verdict, recheck FROM responses ORDER BY 1", status=None)["rows"]
    return [tuple(row.values()) for row in rows]


def find_a_fault(tenure, **reproducing_host):
    """In the last response, as `tenure reproduce` records it."""
    request_id = tenure.json("audit", "find")["requests"][-1]["request_id"]
    settings = small_pools(tenure.folder, tenure.database_url)
    with open_inquiry(settings, "test") as inquiry:
        record_difference(inquiry, *find_cases(inquiry, [request_id]), **reproducing_host)
    return request_id


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_fault_puts_in_doubt_every_boot_with_its_fingerprint_on_its_host(deploy, database, monkeypatch):
    def serve_on(machine, kernel, **model):
        monkeypatch.setattr(host, "identity", lambda: {"machine": machine, "kernel": kernel})
        tenure.serve("clinic", **model)

    tenure = deploy(database)
    serve_on("this", "first start")
    serve_on("this", "second start", fingerprint="other kernels")
    serve_on("another", "its own")
    serve_on(None, "one that cannot name its machine")
    serve_on("a container's", "third start")
    serve_on("this", "third start")
    request_id = find_a_fault(tenure)
    serve_on("this", "fourth start")
    assert "--repaired" in tenure("models", "enable").printed
    serve_on("this", "fourth start")
    tenure("models", "enable", "--repaired")
    serve_on("this", "fourth start")

    expected = ["unknown", "clean", "clean", "unknown", "unknown", "unknown", "unknown", "unknown", "clean"]
    found = tenure.json("audit", "find", status=1)
    assert verdicts(tenure) == [row["verdict"] for row in found["requests"]] == expected
    assert (found["verdicts"]["unknown"], len(found["evidence"]["uncovered"])) == (6, 6)
    events = list(map(json.loads, tenure("audit", "export").printed.splitlines()))
    assert [event["verdict"] for event in events if event["kind"] == "response"] == expected
    [fault] = [event for event in events if event["kind"] == "reproduction_differed"]
    assert fault["doubted_boots"] == [row["boot"] for row in found["requests"] if row["verdict"] == "unknown"]
    first = tenure.json("audit", "affected", "--until", found["requests"][0]["ended_at"], status=1)
    assert first["differed_request_ids"] == [request_id]
    assert tenure.cleared("bank", "--since", found["requests"][-1]["started_at"])[0] == "not_affected"
    assert tenure.json("audit", "verify")["problems"] == []


def test_the_doubt_outlives_a_restore_of_a_backup_from_before_the_fault_was_found(deploy):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    backup = tenure.back_up()
    tenure.serve("clinic")
    find_a_fault(tenure)
    tenure.restore(backup)
    tenure.accept()
    assert verdicts(tenure) == ["unknown"]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_host_that_reproduced_is_in_doubt_too_and_no_upgrade_ends_a_doubt(deploy, database, monkeypatch):
    def serve_on(machine):
        monkeypatch.setattr(host, "identity", lambda: {"machine": machine, "kernel": f"{machine}'s"})
        tenure.serve("clinic")

    tenure = deploy(database)
    for machine in ("bystander", "reproducer", "server"):
        serve_on(machine)
    find_a_fault(tenure, machine="reproducer", kernel="reproducer's")
    monkeypatch.setattr("tenure.ops.loading.boot.build_id", lambda: "a newer build")
    serve_on("server")
    tenure("models", "enable", "--repaired")
    serve_on("server")
    assert verdicts(tenure) == ["clean", "unknown", "unknown", "unknown", "clean"]


def serve_as_format_2(tenure):
    """It made fingerprints in another way, and logged neither the weights nor the host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "identity", lambda: {"machine": None, "kernel": None})
        tenure.serve("clinic", weights=None, fingerprint="of format 2")


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)])
def test_a_fault_from_format_2_reaches_the_new_fingerprints_even_after_a_restore(deploy, database):
    tenure = deploy(database, outside=["checkpoints"])
    tenure.serve("clinic")
    backup = tenure.back_up() if database == "sqlite" else tenure.copy()
    serve_as_format_2(tenure)
    find_a_fault(tenure)
    tenure.serve("clinic")
    assert verdicts(tenure) == ["unknown"] * 3
    tenure.restore(backup)
    tenure.accept()
    tenure.serve("clinic")
    tenure("models", "enable", "--repaired")
    tenure.serve("clinic")
    assert verdicts(tenure) == ["unknown", "unknown", "clean"]


def test_a_fault_that_is_found_after_the_upgrade_may_have_been_at_work_before_it(deploy):
    tenure = deploy()
    serve_as_format_2(tenure)
    tenure.serve("clinic", fingerprint="of another model")
    tenure.serve("clinic")
    find_a_fault(tenure)
    assert verdicts(tenure) == ["unknown", "clean", "unknown"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("listed", "name"),
    [
        ("cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD  EPYC \nflags\t\t:\n", "AMD EPYC (family 25, model 17)"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd40\n", f"{platform.machine()} (implementer 0x41, part 0xd40)"),
        ("", platform.machine()),
    ],
)
def test_a_processor_is_named_with_its_models_numbers(tmp_path, listed, name):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\n{listed}\n" * 2)
    assert host.processor(tmp_path) == name


def test_a_response_still_shows_that_it_differed_after_a_restore_and_after_expiry(deploy):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    backup = tenure.back_up()
    find_a_fault(tenure)
    tenure.restore(backup)
    tenure.accept()
    assert rechecks(tenure) == [("unknown", "differed")]
    tenure("audit", "archive", "--before", "0s")
    tenure("audit", "expire", "--before", "0s", "--yes")
    assert rechecks(tenure) == [("unknown", "differed")]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_difference_that_the_verdict_explains_is_shown_and_puts_no_boot_in_doubt(deploy, database):
    tenure = deploy(database)
    tenure.leak("clinic", "bank")
    find_a_fault(tenure)
    assert rechecks(tenure) == [("clean", None), ("exposed", "differed")]
    assert [row["recheck"] for row in tenure.json("audit", "affected")["responses"]] == ["differed"]


def test_a_host_is_known_by_its_installation_and_its_kernel_and_not_by_its_name(tmp_path):
    assert host.identity(tmp_path) == {"machine": None, "kernel": None}
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    assert host.identity(tmp_path)["machine"] not in (None, "0123456789abcdef")


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("expired", [False, True])
def test_a_rebuild_that_sees_less_leaves_the_stored_findings_alone(deploy, database, expired):
    tenure = deploy(database, ["archive"])
    tenure.leak("clinic", "bank")
    tenure("audit", "archive", "--before", "0s")
    if expired:
        tenure("audit", "expire", "--before", "0s", "--yes")
    newer_key = tenure.folder / "checkpoints/keys" / f"{tenure.json('audit', 'rotate-key')['key_id']}.pem"
    before = tenure.json("audit", "sql", FINDINGS, status=None)

    def rebuild(*flags):
        answer = tenure.json("audit", "affected", "--rebuild", *flags, status=1, flags=False)
        assert (answer["affected_responses"], answer["complete"]) == (1, False)

    rebuild("--public-key", newer_key)
    rebuild("--archive-dir", tenure.root / "mistyped")
    tenure.archive_dir.rename(tenure.root / "unmounted")
    rebuild()
    (tenure.root / "unmounted").rename(tenure.archive_dir)
    after = tenure.json("audit", "sql", FINDINGS, status=None)
    assert (after["rows"], after["complete"]) == (before["rows"], before["complete"])
    assert tenure.json("audit", "verify")["problems"] == []


@pytest.mark.parametrize("script", ["", "DELETE FROM replay_cursors;"], ids=["stale", "without a cursor"])
def test_nor_does_a_rebuild_that_nobody_asked_for_lose_them_and_it_is_made_good_later(deploy, script):
    tenure = deploy(outside=["archive"])
    tenure.leak("clinic", "bank")
    tenure("audit", "archive", "--before", "0s")
    tamper(tenure.folder, script)  # this changes the schema's stamp, as an upgrade does
    shutil.move(tenure.archive_dir, tenure.root / "unmounted")
    tenure.serve()
    assert tenure.json("audit", "affected", status=1)["affected_responses"] == 1
    shutil.move(tenure.root / "unmounted", tenure.archive_dir)
    assert tenure.json("audit", "affected")["affected_responses"] == 1
    assert verdicts(tenure) == ["clean", "exposed"]


def test_sql_on_a_log_with_no_checkpoints_is_not_complete(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    shutil.rmtree(tenure.folder / "checkpoints")
    tenure("audit", "sql", "SELECT count(*) FROM exposures", status=1)
