import random

import pytest
import torch

from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.parts.feed_forward import Dense, Mixture
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.parts.recurrent import DeltaRule
from tenure.engine.models.rope import Rope
from tenure.kernels.interface import Draw, KvLayout, Span
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import (
    IDENTITY,
    MXFP4,
    NVFP4,
    SILU,
    WHOLE,
    Activation,
    Heads,
    Indexer,
    LatentHeads,
    Recurrence,
    Routing,
    Storage,
)
from tenure.kernels.trial import rehearse
from tenure.ops.bench.random_models import SHAPES, attention_of, random_program, shape_of
from tests.support.random_shapes import adapter_page_of
from tests.support.trials import FP8, PUBLISHED, Needs, published

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CPU = torch.device("cpu")


def small(heads, **more):
    return shape_of(211, 72, [(attention_of(heads, **more), Dense(101))], positions=2048)


LATENT = LatentAttention(LatentHeads(3, 20, 10), 34, 24, 28, 34**-0.5, Rope(10), indexer=Indexer(32, 16, 70))
SPARSE = shape_of(211, 72, [(LATENT, Mixture(Routing(4, 2, "sigmoid"), 37), Dense(37))], positions=2048)
DELTA_RULE = DeltaRule(Recurrence(1, 1, 4, 4, delta_rule=True), 4)
HYBRID = shape_of(211, 72, [(DELTA_RULE, Dense(9)), (attention_of(Heads(1, 1, 16)), Dense(9))], positions=64)


TINY, ROUTING = Heads(2, 2, 22), Routing(3, 2)
NEEDS = {
    "window": (Needs().attention(Heads(9, 3, 64), window=9, sinks=True).products(), 32),
    "softmax experts": (Needs(DTYPES[1]).attention(Heads(7, 1, 128)).experts(Routing(5, 2, normalise=False)), 16),
    "FP8": (Needs(DTYPES[2], Storage("e4m3", (16, 24))).attention(TINY).products(), 3),
    "latent, with groups": (
        Needs().latent(LatentHeads(2, 512, 64)).experts(Routing(12, 3, "sigmoid", True, 2.5, 4, 2)),
        32,
    ),
    "sparse": (Needs(storage=FP8).latent(LatentHeads(17, 20, 10), Indexer(32, 128, 2048)), 5),
    "int4": (Needs(quantize="int4").attention(TINY).products().experts(ROUTING), 32),
    "int8": (Needs(DTYPES[1], quantize="int8").latent(LatentHeads(2, 20, 10)).products(), 32),
    "W8A8": (Needs(storage=Storage("int8", (1, WHOLE), integer_products=True)).attention(TINY).products(), 32),
    "W4A16": (Needs(DTYPES[2], Storage("int4", (1, 32))).attention(TINY).products().experts(ROUTING), 32),
    "large heads": (
        Needs(DTYPES[2])
        .attention(Heads(9, 1, 512), pairs=64, norms=3, scales=True, sinks=True)
        .attention(Heads(2, 1, 256), window=9),
        32,
    ),
    "states": (Needs().attention(Heads(1, 1, 8)).scan(Recurrence(2, 1, 10, 6, delta_rule=True)), 32),
}


@pytest.mark.parametrize("name", NEEDS)
def test_every_kernel_passes_the_start_up_test(kernels, name):
    needs, page_size = NEEDS[name]
    needs.try_on(kernels, page_size)


