"""The key that names a log and signs its tree's heads. Witnesses and tenants pin it, so `rotate-key` leaves it alone.

It is made from the digest key, which every gateway of a log has and every backup holds.
"""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.verify.checkpoints import TreeHead
from tenure.verify.notes import Algorithm, SignedNote


def log_key(digests: Digests, number: int = 0) -> NoteKey:
    """`number` counts the keys that the log had before this one."""
    name, seed = digests.log_key(number)
    return NoteKey(f"tenure/{name}", Algorithm.ED25519, Ed25519PrivateKey.from_private_bytes(seed))


def signed_head(tree: LogTree, key: NoteKey, size: int) -> SignedNote:
    text = str(TreeHead(key.verifier.name, size, tree.root(size)))
    return SignedNote(text, (key.sign(text),))
