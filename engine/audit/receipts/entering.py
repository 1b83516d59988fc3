"""Gives a response its entry in the tree once it has been judged, and another whenever its receipt would change."""

import hashlib
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row, and_, delete, exists, func, insert, literal_column, or_, select, union, update

from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.faults import differences, doubted_boots
from tenure.engine.audit.log.tables import outcomes, requests, stored_requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.receipts.issuing import receipts_of
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.replay.results import UNCLEAN, cursors, exposures, verdicts
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.tree.entry_tree import entry_of
from tenure.engine.audit.tree.growing import EVERY_CHAIN, Growth, note_progress
from tenure.engine.audit.tree.tables import chains, entries, state, waiting
from tenure.verify.entries import Entry, receipt_hash

_BATCH = 500  # responses in one write, during which the log's own commits wait on SQLite

_DISCLOSED = (  # the keys of the requests whose data reached a response to another tenant
    select(exposures.c.source)
    .select_from(sql.JUDGED)
    .join(exposures, exposures.c.request == requests.c.request)
    .join(sql.sources, sql.sources.c.request == exposures.c.source)
    .where(sql.AFFECTED, sql.sources.c.tenant != requests.c.tenant)
    .correlate(None)
)
_NEWLY_ENDED = (
    select(outcomes.c.request, outcomes.c.chain, outcomes.c.seq)
    .outerjoin_from(EVERY_CHAIN, chains, chains.c.chain == EVERY_CHAIN.c.chain)
    .join(outcomes, and_(outcomes.c.chain == EVERY_CHAIN.c.chain, outcomes.c.seq > func.coalesce(chains.c.seen, 0)))
    .order_by(EVERY_CHAIN.c.chain.desc(), outcomes.c.seq)  # after an upgrade, new responses do not wait for the old
    .limit(_BATCH)
)
_JUDGED_AT_LAST = select(waiting.c.request).where(exists().where(verdicts.c.request == waiting.c.request)).limit(_BATCH)

_later = entries.alias("later")
_IS_LAST = ~exists().where(_later.c.request == entries.c.request, _later.c.number > entries.c.number)
_MAY_HAVE_CHANGED = union(
    select(verdicts.c.request).where(UNCLEAN),
    select(entries.c.request).where(entries.c.verdict != literal_column("'clean'")),
    select(exposures.c.source),
    select(stored_requests.c.request).where(stored_requests.c.request_id.in_(select(differences.c.request_id))),
    select(stored_requests.c.request).where(stored_requests.c.chain.in_(select(doubted_boots.c.boot))),
)
_CHANGED = (
    select(requests.c.request)
    .select_from(sql.JUDGED)
    .join(entries, and_(entries.c.request == requests.c.request, _IS_LAST))
    .where(
        requests.c.request.in_(_MAY_HAVE_CHANGED),
        requests.c.tenant.in_(select(tenants.c.name)),
        or_(
            # Expiry is no news about a response, so the verdict that it lets lapse gets no entry.
            and_(entries.c.verdict != sql.VERDICT, sql.VERDICT != "pending", or_(UNCLEAN, ~sql.EXPIRED)),
            and_(entries.c.differed == 0, sql.DIFFERED),
            and_(entries.c.disclosed == 0, requests.c.request.in_(_DISCLOSED)),
        ),
    )
    .order_by(requests.c.started)
    .limit(_BATCH)
)


def enter_responses(database: Database, digests: Digests) -> bool:
    """Enters one batch, and returns whether there may be more. The next leaf takes them in."""
    with database.read() as connection:
        ended, judged = connection.execute(_NEWLY_ENDED).all(), connection.scalars(_JUDGED_AT_LAST).all()
        findings = _findings(connection)
        has_news = findings != connection.scalar(select(state.c.findings))
        changed = connection.scalars(_CHANGED).all() if has_news else []
        if not (ended or judged or has_news):
            return False
        growth, keys = Growth(connection), {*(row.request for row in ended), *judged, *changed}
        pending, entered = _enter(connection, digests, growth, keys)

    with growth.stored(database) as writing:
        if writing:
            for chain, seq in {row.chain: row.seq for row in ended}.items():
                note_progress(writing, chain, seen=seq)
            writing.execute(delete(waiting).where(waiting.c.request.in_([*judged, *pending])))
            if pending:
                writing.execute(insert(waiting), [{"request": key} for key in pending])
            if not entered.intersection(changed):
                writing.execute(update(state).values(findings=findings))
    return len(ended) == _BATCH or len(entered) >= _BATCH


def _findings(connection: Connection) -> str:
    """A digest that changes whenever an earlier response may need a new entry."""
    tallies = select(cursors.c.chain, cursors.c.tally).order_by(cursors.c.chain)
    doubted = select(func.count(), func.sum(doubted_boots.c.boot))
    sources = tallies, doubted, select(func.count()).select_from(differences)
    return hashlib.sha256(ascii([list(map(tuple, connection.execute(each))) for each in sources]).encode()).hexdigest()


def _enter(
    connection: Connection, digests: Digests, growth: Growth, keys: Collection[int]
) -> tuple[set[int], set[int]]:
    """Returns those that have no verdict yet, and those that got an entry. Canaries and erased tenants get none."""
    pseudonym = select(tenants.c.pseudonym).where(tenants.c.name == requests.c.tenant).scalar_subquery()
    wanted = sql.RESPONSES.add_columns(pseudonym.label("pseudonym")).where(requests.c.request.in_(keys))
    rows = [row for row in connection.execute(wanted.order_by(requests.c.started)) if row.pseudonym and row.outcome]
    earlier = connection.execute(select(entries).where(entries.c.request.in_(keys), _IS_LAST))
    last = {row.request: entry_of(row) for row in earlier}
    disclosed = set(connection.scalars(_DISCLOSED.where(exposures.c.source.in_(keys))))

    judged, new = [row for row in rows if row.verdict != Verdict.PENDING], defaultdict[str, dict[int, Entry]](dict)
    for row, receipt in zip(judged, receipts_of(connection, digests, judged), strict=True):
        entry = _entry(row, receipt, last.get(row.request), is_disclosed=row.request in disclosed)
        if entry != last.get(row.request):
            new[row.pseudonym][row.request] = entry
    for tenant, own in new.items():
        growth.enter(tenant, own)
    pending = {row.request for row in rows if row.verdict == Verdict.PENDING}
    return pending, {key for own in new.values() for key in own}


def _entry(response: Row[Any], receipt: Receipt, last: Entry | None, *, is_disclosed: bool) -> Entry:
    """What an earlier entry had stays, since expiry deletes the binding, and no finding is taken back (A11)."""
    return Entry(
        request_id=receipt.request_id,
        started=response.started,
        outcome=response.outcome,
        delivered_tokens=receipt.delivered_tokens,
        verdict=receipt.verdict,
        differed=receipt.recheck == "differed" or bool(last and last.differed),
        disclosed=is_disclosed or bool(last and last.disclosed),
        receipt=last.receipt if last else receipt_hash(receipt.fields()) if receipt.salt else None,
    )
