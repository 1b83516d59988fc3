"""A restriction outlives a restore (A11)."""

import json
import shutil
import tarfile

import duckdb
import pytest

from tenure.engine.audit.errors import EvidenceLost
from tests.support.deployment import Copy
from tests.support.system import ROOT, wait_for

ACTIONS = {"key_revoked", "key_expiry_set", "tenant_suspended", "tenant_closed", "tenant_erased", "hold_placed"}
ACTIONS |= {"model_disabled", "signing_key_rotated"}


def restrict(tenure):
    """Returns the key that it retires."""
    retired = (tenure.folder / "secrets/signing.key").read_bytes()
    tenure("keys", "revoke", tenure.keys["clinic"]["key_id"])
    tenure("keys", "rotate", tenure.keys["bank"]["key_id"], "--grace", "1h")
    tenure("tenants", "suspend", "bank"), tenure("tenants", "erase", "bakery")
    tenure("audit", "hold", "case 7"), tenure("models", "disable", "chat"), tenure("audit", "rotate-key")
    return retired


def restrictions_of(tenure):
    keys = {key["key_id"]: key for key in tenure.json("keys", "list")["keys"]}
    return (
        keys[tenure.keys["clinic"]["key_id"]]["status"],
        keys[tenure.keys["bank"]["key_id"]]["expires_at"],
        [(each["tenant"], bool(each["suspended_at"])) for each in tenure.json("tenants", "list")["tenants"]],
        [hold["name"] for hold in tenure.json("audit", "holds")["holds"]],
        tenure.json("audit", "accept-restore")["is_copy"],
    )


def names_in(archive):
    return {name for (name,) in duckdb.sql(f"SELECT DISTINCT tenant FROM '{archive}/*.parquet'").fetchall()}


@pytest.mark.parametrize(
    ("database", "outside", "take", "how"),
    [
        ("sqlite", ["checkpoints"], "back_up", "replace"),
        ("sqlite", ["checkpoints", "archive"], "back_up", "replace"),
        ("sqlite", ["checkpoints", "archive"], "copy", "replace"),
        ("sqlite", [], "back_up", "beside"),
        ("postgresql", ["checkpoints"], "copy", "replace"),
    ],
)
def test_each_is_applied_again_wherever_its_file_survives(deploy, database, outside, take, how):
    tenure = deploy(database, outside)
    tenure.serve("clinic", "bakery")
    tenure("audit", "archive", "--before", "0s")
    copy, retired = getattr(tenure, take)(), restrict(tenure)
    expected = restrictions_of(tenure)
    for _ in range(2 if how == "replace" else 1):  # nor does a second restore of the same copy undo them
        tenure.restore(copy, how)
        listed = tenure.json("audit", "accept-restore")
        assert {each["action"] for each in listed["applied_again"]} == ACTIONS
        assert (listed["live"]["tenants"], listed["live"]["keys"], listed["live"]["models"]) == (["clinic"], [], [])
        tenure.accept()
        assert restrictions_of(tenure) == expected
        assert (tenure.folder / "secrets/signing.key").read_bytes() != retired
        assert "bakery" not in names_in(tenure.archive_dir or tenure.folder / "archive")
        assert tenure.start(name="renamed").service.models.find().switch.reason
        tenure.stop()
        assert tenure.json("audit", "verify")["problems"] == []


