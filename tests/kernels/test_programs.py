import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.engine.models.model import load_model
from tenure.kernels.interface import Span
from tenure.kernels.memory import PageMemory, map_zeros
from tests.support.forward import logits_of, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, write_random_model

DTYPES = [torch.float32, torch.bfloat16]
SHAPES = {
    "odd": {},
    "one-kv-head": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "hidden_size": 136},
    "no-sharing": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 80, "hidden_size": 75},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def checkpoint(shape):
        return write_random_model(tmp_path_factory.mktemp(shape), **SHAPES[shape])

    @functools.cache
    def load(kernels, dtype, shape="odd", threads=2):
        return load_model(checkpoint(shape), kernels_named(kernels, threads), dtype, max_rows=900)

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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference"])
def test_logits_are_the_same_bits_in_any_batch_chunking_page_size_and_thread_count(model, kernels, dtype):
    tokens = random_tokens(40 if kernels == "reference" else 300)
    [alone] = logits_of(model(kernels, dtype, threads=1), [tokens], chunks=(1,))

    @settings(max_examples=4 if kernels == "reference" else 25)
    @given(
        neighbours=st.lists(st.integers(1, len(tokens)), max_size=3),
        chunks=st.lists(st.integers(1, 220), min_size=1, max_size=4),
        page_size=st.sampled_from([1, 3, 16, 32, 200]),
        threads=st.sampled_from([1, 2, 5]),
        seed=st.integers(0, 99),
    )
    def check(neighbours, chunks, page_size, threads, seed):
        others = [random_tokens(length, seed=length) for length in neighbours]
        together = logits_of(model(kernels, dtype, threads=threads), [tokens, *others], page_size, chunks, seed)
        assert torch.equal(together[0], alone)

    check()


@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference"])
def test_a_step_writes_its_own_slots_and_no_others(model, kernels):
    llama = model(kernels, torch.bfloat16)
    memory = PageMemory(5, 4, llama.layout)
    memory.kv.fill_(torch.nan)
    llama.program.run([Span(random_tokens(6), 0, [4, 0], 1), Span([5], 0, [2], 0)], memory.kv)

    written = ~memory.kv.isnan().movedim(-2, 1).flatten(2)
    assert torch.equal(written.all(2), written.any(2))
    assert written.all(2).sum(1).tolist() == [2, 0, 1, 0, 4]


@pytest.mark.parametrize("kernels", NATIVE_NAMES)
def test_a_nan_in_one_sequence_stays_there(model, kernels):
    llama = model(kernels, torch.bfloat16)
    memory = PageMemory(2, 8, llama.layout)
    healthy = Span([1, 2, 3], 0, [0], 1)
    expected = llama.program.run([healthy], memory.kv).clone()
    memory.kv[1] = torch.nan

    logits = llama.program.run([Span([9], 5, [1], 1), healthy], memory.kv)
    assert logits[0].isnan().all()
    assert torch.equal(logits[1:], expected)
    assert torch.equal(llama.program.run([healthy], memory.kv), expected)


def test_a_page_more_than_four_gigabytes_in_is_addressed_correctly(model):
    llama = model(FASTEST, torch.bfloat16)
    small = PageMemory(1, 16, llama.layout).kv
    pages = 2**32 // small.nbytes + 2
    huge = map_zeros(pages * small.nbytes).view(small.dtype).view(pages, *small.shape[1:])

    expected = llama.program.run([Span([1, 2, 3], 0, [0], 1)], small).clone()
    assert torch.equal(llama.program.run([Span([1, 2, 3], 0, [pages - 1], 1)], huge), expected)
    assert torch.equal(huge[-1], small[0])


@pytest.mark.parametrize(
    ("span", "problem"),
    [
        (Span([211], 0, [0], 1), "vocabulary"),
        (Span([-1], 0, [0], 1), "vocabulary"),
        (Span([1], 0, [2], 1), "outside the pool"),
        (Span([1], 0, [-1], 1), "outside the pool"),
        (Span([1], 4, [0], 1), "page table"),
        (Span([1], -1, [0], 1), "page table"),
        (Span([1], 512, [0] * 200, 1), "positions"),
        (Span([1], 0, [0], 2), "outputs"),
        (Span([], 0, [0], 0), "needs tokens"),
    ],
)
def test_indices_are_checked_before_c_follows_them(model, span, problem):
    llama = model(FASTEST, torch.bfloat16)
    with pytest.raises(ValueError, match=problem):
        llama.program.run([span], PageMemory(2, 4, llama.layout).kv)


def test_a_page_moves_as_bytes_and_leaves_the_tail_alone(model):
    layout = model("reference", torch.bfloat16).layout
    source, target = PageMemory(2, 4, layout), PageMemory(3, 4, layout)
    source.kv.normal_()
    target.kv.fill_(7)

    target.scatter(2, 3, source.gather(1, 3))
    target.zero(0)
    assert torch.equal(target.kv[2, ..., :3, :], source.kv[1, ..., :3, :])
    assert (target.kv[2, ..., 3, :] == 7).all()
    assert (target.kv[1] == 7).all()
    assert not target.kv[0].any()
