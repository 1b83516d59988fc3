"""The native kernels behind the common interface.

C follows whatever pointers and indices it is given, so all of them are checked here first.
"""

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor

import tenure.kernels.cpu._native as native
from tenure.kernels.cpu.packing import Arena, padded
from tenure.kernels.interface import (
    Attend,
    Buffer,
    Draw,
    Embed,
    GatedProduct,
    Heads,
    Op,
    Pick,
    Product,
    RmsNorm,
    Span,
    StoreKv,
)

_OP = struct.Struct("q Pqq Pqq P qqqq d")  # `struct op` in program.h
_DRAW = struct.Struct("dqddd")  # `struct draw`


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return native.instruction_sets()


class CpuKernels:
    def __init__(self, instruction_set: str, threads: int) -> None:
        self._machine = native.start(instruction_set, threads)
        self.name = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.build = f"native/{instruction_set}/{xxhash.xxh3_64_hexdigest(Path(native.__file__).read_bytes())}"

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "CpuProgram":
        return CpuProgram(self._machine, ops, dtype, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        rows, width = logits.shape
        _require(
            rows == len(draws) and logits.dtype == torch.float32 and logits.stride(1) == 1,
            "sampling needs one dense float32 row for each draw",
        )
        packed = b"".join([_DRAW.pack(*draw) for draw in draws])
        return native.sample(self._machine, logits.data_ptr(), logits.stride(0), width, packed)


class CpuProgram:
    def __init__(self, machine: object, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        _require(dtype in (torch.bfloat16, torch.float32), f"the native kernels do not compute in {dtype}")
        self._machine = machine
        self._dtype = dtype
        self._operands = dtype if native.multiplies_pairs(machine) else torch.float32
        self._max_rows = max_rows
        self._weights, self._activations = Arena(), Arena()
        self._buffers: dict[Buffer, Tensor] = {}
        self._vocabulary = self._positions = sys.maxsize
        self._layers = 0
        self._heads = Heads(0, 0, 0)
        self._picks = False
        self._result = torch.empty(0)
        self._ops = b"".join([self._translate(op) for op in ops])

    def run(self, spans: Sequence[Span], kv: Tensor) -> Tensor:
        pages, layers, halves, kv_heads, page_size, head_size = kv.shape
        _require(kv.dtype == self._dtype and kv.is_contiguous(), "the pool is not dense in the program's dtype")
        if self._layers:
            fits = layers >= self._layers and (halves, kv_heads, head_size) == (2, *self._heads[1:])
            _require(fits, "the pool's shape is not this program's")

        numbers, rows, picked = array("q"), 0, 0
        for tokens, start, table, outputs in spans:
            count = len(tokens)
            _require(0 <= outputs <= count > 0, "a span needs tokens, and no more outputs than tokens")
            _require(min(tokens) >= 0 and max(tokens) < self._vocabulary, "a token is outside the vocabulary")
            room = min(self._positions, len(table) * page_size)
            _require(0 <= start <= room - count, "a span is outside its page table or the model's positions")
            _require(min(table) >= 0 and max(table) < pages, "a page is outside the pool")
            numbers.extend((count, len(table), start, outputs, *tokens, *table))  # `struct span` in module.c
            rows, picked = rows + count, picked + outputs
        _require(0 < rows <= self._max_rows, "a step has no rows, or more than the program was compiled for")

        paired, page_bytes = self._dtype == torch.bfloat16, kv.stride(0) * kv.itemsize
        native.run(self._machine, self._ops, paired, numbers.tobytes(), rows, kv.data_ptr(), page_bytes, page_size)
        return self._result[: picked if self._picks else rows]

    def _translate(self, op: Op) -> bytes:
        wide, narrow = torch.float32, self._dtype
        match op:
            case Embed(table, out):
                self._check_weight(table, len(table), out.width)
                self._vocabulary = min(self._vocabulary, len(table))
                return self._pack(native.EMBED, (out, wide), (out, wide), self._weights.matrix(table))
            case RmsNorm(x, weight, epsilon, out):
                _require(weight.shape == (x.width,) == (out.width,), "a norm's widths differ")
                return self._pack(native.RMS_NORM, (x, wide), (out, narrow), self._weights.floats(weight), 0, epsilon)
            case Product(x, weight, out, add, bias):
                self._check_weight(weight, out.width, x.width)
                kind = native.ADD_PRODUCT if add else native.PRODUCT
                product = self._pack(kind, (x, narrow), (out, wide), self._weights.matrix(weight))
                if bias is None:
                    return product
                _require(bias.shape == (out.width,), "a bias does not fit its product")
                return product + self._pack(native.ADD_BIAS, (out, wide), (out, wide), self._weights.floats(bias))
            case GatedProduct(x, gate, up, out):
                self._check_weight(gate, out.width, x.width)
                self._check_weight(up, out.width, x.width)
                return self._pack(
                    native.GATED_PRODUCT, (x, narrow), (out, narrow), self._weights.gated_matrix(gate, up)
                )
            case StoreKv(qkv, rotations, heads, layer, norms, epsilon):
                self._use_kv(qkv, heads, layer)
                _require(rotations.shape[1:] == (2, heads.size // 2), "the rotations do not fit the heads")
                self._positions = min(self._positions, len(rotations))
                store = self._pack(native.STORE_KV, (qkv, wide), (qkv, wide), self._weights.floats(rotations), layer)
                if norms is None:
                    return store
                _require(norms.shape == (2, heads.size), "the heads' norms do not fit them")
                scales = self._weights.floats(norms)
                return self._pack(native.HEAD_NORM, (qkv, wide), (qkv, wide), scales, 0, epsilon) + store
            case Attend(qkv, heads, layer, out):
                self._use_kv(qkv, heads, layer)
                _require(out.width == heads.query * heads.size, "attention's output does not fit the heads")
                return self._pack(native.ATTEND, (qkv, wide), (out, narrow), 0, layer)
            case Pick(x, out):
                _require(x.width == out.width and x is not out, "a pick needs a second buffer of the same width")
                self._picks = True
                return self._pack(native.PICK, (x, wide), (out, wide))

    def _check_weight(self, weight: Tensor, *shape: int) -> None:
        _require(
            weight.shape == shape and weight.dtype == self._dtype,
            f"a weight is {weight.dtype} {tuple(weight.shape)}, where {self._dtype} {shape} is needed",
        )

    def _use_kv(self, qkv: Buffer, heads: Heads, layer: int) -> None:
        _require(not self._picks, "KV is stored and read for every row, so before the pick")
        _require(not self._layers or heads == self._heads, "all layers must have the same heads")
        _require(qkv.width == (heads.query + 2 * heads.kv) * heads.size, "the qkv buffer does not fit the heads")
        _require(
            heads.size % 2 == 0 and heads.size <= native.MAX_HEAD_SIZE,
            f"the head size is {heads.size}, and must be even and at most {native.MAX_HEAD_SIZE}",
        )
        _require(
            heads.query % heads.kv == 0 and heads.query // heads.kv <= native.QUERY_ROWS,
            f"{heads.query} query heads cannot share {heads.kv} KV heads",
        )
        self._heads, self._layers = heads, max(self._layers, layer + 1)

    def _pack(
        self,
        kind: int,
        x: tuple[Buffer, torch.dtype],
        out: tuple[Buffer, torch.dtype],
        weight: int = 0,
        layer: int = 0,
        epsilon: float = 0,
    ) -> bytes:
        fields: list[int] = []
        for buffer, dtype in (x, out):
            _require(buffer.dtype == dtype, f"a buffer is {buffer.dtype}, where {dtype} is needed")
            if buffer not in self._buffers:
                stored = self._operands if dtype == self._dtype else dtype
                self._buffers[buffer] = self._activations.zeros(self._max_rows, padded(buffer.width), dtype=stored)
            rows = self._buffers[buffer]
            fields += rows.data_ptr(), buffer.width, rows.stride(0) * rows.itemsize
            self._result = rows[:, : buffer.width]
        return _OP.pack(kind, *fields, weight, *self._heads, layer, epsilon)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
