"""What every part of a layer knows of itself, and the block that puts norms around some parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tenure.engine.audit.records.facts import Rule
from tenure.kernels.shapes import IDENTITY

if TYPE_CHECKING:
    from tenure.engine.models.builder import Builder
    from tenure.kernels.interface import Buffer, Op


class Cache(NamedTuple):
    """Parts with equal caches share a cache group. Each takes some units of every slot in it."""

    name: str  # as the log shows it
    rule: Rule
    window: int = 0
    unit: tuple[int, ...] = ()  # its shape. By default, a unit is one number.


STATE = Cache("state", Rule.STATE)


class WeightCount(NamedTuple):
    """The numbers in a part's matrices. Norms and biases add less than a thousandth."""

    quantisable: int = 0
    unquantised: int = 0
    idle: int = 0  # those of `quantisable` that any one token is not multiplied by


class Part(ABC):
    """A mixer or a feed-forward network. Each is a frozen dataclass of sizes, options and the names of its tensors."""

    @abstractmethod
    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        """Writes this rank's columns of the result to `build.part(out)`, or adds them. Tensors lie under `layer`."""

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Everything but tensors that decides its bits. It goes into fingerprints, so no key or value ever changes."""

    @abstractmethod
    def weights(self, width: int, ranks: int) -> WeightCount:
        """What one of the ranks holds."""

    @property
    def kept(self) -> dict[Cache, int]:
        """How many units of each cache it takes."""
        return {}

    @property
    def growth(self) -> int:
        """How many more multiplications a token costs for each position before it."""
        return 0

    def can_split(self, ranks: int) -> bool:
        return True

    def of_one(self, ranks: int) -> Part:
        """With only the heads that one of the ranks has."""
        return self


@dataclass(frozen=True)
class Block:
    """Parts that read one input, and whose results are added up. A norm may come before them, or after, or both."""

    norm: str | None
    parts: tuple[Part | Block, ...]
    norm_after: str | None = None
    scalar: str | None = None  # names one number, by which the whole stream is multiplied at the end
    norm_of_sum: str | None = None  # a LayerNorm of the whole stream at the end, as encoders have

    def forward(self, build: Builder, layer: str, x: Buffer, out: Buffer, *, add: bool) -> Iterator[Op]:
        """Unlike a part, it also leaves the whole of `out` on every rank."""
        from tenure.kernels import interface as op

        if self.norm:
            yield build.norm(f"{layer}.{self.norm}", x, build.normed)
            x = build.normed
        elif any(isinstance(part, Part) for part in self.parts):  # a product reads numbers in the model's dtype
            yield op.Activate(x, IDENTITY, build.normed)
            x = build.normed
        result = build.buffer(self.norm_after, out.width) if self.norm_after else out
        for earlier, part in enumerate(self.parts):
            yield from part.forward(build, layer, x, result, add=earlier > 0 or (add and result is out))
        yield from build.gather(result)
        if self.norm_after:
            yield build.norm(f"{layer}.{self.norm_after}", result, out)._replace(add=add)
        if self.scalar:
            yield op.Activate(out, IDENTITY, out, scale=float(build.vector(f"{layer}.{self.scalar}", 1)))
        if self.norm_of_sum:
            yield build.layer_norm(f"{layer}.{self.norm_of_sum}", out)
        if self.norm_after or self.scalar or self.norm_of_sum:
            yield from build.scatter(out)

    @property
    def settings(self) -> dict[str, Any]:
        parts = [part.settings for part in self.parts]
        return {
            "norm_before": bool(self.norm),
            "sum_of": parts,
            "norm_after": bool(self.norm_after),
            "scalar": bool(self.scalar),
            "norm_of_sum": bool(self.norm_of_sum),
        }

    @property
    def all_parts(self) -> list[Part]:
        return [one for part in self.parts for one in (part.all_parts if isinstance(part, Block) else [part])]

    def with_parts(self, change: Callable[[Part], Part]) -> Block:
        parts = (part.with_parts(change) if isinstance(part, Block) else change(part) for part in self.parts)
        return replace(self, parts=tuple(parts))
