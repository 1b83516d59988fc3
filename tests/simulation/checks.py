"""Runs one seed, and holds what happened against the promises."""

import functools
import random
from collections import Counter, defaultdict

from sqlalchemy import create_engine

from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.replay.chain_group import ChainGroup
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.state import RANK
from tenure.engine.audit.replay.stored import dump_state, parse_state
from tenure.migrations import schema
from tests.simulation.encoders import EncoderWorld
from tests.simulation.faults import ALL_GUARDS, CHECKS
from tests.simulation.world import World

REQUESTS = 200
WORLDS = {world.task: world for world in (World, EncoderWorld)}


@functools.cache
def database():
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        schema.upgrade(connection)
    return engine


def simulate(seed, mode, task="generate"):
    """`mode` is "guarded", "broken" (the seed picks the guards), or the name of one check to break."""
    broken = random.Random(seed).sample(ALL_GUARDS, 7 - seed % 5)
    broken = broken if mode == "broken" else [mode] if mode in CHECKS else []
    try:
        with database().connect() as connection:  # and rolled back
            world = WORLDS[task](seed, connection, broken, visible_only=mode == "broken")
            world.run(REQUESTS)
            if mode != "broken":
                check_isolation(world)
            check_replay(world)
    except BaseException as error:
        error.add_note(f"Replay it with: make simulate ARGS='--seed {seed} --mode {mode} --task {task}'")
        raise
    clients = world.clients.values()
    counts = world.counts + Counter(client.outcome for client in clients)
    counts += {"preempted": sum(c.attempt > 0 for c in clients), "cache hits": sum(c.cached > 0 for c in clients)}
    counts += {"ended at prefill": sum(c.outcome == "completed" and not c.max_tokens for c in clients)}
    counts += {"completed with an adapter": sum(c.outcome == "completed" and bool(c.adapter) for c in clients)}
    return counts + Counter(requests=len(clients), seeds=1)


def check_isolation(world):
    for client in world.clients.values():
        assert world.truth.verdict(client.key, [holder.attempt for holder in client.producers]) == "clean", client
        room = world.window - len(client.prompt)
        is_foreign = bool(client.adapter) and client.adapter.tenant not in (None, client.tenant)
        assert (client.outcome == "rejected") == (
            room < min(1, client.max_tokens) or is_foreign
        ) or client.outcome == "lost", client
        # A request that ends at prefill has one output too, which carries its prompt's scores.
        length = max(1, min(client.max_tokens, room)) if client.outcome == "completed" else len(client.tokens)
        is_right = client.tokens == world.expected(client, length)
        assert is_right or (client.has_flipped_bit and client.recheck != "matched"), client
        assert client.recheck != "differed" or client.has_flipped_bit, client
        assert client.outcome != "failed" or client.meddled_with, f"a bystander failed: {client}"

    for process in world.processes.values():
        plain = process.workers[2:] if process.ranks else process.workers  # only a server's first model has ranks
        pools = [
            *(process.ranks.copies if process.ranks else ()),
            *(memory for worker in plain for memory in worker.memories),
            *(worker.adapter_memory for worker in plain if worker.adapter_memory),
        ]
        assert not any(pool.kv.any() for pool in pools), "a free page is not zero"
        assert not any(tier.store.files or tier.used or tier.unwritten for tier in process.tiers.each)
    unbalanced = """
        SELECT boot, worker, page, generation FROM page_events WHERE kind IN ('allocate', 'scrub', 'lost')
        GROUP BY 1, 2, 3, 4 HAVING count(*) <> 2 OR sum(kind = 'allocate') <> 1"""
    assert world.connection.exec_driver_sql(unbalanced).all() == []


def replay(world):
    """The worst verdict of each response, and its sources. It stops at random places, as between two segments."""
    verdicts, sources = {}, defaultdict(set)
    ends = {chain: read_head(world.connection, chain).seq for chain in world.boots}
    for group in [ends] if world.is_cluster else [{chain: end} for chain, end in ends.items()]:
        follower = Follower({})
        for part in [*sorted(world.chance.random() for _ in range(2)), 1]:
            so_far = ChainGroup({chain: int(part * end) for chain, end in group.items()}, frozenset(group))
            while (findings := follower.advance(world.connection, so_far)) is not None:
                for key, response in findings:
                    verdicts[key] = min(response.verdict, verdicts.get(key, response.verdict), key=RANK.get)
                    sources[key] |= {
                        world.truth.adapter_source(one.owner, one.adapter) if one.adapter else source
                        for source, one in response.exposures.items()
                    }
            follower.state = parse_state(dump_state(follower.state))
        assert (follower.problems, follower.waits, follower.state.running) == ([], [], [])
        assert not follower.state.offloads
    return verdicts, sources


def check_replay(world):
    verdicts, all_sources = replay(world)
    truth, certain = world.truth, defaultdict(set)
    for holder, author in truth._attempts.items():
        certain[holder.request] |= set() if holder.is_recheck else author.certain
    for key, client in world.clients.items():
        found, sources = verdicts.get(key), all_sources[key]
        world.counts["adapter among the sources"] += any(source < 0 for source in sources)
        producers = {holder.request for holder in client.producers} - {key}
        possible = truth.sources(key).union(producers, *map(truth.sources, producers)) - {key}
        # No digest vouches for such a page, even to a prompt that it suits.
        unvouched = (sources & world.unvouched) - possible
        possible |= unvouched
        # Whatever happened to the process, a token that a client saw has its whole story in the log.
        assert client.sources_when_delivered - {key} <= sources <= possible, (client, found)
        assert found or not client.tokens
        if client.outcome == "lost" or not found:
            continue
        world.counts[f"judged {found}"] += 1
        if client.recheck == "differed":
            assert found != "clean", client
            if found == "unknown":
                # With G1 and G2 broken, it may be the recheck itself that did not fit the prefill pool.
                was_swapped = len(client.prompt) + client.max_tokens > world.new_runtime().longest_sequence("prefill")
                has_cause = client.has_flipped_bit or client.meddled_with or was_swapped or client.lost_steps
                # With G5 broken, it may also be the recheck that started from another request's state.
                rechecks = (one for by, one in truth._attempts.items() if by.is_recheck and by.request == key)
                has_cause |= any(one.blank or one.certain for one in rechecks)
                assert has_cause or truth.sources(key) != certain[key], client
                continue
        if client.lost_steps or unvouched or truth.sources(key) != certain[key]:
            # What it read depends on how far an attempt got before it was given up, so only the bounds above hold.
            world.counts["judged within bounds"] += 1
            foreign = any(truth.tenants[source] != client.tenant for source in sources)
            assert found in (["exposed"] if foreign else ["crossed"] if sources else ["clean", "blank"]), client
            continue
        if producers:
            foreign = any(truth.tenants[source] != client.tenant for source in sources)
            assert (truth.sources(key) | producers <= sources, found) == (True, "exposed" if foreign else "crossed")
        else:
            assert (found, sources) == (
                truth.verdict(key, [holder.attempt for holder in client.producers]),
                possible,
            ), (client, found, possible)
