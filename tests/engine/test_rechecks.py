"""How a recheck is placed and scheduled."""

from types import SimpleNamespace

import pytest

from tenure.engine.api import Sampling, Submission
from tenure.engine.audit.records.facts import Kind, PageFact
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.namespace import Namespace
from tenure.engine.protocol.messages import Address
from tenure.engine.scheduling.rechecks import Recheck, RecheckQueue
from tenure.engine.scheduling.routing import Peer, Processor, Router
from tests.support.rig import VOCABULARY, expected_output, plain_runtime
from tests.support.stepping import Stepper


@pytest.fixture
def rig():
    rig = Stepper(plain_runtime(16, 64, 4, 64, VOCABULARY), chunk_tokens=8)
    rig.results = []
    return rig


def submit_watched(rig, prompt, max_tokens=6, tenant="acme", salt=""):
    key = next(rig._ids)
    submission = Submission(key, tenant, tuple(prompt), max_tokens, Sampling(), salt)
    rig.dispatcher.submit(
        [submission], rig.events[key].append, lambda outcome: rig.results.append((key, outcome.result))
    )
    return key


def until_served(rig, key, tokens=6):
    while len(rig.tokens(key)) < tokens:
        rig.step("decode")
        if len(rig.tokens(key)) < tokens:
            rig.step("prefill")


def facts(rig, kind, *, recheck):
    return [f for f in rig.journal if isinstance(f, PageFact) and f.kind == kind and f.is_recheck == recheck]


def pages(rig, *, recheck):
    held = facts(rig, Kind.ALLOCATE, recheck=recheck) + facts(rig, Kind.SHARE, recheck=recheck)
    return {(f.worker, f.page + n) for f in held for n in range(f.page_count)}


@pytest.mark.parametrize("salt", ["", None], ids=["cached", "not cached"])
def test_a_recheck_is_one_prefill_of_every_position_in_other_pages(rig, salt):
    key = submit_watched(rig, range(1, 19), salt=salt)
    rig.run()
    assert rig.results == [(key, "matched")]
    assert not pages(rig, recheck=True) & pages(rig, recheck=False)
    assert not facts(rig, Kind.SHARE, recheck=True) + facts(rig, Kind.SEND, recheck=True)
    last = facts(rig, Kind.OPEN, recheck=True)[-1]
    assert last.position < 18 + 5 <= last.position + last.slot_count
    rig.empty_cache()
    rig.assert_spotless()


def test_a_sequence_that_fills_the_pool_is_rechecked_all_the_same(rig):
    key = submit_watched(rig, range(1, 59))
    rig.run()
    assert rig.results == [(key, "matched")]


def test_a_bad_page_in_the_prefix_cache_is_found(rig):
    rig.submit(range(1, 19), salt="")
    rig.run()
    rig.runtime.executors["prefill"].memories[0].kv[0, 0] ^= 1
    key = submit_watched(rig, range(1, 19))
    rig.run()
    assert rig.results == [(key, "differed")]


def test_beside_other_work_a_recheck_takes_one_step_a_second(rig):
    until_served(rig, key := submit_watched(rig, range(1, 19)))
    until_served(rig, rig.submit([1], max_tokens=50), tokens=20)
    assert not pages(rig, recheck=True)
    for seconds in range(1, 3):
        rig.workers["prefill"].tick()
        for _ in range(5):
            rig.step("prefill")
        assert len({f.step for kind in (Kind.WRITE, Kind.OPEN) for f in facts(rig, kind, recheck=True)}) == seconds
    rig.run()
    assert rig.results == [(key, "matched")]


def test_a_recheck_gives_its_pages_to_a_request_and_starts_again(rig):
    until_served(rig, key := submit_watched(rig, range(1, 19), salt=None))
    rig.step("prefill")
    assert pages(rig, recheck=True)
    large = rig.submit(range(60))
    rig.run()
    assert rig.tokens(large) == expected_output(range(60), 4)
    assert (rig.results, {f.attempt for f in facts(rig, Kind.ALLOCATE, recheck=True)}) == ([(key, "matched")], {-1, -2})


def test_tenants_take_turns_and_a_suspended_ones_content_is_dropped(rig):
    busy = rig.submit([1], max_tokens=60)
    keys = [submit_watched(rig, [n], 1, tenant) for n, tenant in enumerate("aaaabc")]
    until_served(rig, busy, tokens=20)
    rig.dispatcher.interrupt("tenant_suspended", "by a test", frozenset("c"))
    rig.run()
    assert rig.results[0] == (keys[5], "skipped")
    assert (keys[4], "matched") in rig.results[1:4]
    assert len(rig.results) == 6


def test_a_recheck_that_waits_too_long_is_skipped(rig):
    busy = rig.submit([1], max_tokens=60)
    first, second = (submit_watched(rig, [n], 1) for n in range(2))
    until_served(rig, busy, tokens=20)
    for _ in range(301):
        rig.dispatcher.tick()
    rig.run()
    assert rig.results == [(second, "skipped"), (first, "matched")]


XEON, EPYC, ARM = Processor("Xeon", "avx2"), Processor("EPYC", "avx2"), Processor("Graviton", "neon")


def placing(*processors):
    """A queue over prefill workers with those processors. The first computed every sequence, beside a Xeon."""
    router, sent = Router(Namespace(), 4), []
    status = SimpleNamespace(draining=False, others_tokens=0)
    router.peers = {n: Peer(Address(n), "prefill", processor=kind, status=status) for n, kind in enumerate(processors)}
    queue = RecheckQueue(router, lambda peer, _: sent.append(peer.address.worker))

    def add():
        [request] = Admission(64, VOCABULARY, lambda: 0).admit_all([Submission(1, "acme", (1,), 1, Sampling(), "")])
        queue.add(Recheck(request, print, workers={router.peers[0]}, processors={processors[0], XEON}))

    return queue, add, sent


@pytest.mark.parametrize(
    ("processors", "chosen"),
    [
        ([XEON, XEON, EPYC, ARM], 3),
        ([XEON, XEON, EPYC], 2),
        ([XEON, XEON, XEON._replace(instruction_set="baseline")], 2),
        ([ARM, XEON, EPYC], 2),
        ([XEON, XEON], 1),
        ([XEON], 0),
    ],
)
def test_a_recheck_takes_the_least_like_processor_and_then_another_worker(processors, chosen):
    _, add, sent = placing(*processors)
    add()
    assert sent == [chosen]


def test_a_recheck_waits_only_briefly_for_another_kind_of_processor():
    queue, add, sent = placing(XEON, XEON, ARM)
    add()
    add()
    for _ in range(9):
        queue.tick()
    assert sent == [2]
    queue.tick()
    assert sent == [2, 1]
