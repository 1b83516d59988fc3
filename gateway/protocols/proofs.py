"""The log's Merkle tree, as tenants and witnesses see it (A12)."""

import asyncio
from contextlib import suppress

from aiohttp import web
from pydantic import Field

from tenure.engine.audit.proving import LogTree, published_head, receipt_proof, response_named
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.generation.service import AUDIT
from tenure.gateway.http.auth import CALLER, open_to_all
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.http.query import Params, from_query
from tenure.gateway.protocols.openapi import asks
from tenure.gateway.threads import on_own_thread
from tenure.verify.notes import encoded

routes = web.RouteTableDef()

_PATIENCE_SECONDS = 10


class Sizes(Params):
    old_size: int = Field(alias="from", ge=0)
    size: int = Field(alias="to", ge=0)


@routes.get("/v1/log/checkpoint")
@open_to_all
async def get_checkpoint(request: web.Request) -> web.Response:
    """The log's latest checkpoint, as a signed note with its witnesses' cosignatures."""
    audit = request.app[AUDIT]

    def latest() -> str:
        with audit.inquiry.database.read() as connection:
            return str(published_head(connection, audit.log_key))

    return web.Response(text=await on_own_thread(latest))


@routes.get("/v1/log/consistency")
@asks(Sizes)
async def get_consistency(request: web.Request) -> web.Response:
    """The proof that the log's tree of one size is the start of the tree of another."""
    audit, asked = request.app[AUDIT], from_query(request, Sizes)

    def hashes() -> list[str]:
        with audit.inquiry.database.read() as connection:
            if not asked.old_size <= asked.size <= (tree := LogTree(connection)).size:
                message = f"`from` may be no more than `to`, and `to` no more than the log's size, {tree.size}."
                raise ApiError(400, "invalid_parameter", message, param="to")
            return list(map(encoded, tree.consistency(old_size=asked.old_size, size=asked.size)))

    return web.json_response({"hashes": await request[BUDGET].run(hashes)})


@routes.get("/v1/receipts/{id}/proof")
async def get_proof(request: web.Request) -> web.Response:
    """The proof that one of the caller's receipts is in the log. It waits a few seconds for the next checkpoint."""
    audit, tenant, name = request.app[AUDIT], request[CALLER].tenant, request.match_info["id"]

    def proof() -> str | None:
        with audit.inquiry.database.read() as connection:
            if not (response := response_named(connection, name)) or response.tenant != tenant:
                raise ApiError(404, "receipt_not_found", "None of your responses has that id.")
            head = published_head(connection, audit.log_key)
            found = receipt_proof(connection, head, tenant=tenant, request_id=name, started=response.started)
        return str(found) if found else None

    await audit.log.settled()  # a response that has only just ended may not be in the database yet
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not (text := await request[BUDGET].run(proof)):
                await audit.tree.next_leaf()
            return web.Response(text=text)
    raise unavailable("proof_not_ready", "The response is in no checkpoint yet. It must have ended and been judged.")
