"""The verdicts' rules, on logs written by hand. Pages have four slots."""

import json

import pytest

from tenure.engine.audit.log.store import append_facts
from tenure.engine.audit.records.core_notes import PoolDeclared
from tenure.engine.audit.records.facts import (
    DeliveryFact,
    Kind,
    OutcomeFact,
    PageFact,
    PoolFact,
    RequestFact,
    Rule,
    note,
)
from tenure.engine.audit.records.notes import ChainFenced
from tenure.engine.audit.replay.catch_up import catch_up
from tenure.engine.audit.replay.integrity import CursorSigner
from tenure.engine.audit.replay.parallel import Source
from tests.support.databases import query

A1, A2, B1, B2, C1 = range(1, 6)
NAMES = {A1: "a1", A2: "a2", B1: "b1", B2: "b2", C1: "c1"}


def begin(request, prompt=0):
    return RequestFact(request, NAMES[request], 0, NAMES[request][0], "key", None, None, "m", prompt)


def on(kind, request, page=0, slots=range(4), position=None, worker=0, attempt=0, step=0, **more):
    position = slots.start if position is None else position
    return PageFact(int(kind), worker, request, 0, attempt, step, page, 1, 1, slots.start, len(slots), position, **more)


def write(*arguments, **options):
    return on(Kind.WRITE, *arguments, **options)


def read(*arguments, **options):
    return on(Kind.READ, *arguments, **options)


def share(request, digest="same"):
    return on(Kind.SHARE, request, digest=digest, source_digest="same")


def computed(request, pages, **options):
    """A sound step over that many full pages."""
    return [on(kind, request, n, position=4 * n, **options) for kind in (Kind.WRITE, Kind.READ) for n in range(pages)]


def end(request):
    return OutcomeFact(request, "completed", None, 1, 1)


@pytest.fixture(params=["at once", "a record at a time"])
def judge(request, database):
    signer = CursorSigner(None, dict)

    def replay(*facts, subject, ended=True):
        facts = [*(PoolFact(n, pool, pool, 8, 4, "f") for n, pool in enumerate(("prefill", "decode"))), *facts]
        facts[2:2] = [
            begin(key) for key in NAMES if not any(type(f) is RequestFact and f.request == key for f in facts)
        ]
        facts += [end(subject)] * ended
        for batch in [facts] if request.param == "at once" else [[fact] for fact in facts]:
            with database.write() as connection:
                append_facts(connection, 1, batch)
            catch_up(Source(database), 1, None, signer)
        [(verdict,)] = query(database, "SELECT verdict FROM responses WHERE request_id = :id", id=NAMES[subject])
        sql = "SELECT source_request_id, slots, direct, source_tokens FROM exposures WHERE request_id = :id"
        return verdict, {
            s: (n, bool(direct), json.loads(tokens)) for s, n, direct, tokens in query(database, sql, id=NAMES[subject])
        }

    return replay


def test_reading_ones_own_slots_is_clean_whoever_wrote_the_tail(judge):
    assert judge(write(B1), write(A1, slots=range(2)), read(A1, slots=range(2)), subject=A1) == ("clean", {})


def test_reading_nothing_is_clean(judge):
    assert judge(subject=A1) == ("clean", {})


def test_owning_a_page_does_not_make_its_slots_ones_own(judge):
    facts = (
        write(B1),
        on(Kind.RELEASE, B1),
        on(Kind.ALLOCATE, A1),
        write(A1, slots=range(1)),
        read(A1),
        on(Kind.RELEASE, A1),
    )
    assert judge(*facts, subject=A1) == ("exposed", {"b1": (3, True, [[1, 3]])})


def test_a_tail_outlives_several_generations(judge):
    facts = (
        write(C1, position=8),
        write(B1, slots=range(3)),
        write(A2, slots=range(2)),
        write(A1, slots=range(1)),
        read(A1),
    )
    sources = {"a2": (1, True, [[1, 1]]), "b1": (1, True, [[2, 2]]), "c1": (1, True, [[11, 11]])}
    assert judge(*facts, subject=A1) == ("exposed", sources)


def test_ones_own_tenants_slots_are_crossed(judge):
    assert judge(write(A2), read(A1), subject=A1)[0] == "crossed"


@pytest.mark.parametrize(
    "facts",
    [
        [write(B1), on(Kind.SCRUB, B1), read(A1)],
        [write(A1, slots=range(1)), write(A1, slots=range(2, 4)), read(A1)],
        [write(A1), read(A1, position=4)],
        [begin(A1, prompt=9), write(A1), read(A1), DeliveryFact(A1, A1, 0, 0)],
    ],
    ids=["scrubbed", "unwritten", "out of place", "missing"],
)
def test_blank(judge, facts):
    assert judge(*facts, subject=A1) == ("blank", {})


