"""Each way in which an offloaded page has come back to the wrong owner, once with the guards and once without."""

import random
from dataclasses import replace

import pytest

from tenure.engine.audit.records.facts import Kind, OutcomeFact, PageFact, Record
from tenure.engine.audit.replay.provenance import Provenance
from tenure.engine.audit.replay.state import ReplayState
from tenure.engine.offload.tier import Tier
from tenure.ops.loading.weightless import weightless_runtime
from tests.simulation.faults import NoTenant, guards_without
from tests.simulation.test_each_fault import OURS, RULES, THEIRS, Scene
from tests.support.rig import VOCABULARY, expected_output, groups_of
from tests.support.stepping import SteppedStore, Stepper


class OffloadScene(Scene):
    """A model of one cache group, whose prefill pool holds one prompt."""

    def __init__(self, rule, broken):
        groups, self.group, self.requests = groups_of([rule]), 0, {}
        pages = {"prefill": [3 if rule == "state" else 5], "decode": [24]}
        guards = guards_without(broken, random.Random(0))[0]
        self.disk = SteppedStore()
        Stepper.__init__(
            self,
            weightless_runtime(groups, pages, 20, VOCABULARY),
            guards=replace(guards, namespace=NoTenant) if "G6" in broken else guards,
            tiers=[Tier("disk", 10_000, self.disk)],
        )

    def offload(self, tenant, prompt):
        key = self.ask(tenant, prompt, max_tokens=1, salt="")
        self.run()
        for number in range(3):
            self.ask("filler", (number + 1,) * 18, max_tokens=1, salt="")
            self.run()
        return key

    def files_of(self, tenant):
        return {one.frame.position: one for one in self.disk.files.values() if one.frame.manifest.tenant == tenant}

    @property
    def damaged(self):
        return self.workers["prefill"].summary.tiers["disk"].pages["damaged"]


def the_tiers_key_lacks_the_tenant(rule, broken):
    scene = OffloadScene(rule, ["G6", *broken])
    scene.offload("other", OURS)
    return scene, scene.ask("acme", OURS, 1, salt="")


def a_file_is_swapped_with_another_tenants(rule, broken):
    scene = OffloadScene(rule, broken)
    scene.offload("acme", OURS)
    scene.offload("other", THEIRS)
    scene.disk.meddle = lambda stored: scene.files_of("other")[stored.frame.position]
    return scene, scene.ask("acme", OURS, 1, salt="")


def a_file_is_swapped_with_another_conversations(rule, broken):
    scene = OffloadScene(rule, broken)
    scene.offload("acme", THEIRS)
    theirs = scene.files_of("acme")
    scene.offload("acme", OURS)
    scene.disk.meddle = lambda stored: theirs[stored.frame.position]
    return scene, scene.ask("acme", OURS, 1, salt="")


def a_file_is_cut(rule, broken):
    scene = OffloadScene(rule, broken)
    scene.offload("acme", OURS)
    scene.disk.meddle = lambda one: one._replace(frame=replace(one.frame, slots=1, payload=one.frame.payload[:4]))
    return scene, scene.ask("acme", OURS, 1, salt="")


def an_old_file_is_brought_back(rule, broken):
    """The log has that page as scrubbed, so it can no longer say whose data the file held."""
    scene = OffloadScene(rule, broken)
    scene.offload("other", THEIRS)
    old = scene.files_of("other")
    scene.empty_cache()
    scene.offload("acme", OURS)
    scene.disk.meddle = lambda stored: old[stored.frame.position]
    return scene, scene.ask("acme", OURS, 1, salt="")


def a_load_goes_on_after_an_abort(rule, broken):
    """By the time the disk answers, another tenant is half way through a prompt in the same pages."""
    scene = OffloadScene(rule, broken)
    scene.offload("other", THEIRS)
    scene.stores.remove(scene.disk)
    aborted, loader = scene.ask("other", THEIRS, 1, salt=""), scene.workers["prefill"].scheduler._offloader.loader
    scene.run()
    assert list(loader)
    loader.cancel = lambda holder: None
    scene.dispatcher.cancel(aborted, 0)
    scene.run()
    del loader.cancel
    scheduler = scene.workers["prefill"].scheduler
    scheduler._chunk = replace(scheduler._chunk, tokens=lambda: 17)
    victim = scene.ask("acme", OURS, 1, salt="")
    scene.step_until(lambda: (one := scene.prefilling(victim)) and one.computed >= 16)
    scene.stores.append(scene.disk)
    scene.disk.work()
    return scene, victim


