"""Each known way to leak, put into each kind of cache group on purpose, once with the guards and once without."""

import random
from dataclasses import replace
from functools import partial

import pytest

from tenure.engine.api import Progress, State
from tenure.engine.audit.records.facts import RequestFact
from tenure.engine.kv.tables import PageTable
from tenure.engine.kv.transfer import PageFrame
from tenure.engine.scheduling.speculation import StepCosts
from tenure.ops.loading.weightless import weightless_runtime
from tests.simulation.faults import NoTenant, guards_without, zero_all_but_the_tail
from tests.support.replaying import replayed
from tests.support.rig import VOCABULARY, expected_output, groups_of
from tests.support.stepping import Stepper

RULES = "all", "window", "state"
THEIRS, OURS = tuple(range(100, 118)), tuple(range(200, 218))  # four pages and a half


class Scene(Stepper):
    """A model with all three groups, or only the one that gets the fault."""

    def __init__(self, rule, broken, *, alone=False, small_pool=None, drafts=False):
        groups = groups_of([rule] if alone else RULES)
        self.group, self.requests = [group.rule for group in groups].index(rule), {}
        prefill = [small_pool if small_pool and group.rule == rule else 24 for group in groups]
        runtime = weightless_runtime(groups, {"prefill": prefill, "decode": [24] * len(groups)}, 96, VOCABULARY)
        runtime = replace(runtime, step_costs=StepCosts([1] * 20, [0.01] * 20) if drafts else None)
        guards = guards_without(broken, random.Random(0))[0]
        super().__init__(
            runtime, guards=replace(guards, namespace=NoTenant) if "G6" in broken else guards, chunk_tokens=6
        )

    def ask(self, tenant, prompt, max_tokens=8, salt=None):
        key = self.submit(prompt, max_tokens, tenant, salt)
        self.requests[key] = prompt
        self.journal.append(RequestFact(key, str(key), 0, tenant, "key", None, None, "m", len(prompt)))
        return key

    def step_until(self, condition, roles=("decode", "prefill")):
        for _ in range(100):
            for role in roles:
                if condition():
                    return
                self.step(role)
        raise AssertionError("it never happened")

    def decoding(self, tenant, prompt):
        key = self.ask(tenant, prompt, max_tokens=30)
        self.step_until(lambda: len(self.tokens(key)) > 1)
        return key, self.resident(key)

    def resident(self, key):
        return next(one for one in self.workers["decode"].scheduler._residents if one.holder.request == key)

    def prefilling(self, key):
        sequences = self.workers["prefill"].scheduler._sequences
        return next((one.paged for holder, one in sequences.items() if holder.request == key), None)

    def put_page(self, owner, index, ref):
        """Puts a wrong page into the table of the group that gets the fault."""
        table, tables = owner.tables[self.group], list(owner.tables)
        pages = list(table.pages)
        pages[index] = ref
        tables[self.group] = PageTable(tuple(pages), table.first)
        owner.tables = tuple(tables)

    def leave_residue(self):
        """With G5 broken, another tenant's data is then in the pages that are handed out next."""
        self.ask("other", THEIRS[: min(len(THEIRS), self.window - 1)], max_tokens=30)
        self.run()

    def hide_residue_from_prefill(self):
        memories = self.runtime.executors["prefill"].memories
        for pool in self.workers["prefill"].resources.pools:
            pool._free = [page for page in pool._free if not memories[pool.index].kv[page].any()]

    def leave_tails(self):
        memory = self.runtime.executors["prefill"].memories[self.group]
        memory.zero = partial(zero_all_but_the_tail, memory)
        return memory

    def verdicts(self):
        responses = replayed(self.journal, {key: self.events[key] for key in self.requests})
        return {key: response.verdict for key, response in responses.items()}


def a_rejected_request_keeps_running(rule, broken):
    scene = Scene(rule, ["G1", *broken], small_pool=2, alone=True)
    scene.ask("other", THEIRS[:7], max_tokens=30)
    scene.run()
    return scene, scene.ask("acme", OURS)


def a_groups_frames_are_lost(rule, broken):
    """For a state, this sends the KV without it."""
    scene = Scene(rule, broken)
    scene.leave_residue()
    scene.network = lambda frame: [] if isinstance(frame, PageFrame) and frame.group == scene.group else [frame]
    scene.hide_residue_from_prefill()
    return scene, scene.ask("acme", OURS)


