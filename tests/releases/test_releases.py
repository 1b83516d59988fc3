"""The two promises of a release: its programs keep working, and its data keeps opening."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import httpx2 as httpx
import pytest

from tenure.ops.settings import Settings
from tests.releases.surface import WITHDRAWN, Tour, run
from tests.support.entries import entered
from tests.support.models import REAL_MODEL
from tests.support.system import require

RELEASES = sorted(Path(__file__).parent.glob("format_*"))
ARCHIVES = [archive for release in RELEASES for archive in sorted(release.glob("*.tar.xz"))]

# These say when and where the question was asked, or are prose, whose wording is not public.
MAY_DIFFER = {"as_of", "database", "archive", "caveats"}

# In these, a server never closed its log, and nothing says why. Format 1 called that complete, which was wrong.
UNCLOSED = {"format_1/crashed", "format_1/snapshot"}

REFUSED = "SELECT tenant FROM responses WHERE outcome = 'rejected'"


def name_of(archive):
    return f"{archive.parent.name}/{archive.name.partition('.')[0]}"


@pytest.fixture
def stored(request, tmp_path):
    """A released data directory, unpacked where the `launch` fixture serves from."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    flags = ["--data-dir", tmp_path / "data"]
    if (dump := tmp_path / "data/dump.sql").exists():
        flags += ["--database-url", request.getfixturevalue("postgres")()]
        psql = require(shutil.which("psql"), "PostgreSQL's client")
        subprocess.run([psql, "-qv", "ON_ERROR_STOP=1", "-o", "/dev/null", "-f", dump, flags[-1]], check=True)
    return SimpleNamespace(
        name=name_of(request.param), flags=flags, **json.loads((tmp_path / "expected.json").read_text())
    )


