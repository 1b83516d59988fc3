"""Turns each operation of the interface into a launch of Triton kernels, and owns the memory that they use."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tenure.kernels import interface as op
from tenure.kernels.bounds import Bounds, Unsupported
from tenure.kernels.gpu import attention, encoding, latent, product, recurrent, rowwise
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.gpu.encoding import RowSpans
from tenure.kernels.gpu.experts import ExpertBuffers, ExpertWeights
from tenure.kernels.gpu.lora import AdapterTiles, PlacedLora, add_updates, room_for_ranks
from tenure.kernels.gpu.quantised import Rounded, placed
from tenure.kernels.integers import Integers
from tenure.kernels.interface import Buffer, Matrix, Op
from tenure.kernels.shapes import Routing
from tenure.kernels.weights import dense, in_equal_blocks

MOST_TENTATIVE = 256  # tokens in a step of a model with states. Each layer keeps room for their inputs.
_MOST_SCORES = 1 << 26  # that the indexer holds at once


class LaunchInputs(NamedTuple):
    pools: Sequence[Tensor]
    batch: Batch
    parts: Tensor | None  # given if attention is to be spread over its splits
    adapters: Tensor  # their pool, which is empty in a step that has none


Launch = Callable[[int, LaunchInputs], None]  # the first argument is the number of rows


class GpuTranslator:
    """A launch refers only to what is on the device, so that the host's copy of each weight can go."""

    def __init__(self, device: torch.device, dtype: torch.dtype, bounds: Bounds) -> None:
        self.settling: list[Launch] = []  # the operations on states again, for the rows that were set aside
        self.tiles = AdapterTiles(bounds.max_rows, device)
        self.picked_tiles = AdapterTiles(bounds.max_rows, device)  # for the products after the pick
        self.row_spans: RowSpans | None = None  # only if an operation looks at whole spans
        self._device = device
        self._dtype = dtype
        self._bounds = bounds
        self._placed = WeakIdKeyDictionary()
        self._buffers: dict[Buffer, Tensor] = {}
        self._mixtures: dict[tuple[Routing, int, int], ExpertBuffers] = {}
        self._rounded = functools.cache(Rounded.allocate)  # all products of one depth share it
        self._sums = functools.cache(Buffer)  # by width, for the products that keep their sums until they are updated
        self._low = functools.cache(functools.partial(room_for_ranks, bounds.max_rows, dtype, device))

    def translate(self, step: Op) -> Launch:
        memory_of, out = self.memory_of, self.memory_of(step.out)
        match step:
            case op.Embed(table, _, scale):
                table = self._place(table)
                return lambda n, s: rowwise.take_rows(table, s.batch.tokens, out[:n], scale)
            case op.EmbedPlaces(padding=padding):
                positions, types, spans = self._place(step.positions), self._floats(step.types), self._row_spans()
                return lambda n, s: encoding.embed_places(out[:n], positions, types, padding, s.batch, spans)
            case op.Pick(take="own"):
                x = memory_of(step.x)
                return lambda n, s: rowwise.take_rows(x, s.batch.picks, out[:n])
            case op.Pick(take=take):
                x, spans = memory_of(step.x), self._row_spans()
                return lambda n, s: encoding.pool(x, out[:n], s.batch, spans, mean=take == "mean")
            case op.Gather(_, ranks):
                x = memory_of(step.x)
                return lambda n, _: ranks.gather(x[:n], out[:n])
            case op.RmsNorm(_, _, epsilon, _, parts, add):
                x, weight = memory_of(step.x), self._place(step.weight.float())
                return lambda n, _: rowwise.normalise(x[:n], weight, epsilon, out[:n], parts=parts, add=add)
            case op.Activate(_, activation, _, _, scale, add):
                x, times = memory_of(step.x), memory_of(step.times) if step.times else None
                return lambda n, _: rowwise.activate(x, out[:n], activation, times, scale, add=add)
            case op.Copy(_, columns, _, at):
                x, part = memory_of(step.x)[:, columns.start : columns.stop], out[:, at : at + len(columns)]
                return lambda n, _: rowwise.activate(x, part[:n])
            case op.Convolve() | op.Scan():
                return self._recurrent(step, out)
            case op.Normalise(_, _, epsilon):
                weight, bias = self._place(step.weight.float()), self._floats(step.bias)
                return lambda n, _: rowwise.normalise(out[:n], weight, epsilon, out[:n], bias)
            case op.Product() | op.HeadProduct():
                return self._product(step, out)
            case op.GatedProduct():
                return self._gated_product(step, out)
            case op.Experts():
                return self._experts(step, out)
            case op.StoreKv(_, _, heads, layer, _, epsilon, group):
                turns, norms, scales = map(self._floats, (step.rotations, step.norms, step.query_scales))
                return lambda n, s: rowwise.store_kv(
                    out[:n], turns, norms, epsilon, heads, s.pools[group][:, layer], s.batch, group, scales
                )
            case op.Attend():
                return self._attention(step, out)
            case op.Rotate(_, _, count, first, interleaved):
                rotations = self._place(step.rotations)
                return lambda n, s: rowwise.rotate(out[:n], rotations, count, first, interleaved, s.batch)
            case op.StoreRow(_, offset):
                return lambda n, s: rowwise.store_row(out[:n], s.pools[0][..., offset:], s.batch)
            case op.ChooseKeys(_, _, indexer, offset):
                inputs, scores = (memory_of(step.queries), memory_of(step.weights), indexer), self._scores
                return lambda n, s: latent.choose_keys(*inputs, s.pools[0][..., offset:], s.batch, scores, out[:n])
            case op.AttendLatent():
                return self._latent_attention(step, out)

    def memory_of(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = self._allocate(buffer, self._bounds.max_rows)
        return self._buffers[buffer]

    def _allocate(self, buffer: Buffer, rows: int) -> Tensor:
        """Every row is aligned alike, since alignment decides the order in which torch sums one."""
        shape = rows, triton.cdiv(buffer.width, 64) * 64
        return torch.zeros(shape, dtype=buffer.dtype, device=self._device)[:, : buffer.width]

    def _product(self, step: op.Product | op.HeadProduct, out: Tensor) -> Launch:
        x, [matrix] = self.memory_of(step.x), self._matrices(step.weight)
        add, bias = (step.add, self._floats(step.bias)) if isinstance(step, op.Product) else (False, None)
        if not step.lora:
            return lambda n, _: product.multiply(x[:n], matrix, out[:n], add=add, bias=bias)
        sums = out if out.dtype == torch.float32 else self.memory_of(self._sums(step.out.width))
        tiles, update = self._adapting(step, sums)

        def launch(n: int, s: LaunchInputs) -> None:
            product.multiply(x[:n], matrix, sums[:n] if tiles.count else out[:n], add=add, bias=bias)
            if tiles.count:
                update(n, s)
            if tiles.count and sums is not out:
                rowwise.activate(sums, out[:n])

        return launch

    def _gated_product(self, step: op.GatedProduct, out: Tensor) -> Launch:
        """An update comes before the activation, so a step with adapters makes the two products one after the other."""
        x, (gate, up) = self.memory_of(step.x), self._matrices(step.gate, step.up)
        activation, width = step.activation, step.out.width

        def fused(n: int, _: LaunchInputs) -> None:
            product.multiply(x[:n], gate, out[:n], activation=activation, up=up)

        if not step.lora:
            return fused
        sums = self.memory_of(self._sums(2 * width))
        tiles, update = self._adapting(step, sums)

        def apart(n: int, s: LaunchInputs) -> None:
            product.multiply(x[:n], gate, sums[:n, :width])
            product.multiply(x[:n], up, sums[:n, width:])
            update(n, s)
            rowwise.gate(sums, out[:n], activation)

        return lambda n, s: apart(n, s) if tiles.count else fused(n, s)

    def _adapting(self, step: op.Adaptable, sums: Tensor) -> tuple[AdapterTiles, Launch]:
        """The tiles of the product's rows, and the launch that adds their updates to its sums."""
        x, lora = self.memory_of(step.x), PlacedLora.of(step.lora, self._device)
        tiles = self.picked_tiles if self._bounds.picks else self.tiles
        low = self._low(len(step.lora))
        return tiles, lambda _, s: add_updates(x, lora, tiles, s.adapters, low, sums)

    def _row_spans(self) -> RowSpans:
        self.row_spans = self.row_spans or RowSpans(self._bounds.max_rows, self._device)
        return self.row_spans

    def _attention(self, step: op.Attend, out: Tensor) -> Launch:
        _, heads, layer, scale, _, window, group, *_ = step
        qkv, sinks = self.memory_of(step.qkv), self._floats(step.sinks)
        ends = self._row_spans().ends if step.bidirectional else None
        if heads.size > attention.MAX_HEAD_SIZE:
            raise Unsupported(
                f"The Triton kernels take heads of up to {attention.MAX_HEAD_SIZE} numbers, and not {heads.size}."
            )
        if not attention.tile_tokens(heads, self._dtype):
            raise Unsupported(
                f"With heads of {heads.size}, the Triton kernels take {attention.tile_rows(heads, self._dtype)} "
                f"query heads to a KV head, and this model has {heads.query // heads.kv}."
            )
        return lambda _, s: attention.attend(
            qkv, heads, scale, window, s.pools[group][:, layer], s.batch, out, s.parts, group, sinks, ends
        )

    def _recurrent(self, step: op.Convolve | op.Scan, out: Tensor) -> Launch:
        group, offset, kernel = step.group, step.offset, self._recurrence(step)
        buffers = [step.x] if isinstance(step, op.Convolve) else [step.x, step.gates]
        inputs = list(map(self.memory_of, buffers))
        aside = [self._allocate(buffer, min(MOST_TENTATIVE, self._bounds.max_rows)) for buffer in buffers]

        def run(sources: list[Tensor], n: int, s: LaunchInputs) -> None:
            states = s.pools[group][:, 0, offset:]
            kernel(*(x[:n] for x in sources), states, s.batch, group, out, writes=sources is inputs)

        def launch(n: int, s: LaunchInputs) -> None:
            if s.batch.tentative_count:
                # A graph cannot follow the count, so this takes as many rows as could be tentative.
                for x, room in zip(inputs, aside, strict=True):
                    rowwise.take_rows(x, s.batch.tentative, room[:n])
            run(inputs, n, s)

        self.settling.append(functools.partial(run, aside))
        return launch

    def _recurrence(self, step: op.Convolve | op.Scan) -> Callable[..., None]:
        if isinstance(step, op.Convolve):
            weight, bias = self._place(step.weight.float()), self._floats(step.bias)
            return functools.partial(recurrent.convolve, weight, bias, step.activation)
        if (size := step.shape.key_size) > recurrent.MAX_KEY_SIZE:
            raise Unsupported(
                f"The Triton kernels scan keys of up to {recurrent.MAX_KEY_SIZE} numbers, and this model has {size}."
            )
        constants = self._place(step.constants.float())
        return functools.partial(recurrent.scan, step.shape, constants, step.scale, step.step_limits)

    def _latent_attention(self, step: op.AttendLatent, out: Tensor) -> Launch:
        if (rank := step.heads.rank) > latent.MAX_RANK:
            raise Unsupported(f"The Triton kernels take a kv_lora_rank of up to {latent.MAX_RANK}, and this is {rank}.")
        chosen = self.memory_of(step.chosen) if step.chosen else None
        inputs = self.memory_of(step.queries), self.memory_of(step.rotated), step.heads, step.scale, chosen
        return lambda n, s: latent.attend(*inputs, s.pools[0][..., step.offset :], s.batch, out[:n])

    def _experts(self, step: op.Experts, out: Tensor) -> Launch:
        x, logits, add = self.memory_of(step.x), self.memory_of(step.logits), step.add
        gate, *up = self._matrices(step.gate) if step.up is None else self._matrices(step.gate, step.up)
        [down] = self._matrices(step.down, choices=step.routing.chosen)
        weights = ExpertWeights(
            *(self._floats(step.bias), self._floats(step.scales), step.activation, gate, up[0] if up else None, down),
            *map(self._floats, step.biases or ()),
        )
        if (sizes := (step.routing, down.shape[2], step.out.width)) not in self._mixtures:
            self._mixtures[sizes] = ExpertBuffers(step.routing, down.shape[2], step.ranks, x, out)
        mixture = self._mixtures[sizes]
        return lambda n, _: mixture.mix(x[:n], logits, weights, out[:n], add=add)

    @functools.cached_property
    def _scores(self) -> Tensor:
        positions = self._bounds.positions
        rows = min(self._bounds.max_rows, triton.cdiv(_MOST_SCORES, positions))
        return torch.zeros(rows, positions, dtype=torch.int32, device=self._device)

    def _matrices(self, *matrices: Matrix, choices: int = 1) -> list[product.Weight]:
        """Those of one product, whose input has `choices` rows for a token. They are quantised alike, or none is."""
        if integers := [weight for weight in matrices if isinstance(weight, Integers)]:
            rounded = self._rounded(self._bounds.max_rows * choices, integers[0].depth, self._device)
            return [placed(weight, self._device, rounded) for weight in integers]
        weights = [weight for weight in matrices if not isinstance(weight, Integers)]
        if alike := in_equal_blocks(weights):
            return [placed(weight, self._device) for weight in alike]
        return [self._place(dense(weight)) for weight in weights]

    def _floats(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else self._place(values.float())

    def _place(self, values: Tensor) -> Tensor:
        """Once only, so that tied embeddings and the rotations are shared."""
        if values not in self._placed:
            self._placed[values] = values.to(self._device).contiguous()
        placed: Tensor = self._placed[values]
        return placed
