import dataclasses

import pytest
import torch

from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.parts.feed_forward import Dense
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.rope import Rope
from tenure.kernels.bounds import MOST_ADAPTER_PAGES
from tenure.kernels.interface import Span
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import Heads, LatentHeads, Storage
from tenure.kernels.trial import rehearse
from tenure.ops.bench.random_models import attention_of, random_program, shape_of
from tests.support.random_shapes import adapter_page_of, random_adapters

CPU = torch.device("cpu")
DENSE = shape_of(131, 72, [(attention_of(Heads(1, 1, 16)), Dense(133))], positions=64)
LATENT = LatentAttention(LatentHeads(2, 20, 10), 34, 24, 28, 34**-0.5, Rope(10))
TOKENS = list(range(5, 24))  # more than one tile


class Rig:
    def __init__(self, kernels, shape=DENSE, dtype=torch.bfloat16):
        self.program = random_program(shape, kernels, dtype, 64, CPU)
        self.kv = kernels.memory(4, 32, kv_layouts(shape, dtype)[0]).kv
        self.adapters = random_adapters(kernels, shape, dtype, MOST_ADAPTER_PAGES + 1)

    def run(self, *spans):
        return self.program.run(spans, [self.kv], self.adapters).cpu().clone()


def prompt(page, adapter=(), count=None, outputs=1):
    return Span(TOKENS[:count], 0, [[page]], outputs, adapter=adapter)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        (DENSE, torch.float32, 1e-4),
        pytest.param(
            shape_of(131, 72, [(LATENT, Dense(9))], positions=64), torch.float16, 0.02, marks=pytest.mark.long
        ),
        pytest.param(dataclasses.replace(DENSE, quantize="int4"), torch.bfloat16, 0.3, marks=pytest.mark.long),
        pytest.param(
            dataclasses.replace(DENSE, storage=Storage("uint4", (1, 24))), torch.bfloat16, 0.1, marks=pytest.mark.long
        ),
    ],
    ids=["dense", "latent", "int4", "GPTQ"],
)
def test_a_mixed_batch_has_the_references_logits(kernels, shape, dtype, tolerance):
    spans = (
        prompt(0, [1], 2, outputs=0),
        prompt(1, count=3),
        prompt(2, range(MOST_ADAPTER_PAGES, 0, -1), 3),
        prompt(3, [0], 3),
    )
    got, expected = (Rig(owner, shape, dtype).run(*spans) for owner in (kernels, ReferenceKernels()))
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)
    assert (expected[1:] - expected[0]).abs().amax(1).min() > 3 * tolerance


def test_a_row_has_the_same_bits_beside_any_adapter_and_without_one_those_of_the_model(kernels):
    rig = Rig(kernels)
    rig.adapters[0] = torch.nan
    [plain], [adapted] = rig.run(prompt(0, count=3)), rig.run(prompt(0, [2, 1]))
    assert adapted.isfinite().all()

    rig.run(prompt(0, count=2, outputs=0), prompt(1, [0], 2, outputs=0), prompt(2, [2, 1], -1, outputs=0))
    last_plain, last_adapted = Span(TOKENS[2:3], 2, [[0]], 1), Span(TOKENS[-1:], 18, [[2]], 1, adapter=[2, 1])
    spoiled = Span([1], 2, [[1]], 1, adapter=[0, 3])
    # On a GPU, the second step replays the first one's graph, with other adapters in its rows.
    first, second = rig.run(last_plain, spoiled, last_adapted), rig.run(last_adapted, last_plain, last_plain)
    assert torch.equal(first[[0, 2]], torch.stack([plain, adapted]))
    assert torch.equal(second, torch.stack([adapted, plain, plain]))
    assert first[1].isnan().all()
    with pytest.raises(ValueError, match="outside the pool"):
        rig.run(prompt(0, [len(rig.adapters) - 1]))


@pytest.mark.long
def test_the_rehearsal_passes_with_adapters(kernels):
    rig = Rig(kernels)
    rehearse(kernels, rig.program, kv_layouts(DENSE, torch.bfloat16), 32, 2, adapter_page_of(DENSE, torch.bfloat16))


def test_an_adapter_more_than_two_billion_numbers_in_is_addressed_correctly(kernels):
    rig = Rig(kernels)
    expected, page = rig.run(prompt(0, [1], 1)), rig.adapters[1]
    last = 2**31 // page.numel() + 1
    rig.adapters = page.new_empty(last + 2, *page.shape)  # the system commits only what is touched
    rig.adapters[last] = page
    assert torch.equal(rig.run(prompt(0, [last], 1)), expected)
