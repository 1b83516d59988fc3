"""RFC 6962's tree and proofs."""

import pytest

from tenure.verify.errors import Refused
from tenure.verify.merkle import EMPTY_ROOT, is_consistent, leaf_hash, root_above
from tests.support.forging import audit_path, consistency_proof, rearranged, tree_hash

# The Certificate Transparency project's test leaves, and the roots that it publishes for the first one to eight.
HEX_LEAVES = "", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"
HEX_ROOTS = (
    "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125",
    "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4",
    "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef",
    "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
)
LEAVES = tuple(map(bytes.fromhex, HEX_LEAVES))
ROOTS = dict(enumerate(map(bytes.fromhex, HEX_ROOTS), start=1))
PAIRS = [(smaller, size) for size in ROOTS for smaller in range(size)]


def wrong_proofs(proof):
    yield from rearranged(proof)
    yield from ([*proof, bytes(32)], [bytes(32), *proof])
    for at, right in enumerate(proof):
        for wrong in (bytes([right[0] ^ 1]) + right[1:], right[:-1], right + b"\0"):
            yield [*proof[:at], wrong, *proof[at + 1 :]]


def includes(leaf, path, index, size, root):
    try:
        return root_above(leaf_hash(leaf), path, index=index, size=size) == root
    except Refused:
        return False


def test_each_leaf_leads_to_the_published_root():
    for index, size in PAIRS:
        assert includes(LEAVES[index], audit_path(index, LEAVES[:size]), index, size, ROOTS[size])


def test_each_published_root_extends_the_earlier_ones():
    for index, size in PAIRS:
        proof = consistency_proof(index + 1, LEAVES[:size])
        assert is_consistent(proof, old_size=index + 1, old_root=ROOTS[index + 1], size=size, root=ROOTS[size])


def test_the_example_in_section_2_1_3_of_the_rfc():
    """The names are those of the nodes in its figure."""
    a, b, c, d, e, f, j = (tree_hash(LEAVES[n : n + 1]) for n in range(7))
    g, h, i, k, el = (tree_hash(LEAVES[first:stop]) for first, stop in [(0, 2), (2, 4), (4, 6), (0, 4), (4, 7)])
    for leaf, index, path in [(a, 0, [b, h, el]), (d, 3, [c, g, el]), (e, 4, [f, j, k]), (j, 6, [i, k])]:
        assert root_above(leaf, path, index=index, size=7) == ROOTS[7]
    for old_size, proof in [(3, [c, d, g, el]), (4, [el]), (6, [i, j, k])]:
        assert is_consistent(proof, old_size=old_size, old_root=ROOTS[old_size], size=7, root=ROOTS[7])


def test_no_corrupted_inclusion_proof_verifies():
    for index, size in PAIRS:
        leaf, path, root = LEAVES[index], audit_path(index, LEAVES[:size]), ROOTS[size]
        assert not any(includes(leaf, wrong, index, size, root) for wrong in wrong_proofs(path))
        assert not any(includes(leaf, path, other, size, root) for other in {*range(-1, 10), 2**63} - {index})
        assert not any(includes(leaf, path, index, other, ROOTS[other]) for other in ROOTS.keys() - {size})
        assert not includes(leaf + b"!", path, index, size, root)


def test_no_corrupted_consistency_proof_verifies():
    for index, size in PAIRS:
        proof = consistency_proof(index + 1, LEAVES[:size])
        right = {"old_size": index + 1, "old_root": ROOTS[index + 1], "size": size, "root": ROOTS[size]}
        assert not any(is_consistent(wrong, **right) for wrong in wrong_proofs(proof))
        changes = [{"old_root": bytes(32)}, {"root": bytes(32)}, {"old_size": 0}, {"old_size": -1}, {"size": 0}]
        changes += [{"old_size": other, "old_root": ROOTS[other]} for other in ROOTS.keys() - {index + 1}]
        changes += [{"size": other, "root": ROOTS[other]} for other in ROOTS.keys() - {size}]
        assert not any(is_consistent(proof, **right | change) for change in changes)


def test_a_tree_with_one_leaf_changed_does_not_extend_the_original():
    for changed, old_size in PAIRS:
        fork = (*LEAVES[:changed], b"other", *LEAVES[changed + 1 :])
        proof = consistency_proof(old_size, fork)
        assert not is_consistent(proof, old_size=old_size, old_root=ROOTS[old_size], size=8, root=tree_hash(fork))


@pytest.mark.parametrize(
    ("proof", "size", "root", "expected"),
    [([], 0, EMPTY_ROOT, True), ([], 3, ROOTS[3], True), ([], 0, ROOTS[1], False), ([ROOTS[3]], 3, ROOTS[3], False)],
    ids=["itself", "any tree", "a false empty tree", "a needless proof"],
)
def test_what_extends_the_empty_tree(proof, size, root, expected):
    assert EMPTY_ROOT.hex() == "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    assert is_consistent(proof, old_size=0, old_root=EMPTY_ROOT, size=size, root=root) is expected
