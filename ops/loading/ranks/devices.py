"""Starts a group of ranks, and loads models and pools on all of their devices."""

import dataclasses
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.model import Model
from tenure.engine.ranks.group import RankGroup
from tenure.engine.ranks.split import SplitMemory, SplitProgram
from tenure.kernels.interface import Draw, KvLayout, Logprobs, Op, Penalties, Program
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import Precision
from tenure.ops.loading.device import Device
from tenure.ops.loading.ranks.follower import FollowerProcess, Place
from tenure.ops.loading.ranks.model_rank import ModelRank
from tenure.ops.settings import BadSettings, Settings


class GroupDevices:
    def __init__(self, settings: Settings, first: Device, count: int, threads: int) -> None:
        kind: Literal["cpu", "cuda"] = "cuda" if first.kernels.device.type == "cuda" else "cpu"
        if isinstance(first.kernels, ReferenceKernels):
            raise BadSettings("--tensor-parallel needs the native or the Triton kernels, and these are the reference.")
        if kind == "cuda" and torch.cuda.device_count() < count:
            raise BadSettings(
                f"{count} ranks need a GPU each, and torch sees {torch.cuda.device_count()}. "
                "Lower --tensor-parallel, or check CUDA_VISIBLE_DEVICES."
            )
        self.first, self.count, seed = first, count, secrets.randbits(64)
        self._leader = leader = ModelRank(0, count, seed, first)
        shared = kind, settings.kernels, settings.instruction_set, threads, first.page_size
        places = [Place(n, count, seed, *shared) for n in range(1, count)]
        self.group = RankGroup(leader, list(map(FollowerProcess, places)), lambda: leader.device.ranks.exchanges)
        if len(kinds := set(self.group.ask("arithmetic"))) > 1:
            self.group.close()
            raise BadSettings(f"The ranks have different kernels or GPUs, so their bits would differ: {sorted(kinds)}.")
        with tempfile.TemporaryDirectory(prefix="tenure-ranks-") as folder:
            self.group.ask("join", Path(folder) / "meeting")

    def free_memory(self, gpu_share: float = 1) -> int:
        """On the device that has least."""
        return int(min(self.group.ask("free_memory")))

    def load(self, files: ModelFiles, dtype: torch.dtype, max_rows: int, quantize: Precision | None) -> Model:
        files.weight_files()  # downloads them once, before the ranks look for them
        self.group.ask("load", key := self.group.new_key(), files, dtype, max_rows, quantize)
        return self._split(key)

    def load_next_token_layer(self, files: ModelFiles, model: Model, max_rows: int) -> Model | None:
        key = self.group.new_key()
        self.group.ask("load_next_token_layer", key, files, self.group.handle(model.program).key, max_rows)
        return self._split(key) if self._leader.held[key] else None

    def _split(self, key: int) -> Model:
        own: Model = self._leader.held[key]
        program = SplitProgram(self.group, key, own.program)
        return dataclasses.replace(own, kernels=_SplitKernels(self.group, self._leader), program=program)


Devices = Device | GroupDevices  # a worker's one device, or all those of its ranks


class _SplitKernels:
    """The leader's kernels, except that a pool is made on every rank."""

    def __init__(self, group: RankGroup, leader: ModelRank) -> None:
        self._group, self._leader, self._own = group, leader, leader.device.kernels
        self.name = f"{self._own.name} on each of {group.size} ranks"
        self.build, self.device, self.dtypes = self._own.build, self._own.device, self._own.dtypes
        self.arithmetic, self.instruction_set = self._own.arithmetic, self._own.instruction_set

    def memory(self, pages: int, page_size: int, layout: KvLayout) -> SplitMemory:
        sizes = self._group.ask("allocate", key := self._group.new_key(), pages, page_size, layout)
        return SplitMemory(self._group, key, self._leader.held[key].kv, sizes, page_size, layout)

    def arrange_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return self._own.arrange_lora(a, b)

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> Program:
        return self._own.compile(ops, dtype, max_rows)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return self._own.sample(logits, draws)

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        self._own.penalise(logits, penalties)

    def logprobs(self, logits: Tensor, token: int, count: int) -> Logprobs:
        return self._own.logprobs(logits, token, count)
