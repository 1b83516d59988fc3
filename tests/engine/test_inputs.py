"""How the engine schedules the inputs of an embedding model, and what G4 and replay make of a part of one."""

import random
from dataclasses import replace

import pytest

from tenure.engine.api import Failure, Output, Overloaded, Sampling, Submission
from tenure.engine.audit.records.facts import DeliveryFact, Kind, OutcomeFact, Record, RequestFact
from tenure.engine.audit.replay.provenance import Provenance
from tenure.engine.audit.replay.state import ReplayState
from tests.simulation.faults import guards_without
from tests.support.rig import encoder_runtime, expected_vector
from tests.support.stepping import Stepper


class Embedder(Stepper):
    def __init__(self, pages=32, bidirectional=True, **options):
        super().__init__(encoder_runtime(pages, 4, 40, bidirectional=bidirectional), chunk_tokens=24, **options)

    def embed(self, prompts, tenant="acme", on_recheck=None):
        key = next(self._ids)
        first = Submission(key, tenant, (), 0, Sampling(), "")
        submissions = [replace(first, prompt=tuple(prompt), sequence=n) for n, prompt in enumerate(prompts)]
        self.dispatcher.submit(submissions, self.events[key].append, on_recheck)
        return key

    def vectors(self, key):
        outputs = sorted((event for event in self.events[key] if isinstance(event, Output)), key=lambda it: it.holder)
        return [output.sample.vector for output in outputs]

    def next_runs(self):
        worker = self.workers["prefill"]
        worker.apply(step := worker.plan(), self.runtime.executors["prefill"].execute(step))
        return [(run.holder.request, run.start, run.end) for run in step.runs]


def test_prompts_go_whole_into_shared_steps_and_only_a_decoder_is_chunked_and_cached():
    prompts = [range(5), range(5), range(6), range(40), range(3), range(40)]
    encoder, decoder = Embedder(), Embedder(bidirectional=False)
    key = encoder.embed(prompts)
    steps = [[run[1:] for run in encoder.next_runs()] for _ in range(4)]
    assert steps == [[(0, 5), (0, 5), (0, 6)], [(0, 40)], [(0, 3)], [(0, 40)]]
    assert (encoder.vectors(key), encoder.cached(key)) == (list(map(expected_vector, prompts)), 0)
    encoder.run()
    encoder.assert_spotless()

    keys = [(decoder.embed([range(40)]), decoder.run())[0] for _ in range(2)]
    assert [(decoder.vectors(key), decoder.cached(key)) for key in keys] == [
        ([expected_vector(range(40))], cached) for cached in (0, 36)
    ]


def test_more_inputs_than_the_server_or_its_pool_holds_delay_neither_another_tenant_nor_the_tenants_own_query():
    rig, chance = Embedder(pages=10, max_requests=8), random.Random(0)
    prompts = [chance.choices(range(99), k=chance.randint(1, 40)) for _ in range(300)]
    bulk = rig.embed(prompts)
    for tenant in ("other", "acme"):
        for _ in range(5):
            rig.next_runs()
        query, before = rig.embed([[1, 2, 3]], tenant), len(rig.vectors(bulk))
        while not rig.vectors(query):
            rig.next_runs()
        assert len(rig.vectors(bulk)) - before <= (2 if tenant == "other" else 4)
    assert len(rig.dispatcher) == 2
    rig.run()
    assert rig.vectors(bulk) == list(map(expected_vector, prompts))
    rig.assert_spotless()


def test_waiting_inputs_count_once_against_the_limit_and_end_with_their_request():
    rig = Embedder(max_requests=4)
    keys = [rig.embed([[1]] * 10) for _ in range(4)]
    with pytest.raises(Overloaded):
        rig.embed([[1]])
    spared = rig.embed([[2]] * 10, "other")
    for sequence in reversed(range(10)):
        rig.dispatcher.cancel(keys[0], sequence)
    rig.dispatcher.interrupt("tenant_suspended", "", frozenset({"acme"}))
    rig.run()
    assert [sum(isinstance(event, Failure) for event in rig.events[key]) for key in keys] == [0, 10, 10, 10]
    assert (len(rig.vectors(spared)), len(rig.journal.pages(Kind.ALLOCATE))) == (10, 10)


def test_a_recheck_compares_the_vectors_bits():
    rig, results = Embedder(), []
    rig.embed([range(40), range(30)], on_recheck=results.append)
    rig.next_runs()
    runner = rig.runtime.executors["prefill"].runner
    sound, runner._read = (
        runner._read,
        lambda run, tokens: b"" if run.holder[1:] == (1, 0, False) else sound(run, tokens),
    )
    rig.run()
    assert [result[:2] for result in results] == [(0, "matched"), (1, "differed")]


@pytest.mark.parametrize("fault", ["in chunks", "from the cache", None])
@pytest.mark.parametrize("broken", [[], ["G4"]])
def test_a_part_of_a_prompt_is_stopped_by_g4_and_without_it_is_blank(fault, broken):
    rig = Embedder(guards=guards_without(broken, random.Random(0))[0])
    pages = rig.workers["prefill"].scheduler._pages
    if fault == "in chunks":
        pages.next_chunk = lambda room, affordable: min(room, 8)
    if fault == "from the cache":
        begin = pages.begin

        def as_a_decoder(*arguments, **options):
            pages.is_bidirectional = False
            context, pages.is_bidirectional = begin(*arguments, **options), True
            return context

        pages.begin = as_a_decoder
    for _ in range(2):
        key = rig.embed([range(18)])
        rig.journal.append(RequestFact(key, str(key), 0, "acme", "key", None, None, "m", 18))
        rig.run()
        for _ in rig.vectors(key):
            rig.journal.append(DeliveryFact(key, key, 0, 0))
        rig.journal.append(OutcomeFact(key, "completed", None, 0, len(rig.vectors(key))))
    replay = Provenance(ReplayState(), lambda request: "acme")
    replay.apply(1, [Record(seq, 0, fact) for seq, fact in enumerate(rig.journal, 1)])
    stopped_by, verdict = getattr(rig.failure(key), "guard", None), dict(replay.take_findings())[key].verdict
    assert (stopped_by, verdict) == ((None, "clean") if not fault else (None, "blank") if broken else ("G4", "clean"))
