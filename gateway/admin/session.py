"""What every page of the console needs to know: who is signed in, and whether a kill switch is thrown."""

from aiohttp import web
from sqlalchemy import Connection, select

from tenure import __version__
from tenure.engine.audit import switch
from tenure.engine.audit.control import registrations, tenants
from tenure.gateway.admin.common import AUDIT_ACCESS, large_response, read
from tenure.gateway.generation.service import MODELS
from tenure.gateway.http.auth import ADMIN, open_to
from tenure.gateway.tenancy.keys import Role

routes = web.RouteTableDef()


@routes.get("/admin/session")
@open_to(Role.MONITOR)
async def get_session(request: web.Request) -> web.Response:
    admin, inquiry = request[ADMIN], request.app[AUDIT_ACCESS].inquiry
    if served := request.app.get(MODELS):
        stored, models = None, [switch.shown(model.name, model.switch.disablings) for model in served]
    else:
        stored, models = inquiry.original or str(inquiry.database), await read(request, _logged_models, brief=True)
    session = {"name": admin.name, "role": admin.role, "key_id": admin.key_id, "version": __version__}
    return web.json_response(session | {"stored_log": stored, "models": models})


@routes.get("/admin/audit/names")
@open_to(Role.AUDITOR)
async def get_names(request: web.Request) -> web.Response:
    """The tenants and models that a question can name."""

    def respond(connection: Connection) -> web.Response:
        models = {name for boot in registrations(connection) for name in boot.models}
        return large_response({"tenants": sorted(connection.scalars(select(tenants.c.name))), "models": sorted(models)})

    return await read(request, respond)


def _logged_models(connection: Connection) -> list[dict[str, object]]:
    """The models of the last server to start, with their switches as the log last saw them."""
    models = switch.last_served(connection)
    return [switch.shown(model.name, switch.disablings_of(connection, model)) for model in models]
