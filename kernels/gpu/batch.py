"""A step's indices on the device. They lie at fixed addresses, so that a captured graph can read new ones."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from tenure.kernels.gpu.tables import Tables
from tenure.kernels.interface import Span
from tenure.kernels.page_list import PageList

SPLIT = 512  # positions

_LISTS = 7  # and two for each cache group
_FIRST_ENTRIES = 1 << 18  # of page tables


class Batch:
    def __init__(self, max_rows: int, max_positions: int, device: torch.device, groups: int = 1) -> None:
        length = -(-(max_rows + 1) // 16) * 16
        self._host = np.zeros((_LISTS + 2 * groups, length), np.int32)
        self._device = torch.zeros(_LISTS + 2 * groups, length, dtype=torch.int32, device=device)
        self._tables = Tables(_FIRST_ENTRIES, device)
        self.max_splits = -(-max_positions // SPLIT)
        # By row: its token, its position, and the number of its first split.
        self.tokens, self.positions, self.first_parts, *rest = self._device
        self.picks, self.tentative, *rest = rest  # the rows whose logits are wanted, and those that are tentative
        # By span: its first row, with one more for the end, and how many of its tokens the states take in.
        self.span_edges, self.settled, *rest = rest
        self.tables = rest[:groups]  # by cache group and row: where in `pages` its table's page of position 0 would be
        self.tiles = rest[groups:]  # by cache group: the first row of each tile of attention, and the end
        self.rows = self.pick_count = self.tentative_count = self.span_count = self.part_count = 0
        self.tile_counts = [0] * groups

    @property
    def pages(self) -> torch.Tensor:
        return self._tables.pages

    def load(self, spans: Sequence[Span], tile_tokens: Sequence[int], span_count: int = 0) -> None:
        """`tile_tokens` is by cache group. Empty spans are added until there are `span_count`."""
        own_tokens, own_firsts, tables, own_outputs, own_tentative, *_ = zip(*spans, strict=True)
        listed = [PageList.of(own[group]) for group in range(len(self.tables)) for own in tables]
        starts = (np.array(self._tables.place(listed)) - [table.first for table in listed]).reshape(-1, len(spans))
        tokens = list(itertools.chain.from_iterable(own_tokens))
        counts, firsts, outputs, tentative = np.array(
            [list(map(len, own_tokens)), own_firsts, own_outputs, own_tentative]
        )
        span_of, rows = np.arange(len(spans)).repeat(counts), np.arange(len(tokens))
        first_rows, settled = counts.cumsum() - counts, counts - tentative
        in_span = rows - first_rows[span_of]
        positions = firsts[span_of] + in_span
        picks, unsettled = rows[in_span >= (counts - outputs)[span_of]], rows[in_span >= settled[span_of]]
        tile_edges = [np.append(rows[in_span % size == 0], len(rows)) for size in tile_tokens]
        empty = np.zeros(max(0, span_count - len(spans)), np.int32)
        by_span = np.concatenate([first_rows, empty + len(rows), [len(rows)]]), np.append(settled, empty)

        splits = positions // SPLIT + 1
        lists = tokens, positions, splits.cumsum() - splits, picks, unsettled, *by_span, *starts[:, span_of]
        for target, values in zip(self._host, (*lists, *tile_edges), strict=True):
            target[: len(values)] = values
        self._device.copy_(torch.from_numpy(self._host))
        self.rows, self.pick_count, self.tentative_count = len(tokens), len(picks), len(unsettled)
        self.span_count, self.part_count = len(spans) + len(empty), int(splits.sum())
        self.tile_counts = [len(edges) - 1 for edges in tile_edges]
