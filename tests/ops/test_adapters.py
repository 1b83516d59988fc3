"""`tenure adapters`, and what a crash, a restore, a rename and an erasure do to an adapter."""

import itertools
import shutil
from contextlib import contextmanager

import pytest
from sqlalchemy import text

from tenure.engine.adapters.peft import read_peft
from tenure.engine.api import Adapter
from tenure.engine.audit.times.clock import now_ms
from tenure.gateway.errors import ApiError
from tenure.gateway.tenancy.adapters.store import AdapterStore, sweep
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_home
from tests.support import killing
from tests.support.databases import query
from tests.support.deployment import command
from tests.support.registry import WIDE, adapter_folder, layers_of
from tests.support.system import wait_for

SECRET_NAME = "oncology-notes"


@contextmanager
def store_of(tenure):
    with open_home(Settings(data_dir=tenure.folder, database_url=tenure.database_url)) as home:
        yield AdapterStore(home.database, home.keys.digests().adapters_key())


def held(tenure):
    """Each adapter that is offered, with the bytes that a worker would get."""
    with store_of(tenure) as store, store.database.read() as connection:
        return {(each.tenant, each.name): store.load(each.adapter) for each in store.offered(connection)}


def rows(tenure):
    with store_of(tenure) as store:
        return [query(store.database, f"SELECT count(*) FROM {name}")[0][0] for name in ("adapters", "adapter_chunks")]


def served_as(tenure, tenant, name):
    """The name of its base model, or None if the tenant cannot use it."""
    tenure.server.call(tenure.server.service.controls.reloaded())
    try:
        return tenure.server.service.models.find(name, tenant).name
    except ApiError:
        return None


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_an_adapter_is_copied_replaced_and_removed(deploy, database, tmp_path):
    tenure = deploy(database)
    tenure.serve(adaptable=layers_of(WIDE))
    first, second = (adapter_folder(tmp_path, seed, WIDE) for seed in (1, 2))
    stored = read_peft(first), read_peft(second)
    added = tenure.json("adapters", "add", "clinic", "ft:notes/v1 é", first)
    assert [added[name] for name in ("tenant", "name", "digest")] == ["clinic", "ft:notes/v1 é", stored[0].digest]
    assert tenure.json("adapters", "add", "clinic", "ft:notes/v1 é", first) == added
    tenure("adapters", "add", "bank", "ft:notes/v1 é", first)
    shutil.rmtree(first)
    assert tenure.json("adapters", "list", "clinic") == {"adapters": [added]}
    assert rows(tenure) == [2, 6]

    tenure("adapters", "add", "clinic", "ft:notes/v1 é", second)
    assert held(tenure) == {("clinic", "ft:notes/v1 é"): stored[1].data, ("bank", "ft:notes/v1 é"): stored[0].data}
    assert rows(tenure) == [2, 6]
    for tenant in ("clinic", "bank"):
        tenure("adapters", "remove", tenant, "ft:notes/v1 é")
    assert rows(tenure) == [0, 0]
    assert "has no adapter" in tenure("adapters", "remove", "bank", "ft:notes/v1 é", status=1).errors
    assert tenure.json("audit", "verify")["problems"] == []


def test_the_space_of_a_large_one_goes_back_to_the_disk_under_a_running_server(deploy, tmp_path):
    tenure, inputs = deploy(), 8 * WIDE
    tenure.start(adaptable=layers_of(inputs))
    tenure("adapters", "add", "clinic", "large", adapter_folder(tmp_path, 1, inputs))
    assert (tenure.folder / "tenure.db").stat().st_size > 16e6
    tenure("adapters", "remove", "clinic", "large")
    assert (tenure.folder / "tenure.db").stat().st_size < 2e6
    assert tenure.server.send("clinic") is None


