"""No part of the evidence can be lost without a refusal, and then a record."""

import asyncio
import os
import re
import shutil
import subprocess

import openai
import pytest

from tenure.engine.audit.errors import EvidenceLost
from tenure.engine.audit.evidence.losses import prepare_to_serve
from tenure.engine.audit.evidence.secret_keys import Signer
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.opening import open_database
from tests.releases.surface import run
from tests.support.incidents import disk_image
from tests.support.processes import TENURE
from tests.support.system import eventually, require, wait_for


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def replace_key(path):
    path.write_bytes(os.urandom(32)) if path.name == "digest.key" else Signer(path, path.parent / "x").rotate()


def empty(path):
    path.write_bytes(b"")


def start(incident):
    with open_database(incident.settings, create=True) as database:
        prepare_to_serve(home_of(incident.settings, database))


@pytest.mark.parametrize(
    ("name", "harm", "named"),
    [
        *(
            (f"secrets/{key}", harm, key)
            for key in ("digest.key", "signing.key")
            for harm in (remove, replace_key, empty)
        ),
        ("secrets", remove, "digest.key signing.key"),
        ("checkpoints", remove, "checkpoints"),
        ("tenure.db", remove, "database"),
        ("tenure.db", empty, "database"),
    ],
)
def test_a_loss_stops_the_start_until_it_is_restored_or_accepted(incident, tmp_path, name, harm, named):
    folder = incident.settings.data_dir
    shutil.copytree(folder, tmp_path / "kept")
    harm(folder / name)
    for _ in range(2):  # the refusal itself makes nothing new
        with pytest.raises(EvidenceLost, match=rf"(?s){re.escape(str(folder / name))}.*Restore.*accept-loss {named}`"):
            start(incident)

    shutil.copytree(folder, tmp_path / "harmed")
    disk_image(tmp_path / "kept", folder)
    start(incident)

    shutil.rmtree(folder)
    disk_image(tmp_path / "harmed", folder)
    assert run("audit", "accept-loss", *named.split(), "--data-dir", folder)[1]["lost"] == named.split()
    start(incident)
    caveats = " ".join(run("audit", "affected", "--data-dir", folder)[1]["evidence"]["caveats"])
    assert all(f"accepted the loss of the {part}" in caveats for part in named.split())


def test_lost_public_keys_come_back_from_the_signing_key(incident):
    shutil.rmtree(incident.settings.data_dir / "checkpoints/keys")
    start(incident)
    assert run("audit", "verify", "--data-dir", incident.settings.data_dir)[1]["ok"]


def test_the_commands_say_what_is_lost_and_accept_nothing_else(incident, tenure, tmp_path):
    assert "not lost" in tenure("audit", "accept-loss", "checkpoints", status=2).stderr
    (tenure.data_dir / "secrets/digest.key").unlink()
    for command in (["serve", "--model", "/absent"], ["backup", tmp_path / "backup"]):
        assert "secrets/digest.key is missing" in tenure(*command, status=2).stderr
    tenure("audit", "accept-loss", "digest.key", "--reason", "the volume died")
    sql = "SELECT actor, detail FROM audit_notes WHERE kind = 'evidence_lost'"
    [record] = tenure.json("audit", "sql", sql)["rows"]
    assert (record["actor"][:4], "the volume died" in record["detail"]) == ("cli:", True)


async def test_after_a_lost_digest_key_a_search_for_a_user_says_what_it_cannot_find(incident, serve, tenure):
    (tenure.data_dir / "secrets/digest.key").unlink()
    await asyncio.to_thread(tenure, "audit", "accept-loss", "digest.key")
    server, user = await serve(), incident.replies[0].ask.user
    await server.ask("POST", "/admin/models/enable")
    await server.complete(user=user)

    found = (await server.ask("GET", f"/admin/audit/find?user={user}")).json
    [gap] = found["evidence"]["uncovered"]
    assert (found["matches"], found["complete"], "digest.key" in gap["reason"]) == (1, False, True)
    assert (await server.ask("GET", f"/admin/audit/find?user={user}&since={gap['until']}")).json["complete"]
    assert (await server.ask("GET", "/admin/audit/report/bakery")).json["status"] == "not_affected"


async def test_after_lost_checkpoints_only_the_time_since_can_be_cleared(incident, serve, tenure):
    shutil.rmtree(tenure.data_dir / "checkpoints")
    await asyncio.to_thread(tenure, "audit", "accept-loss", "checkpoints")
    server = await serve()
    report = (await server.ask("GET", "/admin/audit/report/bakery")).json
    [gap], covers = report["evidence"]["uncovered"], report["evidence"]["covers"]
    assert (report["status"], gap["until"], report["cleared"]) == ("undetermined", covers["from"], [covers])
    since = (await server.ask("GET", f"/admin/audit/report/bakery?since={covers['from']}")).json
    assert since["status"] == "not_affected"


@pytest.mark.parametrize("name", ["tenure.db", "tenure.db-wal", "checkpoints", "secrets/signing.key"])
async def test_a_running_server_refuses_while_a_file_is_gone_and_makes_no_new_one(server, tmp_path, name):
    path = tmp_path / "data" / name
    assert (await server.complete()).status == 200
    path.rename(tmp_path / "away")
    if not name.startswith("tenure.db"):  # those are noticed at the next checkpoint, which comes with traffic
        await server.complete()
        await eventually(server.service.intake.refusal)
    assert (await server.complete()).status == 503
    await eventually(server.service.intake.refusal)
    assert ((await server.call("GET", "/ready")).status, path.exists()) == (503, False)

    (tmp_path / "away").rename(path)
    await eventually(lambda: not server.service.intake.refusal())
    assert (await server.complete()).status == 200
    assert (await server.ask("GET", "/admin/audit/verify")).json["problems"] == []


@pytest.mark.parametrize("program", ["cp", "mv"])
def test_a_running_server_refuses_once_a_backup_has_taken_its_databases_place(
    launch, tenure, tiny_model, tmp_path, program
):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    server = launch("--model", tiny_model)
    tenure("backup", tmp_path / "backup")
    subprocess.run([program, tmp_path / "backup/tenure.db", tenure.data_dir], check=True)
    with server.sdk(key) as sdk, pytest.raises(openai.InternalServerError, match="503"):
        sdk.completions.create(model=str(tiny_model), prompt="Hi")
    wait_for(lambda: "was deleted or replaced" in server.output)


def test_on_a_full_disk_commands_that_read_work_and_those_that_write_say_why_they_cannot(incident, tmp_path):
    require(shutil.which("unshare") and os.geteuid() == 0, "root, to mount")
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=4m tmpfs "$1" && cp -r "$2"/* "$1" && export TENURE_DATA_DIR="$1" || exit
        cat /dev/zero > "$1/filler"
        for words in "audit affected" "tenants list" "backup $3/backup" "models disable" "audit snapshot $1/copy"; do
            "$0" $words; echo "status $?"
        done
        rm "$1/filler" && "$0" models disable && "$0" audit verify
    """
    command = ["unshare", "--mount", "sh", "-c", script, TENURE, disk, incident.settings.data_dir, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.findall(r"status (\d)", result.stdout) == list("00011")
    assert f"{len(incident.leaks)} of {len(incident.replies)} responses were affected" in result.stdout
    assert f"the disk is full under {disk}/tenure.db" in result.stderr
    assert f"Cannot make the copy in {disk}/copy: [Errno 28] No space left" in result.stderr
