"""What the log knows of a response that is to be reproduced."""

import json
from dataclasses import dataclass

from tenure.engine.audit.errors import BadQuestion, NotFound
from tenure.engine.audit.queries import responses as sql
from tenure.engine.audit.queries.inquiry import Evidence, Inquiry
from tenure.engine.audit.queries.requests import not_found
from tenure.engine.audit.receipts.bindings import Binding
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.receipts.issuing import read_binding, receipts_of
from tenure.engine.audit.records.actions import ModelSetup, ReproductionDiffered
from tenure.engine.audit.times.period import Period


@dataclass(frozen=True)
class Case:
    receipt: Receipt
    binding: Binding
    chain: int
    started: int
    boot: ModelSetup  # what the server that answered had logged of itself and that model
    longest_prompt: int

    @property
    def max_tokens(self) -> list[int]:
        """A choice that did not end at a limit may have one more token, so that its last served one is not the end."""
        return [len(choice.marks) + (not choice.hit_limit) for choice in self.binding.choices]

    @property
    def tokens(self) -> int:
        """The most that one sequence can hold."""
        return self.longest_prompt + max(self.max_tokens)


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

    The same goes for the host that computed it again, which `machine` and `kernel` name.
    """
    differed = ReproductionDiffered(case.receipt.request_id, case.chain, case.binding.fingerprint, machine, kernel)
    with inquiry.change() as change:
        change.record(differed)


def _case(inquiry: Inquiry, evidence: Evidence, request_id: str) -> Case:
    connection = evidence.connection
    if (row := sql.response_named(connection, request_id)) is None:
        raise NotFound(not_found(evidence, request_id))
    binding, boot = read_binding(connection, inquiry.digests, row), evidence.survey.standing(row.chain).registration
    if not (binding and boot):
        raise NotFound(f"{request_id} cannot be reproduced. {_why_unbound(row.outcome)}")
    longest = max(json.loads(row.sequences)) if row.sequences else row.prompt_tokens
    receipt = next(receipts_of(connection, inquiry.digests, [row]))
    return Case(receipt, binding, row.chain, row.started, boot.models[row.model], longest)


def _why_unbound(outcome: str | None) -> str:
    if outcome is None:
        return "It is still running, or its server has died and has not been started again."
    if outcome == "lost":
        return "Its server crashed before it had logged what it sent."
    return (
        "The log has no binding for it that this digest.key opens. It was refused, or was a canary's, or was served "
        "before format 2 or under another key, or its tenant was erased, or the record was altered."
    )
