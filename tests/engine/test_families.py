"""Each family against transformers, on seeded random checkpoints."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from tenure.engine.models.files import ModelError
from tenure.engine.models.model import load_model
from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.vetting import read_config
from tenure.kernels.cpu.packing import Arena
from tenure.kernels.trial import try_kernels
from tests.support.families import FAMILIES, rewritten
from tests.support.forward import logits_of, oracle, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, write_random_model

TOKENS = random_tokens(21)  # more than any window here, and than the indexer's top-k
IN_FP8 = ["qwen3_moe in FP8", "deepseek_v3 in FP8", "glm_moe_dsa in FP8"]
REARRANGED = ["qwen3_next in FP8", "nemotron_h in FP8"]  # their matrices are cut up across the scales' blocks
AS_PUBLISHED = ["gpt_oss in MXFP4", "ministral3 in static FP8"]
ON_TRITON = {"granitemoe", "deepseek_v3"}  # the interpreter is slow, so the others are long tests


@functools.cache
def expected(folder, dtype=torch.float32):
    return oracle(folder / "dequantised" if (folder / "dequantised").exists() else folder, dtype, TOKENS)


@pytest.mark.parametrize("name", [*FAMILIES, *IN_FP8])
def test_each_family_passes_its_start_up_test(family_checkpoint, name):
    model = load_model(family_checkpoint(name), kernels_named(FASTEST, 1), torch.bfloat16, 4)
    try_kernels(model.kernels, model.trial, 32, storage=model.architecture.storage)
    assert len(model.trial.state_layouts) == sum(group.is_state for group in model.architecture.cache_groups(2, 32))


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, kernels, marks=[pytest.mark.long] * (kernels == "triton" and name not in ON_TRITON))
        for name in [*FAMILIES, *IN_FP8]
        for kernels in [FASTEST, "reference", "triton"]  # the golden vectors cover the other instruction sets
    ]
    + [(name, FASTEST) for name in REARRANGED + AS_PUBLISHED],
)
def test_each_family_agrees_with_transformers_on_odd_sizes(family_checkpoint, name, kernels):
    checkpoint, kernels = family_checkpoint(name), kernels_named(kernels)
    exact = expected(checkpoint.folder)
    [ours] = logits_of(load_model(checkpoint, kernels, torch.float32, 64), [TOKENS], chunks=(1, 20))
    assert (ours - exact).abs().mean() <= 1e-5
    assert (ours - exact).abs().max() <= 1e-4

    # With fewer bits a near tie may pick another expert or key, so only a model with no such choice is compared.
    config = read_config(checkpoint)
    if not config.architecture.each(Mixture) and (dtype := getattr(torch, config.dtype)) in set(kernels.dtypes) - {
        ours.dtype
    }:
        [ours] = logits_of(load_model(checkpoint, kernels, dtype, 64), [TOKENS], chunks=(1, 20))
        own_error = (expected(checkpoint.folder, dtype) - exact).abs()  # of transformers in this precision
        assert (ours - exact).abs().mean() <= 1e-5 + own_error.mean()
        assert (ours - exact).abs().max() <= 1e-4 + 2 * own_error.max()


@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, "reference", pytest.param("triton", marks=pytest.mark.long)])
def test_ties_go_to_the_lowest_index(family_checkpoint, monkeypatch, kernels):
    """The oracle breaks ties as it likes, so here it is given a top-k that is a stable sort."""

    def lowest_first(scores, k, dim=-1, **_):
        return tuple(part.narrow(dim, 0, k) for part in scores.sort(dim=dim, descending=True, stable=True))

    checkpoint = family_checkpoint("glm_moe_dsa with ties")
    [ours] = logits_of(load_model(checkpoint, kernels_named(kernels), torch.float32, 64), [TOKENS], chunks=(1, 20))
    monkeypatch.setattr(torch, "topk", lowest_first)
    monkeypatch.setattr(torch.Tensor, "topk", lowest_first)
    torch.testing.assert_close(ours, oracle(checkpoint.folder, torch.float32, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_count_of_weights_is_that_of_the_checkpoint(family_checkpoint, name):
    checkpoint = family_checkpoint(name)
    tensors = [t for file in checkpoint.weight_files() for name, t in load_file(file).items() if "bias" not in name]
    assert read_config(checkpoint).architecture.weights == sum(tensor.numel() for tensor in tensors if tensor.ndim > 1)


@pytest.mark.parametrize("name", IN_FP8)
def test_fp8_weights_stay_at_one_byte_each(family_checkpoint, monkeypatch, name):
    """Only the embeddings, the head, the routers and the indexers' head weights are stored wider."""
    packed, pack = {1: 0, 4: 0}, Arena._panels

    def counted(arena, weights):
        packed[weights[0].itemsize] += sum(weight.numel() for weight in weights)
        return pack(arena, weights)

    monkeypatch.setattr(Arena, "_panels", counted)
    checkpoint = family_checkpoint(name)
    load_model(checkpoint, kernels_named(FASTEST), torch.float32, 8)
    tensors = load_file(checkpoint.file("model.safetensors")).values()
    assert packed[1] == sum(tensor.numel() for tensor in tensors if tensor.itemsize == 1) > packed[4]


