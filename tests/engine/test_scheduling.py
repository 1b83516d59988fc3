import random

import pytest

from tenure.engine.api import Output, Overloaded, Progress, State
from tenure.engine.audit.records.facts import Kind
from tenure.engine.kv.transfer import PageFrame
from tests.support.rig import Rig, expected_output


def test_a_request_passes_through_every_stage():
    rig = Rig()
    key = rig.submit(range(10), max_tokens=7)
    rig.run()

    stages = [event.state for event in rig.events[key] if isinstance(event, Progress)]
    assert stages == [State.QUEUED, State.PREFILLING, State.TRANSFERRING, State.DECODING]
    assert rig.tokens(key) == expected_output(range(10), 7)
    assert rig.events[key][-1].finish == "length"
    rig.assert_spotless()


def test_pages_move_as_they_fill():
    rig = Rig(chunk_tokens=6)
    rig.submit(range(14))
    rig.step("decode")
    sent = []
    for _ in range(3):
        rig.step("prefill")
        sent.append([frame.slots for frame in rig.inboxes["decode"] if isinstance(frame, PageFrame)])
    assert sent == [[4], [4, 4, 4], [4, 4, 4, 2]]


def test_a_newcomer_joins_a_running_batch():
    rig = Rig(decode_pages=16)
    first = rig.submit([1], max_tokens=20)
    for name in ["decode", "prefill", "decode", "decode"]:
        rig.step(name)
    second = rig.submit([2], max_tokens=3)
    while len(rig.tokens(second)) < 3:
        rig.step("decode"), rig.step("prefill")
    assert 2 < len(rig.tokens(first)) < 20


def test_a_full_pool_preempts_the_youngest_and_nobody_gets_a_short_answer():
    rig = Rig(decode_pages=8)
    keys = [rig.submit([n, n], max_tokens=30) for n in range(3)]
    rig.run()

    assert [rig.tokens(key) for key in keys] == [expected_output([n, n], 30) for n in range(3)]
    attempts = [rig.events[key][-1].holder.attempt for key in keys]
    assert attempts[0] == 0
    assert min(attempts[1:]) > 0
    rig.assert_spotless()


def test_the_queue_is_bounded_and_has_room_again_after_an_abort():
    rig = Rig(max_requests=2)
    first, _ = rig.submit([1]), rig.submit([2])
    with pytest.raises(Overloaded):
        rig.submit([3])
    rig.dispatcher.cancel(first, 0)
    late = rig.submit([3])
    rig.run()
    assert rig.tokens(late) == expected_output([3], 4)


def test_a_result_from_before_preemption_is_dropped():
    rig = Rig(decode_pages=8)
    rig.submit([1], max_tokens=30)
    key = rig.submit([2], max_tokens=30)
    while rig.events[key][-1].holder.attempt == 0:
        rig.step("decode"), rig.step("prefill")
    stale = next(event for event in rig.events[key] if isinstance(event, Output))
    rig.dispatcher.receive(rig.dispatcher.router.peers[1], stale)
    rig.run()
    assert rig.tokens(key) == expected_output([2], 30)


@pytest.mark.parametrize("worker", ["prefill", "decode"])
def test_an_exception_in_a_step_fails_only_its_cause(worker, caplog):
    rig = Rig(decode_pages=16)
    good, bad = rig.submit([1, 2]), rig.submit([3, 4])
    executor = rig.runtime.executors[worker]
    model = executor.runner

    class Faulty:
        def run(self, runs):
            if any(run.holder.request == bad for run in runs):
                raise RuntimeError("-".join(["quoted", "prompt"]))
            return model.run(runs)

    executor.runner = Faulty()
    rig.run()
    assert rig.tokens(good) == expected_output([1, 2], 4)
    assert rig.failure(bad).code == "model_error"
    assert "RuntimeError" in caplog.text
    assert "quoted-prompt" not in caplog.text
    rig.assert_spotless()


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.long) for n in range(60, 300))])
def test_under_any_order_of_steps_and_aborts_answers_are_right_and_pages_add_up(seed):
    chance = random.Random(seed)
    rig = Rig(
        prefill_pages=chance.randint(2, 10),
        decode_pages=chance.randint(2, 14),
        page_size=chance.choice([1, 3, 4, 8]),
        chunk_tokens=chance.randint(1, 20),
        max_batch=chance.randint(1, 8),
    )
    requests, aborted = {}, set()
    for _ in range(200):
        action = chance.random()
        if action < 0.1:
            prompt = chance.choices(range(100), k=chance.randint(1, chance.randint(1, rig.window - 1)))
            requests[rig.submit(prompt, max_tokens=None)] = expected_output(prompt, rig.window - len(prompt))
        elif action < 0.14 and requests:
            aborted.add(key := chance.choice(list(requests)))
            rig.dispatcher.cancel(key, 0)
        else:
            rig.step(chance.choice(["prefill", "decode"]))
        for worker, pool in enumerate(rig.pools.values()):
            out = len(rig.journal.pages(Kind.ALLOCATE, worker)) - len(rig.journal.pages(Kind.SCRUB, worker))
            assert pool.free + out == len(pool.pages) == pool.census.total()
    rig.run()

    for key, expected in requests.items():
        assert rig.failure(key) is None
        assert rig.tokens(key) == (expected[: len(rig.tokens(key))] if key in aborted else expected)
    rig.assert_spotless()
