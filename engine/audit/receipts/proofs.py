"""Proves to a tenant that its receipts are in the log's tree."""

import msgspec
from sqlalchemy import Connection

from tenure.engine.audit.errors import BadQuestion, DamagedTree
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.verify.checkpoints import InclusionProof, TreeHead
from tenure.verify.documents import StatementProof
from tenure.verify.entries import Entry
from tenure.verify.errors import Refused
from tenure.verify.excerpts import ALL_TIME, proven, sampled
from tenure.verify.notes import SignedNote

MOST_RESPONSES = 20_000  # in a statement's proof. Signing it holds the GIL, for which every tenant's tokens wait.
END_OF_TIME = ALL_TIME.stop


class NoProof(Exception):
    """Its message tells the tenant why."""


def receipt_proof(
    connection: Connection, checkpoint: SignedNote, *, tenant: str, request_id: str, started: int
) -> InclusionProof | None:
    """It shows all that the checkpoint's last leaf has on the response. Returns None if that is nothing yet."""
    size = TreeHead.parse(checkpoint.text).size
    found = excerpt(connection, tenant, range(started, started + 1), size=size, leaves=[size - 1]) if size else None
    if not (found and any(isinstance(each, Entry) and each.request_id == request_id for each in found.pieces)):
        return None
    [opened] = found.leaves  # its path has lines of its own in this format
    extra = msgspec.structs.replace(found, leaves=[msgspec.structs.replace(opened, path=[])])
    return InclusionProof(msgspec.json.encode(extra), opened.index, opened.path, str(checkpoint))


def statement_proof(
    connection: Connection, checkpoint: SignedNote | None, tenant: str, period: Period, *, responses: int
) -> StatementProof:
    if not checkpoint:
        raise NoProof("The server has not been able to read its log's Merkle tree.")
    if responses > MOST_RESPONSES:
        raise NoProof(f"A proof lists at most {MOST_RESPONSES:,} responses. Ask for a shorter period.")
    head = TreeHead.parse(checkpoint.text)
    leaves = sampled(head.size) if head.size else []
    times = range(period.since or 0, END_OF_TIME if period.until is None else period.until)
    try:
        found = excerpt(connection, tenant, times, size=head.size, leaves=leaves) if leaves else None
    except (BadQuestion, DamagedTree) as error:
        raise NoProof(str(error)) from error
    if not found:
        raise NoProof("The latest checkpoint is older than this tenant. Ask again in a few seconds.")
    if (dates := [opened.leaf.time for opened in found.leaves]) != sorted(dates):
        try:  # a leaf from before the tenant was created may bear a later time, and would then seem to hide entries
            proven(found, head, tenant=tenant, period=times, leaves=leaves)
        except Refused as error:
            raise NoProof(f"The server's clock was set back, so this period cannot be proven. {error}") from error
    return StatementProof(str(checkpoint), found)
