"""G6."""

import pytest

from tenure.engine.api import TenantPolicy
from tenure.engine.assembly import Guards
from tenure.engine.audit.records.facts import Kind
from tenure.engine.kv.pages import PageState
from tenure.engine.protocol.messages import Policies
from tenure.engine.scheduling.chunks import ChunkBudget
from tenure.ops.drill.broken import OwnershipOnly
from tests.simulation.faults import NoTenant
from tests.support.rig import Rig, expected_output

PROMPT = tuple(range(100, 114))  # three full pages of four, and half of another


def ask(rig, prompt=PROMPT, tenant="acme", salt=""):
    """Returns how many tokens were cached."""
    key = rig.submit(prompt, tenant=tenant, salt=salt)
    rig.run()
    assert rig.tokens(key) == expected_output(prompt, 4)
    return rig.cached(key)


def cached_pages(rig):
    return rig.pools["prefill"].census[PageState.CACHED]


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        ({}, 12),
        ({"prompt": (*PROMPT[:9], 1, 2, 3, 4)}, 8),
        ({"prompt": PROMPT[:12]}, 8),
        ({"prompt": (1, 2, 3, 4, *PROMPT[4:])}, 0),
        ({"prompt": PROMPT[4:]}, 0),
        ({"tenant": "other"}, 0),
        ({"tenant": "acm", "salt": "e"}, 0),
        ({"tenant": "other", "salt": "acme"}, 0),
        ({"salt": "team two"}, 0),
        ({"salt": None}, 0),
    ],
)
def test_a_hit_needs_the_same_tenant_salt_and_whole_prefix(second, cached):
    rig = Rig()
    assert (ask(rig), ask(rig, **second)) == (0, cached)


def test_a_share_is_logged_with_both_sides_digests_and_an_eviction_with_its_scrub():
    rig = Rig()
    ask(rig), ask(rig)
    [share] = [fact for fact in rig.journal if getattr(fact, "kind", None) == Kind.SHARE]
    assert (share.page_count, share.digest) == (3, share.source_digest)
    assert len(rig.journal.pages(Kind.UNSHARE)) == 6

    rig.inboxes["prefill"].append(Policies({"other": TenantPolicy(cache_tokens=0)}))
    rig.run()
    assert cached_pages(rig) == 3
    rig.inboxes["prefill"].append(Policies({"acme": TenantPolicy(cache_tokens=0)}))
    rig.run()
    rig.assert_spotless()


def test_pages_expire_a_set_time_after_their_last_use():
    rig = Rig(cache_seconds=10)
    ask(rig)
    rig.wait(10)
    assert ask(rig, PROMPT[:5]) == 4
    rig.wait(1)
    assert cached_pages(rig) == 1
    rig.wait(10)
    rig.assert_spotless()


def test_the_cache_gives_way_to_a_prompt_that_needs_the_whole_pool_and_keeps_its_hit():
    rig = Rig(prefill_pages=7, decode_pages=9)
    ask(rig), ask(rig, range(12), tenant="other")
    assert ask(rig, PROMPT + PROMPT[:10]) == 12


def test_an_abort_leaves_only_full_pages_in_the_cache():
    rig = Rig(chunk_tokens=6)
    key = rig.submit(PROMPT, salt="")
    rig.step("decode"), rig.step("prefill")
    rig.dispatcher.cancel(key, 0)
    rig.run()
    assert ask(rig) == 4


def test_twins_that_run_together_leave_one_copy():
    rig = Rig(decode_pages=16)
    rig.submit(PROMPT, salt=""), rig.submit(PROMPT, salt="")
    rig.run()
    assert (cached_pages(rig), ask(rig)) == (3, 12)


def test_without_the_tenant_in_the_key_g4_refuses_the_page_and_without_g4_too_it_is_shared():
    rig = Rig(guards=Guards(namespace=NoTenant))
    ask(rig)
    key = rig.submit(PROMPT, tenant="other", salt="")
    rig.run()
    assert rig.failure(key).guard == "G4"

    rig = Rig(guards=Guards(namespace=NoTenant, access=OwnershipOnly))
    assert (ask(rig), ask(rig, tenant="other")) == (0, 12)


def test_chunks_shrink_as_attention_grows():
    rig = Rig(prefill_pages=100, decode_pages=100)
    rig.workers["prefill"].scheduler._chunk = ChunkBudget(lambda: 100, 100, doubling_position=100, sent_bytes=4000)
    rig.submit(range(300), max_tokens=1)
    rig.run()
    writes = [fact.slot_count for fact in rig.journal if getattr(fact, "kind", None) in (Kind.WRITE, Kind.OPEN)]
    assert writes == [100, 50, 40, 34, 30, 28, 18]


def test_a_cached_prefix_is_sent_a_bounded_part_at_a_time():
    rig = Rig(prefill_pages=20, decode_pages=20, sent_bytes=64)  # 16 tokens
    for _ in range(2):
        key, sent = rig.submit(range(70), salt=""), []
        while not rig.tokens(key):
            rig.step("decode"), rig.step("prefill")
            sent.append(sum(getattr(frame, "slots", 0) for frame in rig.inboxes["decode"]))
        rig.run()
    assert (rig.cached(key), sent[:5], rig.tokens(key)) == (68, [16, 16, 16, 16, 6], expected_output(range(70), 4))
