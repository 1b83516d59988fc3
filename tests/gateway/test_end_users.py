"""One key for many end users: their caches, and their usage."""

import csv
import io
import tarfile

import pytest

from tenure.engine.assembly import Guards
from tenure.engine.guards.namespace import Namespace
from tenure.gateway.tenancy import accounts
from tests.releases.surface import run
from tests.support.bodies import receipt_of
from tests.support.deployment import command
from tests.support.system import ROOT

PROMPT = list(range(100, 150))


async def cached(server, **body):
    return (await server.complete(PROMPT, **body)).json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def cached_in_turn(server):
    return [await cached(server, user=user) for user in ("ann", "bob", "ann", None, None, "")]


async def test_by_default_each_user_has_its_own_cache_and_requests_without_one_share_only_with_each_other(server):
    assert await cached_in_turn(server) == [0, 0, 48, 0, 48, 48]
    assert await cached(server, user="ann", cache_salt="other") == 0
    assert await cached(server, safety_identifier="eve") == 0


@pytest.mark.parametrize(
    ("setting", "shown", "expected"),
    [
        ({"isolate_users": True}, "isolated", [0, 0, 48, 0, 0, 0]),
        ({"isolate_users": False}, "shared", [0, 48, 48, 48, 48, 48]),
        ({"user_caches": "Shared"}, "shared", [0, 48, 48, 48, 48, 48]),
    ],
)
async def test_a_tenant_can_ask_for_stricter_caches_or_opt_out(server, setting, shown, expected):
    assert (await server.ask("PATCH", "/admin/tenants/acme", **setting)).json["user_caches"] == shown
    assert await cached_in_turn(server) == expected
    await server.ask("PATCH", "/admin/tenants/acme", user_caches="divided")
    assert await cached(server) == 0  # what named users left in a shared cache is out of reach
    assert (await server.ask("PATCH", "/admin/tenants/acme", user_caches="shared", isolate_users=True)).status == 400


def test_the_flags_and_a_file_set_the_same_and_tenants_of_an_older_format_get_the_default(tmp_path):
    with tarfile.open(ROOT / "tests/releases/format_2/served.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "tenants.toml").write_text("[tenants.c]\nisolate_users = false\n[tenants.d]\nuser_caches = 'isolated'")
    where = "--data-dir", tmp_path / "data"
    for words in ("create a --no-isolate-users", "create b --isolate-users", f"apply {tmp_path}/tenants.toml"):
        assert command("tenants", *words.split(), *where).status == 0
    listed = {each["tenant"]: each["user_caches"] for each in run("tenants", "list", *where)[1]["tenants"]}
    assert [listed[name] for name in (*"abcd", "acme")] == ["shared", "isolated", "shared", "isolated", "divided"]


async def test_a_share_between_two_users_is_judged_crossed(serve):
    class WithoutSalt(Namespace):
        def key(self, tenant, salt, adapter, parent, tokens):
            return tenant, parent, tokens

    server = await serve({"guards": Guards(namespace=WithoutSalt)})
    replies = [await server.complete(PROMPT, user=user) for user in ("ann", "ann", "bob")]
    assert [(await receipt_of(server, reply.request_id))["verdict"] for reply in replies] == [
        "clean",
        "clean",
        "crossed",
    ]


async def test_usage_by_key_and_user_agrees_with_the_responses_and_shows_no_other_tenant(server):
    second = server.change(accounts.create_key, "acme")
    for key, user, tokens in ((None, "ann", 1), (None, "ann", 2), (second.api_key, "bob", 4), (None, None, 8)):
        await server.complete(PROMPT, key=key, user=user, max_tokens=tokens)
    await server.complete(PROMPT, key=server.tenant("other"), user="ann", max_tokens=16)

    own = (await server.call("GET", "/v1/usage?by=key,user,model")).json
    assert own["columns"][:4] == ["tenant", "key_id", "user_digest", "model"]
    assert sorted((row["completion_tokens"], row["key_id"] == second.key_id) for row in own["rows"]) == [
        (3, False),
        (4, True),
        (8, False),
    ]
    assert own["total_tokens"] == (await server.call("GET", "/v1/usage")).json["total_tokens"] == 4 * 50 + 15
    [ann] = csv.DictReader(io.StringIO((await server.call("GET", "/v1/usage?user=ann&by=user&format=csv")).text))
    assert (ann["requests"], ann["completion_tokens"]) == ("2", "3")
    assert (await server.call("GET", "/v1/usage?since=2020-01-01&until=2020-12-31")).json["rows"] == []
    assert (await server.call("GET", "/v1/usage?by=colour")).status == 400
    everyone = (await server.ask("GET", "/admin/usage?by=model")).json["rows"]
    assert [(row["tenant"], row["completion_tokens"]) for row in everyone] == [("acme", 15), ("other", 16)]
