"""Each known way for an adapter to leak, put in on purpose, once with the guards and once without."""

import random
from dataclasses import replace

import pytest

from tenure.engine.api import Rejected
from tenure.engine.audit.records.facts import RequestFact, note
from tenure.engine.audit.records.notes import AdapterRequested
from tenure.ops.drill.broken import OneAdapterName
from tests.simulation.adapters import forget_its_use
from tests.simulation.faults import NoAdapter, guards_without
from tests.support.replaying import replayed
from tests.support.rig import Rig, expected_output

PROMPT = tuple(range(200, 218))


class AdapterScene(Rig):
    def __init__(self, broken, namespace=None):
        guards = guards_without([name for name in broken if name != "G6"], random.Random(0))[0]
        guards = replace(guards, namespace=namespace) if namespace else guards
        super().__init__(prefill_pages=40, decode_pages=60, adapter_pages=6, guards=guards)
        self.requests, self.refusals = {}, []
        self.ours, self.other = self.shelf.add("acme", b"ours", rank=32), self.shelf.add("acme", b"other", rank=32)
        self.theirs = self.shelf.add("rival", b"theirs", rank=32)
        self.pages = self.workers["decode"].resources.adapter_pages

    def ask(self, tenant, adapter, salt=None):
        try:
            key = self.submit(PROMPT, 20, tenant, salt, adapter=adapter)
        except Rejected:
            self.refusals.append("G2")
            return None
        self.requests[key] = adapter
        self.journal.append(RequestFact(key, str(key), 0, tenant, "key", None, None, "m", len(PROMPT)))
        if adapter:
            self.journal.append(note(AdapterRequested(adapter.digest, adapter.pseudonym), key))
        return key

    def decoding(self, tenant, adapter):
        key = self.ask(tenant, adapter)
        while len(self.tokens(key)) < 2:
            self.step("decode")
            self.step("prefill")
        return self.events[key][-1].holder

    def is_right(self, key):
        adapter = self.requests[key]
        own = (self.shelf[adapter], adapter.rank) if adapter else ()
        return self.tokens(key) == expected_output(PROMPT, len(self.tokens(key)), None, *own)

    def findings(self):
        return replayed(self.journal, {key: self.events[key] for key in self.requests})


def one_after_another(broken, first, second):
    scene = AdapterScene(broken, NoAdapter if "G6" in broken else None)
    scene.ask("acme", first and getattr(scene, first), salt="")
    scene.run()
    return scene, scene.ask("acme", second and getattr(scene, second), salt="")


def the_same_prompt_comes_without_an_adapter_and_then_with_one(broken):
    return one_after_another(broken, None, "ours")


def the_same_prompt_comes_with_an_adapter_and_then_without(broken):
    return one_after_another(broken, "ours", None)


def an_adapter_is_replaced_under_its_name(broken):
    return one_after_another(broken, "other", "ours")


def a_name_is_looked_up_in_another_tenant(broken):
    scene = AdapterScene(broken)
    return scene, scene.ask("acme", scene.theirs)


def a_worker_finds_a_loaded_adapter_by_a_name_that_two_tenants_use(broken):
    scene = AdapterScene(broken, OneAdapterName)
    scene.ask("rival", scene.theirs)
    scene.run()
    return scene, scene.ask("acme", scene.ours)


def a_place_is_evicted_under_a_running_sequence(broken):
    scene = AdapterScene(broken)
    holder = scene.decoding("acme", scene.ours)
    forget_its_use(scene.workers["decode"], holder)
    return scene, holder.request


def a_place_is_evicted_and_refilled_under_a_running_sequence(broken):
    scene, key = a_place_is_evicted_under_a_running_sequence(broken)
    scene.step("decode")
    scene.ask("rival", scene.theirs)
    return scene, key


def a_row_takes_its_neighbours_adapter(broken, tenant="rival"):
    scene = AdapterScene(broken)
    neighbour = scene.decoding(tenant, {"rival": scene.theirs, "acme": scene.other}[tenant])
    holder = scene.decoding("acme", scene.ours)
    scene.pages[holder] = scene.pages[neighbour]
    return scene, holder.request


def a_row_takes_another_of_its_own_tenants_adapters(broken):
    return a_row_takes_its_neighbours_adapter(broken, "acme")