def test_where_no_file_survives_the_operator_is_shown_what_becomes_live(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    admin, backup = tenure.json("admins", "create", "ops", "--role", "operator"), tenure.back_up()
    signing_key = tenure.json("audit", "affected")["evidence"]["signing_keys"][0]
    restrict(tenure)
    tenure.restore(backup)
    shown = tenure("audit", "accept-restore").printed
    for name in (*tenure.keys, *(key["key_id"] for key in tenure.keys.values()), admin["key_id"], "chat", signing_key):
        assert name in shown
    assert ("None was found" in shown, "Legal holds: none" in shown) == (True, True)


def test_a_restriction_that_was_lifted_stays_lifted(deploy):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    backup = tenure.back_up()
    tenure("tenants", "suspend", "bank"), tenure("audit", "hold", "case"), tenure("models", "disable")
    tenure("tenants", "resume", "bank"), tenure("audit", "release-hold", "case"), tenure("models", "enable", "chat")
    tenure.restore(backup)
    assert tenure.accept()["applied_again"] == []


def test_a_database_that_was_put_back_while_no_server_ran_is_noticed_by_its_restrictions(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    copy = tenure.copy()
    tenure("keys", "revoke", tenure.keys["clinic"]["key_id"])
    shutil.copyfile(copy.folder / "tenure.db", tenure.folder / "tenure.db")
    assert "lacks restrictions" in tenure("serve", "--model", "/absent", status=1).errors
    assert [each["action"] for each in tenure.accept("--nothing-ran")["applied_again"]] == ["key_revoked"]


def test_a_running_server_keeps_those_of_an_operator_who_cannot_reach_the_checkpoints(deploy):
    tenure = deploy("postgresql")
    tenure.start()
    folder, tenure.folder = tenure.folder, tenure.root / "on another host"
    assert tenure("tenants", "suspend", "bank").errors == ""
    wait_for(lambda: list(folder.glob("checkpoints/restrictions/*.json")))


def test_a_file_that_cannot_be_read_is_named_and_not_passed_over(deploy):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve()
    backup = tenure.back_up()
    tenure("tenants", "suspend", "bank")
    [file] = tenure.checkpoint_dir.glob("restrictions/*")
    file.write_text(json.dumps(json.loads(file.read_text())["detail"]))
    tenure.restore(backup)
    assert "cannot be read" in tenure("audit", "accept-restore", "--yes").printed
    tenure.serve()


def test_a_hold_is_kept_with_the_archive_and_binds_every_copy_that_shares_it(deploy):
    tenure = deploy(outside=["archive"])
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    original, tenure.folder = tenure.folder, tenure.copy().folder
    tenure.accept()
    copy, tenure.folder = tenure.folder, original
    tenure("audit", "hold", "case 7", flags=False)
    tenure.folder = copy
    assert tenure.json("audit", "expire", "--before", "0s", "--yes", status=1)["holds"] == ["case 7"]
    assert "legal hold" in tenure("tenants", "erase", "clinic", status=1).errors
    assert names_in(tenure.archive_dir) == {"clinic"}


def test_a_hold_in_an_object_store_survives_the_loss_of_all_else(deploy, s3):
    tenure = deploy()
    tenure.archive_dir = s3
    tenure.serve("clinic")
    tenure("audit", "archive", "--before", "0s")
    backup = tenure.back_up()
    tenure("audit", "hold", "case 7")
    tenure.archive_dir = None
    tenure.restore(backup)
    assert tenure.accept()["live"]["holds"] == ["case 7"]


def test_an_erasure_is_not_repeated_on_a_copy_that_was_put_under_a_hold_for_it(deploy):
    tenure = deploy(outside=["checkpoints"])
    tenure.serve("clinic")
    backup = tenure.back_up()
    tenure("tenants", "erase", "clinic")
    tenure.restore(backup)
    tenure("audit", "hold", "who was it")
    assert "who was it" in tenure("audit", "accept-restore", "--yes", status=2).errors
    assert "clinic" in tenure("tenants", "list").printed


def test_a_retired_signing_key_does_not_sign_again(deploy):
    tenure = deploy()
    tenure.serve()
    retired = (key := tenure.folder / "secrets/signing.key").read_bytes()
    tenure("audit", "rotate-key")
    key.write_bytes(retired)
    with pytest.raises(EvidenceLost, match="was retired"):
        tenure.start()


def test_a_rotation_finds_the_checkpoints_of_a_running_server_by_itself(deploy):
    tenure = deploy()
    tenure.serve("clinic")
    tenure.checkpoint_dir = shutil.copytree(tenure.folder / "checkpoints", tenure.root / "elsewhere")
    tenure.start()
    new = tenure.json("audit", "rotate-key", flags=False)["key_id"]
    tenure.server.send("clinic")
    answer = tenure.json("audit", "affected", flags=False)
    assert (answer["complete"], new in answer["evidence"]["signing_keys"]) == (True, True)
    tenure.stop()
    tenure.checkpoint_dir.rename(tenure.root / "unmounted")
    assert "lacks the signed checkpoints" in tenure("audit", "rotate-key", status=2, flags=False).errors


def test_they_reach_a_copy_from_format_1_whose_tenants_got_other_pseudonyms(deploy):
    tenure = deploy()
    with tarfile.open(ROOT / "tests/releases/format_1/served.tar.xz") as archive:
        for name in ("original", "copy"):
            archive.extractall(tenure.root / name, filter="data")
    tenure.folder, tenure.checkpoint_dir = tenure.root / "original/data", tenure.root / "checkpoints"
    (tenure.folder / "checkpoints").rename(tenure.checkpoint_dir)
    tenure("tenants", "suspend", "acme"), tenure("tenants", "erase", "Zoë's shop")
    tenure.restore(Copy(tenure.root / "copy/data", None))
    tenure.accept()
    assert [(t["tenant"], bool(t["suspended_at"])) for t in tenure.json("tenants", "list")["tenants"]] == [
        ("acme", True)
    ]