def test_the_layer_that_only_drafts_is_left_alone(family_checkpoint, tmp_path):
    source = family_checkpoint("glm_moe_dsa")
    tensors = load_file(source.file("model.safetensors")) | {"model.layers.4.eh_proj.weight": torch.ones(72, 144)}
    load = functools.partial(load_model, kernels=kernels_named(FASTEST), dtype=torch.float32, max_rows=8)
    assert (
        load(rewritten(source, tmp_path, tensors, num_nextn_predict_layers=1)).fingerprint == load(source).fingerprint
    )
    with pytest.raises(ModelError, match=r"have model\.layers\.4\.eh_proj"):
        load(rewritten(source, tmp_path, tensors, num_nextn_predict_layers=0))


def test_a_layer_that_shares_kv_leaves_its_own_projections_alone(family_checkpoint, tmp_path):
    source = family_checkpoint("gemma4")
    load = functools.partial(load_model, kernels=kernels_named(FASTEST), dtype=torch.float32, max_rows=8)
    tensors = load_file(source.file("model.safetensors"))
    tensors |= {f"model.layers.2.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")}
    assert load(rewritten(source, tmp_path, tensors)).fingerprint == load(source).fingerprint


@pytest.mark.long
@pytest.mark.parametrize("name", ["minimax_m2", "glm4_moe", "deepseek_v32"])
def test_experts_may_be_saved_under_the_names_that_transformers_has_in_memory(family_checkpoint, tmp_path, name):
    family, options = FAMILIES[name]
    both = family_checkpoint(name), write_random_model(tmp_path, family, save_original_format=False, **options)
    first, second = (
        logits_of(load_model(files, kernels_named(FASTEST), torch.float32, 64), [TOKENS]) for files in both
    )
    assert torch.equal(first[0], second[0])


def test_fp8_weights_need_their_scales_and_their_config(family_checkpoint, tmp_path):
    source = family_checkpoint("qwen3_moe in FP8")
    tensors, scales = load_file(source.file("model.safetensors")), "model.layers.0.self_attn.q_proj.weight_scale_inv"
    for changed, settings, problem in [
        (tensors, {"quantization_config": None}, "is torch.float8_e4m3fn"),
        ({name: tensor for name, tensor in tensors.items() if name != scales}, {}, f"lack {scales}"),
        (tensors | {scales: torch.ones(1, 1)}, {}, "config.json implies"),
    ]:
        with pytest.raises(ModelError, match=problem):
            load_model(rewritten(source, tmp_path, changed, **settings), kernels_named(FASTEST), torch.float32, 8)
