"""Signed receipts, and the keys that verify them."""

import asyncio
from contextlib import suppress
from functools import partial

from aiohttp import web

from tenure.engine.audit.evidence.signing import Statement, public_pem
from tenure.engine.audit.questions.receipt import RECEIPT, receipt
from tenure.gateway.auth import CALLER
from tenure.gateway.errors import ApiError
from tenure.gateway.service import SERVICE

routes = web.RouteTableDef()

_PATIENCE_SECONDS = 3


@routes.get("/v1/receipts/{id}")
async def get_receipt(request: web.Request) -> web.Response:
    """The signed verdict on one of the caller's own responses."""
    service, tenant = request.app[SERVICE], request[CALLER].tenant

    def look() -> Statement | None:
        with service.inquiry.database.read() as connection:
            return receipt(connection, tenant, request.match_info["id"])

    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await service.log.settled()  # the response may have ended an instant ago
            while (found := await service.threads.run(tenant, look)) and "pending" in (
                found["verdict"],
                found["outcome"] or "pending",
            ):
                await service.auditor.next_round()
    if not (found := await service.threads.run(tenant, look)):
        raise ApiError(404, "receipt_not_found", "None of your responses has that id.")
    return web.json_response(await service.threads.run(tenant, partial(service.signer.sign, RECEIPT, found)))


@routes.get("/v1/signing-keys")
async def signing_keys(request: web.Request) -> web.Response:
    """The public keys that verify receipts."""
    service = request.app[SERVICE]
    keys = await service.threads.run(request[CALLER].tenant, service.inquiry.checkpoints.public_keys)
    return web.Response(text="".join(map(public_pem, keys.values())), content_type="application/x-pem-file")
