"""Opens the tree for one tenant."""

import itertools
from collections.abc import Sequence

from sqlalchemy import Connection, select

from tenure.engine.audit.errors import BadQuestion, hashing_stored_rows
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.tree.directory import Blinds, Directory, block_of, flipped_bits, members_at, name_salt
from tenure.engine.audit.tree.entry_tree import EntryTree
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.engine.audit.tree.tables import members
from tenure.verify.excerpts import Excerpt, OpenedLeaf

_MOST_PIECES = 100_000


@hashing_stored_rows()
def excerpt(
    connection: Connection, tenant: str, period: range, *, size: int, leaves: Sequence[int], lists_all: bool = False
) -> Excerpt | None:
    """Opens those leaves of the tree of that size. Returns None if even the last is from before the tenant's time.

    Unless `lists_all`, the leaves from before the period have no listing.
    """
    own = select(members.c.tenant, members.c.first_leaf, tenants.c.salt).where(tenants.c.name == tenant)
    member = connection.execute(own.join_from(tenants, members, members.c.pseudonym == tenants.c.pseudonym)).first()
    if not member or member.first_leaf > leaves[-1]:
        return None
    tree, flipped, opened = LogTree(connection), flipped_bits(connection), list[OpenedLeaf]()
    for number in leaves:
        (leaf, seed, _, blocks), listing = tree.stored(number), None
        lists_all = leaf.time >= period.start or lists_all or number == leaves[-1]
        if lists_all and number >= member.first_leaf:
            neighbours = members_at(connection, number, block_of(member.tenant))
            listing = Directory(Blinds(seed), flipped).listing(member.tenant, neighbours, blocks)
        opened.append(OpenedLeaf(number, leaf, tree.inclusion(number, size=size), listing))
    sizes = [each.listing.entries for each in opened if each.listing]
    pieces = list(itertools.islice(EntryTree(connection, member.tenant).pieces(period, sizes), _MOST_PIECES + 1))
    if len(pieces) > _MOST_PIECES:
        raise BadQuestion(f"The proof would list over {_MOST_PIECES:,} entries. Ask for a shorter period.", "since")
    return Excerpt(name_salt=name_salt(member.salt), number=member.tenant ^ flipped, pieces=pieces, leaves=opened)
