"""Adapters over HTTP. Each route returns the same JSON as the matching command."""

import asyncio
import tempfile
from functools import partial
from pathlib import Path, PureWindowsPath

from aiohttp import BodyPartReader, web

from tenure.engine.adapters.peft import read_peft
from tenure.engine.adapters.stored import AdapterError
from tenure.gateway.admin.common import AUDIT_ACCESS, from_body, in_turn, large_response, settled_inquiry
from tenure.gateway.admin.keys import TenantFilter
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.service import CONTROLS
from tenure.gateway.http.body import BODY_LIMITS
from tenure.gateway.http.query import Params, from_query
from tenure.gateway.tenancy.adapters.registering import Registry
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.gateway.threads import on_own_thread

routes = web.RouteTableDef()

ADAPTERS = web.AppKey("adapters", AdapterStore)

_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"  # a trainer saves much else too
_MOST_BYTES = 8 << 30  # rank 128 on every layer of a model of 70 billion weights, in float32
_PIECE_BYTES = 1 << 20


class AdapterName(Params):
    tenant: str
    name: str


class NewAdapter(AdapterName):
    model: str | None = None


@routes.get("/admin/adapters")
async def list_adapters(request: web.Request) -> web.Response:
    tenant, registry = from_query(request, TenantFilter).tenant, await _registry(request)
    threads = request.app[AUDIT_ACCESS].listing_threads
    return await in_turn(threads, lambda: large_response({"adapters": registry.listed(tenant)}))


@routes.post("/admin/adapters")
async def add_adapter(request: web.Request) -> web.Response:
    """The parameters are in the query, because the body is a form with the files of the PEFT folder."""
    args, registry = from_query(request, NewAdapter), await _registry(request)
    try:
        with tempfile.TemporaryDirectory(prefix="tenure-adapter-") as folder:
            await _receive(request, Path(folder))
            stored = await on_own_thread(partial(read_peft, Path(folder)))
        add = partial(registry.add, tenant=args.tenant, name=args.name, stored=stored, model=args.model)
        added = await on_own_thread(add)
    except AdapterError as error:
        raise ApiError(400, "invalid_parameter", str(error).replace(folder, "The upload"), param="files") from error
    await request.app[CONTROLS].reloaded()
    return web.json_response(added, status=201)


@routes.post("/admin/adapters/remove")
async def remove_adapter(request: web.Request) -> web.Response:
    args, registry = await from_body(request, AdapterName), await _registry(request)
    removed = await on_own_thread(partial(registry.remove, tenant=args.tenant, name=args.name))
    await request.app[CONTROLS].reloaded()
    return web.json_response(removed)


async def _registry(request: web.Request) -> Registry:
    return Registry(request.app[ADAPTERS], (await settled_inquiry(request)).change)


async def _receive(request: web.Request, folder: Path) -> None:
    seconds, size = request.app[BODY_LIMITS](request).seconds, 0
    if request.content_type != "multipart/form-data":
        raise AdapterError("Send adapter_config.json and adapter_model.safetensors as multipart/form-data.")
    try:
        async with asyncio.timeout(seconds) as silence:
            async for part in await request.multipart():
                if not isinstance(part, BodyPartReader):
                    raise ValueError("it has a form inside a form")
                name = PureWindowsPath(part.filename or "").name  # this drops folders with either kind of slash
                with (folder / (name if name in _FILES else "ignored")).open("wb") as file:
                    while piece := await part.read_chunk(_PIECE_BYTES):
                        if (size := size + len(piece)) > _MOST_BYTES:
                            raise ApiError(413, "request_too_large", f"The files exceed {_MOST_BYTES} bytes.")
                        await on_own_thread(partial(file.write, piece))
                        silence.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError as error:
        raise ApiError(408, "request_timeout", f"Nothing of the files arrived for {seconds:g} s.") from error
    except (ValueError, web.RequestPayloadError) as error:
        raise AdapterError(f"The form cannot be read: {error}.") from error
