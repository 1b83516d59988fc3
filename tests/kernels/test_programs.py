import functools
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.engine.models.model import load_model
from tenure.kernels.interface import AttendLatent, Buffer, ChooseKeys, Embed, Span
from tenure.kernels.memory import PageMemory, map_zeros
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import Indexer, LatentHeads
from tests.support.families import FAMILIES, KINDS
from tests.support.forward import logits_of, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, write_random_model

DTYPES = [torch.float32, torch.bfloat16]
SHAPES = {
    "odd": {},
    "one-kv-head": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "hidden_size": 136},
    "no-sharing": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 80, "hidden_size": 75},
}
ROUNDED = ["odd rounded to int4", "granitemoe rounded to int8", "glm_moe_dsa rounded to int4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, family_checkpoint):
    @functools.cache
    def checkpoint(shape):
        if shape not in SHAPES:
            return family_checkpoint(shape)
        return write_random_model(tmp_path_factory.mktemp(shape), **SHAPES[shape])

    @functools.cache
    def load(kernels, dtype, shape="odd", threads=2):
        shape, _, quantize = shape.partition(" rounded to ")
        return load_model(checkpoint(shape), kernels_named(kernels, threads), dtype, 900, quantize or None)

    load.reference_logits = functools.cache(
        lambda shape: logits_of(load("reference", torch.float32, shape), [random_tokens(270)])[0]
    )
    return load


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", NATIVE_NAMES)
def test_native_kernels_agree_with_the_reference(model, kernels, dtype, shape):
    tokens = [random_tokens(270)]
    [exact] = logits_of(model("reference", torch.float32, shape), tokens)
    [ours] = logits_of(model(kernels, dtype, shape), tokens, chunks=(1, 130, 7))
    if dtype == torch.float32:
        torch.testing.assert_close(ours, exact, atol=2e-4, rtol=0)
    else:
        [rounded] = logits_of(model("reference", dtype, shape), tokens)
        assert (ours - exact).abs().mean() < 1.5 * (rounded - exact).abs().mean()


@pytest.mark.parametrize("kernels", NATIVE_NAMES)
@pytest.mark.parametrize("shape", KINDS)
def test_native_kernels_agree_with_the_reference_over_several_blocks_of_keys(model, kernels, shape):
    tokens = [random_tokens(270)]
    [ours] = logits_of(model(kernels, torch.float32, shape), tokens, chunks=(1, 130, 7))
    torch.testing.assert_close(ours, model.reference_logits(shape), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "kernels", "dtype"),
    [
        *itertools.product(["odd"], NATIVE_NAMES, DTYPES),
        *itertools.product(KINDS, NATIVE_NAMES, [torch.bfloat16]),
        *(
            pytest.param(shape, name, torch.float32, marks=[pytest.mark.long] * (name != FASTEST))
            for shape, name in itertools.product(KINDS, NATIVE_NAMES)
        ),
        *itertools.product(["odd", *KINDS], ["reference"], [torch.bfloat16]),
        *(pytest.param(shape, "reference", torch.float32, marks=pytest.mark.long) for shape in ["odd", *KINDS]),
        *itertools.product(ROUNDED, [*NATIVE_NAMES, "reference"], [torch.bfloat16]),
        *itertools.product(sorted(FAMILIES.keys() - KINDS), [FASTEST], [torch.bfloat16]),
    ],
    ids=str,
)
@pytest.mark.parametrize("examples", [4, pytest.param(12, marks=pytest.mark.long)])
def test_logits_are_the_same_bits_in_any_batch_chunking_page_size_and_thread_count(
    model, shape, kernels, dtype, examples
):
    tokens = random_tokens(20 if kernels == "reference" else 300)
    [alone] = logits_of(model(kernels, dtype, shape, threads=1), [tokens], chunks=(1,))

    @settings(max_examples=3 if kernels == "reference" else 3 * examples if shape == "odd" else examples)
    @given(
        neighbours=st.lists(st.integers(1, len(tokens)), max_size=3),
        chunks=st.lists(st.integers(1, 220), min_size=1, max_size=4),
        page_size=st.sampled_from([1, 3, 16, 32, 200]),
        threads=st.sampled_from([1, 2, 5]),
        seed=st.integers(0, 99),
    )
    def check(neighbours, chunks, page_size, threads, seed):
        others = [random_tokens(length, seed=length) for length in neighbours]
        together = logits_of(model(kernels, dtype, shape, threads), [tokens, *others], page_size, chunks, seed)
        assert torch.equal(together[0], alone)

    check()


