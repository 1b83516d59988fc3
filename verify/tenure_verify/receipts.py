"""Checks a receipt against its bodies, and against its proof."""

import msgspec

from .checkpoints import InclusionProof, Policy
from .documents import SignedReceipt, milliseconds, read_as, shown_time
from .entries import receipt_hash
from .errors import Refused
from .excerpts import Excerpt, proven
from .files import saved_text
from .findings import Standing, severity, standings
from .reports import Report, Trust
from .signatures import Fields
from .transcripts import checked_request, checked_response

_NO_VERDICT = "pending", "unknown"  # these clear nothing, and a clean verdict lapses to the second when it expires


def check_receipt(
    fields: Fields,
    trust: Trust,
    *,
    proof: bytes | None = None,
    request: bytes | None = None,
    response: bytes | None = None,
) -> Report:
    """`fields` come from `documents.opened`, which has checked the signature."""
    receipt, report = read_as(SignedReceipt, fields), Report()
    body = None if request is None else checked_request(receipt, request)
    if request is None:
        report.not_checked.append("What was asked. Give --request.")
    else:
        report.checked.append("The request is the one that was answered.")

    events = None if response is None else checked_response(receipt, response, body)
    if events is None:
        report.not_checked.append("What was answered. Give --response.")
    elif receipt.prefix_digests:
        report.checked.append(f"The stream was cut, and these are the first {len(events)} events that were sent.")
    else:
        report.checked.append("The response is the one that was sent.")

    if proof is None:
        trust.require_no_witnesses("no proof was given. Get it from /v1/receipts/ID/proof, and give --proof.")
        report.not_checked.append("Whether the response is in the log. `tenure-verify` checks that, given --proof.")
    elif trust.policy:
        _check_proof(fields, proof, trust.policy, report)
    else:
        raise Refused("A proof can be checked only against the log's key. Give --log.")
    return report


def require_entered(fields: Fields, standing: Standing) -> bool:
    """Requires the log to have all that a receipt says. Returns whether it commits to the receipt's bodies too."""
    receipt = read_as(SignedReceipt, fields)
    name = receipt.request_id
    if receipt.outcome is None:
        raise Refused(f"The receipt of {name} was issued before the response had ended. Fetch it again.")
    for entry in standing.entries:
        told = milliseconds(receipt.started_at), receipt.outcome, receipt.delivered_tokens
        if told != (entry.started, entry.outcome, entry.delivered_tokens):
            raise Refused(f"The log has another start, outcome or count of tokens for {name} than its receipt.")
        # A response of format 2 has no `conditions`, and its binding may have expired before it got an entry.
        if receipt.salt and (entry.receipt or receipt.conditions) and entry.receipt != receipt_hash(fields):
            raise Refused(f"The log has another request, response or model for {name} than its receipt.")
    if (
        severity(receipt.verdict) > severity(standing.verdict)
        or (receipt.recheck == "differed" and not standing.differed)
        or (receipt.disclosed and not standing.disclosed)
    ):
        raise Refused(
            f"The receipt of {name} has a finding that the log lacks. Fetch the proof again. If it still lacks the "
            "finding, that is being kept out of the log."
        )
    return bool(receipt.salt and standing.entries[0].receipt)


def _check_proof(fields: Fields, saved: bytes, policy: Policy, report: Report) -> None:
    receipt = read_as(SignedReceipt, fields)
    try:
        proof = InclusionProof.parse(saved_text(saved).rstrip() + "\n")
        excerpt = msgspec.json.decode(proof.extra, type=Excerpt)
    except (ValueError, msgspec.DecodeError) as error:
        raise Refused(f"The proof cannot be read: {error}.") from error
    vouched, started = policy.open(proof.checkpoint), milliseconds(receipt.started_at)
    # Only the last leaf has all the entries, and an earlier one could hide a later verdict.
    if proof.leaf_index != vouched.head.size - 1 or [opened.path for opened in excerpt.leaves] != [[]]:
        raise Refused("The proof does not open the checkpoint's last leaf.")
    excerpt.leaves[0].path.extend(proof.path)
    period = range(started, started + 1)
    found = proven(excerpt, vouched.head, tenant=receipt.tenant, period=period, leaves=[proof.leaf_index])
    if not (standing := standings(found.entries).get(receipt.request_id)):
        raise Refused(f"The proof has no entry for {receipt.request_id}.")

    binds_bodies = require_entered(fields, standing)
    if (
        severity(standing.verdict) > severity(receipt.verdict)
        or (standing.differed and receipt.recheck != "differed")
        or (standing.disclosed and not receipt.disclosed)
    ):
        raise Refused(" ".join(["The log has a finding that this receipt lacks.", *standing.findings]))
    if receipt.verdict not in (standing.verdict, *_NO_VERDICT):
        raise Refused(f"The log's verdict is `{standing.verdict}`, and the receipt's is `{receipt.verdict}`.")

    through = shown_time(excerpt.leaves[0].leaf.time)
    report.proven = report.note_checkpoint(vouched) | {"through": through, "verdict": standing.verdict}
    report.checked.append(f"The response is in that checkpoint, with its outcome and the verdict `{standing.verdict}`.")
    if not binds_bodies:
        report.not_checked.append(
            "Whether the log commits to the bodies. The response's binding is gone, or never was."
        )
    report.not_checked.append(f"What was found after {through}, when the server says that it made the checkpoint.")
    report.not_checked.append("Whether an entry was removed before then. A statement or `watch` checks that.")
    report.findings += standing.findings
