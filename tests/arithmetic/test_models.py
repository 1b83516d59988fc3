"""Whole models with awkward weights, and in awkward surroundings."""

import ctypes
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.arithmetic import checkpoints, golden
from tests.arithmetic.answers import Question, engine_logits, engine_sample, plain_logits
from tests.arithmetic.awkward import assert_same
from tests.arithmetic.models import MODELS
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named
from tests.support.system import require

TOKENS = golden.Vector("", "", None, 20).tokens
# A model, and the factors for its tensors whose names match.
CHANGES = {
    "subnormal logits": ("granite", {"model.norm": 2**-130}),
    "subnormal scales": ("llama-fp8", {"scale": 2**-125, "embed": 2**-130, "layernorm": 2**60}),
    "tiny values": ("llama", {"v_proj": 2**-53, "o_proj": 2**53}),
    "subnormal values": ("llama", {"v_proj": 2**-128, "o_proj": 2**126}),
    "one key takes all": ("qwen2", {"q_proj": 64}),
    "keys all alike": ("qwen2", {"k_proj": 0}),
    "closed and open gates": ("llama", {"gate_proj": 64}),
    "experts that tie": ("qwen3_moe", {"mlp.gate.weight": 0}),
    "one expert takes all": ("qwen3_moe-unnormalised", {"mlp.gate.weight": 256}),
    "groups that tie": ("deepseek_v3", {"mlp.gate.weight": 256, "e_score": 0}),
    "experts that all score 0": ("deepseek_v3", {"mlp.gate.weight": 256, "e_score": 64}),
    "indexer that ties": ("glm_moe_dsa", {"weights_proj": 0}),
    "indexer that overflows": ("glm_moe_dsa", {"weights_proj": 2**60, "wq_b": 2**58, "k_norm": 2**12}),
    "indexer of NaN": ("glm_moe_dsa", {"k_norm": np.nan}),
    "states that forget at once": ("qwen3_next", {"A_log": 64, "dt_bias": 64}),
    "keys of no length": ("qwen3_5", {"in_proj_qkv": 2**-54, "in_proj_b": 64}),
    "subnormal states": ("nemotron_h", {"conv1d": 2**-66, "mixer.D": 0, "mixer.norm": 2**126}),
    "sinks that take all or nothing": ("gpt_oss", {"sinks": 1024, "gate_up_proj": 64}),
    "logits far beyond their cap": ("gemma4", {"model.norm": 256, "gate_proj": 2**50, "up_proj": 2**-50}),
    "nothing but zeros": ("llama", {"o_proj": 0, "up_proj": 0, "0.input_layernorm": 0}),
}


def changed(folder, name):
    model, factors = CHANGES[name]
    tensors = checkpoints.tensors_of(MODELS[model])
    for pattern, factor in factors.items():
        matching = [name for name in tensors if pattern in name]
        assert matching
        tensors |= {name: tensors[name].float() * float(factor) for name in matching}
    return checkpoints.write(folder, MODELS[model], tensors)


def each_ones_logits(files, dtype, quantize):
    found = engine_logits([kernels_named(name) for name in NATIVE_NAMES], files, dtype, quantize, TOKENS)
    return zip(NATIVE_NAMES, (logits for logits, _ in found), strict=True)