@pytest.mark.parametrize("shape", ["odd", "glm_moe_dsa"])
@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference"])
def test_a_step_writes_the_whole_of_its_own_slots_and_no_others(model, kernels, shape):
    loaded = model(kernels, torch.bfloat16, shape)
    memory = PageMemory(5, 4, loaded.layouts[0])
    memory.kv.fill_(torch.nan)
    loaded.program.run([Span(random_tokens(6), 0, [[4, 0]], 1), Span([5], 0, [[2]], 0)], [memory.kv])

    written = ~memory.kv.isnan().movedim(-2, 1).flatten(2)
    assert torch.equal(written.all(2), written.any(2))
    assert written.all(2).sum(1).tolist() == [2, 0, 1, 0, 4]


@pytest.mark.parametrize("shape", ["odd", *KINDS, *ROUNDED])
@pytest.mark.parametrize("kernels", NATIVE_NAMES)
def test_a_nan_in_one_sequence_stays_there(model, kernels, shape):
    loaded = model(kernels, torch.bfloat16, shape)
    pools = [memory.kv for memory in loaded.scratch(32, 16)]
    healthy = Span([1, 2, 3], 0, [[0]] * len(pools), 1)
    expected = loaded.program.run([healthy], pools).clone()
    for kv in pools:
        kv[1] = torch.nan

    logits = loaded.program.run([Span([9], 12, [[1]] * len(pools), 1), healthy], pools)
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], expected)
    assert torch.equal(loaded.program.run([healthy], pools), expected)


@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference"])
def test_past_its_top_k_attention_reads_no_more_keys(kernels):
    """So its cost stops growing. Every latent vector but the chosen ones is NaN, and would spoil the result if read."""
    heads, indexer, past = LatentHeads(4, 16, 8), Indexer(1, 2, 64), 5000
    queries, rotated, index_queries, weights = Buffer(64), Buffer(32), Buffer(2), Buffer(1)
    chosen, out = Buffer(64, torch.int32), Buffer(64)
    ops = [
        *(Embed(torch.ones(1, buffer.width), buffer) for buffer in (queries, rotated, index_queries, weights)),
        ChooseKeys(index_queries, weights, indexer, 24, chosen),
        AttendLatent(queries, rotated, heads, 0, 1, chosen, out),
    ]
    kv, best = torch.full((past + 1, 1, 26), torch.nan), random.Random(0).sample(range(past), indexer.top_k)
    kv[..., 24:], kv[best] = 1, 2
    result = kernels_named(kernels).compile(ops, torch.float32, 1).run([Span([0], past, [range(past + 1)], 1)], [kv])
    torch.testing.assert_close(result, torch.full((1, 64), 2.0))


@pytest.mark.parametrize("shape", ["odd", "glm_moe_dsa"])
def test_a_page_more_than_four_gigabytes_in_is_addressed_correctly(model, shape):
    loaded = model(FASTEST, torch.bfloat16, shape)
    small = PageMemory(1, 16, loaded.layouts[0]).kv
    pages = 2**32 // small.nbytes + 2
    huge = map_zeros(pages * small.nbytes).view(small.dtype).view(pages, *small.shape[1:])

    expected = loaded.program.run([Span([1, 2, 3], 0, [[0]], 1)], [small]).clone()
    assert torch.equal(loaded.program.run([Span([1, 2, 3], 0, [[pages - 1]], 1)], [huge]), expected)
    assert torch.equal(huge[-1], small[0])


@pytest.mark.parametrize(
    ("span", "problem"),
    [
        (Span([211], 0, [[0]], 1), "vocabulary"),
        (Span([-1], 0, [[0]], 1), "vocabulary"),
        (Span([1], 0, [[2]], 1), "outside the pool"),
        (Span([1], 0, [[-1]], 1), "outside the pool"),
        (Span([1], 4, [[0]], 1), "page table"),
        (Span([1], 4, [PageList([0], first=1)], 1), "page table"),
        (Span([1], -1, [[0]], 1), "page table"),
        (Span([1], 512, [[0] * 200], 1), "positions"),
        (Span([1], 0, [[0]], 2), "outputs"),
        (Span([], 0, [[0]], 0), "needs tokens"),
    ],
)
def test_indices_are_checked_before_c_follows_them(model, span, problem):
    loaded = model(FASTEST, torch.bfloat16)
    with pytest.raises(ValueError, match=problem):
        loaded.program.run([span], [PageMemory(2, 4, loaded.layouts[0]).kv])


@pytest.mark.parametrize("shape", ["odd", "glm_moe_dsa"])
def test_a_page_moves_as_bytes_and_leaves_the_tail_alone(model, shape):
    layout = model("reference", torch.bfloat16, shape).layouts[0]
    source, target = PageMemory(2, 4, layout), PageMemory(3, 4, layout)
    source.kv.normal_()
    target.kv.fill_(7)

    target.scatter(2, 3, source.gather(1, 3))
    target.zero(0)
    assert torch.equal(target.kv[2, ..., :3, :], source.kv[1, ..., :3, :])
    assert (target.kv[2, ..., 3, :] == 7).all()
    assert (target.kv[1] == 7).all()
    assert not target.kv[0].any()