def as_released(found, released):
    """`found`, without the fields that the release did not have or that may differ."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {
            name: as_released(found.get(name, "is missing"), released[name]) for name in released.keys() - MAY_DIFFER
        }
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(as_released, found, released))
    return found


@pytest.mark.parametrize("stored", ARCHIVES, indirect=True, ids=name_of)
def test_released_data_verifies_and_gives_the_released_answers(stored, tmp_path):
    assert stored.answers[0]["answer"]["ok"]
    for asked in stored.answers:
        status, answer = run(*asked["command"], *stored.flags)
        released = as_released(asked["answer"], asked["answer"])
        is_about_a_closed_boot = (released.get("server") or {}).get("ended_at")
        if stored.name in UNCLOSED and "complete" in released and not is_about_a_closed_boot:
            asked["status"], released["complete"] = 1, False
            released |= {"status": "undetermined"} if "status" in released else {}
        if asked["command"] == ["usage"]:
            # Formats 1 and 2 counted refused requests, against their own docs. Only that count is corrected.
            for refused in run("audit", "sql", REFUSED, *stored.flags)[1]["rows"]:
                [row] = [row for row in released["rows"] if row["tenant"] == refused["tenant"]]
                row["requests"] -= 1
                if "requests" in released:  # format 1 gave no totals
                    released["requests"] -= 1
        if asked["command"][-1] == "paused":
            # Format 2 answered for this name from the log's start, although it was created after an erasure.
            created = next(
                t["created_at"] for t in run("tenants", "list", *stored.flags)[1]["tenants"] if t["suspended_at"]
            )
            assert (status, answer["evidence"]["since"] >= created) == (0, True)
            continue
        assert (status, as_released(answer, released)) == (asked["status"], released), asked["command"]

    rebuilt = run("audit", "affected", "--rebuild", *stored.flags)[1]
    assert {r["request_id"]: r["source_tenants"] for r in rebuilt["responses"]} == getattr(stored, "leaks", {})
    assert run("audit", "verify", *stored.flags)[1]["problems"] == []
    for receipt in getattr(stored, "receipts", []):
        (tmp_path / "receipt.json").write_text(json.dumps(receipt))
        bodies = []
        for name, body in getattr(stored, "bodies", {}).get(receipt["request_id"], {}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(body))
            bodies += [f"--{name}", tmp_path / f"{name}.json"]
        assert run("audit", "verify-receipt", tmp_path / "receipt.json", *bodies, *stored.flags)[0] == 0
        if bodies:
            status, told = run("reproduce", "--receipt", tmp_path / "receipt.json", *bodies)
            assert (status, told["result"], told["differing_parts"]) == (1, "other_fingerprint", ["arithmetic"])
            assert "format 2" in told["explanation"]
        is_snapshot = stored.name.endswith("snapshot")  # it has no secrets, with which to open a binding
        if bodies and not is_snapshot and receipt["request_id"] not in getattr(stored, "expired", []):
            told = run("reproduce", receipt["request_id"], *bodies, *stored.flags)[1]
            build = run("audit", "request", receipt["request_id"], *stored.flags)[1]["server"]["build"]
            assert all(word in told["explanation"] for word in (build, "native/avx", "torch", receipt["fingerprint"]))


@pytest.mark.parametrize(
    "stored", [a for a in ARCHIVES if a.name.startswith(("drill", "cluster"))], indirect=True, ids=name_of
)
def test_released_data_can_be_archived_and_a_tenant_erased_from_it(stored):
    def events_and_leaks():
        events = run("audit", "sql", "SELECT * FROM page_events ORDER BY boot, seq, page, kind", *stored.flags)[1]
        return events["rows"], run("audit", "affected", "--rebuild", *stored.flags)[1]["responses"]

    before = events_and_leaks()
    assert run("audit", "archive", "--before", "0s", *stored.flags)[0] == 0
    assert run("audit", "sql", "SELECT count(*) AS n FROM audit_pages", *stored.flags)[1]["rows"] == [{"n": 0}]
    assert events_and_leaks() == before

    name = next(row["tenant"] for row in before[0] if not row["tenant"].startswith("_"))
    out_of_reach = " ".join(run("tenants", "erase", name, *stored.flags)[1]["out_of_reach"])
    assert ("before the upgrade" in out_of_reach) == stored.name.startswith("format_1")
    assert run("audit", "verify", *stored.flags)[1]["problems"] == []


@pytest.mark.parametrize(
    "stored", [a for a in ARCHIVES if a.name.startswith(("served", "crashed", "cluster"))], indirect=True, ids=name_of
)
def test_a_released_deployment_serves_on_with_its_keys_receipts_and_log(stored, launch, tiny_model):
    server = launch("--model", tiny_model, *stored.flags)

    def call(method, path, key, **options):
        return httpx.request(method, server.url + path, headers={"x-api-key": key}, trust_env=False, **options)

    expired = getattr(stored, "expired", [])
    for receipt in stored.receipts:
        again = call("GET", f"/v1/receipts/{receipt['request_id']}", stored.keys[receipt["tenant"]]).json()
        if receipt["request_id"] in expired:
            assert again["verdict"] == "unknown"
        else:
            assert {name for name in receipt if again[name] != receipt[name]} <= {"issued_at", "key_id", "signature"}
    body = {"prompt": "Hello", "user": "ann"}
    assert call("POST", "/v1/completions", stored.keys["revoked"], json=body).status_code == 401
    new = call("POST", "/v1/completions", stored.keys["acme"], json=body).json()["id"]
    assert server.stop() == 0

    logged = run("audit", "sql", "SELECT request_id, verdict FROM responses WHERE tenant = 'acme'", *stored.flags)[1]
    places = dict(zip(("data_dir", "database_url"), stored.flags[1::2], strict=False))
    entries = [(entry.request_id, entry.verdict) for entry in entered(Settings(**places), "acme").entries]
    assert sorted(entries) == sorted(tuple(row.values()) for row in logged["rows"])
    [old] = [asked["answer"]["requests"] for asked in stored.answers if "--user" in asked["command"]]
    found = run("audit", "find", "--user", "ann", *stored.flags)[1]["requests"]
    assert {row["request_id"] for row in found} == {new, *(row["request_id"] for row in old)}
    assert run("audit", "verify", *stored.flags)[1]["problems"] == []
    assert run("audit", "report", "acme", *stored.flags)[1]["status"] == ("undetermined" if expired else "not_affected")


def test_everything_that_a_release_made_public_is_still_there(launch, tiny_model, tmp_path):
    with tarfile.open(RELEASES[-1] / "drill.tar.xz") as archive:
        archive.extractall(tmp_path / "drill", filter="data")
    server = launch("--model", tiny_model, "--served-model-name", REAL_MODEL, "--context-window", 256)
    surface = Tour(tmp_path / "data", server.url, server.printed("admin"), tmp_path / "drill/data", tmp_path).take()
    for release in RELEASES:
        for kind, names in json.loads((release / "surface.json").read_text()).items():
            assert (kind, sorted(set(names) - set(surface[kind]) - WITHDRAWN)) == (kind, [])
