"""Adapters in the workers' pools: loading, eviction, fairness and scrubbing."""

import pytest

from tenure.engine.api import Output, Rejected, Sampling, Submission, TenantPolicy
from tenure.engine.audit.records.facts import Kind
from tests.support.rig import Rig, expected_output

PROMPT = tuple(range(10, 20))


class AdapterRig(Rig):
    def __init__(self, adapter_pages=4, **options):
        super().__init__(prefill_pages=400, decode_pages=2000, adapter_pages=adapter_pages, **options)
        self.asked = {}

    def ask(self, adapter, max_tokens=4, tenant=None, salt=None):
        key = self.submit(PROMPT, max_tokens, tenant or adapter.tenant, salt, adapter=adapter)
        self.asked[key] = max_tokens, self.shelf.get(adapter, b""), adapter.rank if adapter else 0
        return key

    def is_right(self, key):
        count, stored, rank = self.asked[key]
        return self.tokens(key) == expected_output(PROMPT, count, stored=stored, rank=rank)

    def steps(self, count):
        for _ in range(count):
            self.step("decode")
            self.step("prefill")

    def loaded(self, role="decode"):
        """By the memory itself."""
        return int(self.runtime.executors[role].adapter_memory.kv.astype(bool).sum())

    def finish(self):
        self.run()
        assert all(map(self.is_right, self.asked))
        self.empty_cache()
        self.assert_spotless()


def test_rows_of_one_batch_each_get_their_own_adapter_or_none():
    rig = AdapterRig(adapter_pages=12)
    adapters = [rig.shelf.add("a", b"one"), rig.shelf.add("b", b"two", rank=128), rig.shelf.add(None, b"all", rank=17)]
    keys = [rig.ask(adapter, 40, tenant) for adapter, tenant in zip([*adapters, None], "abba", strict=True)]
    rig.steps(15)
    assert all(0 < len(rig.tokens(key)) < 40 for key in keys)
    rig.finish()
    assert len({tuple(rig.tokens(key)) for key in keys}) == 4


def test_equal_bytes_of_two_tenants_are_loaded_apart_and_an_adapter_for_all_once():
    rig = AdapterRig()
    for tenant in "ab":
        rig.ask(rig.shelf.add(tenant, b"same"))
        rig.ask(rig.shelf.add(None, b"same"), tenant=tenant)
        rig.run()
    assert (rig.loaded(), len(rig.reads)) == (3, 6)
    rig.finish()


def test_a_cached_prefix_is_found_only_under_the_adapter_that_computed_it():
    rig, cached = AdapterRig(), []
    old, new = rig.shelf.add("a", b"old"), rig.shelf.add("a", b"new")
    for adapter in (old, None, new, old, None, new):
        key = rig.ask(adapter, tenant="a", salt="")
        rig.run()
        cached.append(rig.cached(key))
    assert cached == [0, 0, 0, 8, 8, 8]
    rig.finish()


def test_admission_refuses_another_tenants_adapter_and_one_that_could_never_fit():
    rig = AdapterRig()
    with pytest.raises(Rejected, match="no such adapter"):
        rig.ask(rig.shelf.add("a", b"one"), tenant="b")
    with pytest.raises(Rejected, match=r"rank 65.*ranks up to 64.*--adapter-pages"):
        rig.ask(rig.shelf.add("a", b"one", rank=65))
    rig.ask(rig.shelf.add("a", b"one", rank=64))
    rig.finish()


def test_a_worker_loads_nothing_for_a_request_that_the_dispatcher_should_have_refused(monkeypatch):
    rig = AdapterRig()
    monkeypatch.setattr(rig.dispatcher._admission, "check_adapter", lambda *_: None)
    key = rig.ask(rig.shelf.add("a", b"one"), tenant="b")
    rig.run()
    assert (rig.failure(key).guard, rig.reads) == ("G2", [])


def test_a_slow_read_holds_up_only_its_own_requests_and_is_not_taken_for_a_dead_sender():
    rig = AdapterRig(patience_seconds=3)
    loaded, slow = rig.shelf.add("a", b"loaded"), rig.shelf.add("a", b"slow")
    rig.ask(loaded)
    rig.run()
    rig.finishes_reads = False
    waiting, others = rig.ask(slow), [rig.ask(loaded), rig.ask(None, tenant="a"), rig.ask(None, tenant="b")]
    for _ in ("decode", "prefill"):
        rig.wait(10)
        assert all(map(rig.is_right, others))
        assert (rig.tokens(waiting), rig.failure(waiting)) == ([], None)
        rig.reads[-1][1]()
    rig.finish()


def test_only_two_adapters_are_read_at_a_time_and_tenants_take_turns():
    rig = AdapterRig(adapter_pages=8)
    rig.finishes_reads = False
    for number, tenant in enumerate("aaaab"):
        rig.ask(rig.shelf.add(tenant, bytes([number])))
        rig.run()
    assert len(rig.reads) == 2
    rig.reads[0][1]()
    rig.step("decode")
    assert [adapter.tenant for adapter, _ in rig.reads] == ["a", "a", "b"]


def test_the_adapter_that_was_used_longest_ago_is_evicted():
    rig = AdapterRig(adapter_pages=2)
    one, two, three = (rig.shelf.add("a", bytes([number])) for number in range(3))
    for adapter in (one, two, one, three, one, two):
        rig.ask(adapter)
        rig.run()
    assert [adapter for adapter, _ in rig.reads[::2]] == [one, two, three, two]
    rig.finish()


