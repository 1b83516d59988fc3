"""The engine's core on the Triton kernels: two pools, transfers on the device, the cache, and preemption."""

import pytest
import torch

from tenure.engine.api import ROLES, Output, Sampling
from tenure.engine.assembly import ModelRuntime
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.kv.transfer import PageFrame
from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.parts.feed_forward import Dense
from tenure.engine.offload.tier import Tier
from tenure.kernels.shapes import Heads
from tenure.ops.bench.random_models import SHAPES, attention_of, random_program, shape_of
from tests.support.stepping import SteppedStore, Stepper

SAMPLING = Sampling(0.9, seed=1, logprobs=2, repetition_penalty=1.3, frequency_penalty=0.1, logit_bias=((3, 1.0),))


@pytest.fixture(scope="module")
def engine(kernels):
    tiny = shape_of(211, 40, [(attention_of(Heads(2, 1, 64), head_norms=("q", "k")), Dense(50))], positions=64)
    shape = SHAPES["Qwen3-0.6B"] if kernels.device.type == "cuda" else tiny
    program, layout = random_program(shape, kernels, torch.bfloat16, 64), kv_layouts(shape, torch.bfloat16)[0]

    def build(decode_pages, **limits):
        memories = [kernels.memory(pages, 4, layout) for pages in (8, decode_pages)]
        executors = [
            Executor([memory], ModelRunner(program, kernels, [memory.kv], 200, has_states=False)) for memory in memories
        ]
        return Stepper(
            ModelRuntime(
                "random", 64, 200, frozenset(), shape.cache_groups(2, 4), dict(zip(ROLES, executors, strict=True))
            ),
            **limits,
        )

    return build


def samples(rig, key):
    return [event.sample for event in rig.events[key] if isinstance(event, Output)]


def test_a_page_that_was_offloaded_comes_back_with_the_same_bits(engine):
    rig = engine(8, tiers=[Tier("host", 1 << 30, SteppedStore())])
    cold = rig.submit(range(5), 1, salt="", sampling=SAMPLING)
    rig.run()
    cache = rig.workers["prefill"].scheduler._cache
    cache.make_room(0, 1)
    rig.run()
    warm = rig.submit(range(5), 1, salt="", sampling=SAMPLING)
    rig.run()
    assert (samples(rig, warm), rig.cached(warm)) == (samples(rig, cold), 4)
    assert rig.workers["prefill"].summary.tiers["host"].pages["loaded"] == 1


def test_an_answer_is_the_same_bits_alone_and_after_a_cache_hit_chunking_and_preemption(engine):
    alone = engine(8)
    expected = alone.submit(range(5), 6, salt="", sampling=SAMPLING)
    alone.run()

    crowded = engine(5, chunk_tokens=3)
    keys = [crowded.submit(range(5), 6, salt="", sampling=SAMPLING)]
    for name in ("decode", "prefill", "prefill"):
        crowded.step(name)
    keys.append(crowded.submit(range(5), 6, salt="", sampling=SAMPLING))
    crowded.run()
    assert len(samples(alone, expected)) == 6
    assert [samples(crowded, key) for key in keys] == [samples(alone, expected)] * 2
    assert crowded.cached(keys[1])
    assert crowded.events[keys[1]][-1].holder.attempt
    crowded.empty_cache()
    crowded.assert_spotless()


def test_a_page_that_changes_on_the_device_between_the_pools_is_refused(engine):
    def corrupt(frame):
        if isinstance(frame, PageFrame):
            frame.payload.words[-1] ^= 1
        return [frame]

    rig = engine(8)
    rig.network = corrupt
    key = rig.submit([1, 2])
    rig.run()
    assert (rig.failure(key).guard, rig.tokens(key)) == ("G3", [])
    rig.assert_spotless()
