"""Tokens and log-probabilities from awkward logits, with extreme settings."""

import math

import numpy as np
import pytest
import torch

from tenure.kernels.interface import Draw
from tests.arithmetic.answers import Question, engine_sample, plain_sample
from tests.arithmetic.awkward import awkward, spoilt
from tests.arithmetic.plain import sampling
from tests.arithmetic.plain.numbers import f32
from tests.support.models import NATIVE_NAMES, kernels_named

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy reports every overflow

ALMOST_1 = 1 - 2**-53
FILTERS = {
    "temperature": [0, 5e-324, 1e-31, 1e-3, 0.7, 1, 1, 2, 1e31, 1e308],
    "top_k": [0, 0, 0, 1, 2, 40, 128, 129, 300, 2**40],
    "top_p": [1, 1, 0, 1e-300, 0.25, 0.5, 0.9, ALMOST_1],
    "min_p": [0, 0, 0, 5e-324, 2**-30, 0.05, ALMOST_1, 1],
}
PENALTIES = {
    "repetition_penalty": [1, 1.1, 0.5, 5e-324, 1e308],
    "frequency_penalty": [0, 0.1, -2, 2],
    "presence_penalty": [0, 1e-45, -2, 0.3],
}
LOGITS = {
    "usual": lambda chance, width: f32(chance.normal(0, 4, width)),
    "ties": lambda chance, width: f32(chance.integers(-3, 1, width)),
    "alike": lambda chance, width: f32(chance.choice([0.0, -0.0], width)),
    "subnormal": lambda chance, width: awkward(chance, width, [-149, -140, -126, -100]),
    "huge": lambda chance, width: awkward(chance, width, [13, 100, 127]),
    "barely weighed": lambda chance, width: f32(chance.permutation([0, *chance.uniform(-22, -20, width - 1)])),
    "mostly forbidden": lambda chance, width: f32(chance.choice([-np.inf] * 30 + [1, 2], width)),
    "not finite": lambda chance, width: spoilt(chance, f32(chance.normal(0, 4, width)), 1),
}


@pytest.fixture(scope="module")
def each_kernels():
    return [kernels_named(name, threads=1) for name in NATIVE_NAMES]


def cases(kind):
    for seed in range(100):
        chance = np.random.default_rng(seed)
        yield chance, LOGITS[kind](chance, chance.choice([1, 2, 16, 31, 257, 1500]))


def picked(chance, choices):
    return {name: values[chance.integers(len(values))] for name, values in choices.items()}


@pytest.mark.parametrize("kind", LOGITS)
def test_the_token_is_the_pages_at_the_edges_of_the_draw(kind, each_kernels):
    for chance, logits in cases(kind):
        filters, draws = picked(chance, FILTERS), [0, 0.25, 0.5, chance.random(), ALMOST_1]
        expected = [sampling.token(logits, u, **filters) for u in draws]
        rows = torch.from_numpy(logits).expand(len(draws), -1)
        for kernels in each_kernels:
            assert kernels.sample(rows, [Draw(**filters, uniform=u) for u in draws]) == expected, filters


@pytest.mark.parametrize("kind", LOGITS)
def test_a_request_gets_the_pages_token_and_log_probabilities(kind, each_kernels):
    for chance, logits in cases(kind):
        prompt, output, biased = (chance.integers(len(logits), size=size).tolist() for size in (9, 40, 3))
        biases = dict(zip(biased, chance.choice([-100, 100, 0.1, 1e-45], 3).tolist(), strict=True))
        settings = picked(chance, FILTERS | PENALTIES) | {"logit_bias": tuple(biases.items())}
        question = Question(
            prompt, output, settings, **picked(chance, {"seed": [0, -1, 2**64], "logprobs": [0, 1, 20]})
        )
        expected = plain_sample(logits, question)
        for kernels in each_kernels:
            assert engine_sample(kernels, logits, question) == expected, question


def test_log_probabilities_over_a_large_vocabulary_are_close_to_the_true_ones(each_kernels):
    logits = f32(np.random.default_rng(0).normal(0, 3, 150_000))
    true = float(logits[0]) - math.log(math.fsum(map(math.exp, logits.tolist())))
    for kernels in each_kernels:
        found = kernels.logprobs(torch.from_numpy(logits), 0, 20)
        assert found == sampling.logprobs(logits, 0, 20)
        assert found.chosen == pytest.approx(true, abs=1e-5)
