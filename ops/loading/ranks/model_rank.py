"""A rank that has a real device. The leader and the followers all obey the group's commands through one of these."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.model import Model
from tenure.engine.ranks.rank import Rank, SentSpan
from tenure.kernels.interface import KvLayout, Program
from tenure.kernels.ranks import Ranks
from tenure.kernels.shapes import Precision
from tenure.ops.loading.device import Device


class ModelRank(Rank):
    def __init__(self, number: int, count: int, seed: int, device: Device) -> None:
        super().__init__(number, count, seed)
        self.device = device
        self._next_token_layers: set[int] = set()

    def arithmetic(self) -> str:
        return self.device.kernels.arithmetic

    def join(self, meeting: Path) -> None:
        ranks = Ranks.join(self.number, self.count, meeting, self.device.kernels.device)
        ranks.total(torch.ones(1, dtype=torch.int64))  # NCCL needs `meeting` until the first exchange
        self.device = dataclasses.replace(self.device, ranks=ranks)

    def free_memory(self) -> int:
        return self.device.free_memory()

    def load(self, key: int, files: ModelFiles, dtype: torch.dtype, max_rows: int, quantize: Precision | None) -> None:
        self.held[key] = self.device.load(files, dtype, max_rows, quantize)

    def load_next_token_layer(self, key: int, files: ModelFiles, model: int, max_rows: int) -> None:
        self.held[key] = self.device.load_next_token_layer(files, self.held[model], max_rows)
        self._next_token_layers.add(key)

    def allocate(self, key: int, pages: int, page_size: int, layout: KvLayout) -> int:
        self.held[key] = memory = self.device.kernels.memory(pages, page_size, layout.of_one(self.count))
        return memory.pages

    def run(self, program: int, pools: Sequence[int], sent: Sequence[SentSpan], adapters: int | None) -> Tensor:
        if program in self._next_token_layers:  # the drafter, which runs at the leader, has put its input there
            states = self._program(program).memory_of(self.held[program].hidden)
            self.device.ranks.copy_from_first(states[: sum(len(span[0]) for span in sent)])
        return super().run(program, pools, sent, adapters)

    def _program(self, key: int) -> Program:
        model: Model = self.held[key]
        return model.program