@pytest.mark.long
@pytest.mark.parametrize("storage", [MXFP4, NVFP4, Storage("uint4", (1, 32)), Storage("uint8", (1, 64))], ids=str)
def test_every_encoding_passes_the_start_up_test(kernels, storage):
    clamped = Activation("clamped_silu", 7, 1.702)
    Needs(storage=storage).attention(TINY).products().experts(ROUTING, biases=True, activation=clamped).try_on(kernels)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="these sizes take the interpreter too long")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_start_up_test_passes_at_published_sizes(kernels, name, dtype):
    published(name, dtype).try_on(kernels)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_product_is_right_and_a_row_has_the_same_bits_in_any_tile_and_place(kernels, dtype, gated):
    from tenure.kernels.gpu.product import TILES, multiply

    torch.manual_seed(0)
    x, gate, up = (torch.randn(rows, 150).to(kernels.device, dtype) for rows in (131, 70, 70))
    exact = x.double() @ gate.double().T
    exact = torch.nn.functional.silu(exact) * (x.double() @ up.double().T) if gated else exact

    def product(x, tile):
        out = torch.full((len(x) + 1, 75), torch.nan, device=kernels.device)
        multiply(x, gate, out[:-1, :70], up=up if gated else None, activation=SILU if gated else IDENTITY, tile=tile)
        assert out.isfinite().sum() == 70 * len(x)
        return out[:-1, :70]

    results = [product(x, tile) for tile in TILES]
    torch.testing.assert_close(results[0].double(), exact, atol=1e-3, rtol=1e-4)
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.equal(product(x[77:78].clone(), None), results[0][77:78])


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(small(Heads(4, 1, 128)), DTYPES[0]), (small(Heads(3, 1, 64), window=500), DTYPES[2]), (SPARSE, DTYPES[2])],
    ids=["dense", "window", "sparse"],
)
def test_logits_are_the_references_and_the_same_bits_however_a_sequence_is_cut_paged_and_batched(kernels, shape, dtype):
    """The sequence ends in its third split or past the top-k, and every slot that it has not written is NaN."""
    chance, start, count = random.Random(0), 150 if shape is SPARSE else 1000, 40
    past = torch.randn(start, *next(iter(shape.caches.values())), generator=torch.Generator().manual_seed(0)).to(dtype)
    tokens = chance.choices(range(211), k=count)

    def logits(owner, page_size, cuts, neighbours=0):
        program, pages = random_program(shape, owner, dtype, 128, CPU), -(-(start + count) // page_size)
        kv = owner.memory(pages + neighbours, page_size, kv_layouts(shape, dtype)[0]).kv.fill_(torch.nan)
        order = chance.sample(range(pages + neighbours), pages + neighbours)
        slots = torch.arange(start)
        kv[torch.tensor(order)[slots // page_size], ..., slots % page_size, :] = past.to(kv.device)
        others, rows = [Span([n], 0, [[page]], 1) for n, page in enumerate(order[pages:])], []
        for length in cuts:
            span = Span(tokens[len(rows) :][:length], start + len(rows), [order[:pages]], length)
            rows += program.run([*others, span], [kv])[neighbours:].cpu().clone()
        return torch.stack(rows)

    whole = logits(kernels, 32, [count])
    torch.testing.assert_close(
        whole, logits(ReferenceKernels(), 32, [count]), atol=1e-4 if dtype == DTYPES[2] else 0.05, rtol=0
    )
    assert torch.equal(logits(kernels, 16, [1, 22, 1, 1, 15]), whole)
    assert torch.equal(logits(kernels, 7, [38, 1, 1], neighbours=2), whole)


def test_a_step_writes_its_own_slots_and_its_padding_only_the_scratch_page(kernels):
    shape = small(Heads(2, 1, 64))
    program, memory = (
        random_program(shape, kernels, DTYPES[0], 8),
        kernels.memory(5, 4, kv_layouts(shape, DTYPES[0])[0]),
    )
    memory.kv.fill_(torch.nan)
    program.run([Span([1] * 6, 0, [[4, 0]], 0)], [memory.kv])
    for position in range(2):  # on a GPU, the second is a graph's replay
        logits = program.run(
            [Span([5], position, [[2]], 1), Span([5], position, [[3]], 1), Span([5], 6 + position, [[4, 0]], 1)],
            [memory.kv],
        )
        assert torch.equal(logits[0], logits[1])

    assert (~memory.kv.isnan()).movedim(-2, 1).flatten(2).all(2).sum(1).tolist() == [4, 0, 2, 2, 4, 1]
    with pytest.raises(ValueError, match="outside the pool"):
        program.run([Span([1], 0, [[5]], 1)], [memory.kv])


def test_a_page_more_than_two_billion_numbers_in_is_addressed_correctly(kernels):
    shape = small(Heads(2, 1, 64))
    program, near = (
        random_program(shape, kernels, DTYPES[0], 8),
        kernels.memory(1, 16, kv_layouts(shape, DTYPES[0])[0]).kv,
    )
    last = 2**31 // near[0].numel() + 1
    far = near.new_empty(last + 2, *near.shape[1:])  # the system commits only what is touched
    for span in (Span([1, 2, 3], 0, [[0]], 1), Span([4], 3, [[0]], 1)):
        expected = program.run([span], [near]).clone()
        assert torch.equal(program.run([span._replace(tables=[[last]])], [far]), expected)


def test_pages_move_with_a_standard_checksum_and_are_scrubbed_alone(kernels):
    source, target = (kernels.memory(3, 600, KvLayout((2,), 2, DTYPES[2])) for _ in range(2))
    source.kv[1].view(torch.uint8)[:, :2] = torch.arange(32, dtype=torch.uint8).view(2, 2, 8)
    payload = source.gather(1, 2)
    assert (bytes(payload), payload.crc32c()) == (bytes(range(32)), 0x46DD794E)  # RFC 3720, B.4

    source.kv.normal_()
    target.kv.fill_(7)
    payload = source.gather(1, 599)
    for page, form in ((0, payload), (2, bytes(payload))):
        target.scatter(page, 599, form)
        assert torch.equal(target.kv[page, :, :599], source.kv[1, :, :599])
    target.zero(0)
    assert [int((page == 7).sum()) for page in target.kv] == [0, 2400, 4, 2400]
    assert not target.kv[0].any()

    checksums = {payload.crc32c()}
    for word in (0, 1023, 1024, -1):
        payload.words[word] ^= 1
        checksums.add(payload.crc32c())
    assert len(checksums) == 5


def test_the_sampler_chooses_as_the_reference_does(kernels):
    chance, logits = random.Random(0), torch.randn(16, 5000, generator=torch.Generator().manual_seed(0)) * 4
    logits[0, 4999], logits[1, 5], logits[2], logits[3, :4500] = torch.nan, torch.inf, -torch.inf, -torch.inf
    settings = [
        (0, 0, 1, 0),
        (1e-300, 0, 1, 0),
        (1, 0, 0, 0),
        (1, 0, 1, 1),
        (0.7, 40, 0.9, 0),
        (2, 9, 1, 0),
        (1, 0, 0.8, 0.01),
        (1, 9999, 1, 0),
    ]
    draws = [Draw(*settings[row % 8], chance.random()) for row in range(15)] + [Draw(1, 3, 1, 0, 1 - 2**-53)]
    assert kernels.sample(logits.to(kernels.device), draws) == ReferenceKernels().sample(logits, draws)


def test_a_model_has_the_same_bits_at_every_size_of_step(kernels):
    tiny = (small(Heads(1, 1, 64)), 34), (HYBRID, 3)
    for shape, rows in [(shape, 2048) for shape in SHAPES.values()] if kernels.device.type == "cuda" else tiny:
        is_quick = kernels.device.type == "cuda"  # the interpreter rehearses adapters in a long test
        adapter_page = adapter_page_of(shape, DTYPES[0], kernels.device) if is_quick else None
        program = random_program(shape, kernels, DTYPES[0], rows)
        rehearse(kernels, program, kv_layouts(shape, DTYPES[0]), 32, rows, adapter_page)


def test_the_benchmark_runs_each_kernel(kernels):
    from tenure.ops.bench.gpu import Bench

    bench = Bench(kernels, lambda work: (work(), 1e-6)[1], prompt=4, batch=2, limit_side=8)
    timed = {figure.name.partition(",")[0] for figure in bench.figures(HYBRID, True) if figure.unit == "us"}
    assert len(timed) == 20
