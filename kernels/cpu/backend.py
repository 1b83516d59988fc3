"""The native kernels behind the common interface."""

import functools
import struct
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor

import tenure.kernels.cpu._native as native
from tenure.kernels.bounds import Bounds, Unsupported, require
from tenure.kernels.cpu.packing import Arena, padded
from tenure.kernels.interface import (
    Attend,
    Buffer,
    Draw,
    Embed,
    GatedProduct,
    Op,
    Pick,
    Product,
    RmsNorm,
    Span,
    StoreKv,
)
from tenure.kernels.memory import PageMemory

_OP = struct.Struct("q Pqq Pqq P qqqq d")  # `struct op` in program.h
_DRAW = struct.Struct("dqddd")  # `struct draw`


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return native.instruction_sets()


class CpuKernels:
    device, dtypes = torch.device("cpu"), (torch.bfloat16, torch.float32)
    memory = PageMemory

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._machine = native.start(instruction_set, threads)
        self.name = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.build = f"native/{instruction_set}/{xxhash.xxh3_64_hexdigest(Path(native.__file__).read_bytes())}"

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "CpuProgram":
        return CpuProgram(self._machine, ops, dtype, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        rows, width = logits.shape
        require(
            rows == len(draws) and logits.dtype == torch.float32 and logits.stride(1) == 1,
            "sampling needs one dense float32 row for each draw",
        )
        packed = b"".join([_DRAW.pack(*draw) for draw in draws])
        return native.sample(self._machine, logits.data_ptr(), logits.stride(0), width, packed)


class CpuProgram:
    def __init__(self, machine: object, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        require(dtype in CpuKernels.dtypes, f"the native kernels do not compute in {dtype}")
        self._machine = machine
        self._dtype = dtype
        self._operands = dtype if native.multiplies_pairs(machine) else torch.float32
        self._bounds = Bounds(dtype, max_rows)
        self._weights, self._activations = Arena(), Arena()
        self._buffers: dict[Buffer, Tensor] = {}
        self._result = torch.empty(0)
        self._ops = b"".join([self._translate(op) for op in ops])
        # The weights leave every cache cold, and slicing a tensor then takes a hundredth of a lone token's step.
        result = self._result
        self._first_rows = functools.cache(lambda count: result[:count])

    def run(self, spans: Sequence[Span], kv: Tensor) -> Tensor:
        self._bounds.check(spans, kv)
        numbers, rows, picked = array("q"), 0, 0
        for tokens, start, table, outputs in spans:
            numbers.extend((len(tokens), len(table), start, outputs, *tokens, *table))  # `struct span` in module.c
            rows, picked = rows + len(tokens), picked + outputs
        paired, page_bytes = self._dtype == torch.bfloat16, kv.stride(0) * kv.itemsize
        native.run(self._machine, self._ops, paired, numbers.tobytes(), rows, kv.data_ptr(), page_bytes, kv.shape[4])
        return self._first_rows(picked if self._bounds.picks else rows)

    def _translate(self, op: Op) -> bytes:
        self._bounds.admit(op)
        wide, narrow, weights = torch.float32, self._dtype, self._weights
        match op:
            case Embed(table, out):
                return self._pack(native.EMBED, (out, wide), (out, wide), weights.matrix(table))
            case RmsNorm(x, weight, epsilon, out):
                return self._pack(native.RMS_NORM, (x, wide), (out, narrow), weights.floats(weight), 0, epsilon)
            case Product(x, weight, out, add, bias):
                kind = native.ADD_PRODUCT if add else native.PRODUCT
                product = self._pack(kind, (x, narrow), (out, wide), weights.matrix(weight))
                if bias is None:
                    return product
                return product + self._pack(native.ADD_BIAS, (out, wide), (out, wide), weights.floats(bias))
            case GatedProduct(x, gate, up, out):
                return self._pack(native.GATED_PRODUCT, (x, narrow), (out, narrow), weights.gated_matrix(gate, up))
            case StoreKv(qkv, rotations, _, layer, norms, epsilon):
                store = self._pack(native.STORE_KV, (qkv, wide), (qkv, wide), weights.floats(rotations), layer)
                if norms is None:
                    return store
                return self._pack(native.HEAD_NORM, (qkv, wide), (qkv, wide), weights.floats(norms), 0, epsilon) + store
            case Attend(qkv, heads, layer, out):
                if heads.size > native.MAX_HEAD_SIZE or heads.query // heads.kv > native.QUERY_ROWS:
                    raise Unsupported(
                        f"The native kernels take heads of up to {native.MAX_HEAD_SIZE} numbers, in groups of up to "
                        f"{native.QUERY_ROWS}, and this model has {heads.size} and {heads.query // heads.kv}."
                    )
                return self._pack(native.ATTEND, (qkv, wide), (out, narrow), 0, layer)
            case Pick(x, out):
                return self._pack(native.PICK, (x, wide), (out, wide))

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
            require(buffer.dtype == dtype, f"a buffer is {buffer.dtype}, where {dtype} is needed")
            if buffer not in self._buffers:
                shape, stored = (
                    (self._bounds.max_rows, padded(buffer.width)),
                    self._operands if dtype == self._dtype else dtype,
                )
                self._buffers[buffer] = self._activations.zeros(*shape, dtype=stored)
            rows = self._buffers[buffer]
            fields += rows.data_ptr(), buffer.width, rows.stride(0) * rows.itemsize
            self._result = rows[:, : buffer.width]
        return _OP.pack(kind, *fields, weight, *self._bounds.heads, layer, epsilon)
