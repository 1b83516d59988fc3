"""The small operations of encoders, which look at a row's whole span: its tokens' places, and pooling."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tenure.kernels.gpu.arithmetic import EXACT, store
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.interface import Span

_BLOCK = 256


class RowSpans:
    """By row: its span's first row, the row after its span's last, and its token's type."""

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._host = np.zeros((3, triton.cdiv(max_rows, 16) * 16), np.int32)
        self._device = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self.firsts, self.ends, self.types = self._device

    def load(self, spans: Sequence[Span]) -> None:
        first, (firsts, ends, types) = 0, self._host
        for span in spans:
            end = first + len(span.tokens)
            firsts[first:end], ends[first:end], types[first:end] = first, end, 0
            if span.second_text is not None:
                types[first + max(0, span.second_text - span.start) : end] = 1
            first = end
        self._device.copy_(torch.from_numpy(self._host))


def embed_places(
    out: Tensor, positions: Tensor, types: Tensor | None, padding: int | None, batch: Batch, spans: RowSpans
) -> None:
    rows, width = out.shape
    _embed_places[rows, triton.cdiv(width, _BLOCK)](
        *(out, positions, types, batch.tokens, batch.positions, spans.firsts, spans.types),
        *(width, out.stride(0), padding, _BLOCK),
        **EXACT,
    )


def pool(x: Tensor, out: Tensor, batch: Batch, spans: RowSpans, *, mean: bool) -> None:
    """Gives each picked row its span's first row, or the mean of its span's rows."""
    rows, width = out.shape
    _pool[rows, triton.cdiv(width, _BLOCK)](
        x, out, batch.picks, spans.firsts, spans.ends, width, x.stride(0), out.stride(0), mean, _BLOCK, **EXACT
    )


@triton.jit
def _embed_places(
    out, position_table, type_table, tokens, positions, firsts, types, width, out_stride,
    PADDING: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(positions + row)
    if PADDING is not None:
        skipped = tl.zeros((BLOCK,), tl.int32)
        for start in range(tl.load(firsts + row), row, BLOCK):
            earlier = start + tl.arange(0, BLOCK)
            skipped += ((earlier < row) & (tl.load(tokens + earlier, earlier < row, other=0) == PADDING)).to(tl.int32)
        place = tl.where(tl.load(tokens + row) == PADDING, PADDING, place + PADDING + 1 - tl.sum(skipped))
    targets = out + row.to(tl.int64) * out_stride + i
    values = tl.load(targets, i < width)
    if type_table is not None:
        values += tl.load(type_table + tl.load(types + row) * width + i, i < width)
    values += tl.load(position_table + place.to(tl.int64) * width + i, i < width)
    tl.store(targets, values, i < width)


@triton.jit
def _pool(x, out, picks, firsts, ends, width, x_stride, out_stride, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    picked = tl.load(picks + row)
    first = tl.load(firsts + picked)
    sources = x + first.to(tl.int64) * x_stride + i
    values = tl.load(sources, i < width, other=0.0).to(tl.float32)
    if MEAN:
        count = tl.load(ends + picked) - first
        for _ in range(1, count):
            sources += x_stride
            values += tl.load(sources, i < width, other=0.0).to(tl.float32)
        values /= count
    store(out + row * out_stride + i, values, i < width)
