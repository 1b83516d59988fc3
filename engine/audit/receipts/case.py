"""What the log knows of a response that is to be reproduced."""

from dataclasses import dataclass

from tenure.engine.audit.errors import BadQuestion, NotFound
from tenure.engine.audit.log.control import setup_of
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Evidence, Inquiry
from tenure.engine.audit.queries.requests import not_found
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.receipts.issuing import receipts_of
from tenure.engine.audit.records.actions import DifferenceExplained, ModelSetup, ReproductionDiffered
from tenure.engine.audit.replay.results import FINDINGS
from tenure.engine.audit.times.period import Period


@dataclass(frozen=True)
class Case:
    receipt: Receipt
    chain: int
    setup: ModelSetup  # what the server that answered had logged of itself and that model

    @property
    def shows_a_cause(self) -> bool:
        """Whether the log already says why the response would differ."""
        return self.receipt.verdict in FINDINGS


def find_cases(inquiry: Inquiry, request_ids: list[str]) -> list[Case]:
    if not inquiry.digests:
        raise BadQuestion(
            "Reproducing a response needs secrets/digest.key, which this data directory does not have. "
            "A snapshot has no secrets, so give the server's own --data-dir, or a backup."
        )
    terms = {"request_id": request_ids[0]} if len(request_ids) == 1 else {}
    with inquiry.about("reproduce", Period(), rebuild=False, **terms) as evidence:
        return [_case(inquiry, evidence, request_id) for request_id in request_ids]


def record_difference(inquiry: Inquiry, case: Case, *, machine: str | None = None, kernel: str | None = None) -> None:
    """From then on, nobody is cleared for the boots that had this response's fingerprint on its host.

    The same goes for the host that computed it again, which `machine` and `kernel` name. If the log shows a cause,
    only the difference is noted.
    """
    differed = ReproductionDiffered(case.receipt.request_id, case.chain, case.receipt.fingerprint, machine, kernel)
    with inquiry.change() as change:
        change.record(DifferenceExplained(case.receipt.request_id) if case.shows_a_cause else differed)


def _case(inquiry: Inquiry, evidence: Evidence, request_id: str) -> Case:
    connection = evidence.connection
    if (row := sql.response_named(connection, request_id)) is None:
        raise NotFound(not_found(evidence, request_id))
    receipt, setup = next(receipts_of(connection, inquiry.digests, [row])), setup_of(connection, row.chain, row.model)
    if not (receipt.salt and setup):
        raise NotFound(f"{request_id} cannot be reproduced. {_why_unbound(row.outcome)}")
    return Case(receipt, row.chain, setup)


def _why_unbound(outcome: str | None) -> str:
    if outcome is None:
        return "It is still running, or its server has died and has not been started again."
    if outcome == "lost":
        return "Its server crashed before it had logged what it sent."
    return (
        "The log has no binding for it that this digest.key opens. It was refused, or was a canary's, or was served "
        "before format 2 or under another key, or its tenant was erased, or the record was altered."
    )
