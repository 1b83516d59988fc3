"""The page's own functions are close to the true ones, and the plain implementation's roundings are exact."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from tenure.engine.models.config import RopeConfig
from tenure.kernels.loading import rotations
from tests.arithmetic.awkward import assert_same, awkward
from tests.arithmetic.plain import settings
from tests.arithmetic.plain.numbers import bf16, erf_gelu, exp, f32, f64, fma, log
from tests.support.models import NATIVE
from tests.support.system import require

MILLION = 1 << 20


def nearest_float32(exact):
    step = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    return float(round(exact / step) * step)


def test_the_plain_fma_rounds_once_where_float64_would_round_twice():
    chance = np.random.default_rng(0)
    a, b, c = (awkward(chance, 6000, powers) for powers in ([0, -1, -75], [0, -1, -75], [24, 23, 0, -127, -140]))
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in zip(*map(f64, (a, b, c)), strict=True)]
    expected = f32(list(map(nearest_float32, exact)))
    assert_same(fma(a, b, c), expected)
    assert (f32(f64(a) * b + c) != expected).any()


def test_the_plain_bf16_is_the_usual_one_within_its_limits():
    x = awkward(np.random.default_rng(0), 2000, range(-55, 61))
    assert_same(bf16(x), torch.from_numpy(x).bfloat16().float().numpy())
    edges = f32([2**-55, -(2**-55) * (1 - 2**-24), 2**62 * (1 - 2**-9 - 2**-24), -(2**62) * (1 - 2**-9)])
    assert_same(bf16(edges), f32([2**-55, 0, 2**62 * (1 - 2**-8), np.nan]))


def test_exp_is_as_close_as_the_rounding_of_its_argument_allows():
    x = f32(np.concatenate([np.linspace(-38, 0, 200_001), -np.geomspace(1e-45, 1, 2000)]))
    assert (abs(exp(x) / np.exp(f64(x)) - 1) < (2 - x) * 2**-23).all()
    assert exp(x).max() == exp(f32([0])) == 1


def test_the_exact_gelu_is_within_a_few_last_bits_of_its_argument():
    x = f32(np.linspace(-12, 12, 200_001))
    assert (abs(erf_gelu(x) - torch.nn.functional.gelu(torch.from_numpy(f64(x))).numpy()) <= abs(x) * 2**-21).all()


def test_the_logarithm_is_the_nearest_float32_or_almost():
    for x in f32(np.concatenate([np.geomspace(1, MILLION, 3000), 1 + np.geomspace(1e-7, 1, 1000)])).tolist():
        assert abs(float(log(x)) - math.log(x)) <= 0.501 * float(np.spacing(log(x)))


ROPES = [
    {"rope_type": "default", "rope_theta": 1e6},
    {"rope_type": "linear", "factor": 0.3},
    {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2, "high_freq_factor": 2},
    {"rope_type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 0.7},
    {"rope_type": "yarn", "factor": 4, "mscale": 2, "beta_fast": 1e9, "beta_slow": 1e-9},
    {"rope_type": "yarn", "factor": 0.5, "beta_fast": 2, "beta_slow": 2, "truncate": False},
]


def table_of(rope, pairs, positions):
    """Tenure's own, and the same settings in full."""
    require(NATIVE, "a C compiler, to build the native kernels")
    rope = {"rope_theta": 1e4, "original_max_position_embeddings": 4096} | rope
    own = RopeConfig(**rope).rope(2 * pairs)
    return rotations(own.frequencies, positions, own.magnitude).numpy(), rope


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
@pytest.mark.parametrize("pairs", [48, 64])
def test_every_kind_of_rope_has_the_pages_table(rope, pairs):
    table, rope = table_of(rope, pairs, 100)
    assert_same(table, np.stack(settings.rotations(rope, pairs, np.arange(100)), 1))


def test_rope_follows_the_page_and_the_true_sines_up_to_a_million_positions():
    table, rope = table_of(ROPES[0], 3, MILLION)
    positions = np.arange(MILLION)[::-13]
    assert_same(table[positions], np.stack(settings.rotations(rope, 3, positions), 1))
    angles = f64(f32(positions)[:, None] * settings.frequencies(rope, 3))
    assert abs(table[positions] - np.stack([np.cos(angles), np.sin(angles)], 1)).max() < 0.501 * 2**-24
