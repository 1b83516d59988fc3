"""Checks a notice, in JSON or in Markdown.

A notice in Markdown ends with a block that holds, in base64, a signed document with the digest of all the text above.
"""

import hashlib
import re

from .documents import SignedDocument, opened, read_as
from .errors import Refused
from .files import saved_text
from .notes import decoded
from .reports import Report, Trust
from .signatures import Fields

BLOCK_START = "```tenure-signature\n"
BLOCK_END = "```\n"

_MARKDOWN = re.compile(f"(.*\n){BLOCK_START}((?:[A-Za-z0-9+/=]+\n)+){BLOCK_END}", re.DOTALL)


class SignedNoticeText(SignedDocument, frozen=True, kw_only=True):
    text_digest: str


def text_digest(text: str) -> str:
    return hashlib.sha256(_trimmed(text).encode()).hexdigest()


def open_notice(saved: bytes, trust: Trust) -> Fields:
    try:
        text = _trimmed(saved_text(saved))
    except ValueError as error:
        raise Refused("The notice's file is not Unicode text.") from error
    if text.lstrip().startswith("{"):
        return opened(text, trust.keys, "notice")
    if not (parts := _MARKDOWN.fullmatch(text)):
        raise Refused("This notice is not signed, or something has been put after its signature.")
    fields = opened(decoded(parts[2].replace("\n", "")), trust.keys, "notice", "notice_text")
    if read_as(SignedNoticeText, fields).text_digest != text_digest(parts[1]):
        raise Refused("This notice cannot be trusted: its text was altered after it was signed.")
    return fields


def check_notice(trust: Trust) -> Report:
    """Says how little follows from the signature, which `open_notice` has checked."""
    trust.require_no_witnesses("a notice has no proof. Check a statement of the same period against your witnesses.")
    return Report(
        checked=["The notice is the operator's own word, just as it was written."],
        not_checked=["Whether the log agrees with it. A statement of the same period proves what the log has."],
    )


def _trimmed(text: str) -> str:
    """Editors and mail change the blanks at the end of a line, and at the end of a file."""
    return "\n".join(line.rstrip(" \t") for line in text.split("\n")).rstrip("\n") + "\n"
