"""The random adapter of the start-up test."""

import itertools

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels.interface import LORA_RANK, Kernels, Lora, whole_blocks

_PAGES = 2


class TrialAdapter:
    def __init__(self) -> None:
        self._vectors = 0  # in a page
        self._updates: list[tuple[Lora, bool]] = []  # and whether the adapter has each

    def updates_for(self, step: op.Adaptable) -> list[Lora]:
        """Each third of the outputs has one: the first in the order of its vectors, then backwards, then unused."""
        width, depth, updates = step.out.width, step.x.width, []
        halves = [0, width] if isinstance(step, op.GatedProduct) else [0]
        for half, third in itertools.product(halves, range(3)):
            columns = range(width * third // 3, width * (third + 1) // 3)
            flag = self._vectors * LORA_RANK
            a = self._vectors + LORA_RANK
            b = a + whole_blocks(depth)
            self._vectors = b + whole_blocks(len(columns))
            vectors = range(b, b + len(columns))[:: -1 if third == 1 else 1]
            updates.append(Lora(flag, a, range(2 * third, depth), vectors, half + columns.start))
            self._updates.append((updates[-1], third < 2))
        return updates

    def pool(self, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        """The adapter is in all pages but the first, which holds NaN. Every back end gets the same numbers."""
        generator = torch.Generator().manual_seed(2)
        pages = torch.zeros(1 + _PAGES, self._vectors, LORA_RANK, dtype=dtype)
        pages[0] = torch.nan
        for page, (update, is_used) in itertools.product(pages[1:], self._updates):
            first = min(update.b)
            a, b = page[update.a : first], page[first : first + whole_blocks(len(update.b))]
            a[: len(update.inputs)].normal_(std=len(update.inputs) ** -0.5, generator=generator)
            b.normal_(std=0.15, generator=generator)
            a[:], b[:] = kernels.arrange_lora(a.clone(), b.clone())
            page.view(-1)[update.flag] = is_used
        pool = kernels.memory(len(pages), 1, op.KvLayout((), pages[0].numel(), dtype)).kv
        pool[: len(pages), 0] = pages.flatten(1)
        return pool

    @property
    def pages(self) -> range:
        return range(_PAGES, 0, -1)
