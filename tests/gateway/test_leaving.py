"""Closing and erasing a tenant."""

import asyncio
import io
import json
import zipfile

import pyarrow.parquet

from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.tenant import report
from tenure.engine.audit.times.period import Period
from tenure.gateway.tenancy import leaving
from tenure.ops.drill.traffic import TENANTS
from tenure.ops.storage.inquiries import open_keeper
from tests.support.archives import archive, ask, events, problems, use_small_segments
from tests.support.databases import query
from tests.support.incidents import stage_incident
from tests.support.system import eventually

NAME = "Marigold Dental"


def contents(folder):
    """All that the folder's files hold, with the compressed ones unpacked."""

    def unpacked(name, content):
        if name.endswith(".zip"):
            bundle = zipfile.ZipFile(io.BytesIO(content))
            return b"".join(unpacked(part, bundle.read(part)) for part in bundle.namelist())
        if name.endswith(".parquet"):
            return content + str(pyarrow.parquet.read_table(io.BytesIO(content)).to_pydict()).encode()
        return content

    return b"".join(unpacked(file.name, file.read_bytes()) for file in folder.rglob("*") if file.is_file())


async def test_a_closed_tenant_is_stopped_for_good_and_stays_in_the_log(server):
    done = await server.complete()
    script = server.says("Cut short")
    script.allowed.clear()
    running = asyncio.create_task(server.complete())
    await eventually(lambda: server.service.intake.in_flight)
    closed = (await server.ask("POST", "/admin/tenants/acme/close")).json
    script.allowed.set()

    assert (closed["active_keys"], bool(closed["closed_at"])) == (0, True)
    assert ((await running).status, (await server.complete()).status) == (403, 401)
    for path, body in (("/admin/tenants/acme/resume", {}), ("/admin/keys", {"tenant": "acme"})):
        assert "is closed" in (await server.ask("POST", path, **body)).error["message"]
    assert (await server.ask("POST", "/admin/tenants/acme/close")).json["closed_at"] == closed["closed_at"]
    assert (await server.ask("GET", f"/admin/audit/request/{done.request_id}")).json["tenant"] == "acme"


async def test_erasure_under_a_running_server_leaves_no_name_and_the_name_can_be_used_afresh(server, tenure, tmp_path):
    def run(*words, **options):
        return asyncio.to_thread(tenure.json, *words, **options)

    key, prompt = server.tenant(NAME, rpm=2), list(range(100, 200))
    replies = [await server.complete(prompt, key=key, user="ann") for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    server.service.intake.refusals.flush()
    assert (await run("audit", "find", "--tenant", NAME, "--user", "ann"))["matches"] == 2
    assert (await run("audit", "archive", "--before", "now"))["segments"]
    [(salt,)] = server.sql("SELECT salt FROM tenants WHERE name = :name", name=NAME)

    erased = await run("tenants", "erase", NAME)
    assert (erased["files_rewritten"], erased["out_of_reach"]) == (1, [])
    assert "no tenant" in (await server.ask("GET", f"/admin/audit/report/{NAME}")).error["message"]
    # Another process reads the files, since closing one here would drop this server's locks on it.
    copy = await asyncio.create_subprocess_exec("cp", "-r", tenure.data_dir, tmp_path / "copy")
    await copy.wait()
    left = contents(tmp_path / "copy")
    assert (NAME.encode() in left, salt.encode() in left, b"acme" in left) == (False, False, True)
    assert (await run("audit", "find", "--user", "ann"))["matches"] == 0
    assert (await run("audit", "request", replies[0].request_id))["tenant"] == erased["pseudonym"]

    successor = await server.complete(prompt, key=server.tenant(NAME, rpm=1))
    assert (successor.status, successor.json["usage"]["prompt_tokens_details"]) == (200, {"cached_tokens": 0})
    await server.settle()
    assert (await run("audit", "find", "--tenant", NAME))["matches"] == 1
    assert (await run("audit", "verify"))["problems"] == []


def test_other_tenants_notices_stay_right_when_the_source_of_a_leak_is_erased(tmp_path, database_url, monkeypatch):
    use_small_segments(monkeypatch, 1000)
    settings = (incident := stage_incident(tmp_path, database_url, waves=25)).settings
    [gone, *_] = next(iter(incident.leaks.values()))

    def notices():
        return [ask(settings, report, Period(), name) | {"evidence": None} for name in TENANTS if name != gone]

    archive(settings)
    before, rows = notices(), events(settings)
    with open_keeper(settings, "test") as keeper:
        pseudonym = leaving.erase_tenant(keeper, gone).pseudonym
        assert gone not in str(query(keeper.database, "SELECT * FROM admin_actions"))

    assert (notices(), problems(settings)) == (before, [])
    assert events(settings) == [row | {"tenant": pseudonym} if row["tenant"] == gone else row for row in rows]
    answer = ask(settings, affected, Period(), rebuild=True)
    assert (answer["complete"], answer["affected_responses"]) == (True, len(incident.leaks))
    assert (pseudonym in answer["source_tenants"], gone in json.dumps(answer)) == (True, False)
    assert gone.encode() not in contents(tmp_path)


async def test_a_dedicated_worker_is_logged_under_the_pseudonym_and_drained_when_its_tenant_closes(cluster):
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    key = server.tenant(NAME)
    names = [await cluster.add(pool, NAME) for pool in ("prefill", "decode")]
    await eventually(lambda: len(server.transport.heads()) == 5)
    reply = await server.complete(key=key)
    receipt = await server.call("GET", f"/v1/receipts/{reply.request_id}", key=key)
    assert (receipt.json["tenant"], receipt.json["dedicated"]) == (NAME, True)
    for table in ("notes", "workers", "requests"):
        assert NAME not in str(cluster.sql(f"SELECT * FROM audit_{table}"))

    cluster.change(leaving.close_tenant, NAME)
    await asyncio.wait_for(asyncio.gather(*(cluster.tasks.pop(name) for name in names)), 60)
