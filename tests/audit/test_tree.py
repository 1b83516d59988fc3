"""The stored tree, against the verifier and against RFC 6962's own recursive definitions."""

import hashlib
import random

import pytest

from tenure.engine.audit import control
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.engine.audit.tree.growing import LEAF_MS, Growth, add_leaf
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.gateway.tenancy import accounts
from tenure.verify.checkpoints import TreeHead
from tenure.verify.entries import Entry
from tenure.verify.excerpts import proven, sampled
from tenure.verify.merkle import is_consistent, root_above

START = 1_800_000_000_000
LEAVES = 70


def root_by_definition(hashes):
    if len(hashes) == 1:
        return hashes[0]
    split = max(2**n for n in range(len(hashes).bit_length()) if 2**n < len(hashes))
    return hashlib.sha256(b"\1" + root_by_definition(hashes[:split]) + root_by_definition(hashes[split:])).digest()


@pytest.fixture
def database(any_database):
    return any_database


@pytest.fixture
def entered(database):
    """Grows a tree whose tenants arrive one by one. Returns each one's entries, with the leaf that first had them."""
    chance, entered, key = random.Random(0), {}, 0
    for leaf in range(LEAVES):
        now = START + leaf * LEAF_MS
        if leaf % 15 == 0:
            with control.change(database, "test") as change:
                accounts.create_tenant(change, f"t{leaf}", {})
            entered[f"t{leaf}"] = []
        with database.read() as connection:
            growth = Growth(connection)
            for tenant in connection.execute(tenants.select()).all():
                own, new = entered[tenant.name], {}
                for _ in range(chance.choice([0, 0, 1, 9])):
                    started = chance.choice(own)[1].started if own and chance.random() < 0.05 else now - key % 999
                    fields = {"outcome": "completed", "verdict": "clean", "differed": False, "disclosed": key % 7 == 0}
                    key += 1
                    new[key] = Entry(request_id=f"r{key}", started=started, delivered_tokens=1, receipt=None, **fields)
                    own.append((leaf, new[key]))
                if new:
                    growth.enter(tenant.pseudonym, new)
        with growth.stored(database) as writing:
            assert writing
        add_leaf(database, now)
        add_leaf(database, now + 1)  # too early
    return entered


def test_every_root_and_proof_is_rfc_6962s(database, entered):
    with database.read() as connection:
        tree = LogTree(connection)
        hashes = [tree.leaf(number).hash for number in range(tree.size)]
        assert len(hashes) == LEAVES
        roots = [hashlib.sha256().digest(), *(root_by_definition(hashes[:size]) for size in range(1, LEAVES + 1))]
        for size in range(1, LEAVES + 1):
            assert tree.root(size) == roots[size]
            for number in range(size):
                assert (
                    root_above(hashes[number], tree.inclusion(number, size=size), index=number, size=size)
                    == roots[size]
                )
            for old in range(size + 1):
                proof = tree.consistency(old_size=old, size=size)
                assert is_consistent(proof, old_size=old, old_root=roots[old], size=size, root=roots[size])


def test_an_excerpt_proves_exactly_a_tenants_entries_of_any_period_at_any_size(database, entered):
    chance, listed = random.Random(1), 0
    with database.read() as connection:
        for _ in range(60):
            tenant, size = chance.choice(list(entered)), chance.randint(1, LEAVES)
            period = range(*sorted(START + chance.randint(-9000, LEAVES * LEAF_MS) for _ in range(2)))
            leaves = chance.choice([sampled(size), [size - 1]])
            found = excerpt(connection, tenant, period, size=size, leaves=leaves)
            assert bool(found) == (int(tenant[1:]) < size)
            if found:
                head = TreeHead("log", size, LogTree(connection).root(size))
                wanted = [entry for leaf, entry in entered[tenant] if leaf < size and entry.started in period]
                assert proven(found, head, tenant=tenant, period=period, leaves=leaves).entries == wanted
                listed += len(wanted)
    assert listed > 500


def test_of_two_gateways_that_grow_the_tree_at_once_only_one_does(database):
    with database.read() as connection:
        slower = Growth(connection)
    add_leaf(database, START)
    with slower.stored(database) as writing:
        assert writing is None
