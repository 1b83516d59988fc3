"""The pieces of SQL that the queries have in common."""

import json
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, FromClause, Row, Select, select

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.log import tables
from tenure.engine.audit.log.control import registrations
from tenure.engine.audit.log.faults import differences, doubted_boots
from tenure.engine.audit.log.models import servings_of
from tenure.engine.audit.log.pseudonyms import logged_name
from tenure.engine.audit.log.tables import deliveries, expired, notes, outcomes, requests, stored_requests, tenants
from tenure.engine.audit.records.actions import ChainClosed
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.notes import AdapterRequested, RecheckMatched
from tenure.engine.audit.replay.results import UNCLEAN, exposures, verdicts
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

sources = requests.alias("sources")
ADAPTER_OWNER = tables.name_of(exposures.c.adapter_tenant)  # where a response's source is an adapter

JUDGED = requests.outerjoin(outcomes, outcomes.c.request == requests.c.request).outerjoin(
    verdicts, verdicts.c.request == requests.c.request
)
EXPIRED = sa.exists().where(expired.c.chain == requests.c.chain, expired.c.through >= requests.c.seq)
# A finding outlives the records that showed it. A clean verdict does not, because expired time is never cleared, and
# nor is time in which a known fault may have been at work (A8). The view `responses` says the same in SQL.
VERDICT = sa.case(
    (UNCLEAN, verdicts.c.verdict),
    (EXPIRED, sa.literal_column("'unknown'")),
    (verdicts.c.verdict.is_(None), sa.literal_column("'pending'")),
    (requests.c.chain.in_(select(doubted_boots.c.boot)), sa.literal_column("'unknown'")),
    else_=verdicts.c.verdict,
)
# What came of computing a response again, if that was done. The view `responses` says this in SQL too.
DIFFERED = requests.c.request_id.in_(select(differences.c.request_id))
_MATCHED = sa.exists().where(notes.c.request == requests.c.request, notes.c.kind == RecheckMatched.kind)
RECHECK = sa.case((DIFFERED, sa.literal_column("'differed'")), (_MATCHED, sa.literal_column("'matched'")))

_ADAPTER_NOTE = select(sa.func.max(notes.c.detail)).where(
    notes.c.request == requests.c.request, notes.c.kind == AdapterRequested.kind
)

# A response has no token count while it runs or if its server died. It may then have had tokens if delivery began.
DELIVERED = sa.or_(
    outcomes.c.delivered_tokens > 0,
    sa.and_(outcomes.c.delivered_tokens.is_(None), sa.exists().where(deliveries.c.request == requests.c.request)),
)
AFFECTED = sa.and_(UNCLEAN, verdicts.c.verdict == "exposed", DELIVERED)
EXPOSED = JUDGED.join(exposures, exposures.c.request == requests.c.request)
DISCLOSED = (  # the keys of the requests whose data reached a response to another tenant
    select(exposures.c.source)
    .select_from(EXPOSED)
    .join(sources, sources.c.request == exposures.c.source)
    .where(AFFECTED, sources.c.tenant != requests.c.tenant)
    .correlate(None)
)

RESPONSES: Select[Any] = select(
    *tables.columns_of(requests),
    tables.as_integer(outcomes.c.time).label("ended"),
    *(outcomes.c[name] for name in ("outcome", "code", "generated_tokens", "delivered_tokens")),
    VERDICT.label("verdict"),
    RECHECK.label("recheck"),
    verdicts.c.dedicated,
    _ADAPTER_NOTE.scalar_subquery().label("adapter_note"),
).select_from(JUDGED)


def during(period: Period, request: FromClause = requests, outcome: FromClause = outcomes) -> list[ColumnElement[bool]]:
    """Whether a request was running at any moment of the period."""
    conditions = []
    if period.until is not None:
        conditions.append(request.c.started < period.until)
    if period.since is not None:
        # A request whose outcome is missing from a damaged log still cannot have outlived its boot.
        its_close = notes.c.detail.startswith(sa.literal('{"chain": ') + sa.cast(request.c.chain, sa.Text) + ",")
        closes = notes.c.chain == CONTROL_CHAIN, notes.c.kind == ChainClosed.kind
        closed = select(sa.func.max(notes.c.time)).where(*closes, its_close).scalar_subquery()
        ended = sa.func.coalesce(outcome.c.time, closed, period.since)
        conditions.append(sa.or_(request.c.started >= period.since, ended >= period.since))
    return conditions


