"""What tenants see of adapters, and the admin routes."""

import asyncio
import json

import aiohttp
import pytest

from tenure.engine.adapters.peft import read_peft
from tenure.engine.audit import switch
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.keys import AccountError
from tests.support.bodies import ROUTES, receipt_of, served
from tests.support.registry import adapter_folder, add
from tests.support.servers import HELLO
from tests.support.system import eventually

NAME = "oncology/notes v1"
COUNTING = {
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture
async def server(serve, tiny_model):
    return await serve(model=str(tiny_model), served_model_name="tiny", input_price=1)


async def answer(server, model, key=None):
    reply = await server.complete(model=model, key=key, max_tokens=8, temperature=0)
    return reply.json["choices"][0]["text"] if reply.status == 200 else reply.error["code"]


def holds_no_adapter(server):
    memories = [executor.adapter_memory for executor in server.runtime.executors.values()]
    return all(memory.is_zero(page) for memory in memories for page in range(memory.pages))


async def all_that_is_seen(server, key):
    calls = [("POST", route, body | {"model": NAME}) for route, body in (ROUTES | COUNTING).items()]
    seen = []
    for method, route, body in [*calls, ("GET", f"/v1/models/{NAME}", None), ("GET", "/v1/models", None)]:
        reply = await server.call(method, route, key=key, json=body)
        headers = {name.lower(): value for name, value in reply.headers.items()}
        request_id = headers.pop("x-request-id", "none")
        text = reply.text.replace(request_id, "")
        seen.append((reply.status, text, {k: v for k, v in headers.items() if k not in ("date", "request-id")}))
    return seen


async def test_its_tenant_names_it_on_every_route_and_to_others_it_does_not_exist(server, tmp_path):
    other = server.tenant("other")
    before = await all_that_is_seen(server, other)
    digest = await add(server, "acme", NAME, adapter_folder(tmp_path, 1))
    assert await all_that_is_seen(server, other) == before
    assert {status for status, *_ in before[:-1]} == {404}
    assert {status for status, *_ in await all_that_is_seen(server, server.key)} == {200}

    listed = (await server.call("GET", "/v1/models")).json["data"]
    assert [(model["id"], model["parent"]) for model in listed] == [("tiny", None), (NAME, "tiny")]
    for route, body in ROUTES.items():
        for stream in (False, True):
            one = await served(server, route, body | {"model": NAME, "stream": stream})
            assert (f'"model":"{NAME}"' in one.text, '"tiny"' in one.text) == (True, False)

    receipt, logged = await receipt_of(server, one.id), (await server.ask("GET", f"/admin/audit/request/{one.id}")).json
    [row] = server.sql("SELECT * FROM responses WHERE request_id = :id", id=one.id)
    for record in (receipt, logged, row._asdict()):
        assert (record["model"], record["adapter"], record["verdict"]) == ("tiny", digest, "clean")
    assert "adapter" not in await receipt_of(server, (await server.complete(max_tokens=1)).request_id)
    usage = (await server.call("GET", "/v1/usage?by=model")).json["rows"]
    assert [(row["model"], row["cost"] > 0) for row in usage] == [("tiny", True)]
    spans = str([(span.name, dict(span.attributes)) for span in server.spans.get_finished_spans()])
    kept = spans + (await server.ask("GET", "/metrics")).text + str(server.sql("SELECT * FROM audit_notes"))
    assert (digest in kept, "oncology" in kept) == (True, False)


async def test_one_name_means_each_tenants_own_and_follows_the_base_models_rules(server, tmp_path):
    other, (first, second) = server.tenant("other"), (adapter_folder(tmp_path, seed) for seed in (1, 2))
    for tenant, name, folder in [("acme", "own", first), ("other", "own", second), ("_all", "shared", second)]:
        await add(server, tenant, name, folder)
    base, ours, theirs = [await answer(server, *asked) for asked in [("tiny",), ("own",), ("own", other)]]
    assert len({base, ours, theirs}) == 3
    assert [await answer(server, "shared", key) for key in (server.key, other)] == [theirs, theirs]

    await add(server, "acme", "own", second)
    assert await answer(server, "own") == theirs
    server.change(accounts.update_tenant, "other", models=["another"])
    await server.service.controls.reloaded()
    assert (await server.call("GET", "/v1/models", key=other)).json["data"] == []
    assert (await server.call("GET", "/v1/models/own", key=other)).status == 404
    server.change(switch.disable, "tiny", "a drill")
    await server.service.controls.reloaded()
    assert await answer(server, "own") == "model_disabled"


async def test_erasure_scrubs_at_once_and_a_slow_request_learns_nothing_of_the_names_next_holder(
    server, tenure, tmp_path
):
    key, prompt = server.tenant("clinic"), list(range(100, 140))
    for seed in (1, 2):
        await add(server, "clinic", "own", adapter_folder(tmp_path, seed))
        assert (await server.complete(prompt, key, model="own", max_tokens=2)).status == 200
    workers, name_has_passed_on = server.engine.workers, asyncio.Event()
    await eventually(lambda: sum(worker.pages["cached"] for worker in workers()) >= 4)  # two pages for each adapter
    assert not holds_no_adapter(server)

    async def slowly(body):
        yield b" "
        await name_has_passed_on.wait()
        yield json.dumps(body).encode()

    routes = COUNTING | {"/v1/completions": {"prompt": "Hello"}}
    slow = asyncio.gather(
        *(
            server.call("POST", route, key=key, data=slowly(body | {"model": name}))
            for route, body in routes.items()
            for name in (NAME, "unknown")
        )
    )
    await server.call("GET", "/v1/models", key=key)  # by now, their keys have been checked
    await asyncio.to_thread(tenure, "tenants", "erase", "clinic")
    await eventually(lambda: holds_no_adapter(server) and not any(worker.pages["cached"] for worker in workers()))
    assert server.sql("SELECT * FROM adapters") == server.sql("SELECT * FROM adapter_chunks") == []
    successor = server.tenant("clinic")
    await add(server, "clinic", NAME, adapter_folder(tmp_path, 3))
    name_has_passed_on.set()
    assert {reply.status for reply in await slow} == {403}
    assert (await server.call("GET", f"/v1/models/{NAME}", key=successor)).status == 200
    assert "the adapters that" in (await server.complete(key=successor, model="unknown")).error["message"]


async def test_an_adapter_that_fits_several_models_needs_the_name_of_one(serve, tiny_model, tmp_path):
    tables = [{"name": "exact"}, {"name": "cheap", "aliases": ["mini"], "quantize": "int8"}]
    server = await serve(models=[{"model": str(tiny_model)} | table for table in tables])
    with pytest.raises(AccountError, match="fits 'cheap' and 'exact'"):
        await add(server, "acme", "own", adapter_folder(tmp_path, 1))
    await add(server, "acme", "own", adapter_folder(tmp_path, 1), model="mini")
    assert (await server.call("GET", "/v1/models/own")).json["parent"] == "cheap"
    assert (await server.complete(model="own", max_tokens=1)).status == 200
    server.change(accounts.update_tenant, "acme", models=["exact"])
    await server.service.controls.reloaded()
    assert await answer(server, "own") == "model_not_found"


async def test_an_operator_uploads_lists_and_removes_one(server, tmp_path):
    folder, operator = adapter_folder(tmp_path, 1), server.admin("operator")

    async def upload(*files, key=operator, **query):
        form = aiohttp.FormData(quote_fields=False)
        for file in files:
            form.add_field("files", file.read_bytes(), filename=f"../{file.name}")
        query = {"tenant": "acme", "name": NAME} | query
        return await server.call("POST", "/admin/adapters", key=key, params=query, data=form)

    config, weights = sorted(folder.iterdir())
    assert (await upload(config, weights, key=server.admin("auditor"))).status == 403
    assert (await upload(config, weights, tenant="nobody")).status == 404
    assert (await upload(config, weights, name="tiny")).error["param"] == "name"
    assert "adapter_model.safetensors" in (await upload(config)).error["message"]
    for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=b"):
        options = {"key": operator, "data": b"{}", "headers": {"content-type": kind}}
        reply = await server.call("POST", "/admin/adapters?tenant=acme&name=a", **options)
        assert (reply.status, reply.error["param"]) == (400, "files")

    added = (await upload(config, weights)).json
    assert added["digest"] == read_peft(folder).digest
    assert (await server.ask("GET", "/admin/adapters?tenant=acme")).json == {"adapters": [added]}
    assert await answer(server, NAME) not in ("model_not_found", await answer(server, "tiny"))
    assert not holds_no_adapter(server)
    assert (await server.ask("POST", "/admin/adapters/remove", tenant="acme", name=NAME)).json["removed"]
    await eventually(lambda: holds_no_adapter(server))
    assert await answer(server, NAME) == "model_not_found"
    actions = server.sql("SELECT action, subject FROM admin_actions WHERE actor LIKE 'the operator%' ORDER BY seq")
    assert actions == [("adapter_added", "acme"), ("adapter_removed", "acme")]
