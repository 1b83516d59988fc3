"""An error in a step fails only the run that caused it, and no answer comes from a state that it has spoilt."""

import pytest
import torch

from tenure.engine.api import ROLES, Sampling
from tenure.engine.assembly import ModelRuntime
from tenure.engine.models.model import load_model
from tenure.engine.scheduling.speculation import MOST_DRAFTS
from tenure.ops.loading import drafting
from tests.support.forward import random_tokens
from tests.support.models import FASTEST, kernels_named
from tests.support.stepping import Stepper

PROMPT, POISON = [token % 200 for token in random_tokens(9)], 205


class Engine(Stepper):
    def __init__(self, files):
        self.model = model = load_model(files, kernels_named(FASTEST, 1), torch.float32, 64)
        executors = {role: drafting.executor(model, None, [32, 4], 4, 211, None) for role in ROLES}
        super().__init__(ModelRuntime("m", 64, 211, frozenset(), model.architecture.cache_groups(4, 4), executors))

    def ask(self, prompt=PROMPT, grammar=None):
        return self.submit(
            prompt, 8, sampling=Sampling(seed=1, logprobs=0, grammar=grammar, logit_bias=((POISON, -99),))
        )

    def answer(self, key):
        self.run()
        return [event.sample for event in self.events[key] if hasattr(event, "sample")]

    def attempts(self, key):
        return 1 + self.events[key][-1].holder.attempt

    def raise_after_running(self, is_bad):
        def run(spans, pools, adapters, real=self.model.program.run):
            if any(span.tentative > MOST_DRAFTS for span in spans):  # a GPU has no room to set a whole prompt aside
                raise ValueError
            logits = real(spans, pools, adapters)
            if is_bad(spans):
                raise RuntimeError
            return logits

        self.model.program.run = run


class BreakingGrammar:
    source, tokens = "", 0

    def start(self):
        return BreakingGrammar()

    def advance(self, tokens):
        self.tokens += len(tokens)
        if tokens and self.tokens >= 3:
            raise RuntimeError

    def allowed(self):
        return None


@pytest.fixture
def engine(family_checkpoint):
    return Engine(family_checkpoint("qwen3_5"))


def test_a_grammar_that_raises_costs_its_neighbour_nothing(engine):
    expected = engine.answer(engine.ask())
    bystander, culprit = engine.ask(), engine.ask(grammar=BreakingGrammar())
    assert (engine.answer(bystander), engine.attempts(bystander)) == (expected, 1)
    assert (engine.failure(culprit).code, engine.answer(culprit)) == ("model_error", expected[:3])
    engine.assert_spotless()


@pytest.mark.parametrize("role", ROLES)
def test_a_program_that_raises_after_changing_states_fails_the_culprit_and_preempts_the_rest(engine, role):
    expected = engine.answer(engine.ask(prompt := PROMPT[:8] * 2))
    engine.raise_after_running(
        lambda spans: any(POISON in s.tokens if role == "prefill" else s.start == 23 for s in spans)
    )
    bystander, culprit = engine.ask(prompt), engine.ask([POISON] * 20)
    assert (engine.answer(bystander), engine.attempts(bystander)) == (expected, 2)
    assert engine.failure(culprit).code == "model_error"
    engine.assert_spotless()


@pytest.mark.parametrize(("errors", "failures"), [(1, 0), (1000, 1)])
def test_an_error_with_no_culprit_fails_a_run_only_if_it_comes_again(engine, errors, failures):
    expected, left = engine.answer(engine.ask()), iter(range(1, errors + 1))
    engine.raise_after_running(lambda spans: len(spans) > 1 and next(left, 0))
    keys = [engine.ask(), engine.ask()]
    assert [engine.answer(key) for key in keys].count(expected) == 2 - failures
    assert sum(bool(engine.failure(key)) for key in keys) == failures
    engine.assert_spotless()
