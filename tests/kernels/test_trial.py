from dataclasses import replace
from functools import partial

import pytest
import torch

from tenure.kernels import interface as op
from tenure.kernels import loading, reference, reference_operations
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.kernels.memory import PageMemory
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
from tenure.kernels.weights import dense
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tests.support.models import NATIVE_NAMES, kernels_named
from tests.support.trials import FP8, GELU, PUBLISHED, Needs, published


def sound(dtype):
    yield from ((published(name, dtype, FP8), 32) for name in ("GLM-5.3", "DeepSeek-V3"))
    yield from ((published(name, dtype), 32) for name in ("Granite 3.1", "Qwen3.5"))
    yield Needs(dtype).attention(Heads(1, 1, 2)), 1
    yield Needs(dtype).attention(Heads(14, 2, 64)), 4096
    yield Needs(dtype, FP8).attention(Heads(32, 4, 128)).experts(Routing(128, 8, normalise=False)), 32
    yield Needs(dtype).latent(LatentHeads(20, 512, 64)).experts(Routing(64, 4, "sigmoid", scale=1.8)), 32
    yield Needs(dtype).latent(LatentHeads(4, 16, 8), Indexer(32, 16, 8)).experts(Routing(8, 2, "sigmoid")), 7
    for bits in ("int8", "int4"):
        yield from ((published("GLM-5.3", dtype, FP8, bits), 32), (published("Granite 3.1", dtype, quantize=bits), 32))
    yield published("Granite 3.1", dtype, Storage("int8", (1, WHOLE), integer_products=True)), 32
    yield published("DeepSeek-V3", dtype, Storage("int4", (1, 32))), 32
    for storage in (MXFP4, NVFP4, Storage("uint4", (1, 128), integer_products=True), Storage("uint8", (1, 32))):
        yield Needs(dtype, storage).attention(Heads(1, 1, 2)).products().experts(Routing(8, 2)), 32


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        *((name, torch.bfloat16) for name in NATIVE_NAMES),
        (NATIVE_NAMES[0], torch.float32),
        *(pytest.param(name, torch.float32, marks=pytest.mark.long) for name in NATIVE_NAMES[1:]),
    ],
)
def test_sound_kernels_pass(kernels, dtype):
    for needs, page_size in sound(dtype):
        needs.try_on(kernels_named(kernels), page_size)


@pytest.mark.parametrize("name", PUBLISHED)
def test_sound_kernels_pass_at_published_sizes(name):
    published(name, storage=MXFP4 if name == "gpt-oss" else None).try_on(kernels_named(NATIVE_NAMES[0]))


def small(**more):
    return Needs(**more).attention(Heads(4, 2, 16), window=9, pairs=4, norms=3, sinks=True, scales=True)


