"""Models with adapters: against PEFT, and for the same bits in any company."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tenure.engine.adapters.peft import read_peft
from tenure.engine.adapters.stored import MOST_RANK, AdapterError
from tenure.engine.api import ADAPTER_PAGE_RANK, pages_for
from tenure.engine.models.model import load_model
from tenure.kernels.bounds import MOST_ADAPTER_PAGES
from tenure.kernels.interface import LORA_RANK, Span
from tests.support.families import FAMILIES
from tests.support.forward import logits_of, random_tokens
from tests.support.lora import random_adapter, saved_by_peft
from tests.support.models import FASTEST, NATIVE_NAMES, kernels_named, write_random_model
from tests.support.ranks import HEADS, on_each_rank

TOKENS = random_tokens(21)
# Between them, they have every way in which a part arranges its matrices.
ARRANGEMENTS = "qwen2", "qwen3_5", "qwen3_next", "glm_moe_dsa", "nemotron_h", "granitemoehybrid", "lfm2", "gemma4"


def loaded(checkpoint, kernels=FASTEST, dtype=torch.float32, **more):
    return load_model(checkpoint, kernels_named(kernels), dtype, 128, **more)


def assert_agrees_with_peft(checkpoint, folder, kernels=(FASTEST,), **options):
    expected = saved_by_peft(checkpoint, folder, TOKENS, **options)
    for name in kernels:
        adapted, plain = logits_of(loaded(checkpoint, name), [TOKENS] * 2, adapters=[read_peft(folder), None])
        assert (adapted - expected).abs().max() <= 1e-4
        assert (plain - expected).abs().max() > 1e-2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in ARRANGEMENTS)) for name in FAMILIES]
)
def test_an_adapter_of_every_linear_layer_agrees_with_peft(family_checkpoint, tmp_path, name):
    assert_agrees_with_peft(family_checkpoint(name), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": None},
        {"target_modules": "all-linear", "r": 128, "use_rslora": True, "exclude_modules": ["k_proj"]},
        {"target_modules": r".*\.1\..*(up|o)_proj", "init_lora_weights": "gaussian", "lora_dropout": 0.1},
        {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": 1, "layers_pattern": "layers"},
        {
            "rank_pattern": {"proj": 3, "1.self_attn.q_proj": 33, "q_proj": 2, r"^model\.layers\.0\.mlp.*": 17},
            "alpha_pattern": {"up_proj": 0.5, "layers.1.mlp.up_proj": 40, "v_proj": 20},
        },
    ],
    ids=["defaults", "rank 128", "regular expression", "one layer", "patterns"],
)
def test_each_of_pefts_options_agrees_with_peft(family_checkpoint, tmp_path, options):
    assert_agrees_with_peft(family_checkpoint("llama3"), tmp_path, (FASTEST, "reference"), **options)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3"])
def test_the_triton_kernels_agree_with_peft(family_checkpoint, tmp_path, name):
    assert_agrees_with_peft(family_checkpoint(name), tmp_path, ["triton"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_of_the_head_must_be_the_models_own_in_any_dtype(family_checkpoint, tmp_path, dtype):
    checkpoint, path = family_checkpoint("qwen2"), tmp_path / "adapter_model.safetensors"
    saved_by_peft(checkpoint, tmp_path, TOKENS, dtype, target_modules=["lm_head"])
    layers = loaded(checkpoint).adapters.layers
    layers.check(read_peft(tmp_path).data)

    tensors = load_file(path)
    tensors["base_model.model.lm_head.base_layer.weight"][200, 3] += 0.01
    save_file(tensors, path)
    with pytest.raises(AdapterError, match="copy of lm_head that differs"):
        layers.check(read_peft(tmp_path).data)


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama3", None), ("llama3", "int4"), ("qwen3_next", "int8"), ("deepseek_v3 in FP8", None)]
)
def test_a_row_has_the_same_bits_beside_any_adapters(family_checkpoint, tmp_path, name, quantize):
    model = loaded(family_checkpoint(name), dtype=torch.bfloat16, quantize=quantize)
    kinds = (16, ""), (40, "self_attn"), (3, "mlp|lm_head")
    adapters = [random_adapter(model, tmp_path / str(rank), rank, seed=rank, only=only) for rank, only in kinds]
    adapters += [None, adapters[0]]
    together = logits_of(model, [TOKENS] * 5, chunks=(1, 7, 2), adapters=adapters)
    alone = [logits_of(model, [TOKENS], adapters=[adapter])[0] for adapter in adapters]
    assert all(map(torch.equal, together, alone))
    assert torch.equal(together[3], logits_of(model, [TOKENS])[0])
    assert len({logits.numpy().tobytes() for logits in together}) == 4


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_an_adapter_changes_a_quantised_model_as_it_changes_the_exact_one(family_checkpoint, tmp_path, quantize):
    """Quantising balances and rotates a product's input, and the adapter must meet it before that."""
    exact, rounded = (loaded(family_checkpoint("llama3"), quantize=bits) for bits in (None, quantize))
    adapters = [random_adapter(exact, tmp_path, only="lm_head"), None]
    wanted, got = (torch.sub(*logits_of(model, [TOKENS] * 2, adapters=adapters)) for model in (exact, rounded))
    assert (got - wanted).norm() < {"int8": 0.05, "int4": 0.5}[quantize] * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_instruction_set_gives_the_same_bits(family_checkpoint, tmp_path, dtype):
    models = [loaded(family_checkpoint("deepseek_v3"), name, dtype) for name in NATIVE_NAMES]
    adapter = random_adapter(models[0], tmp_path, rank=20)
    first, *others = (logits_of(model, [TOKENS], adapters=[adapter])[0] for model in models)
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("name", "count"), [("llama3", 4), ("qwen3_next", 2), ("deepseek_v3", 2), ("lfm2", 2)])
def test_the_number_of_ranks_changes_no_bit(tmp_path, name, count):
    family, options = FAMILIES[name]
    checkpoint = write_random_model(tmp_path / "model", family, **options | (HEADS if name == "llama3" else {}))
    model = loaded(checkpoint, dtype=torch.bfloat16)
    adapters = [random_adapter(model, tmp_path / "adapter", rank=20), None]

    def work(ranks):
        part = load_model(checkpoint, kernels_named(FASTEST, 1), torch.bfloat16, 128, ranks=ranks)
        return logits_of(part, [TOKENS] * 2, ranks=count, adapters=adapters)

    expected = logits_of(model, [TOKENS] * 2, adapters=adapters)
    assert all(all(map(torch.equal, own, expected)) for own in on_each_rank(count, work))


