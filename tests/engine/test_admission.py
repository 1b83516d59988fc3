"""G1 and G2."""

import dataclasses

import pytest

from tenure.engine.api import Rejected, Sampling, State, Submission
from tenure.engine.assembly import Guards
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.launch import LaunchGate, LaunchRefused
from tenure.engine.scheduling.backlog import Queued
from tenure.engine.scheduling.lifecycle import IllegalTransition, Lifecycle
from tenure.ops.drill.broken import OpenGate
from tests.support.rig import Rig, expected_output


def admit(prompt, max_tokens=None, **sampling):
    return Admission(10, 100, lambda: 77).admit(Submission(1, "acme", prompt, max_tokens, Sampling(**sampling)))


@pytest.mark.parametrize("pool", ["prefill", "decode"])
def test_a_window_larger_than_either_pool_stops_the_launch(pool):
    pools = {"prefill": 2_040_000, "decode": 2_040_000} | {pool: 681_280}
    with pytest.raises(LaunchRefused, match=f"1048576 .* {pool} pool holds only 681280"):
        LaunchGate().choose_window(1_048_576, 1_048_576, pools)


def test_a_window_larger_than_the_model_stops_the_launch():
    with pytest.raises(LaunchRefused, match=r"9000 .* 8192"):
        LaunchGate().choose_window(9000, 8192, {"prefill": 10**6})


def test_an_unconfigured_window_shrinks_loudly(caplog):
    assert LaunchGate().choose_window(None, 8192, {"prefill": 1024, "decode": 2048}) == 1024
    assert "reduced from the model's 8192 tokens to 1024" in caplog.text
    assert "prefill pool holds 1024 tokens, less than twice" in caplog.text
    assert "decode pool" not in caplog.text


def test_roomy_pools_launch_quietly(caplog):
    assert LaunchGate().choose_window(None, 100, {"prefill": 200, "decode": 200}) == 100
    assert not caplog.text


@pytest.mark.parametrize(
    ("length", "wanted", "granted"), [(9, None, 1), (9, 50, 1), (4, 3, 3), (4, None, 6), (10, 0, 0)]
)
def test_output_is_cut_at_the_window(length, wanted, granted):
    assert admit([1] * length, wanted).max_tokens == granted


@pytest.mark.parametrize(
    ("prompt", "wanted", "code"),
    [
        ([1] * 10, None, "context_length_exceeded"),
        ([1] * 11, 0, "context_length_exceeded"),
        ([], 1, "empty_prompt"),
        ([100], 1, "invalid_token_id"),
        ([-1], 1, "invalid_token_id"),
    ],
)
def test_a_request_that_cannot_be_served_is_rejected(prompt, wanted, code):
    with pytest.raises(Rejected) as rejection:
        admit(prompt, wanted)
    assert rejection.value.code == code


def test_a_seed_is_minted_only_if_none_is_given():
    assert (admit([1]).seed, admit([1], seed=0).seed) == (77, 0)


def test_an_admitted_prompt_cannot_be_changed():
    prompt = [1, 2]
    admitted = admit(prompt)
    prompt.clear()
    assert admitted.prompt == (1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        admitted.prompt = (0,)


def test_the_queue_takes_only_what_was_admitted():
    with pytest.raises(GuardTripped, match="without admission"):
        Rig().dispatcher._enqueue([Queued(Submission(1, "acme", (1,), 1, Sampling()), print, None)])


@pytest.mark.parametrize("final", [State.FINISHED, State.CANCELLED, State.FAILED])
@pytest.mark.parametrize("state", State)
def test_there_is_no_way_out_of_a_final_state(final, state):
    lifecycle = Lifecycle()
    lifecycle.move(State.DECODING)
    lifecycle.move(final)
    with pytest.raises(IllegalTransition):
        lifecycle.move(state)


@pytest.mark.parametrize("pools", [{"prefill_pages": 2}, {"decode_pages": 2}])
def test_without_the_launch_gate_a_request_that_can_never_fit_fails_and_blocks_nobody(pools):
    rig = Rig(window=32, guards=Guards(launch=OpenGate), **pools)
    too_long, behind = rig.submit(range(20)), rig.submit([5])
    rig.run()
    assert (rig.failure(too_long).guard, rig.tokens(too_long)) == ("G2", [])
    assert rig.tokens(behind) == expected_output([5], 4)
    rig.assert_spotless()
