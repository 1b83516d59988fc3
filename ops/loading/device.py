"""One rank's device: its kernels, its free memory, and the models that it loads. Importing this imports torch."""

import dataclasses
from dataclasses import dataclass

import torch

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.model import Model, load_model, load_next_token_layer
from tenure.kernels.interface import Kernels
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.shapes import Precision
from tenure.kernels.trial import try_kernels
from tenure.ops import host


@dataclass(frozen=True)
class Device:
    kernels: Kernels
    page_size: int
    ranks: Ranks = ALONE
    count, group = 1, None

    @property
    def first(self) -> "Device":
        """The first rank's device by itself, for a model that is not worth splitting."""
        return dataclasses.replace(self, ranks=ALONE)

    def free_memory(self, gpu_share: float = 1) -> int:
        if self.kernels.device.type != "cuda":
            return host.free_memory() // self.ranks.count  # the ranks are on one host
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return min(free, int(total * gpu_share) - torch.cuda.memory_reserved())

    def load(
        self,
        files: ModelFiles,
        dtype: torch.dtype,
        max_rows: int,
        quantize: Precision | None,
        positions: int | None = None,
    ) -> Model:
        return self._tried(load_model(files, self.kernels, dtype, max_rows, quantize, positions, self.ranks))

    def load_next_token_layer(self, files: ModelFiles, model: Model, max_rows: int) -> Model | None:
        layer = load_next_token_layer(files, model, max_rows, self.ranks)
        return layer and self._tried(layer)

    def _tried(self, model: Model) -> Model:
        try_kernels(self.kernels, model.trial, self.page_size, model.architecture.quantize, model.architecture.storage)
        return model
