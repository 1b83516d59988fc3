"""The small random model of the start-up test. It is derived from the real model's operations, so any family has one.

For each kind of operation that the real model has, it has a specimen: the same operation with the same heads and
options, but with small matrices and random numbers. Each specimen has inputs of its own, and a result whose spread is
about 1, so no fault is lost among other operations.

A choice of experts or keys hangs on the last bit of a score, so two sound back ends could choose differently. Here the
scores come from small whole numbers. Every back end computes those exactly, and they have many exact ties.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels.interface import Buffer, KvLayout, Matrix, Op
from tenure.kernels.ranks import ALONE
from tenure.kernels.shapes import Activation, Heads, Storage
from tenure.kernels.trial_adapter import TrialAdapter
from tenure.kernels.weights import Scaled, Weight, stored_as

PAST, TOKENS = 510, 4  # so that the tokens straddle the edge of a block and of a split. They are also the vocabulary.

_WIDTH, _INNER = 80, 24
_HEAD_SIZE = 8  # of the narrower side of a head's own matrix
_SEEN = 6  # keys, through a window or an indexer. They are so few that one wrong key shows.
_SCORES = 3  # their spread among many keys, so that a few have most of the weight. Among few keys it is 1.
_EPSILON, _SCALE = 0.5, 1.5  # large enough to be missed

_PLACES = "layer", "group", "offset", "columns", "at", "repeated", "ranks", "scale"  # these make no new kind
_Shrunk = op.Embed | op.RmsNorm | op.Activate | op.Copy | op.Product | op.GatedProduct | op.HeadProduct | op.Experts


class Outcome(NamedTuple):
    """Where a specimen's result can be read."""

    operation: str
    buffer: Buffer
    width: int
    is_rounded: bool  # something on its way has only the precision of the weights