def with_pages(broken, change):
    scene = AdapterScene(broken)
    holder = scene.decoding("acme", scene.ours)
    scene.pages[holder] = change(scene.pages[holder])
    return scene, holder.request


def a_row_has_only_the_first_page_of_its_adapter(broken):
    return with_pages(broken, lambda pages: pages[:1])


def a_row_has_its_adapters_pages_out_of_order(broken):
    return with_pages(broken, lambda pages: pages[::-1])


def a_row_loses_its_adapter(broken):
    return with_pages(broken, lambda pages: ())


def prefill_never_hears_of_the_adapter(broken):
    scene = AdapterScene(broken)
    worker = scene.workers["prefill"]
    take = worker._take

    def without_adapter(dispatcher, assignment, destination):
        take(dispatcher, replace(assignment, request=replace(assignment.request, adapter=None)), destination)

    worker._take = without_adapter
    return scene, scene.ask("acme", scene.ours)


# The fault, the guard that trips, the guards to break, the verdict without them, and whose adapter is then a source.
FAULTS = [
    (the_same_prompt_comes_without_an_adapter_and_then_with_one, None, ["G6"], "crossed", None),
    (the_same_prompt_comes_with_an_adapter_and_then_without, None, ["G6"], "crossed", None),
    (an_adapter_is_replaced_under_its_name, None, ["G6"], "crossed", None),
    (a_name_is_looked_up_in_another_tenant, "G2", ["G2", "G4"], "exposed", "rival"),
    (a_worker_finds_a_loaded_adapter_by_a_name_that_two_tenants_use, "G4", ["G4"], "exposed", "rival"),
    (a_place_is_evicted_under_a_running_sequence, "G4", ["G4"], "blank", None),
    (a_place_is_evicted_and_refilled_under_a_running_sequence, "G4", ["G4"], "exposed", "rival"),
    (a_row_takes_its_neighbours_adapter, "G4", ["G4"], "exposed", "rival"),
    (a_row_takes_another_of_its_own_tenants_adapters, "G4", ["G4"], "crossed", "acme"),
    (a_row_has_only_the_first_page_of_its_adapter, "G4", ["G4"], "blank", None),
    (a_row_has_its_adapters_pages_out_of_order, "G4", ["G4"], "blank", None),
    (a_row_loses_its_adapter, "G4", ["G4"], "blank", None),
    (prefill_never_hears_of_the_adapter, "G3", ["G3"], "blank", None),
]
each_fault = pytest.mark.parametrize(
    ("fault", "guard", "broken", "verdict", "owner"), [pytest.param(*row, id=row[0].__name__) for row in FAULTS]
)


@each_fault
def test_its_guard_stops_the_fault_and_no_wrong_token_is_given(fault, guard, broken, verdict, owner):
    scene, _ = fault([])
    scene.run()
    tripped = [failure.guard for key in scene.requests if (failure := scene.failure(key))]
    assert tripped + scene.refusals == ([guard] if guard else [])
    assert all(map(scene.is_right, scene.requests))
    delivered = {key: response.verdict for key, response in scene.findings().items() if scene.tokens(key)}
    assert set(delivered.values()) <= {"clean"}


@each_fault
def test_replay_finds_the_fault_when_its_guards_are_broken(fault, guard, broken, verdict, owner):
    scene, key = fault(broken)
    scene.run()
    findings = scene.findings()
    assert not scene.failure(key)
    assert {request: one.verdict for request, one in findings.items() if one.verdict != "clean"} == {key: verdict}
    assert [one.owner for one in findings[key].exposures.values() if one.adapter] == ([owner] if owner else [])


def test_checked_access_alone_stops_another_tenants_adapter():
    scene, key = a_name_is_looked_up_in_another_tenant(["G2"])
    scene.run()
    assert (scene.failure(key).guard, scene.tokens(key)) == ("G4", [])


def test_an_adapters_taint_stays_in_the_cache_after_the_adapter_has_gone():
    scene = AdapterScene(["G4"], OneAdapterName)
    scene.ask("rival", scene.theirs)
    scene.run()
    scene.ask("acme", scene.ours, salt="")
    scene.run()
    scene.dispatcher.forget_adapters([scene.theirs])
    key = scene.ask("acme", scene.ours, salt="")
    scene.run()
    [exposure] = (response := scene.findings()[key]).exposures.values()
    assert (response.verdict, exposure.owner, exposure.direct, scene.cached(key)) == ("exposed", "rival", False, 16)
