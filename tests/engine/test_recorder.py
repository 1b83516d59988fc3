"""The recorder and the page_events view, held against a slot-by-slot account of what happened."""

import random
from collections import Counter

import pytest

from tenure.engine.api import Holder
from tenure.engine.audit.log.store import append_facts
from tenure.engine.audit.records.facts import Kind, OutcomeFact, PoolFact, RequestFact
from tenure.engine.audit.replay.catch_up import catch_up
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.replay.parallel import Source
from tenure.engine.kv.slot_recorder import SlotRecorder
from tenure.engine.kv.tables import Access, Holding, Move, PageRef, PageTable, StepFacts
from tests.support.databases import query
from tests.support.rig import Rig, groups_of
from tests.support.stepping import ListJournal

SIZE = 4
ONE, TWO = Holder(1, 0, 0), Holder(2, 0, 0)


def table(*pages):
    return tuple(PageRef(page, 1) for page in pages)


def access(holder, pages, start, end, tentative=0):
    return Access(holder, "t", (PageTable(pages),), start, end, tentative=tentative)


def new_recorder():
    journal = ListJournal([PoolFact(0, "decode-0", "decode", 1000, SIZE, "f")])
    journal += [RequestFact(n, f"req_{n}", 0, f"tenant {n}", "key", None, None, "m", 1) for n in range(1, 5)]
    return SlotRecorder(journal, *groups_of(["all"], SIZE), index=0, pool=0), journal