def read_during(period: Period, tenant: str | None = None) -> ColumnElement[bool]:
    """Whether a response read the data of a request that ran in the period and, if given, belongs to `tenant`."""
    reads, origin, ending = exposures.alias("reads"), requests.alias("origin"), outcomes.alias("ending")
    joined = reads.join(origin, origin.c.request == reads.c.source).outerjoin(
        ending, ending.c.request == reads.c.source
    )
    readers = select(reads.c.request).select_from(joined).where(*during(period, origin, ending))
    readers = readers.where(origin.c.request.in_(select(exposures.c.source)))  # or SQLite would try every request
    return requests.c.request.in_(readers if tenant is None else readers.where(origin.c.tenant == tenant))


def concerning(period: Period, tenant: str | None = None) -> list[ColumnElement[bool]]:
    """Selects the responses that ran in the period, and the responses that read the data of a request that ran in it.

    With a tenant, it selects that tenant's responses in the period, and anyone's responses that read the tenant's data
    where either the reader or the source ran in the period. An adapter does not run, so only its reader counts.
    """
    if tenant is None:
        return [sa.or_(sa.and_(*ran), read_during(period))] if (ran := during(period)) else []
    used_its_adapter = requests.c.request.in_(
        select(exposures.c.request).where(ADAPTER_OWNER.in_([tenant])).correlate(None)
    )
    involved = sa.or_(requests.c.tenant == tenant, read_during(Period(), tenant), used_its_adapter)
    return [sa.or_(sa.and_(involved, *during(period)), read_during(period, tenant))]


def own_requests(connection: Connection, tenant: str, period: Period) -> Select[Any]:
    """The keys of the tenant's requests that began in the period. It reads no other tenant's rows."""
    rows = stored_requests.c
    own = select(rows.request).where(rows.tenant.in_([logged_name(connection, tenant), tenant]))
    own = own if period.since is None else own.where(rows.started >= period.since)
    return own if period.until is None else own.where(rows.started < period.until)


def response_named(connection: Connection, request_id: str) -> Row[Any] | None:
    named = RESPONSES.where(requests.c.request_id == request_id)
    return connection.execute(named).first() if request_id.isprintable() else None


def count_verdicts(connection: Connection, *conditions: ColumnElement[bool]) -> dict[str, int]:
    """Nearly all responses are clean. So only the others are looked up, and the clean ones are what remains."""

    def rows_in(table: FromClause, *which: ColumnElement[bool]) -> int:
        return connection.execute(select(sa.func.count()).select_from(table).where(*which)).scalar_one()

    if rows_in(expired) or rows_in(doubted_boots):  # then many clean verdicts have lapsed
        return _count_each(connection, *conditions)
    doubtful = [select(verdicts.c.request).where(UNCLEAN)]
    if rows_in(stored_requests) != rows_in(verdicts):
        unjudged = sa.except_(select(stored_requests.c.request), select(verdicts.c.request)).order_by("request")
        doubtful.append(select(unjudged.subquery()))
    counts = _count_each(connection, requests.c.request.in_(sa.union_all(*doubtful)), *conditions)
    total = rows_in(JUDGED, *conditions) if conditions else rows_in(stored_requests)
    return counts | {"clean": total - sum(counts.values())}


def _count_each(connection: Connection, *conditions: ColumnElement[bool]) -> dict[str, int]:
    judged = select(VERDICT.label("verdict")).select_from(JUDGED).where(*conditions).subquery()
    counts = select(judged.c.verdict, sa.func.count()).group_by(judged.c.verdict)
    return dict.fromkeys(("exposed", "crossed", "blank", "unknown", "pending", "clean"), 0) | {
        verdict: count for verdict, count in connection.execute(counts)
    }


