"""A step's indices on the device. They lie at fixed addresses, so that a captured graph can read new ones."""

from collections.abc import Sequence

import numpy as np
import torch

from tenure.kernels.interface import Span

QUERY_ROWS = 64  # query heads, over all its tokens, in one tile of attention
SPLIT = 512  # positions

_LISTS = 6


class Batch:
    def __init__(self, max_rows: int, max_pages: int, max_positions: int, device: torch.device) -> None:
        self._length = length = -(-(max_rows + 1) // 16) * 16
        self._host = np.zeros(_LISTS * length + max_pages, np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self.max_pages, self.max_splits = max_pages, -(-max_positions // SPLIT)
        # By row: its token, its position, where its table begins in `pages`, and the number of its first split.
        self.tokens, self.positions, self.tables, self.first_parts, *rest = self._device[: _LISTS * length].split(
            length
        )
        self.picks, self.tiles = rest  # the rows whose logits are wanted; each tile's first row, and the end
        self.pages = self._device[_LISTS * length :]
        self.rows = self.pick_count = self.tile_count = self.part_count = 0

    def load(self, spans: Sequence[Span], tile_tokens: int) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        picks: list[int] = []
        tiles: list[int] = []
        pages: list[int] = []
        for span in spans:
            first, count = len(tokens), len(span.tokens)
            tokens += span.tokens
            positions += range(span.start, span.start + count)
            tables += [len(pages)] * count
            picks += range(first + count - span.outputs, first + count)
            tiles += range(first, first + count, tile_tokens)
            pages += span.pages

        splits = np.array(positions) // SPLIT + 1
        lists = tokens, positions, tables, splits.cumsum() - splits, picks, [*tiles, len(tokens)], pages
        for number, values in enumerate(lists):
            self._host[number * self._length :][: len(values)] = values
        used = _LISTS * self._length + len(pages)
        self._device[:used].copy_(torch.from_numpy(self._host[:used]))
        self.rows, self.pick_count, self.tile_count = len(tokens), len(picks), len(tiles)
        self.part_count = int(splits.sum())
