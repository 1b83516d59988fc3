"""A model as a list of layers. It needs no torch, so a model can be sized up unloaded."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from tenure.engine.api import ADAPTER_PAGE_RANK, Task
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Mixture
from tenure.engine.models.parts.latent_attention import LatentAttention
from tenure.engine.models.parts.part import STATE, Block, Cache, Part, WeightCount
from tenure.engine.models.pooling import Pooling
from tenure.kernels.shapes import GROUP, Precision, Storage

HEAD_BITS = 8  # under --quantize. With four, the head would add half as much error again as all the layers together.
_HEAD_BYTES = HEAD_BITS / 8 + 2 / GROUP
_MATRICES_OF_A_PART = 3.5  # attention has four, and a feed-forward part three
_STATE_BYTES = 4  # of each number in a state, whatever the model's dtype

Layer = tuple[Block, ...]  # each adds to the residual stream in turn. Most layers have a mixer and a feed-forward part.
P = TypeVar("P", bound=Part)


class Multipliers(NamedTuple):
    embedding: float = 1
    residual: float = 1  # of what each block adds
    logits: float = 1


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    positions: int
    epsilon: float = 1e-6
    tied: bool = False
    norms_add_one: bool = False  # to their weights
    multipliers: Multipliers = field(default_factory=Multipliers)
    layer_inputs: Part | None = None  # before the first layer, it adds to the embedding or makes further inputs from it
    logit_cap: float | None = None  # a soft one
    last_norm: str = "model.norm"  # it is empty for an encoder, whose last block ends with a norm
    pooling: Pooling | None = None  # it takes the place of the head
    storage: Storage | None = None  # of the layers' matrices, in a quantised checkpoint
    quantize: Precision | None = None  # what they and the head are rounded to at load
    stored_unquantised: int = 0  # how many of the layers' weights that checkpoint leaves as they were, if it is known

    @property
    def settings(self) -> dict[str, Any]:
        """As `Part.settings`, for the whole model."""
        multipliers, storage = self.multipliers, self.storage
        return {
            "vocabulary": self.vocabulary,
            "width": self.width,
            "layers": [[block.settings for block in layer] for layer in self.layers],
            "positions": self.positions,
            "epsilon": self.epsilon,
            "tied": self.tied,
            "norms_add_one": self.norms_add_one,
            "multipliers": (multipliers.embedding, multipliers.residual, multipliers.logits),
            "layer_inputs": self.layer_inputs and self.layer_inputs.settings,
            "logit_cap": self.logit_cap,
            "pooling": self.pooling and self.pooling.settings,
            "storage": storage and {storage.encoding: storage.block, "integer_products": storage.integer_products},
            "storage_variant": storage and storage.variant,
            "only_experts_quantised": storage and storage.only_experts,
        }

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def is_encoder(self) -> bool:
        return any(attention.bidirectional for attention in self.each(Attention))

    @property
    def parts(self) -> list[Part]:
        first = [self.layer_inputs] if self.layer_inputs else []
        return first + [part for layer in self.layers for block in layer for part in block.all_parts]

    def each(self, kind: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, kind)]

    def with_parts(self, change: Callable[[Part], Part]) -> "Architecture":
        return replace(self, layers=tuple(tuple(block.with_parts(change) for block in own) for own in self.layers))

    @property
    def quantization(self) -> str | None:
        """For people."""
        return self.quantize or (self.storage.name if self.storage else None)

    @property
    def caches(self) -> dict[Cache, tuple[int, ...]]:
        """The shape of a slot in each cache group. Those that keep every token come first, and the state last."""
        units = sum((Counter(part.kept) for part in self.parts), Counter[Cache]())
        order = sorted(units, key=lambda cache: (cache == STATE, cache.window))
        return {cache: (units[cache], *cache.unit) for cache in order}

    def cache_groups(self, number_bytes: int, page_size: int) -> tuple[CacheGroup, ...]:
        groups = []
        for cache, shape in self.caches.items():
            slot_bytes = math.prod(shape) * (_STATE_BYTES if cache == STATE else number_bytes)
            groups.append(CacheGroup(cache.name, cache.rule, slot_bytes, page_size, cache.window))
        return tuple(groups)

    def token_bytes(self, number_bytes: int) -> int:
        """Of KV. A state does not grow with the tokens."""
        return sum(group.slot_bytes for group in self.cache_groups(number_bytes, 1) if not group.is_state)

    def with_one_layer(self, *, has_indexer: bool) -> "Architecture":
        """The shape of a next-token layer. Without an indexer of its own, it attends to every position."""

        def alone(part: Part) -> Part:
            if not isinstance(part, LatentAttention):
                return part
            return replace(part, indexer=part.indexer if has_indexer else None, shares_indexer=False)

        return replace(self, layers=self.layers[-1:]).with_parts(alone)

    @property
    def possible_ranks(self) -> list[int]:
        """The numbers of ranks that it can be split into. Each must get as many heads, and some of every product."""
        parts, most = set(self.parts), min(self.vocabulary, self.width)
        return [ranks for ranks in range(1, most + 1) if all(part.can_split(ranks) for part in parts)]

    def of_one(self, ranks: int) -> "Architecture":
        """With only the heads that one of the ranks has."""
        return self.with_parts(lambda part: part.of_one(ranks))

    @property
    def weights(self) -> int:
        """The numbers in all matrices."""
        count, tables = self._count(1), 1 if self.tied or self.pooling else 2
        return count.quantisable + count.unquantised + tables * self.vocabulary * self.width

    @property
    def active_weights(self) -> int:
        """Those of the layers that one token is multiplied by."""
        count = self._count(1)
        return count.quantisable - count.idle

    def weight_bytes(self, number_bytes: int) -> int:
        return self.rank_weight_bytes(number_bytes, 1)

    def rank_weight_bytes(self, number_bytes: int, ranks: int) -> int:
        """The head cannot share a tied table if it is rounded at load, or split, which is done along its other side."""
        count, is_shared = self._count(ranks), self.tied and ranks == 1 and not self.quantize
        head = 0 if is_shared or self.pooling else _HEAD_BYTES if self.quantize else number_bytes
        layers = self._layer_bytes(count.quantisable, number_bytes, ranks) + count.unquantised * number_bytes
        return math.ceil(layers + self.vocabulary * self.width * (number_bytes + head) / ranks)

    def rough_adapter_page_bytes(self, number_bytes: int) -> int:
        """Each matrix outside the experts has a vector for each input and output. One side is usually the width."""
        parts = [part for part in self.parts if not isinstance(part, Mixture)]
        other_sides = sum(part.weights(self.width, 1).quantisable for part in parts) / self.width
        vectors = other_sides + _MATRICES_OF_A_PART * len(parts) * self.width + self.vocabulary + self.width
        return int(ADAPTER_PAGE_RANK * number_bytes * vectors)

    @property
    def rope_bytes(self) -> int:
        """Of the float32 tables, which have a row for every position. Each rank has all of them."""
        ropes = {part.rope for part in self.parts if isinstance(part, Attention | LatentAttention)}
        return sum(4 * self.positions * (rope.size + bool(rope.query_growth)) for rope in ropes if rope)

    def step_bytes(self, number_bytes: int) -> float:
        """What one token's step reads of the weights."""
        head = self.vocabulary * self.width * (_HEAD_BYTES if self.quantize else number_bytes)
        return self._layer_bytes(self.active_weights, number_bytes, 1) + head

    def _layer_bytes(self, weights: int, number_bytes: int, ranks: int) -> float:
        """Of so many quantisable weights, among which are all that lie outside the experts."""
        if self.quantize:  # each group's scale is a bfloat16
            return weights * ((0.5 if self.quantize == "int4" else 1) + 2 / GROUP)
        if not self.storage:
            return weights * number_bytes
        others = [part for part in self.parts if self.storage.only_experts and not isinstance(part, Mixture)]
        wide = sum(part.weights(self.width, ranks).quantisable for part in others)
        if self.stored_unquantised:
            wide = max(wide, (self.stored_unquantised - self._count(1).unquantised) // ranks)
        return (weights - wide) * self.storage.weight_bytes + wide * number_bytes

    @property
    def doubling_position(self) -> float:
        """Where attention costs a token as much as its products do. It multiplies at about two thirds of their rate."""
        growth = sum(part.growth for part in self.parts)
        return 2 / 3 * self.active_weights / growth if growth else math.inf

    def _count(self, ranks: int) -> WeightCount:
        pooled = WeightCount(unquantised=self.pooling.weights(self.width) if self.pooling else 0)
        counts = (part.weights(self.width, ranks) for part in self.parts)
        return WeightCount(*map(sum, zip(pooled, *counts, strict=True)))
