"""Lays out adapters, and where a product's updates lie in their pages, as lora.h reads them."""

import itertools
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tenure.kernels.bounds import MOST_ADAPTER_PAGES
from tenure.kernels.cpu.packing import Arena
from tenure.kernels.cpu.structs import Adaptation, Rows
from tenure.kernels.interface import LORA_RANK, Lora, Span

_ADAPTER = struct.Struct(f"q{MOST_ADAPTER_PAGES}P")  # `struct adapter` in program.h


def arranged(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    in_cell = 4 // a.itemsize
    by_depth = a.reshape(-1, in_cell, LORA_RANK).mT
    by_block = b.contiguous().view(torch.int32).view(-1, LORA_RANK, LORA_RANK // in_cell).mT
    return by_depth.reshape(a.shape), by_block.contiguous().view(b.dtype).view(b.shape)


def adapters_of(spans: Sequence[Span], pool: Tensor | None) -> bytes:
    """The addresses of each span's pages, or nothing if no span has an adapter."""
    if pool is None or not any(span.adapter for span in spans):
        return b""
    first, page_bytes, packed = pool.data_ptr(), pool.stride(0) * pool.itemsize, []
    for span in spans:
        pages = [first + page * page_bytes for page in span.adapter]
        packed.append(_ADAPTER.pack(len(pages), *pages, *[0] * (MOST_ADAPTER_PAGES - len(pages))))
    return b"".join(packed)


def placed(arena: Arena, updates: Sequence[Lora], results: Rows, *, picked: bool) -> int:
    """The address of a product's `struct adaptation`."""
    listed, runs = [], list[tuple[int, ...]]()
    for number, update in enumerate(updates):
        own = [(*run, number) for run in _runs(update)]
        listed.append((update.flag, update.a, update.inputs.start, len(update.inputs), len(runs), len(own)))
        runs += own
    flags = sorted({update.flag for update in updates})
    tables = (arena.place(torch.tensor(table, dtype=torch.int64)) for table in (listed, runs, flags))
    described = Adaptation(len(updates), len(runs), len(flags), picked, *tables, results)
    return arena.place(torch.frombuffer(bytearray(described), dtype=torch.uint8))


def _runs(update: Lora) -> list[tuple[int, int, int]]:
    """The first vector, the first column and the length of each run of neighbours."""
    vectors = np.fromiter(update.b, np.int64)
    edges = [0, *(np.flatnonzero(np.diff(vectors) != 1) + 1).tolist(), len(vectors)]
    return [(update.b[start], update.at + start, end - start) for start, end in itertools.pairwise(edges)]
