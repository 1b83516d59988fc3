"""The operations that only some families have, against the reference."""

import pytest
import torch

from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named
from tests.support.operations import in_steps, whole


@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [(torch.float32, None, 1e-4), (torch.bfloat16, None, 0.1), (torch.bfloat16, "int8", 0.25)],
)
def test_every_instruction_set_gives_the_same_bits_and_what_the_reference_means(dtype, quantize, tolerance):
    fastest = whole(kernels_named(FASTEST), dtype, quantize)
    torch.testing.assert_close(fastest, whole(kernels_named("reference"), dtype, quantize), atol=tolerance, rtol=0)
    assert all(torch.equal(whole(kernels_named(name), dtype, quantize), fastest) for name in NATIVE_NAMES)


@pytest.mark.parametrize("name", [*NATIVE_NAMES, "reference"])
def test_no_cut_neighbour_or_rejected_draft_changes_a_bit(name):
    kernels = kernels_named(name)
    assert torch.equal(in_steps(kernels, torch.bfloat16), whole(kernels, torch.bfloat16))
