"""The tree's tables. Unlike replay's, they cannot be rebuilt, since witnesses have vouched for them as they are."""

from sqlalchemy import TableClause, column, table

from tenure.verify.entries import Entry

# A subtree is stored only if it is full and has at least this many leaves. A smaller one is hashed when it is needed.
LEAST_STORED = 16


def _table(name: str, *columns: str) -> TableClause:
    return table(f"tree_{name}", *map(column, columns))


# It has one row. `revision` grows with each change to the tree. While the log's signs of change are `signs`, every
# response that has an entry has one for each of its findings too.
state = _table("state", "flipped", "revision", "signs")
# For each chain, the head that the leaves have committed to, and the record up to which its outcomes have been seen.
chains = _table("chains", "chain", "committed", "seen")
waiting = _table(
    "waiting", "request"
)  # the responses that have ended, and have no entry yet, as a rule for want of a verdict

leaves = _table("leaves", "number", "time", "chains", "directory", "seed", "heads", "blocks")
nodes = _table("nodes", "size", "first", "hash")

# `tenant` counts the log's tenants from 0, in the order in which they entered the directory.
members = _table("tenants", "tenant", "pseudonym", "name", "first_leaf")
roots = _table("roots", "tenant", "leaf", "size", "earliest", "latest", "hash")  # each stands from `leaf` on
# An AdapterEntry has no `request`, and only it has an `adapter`.
entries = _table("entries", "tenant", "number", "request", *Entry.__struct_fields__, "adapter")
subtrees = _table("subtrees", "tenant", "size", "first", "earliest", "latest", "hash")

last_words = _table("witnesses", "log_key", "witness", "size", "checkpoint", "claimed_size")
published = _table("published", "size", "checkpoint")  # it has one row with witnesses, and none without

ALL = state, chains, waiting, leaves, nodes, members, roots, entries, subtrees, last_words, published