# The fault, the rules that it applies to, the guards to break, and the verdict without them.
FAULTS = [
    (the_tiers_key_lacks_the_tenant, RULES, ["G3"], "exposed"),
    (a_file_is_swapped_with_another_tenants, RULES, ["G3"], "exposed"),
    (a_file_is_swapped_with_another_conversations, RULES, ["G3"], "crossed"),
    (a_file_is_cut, RULES[:2], ["G3"], "blank"),
    (an_old_file_is_brought_back, RULES, ["G3"], "unknown"),
    (a_load_goes_on_after_an_abort, RULES, ["G3", "G4"], "exposed"),
]
each_fault = pytest.mark.parametrize(
    ("fault", "rule", "broken", "verdict"),
    [pytest.param(one, rule, *rest, id=f"{one.__name__}-{rule}") for one, rules, *rest in FAULTS for rule in rules],
)


@each_fault
def test_its_guard_makes_the_fault_a_miss(fault, rule, broken, verdict):
    scene, key = fault(rule, [])
    scene.run()
    assert (scene.tokens(key), scene.cached(key)) == (expected_output(OURS, 1, scene.runtime.groups), 0)
    assert bool(scene.damaged) == (fault is not a_load_goes_on_after_an_abort)
    assert set(scene.verdicts().values()) == {"clean"}
    scene.empty_cache()
    scene.assert_spotless()


@each_fault
def test_replay_finds_the_fault_when_its_guard_is_broken(fault, rule, broken, verdict):
    scene, key = fault(rule, broken)
    scene.run()
    assert not scene.failure(key)
    assert scene.verdicts()[key] == verdict


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("is_tainted", "verdict"), [(False, "clean"), (True, "exposed")])
def test_taint_survives_two_trips_to_disk_and_back(rule, is_tainted, verdict):
    scene = OffloadScene(rule, ["G3"])
    scene.offload("other", THEIRS)
    scene.offload("acme", OURS[:9])
    theirs = scene.files_of("other")
    if is_tainted:
        scene.disk.meddle = lambda stored: next(iter(theirs.values()))
    scene.offload("acme", OURS)
    scene.disk.meddle = lambda stored: stored
    readers = [scene.offload("acme", OURS), scene.ask("acme", OURS, 1, salt="")]
    scene.run()
    readers.append(scene.ask("acme", OURS, 1, salt=""))  # this one shares what the last has brought back
    scene.run()
    assert [(scene.cached(key), scene.verdicts()[key]) for key in readers] == [(16, verdict)] * 3


def test_replay_finds_a_page_that_was_offloaded_only_after_another_request_had_refilled_it():
    scene = OffloadScene("all", [])
    scene.ask("acme", OURS, 1, salt="")
    scene.run()
    offloader = scene.workers["prefill"].scheduler._offloader
    offloader.plan_departures = offloader.apply = lambda given: None
    scene.ask("acme", THEIRS, 1, salt="")
    scene.run()
    del offloader.plan_departures, offloader.apply
    scene.run()
    key = scene.ask("acme", OURS, 1, salt="")
    scene.run()
    assert (scene.cached(key), scene.verdicts()[key]) == (16, "crossed")


def test_a_half_written_page_in_the_cache_is_not_made_whole_by_a_trip():
    scene = OffloadScene("all", [])
    scene.ask("acme", OURS, 1, salt="")
    scene.run()
    scene.pools["prefill"].pages[2].written = 2
    scene.offload("other", THEIRS)
    key = scene.ask("acme", OURS, 1, salt="")
    scene.run()
    assert scene.cached(key) == 8


def test_moving_a_finished_requests_pages_gives_it_no_new_finding_and_leaves_nothing_in_replay():
    scene = OffloadScene("all", [])
    key = scene.ask("acme", OURS, 1, salt="")
    scene.run()
    ended = scene.journal.append(OutcomeFact(key, "completed", None, 1, 0))
    scene.offload("other", THEIRS)
    scene.empty_cache()
    records, replay = (
        [Record(seq, 0, fact) for seq, fact in enumerate(scene.journal, 1)],
        Provenance(ReplayState(), str),
    )
    replay.apply(1, records[:ended])
    assert [(request, found.verdict) for request, found in replay.take_findings()] == [(key, "clean")]
    replay.apply(1, records[ended:])
    assert any(type(f) is PageFact and (f.kind, f.request) == (Kind.SEND, key) for f in scene.journal[ended:])
    assert key not in [*dict(replay.take_findings()), *replay.state.responses]
    assert not replay.state.offloads
    assert not any(pool.runs for pool in replay.state.pools.values())


def test_replay_keeps_one_entry_for_all_the_pages_of_an_offloaded_prompt():
    scene, replay = OffloadScene("all", []), Provenance(ReplayState(), str)
    scene.offload("acme", OURS)
    replay.apply(1, [Record(seq, 0, fact) for seq, fact in enumerate(scene.journal, 1)])
    [tier] = [pool for pool in replay.state.pools.values() if pool.is_tier]
    assert [(run.page, run.stop) for run in tier.runs] == [(0, 4), (4, 8), (8, 12)]
    assert tier.content == tier.allocated_to == tier.unscrubbed == {}
