"""The golden vectors. If one fails, the code is wrong: receipts that were signed long ago depend on these bits."""

import pytest

from tenure.engine.models.families import FAMILIES
from tests.arithmetic import golden
from tests.arithmetic.__main__ import add
from tests.arithmetic.models import MODELS
from tests.support.models import NATIVE_NAMES, kernels_named

VECTORS = golden.read()
SLOW_IF_LARGE = [pytest.param(v, marks=[pytest.mark.long] * (v.model not in MODELS or v.length > 24)) for v in VECTORS]
SLOW_IF_LARGE_AND_WIDE = [
    pytest.param(v, marks=[pytest.mark.long] * (v.model not in MODELS and v.dtype == "float32")) for v in VECTORS
]


@pytest.mark.parametrize("vector", SLOW_IF_LARGE_AND_WIDE, ids=str)
def test_every_instruction_set_gives_the_vector(vector, tmp_path):
    found = vector.by_each(vector.files(tmp_path), [kernels_named(name) for name in NATIVE_NAMES])
    assert dict(zip(NATIVE_NAMES, found, strict=True)) == dict.fromkeys(NATIVE_NAMES, VECTORS[vector])


@pytest.mark.parametrize("vector", SLOW_IF_LARGE, ids=str)
def test_the_plain_implementation_gives_the_vector(vector, tmp_path):
    found = vector.by_plain_implementation(vector.files(tmp_path))
    assert found == {part: digest for part, digest in VECTORS[vector].items() if part != "fingerprint"}


def test_every_family_and_every_small_model_has_a_vector():
    assert {vector.model for vector in VECTORS} == {*MODELS, *golden.PUBLISHED}
    assert {config["model_type"] for config in MODELS.values()} == set(FAMILIES)


def test_a_vector_cannot_be_added_again():
    with pytest.raises(SystemExit, match="a vector never changes"):
        add(next(iter(VECTORS)))
