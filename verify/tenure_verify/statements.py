"""Checks that a statement owns up to all that its proof shows, and that it has all that the tenant knows of."""

from collections import Counter
from collections.abc import Sequence

from .checkpoints import Policy, Vouched
from .documents import SignedReceipt, SignedStatement, milliseconds, read_as, shown_time
from .errors import Refused
from .excerpts import Proven, proven, require_unpadded, sampled
from .findings import FINDINGS, Standing, adapter_finding, standings
from .receipts import require_entered
from .reports import Report, Trust
from .signatures import Fields

_OLDEST_CHECKPOINT_MS = 3_600_000  # an older one could be a true checkpoint that was chosen to hide what came next


def check_statement(
    fields: Fields,
    trust: Trust,
    *,
    receipts: Sequence[Fields] = (),
    request_ids: Sequence[str] = (),
    earlier: Sequence[Fields] = (),
) -> Report:
    """The statement, the tenant's own `receipts` and its `earlier` statements all come from `documents.opened`."""
    statement, report = read_as(SignedStatement, fields), Report()
    if not (statement.proof and trust.policy):
        reason = "the log's key was not given." if statement.proof else "the statement has no proof."
        reason = " ".join(filter(None, [reason, statement.proof_omitted]))
        trust.require_no_witnesses(reason)
        if receipts or request_ids or earlier:
            raise Refused(f"Nothing can be looked up in it, because {reason}")
        report.not_checked.append(f"Whether the log agrees with it, because {reason}")
        return report

    vouched, found = _proof_of(statement, trust.policy)
    responses, adapters = standings(found.entries), sorted({entry.adapter for entry in found.adapters})
    _require_counted(statement, responses)
    _require_shown(statement, responses, found)
    leaves = statement.proof.excerpt.leaves
    through = min(leaves[-1].leaf.time, (vouched.seconds + 1) * 1000 if vouched.seconds else leaves[-1].leaf.time)
    if milliseconds(statement.issued_at) - through > _OLDEST_CHECKPOINT_MS:
        raise Refused(f"Its proof ends at {shown_time(through)}, over an hour before it was issued. Fetch it again.")

    since = found.since
    reach = {"since": shown_time(since), "through": shown_time(through), "responses": len(responses)}
    report.proven = report.note_checkpoint(vouched) | reach | {"request_ids": list(responses)}
    report.checked.append(
        f"{len(responses)} of its {statement.responses} responses are proven. They are all that the checkpoint has for "
        "this tenant and period, and the statement shows each of their findings."
    )
    if unproven := statement.responses - len(responses):
        report.not_checked.append(f"The other {unproven}, which were running or not yet judged, or were left out.")
    if since > statement.period.start:
        report.not_checked.append(f"The time before {reach['since']}, when by the proof the tenant had no responses.")
    report.not_checked.append(f"What was served or found after {reach['through']}, whatever the statement clears.")
    if unopened := vouched.head.size - len(leaves):
        report.not_checked.append(f"Whether an entry stood briefly in {unopened} other leaves. `watch` opens all.")
    report.findings += [finding for standing in responses.values() for finding in standing.findings]
    report.findings += map(adapter_finding, adapters)

    _look_up(statement, responses, report, receipts=receipts, request_ids=request_ids)
    for each in earlier:
        before = read_as(SignedStatement, each)
        _require_kept(statement, found, before=before, policy=trust.policy)
        report.checked.append(f"It has all that the statement of {each['issued_at']} proved of this period.")
    return report


def _proof_of(statement: SignedStatement, policy: Policy) -> tuple[Vouched, Proven]:
    if not statement.proof:
        raise Refused("An earlier statement has no proof, so it lists no responses to compare.")
    vouched, excerpt = policy.open(statement.proof.checkpoint), statement.proof.excerpt
    leaves = sampled(vouched.head.size)
    found = proven(excerpt, vouched.head, tenant=statement.tenant, period=statement.period, leaves=leaves)
    require_unpadded(excerpt, vouched)
    return vouched, found


