"""Folders as the tools of fine-tuning leave them: what is read, what is refused, and what the digest covers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.adapters.peft import read_peft
from tenure.engine.adapters.stored import AdapterContent, AdapterError

PREFIX, QUERY, UP = "base_model.model.", "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "up_proj"]}
A, B = torch.arange(12.0).view(2, 6) / 8, torch.arange(10.0).view(5, 2) / 4
MODEL = AdaptableLayers.of({QUERY: (6, 5), UP: (6, 5)}, {r"^backbone\.": "model."}, ["model.layers.7"], None)


def pair(module, a=A, b=B, prefix=PREFIX):
    return {f"{prefix}{module}.lora_A.weight": a.clone(), f"{prefix}{module}.lora_B.weight": b.clone()}


USUAL = pair(QUERY) | pair(UP)


@pytest.fixture
def read(tmp_path):
    def read(tensors=USUAL, encoding="utf-8", **config):
        (tmp_path / "adapter_config.json").write_text(json.dumps(CONFIG | config), encoding)
        save_file(tensors, tmp_path / "adapter_model.safetensors", {"format": "pt"})
        return read_peft(tmp_path)

    return read


def test_the_stored_form_never_changes(read):
    stored = read()
    assert (stored.rank, stored.digest) == (2, "b170c163951f0202e097064fd4280e28c8216e52ee17df0432e1913a5c15f4d9")
    assert [(one.name, one.scale) for one in AdapterContent.decode(stored.data).updates] == [(QUERY, 2), (UP, 2)]


def renamed(old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in USUAL.items()}


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"tensors": {k: v.to(kind) for k, v in USUAL.items()}}
            for kind in (torch.bfloat16, torch.half, torch.double)
        ),
        {"tensors": renamed(PREFIX, "")},
        {"tensors": renamed(PREFIX, f"_orig_mod.{PREFIX}")},
        {"tensors": renamed(".weight", ".default.weight")},
        {"tensors": renamed("model.layers", "model.language_model.layers")},
        {"tensors": renamed("model.layers", "language_model.model.layers")},
        {"tensors": USUAL | pair("model.vision_tower.encoder.layers.0.self_attn.q_proj")},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"target_modules": "all-linear", "lora_dropout": 0.1, "base_model_name_or_path": "/elsewhere"},
        {"target_modules": r".*\.(q|up)_proj", "task_type": "CAUSAL_LM", "fan_in_fan_out": True},
        {"layers_to_transform": [0, 1], "modules_to_save": [], "loftq_config": {}, "rank_pattern": None},
        {"use_dora": False, "later_config": None, "trained_by": "a tool", "qalora_group_size": 16, "bias": "none"},
        {"r": 9, "lora_alpha": 4.0, "rank_pattern": {".*proj": 2}, "init_lora_weights": "eva", "eva_config": {"a": 1}},
    ],
)
def test_what_decides_no_bit_is_not_in_the_digest(read, change):
    assert read(**change) == read()


def test_whatever_decides_a_bit_is_in_the_digest(read):
    changes = [
        {},
        {"lora_alpha": 5},
        {"use_rslora": True},
        {"alpha_pattern": {"up_proj": 1}},
        {"tensors": pair(QUERY)},
        {"tensors": pair(UP)},
        {"tensors": USUAL | pair(UP, a=A.nextafter(A + 1))},
        {"tensors": USUAL | pair(UP, b=B.flip(0))},
    ]
    assert len({read(**change).digest for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        *(({name: True}, name) for name in ("use_dora", "lora_bias", "use_qalora", "use_a_later_variant")),
        *(({name: [1]}, name) for name in ("trainable_token_indices", "alora_invocation_tokens", "layer_replication")),
        *(({name: {"a": 1}}, name) for name in ("arrow_config", "use_bdlora", "kasa_config", "monteclora_config")),
        *(({"init_lora_weights": name}, name) for name in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "biases"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"r": 3}, "gives it rank 3"),
        ({"r": 0}, r"\$\.r"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 1e300}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"target_modules": "*_proj"}, "nothing to repeat"),
        ({"target_modules": ["q_proj"]}, "up_proj, which the target_modules"),
        ({"layers_to_transform": 1}, "q_proj, which the target_modules"),
        ({"tensors": pair(QUERY, torch.ones(129, 6), torch.ones(5, 129)), "r": 129}, "rank 129"),
        ({"tensors": pair(QUERY, b=B / 0)}, "lora_B.weight holds NaN"),
        ({"tensors": pair(QUERY, a=A.double() * 1e300)}, "lora_A.weight holds NaN or infinity"),
        ({"tensors": pair(QUERY, a=A.to(torch.int8))}, "is I8"),
        ({"tensors": pair(QUERY, a=A[:, :, None])}, "not a linear layer"),
        ({"tensors": pair(QUERY, a=torch.empty(0))}, "ZeRO-3"),
        ({"tensors": pair(QUERY, a=torch.zeros(2, 2**20 + 1, dtype=torch.half))}, "more than any model has"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "routed experts"),
        ({"tensors": {}}, "changes no layer"),
        ({"tensors": dict(list(USUAL.items())[:3])}, "lacks .*up_proj.lora_B"),
        ({"tensors": USUAL | pair(QUERY, prefix="")}, "q_proj.lora_A.weight"),
        ({"tensors": USUAL | {f"{QUERY}.lora_magnitude_vector": A}}, "DoRA"),
        ({"tensors": USUAL | {f"{QUERY}.lora_B.bias": A}}, "is a bias"),
        ({"tensors": USUAL | {"model.embed_tokens.lora_embedding_A": A}}, "embeddings"),
        ({"tensors": USUAL | {"model.norm.weight": A}}, "model.norm.weight"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(read, change, named):
    with pytest.raises(AdapterError, match=named):
        read(**change)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("adapter_config.json", lambda data: data[:-3], "not a config"),
        ("adapter_config.json", lambda data: b"[" * 100_000, "not a config"),
        ("adapter_config.json", lambda data: b"[]", "no JSON object"),
        ("adapter_model.safetensors", lambda data: data[:-3], "cut short"),
        ("adapter_model.safetensors", lambda data: b"", "cut short"),
        ("adapter_model.safetensors", lambda data: b"\xff" * 8 + data[8:], "damaged"),
        ("adapter_model.safetensors", lambda data: data.replace(b"[2,6]", b"[9,9]"), "damaged"),
        ("adapter_model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(read, tmp_path, file, change, named):
    read()
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    with pytest.raises(AdapterError, match=named):
        read_peft(tmp_path)


def test_a_pattern_that_would_never_finish_is_ended(read, monkeypatch):
    monkeypatch.setattr("tenure.engine.adapters.matching._MOST_SECONDS", 0.5)
    with pytest.raises(AdapterError, match=r"take over 0\.5 s to match"):
        read(target_modules="((.*)*)*!")


def test_the_wrong_folder_is_told_from_the_right_one(read, tmp_path):
    stored = read()
    for name in ("README.md", "training_args.bin", "optimizer.pt", "adapter_model.bin", "tokenizer.json"):
        (tmp_path / name).write_text("none of these is read")
    assert read_peft(tmp_path) == stored
    with pytest.raises(AdapterError, match="Give one of the folders in it"):
        read_peft(tmp_path.parent)
    with pytest.raises(AdapterError, match="is not a folder"):
        read_peft(tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(AdapterError, match="a pickle"):
        read_peft(tmp_path)


def test_an_adapter_is_checked_against_the_models_layers(read):
    for fitting in (USUAL, renamed("model.layers", "backbone.layers"), USUAL | pair(UP.replace("1", "7"))):
        MODEL.check(read(fitting).data)
    for tensors, named in [
        (pair(UP.replace("1", "2")), "layers.2.mlp.up_proj, which is not a linear layer of this model"),
        (pair(QUERY, b=B[:4]), "6 inputs and 4 outputs, and the model's has 6 and 5"),
        (pair("model.layers.0.mlp.experts.3.up_proj"), "routed experts"),
        (USUAL | pair(UP.replace("model", "backbone")), "one layer twice"),
        (USUAL | {"lm_head.base_layer.weight": A}, "copy of lm_head"),
    ]:
        with pytest.raises(AdapterError, match=named):
            MODEL.check(read(tensors).data)
    with pytest.raises(AdapterError, match="damaged"):
        MODEL.check(read().data[:-1])
