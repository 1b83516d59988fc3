"""Windows, states, and requests that end at prefill, on the weightless model."""

import pytest

from tenure.engine.api import Sampling, State, TenantPolicy
from tenure.engine.audit.records.facts import Kind, PageFact
from tenure.engine.guards.launch import LaunchRefused
from tenure.engine.kv.transfer import PageFrame
from tenure.ops.loading.weightless import weightless_runtime
from tests.support.rig import VOCABULARY, Rig, expected_output, groups_of
from tests.support.stepping import Stepper

MODELS = [["window"], ["state"], ["all", "window", "state"]]


def most_at_once(rules, window, page_size):
    """How many sequences of eight windows' length decode together, in a pool of 32 windows."""
    groups, pages = groups_of(rules, page_size, window), 32 * window // page_size
    rig, most = Rig(pages, pages, page_size, groups, chunk_tokens=10**4), 0
    prompts = [[n] * (6 * window) for n in range(40)]
    keys = [rig.submit(prompt, 2 * window) for prompt in prompts]
    while any([rig.step("decode"), rig.step("prefill"), *rig.inboxes.values()]):
        most = max(most, sum(one.length > 7 * window for one in rig.workers["decode"].scheduler._residents))
        while rig.step("prefill"):
            pass
    assert [rig.tokens(key) for key in keys] == [expected_output(prompt, 2 * window, groups) for prompt in prompts]
    rig.assert_spotless()
    return most


@pytest.mark.parametrize(("window", "page_size"), [(32, 32), (32, 8)])
def test_a_pool_holds_four_times_as_many_long_sequences_under_a_window(window, page_size):
    assert most_at_once(["window"], window, page_size) >= 4 * most_at_once(["all"], window, page_size) == 16


@pytest.mark.parametrize("rules", MODELS[:2])
def test_a_sequence_may_be_far_longer_than_pools_that_keep_only_a_window_or_a_state(rules):
    rig = Rig(3, 3, groups=(groups := groups_of(rules)), window=500)
    keys = [rig.submit(range(n, n + 300), 100, salt="") for n in (0, 0, 1)]
    rig.run()
    assert [rig.tokens(key) for key in keys] == [expected_output(range(n, n + 300), 100, groups) for n in (0, 0, 1)]
    rig.empty_cache()
    rig.assert_spotless()


def test_the_launch_gate_refuses_a_pool_that_cannot_hold_a_sliding_window():
    with pytest.raises(LaunchRefused, match="prefill pool holds only 8"):
        Rig(2, 3, groups=groups_of(["window"]), window=500)


def test_only_the_last_window_and_the_state_are_sent():
    rig, sent = Rig(groups=groups_of(["all", "window", "state"])), []
    rig.network = lambda frame: sent.append(frame) or [frame]
    rig.submit(range(18))
    rig.run()
    places = sorted((frame.group, frame.position, frame.slots) for frame in sent if isinstance(frame, PageFrame))
    assert places == [(0, 0, 4), (0, 4, 4), (0, 8, 4), (0, 12, 4), (0, 16, 2), (1, 12, 4), (1, 16, 2), (2, 17, 1)]


@pytest.mark.parametrize("rules", MODELS)
def test_the_next_turn_gets_a_hit_and_another_tenant_does_not(rules):
    rig, first, second = Rig(32, 32, groups=(groups := groups_of(rules)), chunk_tokens=5), range(22), range(40)
    keys = []
    for tenant, prompt in [("acme", first), ("other", second), ("acme", second), ("acme", second)]:
        keys.append(rig.submit(prompt, tenant=tenant, salt=""))
        rig.run()
        assert rig.tokens(keys[-1]) == expected_output(prompt, 4, groups)
    assert list(map(rig.cached, keys)) == [0, 0, 20, 36]
    rig.empty_cache()
    rig.assert_spotless()
    assert not rig.workers["prefill"].scheduler._cache._prefixes  # no token of a prompt outlives its pages


