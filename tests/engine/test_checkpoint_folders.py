"""Folders as fine-tuning tools save them load, and what cannot load is named for what it is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import load_model
from tests.support.models import kernels_named, write_random_model

WHOLE, EMBEDDING = "model.safetensors", "model.embed_tokens.weight"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = {"model.safetensors.index.json": {"weight_map": dict(zip("ab", SHARDS, strict=True))}}
ADAPTER = {"adapter_config.json": {"base_model_name_or_path": "acme/base"}, "adapter_model.safetensors": ""}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"
GONE = {WHOLE: None}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("original"), tie_word_embeddings=True).folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def fingerprint(path):
    return load_model(ModelFiles.locate(str(path)), kernels_named("reference"), torch.float32, 8).fingerprint


def change(folder, files):
    """None deletes a file, a function rewrites the weights, and a dictionary is added to a JSON file."""
    weights = {name: tensor.clone() for name, tensor in load_file(folder / WHOLE).items()}
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif callable(content):
            save_file(content(weights), path)
        elif isinstance(content, dict):
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
        else:
            path.write_text(content)


def renamed(old, new):
    return {WHOLE: lambda weights: {name.replace(old, new, 1): tensor for name, tensor in weights.items()}}


def with_tensor(name, *shape):
    return {WHOLE: lambda weights: weights | {name: torch.zeros(shape)}}


HALVES = {shard: lambda weights, n=n: dict(list(weights.items())[n::2]) for n, shard in enumerate(SHARDS)}
LOADS = {
    "an index whose shards are gone": INDEX,
    "an index with one shard left": INDEX | {SHARDS[0]: "stale"},
    "shards with no index": HALVES | GONE,
    "shards saved over a whole file": INDEX | HALVES | {WHOLE: "stale"},
    "tied embeddings as the head": renamed(EMBEDDING, "lm_head.weight"),
    "torch.compile": renamed("", "_orig_mod."),
    "torch.compile of each layer": renamed(".mlp.", "._orig_mod.mlp."),
    "DDP": renamed("", "module."),
    "PEFT's wrapper": renamed("", "base_model.model."),
    "activation checkpointing": renamed(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "FSDP's class": {"config.json": {"architectures": ["FSDPLlamaForCausalLM"]}},
    "TRL's value head": with_tensor("v_head.summary.weight", 1, 72),
    "a Trainer's state": {"optimizer.pt": "", "training_args.bin": "", "trainer_state.json": {}},
    "an adapter that was merged in place": ADAPTER,
}
REFUSED = {
    "PEFT": (ADAPTER | GONE | {"config.json": None}, "is an adapter for acme/base.*merge_and_unload"),
    "Axolotl": (ADAPTER | GONE | {"config.json": {"quantization_config": {"load_in_4bit": True}}}, "is an adapter"),
    "Axolotl, merged": (ADAPTER | GONE | {f"merged/{WHOLE}": ""}, "is an adapter.*has a model: merged"),
    "unmerged": (with_tensor("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", 2, 72), "is not merged"),
    "4 bits": ({"config.json": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "QLoRA.*merged_16bit"),
    "MLX": ({"config.json": {"quantization": {"bits": 4, "group_size": 64}}}, "MLX"),
    "a run": (
        GONE | {"config.json": None, "checkpoint-1000/config.json": {}, "checkpoint-500/config.json": {}},
        "has a model: checkpoint-500, checkpoint-1000",
    ),
    "a LoRA run": (GONE | {"config.json": None, "checkpoint-5/adapter_config.json": {}}, "adapters, in checkpoint-5"),
    "no config": ({"config.json": None}, "no config.json.*from its base model"),
    "no weights": (GONE | {"training_args.bin": ""}, "no safetensors weights.*Save the trained model"),
    "only an index": (GONE | INDEX, "no safetensors weights.*Save the trained model"),
    "a bad index": ({"model.safetensors.index.json": {"weight_map": [1]}}, "weight_map should"),
    "half of the shards": (GONE | {SHARDS[0]: ""}, f"no {SHARDS[1]}, which is one of its 2 shards"),
    "pickles": (GONE | {"pytorch_model-00001-of-00002.bin": ""}, "pickled.*save_pretrained"),
    "FSDP": (GONE | {"pytorch_model_fsdp_0/__0_0.distcp": ""}, "accelerate merge-weights"),
    "DeepSpeed": (GONE | {"global_step5/mp_rank_00_model_states.pt": ""}, "zero_to_fp32.py"),
    "ZeRO-3, not gathered": (with_tensor(EMBEDDING, 0), "is empty.*ZeRO-3"),
    "Mistral's own": (GONE | {"config.json": None, "consolidated.safetensors": ""}, "Mistral's or Meta's own"),
    "GGUF": (GONE | {"unsloth.Q4_K_M.gguf": ""}, "GGUF format"),
    "Git LFS": ({WHOLE: POINTER}, "Git LFS pointer.*git lfs pull"),
    "added tokens": (with_tensor(EMBEDDING, 213, 72), "set vocab_size to 213"),
    "untied with no head": ({"config.json": {"tie_word_embeddings": False}}, "lack lm_head.*tie_word_embeddings"),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_folder_as_a_tool_leaves_it_is_the_same_model(original, folder, name):
    change(folder, LOADS[name])
    assert fingerprint(folder) == fingerprint(original)


@pytest.mark.parametrize("name", REFUSED)
def test_a_folder_that_cannot_load_is_named_for_what_it_is(folder, name):
    files, words = REFUSED[name]
    change(folder, files)
    with pytest.raises(ModelError, match=words):
        fingerprint(folder)


@pytest.mark.parametrize(
    ("name", "words"), [("a.Q8_0.gguf", "GGUF format"), (WHOLE, "Give the folder"), ("a.tar.gz", "Unpack it")]
)
def test_a_file_is_not_taken_for_a_hub_name(folder, monkeypatch, name, words):
    (folder / name).touch()
    monkeypatch.chdir(folder)
    with pytest.raises(ModelError, match=words):
        ModelFiles.locate(name)


@pytest.mark.parametrize(
    ("files", "words"),
    [({}, "was not saved"), ({"tokenizer.model": ""}, "another form"), ({"tokenizer.json": POINTER}, "Git LFS")],
)
def test_a_missing_tokenizer_is_explained(folder, files, words):
    change(folder, files)
    with pytest.raises(ModelError, match=words):
        ModelFiles.locate(str(folder)).read_json("tokenizer.json")


def test_a_snapshot_that_was_copied_without_its_blobs_is_explained(folder):
    (folder / WHOLE).unlink()
    (folder / WHOLE).symlink_to("../../blobs/4d7a")
    with pytest.raises(ModelError, match=r"is a link to \.\./\.\./blobs/4d7a, which is missing"):
        fingerprint(folder)


@pytest.mark.parametrize(("given", "ends"), [("17", {17}), ([5, None, 7.0], {5, 7}), (True, set()), (-1, set())])
def test_an_oddly_written_end_token_is_not_misread(folder, given, ends):
    change(folder, {"config.json": {"eos_token_id": None}, "generation_config.json": {"eos_token_id": given}})
    assert ModelFiles.locate(str(folder)).end_tokens() == ends
