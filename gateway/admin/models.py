"""The served models and their kill switches, over HTTP."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from tenure.engine.audit import switch
from tenure.engine.audit.control import Change, registrations
from tenure.engine.audit.switch import pointed_to
from tenure.engine.audit.times.clock import iso
from tenure.gateway.admin.common import AUDIT_ACCESS, change, from_body, read
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import MODELS
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.body import Body
from tenure.gateway.http.query import Params
from tenure.gateway.tenancy.keys import Role
from tenure.gateway.threads import on_own_thread

routes = web.RouteTableDef()


class DisableBody(Body):
    model: Any = None  # by default, every model
    reason: Any = ""


class Enabling(Params):
    model: str | None = None  # by default, every model
    reason: str = ""
    new_baseline: bool = False  # discards the canaries' reference answers
    repaired: bool = False  # what made a response differ is mended, so later boots are not in doubt
    disabled_at: str | None = None  # the disabling that the caller knows of. If there is a later one, it is refused


@routes.get("/admin/models")
@open_to(Role.MONITOR)
async def list_models(request: web.Request) -> web.Response:
    return web.json_response({"models": list(map(_shown, request.app[MODELS]))})


def _shown(model: ServedModel) -> dict[str, object]:
    return switch.shown(model.name, model.switch.disablings) | {
        "aliases": model.aliases,
        "task": model.task,
        "window": model.engine.window,
        "fingerprint": model.fingerprint,
        "ranks": model.ranks,
        "recheck_share": model.recheck_share,
    }


@routes.post("/admin/models/disable")
async def disable_model(request: web.Request) -> web.StreamResponse:
    """In an emergency, no flaw in the body may keep a model in service. Whatever can be read of it is used."""
    try:
        args = await from_body(request, DisableBody)
    except ApiError:
        args = DisableBody()
    name = await _name_in_the_log(request, args.model) if isinstance(args.model, str) else None
    await change(request, lambda c: switch.disable(c, name, str(args.reason)))
    return await list_models(request)


@routes.post("/admin/models/enable")
async def enable_model(request: web.Request) -> web.StreamResponse:
    served, args = request.app[MODELS], await from_body(request, Enabling)
    name = None if args.model is None else await _name_in_the_log(request, args.model)
    named = [model for model in served if name in (None, model.name)]

    def enable(transaction: Change) -> None:
        if args.disabled_at is not None:
            for model in named or served:
                _require_seen(model.switch.read(transaction.connection), args.disabled_at)
        switch.enable(transaction, name, args.reason, new_baseline=args.new_baseline, repaired=args.repaired)

    await on_own_thread(request.app[AUDIT_ACCESS].inquiry.update_verdicts)
    await change(request, enable)
    return await list_models(request)


async def _name_in_the_log(request: web.Request, name: str) -> str:
    """A model's earlier name still points to its weights, although no client can ask for it."""
    try:
        return request.app[MODELS].find(name).name
    except ApiError:
        if await read(request, lambda connection: pointed_to(name, registrations(connection)), brief=True):
            return name
        raise


def _require_seen(disablings: Sequence[switch.Disabling], disabled_at: str) -> None:
    if disablings and iso((latest := disablings[0]).time) != disabled_at:
        problem = f"The model was disabled again by {latest.actor}, at {iso(latest.time)}, so it stays disabled."
        raise ApiError(412, "stale_edit", f"{problem} The reason was: {latest.reason}")
