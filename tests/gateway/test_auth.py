import re

import pytest

from tenure.gateway.admin_port import admin_app
from tenure.gateway.tenancy import accounts, keys
from tenure.gateway.tenant_port import tenant_app


def every_route(app):
    return [(route.method, re.sub(r"\{.*?\}", "x", route.resource.canonical)) for route in app.router.routes()]


async def statuses(server, base, routes, headers):
    found = {}
    for method, path in routes:
        async with server.http.request(method, base + path, headers=headers) as response:
            found[method, path] = response.status
    return found


@pytest.mark.parametrize("key", ["none", "wrong", "the other port's"])
async def test_every_route_is_closed_unless_marked_open(server, key):
    open_routes = set()
    for app, base, other in [
        (tenant_app, server.url, server.admin("operator")),
        (lambda service: admin_app(service, None, None), server.admin_url, server.key),
    ]:
        headers = {} if key == "none" else {"authorization": f"Bearer {'tnr_é' if key == 'wrong' else other}"}
        routes = [*every_route(app(server.service)), ("GET", "/no/such/route")]
        open_routes |= {
            path for (_, path), status in (await statuses(server, base, routes, headers)).items() if status != 401
        }
    key_optional = {"/v1/log/consistency", "/v1/signing-keys"} if key == "none" else set()
    assert open_routes == {"/health", "/ready", "/console", "/console/x", "/v1/log/checkpoint", *key_optional}


@pytest.mark.parametrize("header", ["Authorization: Bearer {}", "authorization: bearer  {}", "x-api-key: {}"])
async def test_a_key_works_in_either_header(server, header):
    headers = dict([header.format(server.key).split(": ")])
    assert await statuses(server, server.url, [("GET", "/v1/models")], headers) == {("GET", "/v1/models"): 200}


async def test_a_new_key_works_at_once_and_a_revoked_one_stops(server):
    assert (await server.call("GET", "/v1/models")).status == 200
    key_id, key = server.change(accounts.create_key, "acme")
    assert (await server.call("GET", "/v1/models", key=key)).status == 200

    server.change(keys.revoke, key_id, admin=False)
    while (reply := await server.call("GET", "/v1/models", key=key)).status == 200:
        pass
    assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")
    assert (await server.call("GET", "/v1/models")).status == 200


async def test_a_monitor_sees_the_pools(server):
    reply = await server.call("GET", "/admin/workers", key=server.admin("monitor"))
    assert [(w["name"], w["pages"]["free"]) for w in reply.json["workers"]] == [("prefill-0", 64), ("decode-0", 128)]
