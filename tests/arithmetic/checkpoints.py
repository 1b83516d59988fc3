"""Writes a small checkpoint for a config.json. Its numbers come from a hash, so they are the same for ever."""

import hashlib
import json
import math
import re

import numpy as np
import torch
from safetensors.torch import save_file

from tenure.engine.models.files import ModelFiles
from tests.arithmetic.shapes import shapes
from tests.support.vector_models import with_modules

NEVER_QUANTISED = "embed_tokens", "lm_head", "mlp.gate", "weights_proj"
NORMS = "norm", "LayerNorm", "norm_f", "norm_1", "norm_2"


def hashed(name, shape, kind):
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(kind).itemsize)
    return np.frombuffer(data, kind).reshape(shape).copy()


def signed(name, shape, power):
    """Below 2 ** power in size, and mostly far below. Some depths are small throughout, as in a trained matrix."""
    smaller = hashed(f"{name} size", shape, "u1") % 3 + hashed(f"{name} depth", shape[-1:], "u1") % 8 // 3
    return np.ldexp(hashed(name, shape, "<i4") >> 8, power - 23 - smaller.astype(int))


def positive(name, shape, power):
    """Between a half and three halves of 2 ** power."""
    return np.ldexp((hashed(name, shape, "<i4") >> 9) + 2**23, power - 23)


def stored(numbers, dtype):
    """Float32 holds the numbers exactly, and the bits for which `dtype` has no room are cut off."""
    spare = {"float32": 0, "float16": 13, "bfloat16": 16}[dtype]
    cut = numbers.astype(np.float32).view(np.int32) >> spare << spare
    return torch.from_numpy(cut.view(np.float32)).to(getattr(torch, dtype))


def tensors_of(config):
    tensors, scheme = {}, config.get("quantization_config")
    for name, shape in shapes(config):
        module = name.removesuffix(".weight")
        if scheme and scheme["quant_method"] == "mxfp4" and len(shape) == 3:
            tensors |= _stacked_mxfp4(name, *shape)
        elif scheme and scheme["quant_method"] != "mxfp4" and len(shape) == 2 and not module.endswith(NEVER_QUANTISED):
            tensors |= {f"{module}.{part}": tensor for part, tensor in _quantised(module, shape, scheme)}
        else:
            numbers = positive(name, shape, 0) if module.endswith(NORMS) else signed(name, shape, 0)
            tensors[name] = stored(numbers, config["dtype"])
    return tensors


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors or tensors_of(config), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if "lora" in config:
        _write_adapter(folder / "adapter", config)
    files = ModelFiles(str(folder), folder)
    return with_modules(files, **config["pooling"]) if "pooling" in config else files


def _write_adapter(folder, config):
    rank, tensors = config["lora"]["r"], {}
    for name, shape in shapes(config):
        if len(shape) == 2 and not re.search(r"embed_tokens|\.experts\.|0\.self_attn\.k_proj", name):
            for side, own in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
                tensors[key] = stored(signed(key, own, -1), "float32")
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config["lora"]))


def _quantised(name, shape, scheme):
    if scheme["quant_method"] == "fp8":
        blocks = [-(-size // step) for size, step in zip(shape, scheme["weight_block_size"], strict=True)]
        yield "weight", _e4m3(name, shape)
        yield "weight_scale_inv", stored(positive(f"{name} scale", blocks, -9), "float32")
        return
    if "config_groups" not in scheme or "fp4" in scheme["format"]:
        yield from (_awq_or_gptq if scheme["quant_method"] in ("awq", "gptq") else _small_floats)(name, *shape, scheme)
        return
    (rows, depth), weights = shape, scheme["config_groups"]["group_0"]["weights"]
    bits, groups = weights.get("num_bits", 8), -(-depth // weights.get("group_size", depth))
    yield "weight_scale", stored(positive(f"{name} scale", (rows, groups), -1 - bits), "float16")
    if scheme["format"] == "float-quantized":
        yield "weight", _e4m3(name, shape)
    elif scheme["format"] == "int-quantized":
        yield "weight", torch.from_numpy(hashed(name, shape, "i1"))
    else:
        yield "weight_shape", torch.tensor(shape)
        yield "weight_packed", torch.from_numpy(hashed(name, (rows, -(-depth * bits // 32)), "<i4"))
    if not weights.get("symmetric", True):
        yield "weight_zero_point", torch.from_numpy(hashed(f"{name} zero", (-(-rows * bits // 32), groups), "<i4"))


def _awq_or_gptq(name, rows, depth, scheme):
    bits, size = scheme.get("bits", 4), depth if scheme["group_size"] < 0 else scheme["group_size"]
    groups, across, down = -(-depth // size), -(-rows * bits // 32), -(-depth * bits // 32)
    is_awq = scheme["quant_method"] == "awq"
    yield "qweight", torch.from_numpy(hashed(name, (depth, across) if is_awq else (down, rows), "<i4"))
    yield "qzeros", torch.from_numpy(hashed(f"{name} zero", (groups, across), "<i4"))
    yield "scales", stored(positive(f"{name} scale", (groups, rows), -2 - bits), "float16")
    if not is_awq:  # matrices that read the same input have the same order
        places = hashed(name.rpartition(".")[0], (depth,), "<u4").argsort(kind="stable")
        yield "g_idx", torch.from_numpy((places if scheme.get("desc_act") else np.arange(depth)) // size).int()


def _small_floats(name, rows, depth, scheme):
    kind, lone = scheme.get("quant_algo") or scheme["format"], positive(f"{name} lone scale", (), 0)
    if kind == "FP8":
        yield "weight", _e4m3(name, (rows, depth))
        yield "weight_scale", torch.tensor(lone / 512, dtype=torch.float32)
        return
    yield "weight" if kind == "NVFP4" else "weight_packed", torch.from_numpy(hashed(name, (rows, -(-depth // 2)), "u1"))
    if kind.startswith("mxfp4"):
        yield "weight_scale", torch.from_numpy(hashed(f"{name} scale", (rows, -(-depth // 32)), "u1") % 4 + 121)
        return
    codes = hashed(f"{name} scale", (rows, -(-depth // 16)), "u1") % 32 + 95
    yield "weight_scale", torch.from_numpy(codes).view(torch.float8_e4m3fn)
    part, number = ("weight_scale_2", lone / 4096) if kind == "NVFP4" else ("weight_global_scale", [lone * 4096])
    yield part, torch.tensor(number, dtype=torch.float32)


def _stacked_mxfp4(name, experts, depth, rows):
    blocks = experts, rows, depth // 32
    yield f"{name}_blocks", torch.from_numpy(hashed(name, (*blocks, 16), "u1"))
    yield f"{name}_scales", torch.from_numpy(hashed(f"{name} scale", blocks, "u1") % 4 + 121)


def _e4m3(name, shape):
    codes = hashed(name, shape, "u1")
    codes[codes & 127 == 127] = 0  # these two are NaN
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)
