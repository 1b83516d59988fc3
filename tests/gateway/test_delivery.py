from types import SimpleNamespace

import pytest

from tenure.engine.api import Holder, Output, Progress, Sample, State
from tenure.engine.audit.records.facts import DeliveryFact, Head
from tenure.engine.guards import GuardTripped
from tenure.gateway.generation.delivery import DeliveryChecker, DeliveryGate

OURS = Holder(7, 0, 0)


@pytest.fixture
def journal():
    facts = []
    return SimpleNamespace(facts=facts, head=Head(1), append=lambda fact: facts.append(fact) or 10 + len(facts))


@pytest.fixture
def gate(journal):
    gate = DeliveryGate(journal, DeliveryChecker(), request=7, tenant="acme")
    gate.follow(0, Progress(OURS, State.QUEUED))
    return gate


def take(gate, index=0, evidence=5, holder=OURS, tenant="acme"):
    gate.take(0, Output(holder, tenant, index, Sample(index), None, evidence), lambda output: output.sample.token)


def test_a_token_waits_for_its_own_facts_and_for_the_record_of_its_delivery(gate, journal):
    take(gate)
    journal.head = Head(1, 10)
    assert gate.release() == []
    assert (gate.begin_delivery(), journal.facts, gate.release()) == (11, [DeliveryFact(7, *OURS[:3])], [])
    journal.head = Head(1, 11)
    assert gate.release() == [0]

    take(gate, 1, evidence=20)
    assert (gate.begin_delivery(), gate.release()) == (20, [])
    journal.head = Head(1, 20)
    assert (gate.release(), gate.release(), len(journal.facts)) == ([1], [], 1)


@pytest.mark.parametrize(
    "stray", [{"holder": Holder(8, 0, 0)}, {"holder": Holder(7, 0, 1)}, {"tenant": "other"}, {"index": 1}]
)
def test_stray_output_is_never_held(gate, journal, stray):
    with pytest.raises(GuardTripped):
        take(gate, **stray)
    journal.head = Head(1, 99)
    assert (gate.begin_delivery(), gate.release()) == (0, [])
