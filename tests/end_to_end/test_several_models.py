"""Several models on one server: their names, who may use them, their switches and their prices."""

import asyncio
import re

import pytest

from tenure.engine.audit.log import switch
from tenure.engine.guards.launch import LaunchRefused
from tenure.gateway.tenancy.meter import Meter
from tenure.gateway.tenancy.remote_usage import RemoteUsage
from tenure.ops.drill.unseen import NeighbourReader
from tenure.ops.loading.models import load_all
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import load_settings
from tests.gateway.test_metrics import scrape
from tests.support.bodies import served
from tests.support.reproducing import kinds, reproduced
from tests.support.servers import HELLO
from tests.support.system import ROOT, eventually

PROMPT = list(range(100, 200))
ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
}
MODELS = [
    {"model": "weightless", "name": "secret", "prefill_pool_tokens": 2048, "input_price": 1000, "output_price": 4000},
    {"model": "weightless", "name": "chat", "aliases": ["gpt-4o-mini"], "context_window": 200, "page_size": 16},
]


@pytest.fixture
async def server(serve):
    return await serve(models=MODELS)


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_each_model_has_its_own_window_pools_and_cache(server):
    listed = (await server.call("GET", "/v1/models")).json["data"]
    assert [(one["id"], one["aliases"], one["max_model_len"]) for one in listed] == [
        ("secret", [], 2048),
        ("chat", ["gpt-4o-mini"], 200),
    ]
    replies = [await server.complete(PROMPT, model=name) for name in (None, "gpt-4o-mini", "chat", "secret")]
    assert [(reply.json["model"], cached(reply)) for reply in replies] == [
        ("secret", 0),
        ("chat", 0),
        ("chat", 96),
        ("secret", 96),
    ]
    assert [(await server.complete(PROMPT * 3, model=name)).status for name in ("secret", "chat")] == [200, 400]

    await server.settle()
    pools = "SELECT DISTINCT r.model, e.worker FROM page_events e JOIN responses r USING (request_id) ORDER BY 1, 2"
    assert server.sql(pools) == [
        ("chat", "decode-1"),
        ("chat", "prefill-1"),
        ("secret", "decode-0"),
        ("secret", "prefill-0"),
    ]
    found = (await server.ask("GET", "/admin/audit/affected?model=secret")).json
    assert (found["complete"], found["verdicts"]["clean"]) == (True, 3)
    assert {name: own["window"] for name, own in found["boots"][0]["models"].items()} == {"secret": 2048, "chat": 200}
    metrics = await scrape(server)
    assert [metrics["tenure_tokens_total", "acme", *sorted(["input", name])] for name in ("secret", "chat")] == [
        500,
        200,
    ]
    assert (metrics["tenure_window_tokens", "chat"], metrics["tenure_ready", "chat"]) == (200, 1)


async def test_a_limited_tenant_is_told_what_it_would_be_if_the_others_did_not_exist(server, serve, tmp_path):
    alone = await serve(models=MODELS[1:], data_dir=tmp_path / "alone")

    async def all_it_is_told(server, key):
        asks = [("GET", path, None) for path in ("/v1/models", "/v1/models/secret", "/v1/models/unknown")]
        asks += [
            ("POST", route, {"model": name, "max_tokens": 3, "seed": 1} | body)
            for route, body in ROUTES.items()
            for name in ("secret", None)
        ]
        asks += [("POST", "/v1/completions", {"prompt": "x" * 4_280_000}), ("GET", "/v1/usage?by=model", None)]
        replies = [await server.call(method, path, key=key, json=body) for method, path, body in asks]
        varying = r'(req|msg|resp)_\w+|"(created|created_at|completed_at|since|until)": ?[^,]+'
        return [(reply.status, re.sub(varying, "", reply.text)) for reply in replies]

    told = await all_it_is_told(server, server.tenant("limited", models=["gpt-4o-mini"]))
    assert told == await all_it_is_told(alone, alone.tenant("limited"))
    assert {status for status, _ in told} == {200, 404, 413}


