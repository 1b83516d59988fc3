"""What all admin routes use: strict parameter parsing, and reading and writing the database off the event loop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from sqlalchemy import Connection

from tenure.engine.audit import control
from tenure.engine.audit.errors import BadQuestion, NotFound, TooSlow
from tenure.engine.audit.questions import Inquiry
from tenure.engine.cluster.roster import NoSuchWorker, RosterError
from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.generation.service import CONTROLS
from tenure.gateway.http.auth import ADMIN
from tenure.gateway.http.body import B, read_body, validated
from tenure.gateway.http.response_writer import large_json
from tenure.gateway.tenancy.accounts import BadName
from tenure.gateway.tenancy.keys import AccountError, NoSuchAccount
from tenure.gateway.tenancy.limits import BadLimit
from tenure.gateway.threads import ThreadLimit, on_own_thread

MOST_WAITING = 64  # the longest queue allowed for each of AuditAccess's thread limits


@dataclass(frozen=True)
class AuditAccess:
    """The audit log that admin routes query, either inside a running server or under `tenure console`.

    Each kind of read has its own few threads, so none queues behind a slower kind. Writes use none of these threads.
    """

    inquiry: Inquiry
    settle: Callable[[], Awaitable[None]]  # waits until every record appended so far is committed, or the log fails
    sql_threads: ThreadLimit = field(default_factory=lambda: ThreadLimit(4))
    question_threads: ThreadLimit = field(default_factory=lambda: ThreadLimit(2))
    listing_threads: ThreadLimit = field(default_factory=lambda: ThreadLimit(2))
    snapshot_threads: ThreadLimit = field(default_factory=lambda: ThreadLimit(1))


AUDIT_ACCESS = web.AppKey("access", AuditAccess)


R = TypeVar("R")


async def from_body(request: web.Request, model: type[B]) -> B:
    """A request without a body is treated as if it had sent `{}`."""
    return await read_body(request, model) if request.body_exists else validated({}, model)


async def settled_inquiry(request: web.Request) -> Inquiry:
    """An inquiry in the caller's name, once the log holds everything that has happened so far."""
    access = request.app[AUDIT_ACCESS]
    await access.settle()
    return replace(access.inquiry, actor=request[ADMIN].actor)


async def change(request: web.Request, action: Callable[[control.Change], R]) -> R:
    """Commits an admin action, and returns only once this server has loaded the change and is enforcing it."""

    def commit() -> R:
        with replace(request.app[AUDIT_ACCESS].inquiry, actor=request[ADMIN].actor).change() as transaction:
            return action(transaction)

    result = await on_own_thread(commit)
    await request.app[CONTROLS].reloaded()
    return result


async def read(request: web.Request, query: Callable[[Connection], R], *, brief: bool = False) -> R:
    """A `brief` query skips the queue, so that the reply to a change such as a suspension is never delayed."""

    def look() -> R:
        with request.app[AUDIT_ACCESS].inquiry.database.read() as connection:
            return query(connection)

    return await (on_own_thread(look) if brief else in_turn(request.app[AUDIT_ACCESS].listing_threads, look))


async def in_turn(threads: ThreadLimit, work: Callable[[], R]) -> R:
    if threads.waiting >= MOST_WAITING:
        raise unavailable("overloaded", f"{MOST_WAITING} questions like this one are waiting, which is the limit.")
    return await threads.run(work)


def large_response(answer: dict[str, Any]) -> web.Response:
    """Call this on a thread, because encoding a long answer would block the event loop."""
    return web.Response(body=large_json(answer), content_type="application/json", charset="utf-8")


@web.middleware
async def name_mistakes(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (BadQuestion, BadName, BadLimit) as error:
        raise ApiError(400, "invalid_parameter", str(error), param=error.param) from error
    except (NotFound, NoSuchAccount, NoSuchWorker) as error:
        raise ApiError(404, "not_found", str(error), param=error.param) from error
    except (AccountError, RosterError) as error:
        raise ApiError(409, "conflict", str(error), param=error.param) from error
    except TooSlow as error:
        raise ApiError(400, "query_timeout", str(error)) from error
