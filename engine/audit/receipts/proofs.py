"""Proves to a tenant that its receipts are in the log's tree."""

import msgspec
from sqlalchemy import Connection

from tenure.engine.audit.tree.excerpting import excerpt
from tenure.verify.checkpoints import InclusionProof, TreeHead
from tenure.verify.entries import Entry
from tenure.verify.notes import SignedNote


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
