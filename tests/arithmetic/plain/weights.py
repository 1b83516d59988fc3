"""The section "Weights": a checkpoint's tensors, read from their bytes."""

import json

import numpy as np

from tests.arithmetic.plain.numbers import f32

TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"}


class Checkpoint:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = dict(_tensors((folder / "model.safetensors").read_bytes()))
        scheme = self.config.get("quantization_config", {})
        group = next(iter(scheme.get("config_groups", {}).values()), {})
        self.is_w8a8 = (group.get("input_activations") or {}).get("type") == "int"
        settings = group.get("weights", {})
        self._bits = settings.get("num_bits")
        self._block = scheme.get("weight_block_size") or settings.get("block_structure")
        self._block = self._block or (1, settings.get("group_size") or 1 << 30)

    def matrix(self, name):
        """Its numbers, and the scale of each. The scales are None if the matrix is not quantised."""
        find = self.tensors.get
        numbers, scales = find(f"{name}.weight"), find(f"{name}.weight_scale", find(f"{name}.weight_scale_inv"))
        if scales is None:
            return numbers, None
        if numbers is None:
            numbers = self._unpacked(find(f"{name}.weight_packed"), find(f"{name}.weight_shape")[1])
        rows, columns = np.indices(numbers.shape)
        block = rows // self._block[0], columns // self._block[1]
        if (points := find(f"{name}.weight_zero_point")) is not None:
            numbers = numbers - self._unpacked(points.T, len(numbers)).T[block]
        return f32(numbers), scales[block] if scales.size > 1 else np.full(numbers.shape, scales.item(), np.float32)

    def _unpacked(self, words, count):
        """compressed-tensors fills each 32-bit word from its low end, with numbers that it has made positive."""
        fields = words[..., None] >> np.arange(0, 32, self._bits) & (1 << self._bits) - 1
        return fields.reshape(len(words), -1)[:, :count] - (1 << self._bits - 1)


def _tensors(data):
    """Every kind of float is widened to float32."""
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            raw = np.frombuffer(data[start + first : start + last], TYPES[entry["dtype"]]).reshape(entry["shape"])
            yield name, {"F16": f32, "BF16": _bfloat16, "F8_E4M3": e4m3}.get(entry["dtype"], np.asarray)(raw)


def _bfloat16(codes):
    return (codes.astype(np.uint32) << 16).view(np.float32)


def e4m3(codes):
    exponent, fraction = codes.astype(int) >> 3 & 15, codes.astype(int) & 7
    size = np.where(exponent > 0, np.ldexp(8 + fraction, exponent - 10), np.ldexp(fraction, -9))
    return f32(np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -size, size)))
