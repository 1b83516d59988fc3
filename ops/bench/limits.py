"""What this processor can do at most: read memory, and multiply numbers that are already in its registers."""

import math
import time
import timeit

import torch

import tenure.kernels.cpu._native as native
from tenure.kernels.cpu.packing import ENCODINGS
from tenure.kernels.memory import map_zeros
from tenure.kernels.shapes import Precision

_ITEM_BYTES = 1 << 20
_SECONDS = 1  # the best of this long counts, since a shared machine is often slowed for a moment


class HardwareLimits:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self._machine = native.start(instruction_set or native.instruction_sets()[0], threads)
        self._threads = threads

    def bytes_a_second(self, size: int) -> float:
        """The size matters, since a part of it stays in the cache from one pass to the next."""
        items = max(1, size // _ITEM_BYTES)
        memory = map_zeros(items * _ITEM_BYTES).fill_(1)
        return len(memory) / self._seconds(items, memory.data_ptr(), _ITEM_BYTES, native.FLOATS, False)

    def products_a_second(self, dtype: torch.dtype, quantize: Precision | None) -> float:
        items, encoding = 8 * self._threads, ENCODINGS[quantize] if quantize else native.FLOATS
        return items * native.PROBE_PRODUCTS / self._seconds(items, 0, 0, encoding, dtype == torch.bfloat16)

    def _seconds(self, items: int, address: int, item_bytes: int, encoding: int, paired: bool) -> float:
        arguments = self._machine, items, address, item_bytes, encoding, paired
        best, end = math.inf, time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            best = min(best, timeit.timeit(lambda: native.probe(*arguments), number=1))
        return best
