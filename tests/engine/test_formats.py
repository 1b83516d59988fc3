"""AWQ, GPTQ, MXFP4, NVFP4 and ModelOpt's checkpoints. The golden vectors hold their bits on every instruction set."""

import functools
import importlib
import importlib.util
import json
import math
import shutil
import sys

import pytest
import torch
from huggingface_hub.utils import SafetensorsFileMetadata, SafetensorsRepoMetadata, TensorInfo
from safetensors.torch import load_file

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.engine.models.model import load_model
from tenure.engine.models.vetting import read_config
from tenure.engine.models.weights import Weights
from tenure.kernels import shapes
from tenure.kernels.cpu.packing import Arena
from tenure.kernels.weights import stored_as, two_to_a_byte
from tenure.ops.bench.quality import Judge
from tenure.ops.loading.sizing import choose_dtype
from tests.arithmetic import checkpoints
from tests.arithmetic.models import LLAMA, MODELS, MXFP4, NVFP4, W4A16, scheme
from tests.engine.test_quantised import error, logits
from tests.engine.test_ranks import assert_same
from tests.support.families import rewritten
from tests.support.models import FASTEST, kernels_named

FORMATS = [name for name in MODELS if any(part in name for part in ("awq", "gptq", "fp4", "modelopt"))]
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def written(tmp_path):
    return lambda config, tensors=None: checkpoints.write(tmp_path, config, tensors)


@pytest.fixture
def read(written):
    """What Tenure makes of one module's tensors."""

    def read(settings, parts, shape=WEIGHT.shape, separator=".", rows=None):
        files = written(LLAMA | settings, {f"m{separator}{name}": part.contiguous() for name, part in parts.items()})
        return Weights(files, torch.float32, read_config(files)).matrix("m", *shape, rows=rows).dense()

    return read


@pytest.fixture
def makers(monkeypatch):
    """Imports one module of a library that is not among the tests' own. `pip install --no-deps` is enough for it,
    since the packages above the module are not run: they need older releases of transformers.
    """

    def module_of(name):
        parts = name.split(".")
        for package in (".".join(parts[:end]) for end in range(1, len(parts))):
            if not (spec := importlib.util.find_spec(package)):
                pytest.skip(f"{package} is not installed")
            if package == parts[0] or not package.endswith("qlinear"):
                monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
        return importlib.import_module(name)

    return module_of


def test_awq_is_read_as_autoawq_reads_it(read, makers):
    parts = dict(
        checkpoints._quantised("m", WEIGHT.shape, (settings := scheme("awq", group_size=64))["quantization_config"])
    )
    theirs = makers("awq.utils.packing_utils").dequantize_gemm
    assert torch.equal(
        read(settings, parts), theirs(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 64).T
    )