def test_many_more_adapters_than_fit_are_all_served():
    rig = AdapterRig()
    for number in range(200):
        rig.ask(rig.shelf.add("abc"[number % 3], bytes([number]), rank=[16, 64, 8, 33][number % 4]), 1 + number % 7)
    rig.finish()


def test_a_tenant_that_fills_the_pool_makes_way_for_another():
    rig = AdapterRig()
    for number in range(8):
        rig.ask(rig.shelf.add("hog", bytes([number])), 200)
    rig.steps(20)
    key = rig.ask(rig.shelf.add("light", b"light", rank=32))
    rig.steps(20)
    assert rig.is_right(key)
    rig.finish()


@pytest.mark.parametrize("tenant", ["a", "new"])
def test_adapters_that_are_never_idle_do_not_starve_one_that_needs_the_whole_pool(tenant):
    rig = AdapterRig(adapter_pages=2)
    busy, large = [rig.shelf.add(name, b"busy") for name in "ab"], rig.shelf.add(tenant, b"large", rank=32)
    for turn in range(25):
        for adapter in busy:
            rig.ask(adapter, 12)
        if turn == 5:
            key = rig.ask(large)
        rig.steps(3)
    assert rig.is_right(key)
    rig.finish()


@pytest.mark.parametrize(("stored", "code"), [(None, "adapter_removed"), (b"altered", "adapter_unavailable")])
def test_an_adapter_that_is_gone_or_damaged_fails_only_its_own_requests(stored, code):
    rig = AdapterRig()
    bad = rig.shelf.add("a", b"bad", rank=32)
    del rig.shelf[bad]
    rig.shelf |= {bad: stored} if stored else {}
    failing = [rig.submit(PROMPT, tenant="a", adapter=bad) for _ in range(2)]
    rig.ask(rig.shelf.add("a", b"good"))
    rig.run()
    assert [(rig.failure(key).code, rig.failure(key).guard) for key in failing] == [(code, None)] * 2
    rig.ask(rig.shelf.add("a", b"bad", rank=32))
    rig.finish()


@pytest.mark.parametrize("steps", range(12))
def test_an_abort_in_any_state_loses_no_page(steps):
    rig = AdapterRig(adapter_pages=2)
    adapters = rig.shelf.add("a", b"one", rank=32), rig.shelf.add("b", b"two")
    keys = [rig.submit(PROMPT, 5, adapter.tenant, adapter=adapter) for adapter in adapters]
    rig.steps(steps)
    for key in keys:
        rig.dispatcher.cancel(key, 0)
    rig.ask(adapters[0])
    rig.finish()


@pytest.mark.parametrize("cause", ["removal", "suspension"])
def test_an_adapter_that_is_forgotten_is_scrubbed_once_its_streams_have_ended(cause):
    rig = AdapterRig()
    gone = rig.shelf.add("a", b"gone", rank=32)
    key, _ = rig.ask(gone, 30), rig.ask(rig.shelf.add("b", b"kept"))
    rig.steps(15)
    if cause == "removal":
        rig.dispatcher.forget_adapters([gone])
    else:
        rig.dispatcher.set_policies({"a": TenantPolicy(is_suspended=True)})
    rig.steps(2)
    assert (rig.loaded("prefill"), rig.loaded("decode"), rig.is_right(key)) == (1, 3, False)
    rig.run()
    assert (rig.loaded("prefill"), rig.loaded("decode"), rig.is_right(key)) == (1, 1, True)
    rig.wait(901)
    rig.assert_spotless()


def test_no_adapter_is_scrubbed_or_refilled_under_a_step_that_was_planned_ahead():
    rig = AdapterRig(adapter_pages=1)
    key = rig.submit(PROMPT, 30, "a", adapter=rig.shelf.add("a", b"one"))
    rig.steps(10)
    worker, executor = rig.workers["decode"], rig.runtime.executors["decode"]
    running = worker.plan()
    rig.dispatcher.cancel(key, 0)
    rig.ask(rig.shelf.add("b", b"two"))
    following, pool = worker.plan_ahead(running), 1 + (127 << 24)
    assert (len(running.runs), bool(following), rig.journal.pages(Kind.UNSHARE, pool)) == (1, False, [])
    worker.apply(running, executor.execute(running))
    assert len(rig.journal.pages(Kind.UNSHARE, pool)) == 1
    rig.finish()


@pytest.mark.parametrize(("is_stored", "result"), [(True, "matched"), (False, "skipped")])
def test_a_recheck_loads_its_adapter_again_and_is_skipped_if_that_is_gone(is_stored, result):
    rig, outcomes = AdapterRig(), []
    adapter = rig.shelf.add("a", b"one")

    def notify(event):
        if isinstance(event, Output) and not is_stored:
            rig.shelf.clear()

    rig.dispatcher.submit([Submission(99, "a", PROMPT, 8, Sampling(), adapter=adapter)], notify, outcomes.append)
    rig.steps(6)
    rig.dispatcher.purge()
    rig.wait(2)
    assert ([outcome.result for outcome in outcomes], len(rig.reads)) == ([result], 3)
    rig.finish()
