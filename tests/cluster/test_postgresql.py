import psycopg
import pytest

from tenure.ops.settings import Settings
from tests.support.entries import findings, registrar_of
from tests.support.incidents import stage_incident


def test_a_sqlite_deployment_moves_with_its_keys_verdicts_and_checkpoints(incident, tenure, postgres):
    key_id, url = tenure.json("tenants", "create", "new", "--rpm", "5")["key_id"], postgres()
    with registrar_of(incident.settings) as grow:
        grow()
    assert tenure.json("database", "move", url)["ok"]
    assert "no Tenure database" in tenure("tenants", "list", status=2).stderr

    there = "--database-url", url
    assert tenure.json("audit", "verify", *there)["evidence"]["last_checkpoint"]
    assert {r["request_id"] for r in tenure.json("audit", "affected", *there)["responses"]} == set(incident.leaks)
    assert findings(Settings(data_dir=tenure.data_dir, database_url=url), "exposed") >= set(incident.leaks)
    assert tenure.json("keys", "list", "new", *there)["keys"][0]["key_id"] == key_id

    (tenure.data_dir / "tenure.db.moved").rename(tenure.data_dir / "tenure.db")
    assert "already has" in tenure("database", "move", url, status=2).stderr


def test_each_role_can_do_its_work_and_nothing_else(tenure, postgres):
    owner = postgres()
    for role in ("serving", '"For%ensic"'):
        postgres.execute(f"CREATE ROLE {role} LOGIN")
    serving, forensic = (owner.replace("tenure@", f"{role}@") for role in ("serving", "For%25ensic"))
    grant = "database", "grant", "--database-url", owner, "--forensic", "For%ensic", "--serving"
    assert "superuser" in tenure(*grant, "tenure", status=2).stderr
    tenure(*grant, "serving"), tenure(*grant, "serving")

    leaks = stage_incident(tenure.data_dir, serving, waves=12).leaks
    assert tenure.json("audit", "affected", "--database-url", forensic)["affected_responses"] == len(leaks) > 0
    exposed = "SELECT count(*) AS n FROM responses WHERE verdict = 'exposed'"
    for url in (forensic, serving):
        assert tenure.json("audit", "sql", exposed, "--database-url", url)["rows"] == [{"n": len(leaks)}]
    with registrar_of(Settings(data_dir=tenure.data_dir, database_url=serving)) as grow:
        assert grow() is None
    assert findings(Settings(data_dir=tenure.data_dir, database_url=forensic), "exposed") >= set(leaks)
    assert tenure.json("audit", "verify", "--database-url", forensic)["ok"]

    changes = [
        "UPDATE audit_pages SET page = 0",
        "DELETE FROM audit_notes",
        "TRUNCATE audit_links",
        "DROP VIEW page_events",
    ]
    changes += ["UPDATE tree_entries SET verdict = 'clean'", "DELETE FROM tree_leaves"]
    changes += ["ALTER TABLE audit_pages DISABLE TRIGGER ALL", "SET session_replication_role = replica"]
    prying = [
        "INSERT INTO audit_notes VALUES (0, 9999, 0, 'model_enabled', 'x', NULL, '{}')",
        "INSERT INTO audit_links VALUES (7, 9999, 9999, 1, '')",
        "INSERT INTO audit_deliveries VALUES (7, 9999, 0, 1, 1, 0, 0)",
        "DELETE FROM public.replay_verdicts",
        "DELETE FROM tree_roots",
        "SELECT * FROM api_keys",
        "SELECT * FROM adapters",
        "SELECT * FROM adapter_chunks",
        "UPDATE tenants SET suspended = NULL",
    ]
    for url, statements in ((serving, changes), (forensic, changes + prying)):
        with psycopg.connect(url, autocommit=True) as connection:
            assert connection.execute("SELECT count(*) FROM audit_notes WHERE kind = 'forensic_query'").fetchone() == (
                4,
            )
            for statement in statements:
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    connection.execute(statement)


def test_the_serving_role_archives_only_if_it_was_allowed_to(tenure, postgres):
    owner = postgres()
    for role in ("archiving", "reading"):
        postgres.execute(f"CREATE ROLE {role} LOGIN")
    serving, forensic = (owner.replace("tenure@", f"{role}@") for role in ("archiving", "reading"))
    grant = "database", "grant", "--database-url", owner, "--forensic", "reading", "--serving", "archiving"
    tenure(*grant)
    leaks = stage_incident(tenure.data_dir, serving, waves=12).leaks

    archive = "audit", "archive", "--before", "0s", "--database-url", serving
    assert "--may-archive" in tenure(*archive, status=1).stderr
    tenure(*grant, "--may-archive")
    assert tenure.json(*archive)["segments"]
    assert tenure.json("audit", "affected", "--database-url", forensic)["affected_responses"] == len(leaks) > 0
    assert tenure.json("audit", "verify", "--database-url", forensic)["ok"]
