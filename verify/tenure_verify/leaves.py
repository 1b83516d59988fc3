"""What a leaf of the log's tree commits to.

The tree gains a leaf every few seconds, whether the server is busy or idle, so its size says nothing about traffic. A
leaf commits to the heads of the log's chains, and to a *directory*: a Merkle tree of a fixed size, in which each tenant
has a number of its own. There stands the root of that tenant's entries. Every part is hashed with a fresh random
*blind*, and unused parts are random too. So the hashes beside a tenant's path tell it nothing, not even what changed.
"""

import struct
from hashlib import sha256

import msgspec

from .entries import Count, Hash, Subtree, Time
from .errors import Refused
from .merkle import leaf_hash, root_above

LEAF_SECONDS = 3
DIRECTORY_SIZE = 1 << 20


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Shows how many entries a tenant had in one leaf's directory."""

    entries: Count
    blind: Hash
    path: list[Hash]


class Leaf(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    time: Time  # by the server's clock
    chains: Hash  # only an auditor, who has the database, can open this
    directory: Hash

    @property
    def hash(self) -> bytes:
        return leaf_hash(b"tenure leaf 1\n" + struct.pack(">Q", self.time) + self.chains + self.directory)

    def require_listed(self, listing: Listing, *, number: int, name: bytes, root: Subtree) -> None:
        """`number` is the tenant's in the directory, and `name` comes from `name_hash`."""
        own = listing_hash(blind=listing.blind, name=name, root=root)
        if root_above(own, listing.path, index=number, size=DIRECTORY_SIZE) != self.directory:
            raise Refused("The log has other entries for this tenant than the proof shows.")


def name_hash(tenant: str, salt: bytes) -> bytes:
    """Erasure destroys the salt, and with it the link from a directory to the tenant's name."""
    return sha256(b"tenure name 1\n" + salt + tenant.encode(errors="surrogatepass")).digest()


def listing_hash(*, blind: bytes, name: bytes, root: Subtree) -> bytes:
    return leaf_hash(blind + name + bytes(root))