SMALL, SPARSE = small().products(GELU).small_operations(), Needs().latent(LatentHeads(4, 16, 8), Indexer(32, 16, 8))
DELTA, MAMBA = (small().scan(Recurrence(4, 2, 128, 16, delta_rule)) for delta_rule in (True, False))
GROUPED = small().experts(Routing(256, 8, "sigmoid", True, 2.5, 8, 4))
BIASED = small().experts(Routing(32, 8), biases=True, scales=True, activation=Activation("clamped_silu", 7), add=False)
FAULTS = {
    "window": (SMALL, op.Attend, lambda step: {"sliding_window": step.sliding_window + 1}),
    "sinks": (SMALL, op.Attend, lambda step: {"sinks": None}),
    "sinks among many keys": (Needs().attention(Heads(4, 2, 16), sinks=True), op.Attend, lambda step: {"sinks": None}),
    "partial rope": (SMALL, op.StoreKv, lambda step: {"rotations": step.rotations.repeat(1, 1, 2)}),
    "values' norm": (SMALL, op.StoreKv, lambda step: {"norms": step.norms[:2]}),
    "query scales": (SMALL, op.StoreKv, lambda step: {"query_scales": None}),
    "gate's activation": (SMALL, op.GatedProduct, lambda step: {"activation": SILU}),
    "adapter's update": (SMALL, op.Product, lambda step: {"lora": ()}),
    "adapter's update to up": (SMALL, op.GatedProduct, lambda step: {"lora": step.lora[:3]}),
    "adapter's flags": (SMALL, op.Product, lambda step: {"lora": [one._replace(flag=0) for one in step.lora]}),
    "adapter's heads": (SPARSE, op.HeadProduct, lambda step: {"lora": step.lora[1:]}),
    "activation": (SMALL, op.Activate, lambda step: {"activation": IDENTITY}),
    "activation's scale": (SMALL, op.Activate, lambda step: {"scale": 1}),
    "norm's sum": (SMALL, op.RmsNorm, lambda step: {"add": False}),
    "copy": (SMALL, op.Copy, lambda step: {"at": 0}),
    "norm's parts": (DELTA, op.RmsNorm, lambda step: {"parts": 1}),
    "oldest tap": (DELTA, op.Convolve, lambda step: {"weight": step.weight[1:]}),
    "convolution's bias": (DELTA, op.Convolve, lambda step: {"bias": None}),
    "decay": (DELTA, op.Scan, lambda step: {"constants": step.constants * torch.tensor([[0], [1], [1]])}),
    "step limits": (MAMBA, op.Scan, lambda step: {"step_limits": (0, 99)}),
    "overlapping states": (MAMBA, op.Scan, lambda step: {"offset": 0}),
    "indexer": (SPARSE, op.AttendLatent, lambda step: {"chosen": None}),
    "rope": (SPARSE, op.Rotate, lambda step: {"interleaved": not step.interleaved}),
    "LayerNorm": (SPARSE, op.Normalise, lambda step: {"bias": None}),
    "heads": (SPARSE, op.HeadProduct, lambda step: {"weight": dense(step.weight).roll(1, 0)}),
    "router's bias": (GROUPED, op.Experts, lambda step: {"bias": None}),
    "groups": (GROUPED, op.Experts, lambda step: {"routing": step.routing._replace(chosen_groups=8)}),
    "experts' weights": (BIASED, op.Experts, lambda step: {"routing": step.routing._replace(normalise=False)}),
    "experts' biases": (BIASED, op.Experts, lambda step: {"biases": None}),
    "experts' scales": (BIASED, op.Experts, lambda step: {"scales": None}),
    "experts' sum": (BIASED, op.Experts, lambda step: {"add": True}),
    "clamp": (BIASED, op.Experts, lambda step: {"activation": step.activation._replace(limit=99)}),
    "rotation": (
        small(quantize="int8").products(),
        op.Product,
        lambda step: {"weight": replace(step.weight, balance=None)} if step.add else {},
    ),
    "levels": (
        small(quantize="int4").products(),
        op.Product,
        lambda step: {"weight": replace(step.weight, precision="int8")} if step.add else {},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_start_up_test_notices_a_fault_in_each_operation(fault):
    needs, kind, spoil = FAULTS[fault]

    class Spoiled(reference.ReferenceKernels):
        def compile(self, ops, dtype, max_rows):
            return super().compile([s._replace(**spoil(s)) if isinstance(s, kind) else s for s in ops], dtype, max_rows)

    with pytest.raises(Unsupported, match="differ from the reference"):
        needs.try_on(Spoiled())


@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize("needs", [DELTA, small().convolution(8, taps=2)], ids=["scan", "convolution"])
def test_the_start_up_test_notices_a_state_that_keeps_the_wrong_drafts(monkeypatch, needs, kept):
    settle = reference.ReferenceProgram.settle
    monkeypatch.setattr(reference.ReferenceProgram, "settle", lambda own, spans, _, kv: settle(own, spans, [kept], kv))
    with pytest.raises(Unsupported, match="other bits when decoding"):
        needs.try_on(reference.ReferenceKernels())


def test_the_start_up_test_notices_a_state_that_is_only_partly_scrubbed():
    class Memory(PageMemory):
        def zero(self, page):
            self.kv[page, ..., :1024] = 0

    with pytest.raises(Unsupported, match="do not scrub"):
        DELTA.try_on(type("Kernels", (reference.ReferenceKernels,), {"memory": Memory})())


def test_a_deep_model_has_no_longer_a_start_up_test_than_its_first_layers():
    deep = small()
    for layer in range(3):
        deep.more(*(step._replace(layer=layer) for step in small().ops)).products(GELU).small_operations()
    assert len(list(deep.trial().forward())) == len(list(SMALL.trial().forward()))


@pytest.mark.parametrize("needs", [SPARSE, GROUPED, BIASED], ids=["keys", "sigmoid experts", "softmax experts"])
def test_the_start_up_test_notices_ties_that_go_to_the_highest_index(monkeypatch, needs):
    def highest_first(scores, count):
        return len(scores) - 1 - scores.flip(0).sort(descending=True, stable=True).indices[:count]

    monkeypatch.setattr(
        reference_operations, "_best", highest_first
    )  # the native kernels now differ from it only in ties
    with pytest.raises(Unsupported, match="differ from the reference"):
        needs.try_on(kernels_named(NATIVE_NAMES[0]))


def bent(change):
    class Bent(reference.ReferenceKernels):
        def compile(self, ops, dtype, max_rows):
            program = super().compile(ops, dtype, max_rows)
            run = program.run
            program.run = lambda spans, kv, adapters=None: change(partial(run, adapters=adapters), spans, kv)
            return program

    return Bent()


class NoAttention(reference.ReferenceKernels):
    def compile(self, ops, dtype, max_rows):
        return super().compile(
            [s._replace(weight=s.weight * 0) if getattr(s, "add", False) else s for s in ops], dtype, max_rows
        )


class Unscrubbed(reference.ReferenceKernels):
    memory = type("Memory", (PageMemory,), {"zero": lambda self, page: None})


class Greedy(reference.ReferenceKernels):
    def sample(self, logits, draws):
        return logits.argmax(1).tolist()


@pytest.mark.parametrize(
    ("kernels", "fault"),
    [
        (NoAttention(), "differ from the reference"),
        (bent(lambda run, spans, kv: run(spans, kv) + 0 * kv[0].sum()), "differ from the reference"),
        (bent(lambda run, spans, kv: run(spans, kv) + 1e-5 * spans[0].outputs), "other bits"),
        (Unscrubbed(), "do not scrub"),
        (Greedy(), "sample other tokens"),
    ],
    ids=["attention lost", "unwritten slots read", "depends on the batch", "no scrub", "sampler"],
)
def test_faulty_kernels_never_serve(tiny_model, monkeypatch, kernels, fault):
    monkeypatch.setattr("tenure.ops.loading.models.choose_kernels", lambda *_: kernels)
    with pytest.raises(BadSettings, match=fault):
        load(Settings(model=str(tiny_model)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused_and_never_replaced_by_the_cpu(tiny_model):
    with pytest.raises(BadSettings, match="--device is cuda, but torch"):
        load(Settings(model=str(tiny_model), device="cuda"))


@pytest.mark.parametrize("name", NATIVE_NAMES)
def test_kernels_that_are_one_bit_out_may_not_serve(name, monkeypatch):
    def rotations(*given, sound=loading.rotations):
        return sound(*given).nextafter(torch.tensor(2.0))

    assert choose_kernels("cpu", "native", 2, name).arithmetic == "1"
    monkeypatch.setattr(loading, "rotations", rotations)
    with pytest.raises(Unsupported, match="do not give the bits that arithmetic 1 defines"):
        choose_kernels("cpu", "native", 2, name)