async def test_an_operator_changes_a_tenants_models(server):
    for models, status in (("chat", 404), ([], 404), (["chat", "secret"], 200), ("other", 404), (None, 200)):
        assert (await server.ask("PATCH", "/admin/tenants/acme", models=models)).status == 200
        assert (await server.complete(model="secret")).status == status
    assert (await server.ask("PATCH", "/admin/tenants/acme", models=7)).status == 400

    await server.ask("PATCH", "/admin/tenants/acme", models=[])
    assert (await server.call("GET", "/v1/models")).json["data"] == []
    assert (await server.complete()).error["message"] == "This server has no model for you."


async def test_each_model_has_its_own_kill_switch(server):
    async def statuses():
        replies = [await server.complete(model=name) for name in ("secret", "chat")]
        return [reply.status for reply in (*replies, await server.call("GET", "/ready"))]

    moved = await server.ask("POST", "/admin/models/disable", model="gpt-4o-mini", reason="odd answers")
    assert [one["reason"] for one in moved.json["models"]] == [None, "odd answers"]
    assert await statuses() == [200, 503, 200]
    assert (await server.ask("POST", "/admin/models/enable", model="chatt")).status == 404
    assert (await server.call("POST", "/admin/models/enable", key=server.operator, data="{")).status == 400
    await server.call("POST", "/admin/models/disable", key=server.operator, data="{")
    assert await statuses() == [503, 503, 503]
    await server.ask("POST", "/admin/models/enable", model="chat")
    assert await statuses() == [503, 200, 200]


async def test_a_new_name_does_not_enable_a_disabled_model(serve):
    server = await serve(served_model_name="chat, gpt-4o")
    assert [(await server.complete(model=name)).status for name in ("chat", "gpt-4o", "weightless")] == [200, 200, 404]
    server.change(switch.disable, "weightless", "before it had a name")
    await eventually(lambda: server.service.models.find().switch.reason)


async def test_a_response_is_reproduced_by_its_own_model_and_a_difference_stops_only_that_one(serve, tiny_model):
    models = [{"model": str(tiny_model), "name": name, "aliases": f"{name}-2"} for name in ("plain", "int8")]
    server = await serve(models=[models[0], models[1] | {"quantize": "int8", "recheck_share": 1}])
    for name in ("plain-2", "int8-2"):
        response = await served(server, "/v1/chat/completions", {"model": name, "messages": HELLO, "max_tokens": 8})
        assert kinds(await reproduced(server, [response])) == ["identical"]

    NeighbourReader(server.parts.loaded[1].runtime)
    await server.complete(PROMPT, model="int8")
    await eventually(lambda: server.service.models.find("int8").switch.reason)
    assert (await server.complete(model="plain")).status == 200


async def test_the_launch_gate_names_the_model_that_it_refuses(serve):
    with pytest.raises(LaunchRefused, match="The model chat is refused"):
        await serve(models=[MODELS[0], MODELS[1] | {"context_window": 5000}])


def test_one_server_refuses_to_split_two_models():
    with pytest.raises(BadSettings, match="only one model can be split"):
        load_all(Settings(models=MODELS, tensor_parallel=2))


