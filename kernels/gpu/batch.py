"""A step's indices on the device. They lie at fixed addresses, so that a captured graph can read new ones."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from tenure.kernels.gpu.tables import Tables
from tenure.kernels.interface import Span
from tenure.kernels.page_list import PageList

QUERY_ROWS = 64  # query heads, over all its tokens, in one tile of attention
SPLIT = 512  # positions

_LISTS = 5  # and one for each cache group
_FIRST_ENTRIES = 1 << 18  # of page tables


class Batch:
    def __init__(self, max_rows: int, max_positions: int, device: torch.device, groups: int = 1) -> None:
        length = -(-(max_rows + 1) // 16) * 16
        self._host = np.zeros((_LISTS + groups, length), np.int32)
        self._device = torch.zeros(_LISTS + groups, length, dtype=torch.int32, device=device)
        self._tables = Tables(_FIRST_ENTRIES, device)
        self.max_splits = -(-max_positions // SPLIT)
        # By row: its token, its position, and the number of its first split.
        self.tokens, self.positions, self.first_parts, *rest = self._device
        self.picks, self.tiles, *rest = rest  # the rows whose logits are wanted; each tile's first row, and the end
        self.tables = rest  # by cache group and row: where in `pages` its table's page of position 0 would be
        self.rows = self.pick_count = self.tile_count = self.part_count = 0

    @property
    def pages(self) -> torch.Tensor:
        return self._tables.pages

    def load(self, spans: Sequence[Span], tile_tokens: int) -> None:
        own_tokens, own_firsts, tables, own_outputs, _ = zip(*spans, strict=True)
        listed = [PageList.of(own[group]) for group in range(len(self.tables)) for own in tables]
        starts = (np.array(self._tables.place(listed)) - [table.first for table in listed]).reshape(-1, len(spans))
        tokens = list(itertools.chain.from_iterable(own_tokens))
        counts, firsts, outputs = np.array([list(map(len, own_tokens)), own_firsts, own_outputs])
        span_of, rows = np.arange(len(spans)).repeat(counts), np.arange(len(tokens))
        in_span = rows - (counts.cumsum() - counts)[span_of]
        positions = firsts[span_of] + in_span
        picks, tiles = rows[in_span >= (counts - outputs)[span_of]], rows[in_span % tile_tokens == 0]

        splits = positions // SPLIT + 1
        first_parts, tile_edges = splits.cumsum() - splits, np.append(tiles, len(rows))
        lists = tokens, positions, first_parts, picks, tile_edges, *starts[:, span_of]
        for target, values in zip(self._host, lists, strict=True):
            target[: len(values)] = values
        self._device.copy_(torch.from_numpy(self._host))
        self.rows, self.pick_count, self.tile_count = len(tokens), len(picks), len(tiles)
        self.part_count = int(splits.sum())
