import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenure.kernels.interface import Draw
from tests.support.models import NATIVE_NAMES, kernels_named

PROBABILITIES = {70: 0.5, 3: 0.25, 130: 0.15, 64: 0.1}


@pytest.fixture(scope="module", params=[*NATIVE_NAMES, "reference"])
def kernels(request):
    return kernels_named(request.param)


def frequencies(kernels, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    logits = torch.full((131,), -math.inf)
    logits[list(PROBABILITIES)] = torch.tensor(list(PROBABILITIES.values())).log() + 5
    draws = [Draw(temperature, top_k, top_p, min_p, (i + 0.5) / 1000) for i in range(1000)]
    return {token: count / 1000 for token, count in Counter(kernels.sample(logits.expand(1000, -1), draws)).items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0}, {70: 1}),
        ({"temperature": 1e-300}, {70: 1}),
        ({"temperature": 0.5}, {token: p * p / 0.345 for token, p in PROBABILITIES.items()}),
        ({"temperature": 1e300}, dict.fromkeys(PROBABILITIES, 0.25)),
        ({"top_k": 1}, {70: 1}),
        ({"top_k": 2}, {70: 2 / 3, 3: 1 / 3}),
        ({"top_k": 100}, PROBABILITIES),
        ({"top_p": 0}, {70: 1}),
        ({"top_p": 0.8}, {70: 0.5 / 0.9, 3: 0.25 / 0.9, 130: 0.15 / 0.9}),
        ({"top_k": 3, "top_p": 0.8}, {70: 2 / 3, 3: 1 / 3}),
        ({"min_p": 0.4}, {70: 2 / 3, 3: 1 / 3}),
        ({"min_p": 1}, {70: 1}),
    ],
)
def test_tokens_come_with_their_probabilities(kernels, options, expected):
    assert frequencies(kernels, **options) == pytest.approx(expected, abs=0.002)


@given(
    seed=st.integers(0, 999),
    width=st.integers(1, 3000),
    top_k=st.integers(1, 50),
    uniform=st.sampled_from([0, 0.3, 1 - 2**-53]),
)
def test_the_token_is_among_the_top_k(kernels, seed, width, top_k, uniform):
    logits = torch.randn(1, width, generator=torch.Generator().manual_seed(seed)) * 3
    [token] = kernels.sample(logits, [Draw(0.8, top_k, 1, 0, uniform)])
    assert token in logits[0].topk(min(top_k, width)).indices


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_no_distribution_gets_no_token_and_harms_no_other(kernels, temperature):
    logits = torch.zeros(4, 100)
    logits[0, 99], logits[1, 5], logits[2], logits[3, 42] = math.nan, math.inf, -math.inf, 100
    assert kernels.sample(logits, [Draw(temperature, 0, 1, 0, 0.5)] * 4) == [None, None, None, 42]
