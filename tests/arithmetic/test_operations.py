"""Single operations on awkward numbers, which a whole model would round away."""

import functools

import numpy as np
import pytest
import torch

from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, Span
from tenure.kernels.loading import rounded
from tenure.kernels.quantising import with_integers
from tenure.kernels.shapes import WHOLE, Storage
from tenure.kernels.weights import Scaled
from tests.arithmetic.awkward import assert_same, awkward, spoilt
from tests.arithmetic.plain import integers
from tests.arithmetic.plain import operations as plain
from tests.arithmetic.plain.numbers import f32, narrow
from tests.arithmetic.plain.weights import e4m3
from tests.support.models import NATIVE_NAMES, kernels_named

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy reports every overflow

ROWS, COLUMNS = 7, 70
# The powers of two of the weights and of the activations, and how many weights are not finite.
SCENES = {
    "ties": ([0, -1], [0, -1, 24, -24], 0),
    "subnormal weights": ([-149, -140, -127, -126], [0, 1, 20], 0),
    "subnormal activations": ([0, 1, 20], [-149, -140, -127, -126], 0),
    "subnormal products": ([-75, -70, -64], [-75, -70, -64], 0),
    "least bfloat16": ([-56, -55, -54], [-56, -55, -54], 0),
    "least peak": ([-39, -38, -37], [-102, -100, -54], 0),
    "largest bfloat16": ([60, 61], [60, 61], 0),
    "overflow": ([0] * 99 + [62, 127], [0, 1], 0),
    "huge activations": ([0, -120], [120, 124, 127], 0),
    "not finite": ([0], [0], 12),
}
each_scene = pytest.mark.parametrize("scene", SCENES)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
each_kernels = functools.cache(lambda: [kernels_named(name, threads=1) for name in NATIVE_NAMES])


def check(ops, x, dtype, expected, **features):
    """The first operation's input is x."""
    ops, dtype = list(with_integers(ops, features.get("quantize"), features.get("storage"))), getattr(torch, dtype)
    for kernels in each_kernels():
        program = kernels.compile(ops, dtype, len(x))
        for rows in (len(x), 1):
            program.memory_of(ops[0][0]).copy_(torch.from_numpy(x))
            found = program.run([Span([0] * rows, 0, [[0]], rows)], [torch.zeros(1, 1, 2, 0, len(x), 0, dtype=dtype)])
            assert_same(found.numpy(), expected[:rows], kernels.name)


def activations(chance, depth, powers, dtype):
    """Rows of signs, and a norm that turns them into awkward numbers, since a row of signs has the RMS 1."""
    signs, weight = f32(chance.choice([-1, 1], (ROWS, depth))), awkward(chance, depth, powers)
    weight[64:128] = 0  # a whole group
    norm = op.RmsNorm(Buffer(depth), torch.from_numpy(weight), 0, Buffer(depth, getattr(torch, dtype)))
    return signs, norm, signs * weight


def matrix(chance, shape, scene, dtype):
    """As the engine takes it, and as the page holds it."""
    powers, _, not_finite = SCENES[scene]
    w = spoilt(chance, awkward(chance, shape, powers), not_finite)
    w[1], w[2, :64], w[:, -1] = 0, 0, 0
    return rounded(torch.from_numpy(w), getattr(torch, dtype)), narrow(w, dtype)


