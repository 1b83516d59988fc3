"""The shape of the one decoder that every family shares. It needs no torch, so a model can be sized up unloaded."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple

from tenure.engine.audit.records.facts import Rule
from tenure.engine.kv.groups import CacheGroup
from tenure.kernels.shapes import GROUP, Features, Heads, Indexer, LatentHeads, Precision, Routing, Storage

HEAD_BITS = 8  # under --quantize. With four, the head would add half as much error again as all the layers together.
_HEAD_BYTES = HEAD_BITS / 8 + 2 / GROUP


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. Every scaling slows some of the frequencies by `factor`. They differ in which."""

    theta: float = 10_000
    scaling: str = "default"
    factor: float = 1
    original_positions: int = 0
    slow_turns: float = 1  # a frequency that turns fewer times than this, over the original positions, is slowed
    fast_turns: float = 1  # one that turns more often is kept, and those in between are blended
    truncate: bool = True
    magnitude: float = 1


class Latent(NamedTuple):
    """Latent attention (MLA). A token keeps one short vector, from which every head's key and value follow."""

    heads: LatentHeads
    query_rank: int | None  # queries pass through a vector of this size, if there is one
    plain: int  # the numbers of a head's key that rope does not turn
    value: int
    interleaved: bool = True
    indexer: Indexer | None = None

    @property
    def kept(self) -> int:
        return self.heads.rank + self.heads.rotated


class Mixture(NamedTuple):
    """A mixture of experts, in place of a layer's one feed-forward network."""

    routing: Routing
    inner: int  # of one expert
    shared_inner: int = 0  # of the network that every token passes as well
    fused: bool = False  # the checkpoint has one tensor for all of a layer's experts


class Layer(NamedTuple):
    """What may differ between the layers of one model."""

    rope: bool = True
    sliding_window: int | None = None
    has_experts: bool = False
    has_indexer: bool = False  # a layer without one attends to the keys that the last indexer chose

    @property
    def cache_group(self) -> tuple[str, int]:
        """The name of the group that holds its KV, as config.json calls such layers, and the group's window or 0."""
        return ("sliding_attention", self.sliding_window) if self.sliding_window else ("full_attention", 0)