@pytest.mark.parametrize(("bits", "size"), [(4, 32), (4, -1), (8, 128)])
def test_gptq_is_read_as_autogptq_packs_it(read, makers, bits, size):
    chance, (columns, depth) = torch.Generator().manual_seed(0), WEIGHT.shape
    groups = torch.randperm(depth, generator=chance).int() // (size if size > 0 else depth)
    scales = (torch.rand(columns, int(groups.max()) + 1, generator=chance) + 0.5).half().float()
    zeros = torch.randint(1, 1 << bits, scales.shape, generator=chance).float()
    linear = torch.nn.Linear(depth, columns, bias=False).requires_grad_(False)
    linear.weight[:] = (torch.randint(1 << bits, WEIGHT.shape, generator=chance) - zeros[:, groups]) * scales[:, groups]
    packed = makers("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, size, depth, columns, bias=True)
    packed.pack(linear, scales, zeros, groups)
    assert torch.equal(read(scheme("gptq", bits=bits, group_size=size), packed.state_dict()), linear.weight)


@pytest.mark.parametrize("algorithm", ["NVFP4", "MXFP4", "FP8"])
def test_modelopt_is_read_as_it_reads_itself(read, algorithm):
    kind = getattr(pytest.importorskip("modelopt.torch.quantization.qtensor"), f"{algorithm}QTensor")
    sizes = {"NVFP4": [16], "MXFP4": [32], "FP8": []}[algorithm]
    stored, scale, second, *_ = *kind.quantize(WEIGHT, *sizes), None
    theirs = stored.dequantize(
        torch.float32, scale=scale, block_sizes={-1: sizes[0]} if sizes else None, double_scale=second
    )
    parts = {"weight": stored._quantized_data, "weight_scale": scale.view(len(WEIGHT), -1) if sizes else scale}
    parts |= {} if second is None else {"weight_scale_2": second}
    assert torch.equal(read(scheme("modelopt", quant_algo=algorithm), parts), theirs)


@pytest.mark.parametrize(("preset", "settings"), [("MXFP4", MXFP4), ("NVFP4", NVFP4)])
def test_fp4_is_read_as_compressed_tensors_reads_it(read, preset, settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    own, name = preset_name_to_scheme(preset, ["Linear"]), settings["quantization_config"]["format"]
    config = QuantizationConfig(config_groups={"group_0": own}, format=name).model_dump(mode="json")
    parts = dict(checkpoints._quantised("m", WEIGHT.shape, config))
    theirs = BaseCompressor.get_value_from_registry(name).decompress(parts, own)["weight"].float()
    rounding = 2**-7 if preset == "NVFP4" else 0  # it gives bfloat16
    torch.testing.assert_close(read({"quantization_config": config}, parts), theirs, rtol=rounding, atol=0)


def test_the_experts_of_gpt_oss_are_read_as_transformers_reads_them(read):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.from_numpy(checkpoints.hashed("blocks", (3, 20, 3, 16), "u1"))
    scales = torch.arange(180, dtype=torch.uint8).view(3, 20, 3)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    ours = functools.partial(read, scheme("mxfp4"), {"blocks": blocks, "scales": scales}, (3, 20, 96), "_")
    assert torch.equal(ours(), theirs)
    assert torch.equal(ours(range(5, 12, 2)), theirs[:, 5:12:2])


def test_compressed_tensors_may_have_an_activation_order(read):
    parts = dict(checkpoints._quantised("m", WEIGHT.shape, W4A16["quantization_config"]))
    groups = (WEIGHT[0].argsort() // 128).int()
    numbers = read(W4A16, parts | {"weight_scale": torch.ones(64, 2)})
    assert torch.equal(read(W4A16, parts | {"weight_g_idx": groups}), numbers * parts["weight_scale"][:, groups])
    with pytest.raises(ModelError, match="weight_g_idx does not make groups of 128"):
        read(W4A16, parts | {"weight_g_idx": groups * 0})


@pytest.mark.parametrize("kernels", ["reference", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FORMATS)
def test_float32_rounds_no_activation_and_all_back_ends_agree(written, name, kernels):
    files = written(MODELS[name])
    assert error(logits(files, kernels), logits(files, FASTEST)) < 1e-4


@pytest.mark.parametrize(
    ("name", "quantize"), [("deepseek_v3-gptq", None), ("llama-awq", "int8"), ("qwen3_moe-mxfp4", None)]
)
def test_ranks_change_no_bit(written, name, quantize):
    assert_same(written(MODELS[name]), FASTEST, [2], quantize=quantize)


@pytest.mark.parametrize(("name", "bits"), [("llama-awq", 4.25), ("qwen3_moe-mxfp4", 4.5), ("llama-modelopt-nvfp4", 6)])
def test_weights_stay_small_and_the_plan_says_how_small(written, monkeypatch, name, bits):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 32}
    files, packed, pack = written(MODELS[name] | sizes | {"num_attention_heads": 4}), [], Arena._panels
    monkeypatch.setattr(Arena, "_panels", lambda own, parts: packed.extend(parts) or pack(own, parts))
    model = load_model(files, kernels_named(FASTEST), torch.bfloat16, 8)
    quantised = [part for part in packed if not part.is_floating_point()]
    assert {8 * part.shape[-1] * part.itemsize / 128 for part in quantised} == {bits}
    assert 8 * model.architecture.storage.weight_bytes == bits


MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("name", "file", "settings", "extra"),
    [
        ("llama-modelopt-nvfp4", "hf_quant_config.json", MODELOPT, {"k_proj.k_scale": (), "o_proj.input_scale": ()}),
        ("llama-gptq-8-bits", "quantize_config.json", {"bits": 8, "group_size": 32}, {"o_proj.bias": (72,)}),
        ("llama-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, {}),
    ],
)
def test_a_checkpoint_loads_as_its_library_saves_it(written, name, file, settings, extra):
    expected = logits(files := written(MODELS[name]), FASTEST)
    tensors = load_file(files.file("model.safetensors"))
    tensors |= {f"model.layers.0.self_attn.{part}": torch.zeros(shape) for part, shape in extra.items()}
    written(MODELS[name] | {"quantization_config": None}, {name: tensor.clone() for name, tensor in tensors.items()})
    (files.folder / file).write_text(json.dumps(settings))
    assert torch.equal(logits(files, FASTEST), expected)


def test_a_schemes_file_beside_unquantised_weights_is_ignored(written):
    expected = read_config(files := written(MODELS["llama"]))
    (files.folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 128, "version": "GEMM"}))
    assert read_config(files) == expected
    assert expected.quantization_config is None


@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_hubs_tensor_names_say_whether_a_schemes_file_counts(written, monkeypatch, is_quantised):
    folder = written(MODELS["llama"]).folder
    (folder / "model.safetensors").unlink()
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 128, "version": "GEMM"}))
    tensor = "model.layers.0.mlp.up_proj." + ("qweight" if is_quantised else "weight")
    file = SafetensorsFileMetadata({}, {tensor: TensorInfo("I32" if is_quantised else "BF16", [1, 1], (0, 4))})
    listed = SafetensorsRepoMetadata(None, False, {tensor: "model.safetensors"}, {"model.safetensors": file})
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", lambda name, revision: listed)
    assert bool(read_config(ModelFiles("owner/model", folder, commit="0" * 40)).quantization_config) == is_quantised