def _require_counted(statement: SignedStatement, responses: dict[str, Standing]) -> None:
    """It may count more than is proven, and a worse verdict, since it can be newer than its checkpoint."""
    stated, proved = Counter(statement.verdicts), Counter(standing.verdict for standing in responses.values())
    if stated.total() != statement.responses:
        raise Refused("The statement's counts of verdicts do not add up to its count of responses.")
    if statement.responses < len(responses):
        raise Refused(f"The statement counts {statement.responses} responses, and the log has {len(responses)}.")
    for count, verdict in enumerate(FINDINGS, 1):
        if sum(stated[each] - proved[each] for each in FINDINGS[:count]) < 0:
            raise Refused(f"The statement counts {stated[verdict]} `{verdict}`, and the log has {proved[verdict]}.")
    if stated["clean"] > (most := statement.responses - len(responses) + proved["clean"]):
        raise Refused(f"The statement counts {stated['clean']} `clean`, and the log allows at most {most}.")


def _require_shown(statement: SignedStatement, responses: dict[str, Standing], found: Proven) -> None:
    differed, disclosed = set(statement.differed_request_ids), set(statement.disclosed_request_ids)
    cleared = [range(milliseconds(time.first), milliseconds(time.last) + 1) for time in statement.cleared]
    is_affected, admits_disclosure = statement.status == "affected", statement.data_reached_others is True

    def clears(started: int) -> bool:
        return statement.status == "not_affected" or any(started in time for time in cleared)

    for name, standing in responses.items():
        if (
            (standing.differed and name not in differed)
            or (standing.disclosed and not (name in disclosed and admits_disclosure))
            or (standing.is_affected and not is_affected)
            or ((standing.is_affected or standing.differed) and any(clears(e.started) for e in standing.entries))
        ):
            raise Refused(" ".join(["The statement hides what the log shows.", *standing.findings]))
    for entry in found.adapters:
        is_shown = entry.adapter in statement.disclosed_adapters and admits_disclosure and is_affected
        if not is_shown or clears(entry.started):
            raise Refused(f"The statement hides what the log shows. {adapter_finding(entry.adapter)}")


def _look_up(
    statement: SignedStatement,
    responses: dict[str, Standing],
    report: Report,
    *,
    receipts: Sequence[Fields],
    request_ids: Sequence[str],
) -> None:
    def standing_of(name: str) -> Standing:
        if name not in responses:
            raise Refused(
                f"{name} is missing from the statement. Unless it is of another period or has only just ended, it has "
                "been left out of the log."
            )
        return responses[name]

    known, elsewhere = {name: standing_of(name) for name in request_ids}, 0
    for fields in receipts:
        receipt = read_as(SignedReceipt, fields)
        if receipt.tenant != statement.tenant:
            raise Refused(f"The statement is for {statement.tenant!r}, and a receipt is for {receipt.tenant!r}.")
        if milliseconds(receipt.started_at) not in statement.period:
            elsewhere += 1
            continue
        known[receipt.request_id] = standing_of(receipt.request_id)
        if receipt.outcome:
            require_entered(fields, known[receipt.request_id])
    if known:
        report.checked.append(f"It has all {len(known)} of the responses that you know of in its period.")
    else:
        report.not_checked.append("Whether each response was entered in the first place. Give --receipts or --ids.")
    if elsewhere:
        report.not_checked.append(f"{elsewhere} of your receipts, which are of another period.")


def _require_kept(statement: SignedStatement, found: Proven, *, before: SignedStatement, policy: Policy) -> None:
    if before.tenant != statement.tenant:
        raise Refused(f"The statement is for {statement.tenant!r}, and the earlier one is for {before.tenant!r}.")
    if max(before.period.start, statement.period.start) >= min(before.period.stop, statement.period.stop):
        raise Refused("The earlier statement is of another period, so the two cannot be compared.")
    # The log's own signature shows what it once held, so the earlier checkpoint needs no witness.
    _, earlier = _proof_of(before, Policy(policy.log))
    kept = {*found.entries, *found.adapters}
    for entry in earlier.entries:
        if entry.started in statement.period and entry not in kept:
            raise Refused(f"An entry of {entry.request_id} is in the earlier statement, and missing from this one.")
    for used in earlier.adapters:
        if used.started in statement.period and used not in kept:
            raise Refused(f"This statement lacks what the earlier one proved. {adapter_finding(used.adapter)}")
