"""How a recheck is placed and scheduled."""

import pytest

from tenure.engine.api import Sampling, Submission
from tenure.engine.audit.records.facts import Kind, PageFact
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
