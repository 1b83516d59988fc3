"""Writes a small checkpoint for a config.json. Its numbers come from a hash, so they are the same for ever."""

import hashlib
import json
import math

import numpy as np
import torch
from safetensors.torch import save_file

from tenure.engine.models.files import ModelFiles
from tests.arithmetic.shapes import shapes

NEVER_QUANTISED = "embed_tokens", "lm_head", "mlp.gate", "weights_proj"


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
        if len(shape) == 2 and scheme and not module.endswith(NEVER_QUANTISED):
            tensors |= {f"{module}.{part}": tensor for part, tensor in _quantised(module, shape, scheme)}
        else:
            numbers = (
                positive(name, shape, 0)
                if module.endswith(("norm", "norm_f", "norm_1", "norm_2"))
                else signed(name, shape, 0)
            )
            tensors[name] = stored(numbers, config["dtype"])
    return tensors


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors or tensors_of(config), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFiles(str(folder), folder)


def _quantised(name, shape, scheme):
    if scheme["quant_method"] == "fp8":
        blocks = [-(-size // step) for size, step in zip(shape, scheme["weight_block_size"], strict=True)]
        yield "weight", _e4m3(name, shape)
        yield "weight_scale_inv", stored(positive(f"{name} scale", blocks, -9), "float32")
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


def _e4m3(name, shape):
    codes = hashed(name, shape, "u1")
    codes[codes & 127 == 127] = 0  # these two are NaN
    return torch.from_numpy(codes).view(torch.float8_e4m3fn)
