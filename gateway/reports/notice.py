"""A tenant's report, as Markdown that can be sent as it stands."""

import re
from collections.abc import Iterator

from tenure.engine.audit.questions import Answer

_NO_EXCHANGE = (
    "no response to another customer was computed from your data, and no response to you was computed from another "
    "customer's or from another request of your own"
)

_DIFFERED = (
    "We computed the responses to these requests of yours again, and got other output. They should not be relied on, "
    "and may hold data that is not yours."
)

_ADAPTERS = (
    "Responses to other customers were computed with these adapters of yours. Their files were not handed out, but a "
    "model can repeat what it was trained on. So replace any secret that was in their training data."
)

_SECTIONS = {
    "disclosed": (
        "Your data reached others",
        "Data from {requests} was read in computing responses to other customers. A model can repeat what it reads, "
        "and what it stores for a token also reflects the tokens before it. So treat each request as disclosed up to "
        "the last position below, and replace any secret in that part. Positions count from 0, through the prompt and "
        "then the output.",
    ),
    "received": (
        "You received others' data",
        "The responses to {requests} were computed in part from other customers' data, and may repeat it. Please "
        "delete them, and anything made from them.",
    ),
    "crossed": (
        "Your requests reached each other",
        "The responses to {requests} were computed in part from other requests or adapters of your own. No other "
        "customer was involved, but one of your users may have seen another's data.",
    ),
    "blank": (
        "Faulty responses",
        "The responses to {requests} were computed without a part of the prompt, or without the right adapter. They "
        "held nobody else's data, but should not be relied on.",
    ),
}


def markdown(report: Answer) -> str:
    blocks = [f"# Data isolation notice for {_escaped(report['tenant'])}", _finding(report), *_period(report)]
    if adapters := report["disclosed_adapters"]["adapters"]:
        blocks += ["## Your adapters reached others", _ADAPTERS, "\n".join(_adapter_table(adapters))]
    for name, (title, explanation) in _SECTIONS.items():
        if (section := report[name])["count"]:
            blocks += [f"## {title}", explanation.format(requests=f"{section['count']} of your requests")]
            blocks += ["\n".join(_facts(section)), "\n".join(_table(section["requests"]))]
    if differed := report["differed_request_ids"]:
        blocks += ["## Responses that differed", _DIFFERED, "\n".join(f"- `{name}`" for name in differed)]
    return "\n\n".join([*blocks, "## Evidence", *_evidence(report)]) + "\n"


def _finding(report: Answer) -> str:
    """The notice's opening statement, which gives the worst finding."""
    if any(report[name]["count"] for name in ("disclosed", "disclosed_adapters", "received")):
        return "**You were affected.** The details follow."
    if report["crossed"]["count"]:
        return "**You were affected: data from some of your requests reached others of your own.** The details follow."
    if report["blank"]["count"]:
        return "**You were affected: some responses to you were faulty.** The details follow."
    if report["differed_request_ids"]:
        return "**Some responses to you differed when we computed them again, and we cannot tell why.** They are below."
    cleared = " and ".join(f"from {part['from']} through {part['through']}" for part in report["cleared"])
    if report["status"] == "not_affected":
        return f"**You were not affected** {cleared}. In that time, {_NO_EXCHANGE}."
    if cleared:
        return (
            f"**We can answer for only a part of this period.** Our evidence covers the time {cleared}. In that time, "
            f"{_NO_EXCHANGE}. We cannot tell for the rest."
        )
    return "**We cannot tell whether you were affected.** We found no sign of it, but our evidence cannot rule it out."


def _period(report: Answer) -> Iterator[str]:
    evidence = report["evidence"]
    since, until = evidence["since"] or "the start of our records", evidence["until"] or "the end of our evidence"
    yield f"This notice is about the period from {since} to {until}. All times are UTC."
    if held_since := report["name_held_since"]:
        had = "had" if report["name_had_earlier_holder"] else "may have had"
        yield (
            f"It is about the account that was created under this name at {held_since}. The name {had} an earlier "
            "holder, of whom this notice says nothing."
        )
    if evidence["uncovered"]:
        yield "Our evidence does not cover these parts of it, so this notice clears nothing in them:"
        yield "\n".join(f"- {gap_text(gap)}" for gap in evidence["uncovered"])


