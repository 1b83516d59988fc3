"""Makes stored verdicts as trustworthy as the log, so that a query need not read the whole log again.

A cursor holds a tally of its group's findings, and the process that replayed them signs the cursor. So someone who can
write to the database can neither edit a finding nor skip a record without it being noticed.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, Select, and_, case, func, or_, select, tuple_, union

from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.log.faults import FAULT_KINDS
from tenure.engine.audit.log.tables import deliveries, notes, outcomes, stored_requests
from tenure.engine.audit.records.actions import BackupRestored, ChainClosed, ChainOpened, LossAccepted
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.signing import check_signature, sign
from tenure.engine.audit.records.stored import Signed
from tenure.engine.audit.replay.results import EXPOSURE_COLUMNS, UNCLEAN, Cursor, Tally, exposures, verdicts
from tenure.engine.audit.replay.state import DIFFERED
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys, key_id_of

_ALTERED = "Chain {}: its stored verdicts were altered. Run `verify`, then `affected --rebuild`."
_ABOUT_A_REQUEST = stored_requests, outcomes, deliveries
# Coverage rests on these records of the control chain, and on its first.
_BOUNDS = ChainOpened.kind, ChainClosed.kind, LossAccepted.kind, BackupRestored.kind


class _TallyQueries(NamedTuple):
    counts: Select[Any, int, Any]
    findings: list[Select[Any]]
    about_findings: list[Select[Any]]  # the records that give the findings' tenants and times
    about_coverage: list[Select[Any]]


@functools.lru_cache(maxsize=64)  # a server tallies twice a second, and building these takes longer than running them
def _tally_queries(lead: int, chains: tuple[int, ...]) -> _TallyQueries:
    unclean = UNCLEAN, verdicts.c.chain == lead
    borrowed = func.coalesce(verdicts.c.borrowed, "")
    unjudged = or_(and_(verdicts.c.verdict == "unknown", ~borrowed.contains(DIFFERED)), borrowed.contains('"unknown"'))
    counts = select(verdicts.c.verdict, func.count(), func.sum(case((unjudged, 1), else_=0))).where(*unclean)

    # One unknown verdict already keeps its group from clearing anyone, so unknown verdicts are counted but not hashed.
    bad = select(verdicts).where(*unclean, verdicts.c.verdict != "unknown")
    reads = select(*exposures.c[EXPOSURE_COLUMNS]).where(exposures.c.chain == lead)
    of_adapters = select(exposures).where(
        exposures.c.chain == lead, func.coalesce(exposures.c.adapter, exposures.c.adapter_tenant).is_not(None)
    )
    involved = union(bad.with_only_columns(verdicts.c.request), reads.with_only_columns(exposures.c.source))
    records = [select(facts).where(facts.c.request.in_(involved)) for facts in _ABOUT_A_REQUEST]
    # SQLite takes the index of kinds only if it needs no other column. Otherwise it reads every response's binding.
    faults = select(notes.c.chain, notes.c.seq).where(notes.c.chain.in_(chains), notes.c.kind.in_(FAULT_KINDS))
    coverage = [select(notes).where(tuple_(notes.c.chain, notes.c.seq).in_(faults.correlate(None)))]
    if lead == CONTROL_CHAIN:
        coverage.append(select(notes).where(notes.c.chain == lead, or_(notes.c.seq == 1, notes.c.kind.in_(_BOUNDS))))
    return _TallyQueries(counts.group_by(verdicts.c.verdict), [bad, reads, of_adapters], records, coverage)


def tally(connection: Connection, lead: int, ends: Mapping[int, int]) -> Tally:
    """`ends` says how far each chain has been replayed. Later records are left out until replay has checked them."""
    queries = _tally_queries(lead, tuple(ends))
    counted = connection.execute(queries.counts).all()
    rows = [row for query in queries.findings for row in connection.execute(query)]
    for query in (queries.about_findings if rows else []) + queries.about_coverage:
        rows += [r for r in connection.execute(query) if not (type(r.seq) is int and r.seq > ends.get(r.chain, r.seq))]

    digest = hashlib.sha256(ascii(sorted(ascii(tuple(row)) for row in rows)).encode()).hexdigest()
    return Tally({str(name): count for name, count, _ in counted}, sum(int(count) for *_, count in counted), digest)


def alterations(connection: Connection, cursor: Cursor | None) -> list[str]:
    if cursor is None or cursor.tally in (None, tally(connection, cursor.lead, cursor.ends)):
        return []
    return [_ALTERED.format(cursor.lead)]


def is_intact(connection: Connection, cursor: Cursor | None) -> bool:
    """Whether the stored verdicts are as replay left them, and always were."""
    return bool(cursor and _ALTERED.format(cursor.lead) not in cursor.problems and not alterations(connection, cursor))


class _SignedCursor(Signed, frozen=True):
    kind = "verdicts"
    cursor: str  # its digest


class CursorSigner:
    def __init__(self, key: Ed25519PrivateKey | None, public_keys: Callable[[], PublicKeys]) -> None:
        """With no signing key, a temporary one is generated, so that this process can at least trust its own replay."""
        self._key = key or Ed25519PrivateKey.generate()
        self._public_keys = public_keys
        self._trusted = {key_id_of(self._key.public_key()): self._key.public_key()}

    def signed(self, cursor: Cursor, state: str) -> Cursor:
        return cursor._replace(signature=json.dumps(sign(self._key, _SignedCursor(_digest(cursor, state)))))

    def vouches_for(self, cursor: Cursor, state: str) -> bool:
        if self._verifies(cursor, state):
            return True
        with suppress(BadKey, OSError):  # the survey reports keys that cannot be read
            self._trusted = {**self._trusted, **self._public_keys()}
        return self._verifies(cursor, state)

    def _verifies(self, cursor: Cursor, state: str) -> bool:
        with suppress(BadSignature):
            signed = check_signature(cursor.signature or "", self._trusted, _SignedCursor)
            return signed.cursor == _digest(cursor, state)
        return False


def _digest(cursor: Cursor, state: str) -> str:
    """The digest leaves out the basis's schema stamp, which differs between a database and its copy."""
    basis = cursor.basis.partition("/")[0], cursor.basis.rpartition("/")[2]
    return hashlib.sha256(json.dumps([cursor._replace(basis="", signature=None), basis, state]).encode()).hexdigest()
