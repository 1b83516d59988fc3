"""The number of ranks changes no bit and no fingerprint, and each rank holds only its part."""

import functools

import pytest
import torch

from tenure.engine.models.files import ModelError
from tenure.engine.models.model import load_model
from tenure.engine.models.vetting import read_config
from tenure.kernels.cpu.packing import Arena
from tests.support.compressed import compressed
from tests.support.families import FAMILIES, KINDS, to_fp8, to_mxfp4, with_ties
from tests.support.forward import logits_of, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, write_random_model
from tests.support.ranks import HEADS, on_each_rank

SEQUENCES = [random_tokens(23), random_tokens(3, seed=1)]
# compressed-tensors needs every side to be whole groups.
IN_GROUPS = {"hidden_size": 96, "intermediate_size": 112, "head_dim": 24}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(name, **sizes):
        folder, (family, options) = tmp_path_factory.mktemp("ranks"), FAMILIES[name.removesuffix(" in FP8")]
        heads = HEADS | ({"num_key_value_heads": 8} if "kv_lora_rank" in options else {})
        files = write_random_model(folder / "plain", family, **options | heads | sizes | {"shard": "1GB"})
        return to_fp8(with_ties(files, folder / "ties"), folder) if name.endswith(" in FP8") else files

    return make


def results(files, kernels, ranks, quantize=None, dtype=torch.bfloat16, sequences=SEQUENCES):
    def work(own):
        model = load_model(files, kernels_named(kernels, 1), dtype, 64, quantize, ranks=own)
        return model.fingerprint, torch.cat(logits_of(model, sequences, chunks=(20, 1), ranks=ranks))

    return on_each_rank(ranks, work)


def assert_same(files, kernels, counts, **options):
    [(fingerprint, alone)] = results(files, kernels, 1, **options)
    assert alone.isfinite().all()
    for count in counts:
        for own, logits in results(files, kernels, count, **options):
            assert torch.equal(logits, alone), f"{count} ranks"
            assert own == fingerprint


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in KINDS)) for name in [*FAMILIES, "glm_moe_dsa in FP8"]],
)
def test_every_family_has_the_same_bits_on_1_2_4_and_8_ranks(checkpoint, name):
    assert_same(checkpoint(name), FASTEST, (2, 4, 8))


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        *((name, torch.bfloat16) for name in NATIVE_NAMES),
        (NATIVE_NAMES[0], torch.float32),
        *(pytest.param(name, torch.float32, marks=pytest.mark.long) for name in NATIVE_NAMES[1:]),
    ],
)
def test_so_does_every_instruction_set(checkpoint, kernels, dtype):
    assert_same(checkpoint("glm_moe_dsa in FP8"), kernels, [4], dtype=dtype)
    assert_same(checkpoint("granite"), kernels, [4], dtype=dtype, quantize="int4")


@pytest.mark.parametrize("quantize", [pytest.param("int8", marks=pytest.mark.long), "int4"])
@pytest.mark.parametrize("name", ["qwen2", "granitemoe", pytest.param("glm_moe_dsa in FP8", marks=pytest.mark.long)])
def test_each_rank_rounds_its_part_to_the_integers_that_a_lone_rank_gets(checkpoint, name, quantize):
    assert_same(checkpoint(name), FASTEST, (2, 8), quantize=quantize)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next in FP8",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("qwen3_5_moe", "lfm2_moe", "nemotron_h, with every option turned", "granitemoehybrid")
        ),
    ],
)
def test_so_do_the_ranks_of_a_hybrid(checkpoint, name):
    assert_same(checkpoint(name), FASTEST, [2], quantize="int4")


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "gemma4 with experts", "minimax_m2", "olmo2"])
def test_so_it_does_with_wide_norms_shared_kv_and_norms_after_blocks(checkpoint, name):
    assert_same(checkpoint(name), FASTEST, [4], quantize="int4")


@pytest.mark.long
def test_the_alternating_rows_of_gpt_oss_are_split_in_mxfp4(checkpoint, tmp_path):
    assert_same(to_mxfp4(checkpoint("gpt_oss"), tmp_path), FASTEST, [2])


@pytest.mark.parametrize(("scheme", "options"), [("W8A8", {}), ("W4A16_ASYM", {"group_size": 16})])
def test_published_schemes_are_split_too(checkpoint, tmp_path, scheme, options):
    assert_same(compressed(checkpoint("llama3", **IN_GROUPS), tmp_path, scheme, **options), FASTEST, (2, 8))


def test_a_rank_holds_only_its_part_of_the_weights_as_the_plan_says(checkpoint, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64, "vocab_size": 2048}
    files, held, zeros = checkpoint("qwen2", **sizes), [], Arena.zeros

    def counted(arena, *shape, dtype):
        held.append(torch.Size(shape).numel() * 4 * (dtype == torch.int32))  # packed matrices are whole cells
        return zeros(arena, *shape, dtype=dtype)

    monkeypatch.setattr(Arena, "zeros", counted)
    on_each_rank(4, lambda own: load_model(files, kernels_named(FASTEST, 1), torch.bfloat16, 8, ranks=own))
    shape = read_config(files).architecture
    assert sum(held) / 4 == shape.rank_weight_bytes(2, 4) < 0.31 * shape.weight_bytes(2)


def test_a_number_of_ranks_that_cannot_work_is_refused_with_those_that_can(checkpoint, real_checkpoint):
    assert read_config(real_checkpoint).architecture.possible_ranks == [1, 3, 9]
    with pytest.raises(ModelError, match=r"cannot be split into 3 ranks.* can be 1, 2, 4, 8\."):
        results(checkpoint("qwen2"), FASTEST, 3)