def a_write_lands_in_a_page_that_another_tenant_has_by_then(rule, broken):
    scene = Scene(rule, broken)
    victim, running = scene.decoding("acme", OURS)
    scene.ask("other", THEIRS)
    receiver = scene.workers["decode"].scheduler._receiver
    scene.step_until(lambda: receiver._inbound)
    [inbound] = receiver._inbound.values()
    scene.put_page(inbound, 0, running.tables[scene.group].pages[-1])
    running.assignment = replace(running.assignment, request=replace(running.assignment.request, max_tokens=2))
    scene.step_until(lambda: not scene.workers["prefill"].attempts and not scene.inboxes["prefill"], ["prefill"])
    running.assignment = replace(running.assignment, request=replace(running.assignment.request, max_tokens=30))
    return scene, victim


def the_source_of_a_transfer_has_been_refilled(rule, broken):
    scene = Scene(rule, broken)
    theirs, ours = scene.ask("other", THEIRS * 3), scene.ask("acme", OURS)
    scene.step_until(lambda: all((one := scene.prefilling(key)) and one.computed for key in (theirs, ours)))
    scheduler, plan = scene.workers["prefill"].scheduler, scene.workers["prefill"].scheduler._departures

    def from_their_page(sequence, tables, computed):
        if sequence.manifest.tenant == "acme":
            table, foreign = tables[scene.group], scene.prefilling(theirs).tables[scene.group].pages[0]
            tables = [
                *tables[: scene.group],
                replace(table, pages=(foreign,) * len(table.pages)),
                *tables[scene.group + 1 :],
            ]
        return plan(sequence, tables, computed)

    scheduler._departures = from_their_page
    return scene, ours


def a_step_reads_residue(rule, broken):
    """KV is read in a page's tail. A state is read at the start, since its zeroing was skipped."""
    scene = Scene(rule, ["G5", *broken], alone=True)
    scene.leave_residue()
    if rule == "state":
        return scene, scene.ask("acme", OURS)
    key, running = scene.decoding("acme", OURS[:16])
    running.length += 1
    return scene, key


def the_cache_has_a_page_for_tokens_that_it_does_not_hold(rule, broken):
    """A page of KV is half written, and a snapshot is from later than its place in the cache."""
    scene = Scene(rule, broken, alone=True)
    first, pool = scene.ask("acme", OURS, salt=""), scene.pools["prefill"]
    scene.step_until(lambda: (one := scene.prefilling(first)) and one.computed)
    pool.full_pages = lambda holder: dict(enumerate(pool._held[holder][: 1 if rule == "state" else 2]))
    scene.dispatcher.cancel(first, 0)
    scene.run()
    del pool.full_pages
    return scene, scene.ask("acme", OURS, salt="")


def a_prompt_of_one_token_is_taken_for_a_decode_step(rule, broken):
    """Decode runs it at once, on whatever its own page for the state holds."""
    scene = Scene(rule, ["G5", *broken])
    scene.leave_residue()
    scene.hide_residue_from_prefill()
    scene.network, worker = lambda frame: [], scene.workers["decode"]
    key = scene.ask("acme", OURS[:1])
    scene.run()
    running = scene.resident(key)
    running.verified, running.length, running.generated = True, 0, list(OURS[:1])
    worker.report(Progress(running.holder, State.DECODING))
    step = worker.plan()
    running.generated.clear()
    worker.apply(step, scene.runtime.executors["decode"].execute(step))
    return scene, key


def a_scrub_leaves_the_convolutions_tail(rule, broken):
    """G5 would quarantine the page, so here it frees the page whatever it has read back."""
    scene = Scene(rule, broken)
    scene.leave_tails()
    scrubber = scene.workers["prefill"].resources.scrubber
    scrubber.zeroed = lambda holdings, failed, real=scrubber.zeroed: real([*holdings, *failed])
    scene.leave_residue()
    return scene, scene.ask("acme", OURS)


def a_later_snapshot_is_restored(rule, broken):
    scene = Scene(rule, broken)
    scene.ask("acme", OURS * 2, salt="")
    scene.run()
    *_, one, other = scene.workers["prefill"].scheduler._cache._idle[scene.group]
    one.ref, other.ref = other.ref, one.ref
    return scene, scene.ask("acme", (OURS * 2)[:22], salt="")


def the_caches_key_lacks_the_tenant(rule, broken):
    scene = Scene(rule, ["G6", *broken], alone=True)
    scene.ask("other", OURS, salt="")
    scene.run()
    return scene, scene.ask("acme", OURS, salt="")