class TrialModel:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.outcomes: list[Outcome] = []
        self.adapter = TrialAdapter()
        self.adapted: list[Op] = []  # the specimens that the adapter changes, with all that their outcomes need
        self._generator = torch.Generator().manual_seed(1)
        self._kinds: set[tuple[object, ...]] = set()
        self._ops: list[Op] = []
        self._layers = Counter[Heads]()  # by cache group
        self._latent_offsets: dict[int, int] = {}  # by width
        self._latent_width = self._state_width = 0
        self._chosen = Buffer(_SEEN, torch.int32)
        self._take: op.Take = "own"

    def following(self, ops: Iterable[Op]) -> Iterator[Op]:
        """Passes the real model's operations on, and keeps none of their weights."""
        for step in ops:
            if (kind := _kind(step)) not in self._kinds:
                self._kinds.add(kind)
                self._add(step)
            yield step

    @property
    def is_bidirectional(self) -> bool:
        return any(isinstance(step, op.Attend) and step.bidirectional for step in self._ops)

    @property
    def kv_layouts(self) -> list[KvLayout]:
        own = [KvLayout((count, 2, heads.kv), heads.size, self.dtype) for heads, count in self._layers.items()]
        return own or [KvLayout((), self._latent_width, self.dtype)]

    @property
    def state_layouts(self) -> list[KvLayout]:
        return [KvLayout((), self._state_width, torch.float32)] if self._state_width else []

    def random_kv(self, layout: KvLayout) -> Tensor:
        return self._random(PAST, *layout.planes, layout.width).round().to(self.dtype)

    def forward(self) -> Iterator[Op]:
        for step in self._ops:
            yield step._replace(group=len(self._layers) or 1) if isinstance(step, op.Convolve | op.Scan) else step
        last = self.outcomes[0].buffer
        yield op.Pick(last, Buffer(last.width), self._take)

    def _add(self, real: Op) -> None:
        first, step = len(self._ops), self._specimen(real)
        if step is None:
            return
        if isinstance(step, op.Adaptable) and step.lora:
            step = step._replace(lora=self.adapter.updates_for(step))
        self._ops.append(step)
        if isinstance(step, op.ChooseKeys):  # its choice shows in the attention that follows
            return
        out, width = step.out, step.heads.query * step.heads.size if isinstance(step, op.StoreKv) else step.out.width
        if out.dtype != torch.float32:  # only a product can read it
            self._ops.append(
                op.Product(out, self._matrix(_WIDTH, width), out := Buffer(width := _WIDTH), least_bits=16)
            )
        multiplies = op.Product | op.GatedProduct | op.HeadProduct | op.Experts | op.Attend | op.AttendLatent
        self.outcomes.append(
            Outcome(type(step).__name__, out, width, out is not step.out or isinstance(step, multiplies))
        )
        if isinstance(step, op.Adaptable) and step.lora:
            self.adapted += self._ops[first:]

    def _specimen(self, step: Op) -> Op | None:
        """An `out` is filled too, so that adding to it cannot be mistaken for replacing it."""
        filled, near_one, like = self._filled, self._near_one, self._like
        match step:
            case op.Pick():  # the trial ends with one
                self._take = step.take
                return None
            case op.Gather():  # the trial runs on one rank
                return None
            case op.EmbedPlaces(out, _, types, padding):
                positions = self._random(PAST + 2 * TOKENS, _WIDTH)
                types = None if types is None else self._random(2, _WIDTH)
                return op.EmbedPlaces(filled(out, _WIDTH), positions, types, None if padding is None else 1)
            case op.Embed():
                return op.Embed(self._random(TOKENS, _WIDTH).to(self.dtype), Buffer(_WIDTH), _SCALE)
            case op.RmsNorm(x, _, _, out, parts):
                own = functools.cache(functools.partial(filled, width=x.width if parts > 1 else _WIDTH))
                return step._replace(x=own(x), weight=near_one(own(x).width), epsilon=_EPSILON, out=own(out))
            case op.Activate(x, activation, out, times):
                own = functools.cache(lambda buffer: filled(buffer, 1 if buffer.width == 1 else _WIDTH))
                changed = step._replace(x=own(x), out=own(out), times=times and own(times), scale=_SCALE)
                return changed._replace(activation=_within_reach(activation))
            case op.Copy(x, _, out):
                return op.Copy(filled(x, _WIDTH), range(3, 3 + _INNER), filled(out, _WIDTH), at=5)
            case op.Product(x, weight, out, _, bias):
                bias = None if bias is None else self._random(_WIDTH)
                return step._replace(
                    x=filled(x, _WIDTH), weight=like(weight), out=filled(out, _WIDTH), bias=bias, repeated=0
                )
            case op.GatedProduct(x, gate, up, out, activation):
                matrices, activation = (like(gate), like(up)), _within_reach(activation)
                return op.GatedProduct(filled(x, _WIDTH), *matrices, filled(out, _WIDTH), activation, step.lora)
            case op.HeadProduct(x, weight, out):
                count, columns, depth = weight.shape
                columns, depth = (columns, _HEAD_SIZE) if columns > depth else (_HEAD_SIZE, depth)
                stack = like(weight, (count, columns, depth))
                return op.HeadProduct(filled(x, count * depth), stack, Buffer(count * columns, out.dtype), step.lora)
            case op.Experts():
                return self._experts(step)
            case op.StoreKv():
                return self._store_kv(step)
            case op.Attend():
                return self._attention(step)
            case op.Convolve(x, weight, bias, out, _, _, activation):
                taps, offset = self._random(*weight.shape, spread=0.7), self._room_in_state(weight[1:].numel())
                bias, activation = self._random_like(bias), _within_reach(activation)
                return step._replace(
                    x=filled(x), weight=taps, bias=bias, out=filled(out), offset=offset, activation=activation
                )
            case op.Scan():
                return self._scan(step)
            case op.Normalise(out, weight, _, bias):
                return op.Normalise(filled(out), near_one(len(weight)), _EPSILON, self._random_like(bias))
            case op.Rotate(out, rotations):
                return step._replace(out=filled(out), rotations=self._rotations(rotations))
            case op.StoreRow(out):
                self._latent_offsets[out.width] = self._latent_width
                self._latent_width += out.width
                return op.StoreRow(
                    self._embedded(self._random(TOKENS, out.width).round()), self._latent_offsets[out.width]
                )
            case op.ChooseKeys(queries, weights, indexer):
                inputs = self._sparse(queries.width, 2 * indexer.heads), self._sparse(weights.width, 3)
                offset = self._latent_offsets[indexer.size]
                return op.ChooseKeys(*inputs, indexer._replace(top_k=_SEEN), offset, self._chosen)
            case op.AttendLatent(queries, rotated, heads, _, _, chosen, out):
                width, chosen = heads.rank + heads.rotated, chosen and self._chosen
                where = self._latent_offsets[width], (1 if chosen else _SCORES) / math.sqrt(width), chosen
                return op.AttendLatent(filled(queries), filled(rotated), heads, *where, Buffer(out.width, out.dtype))
            case _:
                assert_never(step)

    def _experts(self, step: op.Experts) -> op.Experts:
        routing, count, bias = step.routing, step.routing.experts, None
        if step.bias is not None:
            bias = self._random(count, spread=0.1).repeat_interleave(3)[:count]  # three neighbours may tie
            bias += torch.arange(count) % (count // routing.groups) == 0  # each group's first is wanted, if allowed
        biases = (self._random(count, width, spread=0.5) for width in (_INNER, _INNER, _WIDTH))
        return step._replace(
            x=self._filled(step.x, _WIDTH),
            logits=self._embedded(torch.randint(1, 3, (TOKENS, count), generator=self._generator)),
            bias=bias,
            gate=self._like(step.gate, (count, _INNER, _WIDTH)),
            up=None if step.up is None else self._like(step.up, (count, _INNER, _WIDTH)),
            down=self._like(step.down, (count, _WIDTH, _INNER)),
            out=self._filled(step.out, _WIDTH),
            ranks=ALONE,
            activation=_within_reach(step.activation),
            biases=step.biases and op.ExpertBiases(*biases),
            scales=self._random_like(step.scales),
        )

    def _store_kv(self, step: op.StoreKv) -> op.StoreKv:
        """Each has a layer of its own, so all that they write can be compared."""
        group = layer = 0
        if step.heads.kv:
            self._layers[step.heads] += 1
            group, layer = self._newest_layer(step.heads)
        return step._replace(
            out=self._filled(step.out),
            rotations=None if step.rotations is None else self._rotations(step.rotations),
            layer=layer,
            norms=None if step.norms is None else self._near_one(*step.norms.shape),
            epsilon=_EPSILON,
            group=group,
            query_scales=None if step.query_scales is None else self._near_one(PAST + TOKENS),
        )

    def _attention(self, step: op.Attend) -> op.Attend:
        heads, window = step.heads, step.sliding_window and _SEEN
        group, layer = self._newest_layer(heads)
        spread = 1 if window else _SCORES
        best_score = spread * math.sqrt(1.5 * math.log(window or PAST))  # about
        return step._replace(
            qkv=self._filled(step.qkv),
            layer=layer,
            scale=spread / math.sqrt(heads.size),
            out=Buffer(step.out.width, step.out.dtype),
            sliding_window=window,
            group=group,
            sinks=None if step.sinks is None else best_score + self._random(heads.query),
        )

    def _scan(self, step: op.Scan) -> op.Scan:
        shape = step.shape
        biases, skips = self._random(2, shape.heads)
        return step._replace(
            x=self._embedded(0.7 + self._random(TOKENS, step.x.width)),  # so that one token's key recalls another's
            gates=self._filled(step.gates),
            constants=torch.stack([self._random(shape.heads).abs() / 2, biases, skips]),
            out=self._filled(step.out),
            offset=self._room_in_state(shape.state_width),
            scale=_SCALE if shape.delta_rule else _SCALE / shape.key_size,
            step_limits=(0.3, 1.2),
        )

    def _newest_layer(self, heads: Heads) -> tuple[int, int]:
        return list(self._layers).index(heads), self._layers[heads] - 1

    def _room_in_state(self, width: int) -> int:
        self._state_width += width
        return self._state_width - width

    def _filled(self, real: Buffer, width: int | None = None) -> Buffer:
        width = width or real.width
        wide = self._embedded(self._random(TOKENS, width))
        if real.dtype == torch.float32:
            return wide
        self._ops.append(op.RmsNorm(wide, self._near_one(width), 1e-6, narrow := Buffer(width, real.dtype)))
        return narrow

    def _embedded(self, rows: Tensor) -> Buffer:
        self._ops.append(op.Embed(rows.to(self.dtype), out := Buffer(rows.shape[1])))
        return out

    def _sparse(self, width: int, nonzero: int) -> Buffer:
        """Mostly zeros, so that scores are few and tie."""
        kept = torch.rand(TOKENS, width, generator=self._generator) < nonzero / width
        return self._embedded(self._random(TOKENS, width).sign() * kept)

    def _rotations(self, real: Tensor) -> Tensor:
        angles = self._random(PAST + TOKENS, real.shape[2], spread=3)
        return torch.stack([angles.cos(), angles.sin()], 1)

    def _like(self, real: Matrix, shape: tuple[int, ...] = (_WIDTH, _WIDTH)) -> Weight:
        values = self._matrix(*shape)
        if not isinstance(real, Scaled):
            return values
        backwards = torch.arange(shape[-1], dtype=torch.int32).flip(0).expand(*shape[:-2], -1)
        stored = stored_as(values, Storage(real.encoding, real.block))
        return stored if real.order is None else dataclasses.replace(stored, order=backwards)

    def _matrix(self, *shape: int) -> Tensor:
        return self._random(*shape, spread=shape[-1] ** -0.5).to(self.dtype)

    def _random_like(self, real: Tensor | None) -> Tensor | None:
        return None if real is None else self._random(*real.shape)

    def _near_one(self, *shape: int) -> Tensor:
        return 1 + self._random(*shape, spread=0.25)

    def _random(self, *shape: int, spread: float = 1) -> Tensor:
        return torch.randn(shape, generator=self._generator) * spread


def _kind(step: Op) -> tuple[object, ...]:
    """Two operations of one kind have the same specimen."""

    def outline(value: object) -> object:
        match value:
            case Buffer(width, dtype):
                return dtype, width == 1 if isinstance(step, _Shrunk) else width, value is step.out
            case Scaled():
                return value.encoding, value.block, value.order is None
            case Tensor():
                return () if isinstance(step, _Shrunk) else value.shape
            case op.ExpertBiases() | [op.Lora(), *_]:
                return True
        return value

    return type(step), *(outline(value) for name, value in step._asdict().items() if name not in _PLACES)


def _within_reach(activation: Activation) -> Activation:
    """With a limit that the trial's numbers often pass."""
    return activation._replace(limit=1) if activation.limit else activation
