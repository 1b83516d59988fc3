"""The memory behind a pool, seen as bytes."""

import math
import mmap
from contextlib import suppress
from typing import SupportsBytes

import numpy as np
import torch
from torch import Tensor

from tenure.kernels.interface import KvLayout


def map_zeros(size: int) -> Tensor:
    """Zeroed bytes that take up memory only once touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class PageMemory:
    def __init__(self, pages: int, page_size: int, layout: KvLayout) -> None:
        self.pages = pages
        self.page_size = page_size
        memory = map_zeros(pages * page_size * layout.token_bytes)
        if not layout.is_lazy:  # the launch gate trusts the pool's size, so it must be memory and not a promise of it
            memory[:: mmap.PAGESIZE] = 0
        self.kv = memory.view(layout.dtype).view(pages, *layout.planes, page_size, layout.width)
        self._bytes = memory.numpy().reshape(pages, math.prod(layout.planes), page_size, -1)

    def gather(self, page: int, slots: int) -> bytes:
        """A copy of the page's first slots. The tail stays behind."""
        return self._bytes[page, :, :slots].tobytes()

    def scatter(self, page: int, slots: int, payload: SupportsBytes) -> None:
        target = self._bytes[page, :, :slots]
        target[...] = np.frombuffer(bytes(payload), np.uint8).reshape(target.shape)

    def zero(self, page: int) -> None:
        self._bytes[page] = 0

    def is_zero(self, page: int) -> bool:
        return not self._bytes[page].max()

    def finish(self) -> None:
        pass
