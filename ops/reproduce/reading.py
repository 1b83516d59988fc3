"""Checks a receipt and its two bodies, and takes from them what a rerun needs. It trusts nothing in the receipt."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tenure.engine.audit.errors import Mistake, NotFound, Unreadable
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.audit.receipts.documents import Conditions, Receipt
from tenure.engine.audit.receipts.key_order import in_key_order
from tenure.engine.audit.records.actions import ComputedWith
from tenure.engine.audit.times.clock import from_iso
from tenure.gateway.generation.request import FirstRun
from tenure.gateway.protocols.answering import Json, Route
from tenure.gateway.protocols.anthropic.routes import MESSAGES
from tenure.gateway.protocols.openai.routes import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES
from tenure.gateway.protocols.reranking import RERANK
from tenure.ops.loading.sampling_defaults import as_in_a_request
from tenure.verify.documents import SignedReceipt, opened, read_as
from tenure.verify.errors import Refused
from tenure.verify.files import without_repeats
from tenure.verify.signatures import PublicKeys
from tenure.verify.transcripts import checked_request, checked_response

_ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, RERANK)}
_HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]* [0-9a-f]{40}", re.ASCII)  # a repository and a commit


class BadReceipt(Mistake):
    def __init__(self, problem: str) -> None:
        super().__init__(f"This receipt is malformed, or needs a newer version of Tenure: {problem}.")


@dataclass(frozen=True)
class Claim:
    """A receipt's word that this request gave these events. The bodies are known to be the ones that it binds."""

    receipt: Receipt
    computed_with: ComputedWith
    conditions: Conditions
    route: Route
    first_run: FirstRun
    request: Json
    events: list[Any]

    @property
    def longest_sequence(self) -> int:
        """A rerun may go one token further than the response did."""
        return self.conditions.longest_prompt + max(choice.tokens for choice in self.conditions.choices) + 1


def read_receipt(saved: bytes, keys: PublicKeys) -> Receipt:
    """The signature is checked only if there are keys."""
    try:
        fields = json.loads(saved, object_pairs_hook=without_repeats)
        json.dumps(fields, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise Mistake(f"The receipt's file cannot be read as JSON: {error}.") from error
    if not isinstance(fields, dict) or fields.get("object") != "tenure.receipt":
        raise Mistake("The receipt's file does not hold a receipt. Save the answer to GET /v1/receipts/ID in it.")
    try:
        receipt = Receipt.of(opened(saved, keys, "receipt") if keys else fields)
    except Unreadable as error:
        raise BadReceipt(str(error)) from error
    if not receipt.salt:
        raise NotFound(
            f"{receipt.request_id!r} cannot be reproduced, because this receipt binds no request. It was refused, lost "
            "in a crash, served by format 1 or has expired. If it was still running, fetch the receipt again."
        )
    return receipt


def read_claim(receipt: Receipt, request: bytes, response: bytes) -> Claim | None:
    """Raises OtherRequest or OtherResponse if a body is not the receipt's. Returns None for a response of format 2."""
    try:
        signed = read_as(SignedReceipt, receipt.fields())
    except Refused as error:
        raise Mistake(f"This receipt cannot be read. {error}") from error
    body = checked_request(signed, request)
    events = checked_response(signed, response, body)
    model, conditions = receipt.computed_with, receipt.conditions
    if not (model and conditions):
        return None
    if (model.repository or model.commit) and not _HUB_MODEL.fullmatch(f"{model.repository} {model.commit}"):
        raise BadReceipt("`repository` and `commit` are not a name on the hub and a commit's 40 digits")
    if receipt.route not in _ROUTES:
        raise BadReceipt(f"`route` is not one of {', '.join(_ROUTES)}")
    try:
        body = in_key_order(body, conditions.key_order)
    except (TypeError, ValueError) as error:
        raise BadReceipt(f"`key_order` is not this request's, because {error}") from error
    return Claim(receipt, model, conditions, _ROUTES[receipt.route], _first_run(receipt, conditions), body, events)


def _first_run(receipt: Receipt, conditions: Conditions) -> FirstRun:
    if receipt.seed is None or not -(2**63) <= receipt.seed < 2**64:
        raise BadReceipt("`seed` is not one that a request could send")
    try:
        started = from_iso(conditions.template_time)
    except (TypeError, ValueError) as error:
        raise BadReceipt("`template_time` is not a time") from error
    defaults: dict[str, Any] = {}
    for name, text in conditions.sampling_defaults.items():
        if name not in SamplingDefaults.__struct_fields__:
            raise BadReceipt(f"`sampling_defaults` has the unknown field {name[:40]!r}")
        try:
            defaults[name] = as_in_a_request(name, text)
        except ValueError as error:
            raise BadReceipt(f"in `sampling_defaults`, {name} is not one that a request could send. {error}") from error
    return FirstRun(
        model=receipt.model,
        started=started,
        window=conditions.window,
        seed=receipt.seed,
        choices=conditions.choices,
        sampling_defaults=SamplingDefaults(**defaults),
    )
