"""Finds what the log says of responses and adapters, and the tree does not say yet (A12)."""

import hashlib
from collections.abc import Iterator

from sqlalchemy import BigInteger, Connection, and_, bindparam, exists, func, literal_column, or_, select, union

from tenure.engine.audit.log.faults import differences, doubted_boots
from tenure.engine.audit.log.tables import as_integer, links, outcomes, requests, stored_requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.replay.integrity import is_intact
from tenure.engine.audit.replay.results import FINDINGS, UNCLEAN, cursors, exposures, read_cursor, verdicts
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.growing import HEADS
from tenure.engine.audit.tree.tables import chains, entries, members, roots, state, waiting
from tenure.verify.entries import AdapterEntry

_MOST_NAMED = 100

_later = entries.alias("later")
IS_LAST = ~exists().where(_later.c.request == entries.c.request, _later.c.number > entries.c.number)
_LAST_ENTRY = and_(entries.c.request == requests.c.request, IS_LAST)

# A record beyond its chain's last link is not in the log, and must not make the real ones before it count as seen.
_UNSEEN = outcomes.c.chain == links.c.chain, outcomes.c.seq > func.coalesce(chains.c.seen, 0)
_CHAINS_WITH_OUTCOMES = (
    HEADS.with_only_columns(links.c.chain, func.coalesce(chains.c.seen, 0), as_integer(links.c.last_seq))
    .where(exists().where(*_UNSEEN, outcomes.c.seq <= as_integer(links.c.last_seq)))
    .order_by(links.c.chain.desc())  # after an upgrade, new responses do not wait for the old
)
_NO_LONGER_PENDING = (
    select(requests.c.request)
    .select_from(sql.JUDGED)
    .where(requests.c.request.in_(select(waiting.c.request)), sql.VERDICT != "pending")
    .order_by(requests.c.started)
)

_owners = tenants.alias("owners")
_ADAPTERS_DISCLOSED = (
    select(_owners.c.pseudonym, exposures.c.adapter, as_integer(requests.c.started))
    .select_from(sql.EXPOSED)
    .join(_owners, _owners.c.pseudonym == exposures.c.adapter_tenant)
    .where(sql.AFFECTED, _owners.c.name != requests.c.tenant)
)
_ADAPTERS_ENTERED = (
    select(members.c.pseudonym, entries.c.adapter, entries.c.started)
    .join_from(entries, members, members.c.tenant == entries.c.tenant)
    .where(entries.c.request.is_(None))
)

_LACKS_A_MARK = or_(
    and_(entries.c.differed == 0, sql.DIFFERED), and_(entries.c.disclosed == 0, requests.c.request.in_(sql.DISCLOSED))
)
_DIFFERS_FROM_ENTRY = or_(
    # Expiry is no news about a response, so the verdict that it lets lapse gets no entry.
    and_(entries.c.verdict != sql.VERDICT, sql.VERDICT != "pending", or_(UNCLEAN, ~sql.EXPIRED)),
    _LACKS_A_MARK,
)
_MAY_HAVE_CHANGED = union(
    select(verdicts.c.request).where(UNCLEAN),
    select(entries.c.request).where(entries.c.verdict != literal_column("'clean'")),
    select(exposures.c.source),
    select(stored_requests.c.request).where(stored_requests.c.request_id.in_(select(differences.c.request_id))),
    # Given as a subquery, these boots would make PostgreSQL read every request even if there are none.
    select(stored_requests.c.request).where(stored_requests.c.chain.in_(bindparam("doubted", type_=BigInteger))),
)
_CHANGED = (
    select(requests.c.request)
    .select_from(sql.JUDGED.join(entries, _LAST_ENTRY))
    .where(requests.c.request.in_(_MAY_HAVE_CHANGED), requests.c.tenant.in_(select(tenants.c.name)))
    .where(_DIFFERS_FROM_ENTRY)
    .order_by(sql.VERDICT.in_(["clean", "unknown"]), requests.c.started)  # a finding does not wait for a doubted boot
)
_DOUBTED = select(doubted_boots.c.boot).distinct().order_by(doubted_boots.c.boot)
_SIGNS_OF_CHANGE = (
    select(cursors.c.chain, cursors.c.tally).where(cursors.c.chain != CONTROL_CHAIN).order_by(cursors.c.chain),
    _DOUBTED,
    select(func.count()).select_from(differences),
)


def newly_ended(connection: Connection, most: int) -> tuple[list[int], dict[int, int]]:
    """The keys of requests whose outcomes the tree has not seen, and for their chains the last record among those."""
    keys, seen = list[int](), dict[int, int]()
    for chain, after, head in connection.execute(_CHAINS_WITH_OUTCOMES).all():
        unseen = outcomes.c.chain == chain, outcomes.c.seq > after, outcomes.c.seq <= head
        first = select(outcomes.c.request, outcomes.c.seq).where(*unseen).order_by(outcomes.c.seq)
        rows = connection.execute(first.limit(most - len(keys))).all()
        keys += [row.request for row in rows]
        seen[chain] = rows[-1].seq
        if len(keys) == most:
            break
    return keys, seen


