"""Published quantised checkpoints against their own library, and quantising at load against float32."""

import functools

import pytest
import torch

from tenure.engine.models.model import load_model
from tenure.kernels import interface as op
from tenure.kernels.choice import choose_kernels
from tenure.kernels.cpu.packing import Arena
from tenure.kernels.integers import LEVELS, Integers
from tenure.ops.bench.peer import peer_of
from tenure.ops.bench.quality import Judge
from tenure.ops.settings import Settings
from tests.support.compressed import compressed
from tests.support.families import SPARSE
from tests.support.forward import logits_of, oracle, random_tokens
from tests.support.models import FASTEST, NATIVE_NAMES, REAL_MODEL, kernels_named, write_random_model

TOKENS = random_tokens(12)
EVERY_BACK_END = [*NATIVE_NAMES, "reference", "triton"]
# The library needs every side to be whole groups or blocks. No side is whole groups of 64.
SIZES = {"hidden_size": 96, "intermediate_size": 112, "head_dim": 24}
LATENT_SIZES = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 8, "v_head_dim": 24}
MODELS = {"llama": SIZES, "glm_moe_dsa": SPARSE | SIZES | LATENT_SIZES | {"moe_intermediate_size": 48}}
SCHEMES = {
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {"block_structure": [8, 16]},
    "W8A16": {"group_size": 16},
    "W4A16": {"group_size": 16},
    "W4A16_ASYM": {"group_size": 16},
    "W8A8": {},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def original(family):
        return write_random_model(tmp_path_factory.mktemp(family), family, **MODELS[family])

    @functools.cache
    def checkpoint(family, scheme):
        files = compressed(original(family), tmp_path_factory.mktemp(scheme), scheme, **SCHEMES[scheme])
        return files, oracle(files.folder / "dequantised", torch.float32, TOKENS)

    return checkpoint


def logits(files, kernels, quantize=None, dtype=torch.float32):
    return logits_of(load_model(files, kernels_named(kernels), dtype, 64, quantize), [TOKENS], chunks=(1, 11))[0]


def error(ours, exact):
    """The median position's, since a little noise can change a few positions' experts, and so all of their logits."""
    return float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).median())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *(("llama", kernels) for kernels in [*NATIVE_NAMES, "reference"]),
        pytest.param("llama", "triton", marks=pytest.mark.long),
        ("glm_moe_dsa", FASTEST),
    ],
)
def test_a_compressed_tensors_checkpoint_gives_what_its_library_reads_from_it(published, family, scheme, kernels):
    files, exact = published(family, scheme)
    if scheme == "W8A8":  # its activations are rounded too, and the oracle's are not
        assert 1e-4 < error(logits(files, kernels), exact) < 0.05
    else:
        torch.testing.assert_close(logits(files, kernels), exact, atol=1e-4, rtol=0)


def test_published_weights_stay_as_small_as_they_were_stored(published, monkeypatch):
    def packed_bytes(scheme):
        sizes, pack = [], Arena._panels
        with monkeypatch.context() as patch:
            patch.setattr(
                Arena, "_panels", lambda own, parts: sizes.extend(p.nbytes for p in parts) or pack(own, parts)
            )
            shape = load_model(published("llama", scheme)[0], kernels_named(FASTEST), torch.float32, 8).architecture
        return (sum(sizes) - 2 * shape.vocabulary * shape.width * 4) / shape.active_weights

    assert [packed_bytes(scheme) for scheme in ("FP8", "W8A16", "W4A16")] == [1, 1, 0.5]


@pytest.mark.parametrize("kernels", [*NATIVE_NAMES, pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.06), ("int4", 0.6)])
@pytest.mark.parametrize("name", ["llama, biased and linear", "granitemoe", "deepseek_v3 in FP8"])
def test_weights_that_are_quantised_at_load_stay_near_and_all_back_ends_agree(
    family_checkpoint, name, quantize, most, kernels
):
    files = family_checkpoint(name)
    ours = logits(files, kernels, quantize)
    assert most / 100 < error(ours, logits(files, FASTEST)) < most
    assert error(ours, logits(files, "reference", quantize)) < 0.03


def test_the_scheme_is_part_of_the_fingerprint(family_checkpoint):
    def fingerprint(quantize, threads=2):
        return load_model(family_checkpoint("granitemoe"), kernels_named(FASTEST, threads), torch.bfloat16, 8, quantize)

    assert len({fingerprint(quantize).fingerprint for quantize in (None, "int8", "int4")}) == 3
    assert fingerprint("int4", threads=1).fingerprint == fingerprint("int4").fingerprint


@pytest.mark.parametrize("kernels", EVERY_BACK_END)
@pytest.mark.parametrize(("precision", "ends", "values"), [("int8", (-128, 127), None), ("int4", (0, 15), LEVELS)])
def test_the_largest_products_do_not_overflow(kernels, precision, ends, values):
    """AVX2 adds neighbouring products in sixteen bits, and saturates without a sign."""
    rows = torch.tensor([[1.0] * 128, [-1.0] * 128, [1.0, 0.0] * 64, [1.0, 0.01] * 64, [0.0] * 128])
    numbers = torch.tensor(ends, dtype=torch.int8)[:, None].repeat(1, 128)
    x, out, back_end = op.Buffer(128), op.Buffer(2), kernels_named(kernels)
    ops = [op.Embed(rows, x), op.Product(x, Integers(precision, numbers, torch.ones(2, 1), None, 128), out)]
    kv = torch.zeros(2, 0, 2, 0, 8, 0, device=back_end.device)
    result = back_end.compile(ops, torch.float32, 8).run([op.Span(range(5), 0, [[0]], 5)], [kv])
    weights = torch.tensor([values[end] for end in ends] if values else ends)
    torch.testing.assert_close(result.cpu(), rows.sum(1, keepdim=True) * weights, rtol=0.01, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quality_on_prose_is_no_worse_than_that_of_llama_cpp(real_checkpoint, tmp_path, quantize):
    pytest.importorskip("llama_cpp")
    judge = Judge(real_checkpoint, choose_kernels("cpu", "native", 2))
    with peer_of(Settings(model=REAL_MODEL, quantize=quantize, data_dir=tmp_path)) as peer:
        theirs = judge.divergence(lambda tokens: torch.from_numpy(peer.logits(tokens)))
    assert 0 < judge.divergence(judge.tenure(torch.bfloat16, quantize)) <= theirs


@pytest.mark.long
def test_quality_on_prose_stays_where_it_was_measured(real_checkpoint):
    judge = Judge(real_checkpoint, kernels_named(FASTEST))
    assert 1e-4 < judge.divergence(judge.tenure(torch.bfloat16, "int8")) < 0.003
    assert 1e-2 < judge.divergence(judge.tenure(torch.bfloat16, "int4")) < 0.2
