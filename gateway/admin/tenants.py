"""Tenants and their limits over HTTP. Each route returns the same JSON as the matching command."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field, model_validator
from sqlalchemy import Connection, select

from tenure.engine.audit.control import Change, Entry, entries, logged_name, tenants
from tenure.engine.audit.records.actions import Action, DefaultsUpdated, TenantUpdated
from tenure.engine.audit.times.clock import iso
from tenure.gateway.admin.common import AUDIT_ACCESS, change, from_body, in_turn, large_response, read
from tenure.gateway.admin.keys import created
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.service import METER
from tenure.gateway.http.body import Body
from tenure.gateway.http.query import Params, from_query
from tenure.gateway.protocols.usage import standing
from tenure.gateway.tenancy import accounts, leaving
from tenure.gateway.tenancy.limits import DEFAULTS, LimitBook, Setting, TenantLimits, parse_setting

routes = web.RouteTableDef()


class LimitParams(Params):
    rpm: Any = None
    tpm: Any = None
    max_concurrent: Any = None
    kv_tokens: Any = None
    monthly_tokens: Any = None
    monthly_budget: Any = None
    weight: Any = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        """Keeps nulls, unlike Body, because here null resets a limit to its default."""
        return fields

    @property
    def limits(self) -> dict[str, Setting]:
        given = [name for name in TenantLimits._fields if name in self.model_fields_set]
        return {name: parse_setting(name, getattr(self, name)) for name in given}


class TenantChanges(LimitParams):
    prefix_cache: bool | None = None
    speculation: bool | None = None
    user_caches: str | None = None
    isolate_users: bool | None = None
    models: Any = None

    @property
    def access(self) -> dict[str, accounts.Access]:
        access = self.model_dump(include=set(accounts.SWITCHES))
        if "models" in self.model_fields_set:  # null resets them to all, as it resets a limit
            access["models"] = accounts.ALL_MODELS if self.models is None else accounts.parse_models(self.models)
        return access | {"user_caches": accounts.user_caches_of(self.user_caches, self.isolate_users)}


class NewTenant(TenantChanges):
    name: str


class Paging(Body):
    """Without `after` or `limit`, every tenant is listed."""

    after: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None
    limit: int | None = Field(None, ge=1, le=1_000_000)


async def _add_usage(request: web.Request, listed: list[dict[str, Any]]) -> None:
    """The meter may only be read on the event loop, so this yields regularly to let other requests run."""
    for number, tenant in enumerate(listed, 1):
        tenant["usage"] = standing(request.app[METER], tenant["tenant"])
        if number % 10 == 0:
            await asyncio.sleep(0)


def _revision_of(connection: Connection, tenant: str) -> str:
    """A digest of all that an edit can change. `tenant` may be DEFAULTS."""
    if tenant != DEFAULTS:
        accounts.require_tenant(connection, tenant)
    named = select(tenants.c.name).where(tenants.c.name == tenant)
    row = connection.execute(named.add_columns(*tenants.c[("pseudonym", *accounts.DEFAULT_ACCESS)]))
    settings = LimitBook(connection, named).as_set(tenant), list(row.first() or ())
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def _with_revision(settings: dict[str, Any], revision: str) -> web.Response:
    response = web.json_response(settings)
    response.etag = revision
    return response


def _require_unchanged(request: web.Request, change: Change, tenant: str) -> None:
    """Refuses an edit whose If-Match header shows that its sender has not seen the present settings."""
    seen, connection = request.if_match, change.connection
    if seen is None or {"*", _revision_of(connection, tenant)} & {etag.value for etag in seen}:
        return
    if tenant == DEFAULTS:
        edits: Sequence[Entry[Action]] = entries(connection, DefaultsUpdated)
    else:
        edits = entries(connection, TenantUpdated, mentioning=logged_name(connection, tenant))
    last = f" The last change was by {edits[-1].actor}, at {iso(edits[-1].time)}." if edits else ""
    raise ApiError(412, "stale_edit", f"The settings have changed since you read them, so nothing was saved.{last}")


@routes.get("/admin/tenants")
async def list_tenants(request: web.Request) -> web.Response:
    args = from_query(request, Paging)
    limit = args.limit and args.limit + 1  # one extra row shows whether there is a next page
    found = await read(request, lambda c: accounts.list_tenants(c, after=args.after, limit=limit))
    page = found[: args.limit]
    await _add_usage(request, page)
    answer = {"tenants": page, "next": page[-1]["tenant"] if len(found) > len(page) else None}
    return await in_turn(request.app[AUDIT_ACCESS].listing_threads, lambda: large_response(answer))


@routes.post("/admin/tenants")
async def create_tenant(request: web.Request) -> web.Response:
    args = await from_body(request, NewTenant)
    key = await change(request, lambda c: accounts.create_tenant(c, args.name, args.limits, **args.access))
    return created(key, tenant=args.name)


@routes.get("/admin/tenants/{name:[^/]+}")
async def get_tenant(request: web.Request) -> web.StreamResponse:
    name = request.match_info["name"]
    found, revision = await read(request, lambda c: (accounts.list_tenants(c, name), _revision_of(c, name)), brief=True)
    await _add_usage(request, found)
    return _with_revision(found[0], revision)


@routes.patch("/admin/tenants/{name:[^/]+}")
async def update_tenant(request: web.Request) -> web.StreamResponse:
    args, name = await from_body(request, TenantChanges), request.match_info["name"]

    def update(transaction: Change) -> None:
        _require_unchanged(request, transaction, name)
        accounts.update_tenant(transaction, name, args.limits, **args.access)

    await change(request, update)
    return await get_tenant(request)


@routes.post("/admin/tenants/{name:[^/]+}/{action:suspend|resume}")
async def move_tenant(request: web.Request) -> web.StreamResponse:
    name, action = request.match_info["name"], request.match_info["action"]
    await change(request, lambda c: accounts.set_suspended(c, name, action == "suspend"))
    return await get_tenant(request)


@routes.post("/admin/tenants/{name:[^/]+}/close")
async def close_tenant(request: web.Request) -> web.StreamResponse:
    await change(request, lambda c: leaving.close_tenant(c, request.match_info["name"]))
    return await get_tenant(request)


@routes.get("/admin/defaults")
async def get_defaults(request: web.Request) -> web.StreamResponse:
    limits, revision = await read(request, lambda c: (LimitBook(c).of(DEFAULTS), _revision_of(c, DEFAULTS)), brief=True)
    return _with_revision(limits._asdict(), revision)


@routes.patch("/admin/defaults")
async def set_defaults(request: web.Request) -> web.StreamResponse:
    args = await from_body(request, LimitParams)

    def update(transaction: Change) -> None:
        _require_unchanged(request, transaction, DEFAULTS)
        accounts.set_defaults(transaction, args.limits)

    await change(request, update)
    return await get_defaults(request)
