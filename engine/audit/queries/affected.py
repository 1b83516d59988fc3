"""How many responses were affected, for whom, from whom, when, and under which build."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, func, select

from tenure.engine.audit.evidence.coverage import faults_in
from tenure.engine.audit.log.control import Registration
from tenure.engine.audit.log.tables import columns_of, pools, requests
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Answer, Evidence, Inquiry
from tenure.engine.audit.records.actions import ModelSetup
from tenure.engine.audit.records.facts import TIERS
from tenure.engine.audit.replay.results import UNCLEAN, verdicts
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

_PER_TENANT = select(requests.c.tenant, func.count()).select_from(sql.JUDGED).group_by(requests.c.tenant)

_PROBING_RESPONSES = 5
_PROBING_RATIO = 2
_PROBING_DEVIATIONS = 4


def affected(
    inquiry: Inquiry, period: Period, model: str | None = None, tenant: str | None = None, rebuild: bool = False
) -> Answer:
    """`tenant` narrows the answer to that tenant's responses, and the responses that read its data."""
    with inquiry.about("affected", period, rebuild=rebuild, model=model, tenant=tenant) as evidence:
        connection, period = evidence.connection, evidence.period
        of_model = [] if model is None else [sql.of_model(connection, model)]
        scope = [*sql.concerning(period, tenant), *of_model]
        counts, found = sql.count_verdicts(connection, *scope), _affected_responses(evidence, *scope)
        answer = evidence.answer(
            clears=not found,
            responses_checked=sum(counts.values()),
            affected_responses=len(found),
            verdicts=counts,
            first_at=found[0]["started_at"] if found else None,
            last_at=max((response["ended_at"] or response["started_at"] for response in found), default=None),
            recipient_tenants=sorted({response["tenant"] for response in found}),
            source_tenants=sorted({name for response in found for name in response["source_tenants"]}),
            models=dict(sorted(Counter(response["model"] for response in found).items())),
            flows=_flows(found),
            recipients=_recipients(evidence, found, [*sql.concerning(period), *of_model]),
            faults_by_tenant=_faults_by_tenant(evidence, scope),
            boots=_boots(evidence, found),
            responses=found,
            differed_request_ids=_differed(evidence),
        )
    return {"headline": _headline(answer), **answer}


def _headline(answer: Answer) -> str:
    """The headline begins with the worst finding, and reads as an all-clear only if the answer is one."""
    count, checked, counts = answer["affected_responses"], answer["responses_checked"], answer["verdicts"]
    incidents = {
        "were affected": count,
        "read another tenant's data, but delivered nothing": counts["exposed"] - count,
        "were crossed, so one end user's data may have reached another of the same tenant": counts["crossed"],
        "were blank, which means computed without a part of their prompt": counts["blank"],
    }
    bound = "" if answer["complete"] else "At least "
    sentences = [f"{bound}{number} of {checked} responses {what}." for what, number in incidents.items() if number]
    if differed := len(answer["differed_request_ids"]):
        sentences.append(f"{differed} responses differed when they were computed again, and the log cannot say why.")
    if sentences:
        return " ".join(sentences)
    if answer["complete"]:
        end = answer["evidence"]["until"] or answer["evidence"]["covers"]["through"]
        return f"0 of {checked} responses were affected, up to {end}."
    if not any(gap["responses_may_be_missing"] for gap in answer["evidence"]["uncovered"]):
        return f"This is no all-clear for the whole period. None of the {checked} logged responses shows a leak."
    return "This is no all-clear: the evidence does not cover the whole period. It shows no leak so far."


def _affected_responses(evidence: Evidence, *conditions: ColumnElement[bool]) -> list[Answer]:
    rows = evidence.connection.execute(sql.with_sources(sql.AFFECTED, *conditions))
    found = []
    for _, group in itertools.groupby(rows, key=lambda row: row.request):
        reads = list(group)
        foreign = {row.source_tenant for row in reads} - {reads[0].tenant}
        found.append(sql.shown(reads[0]) | {"source_tenants": sorted(foreign)})
    return found


def _differed(evidence: Evidence) -> list[str]:
    """The responses that showed a fault which may have been at work in the period. They bear on every tenant."""
    return list(dict.fromkeys(fault.request_id for fault in faults_in(evidence.survey, evidence.period)))


def _flows(found: Sequence[Answer]) -> list[Answer]:
    pairs = Counter((source, response["tenant"]) for response in found for source in response["source_tenants"])
    return [{"source": source, "recipient": to, "responses": count} for (source, to), count in sorted(pairs.items())]