async def test_cost_follows_the_prices_of_its_time_and_a_budget_cannot_be_overspent(serve, database_url):
    server = await serve(models=[MODELS[0] | {"cached_input_price": 100}, MODELS[1]], database_url=database_url)
    server.key = server.tenant("shop", monthly_budget=0.5)
    body = {"max_tokens": 10, "ignore_eos": True}
    await server.complete(PROMPT, **body)  # 0.1 for the prompt, and 0.04 for the output
    await server.complete(PROMPT, **body)  # 0.0096 for 96 cached tokens, 0.004 for the rest, and 0.04
    standing = (await server.call("GET", "/v1/usage")).json
    assert (standing["cost"], standing["remaining"]) == (0.1936, {"monthly_budget": 0.3064})

    script = server.says([100] * 20)
    script.allowed.clear()
    burst = [asyncio.create_task(server.complete([n] * 100, **body)) for n in range(1, 7)]
    await eventually(lambda: sum(task.done() for task in burst) == 4)
    script.allowed.set()
    assert sorted(reply.status for reply in await asyncio.gather(*burst)) == [200, 200, 429, 429, 429, 429]
    refusal = await server.complete(PROMPT, **body)
    assert (refusal.error["code"], refusal.headers["x-ratelimit-remaining-monthly-budget"]) == (
        "insufficient_quota",
        "0.0264",
    )
    assert (await server.complete(PROMPT, model="chat", **body)).status == 200
    open_ended = await server.call("POST", "/v1/responses", json={"input": "Hi"})
    assert open_ended.error["code"] == "insufficient_quota"

    await server.settle()
    restored = Meter(server.service.controls.limits)
    RemoteUsage(server.database, restored, 0).restore()
    assert restored.remaining("shop") == {"monthly_budget": 0.0264}
    rows = (await server.call("GET", "/v1/usage?by=model")).json["rows"]
    assert [(row["model"], row["cost"]) for row in rows] == [("chat", 0), ("secret", 0.4736)]


def test_a_later_price_leaves_past_costs_as_they_were(launch, tenure, tiny_model):
    key = tenure.json("tenants", "create", "shop", "--models", "chat", "--monthly-budget", "$1,000.50")["api_key"]
    assert [(one["models"], one["monthly_budget"]) for one in tenure.json("tenants", "list")["tenants"]] == [
        (["chat"], 1000.5)
    ]
    for price in ("$1000", "3000"):
        server = launch("--model", tiny_model, "--served-model-name", "chat", "--input-price", price)
        server.sdk(key, strict=False).completions.create(model="chat", prompt=PROMPT, max_tokens=1)
        assert server.stop() == 0
    usage = tenure.json("usage", "--by", "model,key")
    assert tenure.json("audit", "archive", "--before", "now")["segments"]
    assert (usage["cost"], tenure.json("usage", "--by", "model,key")) == (0.4, usage)
    assert tenure.json("models", "disable", "chat") == {"model": "chat", "enabled": False, "notes": []}


def settings_from(tmp_path, text, **flags):
    (file := tmp_path / "tenure.toml").write_text(text)
    return load_settings(dict.fromkeys(Settings.model_fields) | flags, file).each_model()


def test_the_documented_file_gives_each_model_the_servers_settings_and_its_own(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)[1]
    each = settings_from(tmp_path, text, port="9000")
    assert {label: (own.names, own.port, own.context_window, own.quantize) for label, own in each.items()} == {
        "small": (("small", "gpt-4o-mini"), 9000, 4096, None),
        "large": (("large",), 9000, 2048, "int8"),
    }
    assert load_settings({"model": "another"}, tmp_path / "tenure.toml").each_model()[None].model == "another"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[models]\nmodel = 'a'", "two pairs of brackets"),
        ("[[models]]\nname = 'a'", "[[models]] number 1 needs a `model`"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'a'", "The name 'a' is used twice"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\naliases = ['a']", "The name 'a' is used twice"),
        ("[[models]]\nmodel = 'a'\nalias = 'b'", "Did you mean aliases?"),
        ("[[models]]\nmodel = 'a'\nport = 1", "goes above the first table"),
        ("[[models]]\nmodel = 'a'\nname = 4", "text in quotes"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nmodel = 'b'\nPage-Size = 0", "page_size in [[models]] number 2 is 0"),
        ("model = 'b'\n[[models]]\nmodel = 'a'", "both [[models]] and --model"),
    ],
)
def test_a_mistake_in_a_table_is_named_with_its_place(tmp_path, text, said):
    with pytest.raises(BadSettings, match=re.escape(said)):
        settings_from(tmp_path, text)
