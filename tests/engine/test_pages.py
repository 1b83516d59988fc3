"""The ledger, G4 and G5."""

import copy
import heapq
import itertools
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from tenure.engine.api import Holder
from tenure.engine.execution.step import Run
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.pages import LedgerError, PagePool
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.slot_recorder import SlotRecorder
from tenure.engine.kv.tables import Holding, PageRef, PageTable
from tests.support.counting import lines_run
from tests.support.rig import groups_of
from tests.support.stepping import ListJournal

OURS, THEIRS = Holder(1, 0, 0), Holder(2, 0, 0)
A, B, C, FOREIGN = PageRef(0, 1), PageRef(1, 1), PageRef(2, 1), PageRef(3, 2)


def new_pool(pages):
    [group] = groups_of(["all"])
    return PagePool(group, 0, pages, SlotRecorder(ListJournal(), group, index=0, pool=0), itertools.count(1))


def check(pool, run):
    AccessChecker().check(Pools([pool], ListJournal(), 0), run)


@pytest.fixture
def pool():
    """We hold three pages of four slots, with ten slots written. They hold one, full."""
    pool = new_pool(5)
    pool.mark_written(pool.extend(OURS, "acme", PageTable(), 3), 0, 10)
    pool.mark_written(pool.extend(THEIRS, "other", PageTable(), 1), 0, 4)
    return pool


@pytest.mark.parametrize(
    ("holder", "table", "start", "count", "problem"),
    [
        (OURS, (FOREIGN, B, C), 10, 1, "page 3, generation 2, is not"),
        (OURS, (A, B, PageRef(4, 0)), 8, 1, "page 4, generation 0, is not"),
        (OURS, (A, B, PageRef(-3, 1)), 10, 1, "page -3"),
        (OURS, (A, B, PageRef(2, 0)), 10, 1, "generation 0, is not"),
        (Holder(1, 0, 1), (A, B, C), 10, 1, "is not this request's"),
        (OURS, (B, A, C), 10, 1, "is number 1 of its table"),
        (OURS, (A, A, C), 10, 1, "is number 0 of its table"),
        (OURS, (A, B, C), 11, 1, "has 2 written slots, and the step needs 3"),
        (OURS, (A, B, C), 9, 1, "has 2 written slots, and the step needs 1"),
        (OURS, (A, B, C), 10, 3, "position 12 with a table of 3"),
    ],
)
def test_a_step_that_strays_trips_g4(pool, holder, table, start, count, problem):
    check(pool, Run(OURS, "acme", (PageTable((A, B, C)),), 10, [0, 0], None))
    with pytest.raises(GuardTripped, match=problem):
        check(pool, Run(holder, "acme", (PageTable(table),), start, [0] * count, None))


def test_a_released_page_can_be_neither_used_nor_reused_until_it_is_zeroed(pool):
    scrubber = Scrubber([pool])
    scrubber.retire(Holding(THEIRS, 0, (FOREIGN,)))
    due = scrubber.take_due()
    assert not pool.holds(THEIRS, FOREIGN)
    with pytest.raises(LedgerError):
        pool.extend(OURS, "acme", PageTable(), 2)

    scrubber.zeroed(due)
    assert pool.extend(OURS, "acme", PageTable(), 2).pages == (PageRef(3, 3), PageRef(4, 3))
    assert pool.pages[3].written == 0


def test_a_page_cannot_be_released_twice_or_by_another(pool):
    with pytest.raises(LedgerError):
        pool.release(Holding(OURS, 0, (FOREIGN,)))
    pool.release(Holding(THEIRS, 0, (FOREIGN,)))
    with pytest.raises(LedgerError):
        pool.release(Holding(THEIRS, 0, (FOREIGN,)))


def test_a_held_page_cannot_be_freed(pool):
    with pytest.raises(LedgerError):
        pool.reclaim(Holding(THEIRS, 0, (FOREIGN,)))


def test_a_step_may_write_again_the_tentative_slots_that_were_not_kept(pool):
    table = PageTable((A, B, C))
    check(pool, Run(OURS, "acme", (table,), 10, [0, 0], None, tentative=1))
    pool.mark_written(table, 10, 11)
    with pytest.raises(GuardTripped, match="has 3 written slots, and the step needs 4"):
        check(pool, Run(OURS, "acme", (table,), 12, [], None))
    check(pool, Run(OURS, "acme", (table,), 11, [0], None))


def test_the_cost_of_g4_does_not_grow_with_the_context():
    def lines_for_twenty_steps(pages):
        pool, lines = new_pool(pages + 9), []
        pool.mark_written(table := pool.extend(OURS, "acme", PageTable(), pages), 0, 4 * pages)
        for position in range(4 * pages, 4 * pages + 21):
            table = table if position % 4 else pool.extend(OURS, "acme", table, 1)
            lines.append(lines_run(partial(check, pool, Run(OURS, "acme", (table,), position, [0], None))))
            pool.mark_written(table, position, position + 1)
        return sum(lines[1:])  # the first step checks every page

    assert lines_for_twenty_steps(30_000) == lines_for_twenty_steps(3)


def test_g4_trips_exactly_when_a_check_of_every_page_would():
    def trips(pool, run):
        try:
            check(pool, run)
        except GuardTripped:
            return True
        return False

    outcomes = Counter()
    for seed in range(400):
        chance, pool = random.Random(seed), new_pool(60)
        table, start, tenant = pool.extend(OURS, "acme", PageTable(), 3), 0, "acme"
        for _ in range(12):
            table = pool.extend(OURS, "acme", table, 1) if start + 3 > 4 * table.stop else table
            ref, fault = chance.choice(table.pages), chance.randrange(40)
            with suppress(LedgerError):
                if fault == 0:
                    pool.release(Holding(OURS, 0, (ref,)))
                elif fault == 1:
                    pool.mark_written(PageTable((ref,)), 0, chance.randint(1, 4))
                elif fault == 2:
                    pool.unshare(Holding(OURS, 0, (ref,)))
                elif fault == 3:  # the allocator gives one of its pages out again
                    heapq.heappush(pool._free, ref.page)
                    pool.extend(THEIRS, "other", PageTable(), 1)
            table = PageTable(tuple(chance.sample(table.pages, table.stop))) if fault == 4 else table
            start, tenant = max(0, start + {5: 1, 6: -1, 7: -5}.get(fault, 0)), "other" if fault == 8 else tenant

            run, afresh = Run(OURS, tenant, (table,), start, [0] * chance.randint(1, 2), None), copy.copy(pool)
            afresh.checked = {}
            outcomes[expected := trips(afresh, run)] += 1
            assert trips(pool, run) == expected, f"seed {seed}"
            if expected:
                break
            pool.mark_written(table, start, start := run.end)
    assert min(outcomes.values()) > 200
