"""Where each linear layer's update lies in a page of an adapter, and how a stored adapter is cut into such pages.

A page is a list of vectors of LORA_RANK numbers. It begins with a flag for each layer, which is 1 if the page changes
that layer. Each layer then has a vector for each input (A), and one for each output (B). Every rank holds all of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.adapters.stored import AdapterContent, AdapterError, Factor, LayerUpdate, digest_of
from tenure.engine.api import pages_for
from tenure.kernels import loading
from tenure.kernels.interface import LORA_RANK, Kernels, KvLayout, Lora, whole_blocks

_BITS = {2: np.int16, 4: np.int32}  # by a number's bytes, since NumPy has no bfloat16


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


class AdapterLayout:
    def __init__(
        self, places: AdapterPlaces, dtype: torch.dtype, kernels: Kernels, describe: Callable[[], AdaptableLayers]
    ) -> None:
        """`describe` reads the whole of the model's head, which a draft model or a later rank is spared."""
        self.page = places.page(dtype)
        self._places = places.taken
        self._kernels = kernels
        self._describe = describe

    @functools.cached_property
    def layers(self) -> AdaptableLayers:
        return self._describe()

    @loading.with_standard_flags
    def pack(self, data: bytes, digest: str) -> list[bytes]:
        """The payload of each of a stored adapter's pages."""
        if digest_of(data) != digest:
            raise AdapterError(f"The stored adapter is damaged: it does not have its digest, {digest}.")
        adapter = AdapterContent.decode(data)
        updates = self.layers.match(adapter)
        return [self._page(updates, number * LORA_RANK) for number in range(pages_for(adapter.rank))]

    def _page(self, updates: dict[str, LayerUpdate], first_rank: int) -> bytes:
        dtype = self.page.dtype
        page = np.zeros((self.page.width // LORA_RANK, LORA_RANK), dtype=_BITS[dtype.itemsize])
        for (module, transposed), place in self._places.items():
            if (update := updates.get(module)) is None or update.rank <= first_rank:
                continue
            ranks = slice(first_rank, first_rank + LORA_RANK)
            a = _vectors(_numbers(update.a, update.rank)[ranks].T, update.a)
            a = loading.rounded(a, dtype, torch.ones((), dtype=torch.float32))  # which keeps bfloat16 in its range
            b = _vectors(_numbers(update.b, update.outputs)[:, ranks], update.b)
            b = loading.rounded(b, dtype, torch.tensor(update.scale, dtype=torch.float32))
            arranged = self._kernels.arrange_lora(b, a) if transposed else self._kernels.arrange_lora(a, b)
            for own, vectors in zip((place.a, place.b), arranged, strict=True):
                page[own.start : own.start + len(vectors)] = _bits(vectors)
            page.flat[place.flag] = _bits(torch.ones(1, dtype=dtype))[0]
        return page.tobytes()


def part_of(lora: Lora, rows: Sequence[range], at: int = 0) -> Lora:
    """The update to those rows of the weight, which give a product's columns from `at` on."""
    vectors = lora.b[rows[0].start : rows[0].stop] if len(rows) == 1 else [lora.b[row] for own in rows for row in own]
    return lora._replace(b=vectors, at=at)


def _numbers(factor: Factor, rows: int) -> np.ndarray:
    return np.frombuffer(factor.numbers, np.int16 if factor.dtype == "bfloat16" else np.int32).reshape(rows, -1)


def _vectors(bits: np.ndarray, factor: Factor) -> Tensor:
    """Padded with zeros on both sides."""
    padded = np.zeros((whole_blocks(len(bits)), LORA_RANK), bits.dtype)
    padded[: len(bits), : bits.shape[1]] = bits
    return torch.from_numpy(padded).view(getattr(torch, factor.dtype))


def _bits(values: Tensor) -> np.ndarray:
    return values.contiguous().view(torch.uint8).numpy().view(_BITS[values.itemsize])
