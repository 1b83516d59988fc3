import random

import pytest
import torch

from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.pooling import Linear, Pooling
from tenure.kernels.interface import Span
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import TANH, Activation, Heads
from tenure.kernels.trial import rehearse
from tenure.ops.bench.random_models import random_program
from tests.support.random_shapes import POSITIONS, encoder_of

CPU = torch.device("cpu")
EMBEDDER = encoder_of(Heads(1, 1, 24), Pooling("embed", "mean", normalised=True))
SCORE = Linear("hidden", 24, TANH), Linear("score", 1, Activation("sigmoid"))
RERANKER = encoder_of(Heads(2, 2, 12), Pooling("rerank", "cls", layers=SCORE), padding=1)


def vectors(kernels, shape, dtype, prompts, page_size=16):
    """The pages are scattered, and every slot that no prompt has written is NaN."""
    counts = [-(-len(tokens) // page_size) for tokens in prompts]
    free = random.Random(0).sample(range(sum(counts)), sum(counts))
    kv = kernels.memory(len(free), page_size, kv_layouts(shape, dtype)[0]).kv.fill_(torch.nan)
    spans = [
        Span(tokens, 0, [[free.pop() for _ in range(count)]], 1, second_text=3 if len(tokens) > 3 else None)
        for tokens, count in zip(prompts, counts, strict=True)
    ]
    return random_program(shape, kernels, dtype, POSITIONS, CPU).run(spans, [kv]).cpu().clone()


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        pytest.param(EMBEDDER, 5, marks=pytest.mark.long),
        (RERANKER, 5),
        pytest.param(EMBEDDER, 530, marks=pytest.mark.long),
        pytest.param(RERANKER, 270, marks=pytest.mark.long),
    ],
    ids=["embedder", "reranker", "past a split", "much padding"],
)
def test_vectors_are_the_references_and_the_same_bits_in_any_batch(kernels, shape, length):
    prompts = [[4], random.Random(0).choices([1, 1, *range(2, 9)], k=length), [5, 1, 9, 1, 7]]
    together = vectors(kernels, shape, torch.float32, prompts)
    torch.testing.assert_close(together, vectors(ReferenceKernels(), shape, torch.float32, prompts), atol=1e-5, rtol=0)
    assert len({vector.numpy().tobytes() for vector in together}) == len(prompts)
    for number in (0, 2):
        assert torch.equal(vectors(kernels, shape, torch.float32, [prompts[number]], page_size=3)[0], together[number])


@pytest.mark.long
@pytest.mark.parametrize("shape", [EMBEDDER, RERANKER], ids=["embedder", "reranker"])
def test_an_encoder_has_the_same_bits_at_every_size_of_step(kernels, shape):
    rows = POSITIONS if kernels.device.type == "cuda" else 3
    rehearse(kernels, random_program(shape, kernels, torch.bfloat16, rows), kv_layouts(shape, torch.bfloat16), 32, rows)