@pytest.mark.parametrize("quantize", [None, pytest.param("int4", marks=pytest.mark.long)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CHANGES)
def test_awkward_weights_give_the_pages_logits(name, dtype, quantize, tmp_path):
    files = changed(tmp_path, name)
    expected = plain_logits(files, dtype, quantize, TOKENS)
    for kernels, found in each_ones_logits(files, dtype, quantize):
        assert_same(found, expected, kernels)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("model", ["mistral-float16", "glm_moe_dsa"])
def test_a_token_that_is_not_finite_never_gives_another_position_a_wrong_number(model, dtype, tmp_path):
    tensors = checkpoints.tensors_of(MODELS[model])
    tensors["model.embed_tokens.weight"][TOKENS[9], 3] = np.inf
    files = checkpoints.write(tmp_path, MODELS[model], tensors)
    expected = plain_logits(files, dtype, None, TOKENS)
    assert np.isfinite(expected[:9]).all()
    assert np.isnan(expected[9]).all()
    for kernels, found in each_ones_logits(files, dtype, None):
        assert_same(found[:6], expected[:6], kernels)  # these are in earlier steps
        assert_same(found, np.where(np.isnan(found), np.nan, expected), kernels)


def flush_subnormals():
    assert torch.set_flush_denormal(True)


def round_towards_zero():
    assert ctypes.CDLL(None).fesetround(0xC00 if platform.machine() == "x86_64" else 0xC00000) == 0


@pytest.mark.parametrize("upset", [flush_subnormals, round_towards_zero])
@pytest.mark.parametrize(
    ("name", "dtype", "quantize"), [("subnormal logits", "float32", "int8"), ("subnormal scales", "bfloat16", None)]
)
def test_the_flags_of_the_calling_thread_decide_nothing(upset, name, dtype, quantize, tmp_path):
    """The thread starts the kernels' own threads, which inherit its flags, and then loads and runs the model."""
    files = changed(tmp_path, name)
    questions = [Question(TOKENS[:9], TOKENS[9:], settings) for settings in golden.SETTINGS]

    def answer(name):
        [(logits, fingerprint)] = engine_logits([kernels := kernels_named(name)], files, dtype, quantize, TOKENS)
        return logits.tobytes(), fingerprint, [engine_sample(kernels, logits[-1], one) for one in questions]

    with ThreadPoolExecutor(1, initializer=upset) as thread:
        for kernels in NATIVE_NAMES:
            assert thread.submit(answer, kernels).result() == answer(kernels)


class TorchsPart(TorchDispatchMode):
    """Notes each of torch's operations that gives floats."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not operation.is_view:
            name = operation.overloadpacket.__name__
            source = arguments[1 if name == "copy_" else 0] if name in ("copy_", "_to_copy") else result
            self.names.add(name if result.dtype in (source.dtype, torch.float32) else "round")
        return result


@pytest.mark.parametrize(
    ("model", "quantize"),
    [
        ("granitemoe", "int4"),
        ("mistral-float16", None),
        ("llama-w4a16-zeros", "int8"),
        ("llama-w8a8", None),
        ("glm_moe_dsa-fp8", None),
        ("qwen3_5", None),
        ("gpt_oss", None),
        ("gemma4", None),
        ("gemma4-experts", None),
        ("ministral3", None),
        ("bert", None),
        ("roberta-reranker", "int8"),
        ("nemotron_h-latent", "int8"),
    ],
)
def test_torch_only_moves_and_widens_numbers(model, quantize, tmp_path, monkeypatch):
    """So no release of torch, and none of its own instruction sets, decides a bit. The start-up test decides none."""
    monkeypatch.setattr("tenure.kernels.trial_model.TrialModel.following", lambda _, ops: ops)
    vector = golden.Vector(model, "bfloat16", quantize, len(golden.SETTINGS))
    files = vector.files(tmp_path)
    with TorchsPart() as part:
        vector.by_engine(files, kernels_named(FASTEST))
    moves = {"_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy_", "index", "index_put_", "stack"}
    assert "copy_" in part.names
    assert part.names <= moves | {"abs", "empty", "fill_", "ones", "ones_like", "repeat", "zeros", "zeros_like"}


def test_the_kernels_ask_nothing_of_the_maths_library():
    def symbols(*arguments):
        listing = subprocess.run([nm, "--dynamic", *arguments], capture_output=True, text=True, check=True).stdout
        return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}

    native, nm = pytest.importorskip("tenure.kernels.cpu._native"), require(shutil.which("nm"), "nm")
    libraries = [one.path for one in psutil.Process().memory_maps() if re.search(r"/libm(-[\d.]+)?\.so", one.path)]
    offered, wanted = symbols("--defined-only", require(libraries, "glibc")[0]), symbols("-u", native.__file__)
    assert "expf" in offered
    assert "pthread_create" in wanted
    assert wanted & offered == set()
