"""Where each linear layer's update lies in a page of an adapter.

A page is a list of vectors of LORA_RANK numbers. It begins with a flag for each layer, which is 1 if the page changes
that layer. Each layer then has a vector for each input (A), and one for each output (B). Every rank holds all of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tenure.kernels.interface import LORA_RANK, KvLayout, Lora, whole_blocks


class _Place(NamedTuple):
    flag: int
    a: range  # of vectors
    b: range


class AdapterPlaces:
    """A model's parts take places as they make their products, in the same order on every rank."""

    def __init__(self, most_layers: int) -> None:
        self.vectors = whole_blocks(-(-most_layers // LORA_RANK))
        self.taken: dict[tuple[str, bool], _Place] = {}  # by module, and whether it is transposed
        self._most_layers = most_layers

    def take(self, module: str, inputs: int, outputs: int, *, transposed: bool = False) -> Lora:
        """The whole of the layer's update. A product by the transposed weight needs a copy with A and B exchanged."""
        if (module, transposed) not in self.taken:
            if len(self.taken) == self._most_layers:
                raise ValueError(f"An adapter's page has no flag left for {module}.")
            a, b = self.vectors, self.vectors + whole_blocks(inputs)
            self.taken[module, transposed] = _Place(len(self.taken), range(a, a + inputs), range(b, b + outputs))
            self.vectors = b + whole_blocks(outputs)
        flag, a_vectors, b_vectors = self.taken[module, transposed]
        return Lora(flag, a_vectors.start, range(inputs), b_vectors)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {module: (len(a), len(b)) for (module, transposed), (_, a, b) in self.taken.items() if not transposed}

    def page(self, dtype: torch.dtype) -> KvLayout:
        """A pool of adapters has one such slot in each page."""
        return KvLayout((), self.vectors * LORA_RANK, dtype)


def part_of(lora: Lora, rows: Sequence[range], at: int = 0) -> Lora:
    """The update to those rows of the weight, which give a product's columns from `at` on."""
    vectors = lora.b[rows[0].start : rows[0].stop] if len(rows) == 1 else [lora.b[row] for own in rows for row in own]
    return lora._replace(b=vectors, at=at)
