"""Native code follows whatever shapes and indices it is given, so all of them are checked here first."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from tenure.kernels.interface import Attend, Embed, GatedProduct, Heads, Op, Pick, Product, RmsNorm, Span, StoreKv


class Unsupported(Exception):
    """A back end cannot run this model, or cannot run here."""


class Bounds:
    """What a program's operations allow a step to ask."""

    def __init__(self, dtype: torch.dtype, max_rows: int) -> None:
        self.max_rows = max_rows
        self.positions = sys.maxsize
        self.heads = Heads(0, 0, 0)
        self.picks = False
        self._dtype = dtype
        self._vocabulary = sys.maxsize
        self._layers = 0

    def admit(self, op: Op) -> None:
        match op:
            case Embed(table, out):
                self._check_weight(table, len(table), out.width)
                self._vocabulary = min(self._vocabulary, len(table))
            case RmsNorm(x, weight, _, out):
                require(weight.shape == (x.width,) == (out.width,), "a norm's widths differ")
            case Product(x, weight, out, _, bias):
                self._check_weight(weight, out.width, x.width)
                require(bias is None or bias.shape == (out.width,), "a bias does not fit its product")
            case GatedProduct(x, gate, up, out):
                self._check_weight(gate, out.width, x.width)
                self._check_weight(up, out.width, x.width)
            case StoreKv(_, rotations, heads, _, norms):
                self._use_kv(op)
                require(rotations.shape[1:] == (2, heads.size // 2), "the rotations do not fit the heads")
                require(norms is None or norms.shape == (2, heads.size), "the heads' norms do not fit them")
                self.positions = min(self.positions, len(rotations))
            case Attend(_, heads, _, out):
                self._use_kv(op)
                require(out.width == heads.query * heads.size, "attention's output does not fit the heads")
            case Pick(x, out):
                require(x.width == out.width and x is not out, "a pick needs a second buffer of the same width")
                self.picks = True

    def check(self, spans: Sequence[Span], kv: Tensor) -> None:
        pages, layers, halves, kv_heads, page_size, head_size = kv.shape
        require(kv.dtype == self._dtype and kv.is_contiguous(), "the pool is not dense in the program's dtype")
        fits = layers >= self._layers and (halves, kv_heads, head_size) == (2, *self.heads[1:])
        require(fits, "the pool's shape is not this program's")
        rows = 0
        for tokens, start, table, outputs in spans:
            count = len(tokens)
            require(0 <= outputs <= count > 0, "a span needs tokens, and no more outputs than tokens")
            require(min(tokens) >= 0 and max(tokens) < self._vocabulary, "a token is outside the vocabulary")
            room = min(self.positions, len(table) * page_size)
            require(0 <= start <= room - count, "a span is outside its page table or the model's positions")
            require(min(table) >= 0 and max(table) < pages, "a page is outside the pool")
            rows += count
        require(0 < rows <= self.max_rows, "a step has no rows, or more than the program was compiled for")

    def _check_weight(self, weight: Tensor, *shape: int) -> None:
        require(
            weight.shape == shape and weight.dtype == self._dtype,
            f"a weight is {weight.dtype} {tuple(weight.shape)}, where {self._dtype} {shape} is needed",
        )

    def _use_kv(self, op: StoreKv | Attend) -> None:
        heads = op.heads
        require(not self.picks, "KV is stored and read for every row, so before the pick")
        require(not self._layers or heads == self.heads, "all layers must have the same heads")
        require(op.qkv.width == (heads.query + 2 * heads.kv) * heads.size, "the qkv buffer does not fit the heads")
        require(heads.size % 2 == heads.query % heads.kv == 0, f"{heads} cannot be rotated and grouped")
        self.heads, self._layers = heads, max(self._layers, op.layer + 1)


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
