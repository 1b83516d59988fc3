"""Reads a quantised matrix from the tensors that each format makes of it. No weight changes on the way.

A checkpoint leaves some of its matrices as they were, and its lists of those are patterns that each library reads in
its own way. So the names and types of a module's tensors decide whether it is quantised.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tenure.engine.models.files import ModelError
from tenure.engine.models.schemes import AwqScheme, CompressedTensorsScheme, GptqScheme, ModelOptScheme, Scheme
from tenure.kernels.shapes import MXFP4, NVFP4, WHOLE, Storage
from tenure.kernels.weights import Scaled, rows_of, with_zero_points

FLOATS = torch.bfloat16, torch.float16, torch.float32
_BYTES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int8}  # of numbers that are not packed
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in a word
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def peek(self, name: str) -> Tensor: ...

    def take(self, name: str, shape: tuple[int, ...], *types: torch.dtype) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """Some rows of a module's matrix, or of its stack of them."""

    tensors: Tensors
    module: str
    shape: tuple[int, ...]
    rows: range
    dtype: torch.dtype

    def read(self, scheme: Scheme) -> Scaled | None:
        """None if it is not quantised."""
        if self._has("_blocks"):
            return self._gpt_oss()
        if isinstance(scheme, AwqScheme | GptqScheme):
            return self._awq_or_gptq(scheme) if self._has(".qweight") else None
        if isinstance(scheme, CompressedTensorsScheme) and self._has(".weight_packed"):
            storage = scheme.storage
            return self._fp4(".weight_packed", storage) if storage.encoding.endswith("fp4") else self._packed(scheme)
        kind = self.tensors.peek(f"{self.module}.weight").dtype if self._has(".weight") else None
        storage = scheme.storage
        if isinstance(scheme, ModelOptScheme):
            storage = scheme.storage_of(is_fp8=kind == torch.float8_e4m3fn)
            if kind == torch.uint8 and storage.encoding.endswith("fp4"):
                return self._fp4(".weight", storage)
        if kind is None or kind != _BYTES.get(storage.encoding):
            return None
        numbers, blocks = self._take(".weight", self.shape, kind).view(torch.int8), self._blocks(storage)
        if scheme.quant_method == "fp8":
            scales = self._take(".weight_scale_inv", blocks, *FLOATS, torch.float8_e8m0fnu)
        else:
            scales = self._take(".weight_scale", blocks, *FLOATS)
        return self._scaled(self._own(numbers), scales.float(), storage)

    def _gpt_oss(self) -> Scaled:
        blocks = self._blocks(MXFP4)
        numbers = self._own(self._take("_blocks", (*blocks, MXFP4.block[1] // 2), torch.uint8)).flatten(-2)
        return self._scaled(_fields(numbers, 4)[..., : self.shape[-1]], self._powers_of_two("_scales"), MXFP4)

    def _fp4(self, ending: str, storage: Storage) -> Scaled:
        *outer, depth = self.shape
        numbers = _fields(self._own(self._take(ending, (*outer, -(-depth // 2)), torch.uint8)), 4)[..., :depth]
        if storage == MXFP4:
            return self._scaled(numbers, self._powers_of_two(".weight_scale"), storage)
        codes = self._take(".weight_scale", self._blocks(NVFP4), torch.float8_e4m3fn)
        if ending == ".weight":  # ModelOpt stores the matrix's own scale, and compressed-tensors its inverse
            factor = self._take(".weight_scale_2", (1,), *FLOATS).item()
            return self._scaled(numbers, _for_each_e4m3(codes, lambda scale: scale * factor), storage)
        if not (divisor := self._take(".weight_global_scale", (1,), *FLOATS).item()):
            raise ModelError(f"{self.module}.weight_global_scale is 0, and the weights are divided by it.")
        return self._scaled(numbers, _for_each_e4m3(codes, lambda scale: scale / divisor), storage)

    def _powers_of_two(self, ending: str) -> Tensor:
        """MXFP4's scales. Bfloat16 has the same exponents, and holds the least power as a subnormal."""
        exponents = self._take(ending, self._blocks(MXFP4), torch.uint8, torch.float8_e8m0fnu).view(torch.uint8).short()
        is_special = (exponents == 0) | (exponents == 255)  # the latter is NaN
        return (exponents << 7 | is_special.short() << 6).view(torch.bfloat16)

    def _packed(self, scheme: CompressedTensorsScheme) -> Scaled:
        """Integers as compressed-tensors packs them, each raised by half of its range."""
        (*outer, depth), storage, settings = self.shape, scheme.storage, scheme.group.weights
        bits, blocks = settings.num_bits, self._blocks(storage)
        if self._take(".weight_shape", (len(self.shape),), torch.int32, torch.int64).tolist() != list(self.shape):
            raise ModelError(f"{self.module}.weight_shape is not {self.shape}, which config.json implies.")
        words = self._take(".weight_packed", (*outer, -(-depth * bits // 32)), torch.int32)
        raised, order = self._by_group(_fields(self._own(words), bits)[..., :depth], ".weight_g_idx", storage)
        if settings.symmetric:
            numbers = raised - (1 << bits - 1)
        else:  # the zero points are packed along the other side
            *stack, columns, groups = blocks
            words = self._take(".weight_zero_point", (*stack, -(-columns * bits // 32), groups), torch.int32)
            numbers = raised - self._own(_fields(words.mT, bits).mT)[..., torch.arange(depth) // storage.block[1]]
        return self._scaled(numbers, self._take(".weight_scale", blocks, *FLOATS).float(), storage, order)

    def _awq_or_gptq(self, scheme: AwqScheme | GptqScheme) -> Scaled:
        """Both store the transposed matrix. AWQ fills a word with neighbouring columns, and GPTQ with depths."""
        storage, bits, (*stack, columns, depth) = scheme.storage, scheme.bits, self.shape
        groups, words_across = self._blocks(storage)[-1], -(-columns * bits // 32)
        scales = self._take(".scales", (*stack, groups, columns), *FLOATS)
        zeros = _fields(self._take(".qzeros", (*stack, groups, words_across), torch.int32), bits)
        if isinstance(scheme, AwqScheme):
            numbers = _fields(self._take(".qweight", (*stack, depth, words_across), torch.int32), bits)
            numbers, zeros = (part.unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2) for part in (numbers, zeros))
            numbers = self._own(numbers.mT)
        else:
            words = self._take(".qweight", (*stack, -(-depth * bits // 32), columns), torch.int32)
            numbers = _fields(self._own(words.mT), bits)[..., :depth]
            if scheme.checkpoint_format == "gptq":  # the first version stores each zero point less one
                zeros = zeros + 1 & (1 << bits) - 1
            # AutoGPTQ saves a bias of zeros for a module that has none.
            if self._has(".bias") and not self.tensors.peek(f"{self.module}.bias").any():
                self._take(".bias", (*stack, columns), *FLOATS)
        numbers, order = self._by_group(numbers, ".g_idx", storage)
        return self._scaled(numbers, with_zero_points(scales, zeros[..., :columns]).mT, storage, order)

    def _by_group(self, numbers: Tensor, ending: str, storage: Storage) -> tuple[Tensor, Tensor | None]:
        """With activation order, a group's depths lie anywhere. This brings them together, and says where each was."""
        if not self._has(ending):
            return numbers, None
        depth, size = self.shape[-1], storage.block[1]
        groups, in_turn = self._take(ending, (depth,), torch.int32, torch.int64).long(), torch.arange(depth) // size
        if size == WHOLE or torch.equal(groups, in_turn):
            return numbers, None
        ascending, order = groups.sort(stable=True)
        if not torch.equal(ascending, in_turn):
            raise ModelError(f"{self.module}{ending} does not make groups of {size}, which the group_size implies.")
        return numbers[..., order], order.int().expand(*self.shape[:-2], depth)

    def _scaled(self, numbers: Tensor, scales: Tensor, storage: Storage, order: Tensor | None = None) -> Scaled:
        """`numbers` has only the wanted rows, and `scales` has them all."""
        unread = torch.zeros((), dtype=torch.int8).expand(self.shape)
        part = rows_of(Scaled(unread, scales, storage.encoding, storage.block, self.dtype, order), self.rows)
        return part.holding(numbers.view(torch.int8).contiguous(), part.scales.contiguous())

    def _blocks(self, storage: Storage) -> tuple[int, ...]:
        *stack, columns, depth = self.shape
        return *stack, -(-columns // storage.block[0]), -(-depth // storage.block[1])

    def _own(self, values: Tensor) -> Tensor:
        """The wanted rows."""
        return values[
            (slice(None),) * (len(self.shape) - 2) + (slice(self.rows.start, self.rows.stop, self.rows.step),)
        ]

    def _has(self, ending: str) -> bool:
        return self.module + ending in self.tensors

    def _take(self, ending: str, shape: tuple[int, ...], *types: torch.dtype) -> Tensor:
        return self.tensors.take(self.module + ending, shape, *types)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in each row of words, which are filled from their low bits up."""
    in_bytes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([in_bytes & 15, in_bytes >> 4], -1).flatten(-2) if bits == 4 else in_bytes


def _for_each_e4m3(codes: Tensor, function: Callable[[float], float]) -> Tensor:
    """A product or quotient that is rounded to float64 and then to float32 is as if it were rounded once."""
    return torch.tensor(list(map(function, _E4M3)), dtype=torch.float32)[codes.view(torch.uint8).int()]
