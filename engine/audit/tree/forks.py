"""Proof that the log has another history: a checkpoint under its own key that is not in its tree."""

import json

from sqlalchemy import Connection, select

from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import ForkFound
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.tree.cosignatures import read_last_words
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.tables import leaves
from tenure.verify.checkpoints import Policy, TreeHead, Vouched
from tenure.verify.errors import Refused
from tenure.verify.notes import SignedNote, VerifierKey


def opened(checkpoint: str | None, *, log: VerifierKey, witness: VerifierKey) -> Vouched | None:
    """Returns None unless the log has signed it. A cosignature that is not valid is left out, and voids nothing."""
    for witnesses in ({witness}, set()):
        try:
            return Policy(log, frozenset(witnesses)).open(checkpoint or "")
        except Refused:
            continue
    return None


def has_head(tree: LogTree, head: TreeHead) -> bool:
    return head.size <= tree.size and tree.root(head.size) == head.root


def fork_shown_by(
    connection: Connection, checkpoint: str | None, *, log: VerifierKey, witness: VerifierKey
) -> ForkFound | None:
    """Begin the transaction after the checkpoint has arrived, or the tree may only seem to be behind it."""
    tree, other = LogTree(connection), opened(checkpoint, log=log, witness=witness)
    if not (checkpoint and other) or has_head(tree, other.head):
        return None
    note, signers = SignedNote.parse(checkpoint), {(key.name, key.id) for key in (log, *other.witnesses)}
    kept = {each.key_id: each for each in note.signatures if (each.name, each.key_id) in signers}
    common = common_size(connection, log=log, witness=witness)
    return ForkFound(
        log_key=str(log),
        witness=witness.name,
        checkpoint=str(SignedNote(note.text, tuple(kept.values()))),
        size=other.head.size,
        own_size=tree.size,
        parted_after=parting(connection, common),
    )


def common_size(connection: Connection, *, log: VerifierKey, witness: VerifierKey) -> int:
    """How many leaves this tree shares with whatever the witness has, which extends all that it has cosigned."""
    for word in read_last_words(connection):
        if (word.log_key, word.witness) == (str(log), str(witness)):
            vouched = opened(word.checkpoint, log=log, witness=witness)
            if vouched and vouched.witnesses and has_head(LogTree(connection), vouched.head):
                return vouched.head.size
    return 0


def parting(connection: Connection, size: int) -> tuple[int, int] | None:
    """The time of the last of that many leaves, and the last record of the control chain that they commit to."""
    if not size:
        return None
    moved = leaves.c.number < size, leaves.c.heads.startswith(f"[[{CONTROL_CHAIN},")
    heads = connection.scalar(select(leaves.c.heads).where(*moved).order_by(leaves.c.number.desc()).limit(1))
    return LogTree(connection).leaf(size - 1).time, json.loads(heads)[0][1] if heads else 0


def read_forks(connection: Connection) -> list[ForkFound]:
    return [entry.detail for entry in control.entries(connection, ForkFound)]


def record_fork(change: control.Change, fork: ForkFound) -> None:
    """One proof from each witness is enough for each log key."""
    if not any((each.log_key, each.witness) == (fork.log_key, fork.witness) for each in read_forks(change.connection)):
        change.record(fork)