class Multipliers(NamedTuple):
    embedding: float = 1
    residual: float = 1  # of what each attention and feed-forward block adds
    logits: float = 1


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    inner: int  # of a feed-forward network without experts
    layers: tuple[Layer, ...]
    attention: Heads | Latent
    positions: int
    epsilon: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    attention_scale: float | None = None  # by default, one over the root of a key's size
    mixture: Mixture | None = None
    multipliers: Multipliers = field(default_factory=Multipliers)
    storage: Storage | None = None  # of the layers' matrices, in a quantised checkpoint
    quantize: Precision | None = None  # what they and the head are rounded to at load

    @property
    def features(self) -> Features:
        """What the kernels must be able to do for this model."""
        attention, slides = self.attention, any(layer.sliding_window for layer in self.layers)
        heads, indexer = (attention.heads, attention.indexer) if isinstance(attention, Latent) else (attention, None)
        routing = self.mixture.routing if self.mixture else None
        return Features(heads, slides, indexer, routing, self.storage, self.quantize)

    @property
    def quantization(self) -> str | None:
        """For people."""
        return self.quantize or (self.storage.encoding.replace("e4m3", "fp8") if self.storage else None)

    @property
    def kv_shapes(self) -> dict[tuple[str, int], tuple[int, ...]]:
        """What one token leaves behind in each of the layers' cache groups, those without a window first.

        With latent attention it is one vector, the indexers' keys included.
        """
        attention, layers = self.attention, Counter(layer.cache_group for layer in self.layers)
        if isinstance(attention, Heads):
            return {key: (layers[key], 2, attention.kv, attention.size) for key in sorted(layers, key=itemgetter(1))}
        keys = sum(attention.indexer.size for layer in self.layers if attention.indexer and layer.has_indexer)
        return {Layer().cache_group: (len(self.layers) * attention.kept + keys,)}

    def cache_groups(self, number_bytes: int, page_size: int) -> tuple[CacheGroup, ...]:
        return tuple(
            CacheGroup(name, Rule.WINDOW if window else Rule.ALL, math.prod(shape) * number_bytes, page_size, window)
            for (name, window), shape in self.kv_shapes.items()
        )

    def place_of(self, number: int) -> tuple[int, int]:
        """The index of that layer's cache group, and the layer's index within the group."""
        *earlier, own = (layer.cache_group for layer in self.layers[: number + 1])
        return list(self.kv_shapes).index(own), earlier.count(own)

    def with_one_layer(self, *, has_indexer: bool) -> "Architecture":
        """The shape of a next-token layer. Without an indexer of its own, it attends to every position."""
        attention = self.attention
        if isinstance(attention, Latent) and not has_indexer:
            attention = attention._replace(indexer=None)
        return replace(self, layers=(self.layers[-1]._replace(has_indexer=has_indexer),), attention=attention)

    @property
    def possible_ranks(self) -> list[int]:
        """The numbers of ranks that it can be split into. Each must get as many heads, and some of every product."""
        query, kv = self.attention[:2] if isinstance(self.attention, Heads) else (self.attention.heads.query, 1)
        widths = [self.vocabulary, self.width, self.inner, *filter(None, self.mixture[1:3] if self.mixture else ())]
        return [n for n in range(1, min(query, *widths) + 1) if query % n == 0 and (kv % n == 0 or n % kv == 0)]

    def of_one(self, ranks: int) -> "Architecture":
        """With only the heads that one of the ranks has."""
        attention = self.attention
        if isinstance(attention, Heads):
            own = Heads(attention.query // ranks, max(1, attention.kv // ranks), attention.size)
            return replace(self, attention=own)
        heads = attention.heads._replace(query=attention.heads.query // ranks)
        return replace(self, attention=attention._replace(heads=heads))

    def token_bytes(self, number_bytes: int) -> int:
        return sum(map(math.prod, self.kv_shapes.values())) * number_bytes

    def rank_weight_bytes(self, number_bytes: int, ranks: int) -> int:
        """A tied table is split one way for the embeddings and another for the head, so ranks cannot share it."""
        own = self.of_one(ranks)
        repeated = sum(own._attention_weights(layer) - self._attention_weights(layer) / ranks for layer in self.layers)
        routers = self._unquantised_weights - (1 if self.tied else 2) * self.vocabulary * self.width
        whole = replace(self, tied=self.tied and ranks == 1).weight_bytes(number_bytes)
        extra = repeated * (self._quantised_bytes or number_bytes) + routers * number_bytes * (1 - 1 / ranks)
        return math.ceil(whole / ranks + extra)

    @property
    def weights(self) -> int:
        """The numbers in all matrices. Norms and biases add less than a thousandth."""
        return self._layer_weights(every_expert=True) + self._unquantised_weights

    @property
    def active_weights(self) -> int:
        """Those of the layers that one token is multiplied by."""
        return self._layer_weights(every_expert=False)

    def weight_bytes(self, number_bytes: int) -> int:
        """A head that is rounded at load is no longer shared with the embeddings."""
        each, layers = self._quantised_bytes or number_bytes, self._layer_weights(every_expert=True)
        head = self.vocabulary * self.width * (_HEAD_BYTES - (0 if self.tied else number_bytes)) if self.quantize else 0
        return math.ceil(layers * each + head) + self._unquantised_weights * number_bytes

    def step_bytes(self, number_bytes: int) -> float:
        """What one token's step reads of the weights."""
        each = self._quantised_bytes or number_bytes
        head = self.vocabulary * self.width * (_HEAD_BYTES if self.quantize else number_bytes)
        return self.active_weights * each + head

    @property
    def _quantised_bytes(self) -> float | None:
        """Of a weight and its part of a scale, which is a bfloat16 if it is made at load, and otherwise a float32."""
        if self.quantize:
            return (0.5 if self.quantize == "int4" else 1) + 2 / GROUP
        if self.storage:
            return (0.5 if self.storage.encoding == "int4" else 1) + 4 / math.prod(self.storage.block)
        return None

    @property
    def doubling_position(self) -> float:
        """Where attention costs a token as much as its products do. It multiplies at about two thirds of their rate.

        Only what keeps growing counts: attention over all earlier positions, and an indexer's scoring of them.
        """
        attention = self.attention
        if isinstance(attention, Heads):
            growth = sum(2 * attention.query * attention.size for layer in self.layers if not layer.sliding_window)
        elif indexer := attention.indexer:
            growth = sum(indexer.heads * indexer.size for layer in self.layers if layer.has_indexer)
        else:
            growth = len(self.layers) * attention.heads.query * (attention.kept + attention.heads.rank)
        return 2 / 3 * self.active_weights / growth if growth else math.inf

    @property
    def _unquantised_weights(self) -> int:
        """The embeddings, the output head and the routers."""
        routers = sum(self.mixture.routing.experts for layer in self.layers if self.mixture and layer.has_experts)
        return ((1 if self.tied else 2) * self.vocabulary + routers) * self.width

    def _layer_weights(self, *, every_expert: bool) -> int:
        total = 0
        for layer in self.layers:
            inner = self.inner
            if self.mixture and layer.has_experts:
                experts = self.mixture.routing.experts if every_expert else self.mixture.routing.chosen
                inner = experts * self.mixture.inner + self.mixture.shared_inner
            total += self._attention_weights(layer) + 3 * self.width * inner
        return total

    def _attention_weights(self, layer: Layer) -> int:
        attention, width = self.attention, self.width
        if isinstance(attention, Heads):
            return width * 2 * (attention.query + attention.kv) * attention.size
        (heads, rank, rotated), query_rank, plain, value, _, indexer = attention
        queries = width * (query_rank or 0) + (query_rank or width) * heads * (plain + rotated)
        total = queries + width * attention.kept + rank * heads * (plain + value) + heads * value * width
        if indexer and layer.has_indexer:
            total += (query_rank or width) * indexer.heads * indexer.size + width * (indexer.size + indexer.heads)
        return total
