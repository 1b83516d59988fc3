"""G3, and what G4 and G5 still do without it."""

from dataclasses import replace

import pytest

from tenure.engine.api import Holder
from tenure.engine.assembly import Guards
from tenure.engine.audit.records.facts import Kind
from tenure.engine.kv.pages import PageState
from tenure.engine.kv.transfer import PageFrame, Seal
from tenure.engine.protocol.messages import Tick
from tenure.ops.drill.broken import Credulous
from tests.simulation.faults import Unchecked
from tests.support.rig import Rig, expected_output

PROMPT = range(100, 114)  # four pages of four slots, the last half full


def on_page(position, change):
    return lambda frame: change(frame) if isinstance(frame, PageFrame) and frame.position == position else [frame]


def only_first_page(frame):
    return [] if isinstance(frame, PageFrame) and frame.position > 0 else [frame]


def relabelled(kind, **fields):
    return lambda f: [replace(f, manifest=f.manifest._replace(**fields)) if isinstance(f, kind) else f]


FAULTS = {
    "one page for a longer reservation": only_first_page,
    "no page at all": lambda frame: [] if isinstance(frame, PageFrame) else [frame],
    "a page lost": on_page(4, lambda frame: []),
    "the last page lost": on_page(12, lambda frame: []),
    "a page repeated": on_page(4, lambda frame: [frame, frame]),
    "the last page repeated": on_page(12, lambda frame: [frame, frame]),
    "a page shortened": on_page(4, lambda frame: [replace(frame, slots=3, payload=frame.payload[:12])]),
    "a payload cut": on_page(4, lambda frame: [replace(frame, payload=frame.payload[:-1])]),
    "a bit flipped": on_page(8, lambda f: [replace(f, payload=bytes([f.payload[0] ^ 1]) + f.payload[1:])]),
    "a sound page in the wrong place": lambda f: (
        [f, replace(f, position=4)] if getattr(f, "position", None) == 0 else on_page(4, lambda _: [])(f)
    ),
    "another tenant's pages": relabelled(PageFrame, tenant="other"),
    "another request's pages": relabelled(PageFrame, holder=Holder(99, 0, 0)),
    "another attempt's pages": relabelled(PageFrame, holder=Holder(1, 0, 1)),
    "another model's pages": relabelled(PageFrame, model="other"),
    "another prompt's pages": relabelled(PageFrame, prompt_digest=b"other"),
    "a wrong first token": lambda f: [replace(f, first=f.first._replace(token=1)) if isinstance(f, Seal) else f],
    "another request's first token": relabelled(Seal, holder=Holder(99, 0, 0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_transfer_fails_its_request_before_any_token_and_no_other(fault):
    rig = Rig(decode_pages=16, guards=Guards(access=Unchecked))
    victim, bystander = rig.submit(PROMPT), rig.submit([7] * 9)
    rig.network = lambda f: (
        FAULTS[fault](f) if getattr(f, "manifest", None) and f.manifest.holder.request == victim else [f]
    )
    rig.run()

    assert (rig.failure(victim).guard, rig.tokens(victim)) == ("G3", [])
    assert rig.tokens(bystander) == expected_output([7] * 9, 4)
    rig.assert_spotless()


def test_without_g3_g4_stops_the_first_step_over_unwritten_slots():
    rig = Rig(guards=Guards(transfer=Credulous))
    rig.network = only_first_page
    key = rig.submit(PROMPT)
    rig.run()
    assert rig.failure(key).guard == "G4"
    assert rig.journal.pages(Kind.READ, worker=1) == []


def test_without_either_the_answer_is_wrong_and_looks_fine():
    rig = Rig(guards=Guards(transfer=Credulous, access=Unchecked))
    rig.network = only_first_page
    key = rig.submit(PROMPT)
    rig.run()
    assert rig.events[key][-1].finish == "length"
    assert rig.tokens(key) != expected_output(PROMPT, 4)


def test_nothing_is_written_to_a_page_whose_generation_has_moved_on():
    rig = Rig()
    key = rig.submit([1, 2])
    rig.step("decode"), rig.step("prefill")
    page = rig.pools["decode"].pages[0]
    rig.pools["decode"].release = lambda holding: None  # the ledger would object too
    page.generation += 1
    rig.workers["decode"].scheduler.receive(rig.inboxes["decode"].popleft())
    assert rig.workers["decode"].scheduler.plan().arrivals == []
    assert rig.failure(key).guard == "G3"


def paused_rig(**options):
    rig, held = Rig(decode_pages=4, patience_seconds=5, **options), []
    rig.network = lambda frame: held.append(frame) or []
    return rig, held, rig.submit(PROMPT, max_tokens=1)


def test_after_an_abort_pages_wait_for_the_sender_and_its_late_frames_land_nowhere():
    rig, held, key = paused_rig()
    rig.run()
    rig.dispatcher.cancel(key, 0)
    successor = rig.submit([9] * 13, max_tokens=3, tenant="other")
    rig.run()
    assert rig.pools["decode"].census[PageState.RELEASED] == 4
    assert rig.workers["decode"].usable_tokens == 16

    rig.network = lambda frame: [frame]
    rig.inboxes["decode"].extend(held)
    rig.run()
    assert rig.tokens(successor) == expected_output([9] * 13, 3)
    rig.assert_spotless()


@pytest.mark.parametrize("ending", ["confirms", "is fenced off"])
def test_a_silent_senders_pages_are_quarantined_until_it(ending):
    rig, held, key = paused_rig()
    rig.run()
    rig.wait(4)
    assert rig.failure(key) is None
    rig.wait(1)
    assert rig.failure(key).code == "transfer_timeout"
    assert rig.workers["decode"].usable_tokens == 0
    assert len(rig.journal.pages(Kind.QUARANTINE)) == 4
    assert rig.journal.pages(Kind.SCRUB, worker=1) == []

    if ending == "is fenced off":
        rig.wait(5)
        rig.assert_spotless()
    rig.inboxes["decode"].extend(held)
    rig.run()
    assert rig.journal.pages(Kind.RECEIVE) == []
    rig.assert_spotless()


def test_waiting_behind_other_prompts_is_not_silence():
    rig = Rig(prefill_pages=8, decode_pages=32, chunk_tokens=4, patience_seconds=3)
    keys = [rig.submit(range(20)) for _ in range(4)]
    for _ in range(40):
        rig.workers["decode"].scheduler.receive(Tick()), rig.workers["prefill"].scheduler.receive(Tick())
        rig.step("decode"), rig.step("prefill")
    assert [rig.tokens(key) for key in keys] == [expected_output(range(20), 4)] * 4
