"""The offload tiers in the engine's core, on the weightless model, with stores that work when they are told to."""

from collections import Counter

import pytest

from tenure.engine.api import Output, Sampling, Submission, TenantPolicy
from tenure.engine.audit.records.facts import Kind, PageFact
from tenure.engine.kv import prefix_cache
from tenure.engine.offload import loader
from tenure.engine.offload import tier as tier_module
from tenure.engine.offload.tier import Tier
from tenure.engine.scheduling.recomputing import Recomputer
from tests.support.rig import Rig, expected_output, groups_of
from tests.support.stepping import SteppedStore

PAGE_BYTES = 16


def chat(number, length=18):
    """Four full pages and a half. The pool holds one such prompt."""
    return tuple(range(100 * number, 100 * number + length))


class Tiered(Rig):
    def __init__(self, rules=("all",), prefill_pages=5, tiers=None, cache_seconds=300, **pages):
        self.tiers = tiers or {name: Tier(name, count * PAGE_BYTES, SteppedStore()) for name, count in pages.items()}
        options = {"tiers": list(self.tiers.values()), "cache_seconds": cache_seconds}
        super().__init__(prefill_pages, 40, groups=groups_of(rules), **options)

    def hit(self, prompt, tenant="acme", salt=""):
        key = self.submit(prompt, 1, tenant, salt)
        self.run()
        return self.hit_of(key, prompt)

    def hit_of(self, key, prompt):
        assert self.tokens(key) == expected_output(prompt, 1, self.runtime.groups)
        return self.cached(key)

    def push_out(self):
        assert self.hit(chat(99, 19), salt=None) == 0

    def held(self, name):
        return Counter(stored.frame.manifest.tenant for stored in self.tiers[name].store.files.values())

    def results(self, name):
        return self.workers["prefill"].summary.tiers[name].pages

    def hang(self, name):
        self.stores.remove(self.tiers[name].store)

    def recover(self, name):
        self.stores.append(self.tiers[name].store)
        self.run()

    def unscrubbed(self):
        return set(self.journal.pages(Kind.ALLOCATE)) - set(self.journal.pages(Kind.SCRUB))


@pytest.mark.parametrize("rules", [["all"], ["window"], ["all", "window", "state"]])
@pytest.mark.parametrize("pages", [{"host": 200}, {"disk": 200}, {"host": 6, "disk": 200}])
def test_conversations_come_back_with_the_bits_of_a_cold_run(rules, pages):
    rig, plain = Tiered(rules, **pages), Tiered(rules)
    for engine, cached in ((rig, 16), (plain, 0)):
        assert [engine.hit(chat(number)) for number in range(9)] == [0] * 9
        assert [engine.hit(chat(number, 19)) for number in range(9)] == [cached] * 9
    assert all(rig.results(name)["stored"] for name in pages)
    rig.empty_cache()
    rig.assert_spotless()


def test_only_the_same_tenant_and_salt_find_an_offloaded_prefix():
    rig = Tiered(host=40)
    rig.hit(chat(1))
    assert [rig.hit(chat(1), "other"), rig.hit(chat(1), salt="user"), rig.hit(chat(1))] == [0, 0, 16]


def test_a_history_is_copied_out_once_and_its_trip_takes_few_records():
    rig = Tiered(prefill_pages=30, disk=200)
    for _ in range(3):
        rig.hit(chat(1, 118))
        rig.hit(chat(3, 118))
    assert (rig.results("disk")["stored"], rig.results("disk")["loaded"]) == (2 * 29, 4 * 29)
    in_tier = [fact for fact in rig.journal if type(fact) is PageFact and fact.worker > 1]
    assert len(in_tier) == 2 * 2 + 4 * 3


def test_a_tenant_may_use_idle_room_but_pushes_out_nobody_who_is_within_their_share():
    rig = Tiered(host=16)
    for number in range(8):
        rig.hit(chat(number), "heavy")
    assert rig.held("host") == {"heavy": 16}
    for number in range(2):
        rig.hit(chat(number), "light")
    for number in range(10, 30):
        rig.hit(chat(number), "heavy")
    assert rig.held("host") == {"heavy": 8, "light": 8}
    assert rig.hit(chat(0), "light") == 16


def test_a_disk_that_fills_before_its_tier_is_shared_fairly_and_is_still_tried_when_it_has_no_room():
    rig = Tiered(disk=400)
    store = rig.tiers["disk"].store
    store.capacity = 16 * PAGE_BYTES
    for tenant, number in [*(("heavy", number) for number in range(8)), ("light", 0), ("light", 1)]:
        rig.hit(chat(number), tenant)
    rig.push_out()
    assert rig.held("disk") == {"heavy": 8, "light": 8}
    store.capacity = -1
    rig.hit(chat(20))
    rig.push_out()
    assert rig.held("disk")["acme"] == 1


@pytest.mark.parametrize(("is_crowded", "gives_way"), [(False, False), (True, True)])
def test_a_recheck_does_not_give_way_while_the_cache_can_make_room_over_several_steps(
    monkeypatch, is_crowded, gives_way
):
    calls = []
    monkeypatch.setattr(prefix_cache, "_MOST_OFFLOADED_BYTES", PAGE_BYTES)
    monkeypatch.setattr(Recomputer, "give_way", lambda recomputer: calls.append(recomputer))
    rig = Tiered(host=40)
    rig.hit(chat(1))
    if is_crowded:
        rig.submit(chat(3), 1)
    assert (rig.hit(chat(2)), bool(calls)) == (0, gives_way)


def test_shares_follow_the_tenants_weights():
    rig = Tiered(host=16)
    rig.dispatcher.set_policies({"large": TenantPolicy(weight=3)})
    for number in range(20):
        rig.hit(chat(number), "large" if number % 2 else "small")
    assert rig.held("host") == {"large": 12, "small": 4}


