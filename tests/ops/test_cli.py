import sqlite3
import stat
from contextlib import closing

import pytest


def test_a_key_is_shown_once_and_can_be_listed_and_revoked(tenure, database_url):
    where = ["--database-url", database_url] if database_url else []
    first = tenure.json("tenants", "create", "Zoë's [bold]shop", *where)
    second = tenure.json("keys", "create", "Zoë's [bold]shop", *where)
    assert first.keys() == second.keys() == {"tenant", "key_id", "api_key"}
    tenure("keys", "revoke", first["key_id"], *where)

    listed = tenure.json("keys", "list", *where)["keys"]
    assert [(key["key_id"], bool(key["revoked_at"])) for key in listed] == [
        (first["key_id"], True),
        (second["key_id"], False),
    ]
    assert "Zoë's [bold]shop" in tenure("tenants", "list", *where).stdout
    for file in tenure.data_dir.glob("tenure.db*"):
        assert first["api_key"].encode() not in file.read_bytes()


def test_the_data_directory_is_private(tenure):
    tenure.data_dir.mkdir(0o755)
    tenure("admins", "create", "on-call", "--role", "auditor")
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [tenure.data_dir, *tenure.data_dir.iterdir()]} == {0}


def test_mistakes_are_named(tenure):
    assert "no Tenure database" in tenure("keys", "list", status=2).stderr
    assert not tenure.data_dir.exists()
    key_id = tenure.json("tenants", "create", "acme")["key_id"]
    assert "already exists" in tenure("tenants", "create", "acme", status=1).stderr
    assert "cannot be a name" in tenure("tenants", "create", "two\nlines", status=2).stderr
    assert "no tenant 'acne'" in tenure("keys", "create", "acne", status=1).stderr
    assert "No admin key" in tenure("admins", "revoke", key_id, status=1).stderr
    assert (
        "mysql databases are not supported" in tenure("keys", "list", "--database-url", "mysql://x/y", status=2).stderr
    )


@pytest.mark.parametrize("command", [["serve"], ["tenants", "create", "other"]])
def test_a_database_from_a_newer_version_is_refused(tenure, command):
    tenure("tenants", "create", "acme")
    with closing(sqlite3.connect(tenure.data_dir / "tenure.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer version" in tenure(*command, status=2).stderr


def test_only_serving_imports_torch(tenure):
    imports = tenure("tenants", "create", "acme", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "sqlalchemy" in imports
    assert "torch" not in imports


def test_a_window_that_does_not_fit_stops_the_launch_with_both_numbers(tenure, tiny_model):
    flags = ["--context-window", 2048, "--prefill-pool-tokens", 1024, "--port", 0, "--admin-port", 0]
    error = tenure("serve", "--model", tiny_model, *flags, status=2).stderr.splitlines()[-1]
    assert "2048" in error
    assert "1024" in error


def test_limits_defaults_suspension_and_key_changes(tenure):
    key_id = tenure.json("tenants", "create", "acme", "--tpm", "50k", "--weight", "3")["key_id"]
    assert tenure.json("tenants", "defaults", "--rpm", "60")["rpm"] == 60
    shown = tenure.json("tenants", "update", "acme", "--tpm", "unlimited", "--kv-tokens", "8,192")
    assert [shown[name] for name in ("rpm", "tpm", "kv_tokens", "weight")] == [60, None, 8192, 3]
    assert "rpm is '0'" in tenure("tenants", "update", "acme", "--rpm", "0", status=2).stderr
    assert tenure.json("tenants", "suspend", "acme")["suspended_at"]
    assert not tenure.json("tenants", "resume", "acme")["suspended_at"]

    successor = tenure.json("keys", "rotate", key_id)["key_id"]
    assert "has expired" in tenure("keys", "expire", key_id, "--at", "never", status=1).stderr
    assert tenure.json("keys", "expire", successor, "--at", "2999-12-31")["expires_at"] == "3000-01-01T00:00:00.000Z"
