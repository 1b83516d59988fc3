"""The log's Merkle tree, as tenants and witnesses see it (A12)."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web
from pydantic import Field
from sqlalchemy import Connection

from tenure.engine.audit.errors import DamagedTree
from tenure.engine.audit.proving import (
    END_OF_TIME,
    MOST_RESPONSES,
    LogTree,
    excerpt,
    receipt_proof,
    response_named,
    unproven,
)
from tenure.engine.audit.times.period import Period
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.generation.service import AUDIT
from tenure.gateway.http.auth import CALLER, key_optional, open_to_all
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.http.query import Params, as_bad_request, from_query
from tenure.gateway.protocols.openapi import asks
from tenure.verify.checkpoints import TreeHead
from tenure.verify.notes import SignedNote, encoded

T = TypeVar("T")

routes = web.RouteTableDef()

_PATIENCE_SECONDS = 10
_MOST_LEAVES = 256


class Sizes(Params):
    old_size: int = Field(alias="from", ge=0)
    size: int = Field(alias="to", ge=0)


class LeafRange(Params):
    size: int = Field(ge=1, description="The size of a checkpoint, whose last leaf is opened too.")
    first: int = Field(alias="from", ge=0)
    stop: int = Field(alias="to", ge=0, description="The leaf after the last one to open.")
    since: int | None = Field(None, ge=0, le=END_OF_TIME, description="List entries from this millisecond on.")
    until: int = Field(END_OF_TIME, ge=0, le=END_OF_TIME, description="List none from this millisecond on.")


@routes.get("/v1/log/checkpoint")
@open_to_all
async def get_checkpoint(request: web.Request) -> web.Response:
    """The log's latest checkpoint, as a signed note with its witnesses' cosignatures."""
    return web.Response(text=str(_checkpoint(request)))


@routes.get("/v1/log/consistency")
@key_optional
@asks(Sizes)
async def get_consistency(request: web.Request) -> web.Response:
    """The proof that the log's tree of one size is the start of the tree of another."""
    asked = from_query(request, Sizes)
    _require(asked.old_size <= asked.size, "from", "`from` may be no more than `to`.")

    def hashes(connection: Connection) -> list[bytes]:
        return _tree_of(connection, asked.size, "to").consistency(old_size=asked.old_size, size=asked.size)

    return web.json_response({"hashes": list(map(encoded, await _read(request, hashes)))})


@routes.get("/v1/log/entries")
@asks(LeafRange)
async def get_entries(request: web.Request) -> web.Response:
    """What each of some leaves of the log's tree has for the caller, so that a watcher can see that nothing is lost."""
    tenant, asked = request[CALLER].tenant, from_query(request, LeafRange)
    _require(asked.first <= asked.stop <= asked.size, "to", "`to` must lie between `from` and `size`.")
    _require(asked.stop - asked.first <= _MOST_LEAVES, "to", f"Ask for at most {_MOST_LEAVES} leaves at a time.")
    leaves = sorted({*range(asked.first, asked.stop), asked.size - 1})
    period = range(0) if asked.since is None else range(asked.since, asked.until)

    def opened(connection: Connection) -> bytes:
        _tree_of(connection, asked.size, "size")
        with as_bad_request():
            found = excerpt(connection, tenant, period, size=asked.size, leaves=leaves, lists_all=True)
        if not found:
            raise unavailable("proof_not_ready", "That checkpoint is older than this tenant. Ask for a later one.")
        return msgspec.json.encode({"tenant": tenant, "excerpt": found})

    return web.Response(body=await _read(request, opened), content_type="application/json")


@routes.get("/v1/receipts/{id}/proof")
async def get_proof(request: web.Request) -> web.Response:
    """The proof that one of the caller's receipts is in the log. It waits a few seconds for the next checkpoint."""
    audit, tenant, name = request.app[AUDIT], request[CALLER].tenant, request.match_info["id"]
    await audit.log.settled()  # a response that has only just ended may not be in the database yet
    response = await _read(request, partial(response_named, request_id=name))
    if not response or response.tenant != tenant:
        raise ApiError(404, "receipt_not_found", "None of your responses has that id.")
    # If another gateway served it, its outcome may not be in the database yet either.
    if await until_proven(request, Period(response.started, response.started + 1), even_running=True):
        named = partial(receipt_proof, tenant=tenant, request_id=name, started=response.started)
        if proof := await _read(request, partial(named, checkpoint=_checkpoint(request))):
            return web.Response(text=str(proof))
    raise unavailable("proof_not_ready", "The response is in no checkpoint yet. It must have ended and been judged.")


async def until_proven(request: web.Request, period: Period, *, even_running: bool = False) -> bool:
    """Waits a few seconds for a checkpoint with all that has ended or been found of the caller's in the period.

    Returns whether there is one. What ends meanwhile is not waited for, or a busy tenant would always wait in vain.
    """
    audit, tenant = request.app[AUDIT], request[CALLER].tenant
    of_period = partial(unproven, tenant=tenant, period=period, most=MOST_RESPONSES, even_running=even_running)

    async def lacking(checkpoint: SignedNote | None) -> set[object]:
        size = TreeHead.parse(checkpoint.text).size if checkpoint else 0
        return await _read(request, partial(of_period, size=size))

    awaited = await lacking(checkpoint := audit.tree.checkpoint)
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while awaited:
                if audit.tree.checkpoint == checkpoint:
                    await audit.tree.next_checkpoint()
                awaited &= await lacking(checkpoint := audit.tree.checkpoint)
    return not awaited


def _checkpoint(request: web.Request) -> SignedNote:
    if not (checkpoint := request.app[AUDIT].tree.checkpoint):
        raise unavailable("proof_not_ready", "The server has not been able to read its log's Merkle tree.")
    return checkpoint


async def _read(request: web.Request, work: Callable[[Connection], T]) -> T:
    def read() -> T:
        with request.app[AUDIT].inquiry.database.read() as connection:
            return work(connection)

    try:
        return await request[BUDGET].run(read)
    except DamagedTree as error:
        raise unavailable("tree_damaged", str(error)) from error


def _tree_of(connection: Connection, size: int, param: str) -> LogTree:
    tree = LogTree(connection)
    _require(size <= tree.size, param, f"`{param}` may be no more than the size of the log's tree, {tree.size}.")
    return tree


def _require(holds: bool, param: str, message: str) -> None:
    if not holds:
        raise ApiError(400, "invalid_parameter", message, param=param)
