import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tenure.engine.models.checkpoint import Checkpoint, ModelError
from tenure.engine.models.llama import load_llama
from tests.support.forward import logits_of, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, REAL_MODEL, kernels_named, write_random_llama
from tests.support.system import ROOT


def oracle(name, dtype, tokens):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(torch.tensor([tokens])).logits[0].float()


@pytest.fixture(scope="module")
def passage(hf_tokenizer):
    """Real prose, with what transformers makes of it in both precisions."""
    tokens = hf_tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))[:300]
    return tokens, oracle(REAL_MODEL, torch.float32, tokens), oracle(REAL_MODEL, torch.bfloat16, tokens)


@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference"])
def test_bfloat16_logits_are_closer_to_float32_than_transformers_own(real_checkpoint, passage, kernels):
    """The tolerance is the error that transformers itself makes by running this passage in bfloat16."""
    length = 70 if kernels == "reference" else 300
    tokens, exact, theirs = (part[:length] for part in passage)
    model = load_llama(real_checkpoint, kernels_named(kernels), torch.bfloat16, 128)
    [ours] = logits_of(model, [tokens], page_size=16, chunks=(1, 1, 45, 100))

    assert (ours - exact).abs().mean() <= (theirs - exact).abs().mean()
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max()


def test_float32_logits_agree_with_transformers(real_checkpoint, passage):
    tokens, exact, _ = passage
    model = load_llama(real_checkpoint, kernels_named(FASTEST), torch.float32, 128)
    [ours] = logits_of(model, [tokens], page_size=16, chunks=(1, 1, 45, 100))
    torch.testing.assert_close(ours, exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_the_reference_agrees_with_transformers_on_odd_sizes(tmp_path, tied):
    checkpoint, tokens = write_random_llama(tmp_path, tie_word_embeddings=tied, rope_theta=500), random_tokens(50)
    [ours] = logits_of(load_llama(checkpoint, kernels_named("reference"), torch.float32, 64), [tokens])
    torch.testing.assert_close(ours, oracle(tmp_path, torch.float32, tokens), atol=1e-4, rtol=0)


def test_the_fingerprint_changes_with_whatever_could_change_a_bit(tmp_path):
    def fingerprint(name, kernels=FASTEST, dtype=torch.float32, **options):
        return load_llama(write_random_llama(tmp_path / name, **options), kernels_named(kernels), dtype, 8).fingerprint

    others = [
        fingerprint("weights", seed=1),
        fingerprint("rope", rope_theta=77),
        fingerprint("dtype", dtype=torch.bfloat16),
        fingerprint("kernels", kernels="reference"),
    ]
    assert fingerprint("one") == fingerprint("same") not in others


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": 80}, "config.json implies"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_a_model_that_is_not_implemented_is_refused_by_name(tiny_model, tmp_path, change, named):
    shutil.copy(tiny_model / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | change))
    with pytest.raises(ModelError, match=named):
        load_llama(Checkpoint.locate(str(tmp_path)), kernels_named("reference"), torch.float32, 8)


def test_weights_that_were_cut_short_are_reported(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(ModelError, match="Download it again"):
        load_llama(Checkpoint.locate(str(tmp_path)), kernels_named("reference"), torch.float32, 8)


def test_a_mistyped_folder_is_reported():
    with pytest.raises(ModelError, match="neither a folder nor a hub name"):
        Checkpoint.locate("/no/such/folder")
