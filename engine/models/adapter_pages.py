"""Cuts a stored adapter into pages, which are laid out as `AdapterPlaces` says."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tenure.engine.adapters.layers import AdaptableLayers
from tenure.engine.adapters.stored import AdapterContent, AdapterError, Factor, LayerUpdate, digest_of
from tenure.engine.api import pages_for
from tenure.engine.models.adapter_places import AdapterPlaces
from tenure.kernels import loading
from tenure.kernels.interface import LORA_RANK, Kernels, whole_blocks

_BITS = {2: np.int16, 4: np.int32}  # by a number's bytes, since NumPy has no bfloat16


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


def _numbers(factor: Factor, rows: int) -> np.ndarray:
    return np.frombuffer(factor.numbers, np.int16 if factor.dtype == "bfloat16" else np.int32).reshape(rows, -1)


def _vectors(bits: np.ndarray, factor: Factor) -> Tensor:
    """Padded with zeros on both sides."""
    padded = np.zeros((whole_blocks(len(bits)), LORA_RANK), bits.dtype)
    padded[: len(bits), : bits.shape[1]] = bits
    return torch.from_numpy(padded).view(getattr(torch, factor.dtype))


def _bits(values: Tensor) -> np.ndarray:
    return values.contiguous().view(torch.uint8).numpy().view(_BITS[values.itemsize])