def gap_text(gap: Answer) -> str:
    since, until = gap["since"], gap["until"]
    if since and until:
        return f"From {since} to {until}: {gap['reason']}"
    return f"{f'From {since} on' if since else f'Before {until}' if until else 'Any time'}: {gap['reason']}"


def witnessed_text(witnessed: Answer) -> Iterator[str]:
    for each in witnessed["witnesses"]:
        name = f"The witness {each['name']}"
        if each["through"]:
            yield f"{name} vouched at {each['cosigned_at']}, by its clock, for the log through {each['through']}."
        else:
            yield f"{name} has not vouched for this log."
    if not witnessed["witnesses"]:
        yield "No witness has vouched for this log, so a fork or a rollback of all of it would not be noticed."
    elif not witnessed["pinned"]:
        yield "The witnesses' keys came from the log itself, so compare them with those that you trust."


def token_ranges(ranges: list[list[int]]) -> str:
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in ranges) or "its output"


def _facts(section: Answer) -> Iterator[str]:
    yield f"- First: {section['first_at']}"
    yield f"- Last: {section['last_at']}"
    yield f"- End users, by the `user` field of those requests: {section['end_users']}"
    if section["without_user"]:
        yield f"- Requests that named no user: {section['without_user']}"


def _table(requests: list[Answer]) -> Iterator[str]:
    detailed = "tokens" in requests[0]
    yield "| Request | Sent |" + " First read | Token positions |" * detailed
    yield "|---|---|" + "---|---|" * detailed
    for request in requests:
        more = f" {request['first_read_at']} | {token_ranges(request['tokens'])} |" if detailed else ""
        yield f"| `{request['request_id']}` | {request['started_at']} |{more}"


def _adapter_table(adapters: list[Answer]) -> Iterator[str]:
    yield "| Adapter's digest | First used | Last used |"
    yield "|---|---|---|"
    for one in adapters:
        yield f"| `{one['adapter']}` | {one['first_read_at']} | {one['last_read_at']} |"


def _evidence(report: Answer) -> Iterator[str]:
    evidence, verdicts = report["evidence"], report["verdicts"]
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items() if count)
    yield (
        "Our server logs who wrote every part of its working memory that a response reads. The log holds no prompts "
        f"or outputs. We replayed it (log {evidence['log']}) for every customer's responses, at {evidence['as_of']}. "
        + (f"Of yours, the verdicts are: {counts}." if counts else "It holds no request of yours in this period.")
    )
    if (covers := evidence["covers"])["through"]:
        yield (
            f"Its signed checkpoints reach from {covers['from']} through {covers['through']}. This notice says nothing "
            "of what any response read after that."
        )
    yield _escaped(" ".join(witnessed_text(evidence["witnessed"])))
    for time in evidence["witnessed"]["new_log_keys"]:
        yield f"Our operator gave the log a new key at {time}, so witnesses began afresh then."
    for crash in evidence["crashes"]:
        yield (
            f"A server stopped abruptly after its last checkpoint, of {crash['since']}, and its log was closed at the "
            f"next start, at {crash['until']}. For the time between, we rely on the log being as that server left it."
        )
    for restore in evidence["restores"]:
        if restore["nothing_ran"]:
            yield (
                f"Our log was moved, and our operator signed at {restore['accepted_at']} that nothing ran on it "
                f"elsewhere after {restore['copy_ends_at'] or 'it began'}. For the time between, we rely on that word."
            )
    if report["status"] == "affected" and evidence["uncovered"]:
        yield "Since the evidence does not cover the whole period, the counts above are lower bounds."


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]()<>#+!|&~$])", r"\\\1", text)