@pytest.mark.parametrize(("rules", "cached"), [(["window"], 12), (["all", "window"], 12), (["all", "state"], 0)])
def test_a_hit_reaches_as_far_as_every_group_can_serve_it(rules, cached):
    """The prompts part after 13 tokens, where there is KV but no snapshot."""
    rig = Rig(32, 32, groups=groups_of(rules), chunk_tokens=5)
    for prompt in (range(40), [*range(13), *[7] * 10]):
        key = rig.submit(prompt, salt="")
        rig.run()
    assert rig.cached(key) == cached


def cached_of_each(rig, prompts, tenant="acme"):
    keys = []
    for prompt in prompts:
        keys.append(rig.submit(prompt, tenant=tenant, salt=""))
        rig.run()
        assert rig.tokens(keys[-1]) == expected_output(prompt, 4, rig.runtime.groups)
    return list(map(rig.cached, keys))


def hybrid(states):
    pages = {"prefill": [256, states], "decode": [256, 1]}
    return Stepper(weightless_runtime(groups_of(["all", "state"]), pages, 1024, VOCABULARY))


@pytest.mark.parametrize("states", [3, 4, 16])
@pytest.mark.parametrize("dropped", [0, 1, 7, 16])
def test_each_turn_hits_although_the_template_drops_the_end_of_the_last(dropped, states):
    lengths = 41, 83, 120, 162, 203
    turns = [[*range(length - dropped), *[999] * dropped] for length in lengths]
    for cached, earlier in zip(cached_of_each(hybrid(states), turns)[1:], lengths, strict=False):
        assert earlier - 20 < cached <= earlier - dropped


def test_requests_that_share_only_a_system_prompt_hit_from_the_third_on_and_only_in_their_tenant():
    rig, prompts = hybrid(16), [[*range(50), *[900 + n] * 40] for n in range(8)]
    assert cached_of_each(rig, prompts) == [0, 0, *[48] * 6]
    assert cached_of_each(rig, prompts[:3], "other") == [0, 0, 48]


def test_a_quota_allows_a_tenant_the_same_part_of_the_snapshots_as_of_the_kv():
    rig = hybrid(16)
    rig.dispatcher.set_policies({"acme": TenantPolicy(cache_tokens=128)})  # an eighth of the pool
    cached_of_each(rig, [[n] * 24 for n in range(5)])
    assert rig.workers["prefill"].summary.cache_groups["group_1"]["cached"] == 2


@pytest.mark.parametrize("rules", MODELS[:2])
def test_decoding_costs_the_log_a_few_records_for_each_page_whatever_the_window(rules):
    def records(tokens):
        rig = Rig(40, 40, groups=groups_of(rules, window=64))
        rig.submit(range(100), tokens)
        rig.run()
        return len(rig.journal)

    # A page is allocated, opened, released and scrubbed. A state needs no record at all.
    assert records(600) - records(200) <= (4 * 100 + 20 if rules == ["window"] else 0)


@pytest.mark.parametrize("rules", [["all"], *MODELS])
def test_a_request_that_generates_nothing_ends_at_prefill(rules):
    rig = Rig(groups=groups_of(rules))
    key = rig.submit(range(10), 0, sampling=Sampling(score_prompt=True))
    rig.run()
    *progress, output = rig.events[key]
    assert [event.state for event in progress] == [State.QUEUED, State.PREFILLING]
    assert ([score.token for score in output.sample.prompt], output.finish) == (list(range(1, 10)), "length")
    pages = [(seq, fact) for seq, fact in enumerate(rig.journal, 1) if isinstance(fact, PageFact)]
    assert not any(fact.worker % 2 or fact.kind == Kind.SEND for _, fact in pages)
    assert output.evidence >= max(seq for seq, fact in pages if fact.kind in (Kind.READ, Kind.WRITE))
    assert not len(rig.dispatcher)
    rig.assert_spotless()


def test_two_groups_cannot_have_one_name():
    with pytest.raises(ValueError, match="one name"):
        Rig(groups=groups_of(["all"]) * 2)
