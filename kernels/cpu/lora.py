"""Lays out adapters, and says which of a page's numbers each panel of a product needs, as lora.h reads them."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tenure.kernels.bounds import MOST_ADAPTER_PAGES
from tenure.kernels.cpu._native import PANEL
from tenure.kernels.cpu.packing import Arena
from tenure.kernels.cpu.structs import Adaptation, Matrices, Rows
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


def placed(arena: Arena, updates: Sequence[Lora], matrices: Matrices, shrunk: Rows, *, picked: bool) -> int:
    """The address of a product's `struct adaptation`."""
    listed = np.array([(one.flag, one.a, one.inputs.start, len(one.inputs)) for one in updates])
    tables = (arena.place(torch.from_numpy(table.astype(np.int32))) for table in (listed, *_pieces(updates, matrices)))
    described = Adaptation(len(updates), picked, *tables, shrunk)
    return arena.place(torch.frombuffer(bytearray(described), dtype=torch.uint8))


def _pieces(updates: Sequence[Lora], matrices: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """Each `struct lora_piece`, and where those of each panel begin."""
    numbers = np.repeat(np.arange(len(updates)), [len(one.b) for one in updates])
    vectors = np.concatenate([np.fromiter(one.b, np.int64) for one in updates])
    outputs = np.concatenate([one.at + np.arange(len(one.b)) for one in updates])

    width = PANEL // 2 if matrices.gated else PANEL
    matrix_panels = -(-matrices.columns // width)
    matrix, column = np.divmod(outputs, matrices.columns)  # the matrix is a head's, or else gate and then up
    panel, column = np.divmod(column, width)
    panel, column = (panel, column + matrix * width) if matrices.gated else (panel + matrix * matrix_panels, column)

    block, lane = np.divmod(vectors, LORA_RANK)
    goes_on = (np.diff([numbers, panel, block]) == 0).all(0) & (np.diff([column, lane]) == 1).all(0)
    starts = np.flatnonzero(np.r_[True, ~goes_on])
    counts = np.diff(starts, append=len(vectors))
    pieces = np.stack([numbers[starts], block[starts], lane[starts], column[starts], counts], axis=1)
    order = np.argsort(panel[starts], kind="stable")
    return pieces[order], np.searchsorted(panel[starts][order], np.arange(matrices.count * matrix_panels + 1))
