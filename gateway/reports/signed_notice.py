"""Signs a notice in the very form in which it is read. Without a key, the notice says that it is not signed."""

import base64
import json

from tenure.engine.audit.proving import Sign
from tenure.engine.audit.questions import Answer
from tenure.engine.audit.receipts.documents import Notice, NoticeText
from tenure.gateway.reports.notice import markdown
from tenure.verify.notices import BLOCK_END, BLOCK_START, text_digest

_SIGNED = (
    "The block below signs all of the text above it. `tenure-verify notice` checks it against the key that you pinned."
)
_UNSIGNED = "This notice is not signed, because it was written from a copy of the log, or without the signing key."


def as_json(report: Answer, sign: Sign | None) -> Answer:
    return sign(Notice(report)) if sign else report | {"signature": None, "unsigned": _UNSIGNED}


def as_markdown(report: Answer, sign: Sign | None) -> str:
    text = f"{markdown(report)}\n## Signature\n\n{_SIGNED if sign else _UNSIGNED}\n"
    if not sign:
        return text
    signed = json.dumps(sign(NoticeText(tenant=report["tenant"], text_digest=text_digest(text))))
    return f"{text}\n{BLOCK_START}{base64.encodebytes(signed.encode()).decode()}{BLOCK_END}"
