"""The key that names a log and signs its tree's heads. Witnesses and tenants pin it, so `rotate-key` leaves it alone.

It is made from the digest key, which every gateway of a log has and every backup holds.
"""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection

from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import ChainOpened, LogKeyStarted
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.verify.checkpoints import TreeHead
from tenure.verify.errors import Refused
from tenure.verify.notes import Algorithm, SignedNote, VerifierKey


def log_key(digests: Digests, number: int = 0) -> NoteKey:
    """`number` is 0 for a log's first key, and for a later one it is in the act that started it."""
    name, seed = digests.log_key(number)
    return NoteKey(f"tenure/{name}", Algorithm.ED25519, Ed25519PrivateKey.from_private_bytes(seed))


def current_log_key(connection: Connection, digests: Digests) -> NoteKey:
    acts = control.entries(connection, LogKeyStarted)
    return log_key(digests, acts[-1].detail.number if acts else 0)


def log_keys(connection: Connection) -> list[VerifierKey]:
    """Every key that the log says it has had, with the present one last. It needs no secret."""
    records: list[control.Entry[ChainOpened | LogKeyStarted]] = control.entries(connection, ChainOpened, LogKeyStarted)
    keys = []
    for text in dict.fromkeys(filter(None, (record.detail.log_key for record in reversed(records)))):
        with suppress(Refused):  # the record was altered, and so its chain fails
            keys.append(VerifierKey.parse(text))
    return keys[::-1]


def empty_trees(connection: Connection, digests: Digests | None) -> dict[VerifierKey, SignedNote | None]:
    """For each of `log_keys`, the checkpoint of size 0. Only the present key's is signed, and only given `digests`."""
    checkpoints: dict[VerifierKey, SignedNote | None] = dict.fromkeys(log_keys(connection))
    if digests:
        key = current_log_key(connection, digests)
        checkpoints.pop(key.verifier, None)
        checkpoints[key.verifier] = signed_head(LogTree(connection), key, 0)
    return checkpoints


def signed_head(tree: LogTree, key: NoteKey, size: int) -> SignedNote:
    text = str(TreeHead(key.verifier.name, size, tree.root(size)))
    return SignedNote(text, (key.sign(text),))
