"""An excerpt proves all of a tenant's entries for a period, whatever the operator puts into the leaves."""

import itertools
import json
from contextlib import suppress

import msgspec
import pytest

from tenure.verify.checkpoints import Vouched
from tenure.verify.errors import Refused
from tenure.verify.excerpts import Excerpt, proven, require_unpadded, sampled
from tests.support.forging import START, MadeUpLog, corrupted, entry, subtree

ALWAYS = range(START, 2 * START)


def parsed(excerpt):
    return msgspec.json.decode(json.dumps(excerpt), type=Excerpt)


def check(log, excerpt=None, period=ALWAYS, leaves=None, tenant="acme", unlisted=()):
    leaves = leaves or sampled(log.head.size)
    excerpt = excerpt or log.excerpt(period, leaves, unlisted)
    return proven(parsed(excerpt), log.head, tenant=tenant, period=period, leaves=leaves)


def names(found):
    return [each.request_id for each in found.entries]


@pytest.fixture
def log():
    """It has five leaves. `b` began in the period of the second, and was found to be exposed later."""
    log = MadeUpLog()
    log.grow()
    log.grow(entry("a", START + 1), entry("b", START + 3001))
    log.grow(entry("c", START + 6001, receipt=None, delivered_tokens=None))
    log.grow(entry("b", START + 3001, verdict="exposed"))
    log.grow(entry("d", START + 9001))
    return log


def test_a_period_has_every_entry_of_the_responses_that_began_in_it(log):
    assert names(check(log)) == ["a", "b", "c", "b", "d"]
    assert names(check(log, period=range(START + 3001, START + 6001))) == ["b", "b"]
    assert names(check(log, period=range(START + 3002, START + 6002))) == ["c"]


def test_each_corruption_of_each_field_is_refused(log):
    log.grow({"type": "adapter", "version": 1, "adapter": "ab" * 16, "started": START + 2})
    period, leaves = range(START + 1, START + 9000), [1, 3, 5]
    excerpt, accepted = log.excerpt(period, leaves), {}
    assert len(check(log, excerpt, period, leaves).adapters) == 1
    wrong = [(place, other) for place, other in corrupted(excerpt) if other]
    for place, other in wrong:
        with suppress(Refused, msgspec.ValidationError):
            accepted[place] = check(log, other, period, leaves).since
    assert len(wrong) > 500
    # The first listing can be withheld, but then the proof says that it reaches no further back.
    assert accepted == {".leaves[0].listing": START + 3000}


def test_another_tenants_excerpt_is_refused(log):
    with pytest.raises(Refused, match="other entries"):
        check(log, tenant="bank")


@pytest.mark.parametrize(("first", "stop"), [(1, 2), (3, 4), (0, 2), (2, 4), (0, 4), (0, 5)])
@pytest.mark.parametrize("bounds", [{}, {"earliest": 0, "latest": 0}, {"earliest": 2 * START, "latest": 0}], ids=str)
def test_an_entry_cannot_be_hidden_in_a_subtree_with_true_or_false_times(log, first, stop, bounds):
    period = range(START + 3001, START + 3002)
    excerpt = log.excerpt(period, [4])
    excerpt["pieces"][first:stop] = [subtree(log.entries[first:stop]) | bounds]
    with pytest.raises(Refused, match="other entries" if bounds else "leaves out"):
        check(log, excerpt, period, [4])


def test_subtrees_too_large_to_add_up_are_refused(log):
    excerpt = log.excerpt(ALWAYS, [4])
    excerpt["pieces"] = [subtree([entry("old", 0)]) | {"size": 2**53}] * 4096
    with pytest.raises(Refused):
        check(log, excerpt, leaves=[4])


def test_an_excerpt_must_open_the_last_leaf(log):
    log.grow()
    with pytest.raises(Refused, match="does not open"):
        check(log, leaves=[4])


@pytest.mark.parametrize("instead", [[], [entry("b", START + 3001)], [entry("b", 0, verdict="exposed")]], ids=len)
def test_later_leaves_cannot_drop_change_or_move_an_entry(log, instead):
    log.entries[3:4] = instead
    log.grow(leaves=3)
    with pytest.raises(Refused):
        check(log)
    for count in range(1, 6):  # nor does it help to withhold the listings that had it
        for unlisted in itertools.combinations(range(5), count):
            with pytest.raises(Refused):
                check(log, unlisted=unlisted)


def test_an_operator_who_starts_a_tenant_afresh_proves_nothing_of_the_time_before(log):
    assert check(log).since == START
    log.entries.clear()
    log.grow(entry("e", log.now - 1))
    found = check(log, unlisted=range(5))
    assert (names(found), found.since) == (["e"], START + 12_000)


def test_no_listing_can_be_withheld_after_one_was_shown():
    log = MadeUpLog()
    log.grow(leaves=3)
    assert check(log, unlisted=[0]).entries == []
    with pytest.raises(Refused, match="hides what leaf 1"):
        check(log, unlisted=[1])


@pytest.mark.parametrize("size", [1, 2, 33, 1000, 28_800, 10_512_000])
def test_a_statement_opens_one_of_any_run_of_leaves_that_is_over_a_32nd_of_its_age(size):
    indices = sampled(size)
    assert (indices[0], indices[-1]) == (0, size - 1)
    assert all(0 <= later - earlier - 1 <= (size - 1 - later) / 32 for earlier, later in itertools.pairwise(indices))
    assert len(indices) < 500  # the last size is a year's


def test_a_log_with_more_leaves_than_its_age_allows_is_refused(log):
    excerpt, a_day_later = parsed(log.excerpt(ALWAYS, [0, 4])), START // 1000 + 86_400
    require_unpadded(excerpt, Vouched(log.head._replace(size=28_801), {}, a_day_later))
    with pytest.raises(Refused, match="can have only 30000"):
        require_unpadded(excerpt, Vouched(log.head._replace(size=30_001), {}, a_day_later))
