"""A pool on the device. Copies and scrubs go on the step's own stream, so the device runs them in order."""

import itertools
import math
from typing import SupportsBytes
from weakref import WeakValueDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.checksum import Crc32c
from tenure.kernels.interface import KvLayout

_BLOCK = 1024


class _StepCopies:
    """What one step copied out. Their checksums are made together, so each side of a transfer waits only once."""

    def __init__(self, crc: Crc32c) -> None:
        self._words, self._numbers = WeakValueDictionary[int, Tensor](), itertools.count()
        self._crc = crc
        self._untaken: dict[int, int] = {}

    def add(self, words: Tensor) -> int:
        self._words[number := next(self._numbers)] = words
        return number

    def take_checksum(self, number: int) -> int:
        """No result is given twice, so the receiver never gets the sender's."""
        if number not in self._untaken:
            alive = dict(self._words.items())
            self._untaken = dict(zip(alive, self._crc(list(alive.values())), strict=True))
        return self._untaken.pop(number)


class DeviceCopy:
    """Slots on their way between two pools of one device."""

    def __init__(self, words: Tensor, step: _StepCopies) -> None:
        self.words, self._step, self._number = words, step, step.add(words)

    def __len__(self) -> int:
        return self.words.nbytes

    def __bytes__(self) -> bytes:
        return self.words.cpu().numpy().tobytes()

    def crc32c(self) -> int:
        return self._step.take_checksum(self._number)


class DeviceMemory:
    def __init__(self, pages: int, page_size: int, layout: KvLayout, device: torch.device) -> None:
        self.pages = pages
        self.page_size = page_size
        # The last page is scratch, for padding rows. It is no part of `pages`, so nobody can be given it.
        self.kv = torch.zeros(pages + 1, *layout.planes, page_size, layout.width, dtype=layout.dtype, device=device)
        self._planes = math.prod(layout.planes)
        self._words = self.kv.view(torch.int32).view(pages + 1, -1)
        self._plane_words = self._words.shape[1] // self._planes
        self._crc = Crc32c(self._words.shape[1], device)
        self._copies = _StepCopies(self._crc)

    def gather(self, page: int, slots: int) -> DeviceCopy:
        count = self._count(slots)
        words = self._words.new_empty(self._planes * count)
        grid = triton.cdiv(count, _BLOCK), self._planes
        _copy[grid](self._words[page], words, self._plane_words, count, count, _BLOCK)
        return DeviceCopy(words, self._copies)

    def scatter(self, page: int, slots: int, payload: SupportsBytes) -> None:
        if isinstance(payload, DeviceCopy):
            words = payload.words
        else:
            words = torch.tensor(np.frombuffer(bytes(payload), np.int32), device=self.kv.device)
        if len(words) != self._planes * (count := self._count(slots)):
            raise ValueError(f"{words.nbytes} bytes are not {slots} slots")
        grid = triton.cdiv(count, _BLOCK), self._planes
        _copy[grid](words, self._words[page], count, self._plane_words, count, _BLOCK)

    def zero(self, page: int) -> None:
        count = self._words.shape[1]
        _zero[triton.cdiv(count, _BLOCK),](self._words[page], count, _BLOCK)

    def is_zero(self, page: int) -> bool:
        return not self._words[page].any()

    def finish(self) -> None:
        self._copies = _StepCopies(self._crc)
        if self.kv.is_cuda:
            torch.cuda.current_stream().synchronize()

    def _count(self, slots: int) -> int:
        if not 0 < slots <= self.page_size:
            raise ValueError(f"a page of {self.page_size} slots has no {slots}")
        return self._plane_words // self.page_size * slots


@triton.jit
def _copy(source, target, source_stride, target_stride, count, BLOCK: tl.constexpr):
    """Only a grid's first side may be longer than 65,535, which a large state needs."""
    plane, i = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + plane * target_stride + i, tl.load(source + plane * source_stride + i, i < count), i < count)


@triton.jit
def _zero(words, count, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + i, 0, i < count)
