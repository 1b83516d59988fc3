"""A tenant's report, as Markdown that can be sent as it stands."""

import re
from collections.abc import Iterator

from tenure.engine.audit.questions.inquiry import Answer

_FINDINGS = {
    "affected": "**You were affected.** The details follow.",
    "not_affected": (
        "**You were not affected.** No response to another customer was computed from your data, and no response to "
        "you was computed from another customer's."
    ),
    "undetermined": (
        "**We cannot yet tell whether you were affected.** We found no sign of it, but part of the audit log for this "
        "period is missing or could not be verified."
    ),
}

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
        "The responses to {requests} were computed in part from other requests of your own. No other customer was "
        "involved, but one of your users may have seen another's data.",
    ),
    "blank": (
        "Faulty responses",
        "The responses to {requests} were computed without a part of the prompt. They held nobody else's data, but "
        "should not be relied on.",
    ),
}


def markdown(report: Answer) -> str:
    evidence = report["evidence"]
    since, until = evidence["since"] or "the start of our records", evidence["until"] or evidence["as_of"]
    blocks = [
        f"# Data isolation notice for {_escaped(report['tenant'])}",
        f"This notice covers the period from {since} to {until}. All times are UTC.",
        _FINDINGS[report["status"]],
    ]
    for name, (title, explanation) in _SECTIONS.items():
        if (section := report[name])["count"]:
            blocks += [f"## {title}", explanation.format(requests=f"{section['count']} of your requests")]
            blocks += ["\n".join(_facts(section)), "\n".join(_table(section["requests"]))]
    return "\n\n".join([*blocks, "## Evidence", *_evidence(report)]) + "\n"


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


def _evidence(report: Answer) -> Iterator[str]:
    evidence, verdicts = report["evidence"], report["verdicts"]
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items() if count)
    yield (
        "Our server logs who wrote every part of its working memory that a response reads. The log holds no prompts "
        f"or outputs. We replayed it (log {evidence['log']}) for every customer's responses up to {evidence['as_of']}. "
        + (f"Of yours, the verdicts are: {counts}." if counts else "You made no requests in this period.")
    )
    if not report["complete"]:
        yield "Part of the log is missing or could not be verified, so the counts above are lower bounds."
    elif evidence["last_checkpoint"]:
        yield f"The log is unbroken, and agrees with its signed checkpoints up to {evidence['last_checkpoint']}."
    else:
        yield "The log is unbroken. No signed checkpoint was at hand to compare it with."
    if not evidence["closed"]:
        yield "This copy of the log was never closed, so it may lack the latest responses."


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]()<>#+!|&~$])", r"\\\1", text)
