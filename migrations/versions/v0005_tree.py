"""Format 3: the log's Merkle tree. The first server to start on the database puts all that is in the log into it."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, PrimaryKeyConstraint, Text, text

from tenure.migrations.dialects import append_only

revision = "0005"
down_revision = "0004"

_LEAF = {
    "time": BigInteger,
    "chains": LargeBinary,
    "directory": LargeBinary,
    "seed": LargeBinary,
    "heads": Text,
    "blocks": LargeBinary,
}
_SUBTREE = {"earliest": BigInteger, "latest": BigInteger, "hash": LargeBinary}
_OF_SOME_ENTRIES: dict[str, Any] = {
    "request": BigInteger,
    "request_id": Text,
    "outcome": Text,
    "delivered_tokens": BigInteger,
    "verdict": Text,
    "differed": Integer,
    "disclosed": Integer,
    "receipt": LargeBinary,
    "adapter": Text,
}


def upgrade() -> None:
    _progress()
    _fixed("leaves", ["number"], _LEAF)
    _fixed("nodes", ["size", "first"], {"hash": LargeBinary})
    _fixed("tenants", ["tenant"], {"pseudonym": Text, "name": LargeBinary, "first_leaf": BigInteger})
    _table("roots", ["tenant", "leaf"], {"size": BigInteger, **_SUBTREE})
    _fixed("subtrees", ["tenant", "size", "first"], _SUBTREE)
    optional = (Column[Any](name, kind) for name, kind in _OF_SOME_ENTRIES.items())
    _fixed("entries", ["tenant", "number"], {"version": Integer, "started": BigInteger}, *optional)
    op.create_index("ix_tree_tenants_pseudonym", "tree_tenants", ["pseudonym"], unique=True)
    op.create_index("ix_tree_entries_request", "tree_entries", ["request", "number"])
    unclean = text("verdict <> 'clean'")
    op.create_index("ix_tree_entries", "tree_entries", ["verdict"], sqlite_where=unclean, postgresql_where=unclean)


def _progress() -> None:
    columns = Column("flipped", Integer), Column("revision", BigInteger), Column("signs", Text)
    state = op.create_table("tree_state", *columns)
    op.bulk_insert(state, [{"flipped": secrets.randbits(20), "revision": 0, "signs": ""}])
    _table("chains", ["chain"], {"committed": BigInteger, "seen": BigInteger})
    _table("waiting", ["request"], {})


def _table(name: str, key: Sequence[str], required: Mapping[str, Any], *optional: Column[Any]) -> None:
    columns = [Column(column, BigInteger, nullable=False, autoincrement=False) for column in key]
    columns += [Column(column, kind, nullable=False) for column, kind in required.items()]
    op.create_table(f"tree_{name}", *columns, *optional, PrimaryKeyConstraint(*key), sqlite_with_rowid=False)


def _fixed(name: str, key: Sequence[str], required: Mapping[str, Any], *optional: Column[Any]) -> None:
    _table(name, key, required, *optional)
    append_only(f"tree_{name}", *key)