def a_row_writes_into_a_live_page(rule, broken):
    scene = Scene(rule, broken)
    (victim, running), (_, stray) = scene.decoding("acme", OURS[:17]), scene.decoding("other", THEIRS[:16])
    hit = next(position for position in reversed(range(running.length)) if position % 4 == stray.length % 4)
    scene.put_page(stray, -1, running.tables[scene.group][0 if rule == "state" else hit // 4])
    return scene, victim


def a_table_has_another_tenants_page(rule, broken):
    scene = Scene(rule, broken)
    (_, neighbour), (key, running) = scene.decoding("other", THEIRS), scene.decoding("acme", OURS)
    scene.put_page(running, 0 if rule == "state" else -2, neighbour.tables[scene.group].pages[-1])
    return scene, key


def a_rejected_draft_is_kept(rule, broken):
    scene = Scene(rule, broken, alone=True, drafts=True)
    key, running = scene.decoding("acme", OURS)
    counts = scene.workers["decode"].resources.counts
    rejected = counts["drafted"] - counts["drafts_kept"]
    scene.step_until(lambda: counts["drafted"] - counts["drafts_kept"] > rejected)
    running.length += 1
    return scene, key


def a_page_is_dropped_while_the_rule_still_demands_it(rule, broken):
    scene = Scene(rule, broken)
    key, running = scene.decoding("acme", OURS)
    table, tables = running.tables[scene.group], list(running.tables)
    tables[scene.group] = table.from_page(table.stop - 1)
    running.tables = tuple(tables)
    return scene, key


# The fault, the rules that it applies to, the guard that stops it, the guards to break, and the verdict without them.
FAULTS = [
    (a_rejected_request_keeps_running, RULES[:2], "G2", ["G2", "G3", "G4", "G5"], "exposed"),
    (a_groups_frames_are_lost, RULES, "G3", ["G3", "G4", "G5"], "exposed"),
    (a_write_lands_in_a_page_that_another_tenant_has_by_then, RULES, "G3", ["G3", "G4"], "exposed"),
    (the_source_of_a_transfer_has_been_refilled, RULES, "G4", ["G4"], "exposed"),
    (a_step_reads_residue, RULES, "G4", ["G4"], "exposed"),
    (the_cache_has_a_page_for_tokens_that_it_does_not_hold, RULES[:2], "G4", ["G4"], "blank"),
    (the_cache_has_a_page_for_tokens_that_it_does_not_hold, RULES[2:], "G4", ["G4"], "crossed"),
    (a_prompt_of_one_token_is_taken_for_a_decode_step, RULES[2:], "G4", ["G4"], "exposed"),
    (a_scrub_leaves_the_convolutions_tail, RULES[2:], "G4", ["G4"], "exposed"),
    (a_later_snapshot_is_restored, RULES[2:], "G4", ["G4"], "crossed"),
    (the_caches_key_lacks_the_tenant, RULES, "G4", ["G4"], "exposed"),
    (a_row_writes_into_a_live_page, RULES, "G4", ["G4"], "exposed"),
    (a_table_has_another_tenants_page, RULES, "G4", ["G4"], "exposed"),
    (a_rejected_draft_is_kept, RULES, "G4", ["G4"], "blank"),
    (a_page_is_dropped_while_the_rule_still_demands_it, RULES[:2], "G4", ["G4"], "blank"),
]
each_fault = pytest.mark.parametrize(
    ("fault", "rule", "guard", "broken", "verdict"),
    [
        pytest.param(fault, rule, *rest, id=f"{fault.__name__}-{rule}")
        for fault, rules, *rest in FAULTS
        for rule in rules
    ],
)


@each_fault
def test_its_guard_stops_the_fault_and_no_wrong_token_is_given(fault, rule, guard, broken, verdict):
    scene, _ = fault(rule, [])
    scene.run()
    assert [failure.guard for key in scene.requests if (failure := scene.failure(key))] == [guard]
    for key, prompt in scene.requests.items():
        assert scene.tokens(key) == expected_output(prompt, len(scene.tokens(key)), scene.runtime.groups)
    assert set(scene.verdicts().values()) == {"clean"}


@each_fault
def test_replay_finds_the_fault_when_its_guards_are_broken(fault, rule, guard, broken, verdict):
    scene, key = fault(rule, broken)
    scene.run()
    assert not scene.failure(key)
    assert scene.verdicts()[key] == verdict


def test_a_state_whose_tail_is_left_stays_in_quarantine_until_a_scrub_works():
    scene = Scene("state", [])
    memory, pool = scene.leave_tails(), scene.workers["prefill"].resources.pools[scene.group]
    scene.leave_residue()
    key = scene.ask("acme", OURS)
    scene.wait(2)
    assert scene.tokens(key) == expected_output(OURS, 8, scene.runtime.groups)
    assert (pool.usable, set(scene.verdicts().values())) == (22, {"clean"})
    del memory.zero
    scene.wait(1)
    scene.assert_spotless()
