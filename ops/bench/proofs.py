"""What the log's Merkle tree costs: in processor time, in the time of one proof, and on the disk."""

import asyncio
import random
import socket
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import cast
from unittest.mock import patch

import msgspec
import uvloop

from tenure.engine.audit.proving import (
    LEAF_MS,
    LogTree,
    add_leaf,
    current_log_key,
    receipt_proof,
    response_named,
    signed_head,
    unproven,
)
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.writing import Database
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.in_process import serving
from tenure.ops.bench.overhead import Timers
from tenure.ops.bench.race import random_lap
from tenure.ops.bench.thin_tree import add_entries, add_tenants, entry_at, write_thin_tree
from tenure.ops.bench.workloads import CROWD
from tenure.ops.loading.models import load
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.opening import open_database, open_home
from tenure.ops.witness.cosigner import Cosigner
from tenure.ops.witness.folder import WitnessFolder
from tenure.ops.witness.port import witness_site
from tenure.verify.checkpoints import InclusionProof, Policy
from tenure.verify.excerpts import Excerpt, proven

_CROWD_SECONDS = 45
_EXCHANGES = 40
_RESPONSES = 10_000_000
_PROOFS = 200
_TENANTS = 10_000
_LEAVES_A_DAY = 86_400_000 // LEAF_MS
_LEAVES = 365 * _LEAVES_A_DAY


def proofs(settings: Settings) -> Iterator[Figure]:
    def part(name: str) -> Settings:
        return settings.model_copy(update={"data_dir": settings.data_dir / name})

    timers = Timers()
    with (
        patch.object(TreeKeeper, "grow", timers.around("the tree", TreeKeeper.grow)),
        patch.object(Cosigner, "add_checkpoint", timers.around("the witness", Cosigner.add_checkpoint)),
    ):
        tree, witness = uvloop.run(_shares_of_crowd(part("crowd"), timers))
    yield Figure("the tree, in crowd", 100 * tree, "% of processor time")
    yield Figure("the tree and a witness, in crowd", 100 * (tree + witness), "% of processor time", at_most=1)
    yield from _long_log(part("long"))
    with open_database(part("space"), create=True) as database:
        yield from _space(database)


async def _shares_of_crowd(settings: Settings, timers: Timers) -> tuple[float, float]:
    """Those of the tree, and of the exchange with one witness. The witness's own checking and storing are left out."""
    async with _with_witness(settings) as witnessed, serving(witnessed, load(witnessed)) as (service, client):
        timers.nanoseconds.clear()
        start, began = time.process_time_ns(), time.monotonic()
        while time.monotonic() < began + _CROWD_SECONDS:
            await random_lap(CROWD, client)
        await service.audit.auditor.next_round()
        await service.audit.tree.next_checkpoint()  # so that the last responses are counted too
        tree, total = timers.nanoseconds["the tree"], time.process_time_ns() - start
        leaves = 1000 * (time.monotonic() - began) / LEAF_MS

        # The exchange is spread over the event loop and threads, so it is timed while the server does nothing else.
        keeper = cast(TreeKeeper, service.audit.tree)
        timers.nanoseconds.clear()
        start = time.process_time_ns()
        for _ in range(_EXCHANGES):
            await asyncio.to_thread(keeper.grow, even_if_early=True)
            await keeper.next_checkpoint()  # which is published once the witness has answered
        exchange = (time.process_time_ns() - start - timers.nanoseconds.total()) / _EXCHANGES
        if problem := service.audit.witnessing.status()[0]["problem"]:
            raise OSError(f"The witness failed. {problem}")
        return tree / total, leaves * exchange / total


@asynccontextmanager
async def _with_witness(settings: Settings) -> AsyncIterator[Settings]:
    with open_home(settings, create=True) as home, home.database.read() as connection:
        home.create_first_keys()
        log_key = current_log_key(connection, home.keys.digests()).verifier
    folder, listener = WitnessFolder(settings.data_dir.with_name("witness")), socket.create_server(("127.0.0.1", 0))
    address = f"{folder.key().verifier}@http://127.0.0.1:{listener.getsockname()[1]}"
    async with witness_site(Cosigner(folder, folder.key(), [log_key]), listener):
        yield settings.model_copy(update={"witness": (address,)})


def _long_log(settings: Settings) -> Iterator[Figure]:
    """Times what the route does for one receipt. The tenant has as many neighbours as a proof ever reads."""
    wanted = random.Random(0).sample(range(_RESPONSES), _PROOFS)
    with open_database(settings, create=True) as database:
        (home := home_of(settings, database)).create_first_keys()
        tenant, *_ = add_tenants(database, _TENANTS)
        write_thin_tree(database, tenant, responses=_RESPONSES, leaves=_LEAVES, provable=wanted)
        leaf_seconds = []
        for _ in range(15):  # one short of a stored subtree, so a proof has the most to hash
            start = time.thread_time()
            size = add_leaf(database, now_ms(), even_if_early=True)
            leaf_seconds.append(time.thread_time() - start)
        with database.read() as connection:
            checkpoint = signed_head(LogTree(connection), key := current_log_key(connection, home.keys.digests()), size)

        seconds, head = [], Policy(key.verifier).open(str(checkpoint)).head
        for entry in map(entry_at, wanted):
            start, name = time.perf_counter(), entry.request_id
            with database.read() as connection:
                started = response_named(connection, name).started  # type: ignore[union-attr]
                awaited = unproven(connection, tenant.name, Period(started, started + 1), size=size, most=1)
                text = str(receipt_proof(connection, checkpoint, tenant=tenant.name, request_id=name, started=started))
            seconds.append(time.perf_counter() - start)
            proof = InclusionProof.parse(text)
            excerpt = msgspec.json.decode(proof.extra, type=Excerpt)
            excerpt.leaves[0].path.extend(proof.path)
            found = proven(excerpt, head, tenant=tenant.name, period=range(started, started + 1), leaves=[size - 1])
            if awaited or found.entries != [entry]:
                raise RuntimeError(f"The proof of {name} does not show its entry.")
    yield Figure(f"a proof among {_RESPONSES:,} responses", 1000 * statistics.median(seconds), "ms", at_most=50)
    yield Figure(f"the slowest of {_PROOFS} proofs", 1000 * max(seconds), "ms", at_most=50)
    yield Figure(f"a leaf with {_TENANTS:,} tenants", 1000 * statistics.median(leaf_seconds), "ms of processor time")


def _space(database: Database) -> Iterator[Figure]:
    """The leaves are first those of an idle server, and then each has a lap of `crowd`."""
    [tenant], leaves, sizes = add_tenants(database, 1), 1000, [database.size()]
    for responses in (0, CROWD.streams):
        for leaf in range(leaves):
            if responses:
                add_entries(database, tenant, range(leaf * responses, (leaf + 1) * responses))
            add_leaf(database, now_ms(), even_if_early=True)
        sizes.append(database.size())
    idle, busy = sizes[1] - sizes[0], sizes[2] - sizes[1]
    yield Figure("the tree, for an idle day", idle / leaves * _LEAVES_A_DAY / 1e6, "MB")
    yield Figure("the tree, for each response", (busy - idle) / (leaves * CROWD.streams), "bytes")