def test_a_refusal_names_its_cause_and_leaves_nothing(deploy, tmp_path):
    tenure, good = deploy(), adapter_folder(tmp_path, 1)
    tenure.serve(adaptable=layers_of())
    tenure("adapters", "add", "clinic", "notes", good), tenure("adapters", "add", "_all", "polite", good)
    tenure("tenants", "close", "bakery")
    for words, status, cause in [
        (("nobody", "a", good), 1, "no tenant 'nobody'"),
        (("bakery", "a", good), 1, "is closed"),
        (("clinic", "", good), 2, "cannot be a name"),
        (("clinic", "two\nlines", good), 2, "cannot be a name"),
        (("clinic", "chat", good), 1, "is the name of a model"),
        (("clinic", "CHAT", good), 1, "looks like 'chat'"),
        (("clinic", "n\N{CYRILLIC SMALL LETTER O}tes", good), 1, "looks like 'notes'"),
        (("clinic", "polite", good), 1, "an adapter of '_all'"),
        (("_all", "notes", good), 1, "an adapter of 'clinic'"),
        (("clinic", "a", good, "--model", "other"), 1, "Name one of 'chat'"),
        (("clinic", "notes", adapter_folder(tmp_path, 2, inputs=64)), 1, "trained for another model"),
        (("clinic", "notes", adapter_folder(tmp_path, 3, use_dora=True)), 1, "use_dora"),
        (("clinic", "notes", tmp_path / "missing"), 1, "missing"),
    ]:
        assert cause in tenure("adapters", "add", *words, status=status).errors
    assert rows(tenure) == [2, 2]
    assert held(tenure)["clinic", "notes"] == read_peft(good).data


def test_it_follows_its_base_models_weights_and_not_their_name(deploy, tmp_path, caplog):
    tenure = deploy()
    assert tenure.json("adapters", "add", "clinic", "notes", adapter_folder(tmp_path, 1))["model"] is None
    tenure("adapters", "add", "clinic", "unfit", adapter_folder(tmp_path, 1, inputs=64))
    for name, weights, expected in [("chat", "first", "chat"), ("chat", "second", None), ("new", "first", "new")]:
        tenure.start(name=name, weights=weights, adaptable=layers_of())
        assert [served_as(tenure, "clinic", each) for each in ("notes", "unfit")] == [expected, None]
        assert [each["model"] for each in tenure.json("adapters", "list")["adapters"]] == [expected, None]
        tenure.stop()
    unfit = tenure.json("adapters", "list")["adapters"][1]["adapter_id"]
    assert f"{unfit} is not served. The adapter does not fit 'chat'" in caplog.text
    assert not any(name in caplog.text for name in ("unfit", "clinic"))
    assert caplog.text.count("1 of the adapters were added for other weights") == 1

    models = tenure.start(name="notes", weights="first", adaptable=layers_of()).service.models
    assert [bool(models.find("notes", tenant).adapter) for tenant in ("clinic", "bank")] == [True, False]
    tenure.stop()
    models = tenure.start(name="notes", weights="merged", adaptable=layers_of()).service.models
    assert [len(models.listed_for(tenant)) for tenant in ("clinic", "bank")] == [0, 1]
    with pytest.raises(ApiError, match="its base model is not served"):
        models.find("notes", "clinic")


class Killed(BaseException):
    pass


def test_an_add_that_is_killed_after_any_write_leaves_one_whole_adapter(deploy, tmp_path, monkeypatch):
    def kill():
        raise Killed

    tenure, seen = deploy(), set()
    old, new = (adapter_folder(tmp_path, seed, WIDE) for seed in (1, 2))
    versions = [read_peft(folder).data for folder in (old, new)]
    for writes in itertools.count(1):
        tenure("adapters", "remove", "clinic", "notes", status=None), tenure("adapters", "add", "clinic", "notes", old)
        with monkeypatch.context() as patch:
            killing.stop_after_writes(patch, writes, kill)
            try:
                tenure("adapters", "add", "clinic", "notes", new)
                break
            except Killed:
                pass
        seen.add(versions.index(held(tenure)["clinic", "notes"]))
        with monkeypatch.context() as patch, store_of(tenure) as store:
            patch.setattr("tenure.gateway.tenancy.adapters.store.now_ms", lambda: now_ms() + 601_000)
            sweep(store.database)
        assert rows(tenure) == [1, 3]
    assert seen == {0, 1}


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)])
def test_a_backup_has_adapters_but_brings_back_none_that_went_since(deploy, database, tmp_path):
    tenure, folder = deploy(database, ["checkpoints"]), adapter_folder(tmp_path, 1)
    tenure.serve("clinic", adaptable=layers_of())
    for owner in [("clinic", "kept"), ("clinic", "replaced"), ("_all", "removed"), ("bakery", "erased")]:
        tenure("adapters", "add", *owner, folder)
    backup = tenure.back_up()
    tenure("adapters", "add", "clinic", "replaced", adapter_folder(tmp_path, 2))
    tenure("adapters", "remove", "_all", "removed"), tenure("tenants", "erase", "bakery")

    tenure.restore(backup)
    listed = tenure.json("audit", "accept-restore")
    assert [each["action"] for each in listed["applied_again"]].count("adapter_removed") == 2
    assert [each["tenant"] for each in listed["live"]["adapters"]] == ["clinic"]
    tenure.accept(), tenure("audit", "rotate-key")
    assert held(tenure) == {("clinic", "kept"): read_peft(folder).data}
    tenure.start(adaptable=layers_of())
    assert served_as(tenure, "clinic", "kept") == "chat"
    wait_for(lambda: rows(tenure) == [1, 1])