def decode(recorder, holder, pages, positions):
    for position in positions:
        recorder.executed(StepFacts(accessed=[access(holder, pages[: position // SIZE + 1], position, position + 1)]))


def events(database, journal, columns="kind, page, first_slot, slot_count, position"):
    with database.write() as connection, connection.begin_nested() as trial:
        append_facts(connection, 1, journal)
        rows = connection.exec_driver_sql(f"SELECT {columns} FROM page_events ORDER BY seq, kind DESC, page").all()
        trial.rollback()
    return rows


def test_the_view_expands_runs_into_pages(any_database):
    recorder, journal = new_recorder()
    pages = table(5, 6, 7, 2)
    recorder.executed(
        StepFacts(accessed=[access(ONE, pages, 3, 14)], sent=[Move(ONE, 0, pages[i], 4, 4 * i, 9) for i in range(2)])
    )

    assert len(journal) == 5 + 5
    assert events(any_database, journal) == [
        *[("write", 5, 3, 1, 3), ("write", 6, 0, 4, 4), ("write", 7, 0, 4, 8), ("write", 2, 0, 2, 12)],
        *[("read", 5, 0, 4, 0), ("read", 6, 0, 4, 4), ("read", 7, 0, 4, 8), ("read", 2, 0, 2, 12)],
        *[("send", 5, 0, 4, 0), ("send", 6, 0, 4, 4)],
    ]


def test_a_run_longer_than_the_view_can_expand_is_split(any_database):
    recorder, journal = new_recorder()
    recorder.allocated(ONE, table(*range(600)))
    assert events(any_database, journal, "page") == [(page,) for page in range(600)]


def test_decoding_costs_a_record_a_page_and_an_open_one_counts_to_the_pages_end(any_database):
    recorder, journal = new_recorder()
    decode(recorder, ONE, table(0, 8), range(6))

    assert [fact.kind for fact in journal[5:]] == [Kind.WRITE, Kind.READ, Kind.OPEN, Kind.OPEN]
    assert recorder.evidence(ONE) == len(journal)
    assert events(any_database, journal)[-2:] == [("write", 8, 0, 4, 4), ("read", 8, 0, 4, 4)]

    recorder.released(Holding(ONE, 0, table(0, 8)))
    assert events(any_database, journal)[-4:-2] == [("write", 8, 0, 2, 4), ("read", 8, 0, 2, 4)]


def test_a_write_under_a_running_reader_makes_it_read_again(database):
    recorder, journal = new_recorder()
    decode(recorder, ONE, table(0, 1), range(6))
    recorder.executed(StepFacts(received=[Move(TWO, 0, PageRef(0, 1), 2, 0, 9, 0)]))
    decode(recorder, ONE, table(0, 1), [6])

    assert events(database, journal, "request_id, kind, page, slot_count")[-5:] == [
        ("req_1", "read", 1, 2),
        ("req_2", "receive", 0, 2),
        ("req_1", "write", 1, 1),
        ("req_1", "read", 0, 4),
        ("req_1", "read", 1, 3),
    ]


def test_whatever_an_engine_does_the_view_shows_every_write_and_whose_slots_were_read(database):
    for seed in range(150):
        chance = random.Random(seed)
        recorder, journal = new_recorder()
        tables = {Holder(n, 0, 0): table(*chance.choices(range(chance.choice([4, 30])), k=4)) for n in range(1, 4)}
        lengths = dict.fromkeys(tables, 0)
        memory, writes, reads = {}, Counter(), set()
        for _ in range(20):
            scrubs = [Holding(Holder(4, 0, 0), 0, table(chance.randrange(8)))] if chance.random() < 0.1 else []
            memory = {slot: tag for slot, tag in memory.items() if not scrubs or slot[0] != scrubs[0].pages[0].page}
            accesses = []
            for holder, pages in tables.items():
                start = lengths[holder] if chance.random() < 0.95 else chance.randrange(16)
                count = chance.choice([1] * 9 + [3])
                if chance.random() < 0.7 and start + count <= 16:
                    lengths[holder] = start + count
                    accesses.append(access(holder, pages[: (start + count - 1) // SIZE + 1], start, start + count))
                    for p in range(start, start + count):
                        memory[pages[p // SIZE].page, p % SIZE] = (f"req_{holder.request}", p)
                        writes[f"req_{holder.request}", pages[p // SIZE].page, p % SIZE] += 1
            for one in accesses:
                for p in range(one.end):
                    tag = memory.get((one.tables[0][p // SIZE].page, p % SIZE))
                    reads.add((f"req_{one.holder.request}", p, tag))
            recorder.executed(StepFacts(scrubbed=scrubs, accessed=accesses))
        for holder, pages in tables.items():
            recorder.released(Holding(holder, 0, pages))

        memory, logged_writes, logged_reads = {}, Counter(), set()
        columns = "request_id, kind, page, first_slot, slot_count, position"
        for request, kind, page, first, count, position in events(database, journal, columns):
            for i in range(count):
                if kind == "write":
                    memory[page, first + i] = (request, position + i)
                    logged_writes[request, page, first + i] += 1
                elif kind == "read":
                    logged_reads.add((request, position + i, memory.get((page, first + i))))
                elif kind == "scrub":
                    memory.pop((page, i), None)
        assert (logged_writes, logged_reads) == (writes, reads), f"seed {seed}"


def speculate(recorder, pages, start, end, chance):
    """Each step guesses up to five tokens beyond its first, and keeps some of them."""
    while start < end:
        count = min(chance.randint(1, 6), end - start)
        recorder.executed(StepFacts(accessed=[access(ONE, pages, start, start + count, tentative=count - 1)]))
        start += chance.randint(1, count)


@pytest.mark.parametrize("seed", range(5))
def test_steps_of_several_tokens_with_some_discarded_log_each_slot_once_and_are_clean(database, seed):
    (recorder, journal), pages = new_recorder(), table(*range(0, 200, 2))
    recorder.executed(StepFacts(accessed=[access(ONE, pages, 0, 1)]))
    speculate(recorder, pages, 1, 398, random.Random(seed))
    assert len(journal) - 5 <= 1.5 * len(pages)
    recorder.released(Holding(ONE, 0, pages))

    slots = events(database, journal, "kind, position, slot_count")
    for wanted in ("write", "read"):
        positions = [first + n for kind, first, count in slots if kind == wanted for n in range(count)]
        assert positions == list(range(398))
    assert verdict_of(database, [journal[0]._replace(pool="prefill"), *journal[1:]]) == "clean"


def test_a_step_that_goes_back_further_than_its_tentative_slots_logs_all_its_reads_again():
    (recorder, journal), pages = new_recorder(), table(0, 1, 2)
    for start, end, tentative in [(0, 6, 0), (6, 9, 2), (6, 8, 0)]:
        recorder.executed(StepFacts(accessed=[access(ONE, pages, start, end, tentative=tentative)]))
    assert [(fact.kind, fact.position, fact.slot_count) for fact in journal[-2:]] == [
        (Kind.WRITE, 6, 2),
        (Kind.READ, 0, 8),
    ]


def verdict_of(database, journal):
    with database.write() as connection:
        append_facts(connection, 1, [*journal, OutcomeFact(1, "completed", None, 1, 1)])
    catch_up(Source(database), 1, None, CursorSigner(None, dict))
    return query(database, "SELECT verdict FROM responses WHERE request_id = 'req_1'")[0][0]


@pytest.mark.parametrize("chunk", [7, 64])
def test_ten_times_the_prompt_costs_at_most_twelve_times_the_log(database, chunk):
    def cost(tokens):
        rig = Rig(prefill_pages=400, decode_pages=400, page_size=16, chunk_tokens=chunk)
        for pool in rig.pools.values():  # no two of its pages are neighbours, so each needs its own record
            pool._free = pool._free[::2]
        rig.submit([5] * tokens, max_tokens=tokens // 10)
        rig.run()
        return len(rig.journal), len(events(database, rig.journal, "page"))

    assert [large <= 12 * small for small, large in zip(cost(280), cost(2800), strict=True)] == [True, True]
