from collections import Counter

import pytest

from tenure.engine.guards.admission import Admission
from tests.simulation.adapters import FAULTS as ADAPTER_FAULTS
from tests.simulation.checks import simulate
from tests.simulation.encoders import FAULTS as ENCODER_FAULTS
from tests.simulation.faults import CHECKS
from tests.simulation.ranks import FAULTS as RANK_FAULTS
from tests.simulation.world import rules_of

SEEDS = range(30)
# Twelve seeds give each model a single server and a cluster. A test takes more only until it has seen enough.
LEAST_SEEDS = pytest.mark.parametrize("least", [12, pytest.param(len(SEEDS), marks=pytest.mark.long)])


@LEAST_SEEDS
def test_with_guards_on_no_fault_leaks_hangs_or_loses_a_page(least):
    frames = [f"frame {fault}" for fault in ("lost", "repeated", "delayed", "shortened", "corrupted", "misdirected")]
    others = ["done said early", "server killed", "database stalled", "prefill worker silent", "output misrouted"]
    others += ["foreign page in table", "pages swapped", "slot skipped", "preempted", "cancelled", "cache hits"]
    others += [f"message {fault}" for fault in ("lost", "delayed", "repeated", "reordered")]
    others += ["worker killed", "gateway killed", "process paused", "drafts kept", "rejected draft kept"]
    others += ["step planned ahead", "bit flipped", "recheck matched", "recheck differed", *RANK_FAULTS]
    others += ["models confused", "stopped at another model's worker"]
    others += ["page dropped early", "ended at prefill", "recheck on another processor", "tail left"]
    others += ["completed with an adapter", *ADAPTER_FAULTS]
    others += [f"file {fault}" for fault in ("missing", "cut", "corrupted", "swapped", "replayed")]
    others += ["disk hung", "load aborted"]
    in_each = (
        "page loaded",
        "frame lost",
        "frame repeated",
        "frame corrupted",
        "done said early",
        "foreign page in table",
        "bit flipped",
    )
    others += [f"{fault} in {rule}" for fault in in_each for rule in ("all", "window", "state")]
    total = Counter()
    for seed in SEEDS:
        if seed < least or not all(total[name] for name in frames + others):
            total += simulate(seed, "guarded")
    assert [name for name in frames + others if not total[name]] == []
    assert total["completed"] > total["requests"] / 2


@LEAST_SEEDS
def test_with_guards_broken_replay_gives_the_true_verdicts_and_sources(least):
    totals = {False: Counter(), True: Counter()}  # by whether the model has a state

    def rarest_verdict():
        total = totals[False] + totals[True]
        return min(total[f"judged {verdict}"] for verdict in ("exposed", "crossed", "blank", "clean"))

    for seed in range(2 * len(SEEDS)):
        if seed < least or rarest_verdict() < 4 * least or not all(t["judged within bounds"] for t in totals.values()):
            totals["state" in rules_of(seed)] += simulate(seed, "broken")
    assert rarest_verdict() >= 4 * least
    assert (totals[False] + totals[True])["adapter among the sources"] >= 4 * least
    # The rest are checked exactly. Without G5 every attempt starts from a stale state, even one that is then given up.
    for has_state, part in [(False, 1 / 50), (True, 1 / 5)]:
        assert 0 < totals[has_state]["judged within bounds"] < part * totals[has_state]["requests"]


def test_an_encoder_keeps_the_same_promises_in_a_server_and_a_cluster():
    total = simulate(0, "guarded", "embed") + simulate(1, "guarded", "embed")
    assert total["completed"] > total["requests"] / 2


@pytest.mark.long
def test_models_that_give_vectors_meet_each_of_their_faults():
    guarded = ["output misrouted", "server killed", "worker killed", "message lost", "cache hits", "recheck differed"]
    wanted = {"guarded": [*ENCODER_FAULTS, *guarded], "broken": ["judged exposed", "judged crossed", "judged blank"]}
    for mode, names in wanted.items():
        total = sum((simulate(seed, mode, "embed") for seed in SEEDS[:18]), Counter())
        assert [name for name in names if not total[name]] == []
        assert total["completed"] > total["requests"] / 2


@pytest.mark.parametrize("guard", CHECKS)
def test_breaking_any_one_guard_breaks_a_promise(guard):
    with pytest.raises(AssertionError) as failure:
        [simulate(seed, guard) for seed in SEEDS]
    assert f"--mode {guard}" in failure.value.__notes__[0]


def test_without_a_workers_own_check_kv_crosses_between_models(monkeypatch):
    monkeypatch.setattr(Admission, "confirm", lambda self, assignment, pool_tokens: assignment)
    with pytest.raises(AssertionError, match="KV crossed between models"):
        [simulate(seed, "guarded") for seed in SEEDS[3::7]]


def test_a_seed_decides_everything():
    assert simulate(7, "broken") == simulate(7, "broken") != simulate(8, "broken")
