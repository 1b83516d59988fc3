"""The real model, and small random ones."""

import shutil

import pytest
import torch

from tenure.engine.models.files import ModelFiles
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.kernels.reference import ReferenceKernels
from tests.support.devices import triton_kernels
from tests.support.system import require

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

try:
    from tenure.kernels.cpu._native import instruction_sets
    from tenure.kernels.cpu.backend import CpuKernels

    NATIVE = instruction_sets()
except ImportError:
    NATIVE = []

NATIVE_NAMES = NATIVE or ["unbuilt"]
FASTEST = NATIVE_NAMES[0]


def kernels_named(name, threads=2):
    if name == "reference":
        return ReferenceKernels()
    if name == "triton":
        return triton_kernels()
    require(NATIVE, "a C compiler, to build the native kernels")
    return CpuKernels(name, threads)


def write_random_model(
    folder, family="llama", seed=0, stored=torch.bfloat16, shard="1GB", save_original_format=True, **config
):
    """Sizes that no tile divides, and weights large enough that every input matters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 22, "max_position_embeddings": 512}
    torch.manual_seed(seed)
    settings = sizes | heads | {"initializer_range": 0.15, "pad_token_id": None} | config
    if "kv_lora_rank" in config:
        del settings["head_dim"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    randomised(model).to(stored).save_pretrained(
        folder, max_shard_size=shard, save_original_format=save_original_format
    )
    return ModelFiles(str(folder), folder)


def randomised(model):
    for name, weight in model.state_dict().items():  # this includes a router's bias, which starts at zero
        if "bias" in name:
            weight.normal_(0, 0.1 if "e_score" in name or "expert_bias" in name else 0.5)
        elif name.endswith(".sinks"):
            weight.normal_(0, 2)
        elif "norm" in name or name.endswith(("scale", "scalar")):
            weight.uniform_(0.5, 1.5)
        elif name.endswith((".A_log", ".D")):  # some states fade within a token or two, and others last
            weight.uniform_(-4, 1)
        elif "conv" in name and weight.ndim == 3:
            weight.normal_(0, 0.5)
    return model


def with_tokenizer(folder, checkpoint):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint.file(name), folder)
    return folder


@pytest.fixture(scope="session")
def real_checkpoint():
    return ModelFiles.locate(REAL_MODEL)


@pytest.fixture(scope="session")
def vocabulary(real_checkpoint):
    return Vocabulary(real_checkpoint)


@pytest.fixture(scope="session")
def template(real_checkpoint, vocabulary):
    return ChatTemplate(real_checkpoint, vocabulary)


@pytest.fixture(scope="session")
def hf_tokenizer(real_checkpoint):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_checkpoint.folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, real_checkpoint):
    """A folder with the real tokenizer and a random model, whose embedding table is padded past the vocabulary."""
    folder = tmp_path_factory.mktemp("tiny-model")
    write_random_model(folder, vocab_size=49152 + 4096, max_position_embeddings=4096, tie_word_embeddings=True)
    return with_tokenizer(folder, real_checkpoint)
