"""The proof that some entries are all that a tenant has for a period.

Witnesses see to it that no leaf is ever changed. But they cannot look into the leaves, so an operator could leave an
entry out of all the later ones. An excerpt therefore opens earlier leaves too, and shows that the entries of each are
the first of those that it lists. The operator has no say in which leaves those are.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

from .checkpoints import TreeHead, Vouched
from .entries import NO_ENTRIES, AdapterEntry, Count, Entry, Frontier, Hash, Subtree
from .errors import Refused
from .leaves import LEAF_SECONDS, Leaf, Listing, name_hash
from .merkle import root_above

ALL_TIME = range(2**53)

_SAMPLING = 32  # no gap between a statement's leaves is longer than this fraction of their distance from the end
_CLOCKS_DIFFER_MS = 5000  # between the gateways of one log
_SPARE_LEAVES = 1200  # an hour's, since the server's clock and a witness's may differ
_MOST_ENTRIES = 2**53


class OpenedLeaf(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    index: Count
    leaf: Leaf
    path: list[Hash]  # its inclusion proof
    listing: Listing | None  # None if the leaf is from before the period, or from before the tenant was created


class Excerpt(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    name_salt: Hash
    number: Count  # the tenant's, in the directory
    pieces: list[Entry | AdapterEntry | Subtree]  # all its entries, in order. A subtree has some of other periods.
    leaves: list[OpenedLeaf]


class Proven(NamedTuple):
    entries: list[Entry]  # all of those whose responses began in the period, oldest first
    adapters: list[AdapterEntry]  # all of those of the period
    roots: list[Subtree]  # of the tenant's entries, as the opened leaves have them. The last is of them all.
    since: int  # the proof says nothing of the time before this, when by its account the tenant had no such response


def sampled(size: int) -> list[int]:
    """The leaves that a statement opens: the first, the latest, and in between fewer the older they are."""
    indices = [size - 1]
    while indices[-1] > 0:
        indices.append(max(0, indices[-1] - 1 - (size - 1 - indices[-1]) // _SAMPLING))
    return indices[::-1]


def proven(excerpt: Excerpt, head: TreeHead, *, tenant: str, period: range, leaves: Sequence[int]) -> Proven:
    """Checks an excerpt that must open those `leaves`. `period` is in milliseconds since 1970."""
    indices = [opened.index for opened in excerpt.leaves]
    if indices != list(leaves) or indices[-1:] != [head.size - 1] or not excerpt.leaves[-1].listing:
        raise Refused("The proof does not open the leaves that it must.")
    roots = _roots(excerpt.pieces, period, {each.listing.entries for each in excerpt.leaves if each.listing})
    whole, name = roots[max(roots)], name_hash(tenant, excerpt.name_salt)
    # No leaf from before this time can have had an entry of the period.
    first_time = max(period.start, whole.earliest if whole.size else math.inf) + _CLOCKS_DIFFER_MS

    before: int | None = None  # how many entries the last listing had
    for opened in excerpt.leaves:
        if root_above(opened.leaf.hash, opened.path, index=opened.index, size=head.size) != head.root:
            raise Refused(f"Leaf {opened.index} of the proof is not in the checkpoint's tree.")
        if listing := opened.listing:
            if listing.entries < (before or 0) or listing.entries not in roots:
                raise Refused(f"Entries of this tenant have been removed from the log, near leaf {opened.index}.")
            opened.leaf.require_listed(listing, number=excerpt.number, name=name, root=roots[listing.entries])
            before = listing.entries
        elif before is not None or opened.leaf.time > first_time:
            raise Refused(f"The proof hides what leaf {opened.index} has for this tenant.")
    if before != whole.size:
        raise Refused("The proof has entries that are not in the log.")
    since = max([period.start, *(opened.leaf.time for opened in excerpt.leaves if not opened.listing)])
    entries = [piece for piece in excerpt.pieces if isinstance(piece, Entry)]
    adapters = [piece for piece in excerpt.pieces if isinstance(piece, AdapterEntry)]
    return Proven(entries, adapters, list(roots.values()), since)


def require_unpadded(excerpt: Excerpt, vouched: Vouched) -> None:
    """Sampling counts age in leaves, so a flood of leaves would let an entry slip between the samples.

    The excerpt must be `proven` already, and must open leaf 0, as a statement's does.
    """
    if vouched.seconds is not None:
        most = (vouched.seconds - excerpt.leaves[0].leaf.time // 1000) // LEAF_SECONDS + _SPARE_LEAVES
        if vouched.head.size > most:
            raise Refused(f"The log has {vouched.head.size} leaves, and by its witnesses' clocks can have only {most}.")


def _roots(pieces: Iterable[Entry | AdapterEntry | Subtree], period: range, sizes: set[int]) -> dict[int, Subtree]:
    """The root of the entries' tree when it had each of those sizes, and at the end."""
    frontier, size, roots = Frontier(), 0, {0: NO_ENTRIES}
    for piece in pieces:
        if not isinstance(piece, Subtree):
            if piece.started not in period:
                raise Refused("The proof lists a response from outside the period.")
            piece = piece.subtree
        elif not piece.size or (piece.latest >= period.start and piece.earliest < period.stop):
            raise Refused("The proof leaves out entries that may belong to the period.")
        if (size := size + piece.size) > _MOST_ENTRIES:
            raise Refused("The proof has more entries than any log can.")
        frontier.append(piece)
        if size in sizes:
            roots[size] = frontier.root
    return roots | {size: frontier.root}
