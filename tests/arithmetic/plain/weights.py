"""The section "Weights": a checkpoint's tensors, read from their bytes."""

import json

import numpy as np

from tests.arithmetic.plain.numbers import f32

TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"}
TYPES["U8"] = "u1"
E2M1 = f32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Checkpoint:
    def __init__(self, folder):
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = dict(tensors_in((folder / "model.safetensors").read_bytes()))
        self._scheme = scheme = self.config.get("quantization_config", {})
        group = next(iter(scheme.get("config_groups", {}).values()), {})
        self.is_w8a8 = (group.get("input_activations") or {}).get("type") == "int"
        settings = group.get("weights", {})
        self._bits = settings.get("num_bits")
        self._block = scheme.get("weight_block_size") or settings.get("block_structure")
        self._block = self._block or (1, settings.get("group_size") or 1 << 30)

    def matrix(self, name):
        """Its numbers, and the scale of each. The scales are None if the matrix is not quantised.

        In AWQ, GPTQ, MXFP4 and NVFP4, each row's order of depths follows.
        """
        find = self.tensors.get
        if f"{name}.qweight" in self.tensors:
            return self._awq_or_gptq(name)
        if (packed := find(f"{name}.weight_packed", find(f"{name}.weight"))) is not None and packed.dtype == np.uint8:
            return self._fp4(name, packed, self.tensors[f"{name}.weight_scale"])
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

    def experts(self, name):
        """The matrices in one of gpt-oss's tensors. Unless they are MXFP4, they are stored transposed."""
        if name in self.tensors:
            return [(w.T, None) for w in self.tensors[name]]
        each = zip(self.tensors[f"{name}_blocks"], self.tensors[f"{name}_scales"], strict=True)
        return [self._fp4(name, blocks.reshape(len(blocks), -1), scales) for blocks, scales in each]

    @property
    def group_size(self):
        if self._scheme["quant_method"] == "mxfp4":
            return 32
        size = self._scheme.get("group_size", 16 if "quant_algo" in self._scheme else self._block[1])
        return size if size > 0 else 1 << 30

    @property
    def has_four_bits(self):
        return self._scheme.get("bits", 4) == 4

    @property
    def is_e2m1(self):
        return self._scheme["quant_method"] not in ("awq", "gptq")

    def _awq_or_gptq(self, name):
        words, points, scales = (self.tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        bits, rows = self._scheme.get("bits", 4), np.arange(scales.shape[1])
        if self._scheme["quant_method"] == "awq":  # a word has its even rows first
            places = rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4
            numbers, points = _fields(words, bits)[:, places].T, _fields(points, bits)[:, places]
            group = np.arange(len(words)) // self.group_size
        else:
            group, is_first = self.tensors[f"{name}.g_idx"], self._scheme.get("checkpoint_format") != "gptq_v2"
            numbers = _fields(words.T, bits)[:, : len(group)]
            points = (_fields(points, bits)[:, rows] + is_first) % (1 << bits)
        order = np.broadcast_to(group.argsort(kind="stable"), numbers.shape)
        return f32(numbers - points[group].T), scales[group].T, order

    def _fp4(self, name, packed, scales):
        numbers = E2M1[_fields(packed, 4)]
        if scales.dtype == np.uint8:
            scales = f32(np.ldexp(1.0, scales.astype(int) - 127))
        scales = (
            scales * self.tensors.get(f"{name}.weight_scale_2", 1) / self.tensors.get(f"{name}.weight_global_scale", 1)
        )
        depths = np.indices(numbers.shape)[1]
        return numbers, scales[:, depths[0] // self.group_size], depths

    def _unpacked(self, words, count):
        """compressed-tensors makes its numbers positive."""
        return _fields(words, self._bits)[:, :count] - (1 << self._bits - 1)


def _fields(words, bits):
    """Each word is filled from its low end."""
    return (words[..., None] >> np.arange(0, 8 * words.itemsize, bits) & (1 << bits) - 1).reshape(len(words), -1)


def tensors_in(data):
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