def no_longer_pending(connection: Connection) -> list[int]:
    return list(connection.scalars(_NO_LONGER_PENDING))


def signs_of_change(connection: Connection) -> str:
    """While this digest stays the same, `changed` and `unentered_adapters` have nothing new. It is far quicker."""
    signs = [list(map(tuple, connection.execute(each))) for each in _SIGNS_OF_CHANGE]
    return hashlib.sha256(ascii(signs).encode()).hexdigest()


def changed(connection: Connection) -> list[int]:
    """The keys of the responses of which the log says something other than their last entries do."""
    return list(connection.scalars(_CHANGED, {"doubted": connection.scalars(_DOUBTED).all()}))


def unentered_adapters(connection: Connection) -> list[tuple[str, AdapterEntry]]:
    """Each with its owner's pseudonym."""
    lacking = connection.execute(_ADAPTERS_DISCLOSED.except_(_ADAPTERS_ENTERED))
    return [(owner, AdapterEntry(adapter=adapter, started=started)) for owner, adapter, started in lacking]


def omissions(connection: Connection) -> Iterator[str]:
    """Names the responses and findings that have no entry, although by its own account the tree has taken them in."""
    own_entry = (
        select(entries.c.number)
        .join_from(entries, members, members.c.tenant == entries.c.tenant)
        .join(_owners, _owners.c.pseudonym == members.c.pseudonym)
        .where(*(entries.c[name] == requests.c[name] for name in ("request", "request_id", "started")))
        .where(_owners.c.name == requests.c.tenant, entries.c.outcome == outcomes.c.outcome)
    )
    left_out = (
        select(requests.c.request_id)
        .join_from(requests, outcomes, outcomes.c.request == requests.c.request)
        .join(chains, and_(chains.c.chain == outcomes.c.chain, chains.c.seen >= outcomes.c.seq))
        .where(exists().where(tenants.c.name == requests.c.tenant), ~own_entry.exists())
        .where(~exists().where(waiting.c.request == requests.c.request))
    )
    for name in connection.scalars(left_out.limit(_MOST_NAMED)):
        yield f"The log's Merkle tree leaves out the response {name}."
    if signs_of_change(connection) != connection.scalar(select(state.c.signs)):
        return  # no server has looked since the last finding
    is_finding = or_(and_(sql.VERDICT.in_(FINDINGS), entries.c.verdict != sql.VERDICT), _LACKS_A_MARK)
    hidden = _CHANGED.with_only_columns(requests.c.request_id).where(is_finding)
    for name in connection.scalars(hidden.limit(_MOST_NAMED), {"doubted": []}):
        yield f"The log's Merkle tree leaves out a finding about the response {name}."
    for digest in sorted({entry.adapter for _, entry in unentered_adapters(connection)}):
        yield f"The log's Merkle tree leaves out that the adapter {digest} reached another tenant."


def unproven(
    connection: Connection, tenant: str, period: Period, *, size: int, most: int, even_running: bool = False
) -> set[object]:
    """Marks for a tenant's news of a period that the tree of that size lacks. It looks at `most` responses."""
    pseudonym = select(tenants.c.pseudonym).where(tenants.c.name == tenant).scalar_subquery()
    number = select(members.c.tenant).where(members.c.pseudonym == pseudonym).scalar_subquery()
    last_root = select(roots.c.size).where(roots.c.tenant == number, roots.c.leaf < size).order_by(roots.c.leaf.desc())
    proven = connection.scalar(last_root.limit(1)) or 0

    is_absent = func.coalesce(entries.c.number, proven) >= proven
    own = requests.c.request.in_(sql.own_requests(connection, tenant, period).limit(most).correlate(None))
    behind = select(requests.c.request, is_absent.label("is_absent"), entries.c.verdict, verdicts.c.chain)
    behind = behind.select_from(sql.JUDGED.outerjoin(entries, _LAST_ENTRY))
    behind = behind.where(own, or_(is_absent, _DIFFERS_FROM_ENTRY))
    rows = connection.execute(behind if even_running else behind.where(outcomes.c.seq.is_not(None))).all()
    # Where stored verdicts were altered, a receipt says `unknown` too.
    doubtful = [row for row in rows if not row.is_absent and row.verdict == "unknown"]
    altered = {
        lead for lead in {row.chain for row in doubtful} if not is_intact(connection, read_cursor(connection, lead))
    }
    responses = {row.request for row in rows} - {row.request for row in doubtful if row.chain in altered}

    adapters = _ADAPTERS_DISCLOSED.where(_owners.c.name == tenant, *sql.during(period))
    return {*responses, *connection.execute(adapters.except_(_ADAPTERS_ENTERED.where(entries.c.number < proven)))}
