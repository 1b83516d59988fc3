"""Which of the tree's heads tenants are given."""

from sqlalchemy import Connection

from tenure.engine.audit.tree.log_key import signed_head
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.note_keys import NoteKey
from tenure.verify.notes import SignedNote


def published_head(connection: Connection, key: NoteKey) -> SignedNote:
    tree = LogTree(connection)
    return signed_head(tree, key, tree.size)
