"""Which of the tree's heads tenants are given. It is never smaller than before, whichever gateway chose it.

Without witnesses, it is the newest. With them, it is the newest that they have had their chance to cosign.
"""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection, delete, insert, select

from tenure.engine.audit.tree.cosignatures import read_last_words
from tenure.engine.audit.tree.log_key import signed_head
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.engine.audit.tree.tables import published
from tenure.verify.checkpoints import TreeHead
from tenure.verify.errors import Refused
from tenure.verify.notes import SignedNote

# Proofs go on this many leaves late, if a cluster has lost the only gateway that was given the witnesses.
_MOST_BEHIND = 100


def published_head(connection: Connection, key: NoteKey) -> SignedNote:
    tree = LogTree(connection)
    size, checkpoint = connection.execute(select(published)).first() or (tree.size, None)
    head = signed_head(tree, key, min(max(size, tree.size - _MOST_BEHIND), tree.size))
    return _with_signatures(head, [checkpoint])


def publish(connection: Connection, key: NoteKey, size: int) -> None:
    """Gives tenants the head of that size, with all of its cosignatures. The connection is from `cosigning`."""
    before = published_head(connection, key)
    head = signed_head(LogTree(connection), key, size := max(size, TreeHead.parse(before.text).size))
    head = _with_signatures(head, [str(before), *(word.checkpoint for word in read_last_words(connection))])
    stop_waiting_for_witnesses(connection)
    connection.execute(insert(published).values(size=size, checkpoint=str(head)))


def stop_waiting_for_witnesses(connection: Connection) -> None:
    connection.execute(delete(published))


def _with_signatures(head: SignedNote, checkpoints: Iterable[str | None]) -> SignedNote:
    """Takes them from those checkpoints that are of the same head."""
    signatures = list(head.signatures)
    for checkpoint in checkpoints:
        if checkpoint and checkpoint.startswith(head.text + "\n"):
            with suppress(Refused):
                signatures += SignedNote.parse(checkpoint).signatures
    return SignedNote(head.text, tuple({(each.name, each.key_id): each for each in signatures}.values()))
