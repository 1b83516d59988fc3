"""Lays weights and buffers out in memory as the C kernels read them."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from tenure.kernels.cpu._native import PANEL
from tenure.kernels.memory import map_zeros

_CHUNK_BYTES = 256 << 20


def padded(width: int, multiple: int = PANEL) -> int:
    return -(-width // multiple) * multiple


class Arena:
    """Owns a program's memory. Weights lie end to end, in huge pages, in the order that a step reads them."""

    def __init__(self) -> None:
        self._chunks = [map_zeros(_CHUNK_BYTES)]
        self._used = 0
        self._placed = WeakIdKeyDictionary()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if self._used + size > len(self._chunks[-1]):
            self._chunks.append(map_zeros(max(size, _CHUNK_BYTES)))
            self._used = 0
        start, self._used = self._used, self._used + padded(size)
        return self._chunks[-1][start : start + size].view(dtype).view(shape)

    def floats(self, values: Tensor) -> int:
        """The address of a flat float32 copy, which whole vectors can be loaded from."""
        if values not in self._placed:
            self._placed[values] = self._place(pad(values.float().flatten(), (0, PANEL)))
        return int(self._placed[values])

    def matrix(self, weight: Tensor) -> int:
        """The address of a packed copy of `weight`, [columns, depth]: [columns / PANEL, cells, PANEL]."""
        if weight not in self._placed:
            columns, depth = weight.shape
            per_cell = 4 // weight.itemsize
            cells = pad(weight, (0, -depth % per_cell, 0, -columns % PANEL)).contiguous().view(torch.int32)
            self._placed[weight] = self._place(cells.view(-1, PANEL, cells.shape[1]).mT)
        return int(self._placed[weight])

    def gated_matrix(self, gate: Tensor, up: Tensor) -> int:
        """Packs both so that each panel holds the gate and up columns of the same outputs."""
        half, depth = PANEL // 2, gate.shape[1]
        halves = [pad(weight, (0, 0, 0, -len(weight) % half)).view(-1, half, depth) for weight in (gate, up)]
        return self.matrix(torch.cat(halves, dim=1).view(-1, depth))

    def _place(self, values: Tensor) -> int:
        return self.zeros(*values.shape, dtype=values.dtype).copy_(values).data_ptr()
