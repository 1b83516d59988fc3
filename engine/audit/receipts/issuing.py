"""Makes receipts and statements from the log."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import Connection, Row, or_, select

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.evidence.coverage import inclusive
from tenure.engine.audit.log.control import setup_of
from tenure.engine.audit.log.tables import notes, requests, stored_requests, tenants
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.queries.tenant import COVERAGE, findings_for, shown_to_tenant, status_of
from tenure.engine.audit.receipts.bindings import Binding, unsealed
from tenure.engine.audit.receipts.documents import Conditions, Receipt, Statement
from tenure.engine.audit.receipts.proofs import NoProof, statement_proof
from tenure.engine.audit.records.actions import ModelSetup
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.notes import SealedBinding
from tenure.engine.audit.replay.integrity import is_intact
from tenure.engine.audit.replay.results import read_cursor, verdicts
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.period import Period
from tenure.verify.notes import SignedNote


def receipt(connection: Connection, digests: Digests | None, tenant: str, request_id: str) -> Receipt | None:
    """Another tenant's request looks exactly like one that does not exist."""
    row = sql.response_named(connection, request_id)
    return None if row is None or row.tenant != tenant else next(receipts_of(connection, digests, [row]))


def responses_in_order(connection: Connection, tenant: str, period: Period, after: str | None, limit: int) -> list[Any]:
    """The tenant's first `limit` responses in the period, oldest first. `after` is the id of one of its own."""
    own = sql.own_requests(connection, tenant, period)
    started, name = stored_requests.c.started, stored_requests.c.request_id
    if after is not None:
        if (last := sql.response_named(connection, after)) is None or last.tenant != tenant:
            raise BadQuestion("`after` is not the id of one of your responses.")
        own = own.where(started >= last.started, or_(started > last.started, name > last.request_id))
    keys = connection.scalars(own.order_by(started, name).limit(limit)).all()
    rows = {row.request: row for row in connection.execute(sql.RESPONSES.where(requests.c.request.in_(keys)))}
    return [rows[key] for key in keys]


def receipts_of(connection: Connection, digests: Digests | None, rows: Sequence[Row[Any]]) -> Iterator[Receipt]:
    has_intact_verdicts = functools.cache(lambda lead: is_intact(connection, read_cursor(connection, lead)))
    setups = functools.cache(functools.partial(setup_of, connection))
    judged = select(verdicts.c.request, verdicts.c.chain).where(verdicts.c.request.in_([row.request for row in rows]))
    leads = {request: lead for request, lead in connection.execute(judged)}
    disclosed = sql.disclosed(connection, [row.request for row in rows])
    for row, bound in zip(rows, read_bindings(connection, digests, rows), strict=True):
        is_in_doubt = row.verdict == Verdict.CLEAN and not has_intact_verdicts(leads[row.request])
        setup = setups(row.chain, row.model) if bound else None
        yield Receipt(
            request_id=row.request_id,
            tenant=row.tenant,
            model=row.model,
            verdict=Verdict.UNKNOWN.value if is_in_doubt else row.verdict,
            outcome=row.outcome,
            prompt_tokens=row.prompt_tokens,
            delivered_tokens=row.delivered_tokens,
            started_at=iso(row.started),
            ended_at=None if row.ended is None else iso(row.ended),
            dedicated=bool(row.dedicated),
            recheck=row.recheck,
            route=bound.route if bound else None,
            fingerprint=bound.fingerprint if bound else None,
            seed=bound.seed if bound else None,
            salt=bound.salt.hex() if bound else None,
            request_digest=bound.request_digest.hex() if bound else None,
            response_digest=bound.response_digest.hex() if bound and bound.response_digest else None,
            events=bound.events if bound else None,
            prefix_digests=[digest.hex() for digest in bound.prefix_digests] if bound else [],
            computed_with=setup.computed_with if setup else None,
            conditions=_conditions(row, bound, setup) if bound and setup and setup.computed_with else None,
            issued_at=iso(now_ms()),
            adapter=(bound and bound.adapter) or sql.adapter_of(row),
            disclosed=row.request in disclosed,
        )


def _conditions(response: Row[Any], binding: Binding, setup: ModelSetup) -> Conditions:
    return Conditions(
        build=setup.build,
        window=setup.window or 0,
        template_time=iso(response.started),
        sampling_defaults={name: str(value) for name, value in asdict(binding.sampling_defaults).items()},
        key_order=binding.key_order,
        prompt_digest=binding.input_digest.hex(),
        longest_prompt=max(json.loads(response.sequences)) if response.sequences else response.prompt_tokens,
        choices=binding.choices,
    )


def read_bindings(
    connection: Connection, digests: Digests | None, responses: Sequence[Row[Any]]
) -> Iterator[Binding | None]:
    """Yields None for a response that has no binding, or whose binding cannot be opened with this key."""
    sealed = select(notes.c.request, notes.c.detail).where(notes.c.kind == SealedBinding.kind)
    sealed = sealed.where(notes.c.request.in_([response.request for response in responses]))
    details = {request: detail for request, detail in connection.execute(sealed)}
    owners = select(tenants.c.name, tenants.c.salt).where(tenants.c.name.in_({each.tenant for each in responses}))
    salts = {name: salt for name, salt in connection.execute(owners)}
    for response in responses:
        noted, salt = SealedBinding.read(details.get(response.request, "")), salts.get(response.tenant)
        yield (
            unsealed(noted, digests, tenant_salt=salt, request_id=response.request_id)
            if noted and digests and salt
            else None
        )


def statement(inquiry: Inquiry, period: Period, tenant: str, checkpoint: SignedNote | None) -> Statement:
    """Unlike a notice, it rests on the signed verdicts. A tenant must not be able to have the whole log verified."""
    with inquiry.about("statement", period, tenant=tenant) as evidence:
        connection, period = evidence.connection, evidence.period
        findings = findings_for(evidence, tenant)
        touched = any(section["count"] for section in findings.values())
        own = requests.c.request.in_(sql.own_requests(connection, tenant, period))
        verdicts = sql.count_verdicts(connection, own)
        answer = evidence.answer(clears=not touched)
        disclosed = [request["request_id"] for request in findings["disclosed"]["requests"]]
        adapters = [one["adapter"] for one in findings["disclosed_adapters"]["adapters"]]
        may_clear = evidence.coverage.is_complete(period, clears=True)
        proof, omitted = None, None
        try:
            proof = statement_proof(connection, checkpoint, tenant, period, responses=sum(verdicts.values()))
        except NoProof as reason:
            omitted = str(reason)
        return Statement(
            tenant=tenant,
            since=period.shown()["since"],
            until=period.shown()["until"],
            responses=sum(verdicts.values()),
            verdicts=verdicts,
            differed_request_ids=sql.differed(connection, own),
            status=status_of(touched=touched, complete=answer["complete"]),
            data_reached_others=True if disclosed or adapters else False if may_clear else None,
            disclosed_request_ids=disclosed,
            disclosed_adapters=tuple(adapters),
            cleared=[] if touched else list(map(inclusive, evidence.coverage.covered(period))),
            complete=answer["complete"],
            evidence=shown_to_tenant(answer, COVERAGE),
            issued_at=answer["evidence"]["as_of"],
            proof=proof,
            proof_omitted=omitted,
        )
