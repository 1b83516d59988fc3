from dataclasses import replace

import pytest
import torch

from tenure.kernels import interface as op
from tenure.kernels import loading, reference
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.kernels.memory import PageMemory
from tenure.kernels.shapes import WHOLE, Features, Heads, Indexer, LatentHeads, Routing, Storage
from tenure.kernels.trial import try_kernels
from tenure.kernels.weights import dense
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tests.support.models import NATIVE_NAMES, kernels_named

FP8 = Storage("e4m3", (128, 128))
GLM = Features(LatentHeads(64, 512, 64), False, Indexer(32, 128, 2048), Routing(256, 8, "sigmoid", scale=2.5), FP8)
DEEPSEEK = Features(LatentHeads(128, 512, 64), routing=Routing(256, 8, "sigmoid", True, 2.5, 8, 4), storage=FP8)
GRANITE = Features(Heads(16, 8, 64), routing=Routing(32, 8))
SOUND = [
    (Features(Heads(32, 8, 128), slides=True), 32),
    (Features(Heads(1, 1, 2)), 1),
    (Features(Heads(14, 2, 64)), 4096),
    (Features(Heads(32, 4, 128), routing=Routing(128, 8, normalise=False), storage=FP8), 32),
    (Features(LatentHeads(20, 512, 64), routing=Routing(64, 4, "sigmoid", scale=1.8)), 32),
    (Features(LatentHeads(4, 16, 8), False, Indexer(32, 16, 8), Routing(8, 2, "sigmoid", scale=2.5)), 7),
    *((features, 32) for features in (GLM, DEEPSEEK, GRANITE)),
    *((features._replace(quantize=bits), 32) for features in (GLM, GRANITE) for bits in ("int8", "int4")),
    (GRANITE._replace(storage=Storage("int8", (1, WHOLE), integer_products=True)), 32),
    (DEEPSEEK._replace(storage=Storage("int4", (1, 32))), 32),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kernels", NATIVE_NAMES)
def test_sound_kernels_pass(kernels, dtype):
    for features, page_size in SOUND:
        try_kernels(kernels_named(kernels), features, dtype, page_size)


@pytest.mark.parametrize(
    ("features", "kind", "spoil"),
    [
        (SOUND[0][0], op.Attend, lambda step: {"sliding_window": step.sliding_window and step.sliding_window + 1}),
        (GLM, op.AttendLatent, lambda step: {"chosen": None}),
        (GLM, op.Rotate, lambda step: {"interleaved": not step.interleaved}),
        (GLM, op.Normalise, lambda step: {"bias": None}),
        (GLM, op.Experts, lambda step: {"bias": None}),
        (GLM, op.HeadProduct, lambda step: {"weight": dense(step.weight).roll(1, 0)}),
        (DEEPSEEK, op.Experts, lambda step: {"routing": step.routing._replace(chosen_groups=8)}),
        (GRANITE, op.Experts, lambda step: {"routing": step.routing._replace(normalise=False)}),
        (GRANITE._replace(quantize="int8"), op.Product, lambda step: {"weight": replace(step.weight, balance=None)}),
        (
            GRANITE._replace(quantize="int4"),
            op.Product,
            lambda step: {"weight": replace(step.weight, precision="int8")},
        ),
    ],
    ids=[
        "window",
        "indexer",
        "rope",
        "LayerNorm",
        "router's bias",
        "heads",
        "groups",
        "experts' weights",
        "rotation",
        "levels",
    ],
)
def test_the_start_up_test_notices_a_fault_in_each_operation(features, kind, spoil):
    class Spoiled(reference.ReferenceKernels):
        def compile(self, ops, dtype, max_rows):
            return super().compile([s._replace(**spoil(s)) if isinstance(s, kind) else s for s in ops], dtype, max_rows)

    with pytest.raises(Unsupported, match="differ from the reference"):
        try_kernels(Spoiled(), features, torch.bfloat16, 32)


@pytest.mark.parametrize("features", [GLM._replace(routing=None), GLM._replace(indexer=None), GRANITE])
def test_the_start_up_test_notices_ties_that_go_to_the_highest_index(monkeypatch, features):
    def highest_first(scores, count):
        return len(scores) - 1 - scores.flip(0).sort(descending=True, stable=True).indices[:count]

    monkeypatch.setattr(reference, "_best", highest_first)  # the native kernels now differ from it only in ties
    with pytest.raises(Unsupported, match="differ from the reference"):
        try_kernels(kernels_named(NATIVE_NAMES[0]), features, torch.bfloat16, 32)


def bent(change):
    class Bent(reference.ReferenceKernels):
        def compile(self, ops, dtype, max_rows):
            program = super().compile(ops, dtype, max_rows)
            run = program.run
            program.run = lambda spans, kv: change(run, spans, kv)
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