@each_scene
@each_dtype
@pytest.mark.parametrize(("quantize", "depth"), [(None, 131), ("int8", 131), ("int4", 131)])
def test_products(scene, dtype, quantize, depth):
    chance = np.random.default_rng(depth)
    signs, norm, x = activations(chance, depth, SCENES[scene][1], dtype)
    (gate, w), (up, u) = (matrix(chance, (COLUMNS, depth), scene, dtype) for _ in range(2))
    held = functools.partial(integers.quantised, spread=abs(x[0]), width=quantize) if quantize else list

    expected = plain.product(*held([w]), x, dtype)
    check([norm, op.Product(norm.out, gate, Buffer(COLUMNS))], signs, dtype, expected, quantize=quantize)

    inner, (down, d) = Buffer(COLUMNS, getattr(torch, dtype)), matrix(chance, (9, COLUMNS), "ties", dtype)
    ops = [norm, op.GatedProduct(norm.out, gate, up, inner), op.Product(inner, down, Buffer(9))]
    w, u = held([w, u])
    [d] = integers.quantised([d], w.spread * u.spread, quantize) if quantize else [d]
    check(ops, signs, dtype, plain.product(d, plain.gated_product(w, u, x, dtype), dtype), quantize=quantize)


@each_dtype
@pytest.mark.parametrize("powers", [[0], [-149, -130], [-56, -50, -47], [-46], [52], [53, 55], [120, 127], None])
@pytest.mark.parametrize("kind", ["e4m3", "e4m3 with NaN", "int8", "int4", "w8a8"])
def test_products_of_a_quantised_checkpoint(dtype, powers, kind):
    """Without powers, some scales are not finite."""
    chance, depth = np.random.default_rng(0), 136
    signs, norm, x = activations(chance, depth, [0, -55], dtype)
    encoding, block = ("int8", (1, WHOLE)) if kind == "w8a8" else (kind.split()[0], (1, 72))
    codes = chance.integers(-128, 128, (COLUMNS, depth), np.int8) >> 4 * (kind == "int4")
    codes[0], codes[1] = codes.min(), codes.max()
    if kind == "e4m3":
        codes[codes & 127 == 127] -= 1
    numbers = e4m3(codes.view(np.uint8)) if encoding == "e4m3" else f32(codes)
    scales = spoilt(chance, awkward(chance, (COLUMNS, -(-depth // block[1])), powers or [0]), 0 if powers else 12)

    w = narrow(numbers * scales[:, np.arange(depth) // block[1]], dtype)
    if kind == "w8a8":
        w = integers.Integers(integers.groups(numbers), scales.repeat(3, 1))
    stored = Scaled(torch.from_numpy(codes), torch.from_numpy(scales), encoding, block, getattr(torch, dtype))
    ops, storage = [norm, op.Product(norm.out, stored, Buffer(COLUMNS))], Storage(encoding, block, kind == "w8a8")
    check(ops, signs, dtype, plain.product(w, x, dtype), storage=storage)


def test_the_largest_integers_do_not_overflow():
    """Neighbours that are each half of the peak both round up, and meet the largest weights."""
    numbers, x = np.repeat(np.int8([[127], [-128]]), 64, 1), np.repeat(f32([[1], [-1]]), 64, 1)
    stored = Scaled(torch.from_numpy(numbers), torch.ones(2, 1), "int8", (1, WHOLE), torch.float32)
    expected = integers.Integers(integers.groups(f32(numbers)), f32([[1], [1]])).times(x)
    assert expected[0, 0] == pytest.approx(64 * 64 * 2)
    check(
        [op.Product(Buffer(64), stored, Buffer(2))], x, "float32", expected, storage=Storage("int8", (1, WHOLE), True)
    )


@each_scene
@pytest.mark.parametrize("epsilon", [1e-6, 1e-42])
@pytest.mark.parametrize("width", [1, 37])
def test_norms(scene, epsilon, width):
    chance, (weight_powers, powers, not_finite) = np.random.default_rng(width), SCENES[scene]
    x = spoilt(chance, awkward(chance, (40, width), powers), not_finite)
    weight, bias = awkward(chance, width, weight_powers), awkward(chance, width, weight_powers)
    norm = op.Normalise(Buffer(width), torch.from_numpy(weight), epsilon)
    check([norm], x, "float32", plain.rms_norm(x, weight, epsilon))
    check([norm._replace(bias=torch.from_numpy(bias))], x, "float32", plain.layer_norm(x, weight, epsilon, bias))