def test_autogptqs_own_name_for_its_file_is_found(written):
    expected = logits(files := written(MODELS["llama-gptq-8-bits"]), FASTEST)
    (files.folder / "quantize_config.json").write_text(json.dumps({"bits": 8, "group_size": 32}))
    files.file("model.safetensors").rename(files.folder / "gptq_model-8bit-32g.safetensors")
    assert torch.equal(logits(files, FASTEST), expected)


@pytest.mark.parametrize(
    ("algorithm", "shape", "block"),
    [("FP8_PER_CHANNEL_PER_TOKEN", (64,), (1, 256)), ("FP8_PB_WO", (2, 1, 8, 1), (32, 32))],
)
def test_modelopt_may_have_a_scale_for_each_row_or_block(read, algorithm, shape, block):
    numbers, scales = WEIGHT.to(torch.float8_e4m3fn), WEIGHT.flatten()[: math.prod(shape)].view(shape)
    expected = numbers.float() * torch.kron(scales.view(64 // block[0], -1), torch.ones(block))
    settings = scheme("modelopt", quant_algo=algorithm, group_size=32)
    assert torch.equal(read(settings, {"weight": numbers, "weight_scale": scales}), expected)


def test_weights_are_not_quantised_if_modelopt_quantised_only_the_kv_cache(written):
    files = written(
        LLAMA | scheme("modelopt", quant_algo=None, kv_cache_quant_algo="FP8"), checkpoints.tensors_of(LLAMA)
    )
    assert read_config(files).architecture.storage is None


def test_a_refusal_names_the_file_that_has_the_scheme(written):
    files = written(LLAMA, checkpoints.tensors_of(MODELS["llama-modelopt-nvfp4"]))
    (files.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(ModelError, match=r"in hf_quant_config\.json, quant_algo is 'NVFP4_AWQ'"):
        read_config(files)


def test_modelopt_may_mix_fp8_and_nvfp4_and_leave_modules_out(written):
    """Its FP8 and its NVFP4 are each read as in a checkpoint of their own."""
    config = MODELS["llama-modelopt-nvfp4"]
    kinds = {"self_attn": config | scheme("modelopt", quant_algo="FP8"), "0.mlp": config}
    tensors, exact = checkpoints.tensors_of(plain := config | {"quantization_config": None}), {}
    for part, own in kinds.items():
        files = written(own, quantised := checkpoints.tensors_of(own))
        weights = Weights(files, torch.float32, read_config(files))
        exact |= {name: weights.matrix(name[:-7], *tensors[name].shape).dense() for name in tensors if part in name}
        tensors |= {name: tensor for name, tensor in quantised.items() if part in name}
    expected = logits(written(plain, checkpoints.tensors_of(plain) | exact), FASTEST)
    assert torch.equal(
        logits(written(config | scheme("modelopt", quant_algo="MIXED_PRECISION"), tensors), FASTEST), expected
    )


@pytest.mark.long
def test_rounding_the_activations_costs_little_quality(real_checkpoint, tmp_path):
    """The judge compares with float32, where the same weights are widened."""
    tensors = load_file(real_checkpoint.file("model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = stored_as(tensors.pop(name), shapes.MXFP4)
        tensors[f"{name}_packed"] = two_to_a_byte(weight.numbers, 1)
        tensors[f"{name}_scale"] = (weight.scales.view(torch.int16) >> 7).to(torch.uint8)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_checkpoint.file(name), tmp_path)
    judge = Judge(rewritten(real_checkpoint, tmp_path, tensors, **MXFP4), kernels_named(FASTEST))
    assert 1e-4 < judge.divergence(judge.tenure(torch.bfloat16, None)) < 0.01


def test_the_two_formats_of_gptq_have_different_fingerprints(written):
    def fingerprint(version):
        files = written(LLAMA | scheme("gptq", bits=4, group_size=32, checkpoint_format=version))
        return load_model(files, kernels_named(FASTEST), torch.bfloat16, 8).fingerprint

    assert fingerprint("gptq") != fingerprint("gptq_v2")


def test_float16_beside_four_bits_becomes_bfloat16_only_where_it_cannot_be_kept(written):
    config, on_a_cpu = read_config(written(MODELS["llama-awq"] | {"dtype": "float16"})), ["bfloat16", "float32"]
    assert choose_dtype("auto", config, on_a_cpu) == "bfloat16"
    assert choose_dtype("auto", config, [*on_a_cpu, "float16"]) == "float16"
    assert choose_dtype("float32", config, on_a_cpu) == "float32"