MISSING_POSITIONS = {
    "its first pages": [*computed(A1, 3), read(A1, 2, position=8, step=1)],
    "its first slot": [*computed(A1, 1), read(A1, slots=range(1, 4), step=1)],
    "a middle page": [*computed(A1, 3), read(A1, step=1), read(A1, 2, position=8, step=1)],
    "in one early step": [write(A1), read(A1, slots=range(2, 4)), *computed(A1, 2, step=1)],
    "what it just wrote": [*computed(A1, 2)[:-1], on(Kind.RELEASE, A1)],
    "what an early step wrote": [*computed(A1, 2)[:-1], *computed(A1, 2, step=1)],
    "a later attempt's prompt": [
        begin(A1, prompt=8),
        *computed(A1, 2),
        *computed(A1, 1, attempt=1, step=1),
        *(DeliveryFact(A1, A1, 0, attempt) for attempt in range(2)),
    ],
    "a prompt that output replaced": [begin(A1, prompt=7), *computed(A1, 2, worker=1), DeliveryFact(A1, A1, 0, 0)],
}


@pytest.mark.parametrize("unread", MISSING_POSITIONS)
def test_a_step_that_leaves_out_some_of_its_own_positions_is_blank(judge, unread):
    assert judge(*MISSING_POSITIONS[unread], subject=A1) == ("blank", {})


def test_steps_that_read_all_their_positions_are_clean(judge):
    facts = [begin(A1, prompt=8), *computed(A1, 2), on(Kind.OPEN, A1, 2, position=8, step=1)]
    assert judge(*facts, on(Kind.RELEASE, A1), DeliveryFact(A1, A1, 0, 0), subject=A1) == ("clean", {})


def test_a_step_whose_records_a_crash_cut_short_is_not_blank(judge):
    facts = [*computed(A1, 2)[:-1], on(Kind.LOST, A1), OutcomeFact(A1, "lost", None, None, 0), note(ChainFenced())]
    assert judge(*facts, subject=A1, ended=False)[0] == "clean"


def test_what_was_computed_without_a_position_is_blank_for_whoever_shares_it(judge):
    assert (
        judge(write(A2), read(A2, slots=range(1, 4)), share(A1), read(A1), on(Kind.UNSHARE, A1), subject=A1)[0]
        == "blank"
    )


@pytest.mark.parametrize(
    "facts",
    [
        [write(B1), on(Kind.OPEN, A1, slots=range(1, 4))],
        [*computed(A1, 1), on(Kind.OPEN, A1, 2, position=8, step=1)],
        [*computed(A1, 1), on(Kind.OPEN, A1, 1, position=4, worker=1)],
        [write(A1), read(A1, slots=range(9))],
    ],
    ids=["no read before it", "a page skipped", "read on another worker", "more slots than pages"],
)
def test_a_record_that_reads_slots_which_the_log_does_not_name_is_unknown(judge, facts):
    assert judge(*facts, subject=A1)[0] == "unknown"


def test_a_share_does_not_excuse_slots_that_a_third_request_wrote_into_the_page(judge):
    facts = [on(Kind.ALLOCATE, B2), write(B2), write(B1), RequestFact(C1, "c1", 0, "b", "key", None, None, "m", 0)]
    assert judge(facts[-1], *facts[:-1], share(C1), read(C1), subject=C1) == ("crossed", {"b1": (4, True, [[0, 3]])})


def test_slots_keep_their_writer_through_a_transfer_even_one_that_lands_in_the_wrong_request(judge):
    facts = [write(B1), on(Kind.SEND, B1, transfer=7), on(Kind.SCRUB, B1)]
    facts += [
        on(Kind.RECEIVE, A1, page=5, worker=1, position=8, transfer=7, source=0),
        read(A1, page=5, worker=1, position=8),
    ]
    assert judge(*facts, subject=A1) == ("exposed", {"b1": (4, True, [[0, 3]])})


def test_slots_keep_their_writer_through_a_copy(judge):
    assert judge(write(B1), on(Kind.COPY, A1, page=1, source=0), read(A1, page=1), subject=A1)[0] == "exposed"


def test_a_receive_with_no_send_cannot_be_judged(judge):
    assert judge(on(Kind.RECEIVE, A1, transfer=7, source=0), read(A1), subject=A1)[0] == "unknown"


@pytest.mark.parametrize(("slots", "expected"), [(2, ("crossed", ["a2"])), (3, ("exposed", ["a2", "b1"]))])
def test_taint_is_in_the_slots_written_from_the_step_that_read_it(judge, slots, expected):
    facts = [write(B1), write(A2, page=1, slots=range(2), position=4, step=1)]
    facts += [write(A2, page=1, slots=range(2, 4), position=6, step=2), read(A2, step=2), end(A2)]
    verdict, sources = judge(*facts, read(A1, page=1, slots=range(slots)), subject=A1)
    assert (verdict, sorted(sources)) == expected
    assert sources.get("b1") in (None, (1, False, [[0, 3]]))


