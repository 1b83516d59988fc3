"""The Merkle tree of RFC 6962, section 2.1."""

from collections.abc import Sequence
from hashlib import sha256

from .errors import Refused

EMPTY_ROOT = sha256().digest()
HASH_BYTES = 32


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def left_size(size: int) -> int:
    """How many leaves the left subtree has, in a tree of two or more: the largest power of two below `size`."""
    return 1 << (size - 1).bit_length() - 1


def root_above(leaf: bytes, path: Sequence[bytes], *, index: int, size: int) -> bytes:
    """The root of a tree of `size` leaves, from one leaf's hash and its inclusion proof."""
    if not 0 <= index < size:
        raise Refused(f"A tree of {size} leaves has no leaf {index}.")
    if size == 1:
        _require_used_up(path)
        return leaf
    split, sibling = left_size(size), _last(path)
    if index < split:
        return node_hash(root_above(leaf, path[:-1], index=index, size=split), sibling)
    return node_hash(sibling, root_above(leaf, path[:-1], index=index - split, size=size - split))


def is_consistent(proof: Sequence[bytes], *, old_size: int, old_root: bytes, size: int, root: bytes) -> bool:
    """Whether the proof shows that the old tree's leaves are the first of the new one's."""
    if not 0 < old_size <= size:
        return old_size == 0 and old_root == EMPTY_ROOT and not proof and (size > 0 or root == EMPTY_ROOT)
    try:
        return _both_roots(proof, old_size, size, known=old_root) == (old_root, root)
    except Refused:
        return False


def claimed_root(proof: Sequence[bytes], *, old_size: int, size: int) -> bytes:
    """The old root that a consistency proof leads to. `old_size` must be less than `size`, and no power of two."""
    return _both_roots(proof, old_size, size, known=None)[0]


def _both_roots(proof: Sequence[bytes], old_size: int, size: int, known: bytes | None) -> tuple[bytes, bytes]:
    """A subtree's old and new roots. While it begins at leaf 0, its old root is `known`, and the proof omits that."""
    if old_size == size:
        _require_used_up(proof if known else proof[:-1])
        return known or _last(proof), known or _last(proof)
    split, sibling = left_size(size), _last(proof)
    if old_size <= split:
        old, new = _both_roots(proof[:-1], old_size, split, known)
        return old, node_hash(new, sibling)
    old, new = _both_roots(proof[:-1], old_size - split, size - split, None)
    return node_hash(sibling, old), node_hash(sibling, new)


def _last(path: Sequence[bytes]) -> bytes:
    if not path or len(path[-1]) != HASH_BYTES:
        raise Refused("A proof lacks one of its hashes.")
    return path[-1]


def _require_used_up(path: Sequence[bytes]) -> None:
    if path:
        raise Refused("A proof has too many hashes.")