def test_an_adapter_that_overflows_spoils_only_its_own_rows(family_checkpoint, tmp_path):
    model, path = loaded(family_checkpoint("llama3"), dtype=torch.bfloat16), tmp_path / "adapter_model.safetensors"
    sound = random_adapter(model, tmp_path)
    save_file({name: 1e30 * tensor for name, tensor in load_file(path).items()}, path)
    adapters = [sound, read_peft(tmp_path), None]
    first, spoiled, last = logits_of(model, [TOKENS] * 3, chunks=(1, 3), adapters=adapters)
    assert spoiled.isnan().all()
    assert all(map(torch.equal, (first, last), logits_of(model, [TOKENS] * 2, adapters=[sound, None])))


@pytest.mark.parametrize("kernels", [FASTEST, "reference"])
def test_a_zeroed_page_does_nothing_and_one_outside_the_pool_is_refused(family_checkpoint, kernels):
    model = loaded(family_checkpoint("llama3"), kernels)
    pools, zeroed = [memory.kv for memory in model.scratch(4, 16)], model.kernels.memory(2, 1, model.adapters.page).kv

    def run(pages, pool=zeroed):
        return model.program.run([Span([1, 2], 0, [[0]], 1, adapter=pages)], pools, pool).clone()

    assert torch.equal(run([1, 0]), run([]))
    for pages, pool in (([2], zeroed), ([0, -1], zeroed), ([0], None)):
        with pytest.raises(ValueError, match="adapter"):
            run(pages, pool)
    if kernels != "reference":
        for pages, pool in (([0] * 9, zeroed), ([0], zeroed[..., :-16].contiguous()), ([0], zeroed.bfloat16())):
            with pytest.raises(ValueError, match="adapter"):
                run(pages, pool)


def test_stored_bytes_are_packed_only_under_their_own_digest(family_checkpoint, tmp_path):
    model = loaded(family_checkpoint("llama3"))
    data, digest, rank = random_adapter(model, tmp_path, rank=17)
    assert (rank, [len(page) for page in model.adapters.pack(data, digest)]) == (
        17,
        [model.adapters.page.token_bytes] * 2,
    )
    with pytest.raises(AdapterError, match="does not have its digest"):
        model.adapters.pack(data[:-40] + bytes([data[-40] ^ 1]) + data[-39:], digest)


def test_the_engine_and_the_kernels_count_pages_alike():
    assert (ADAPTER_PAGE_RANK, pages_for(MOST_RANK)) == (LORA_RANK, MOST_ADAPTER_PAGES)