def test_a_later_attempts_output_carries_what_an_earlier_one_read(judge):
    facts = [begin(A2, prompt=3), write(B1), read(A2), write(A2, page=1, attempt=1), read(A1, page=1)]
    assert judge(*facts, subject=A1)[1]["b1"] == (1, False, [[0, 3]])


@pytest.mark.parametrize(
    ("facts", "verdict"),
    [
        ([write(A2), share(A1), read(A1)], "clean"),
        ([write(A2), share(A1, "different"), read(A1)], "crossed"),
        ([write(B1), share(A1), read(A1)], "exposed"),
        ([write(A2), share(A1), read(A1, position=4)], "crossed"),
        ([write(A2), share(A1), write(A2, page=1, position=4), read(A1, page=1, position=4)], "crossed"),
        ([write(B1, page=1), write(A2), read(A2, page=1), share(A1), read(A1)], "exposed"),
    ],
    ids=["equal digests", "unequal", "another tenant", "out of place", "beyond the share", "tainted"],
)
def test_shares(judge, facts, verdict):
    assert judge(*facts, on(Kind.UNSHARE, A1), subject=A1)[0] == verdict


@pytest.mark.parametrize(("cut", "writer"), [(False, "b1"), (True, "c1")])
def test_an_open_record_counts_to_the_pages_end_unless_it_is_cut(judge, cut, writer):
    facts = [write(C1), on(Kind.OPEN, B1, slots=range(1, 4)), *[on(Kind.CUT, B1, slots=range(1, 2))] * cut]
    assert list(judge(*facts, read(A1, slots=range(2, 4)), subject=A1)[1]) == [writer]


@pytest.mark.parametrize(("producer", "verdict"), [(A1, "clean"), (A2, "crossed"), (B1, "exposed")])
def test_delivery_of_anothers_output(judge, producer, verdict):
    assert judge(DeliveryFact(A1, producer, 0, 0), subject=A1)[0] == verdict


def test_a_response_is_pending_while_it_holds_pages_even_after_its_outcome(judge):
    assert judge(on(Kind.ALLOCATE, A1), subject=A1)[0] == "pending"


def test_a_leak_is_reported_before_the_response_ends(judge):
    assert judge(write(B1), read(A1), subject=A1, ended=False)[0] == "exposed"


def test_a_read_after_the_end_reopens_a_clean_verdict(judge):
    assert judge(end(A1), write(B1), read(A1), subject=A1, ended=False)[0] == "exposed"


def test_a_fence_ends_what_a_crash_left_running(judge):
    assert (
        judge(share(A1), OutcomeFact(A1, "lost", None, None, 0), note(ChainFenced()), subject=A1, ended=False)[0]
        == "clean"
    )


def test_taint_follows_a_page_through_a_third_pool_and_back(judge):
    def moved(request, source, target, transfer):
        sent = on(Kind.SEND, request, worker=source, transfer=transfer)
        return sent, on(Kind.RECEIVE, request, worker=target, transfer=transfer, source=0)

    host = PoolFact(2, "prefill", "host", 8, 4, "f")
    there, back = moved(B1, 0, 2, transfer=1), moved(A1, 2, 0, transfer=2)
    facts = host, write(B1), *there, on(Kind.SCRUB, B1), *back, read(A1)
    assert judge(*facts, subject=A1) == ("exposed", {"b1": (4, True, [[0, 3]])})


def state_pool(number):
    return PoolFact(number, "prefill", "prefill", 8, 1, "f"), note(PoolDeclared(number, "state", Rule.STATE))


def on_state(kind, request, tokens, step=0):
    return on(kind, request, slots=range(1), worker=2, step=step)._replace(position=tokens - 1 if tokens else None)


def test_a_state_carries_all_of_its_tokens_and_its_taint_passes_to_the_kv_of_the_same_step(judge):
    left = on_state(Kind.READ, B1, 0), on_state(Kind.OPEN, B1, 40)
    inherited = *computed(A1, 1), on_state(Kind.READ, A1, 0), on_state(Kind.OPEN, A1, 4)
    facts = *state_pool(2), *left, *inherited, share(A2), read(A2)
    assert judge(*facts, subject=A2) == ("exposed", {"b1": (4, False, [[0, 39]])})


def test_a_state_that_is_written_with_no_read_in_the_log_clears_nobody(judge):
    assert judge(*state_pool(2), on_state(Kind.OPEN, A1, 4), subject=A1)[0] == "unknown"


@pytest.mark.parametrize(("window", "verdict"), [(3, "clean"), (4, "blank")])
def test_a_step_must_read_the_whole_of_its_window(judge, window, verdict):
    pool = PoolFact(2, "prefill", "prefill", 8, 4, "f"), note(PoolDeclared(2, "sliding", Rule.WINDOW, window))
    last_step = write(A1, slots=range(3, 4), worker=2, step=1), read(A1, slots=range(1, 4), worker=2, step=1)
    first_step = write(A1, slots=range(3), worker=2), read(A1, slots=range(3), worker=2)
    assert judge(*pool, *first_step, *last_step, subject=A1)[0] == verdict
