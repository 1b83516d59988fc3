"""Answers as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json

from tenure.engine.audit.questions import Answer

_RESPONSE = "request_id", "tenant", "verdict", "model", "started_at", "ended_at", "outcome", "prompt_tokens"
_DETAILS = "delivered_tokens", "key_id", "user_digest", "trace_id", "recheck"


def as_csv(answer: Answer) -> str:
    """For an answer that has `columns` and `rows`."""
    text = io.StringIO()
    rows = [answer["columns"], *(row.values() for row in answer["rows"])]
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def affected_csv(answer: Answer) -> str:
    columns = *_RESPONSE, "source_tenants", *_DETAILS
    return _with_evidence(answer, answer["responses"], columns, {"headline": answer["headline"]})


def found_csv(answer: Answer) -> str:
    columns = *_RESPONSE, "reached_responses", *_DETAILS
    return _with_evidence(answer, answer["requests"], columns, {"matches": answer["matches"]})


def _with_evidence(answer: Answer, responses: list[Answer], columns: tuple[str, ...], summary: Answer) -> str:
    """Every row says what the evidence covers, so that no sorted, filtered or copied part of the file loses that (A8).

    If there are no responses, one row has the evidence alone, because an empty file would read as an all-clear.
    """
    evidence = answer["evidence"]
    beside = summary | {
        "complete": answer["complete"],
        "since": evidence["since"],
        "until": evidence["until"],
        "covers_from": evidence["covers"]["from"],
        "covers_through": evidence["covers"]["through"],
        "uncovered": evidence["uncovered"],
        "log": evidence["log"],
        "witnessed_through": evidence["witnessed"]["through"],
    }
    rows = [{name: response.get(name) for name in columns} | beside for response in responses or [{}]]
    return as_csv({"columns": [*columns, *beside], "rows": rows})


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