def with_sources(*conditions: ColumnElement[bool]) -> Select[Any]:
    """A row for each response and each request or adapter whose data it read, in order of time."""
    columns = (
        *(sources.c[name].label(f"source_{name}") for name in ("request_id", "user_digest")),
        sa.func.coalesce(sources.c.tenant, ADAPTER_OWNER).label("source_tenant"),
        exposures.c.adapter.label("source_adapter"),
    )
    started = tables.as_integer(sources.c.started).label("source_started")
    query = RESPONSES.add_columns(*columns, started, exposures.c.slots, exposures.c.direct, exposures.c.tokens)
    query = query.join(exposures, exposures.c.request == requests.c.request)
    query = query.outerjoin(sources, sources.c.request == exposures.c.source)
    query = query.where(sa.or_(sources.c.request.is_not(None), exposures.c.adapter.is_not(None)))
    return query.where(*conditions).order_by(requests.c.started, requests.c.request, exposures.c.source)


def disclosed(connection: Connection, keys: Collection[int]) -> set[int]:
    """Those of the requests whose data reached a response to another tenant."""
    read = connection.scalars(select(exposures.c.source).where(exposures.c.source.in_(keys)).distinct()).all()
    return set(connection.scalars(DISCLOSED.where(exposures.c.source.in_(read)))) if read else set()


def count_readers(connection: Connection) -> dict[int, int]:
    """For each request whose data another response read, by its key, the number of those responses."""
    readers = select(exposures.c.source, sa.func.count()).group_by(exposures.c.source)
    return {source: count for source, count in connection.execute(readers)}


def shown(row: Row[Any]) -> dict[str, Any]:
    """A response, under the names that the `responses` view uses."""
    fields = ("request_id", "tenant", "verdict", "recheck", "outcome", "code", "prompt_tokens", "delivered_tokens")
    return {name: getattr(row, name) for name in fields} | {
        "started_at": iso(row.started),
        "ended_at": None if row.ended is None else iso(row.ended),
        **{name: getattr(row, name) for name in ("model", "key_id", "user_digest", "trace_id")},
        "boot": row.chain,
        "adapter": adapter_of(row),
    }


def adapter_of(row: Row[Any]) -> str | None:
    """The digest of the adapter that a response was asked of."""
    requested = AdapterRequested.read(row.adapter_note) if row.adapter_note else None
    return requested.digest if requested else None


def shown_source(row: Row[Any]) -> dict[str, Any]:
    return {
        "source_request_id": row.source_request_id,
        "source_tenant": row.source_tenant,
        "source_adapter": row.source_adapter,
        "slots": row.slots,
        "direct": bool(row.direct),
        "source_tokens": json.loads(row.tokens),
    }


def require_tenant(connection: Connection, name: str) -> None:
    """Raises if the tenant is unknown, because a mistyped name must not come back as an all-clear."""
    if not any(_has(connection, column, name) for column in (tenants.c.name, requests.c.tenant)):
        raise BadQuestion(f"There is no tenant {name!r} in this log. `tenure tenants list` shows them.", "tenant")


def of_model(connection: Connection, name: str) -> ColumnElement[bool]:
    """Selects the requests for every model that ever had the name, under whichever name each was made (A10)."""
    servings = servings_of(name, registrations(connection))
    if not (servings or _has(connection, requests.c.model, name)):
        served = ", ".join(connection.scalars(select(requests.c.model).distinct())) or "none"
        raise BadQuestion(f"No request in this log was for the model {name!r}. It has: {served}.", "model")
    renamed = [(chain, other) for chain, other in servings if other != name]
    return sa.or_(requests.c.model == name, sa.tuple_(requests.c.chain, requests.c.model).in_(renamed))


def _has(connection: Connection, column: ColumnElement[Any], value: str) -> bool:
    return value.isprintable() and connection.scalar(select(column).where(column == value).limit(1)) is not None


def differed(connection: Connection, *conditions: ColumnElement[bool]) -> list[str]:
    """The ids of those responses that differed when they were computed again, oldest first."""
    found = select(requests.c.request_id).select_from(JUDGED).where(DIFFERED, *conditions)
    return list(connection.scalars(found.order_by(requests.c.started)))
