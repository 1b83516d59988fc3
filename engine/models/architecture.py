"""The shape of the one decoder that every family shares."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tenure.kernels.interface import Heads, KvLayout


@dataclass(frozen=True)
class Rope:
    """Every scaling slows some of the frequencies by `factor`. They differ in which."""

    theta: float = 10_000
    scaling: str = "default"
    factor: float = 1
    original_positions: int = 0
    slow_turns: float = 1  # a frequency that turns fewer times than this, over the original positions, is slowed
    fast_turns: float = 1  # one that turns more often is kept, and those in between are blended
    truncate: bool = True
    magnitude: float = 1

    def rotations(self, positions: int, head_size: int) -> Tensor:
        """[positions, 2 (cos, sin), head size / 2]. The angles are float32, as they were in training."""
        frequencies = 1 / self.theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
        slowed = self._slowed(frequencies).clamp(0, 1)
        frequencies = frequencies * (1 - slowed) + frequencies / self.factor * slowed
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies).double()
        return torch.stack([(self.magnitude * turn(angles)).float() for turn in (torch.cos, torch.sin)], dim=1)

    def _slowed(self, frequencies: Tensor) -> Tensor:
        if self.scaling == "llama3":  # blends by the number of turns
            turns = frequencies * self.original_positions / math.tau
            return (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        if self.scaling == "yarn":  # blends by the frequency's index
            count = len(frequencies)
            first, last = (
                count * math.log(self.original_positions / (turns * math.tau), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * count - 1)
            return (torch.arange(count) - first) / (last - first or 0.001)
        return torch.full_like(frequencies, self.scaling == "linear")


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: Heads
    positions: int
    epsilon: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False

    def layout(self, dtype: torch.dtype) -> KvLayout:
        return KvLayout((self.layers, 2, self.heads.kv), self.heads.size, dtype)

    @property
    def layer_weights(self) -> int:
        return self.width * (2 * (self.heads.query + self.heads.kv) * self.heads.size + 3 * self.inner)

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + (1 if self.tied else 2) * self.vocabulary * self.width

    @property
    def doubling_position(self) -> float:
        """Where attention costs a token as much as its products do. It multiplies at about two thirds of their rate."""
        return 2 / 3 * self.layer_weights / (2 * self.heads.query * self.heads.size)
