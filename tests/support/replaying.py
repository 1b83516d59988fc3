"""Replays the journal of an engine that ran without a gateway."""

from tenure.engine.api import Output
from tenure.engine.audit.records.facts import DeliveryFact, OutcomeFact, Record
from tenure.engine.audit.replay.provenance import Provenance
from tenure.engine.audit.replay.state import ReplayState


def replayed(journal, events):
    """What replay finds of each response, by its key, had a gateway delivered the outputs among its `events`."""
    facts = list(journal)
    for key, own in events.items():
        outputs = [event for event in own if isinstance(event, Output)]
        facts += [DeliveryFact(key, key, 0, output.holder.attempt) for output in outputs[:1]]
        facts.append(OutcomeFact(key, "completed", None, len(outputs), len(outputs)))
    replay = Provenance(ReplayState(), lambda request: None)
    replay.apply(1, [Record(seq, 0, fact) for seq, fact in enumerate(facts, 1)])
    return dict(replay.take_findings())
