"""The stored tree, against the verifier and against RFC 6962's own recursive definitions."""

import hashlib
import itertools
import random
import re

import msgspec
import pytest

from tenure.engine.audit import control
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.receipts.proofs import NoProof, statement_proof
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree.excerpting import excerpt
from tenure.engine.audit.tree.growing import LEAF_MS, Growth, add_leaf
from tenure.engine.audit.tree.log_tree import LogTree
from tenure.gateway.tenancy import accounts
from tenure.ops.bench.thin_tree import add_tenants, entry_at
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tenure.verify.checkpoints import TreeHead
from tenure.verify.entries import Entry
from tenure.verify.excerpts import proven, sampled
from tenure.verify.merkle import is_consistent, root_above
from tenure.verify.notes import SignedNote
from tests.support.entries import EVER

START = 1_800_000_000_000
LEAVES = 70


def root_by_definition(hashes):
    if len(hashes) == 1:
        return hashes[0]
    split = max(2**n for n in range(len(hashes).bit_length()) if 2**n < len(hashes))
    return hashlib.sha256(b"\1" + root_by_definition(hashes[:split]) + root_by_definition(hashes[split:])).digest()


def grow(database):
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


def test_every_root_and_proof_is_rfc_6962s(database):
    for leaf in range(LEAVES):
        add_leaf(database, START + leaf * LEAF_MS)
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


def test_an_excerpt_proves_exactly_a_tenants_entries_of_any_period_at_any_size(database):
    chance, listed = random.Random(1), 0
    entered = grow(database)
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


def test_of_two_gateways_that_grow_the_tree_at_once_only_one_does(any_database):
    database = any_database
    with database.read() as connection:
        slower = Growth(connection)
    add_leaf(database, START)
    with slower.stored(database) as writing:
        assert writing is None


def create(database, name):
    with control.change(database, "test") as change:
        accounts.create_tenant(change, name, {})
        return control.logged_name(change.connection, name)


def excerpt_beside(folder, neighbours, responses_a_leaf):
    """The tenant has the same five responses each time. A tenth of its neighbours are busy."""
    with open_database(Settings(data_dir=folder), create=True) as database:
        others = add_tenants(database, neighbours) if neighbours else []
        own, numbers = create(database, "acme"), itertools.count(100)
        for leaf in range(10):
            with database.read() as connection:
                growth = Growth(connection)
                if leaf % 2:
                    growth.enter(own, {leaf: entry_at(leaf)})
                for other in others[::10] if responses_a_leaf else ():
                    growth.enter(other.pseudonym, {n: entry_at(n) for n in itertools.islice(numbers, responses_a_leaf)})
            with growth.stored(database):
                pass
            add_leaf(database, START + leaf * LEAF_MS + responses_a_leaf)
        with database.read() as connection:
            found, head = excerpt(connection, "acme", EVER, size=10, leaves=range(10)), head_of(connection)
    assert len(proven(found, head, tenant="acme", period=EVER, leaves=range(10)).entries) == 5
    return found


def head_of(connection):
    return TreeHead("log", (tree := LogTree(connection)).size, tree.root(tree.size))


def hashes_beside_the_path(found):
    return [
        each for opened in found.leaves for each in (opened.leaf.chains, opened.listing.blind, *opened.listing.path)
    ]


def test_a_tenants_proofs_look_the_same_whatever_its_neighbours_are_and_do(tmp_path):
    worlds = [excerpt_beside(tmp_path / str(n), *world) for n, world in enumerate([(0, 0), (1, 0), (1, 40), (600, 2)])]
    shapes = {re.sub(r'"[\w+/]{43}="|"number":\d+', "random", msgspec.json.encode(each).decode()) for each in worlds}
    assert len(shapes) == 1
    assert all(found.pieces == worlds[0].pieces for found in worlds)
    assert worlds[3].number != 600  # it does not count the tenants before it
    hashes = [each for found in worlds for each in hashes_beside_the_path(found)]
    assert len(set(hashes)) == len(hashes) == 4 * 10 * 22


def test_without_fresh_blinds_the_hashes_beside_a_path_would_show_who_was_busy(tmp_path, monkeypatch):
    monkeypatch.setattr("tenure.engine.audit.tree.growing.SEED_BYTES", 0)
    idle, busy = (len(set(hashes_beside_the_path(excerpt_beside(tmp_path / str(n), 1, n)))) for n in (0, 1))
    assert busy == idle + 9


def test_leaves_go_on_after_the_clock_is_set_back_and_a_slow_gateway_adds_none(database):
    size = add_leaf(database, START)
    assert add_leaf(database, START - 2 * LEAF_MS, size_before=size - 1) == size  # another has added one meanwhile
    assert add_leaf(database, START - LEAF_MS, size_before=size) == size + 1
    assert add_leaf(database, START - LEAF_MS + 1, size_before=size + 1) == size + 1


def test_a_statement_has_no_proof_that_would_fail_only_because_the_clock_was_set_back(database):
    add_leaf(database, START)
    own = create(database, "acme")
    with database.read() as connection:
        (growth := Growth(connection)).enter(own, {0: entry_at(0)})
    with growth.stored(database):
        pass
    add_leaf(database, entry_at(0).started, size_before=1)
    with database.read() as connection:
        checkpoint = SignedNote(str(head_of(connection)), ())
        assert statement_proof(connection, checkpoint, "acme", Period(since=START), responses=0)
        with pytest.raises(NoProof, match="clock was set back"):
            statement_proof(connection, checkpoint, "acme", Period(), responses=1)