def _recipients(evidence: Evidence, found: Sequence[Answer], scope: Sequence[ColumnElement[bool]]) -> list[Answer]:
    if not found:
        return []
    per_tenant = _PER_TENANT.where(*scope)
    sent = Counter({name: count for name, count in evidence.connection.execute(per_tenant)})
    hit = Counter({name: count for name, count in evidence.connection.execute(per_tenant.where(sql.AFFECTED))})
    received = defaultdict(list)
    for response in found:
        received[response["tenant"]].append(response)
    return [
        {
            "tenant": name,
            "requests": sent[name],
            "affected_responses": len(own),
            "first_at": own[0]["started_at"],
            "last_at": own[-1]["started_at"],
            **_probing(name, own, sent, hit),
        }
        for name, own in sorted(received.items())
    ]


def _faults_by_tenant(evidence: Evidence, scope: Sequence[ColumnElement[bool]]) -> list[Answer]:
    """The crossed and blank responses that were delivered. They involve no other tenant, but theirs must be told."""
    counts = defaultdict[str, dict[str, int]](lambda: {"crossed": 0, "blank": 0})
    for verdict in ("crossed", "blank"):
        judged = select(verdicts.c.request).where(UNCLEAN, verdicts.c.verdict == verdict).correlate(None)
        delivered = _PER_TENANT.where(requests.c.request.in_(judged), sql.DELIVERED, *scope)
        for name, count in evidence.connection.execute(delivered):
            counts[name][verdict] = count
    return [{"tenant": name, **own} for name, own in sorted(counts.items())]


def _probing(name: str, own: Sequence[Answer], sent: Counter[str], hit: Counter[str]) -> Answer:
    """Hints at deliberate probing. A fault hits all tenants at about one rate, unless one triggers it on purpose."""
    rate = hit[name] / sent[name]
    others = (hit.total() - hit[name]) / max(1, sent.total() - sent[name])
    signs = []
    by_chance = others + _PROBING_DEVIATIONS * math.sqrt(others * (1 - others) / sent[name])
    if hit[name] >= _PROBING_RESPONSES and rate >= max(by_chance, _PROBING_RATIO * others):
        signs.append(f"{rate:.1%} of its requests were affected, against {others:.1%} of everyone else's")
        [(length, repeats)] = Counter(response["prompt_tokens"] for response in own).most_common(1)
        if repeats >= _PROBING_RESPONSES:
            signs.append(f"{repeats} of them had a prompt of exactly {length} tokens")
    return {"looks_like_probing": bool(signs), "signs": signs}


def _boots(evidence: Evidence, found: Sequence[Answer]) -> list[Answer]:
    counts = Counter(response["boot"] for response in found)
    return [
        describe_boot(evidence, boot) | {"affected_responses": counts[boot.chain]}
        for boot in evidence.survey.boots
        if evidence.period.overlaps(boot.opened, boot.closed) or counts[boot.chain]
    ]


def describe_boot(evidence: Evidence, boot: Registration, helpers: Collection[int] = ()) -> dict[str, Any]:
    """`helpers` are other boots, whose workers are listed together with this boot's own."""
    listed = select(*columns_of(pools)).where(pools.c.chain.in_([boot.chain, *helpers]))
    rows = evidence.connection.execute(listed.order_by(pools.c.chain, pools.c.seq))
    first_pools = [next(own) for _, own in itertools.groupby(rows, attrgetter("chain", "name"))]
    return {
        "boot": boot.chain,
        "started_at": iso(boot.opened),
        "ended_at": boot.closed and iso(boot.closed),
        "crashed": boot.fenced,
        **_model_of(boot.detail),
        "models": {name: _model_of(detail) for name, detail in boot.models.items()},
        "workers": [
            {"worker": w.name, "pool_tokens": w.pages * w.page_size, "fingerprint": w.fingerprint}
            for w in first_pools
            if w.pool not in TIERS
        ],
        "worker_boots": [
            {"boot": other.chain, "worker": other.detail.worker.name, **_platform_of(other.detail)}
            for other in (evidence.survey.boots if helpers else ())
            if other.chain in helpers and other.detail.worker
        ],
    }


def _model_of(setup: ModelSetup) -> Answer:
    shown = "task", "revision", "dtype", "window", "settings"
    return _platform_of(setup) | {name: getattr(setup, name) for name in shown}


def _platform_of(setup: ModelSetup) -> Answer:
    return {name: getattr(setup, name) for name in ModelSetup.PLATFORM}
