"""Published config.json files, shrunk, against transformers. Some have the language model inside a wrapper."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import load_model
from tenure.engine.models.vetting import vetted
from tests.support.families import rewritten
from tests.support.forward import logits_of, random_tokens
from tests.support.models import FASTEST, kernels_named, randomised

PUBLISHED = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("published").iterdir())
}
WRAPPED = "Qwen3.5-27B"
# In billions, as the makers state them for the language model, where the name does not.
STATED = {"gpt-oss-20b": 20.9, "gemma-3-4b": 3.88, "gemma-4-E2B": 4.65, "gemma-4-26B-A4B": 25.2}
STATED |= {"GLM-4.5-Air": 106, "MiniMax-M2.5": 229, "DeepSeek-V3.2": 671, "Ministral-3-8B": 8.4}
TOKENS = random_tokens(140)  # more than a chunk of any scan in transformers
SMALL = {
    "vocab_size": 211,
    "hidden_size": 72,
    "pad_token_id": 1,
    "intermediate_size": 101,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 24,
    "moe_intermediate_size": 37,
    "moe_latent_size": 26,
    "shared_expert_intermediate_size": 29,
    "moe_shared_expert_intermediate_size": 29,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "sliding_window": 50,
    "q_lora_rank": 34,
    "kv_lora_rank": 20,
    "index_topk": 50,
    "num_kv_shared_layers": 3,
    "vocab_size_per_layer_input": 211,
    "depth": 1,
    "num_heads": 2,
}


def shrunk(settings):
    """Heads keep their sizes."""
    small = {
        name: shrunk(own) if isinstance(own, dict) else own and SMALL.get(name, own) for name, own in settings.items()
    }
    small.pop("quantization_config", None)
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    by_layer = {"layer_types", "hybrid_override_pattern"} & small.keys()
    return small | {name: small[name][: SMALL["num_hidden_layers"]] for name in by_layer}


def write(folder, settings):
    """Returns the checkpoint, with its config.json as it was given, and transformers' model."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    (folder / "config.json").write_text(json.dumps(settings))
    kind = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32, experts_implementation="eager")
    for part in randomised(model).modules():
        if getattr(part, "scaling", None) == 1:  # Gemma 4 learns the scores' scale, and a large one magnifies rounding
            part.q_norm.weight.data *= part.head_dim**-0.5
    model.eval().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    return ModelFiles(str(folder), folder), model


def load(files):
    return load_model(files, kernels_named(FASTEST), torch.float32, 64)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_has_as_many_weights_as_its_name_says(name):
    billions = STATED.get(name) or int(re.search(r"-(\d+)B", name)[1])
    assert vetted(name, PUBLISHED[name]).architecture.weights == pytest.approx(billions * 1e9, rel=0.02)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != WRAPPED)) for name in PUBLISHED]
)
def test_a_published_config_gives_the_logits_of_transformers(tmp_path, name):
    files, theirs = write(tmp_path, shrunk(PUBLISHED[name]))
    with torch.no_grad():
        expected = theirs(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(load(files), [TOKENS])[0], expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def bare(family_checkpoint):
    return family_checkpoint("qwen3_5")


def wrapped(bare, folder, names, more=(), inner=None, **outer):
    """`names` has the wrapper's prefixes for the model and for its head. Without the second, there is no head."""
    prefixes = dict(zip(("model.", "lm_head."), names, strict=False))
    tensors = {name: torch.ones(3) for name in more}
    for name, tensor in load_file(bare.file("model.safetensors")).items():
        tensors |= {new + name.removeprefix(old): tensor for old, new in prefixes.items() if name.startswith(old)}
    files, own = rewritten(bare, folder, tensors), bare.read_json("config.json") | (inner or {})
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": own} | outer))
    return files


@pytest.mark.parametrize(
    "names",
    [
        ("model.language_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.model.", "model.language_model.lm_head."),
        ("_orig_mod.model.language_model.", "_orig_mod.lm_head."),
    ],
)
def test_a_wrapper_changes_no_fingerprint(bare, tmp_path, names):
    others = "model.visual.merger.bias", "vision_tower.head.bias", "model.audio_tower.bias", "mtp.fc.weight"
    assert load(wrapped(bare, tmp_path, names, others)).fingerprint == load(bare).fingerprint


def test_a_wrapper_hides_no_stray_tensor_of_the_language_model(bare, tmp_path):
    files = wrapped(bare, tmp_path, ("model.language_model.", "lm_head."), ["model.language_model.layers.9.bias"])
    with pytest.raises(ModelError, match=r"layers\.9\.bias, for which config\.json leaves no place"):
        load(files)


@pytest.mark.parametrize(("inner", "outer"), [(True, None), (False, True), (True, False)])
def test_either_level_can_tie_the_embeddings_but_a_stored_head_is_used(bare, tmp_path, inner, outer):
    settings = {"inner": {"tie_word_embeddings": inner}, "tie_word_embeddings": outer}
    assert load(wrapped(bare, tmp_path / "tied", ["model.language_model."], **settings)).architecture.tied
    with_head = wrapped(bare, tmp_path / "untied", ["model.language_model.", "lm_head."], **settings)
    assert load(with_head).fingerprint == load(bare).fingerprint


def test_either_level_can_name_an_end_token(bare, tmp_path):
    assert wrapped(bare, tmp_path, ["model."], inner={"eos_token_id": [5, 6]}, eos_token_id=7).end_tokens() == {5, 6, 7}
