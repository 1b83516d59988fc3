"""Signed receipts and statements, and the keys that verify them."""

import asyncio
import dataclasses
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import Field

from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.receipts.issuing import receipt, receipts_of, responses_in_order, statement
from tenure.engine.audit.records.signing import public_pem
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.period import Period
from tenure.gateway.errors import ApiError, log_unavailable, too_many
from tenure.gateway.generation.service import AUDIT, METER
from tenure.gateway.http.auth import CALLER, key_optional
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.http.query import When, as_bad_request, from_query
from tenure.gateway.http.response_writer import large_json
from tenure.gateway.protocols.openapi import asks
from tenure.gateway.protocols.proofs import until_proven
from tenure.gateway.tenancy.usage import month_of
from tenure.gateway.threads import ThreadLimit

routes = web.RouteTableDef()

_PATIENCE_SECONDS = 3
_STATEMENTS_A_MINUTE = 60  # for each tenant, since each is a record in the control chain


class OwnPeriod(When):
    @property
    def period(self) -> Period:
        """With no `since`, the period begins with the calendar month (UTC) in which it ends."""
        with as_bad_request():
            since, until = super().period
        last = min(now_ms(), now_ms() if until is None else max(0, until - 1))
        return Period(month_of(last)[0] if since is None and (until is None or until > 0) else since, until)


class ReceiptQuery(OwnPeriod):
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = Field(None, description="The `last_id` of the page before.")


class StatementTurns:
    """A statement can take seconds, so only a few run at once, and each tenant has at most one in their queue."""

    def __init__(self) -> None:
        self.threads = ThreadLimit(2)
        self.of_tenant = defaultdict[str, ThreadLimit](lambda: ThreadLimit(1))


STATEMENT_TURNS = web.AppKey("statement_turns", StatementTurns)


@routes.get("/v1/receipts/{id}")
async def get_receipt(request: web.Request) -> web.Response:
    """The signed verdict on one of the caller's own responses, with digests of what was asked and answered."""
    audit, tenant = request.app[AUDIT], request[CALLER].tenant

    def signed_receipt(*, even_if_pending: bool) -> dict[str, Any] | None:
        with audit.inquiry.database.read() as connection:
            found = receipt(connection, audit.digests, tenant, request.match_info["id"])
        if not found:
            raise ApiError(404, "receipt_not_found", "None of your responses has that id.")
        is_pending = found.verdict == "pending" or not found.outcome
        return audit.sign_for_tenants()(found) if even_if_pending or not is_pending else None

    deadline = asyncio.get_running_loop().time() + _PATIENCE_SECONDS
    await audit.log.settled()  # a response that has only just ended may not be in the database yet
    is_last_try = False
    while not (signed := await request[BUDGET].run(partial(signed_receipt, even_if_pending=is_last_try))):
        is_last_try = not await _next_round(request, deadline)
    return web.json_response(signed)


@routes.get("/v1/receipts")
@asks(ReceiptQuery)
async def list_receipts(request: web.Request) -> web.Response:
    """The receipts of the caller's responses that began in a period, oldest first, in pages."""
    audit, tenant, page = request.app[AUDIT], request[CALLER].tenant, from_query(request, ReceiptQuery)
    period = page.period

    def listed() -> bytes:
        with audit.inquiry.database.read() as connection, as_bad_request():
            rows = responses_in_order(connection, tenant, period, page.after, page.limit + 1)
            data = list(map(audit.sign_for_tenants(), receipts_of(connection, audit.digests, rows[: page.limit])))
        first, last = (data[0]["request_id"], data[-1]["request_id"]) if data else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": len(rows) > page.limit}
        return large_json({"object": "list", **period.shown(), "data": data, **ends})

    await audit.log.settled()
    if audit.auditor.lag_seconds:  # so that a response which has just ended is not listed as pending
        await _next_round(request, asyncio.get_running_loop().time() + _PATIENCE_SECONDS)
    return web.Response(body=await request[BUDGET].run(listed), content_type="application/json")


@routes.get("/v1/statement")
@asks(OwnPeriod)
async def get_statement(request: web.Request) -> web.Response:
    """A signed account of a period: the caller's responses by verdict, and whether its data reached anyone."""
    audit, caller, turns = request.app[AUDIT], request[CALLER], request.app[STATEMENT_TURNS]
    period, now = from_query(request, OwnPeriod).period, request.app[METER].monotonic()
    lately = request.app[METER].accounts[caller.tenant].statements
    if lately.total(now) >= _STATEMENTS_A_MINUTE:
        wait = lately.seconds_until(now, _STATEMENTS_A_MINUTE - 1)
        raise too_many(f"You have reached the limit of {_STATEMENTS_A_MINUTE} statements a minute.", wait)
    lately.add(now, 1)
    await audit.log.settled()
    if audit.log.problem:
        raise log_unavailable()
    await until_proven(request, period)
    inquiry = dataclasses.replace(audit.inquiry, actor=f"tenant key {caller.key_id}")

    def signed_statement() -> bytes:
        return large_json(audit.sign_for_tenants()(statement(inquiry, period, caller.tenant, audit.tree.checkpoint)))

    in_turn = partial(turns.threads.run_task, partial(request[BUDGET].run, signed_statement))
    return web.Response(body=await turns.of_tenant[caller.tenant].run_task(in_turn), content_type="application/json")


@routes.get("/v1/signing-keys")
@key_optional
async def signing_keys(request: web.Request) -> web.Response:
    """The public keys that verify receipts, statements and notices: the present one, and then the others by id."""
    audit = request.app[AUDIT]

    def listed() -> str:
        keys = list(audit.inquiry.checkpoints.public_keys().values())
        with suppress(BadKey):  # earlier receipts must verify even while the private key is lost
            present = audit.signer.key().public_key()
            keys.sort(key=lambda key: key != present)
        return "".join(map(public_pem, keys))

    return web.Response(text=await request[BUDGET].run(listed), content_type="application/x-pem-file")


async def _next_round(request: web.Request, deadline: float) -> bool:
    """Returns whether replay has had another round before the deadline."""
    try:
        async with asyncio.timeout_at(deadline):
            await request.app[AUDIT].auditor.next_round()
    except TimeoutError:
        return False
    return True