def test_models_share_one_size():
    one = Tiered(host=8)
    other = Tiered(tiers=one.tiers)
    other.workers["prefill"].resources.tiers[0].pools[0].number += 2  # as a second model's are numbered
    for number in range(3):
        one.hit(chat(number))
    for number in range(2):
        other.hit(chat(number))
    assert [rig.workers["prefill"].summary.tiers["host"].used_bytes for rig in (one, other)] == [4 * PAGE_BYTES] * 2
    assert one.held("host") == {"acme": 8}


def test_a_quota_counts_the_pool_and_the_tiers_together():
    rig = Tiered(host=4, disk=40)
    rig.dispatcher.set_policies({"acme": TenantPolicy(cache_tokens=48)})
    for number in range(6):
        rig.hit(chat(number))
    assert (rig.held("host"), rig.held("disk")) == ({"acme": 4}, {"acme": 4})
    assert [rig.hit(chat(number)) for number in (3, 4, 5, 2)] == [16, 16, 16, 0]


ENDS = {
    "quota of zero": lambda rig: rig.dispatcher.set_policies({"acme": TenantPolicy(cache_tokens=0)}),
    "purge": lambda rig: rig.dispatcher.purge(),
    "time limit": lambda rig: rig.wait(4),
}


@pytest.mark.parametrize("end", ENDS)
def test_each_way_to_empty_the_cache_reaches_pages_on_their_way_and_logs_no_scrub_early(end):
    rig = Tiered(host=4, disk=40, cache_seconds=3)
    for number in range(3):
        rig.hit(chat(number))
    rig.hang("disk")
    rig.hit(chat(3))
    assert rig.tiers["disk"].unwritten
    ENDS[end](rig)
    rig.run()
    assert (rig.held("host"), len(rig.unscrubbed())) == ({}, 8)
    rig.recover("disk")
    rig.assert_spotless()


def test_a_page_keeps_its_age_when_it_is_offloaded():
    rig = Tiered(host=40, cache_seconds=3)
    rig.hit(chat(1))
    rig.wait(3)
    rig.push_out()
    assert rig.held("host") == {"acme": 4}
    rig.wait(1)
    assert rig.held("host") == {}


def test_a_missing_page_shortens_the_hit():
    rig = Tiered(disk=40)
    rig.hit(chat(1))
    rig.push_out()
    files = rig.tiers["disk"].store.files
    del files[next(place for place, stored in files.items() if stored.frame.position == 8)]
    assert (rig.hit(chat(1)), rig.results("disk")["damaged"]) == (8, 1)


def test_a_hung_disk_delays_one_prompt_briefly_and_takes_nothing_from_the_pool():
    rig = Tiered(disk=40)
    for number in range(3):
        rig.hit(chat(number))
    rig.hang("disk")
    key = rig.submit(chat(0), 1, salt="")
    rig.wait(4)
    assert (rig.hit_of(key, chat(0)), rig.results("disk")["timed_out"]) == (0, 4)
    rig.wait(30)
    assert rig.hit(chat(1)) == 0
    rig.push_out()
    assert rig.pools["prefill"].free == 5
    rig.recover("disk")
    rig.wait(1)
    assert rig.hit(chat(0)) == 16


def test_what_waits_for_a_disk_is_bounded(monkeypatch):
    monkeypatch.setattr(tier_module, "_MOST_UNWRITTEN_BYTES", 6 * PAGE_BYTES)
    rig = Tiered(disk=400)
    rig.hang("disk")
    for number in range(5):
        rig.hit(chat(number))
    assert (rig.tiers["disk"].unwritten, rig.results("disk")["no_room"]) == (6 * PAGE_BYTES, 10)
    rig.recover("disk")
    assert rig.hit(chat(1)) == 8


def test_a_long_load_does_not_hold_up_another_tenants(monkeypatch):
    monkeypatch.setattr(loader, "_MOST_READ_BYTES", 2 * PAGE_BYTES)
    rig = Tiered(prefill_pages=35, disk=400)
    rig.hit(chat(1, 118), "heavy")
    rig.hit(chat(3), "light")
    rig.hit(chat(4, 139), salt=None)
    long, short = rig.submit(chat(1, 118), 1, "heavy", ""), rig.submit(chat(3), 1, "light", "")
    rig.run()
    assert (rig.hit_of(long, chat(1, 118)), rig.hit_of(short, chat(3))) == (116, 16)
    sharers = [fact.request for fact in rig.journal if type(fact) is PageFact and fact.kind == Kind.SHARE]
    assert sharers[-10:] == [long] * 10


def test_a_page_that_cannot_be_erased_is_quarantined_until_it_can():
    rig = Tiered(disk=40)
    rig.hit(chat(1))
    rig.push_out()
    rig.tiers["disk"].store.can_erase = False
    rig.empty_cache()
    rig.wait(2)
    assert set(rig.journal.pages(Kind.QUARANTINE)) == rig.unscrubbed() != set()
    rig.tiers["disk"].store.can_erase = True
    rig.wait(1)
    rig.assert_spotless()


def test_the_choices_of_one_request_load_its_prefix_once():
    rig = Tiered(prefill_pages=15, host=40)
    rig.hit(chat(1))
    rig.hit(chat(2, 59), salt=None)
    choices = [Submission(77, "acme", chat(1), 1, Sampling(), "", sequence=n, choice=n) for n in range(3)]
    rig.dispatcher.submit(choices, rig.events[77].append)
    rig.run()
    assert sum(isinstance(event, Output) for event in rig.events[77]) == 3
    assert (rig.cached(77), rig.results("host")["loaded"]) == (3 * 16, 4)