def test_no_copy_for_a_responder_reveals_it_and_erasure_destroys_it(deploy, tmp_path):
    tenure, folder = deploy(), adapter_folder(tmp_path, 1)
    tenure.start(adaptable=layers_of())
    digest = tenure.json("adapters", "add", "clinic", SECRET_NAME, folder)["digest"]
    assert served_as(tenure, "clinic", SECRET_NAME) == "chat"
    tenure("audit", "snapshot", snapshot := tmp_path / "snapshot")
    # Reading the files elsewhere keeps SQLite's locks, which closing one of them here would drop.
    copy = tenure.copy().folder
    contents = b"".join(file.read_bytes() for place in (snapshot, copy) for file in place.rglob("*") if file.is_file())
    assert digest.encode() in contents
    assert not any(secret in contents for secret in (SECRET_NAME.encode(), read_peft(folder).data[500:532]))
    counted = command("audit", "sql", "SELECT count(*) AS n FROM adapter_chunks", "--json", "--data-dir", snapshot)
    assert counted.json["rows"] == [{"n": 0}]

    tenure("tenants", "erase", "clinic"), tenure("tenants", "create", "clinic")
    assert rows(tenure) == [0, 0]
    assert served_as(tenure, "clinic", SECRET_NAME) is None


def test_rows_that_were_moved_or_damaged_are_never_served(deploy, tmp_path):
    tenure, folder = deploy(), adapter_folder(tmp_path, 1, WIDE)
    tenure.serve(adaptable=layers_of(WIDE))
    for damage in [
        "UPDATE adapter_chunks SET number = 9 WHERE number = 0",
        "DELETE FROM adapter_chunks WHERE number = 2",
        "UPDATE adapters SET owner = (SELECT pseudonym FROM tenants WHERE name = 'bank')",
    ]:
        digest = tenure.json("adapters", "add", "clinic", "notes", folder)["digest"]  # this repairs it
        assert held(tenure) == {("clinic", "notes"): read_peft(folder).data}
        with store_of(tenure) as store:
            with store.database.write() as connection:
                connection.execute(text(damage))
            [(owner,)] = query(store.database, "SELECT owner FROM adapters")
            with pytest.raises(LookupError, match="damaged"):
                store.load(Adapter("anyone", owner, digest, 16))
    [moved] = tenure.json("adapters", "list", "bank")["adapters"]
    assert (moved["name"], moved["model"]) == (moved["adapter_id"], None)
    tenure("adapters", "remove", "bank", moved["name"])


def test_they_go_with_a_lost_digest_key(deploy, tmp_path):
    tenure, folder = deploy(), adapter_folder(tmp_path, 1)
    tenure.serve(adaptable=layers_of())
    tenure("adapters", "add", "clinic", "notes", folder)
    (tenure.folder / "secrets/digest.key").write_bytes(bytes(32))
    assert "not the key" in tenure("adapters", "add", "clinic", "more", folder, status=2).errors
    assert "adapters were lost" in tenure("audit", "accept-loss", "digest.key").printed
    assert rows(tenure) == [0, 0]
