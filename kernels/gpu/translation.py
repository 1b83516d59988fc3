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
from tenure.kernels.gpu import attention, latent, product, rowwise
from tenure.kernels.gpu.batch import QUERY_ROWS, Batch
from tenure.kernels.gpu.experts import ExpertBuffers
from tenure.kernels.gpu.quantised import Rounded, placed
from tenure.kernels.integers import Integers
from tenure.kernels.interface import Buffer, Matrix, Op
from tenure.kernels.shapes import Routing
from tenure.kernels.weights import dense, in_equal_blocks

_MOST_SCORES = 1 << 26  # that the indexer holds at once


class LaunchInputs(NamedTuple):
    pools: Sequence[Tensor]
    batch: Batch
    parts: Tensor | None  # given if attention is to be spread over its splits


Launch = Callable[[int, LaunchInputs], None]  # the first argument is the number of rows


class GpuTranslator:
    """A launch refers only to what is on the device, so that the host's copy of each weight can go."""

    def __init__(self, device: torch.device, bounds: Bounds) -> None:
        self._device = device
        self._bounds = bounds
        self._placed = WeakIdKeyDictionary()
        self._buffers: dict[Buffer, Tensor] = {}
        self._mixtures: dict[tuple[Routing, int, int], ExpertBuffers] = {}
        self._rounded = functools.cache(Rounded.allocate)  # all products of one depth share it

    def translate(self, step: Op) -> Launch:
        memory_of, out = self.memory_of, self.memory_of(step.out)
        match step:
            case op.Activate() | op.Copy() | op.Convolve() | op.Scan():
                raise Unsupported(f"The Triton kernels have no {type(step).__name__}.")
            case op.Embed(table, _, scale):
                table = self._place(table)
                return lambda n, s: rowwise.take_rows(table, s.batch.tokens, out[:n], scale)
            case op.Pick():
                x = memory_of(step.x)
                return lambda n, s: rowwise.take_rows(x, s.batch.picks, out[:n])
            case op.Gather(_, ranks):
                x = memory_of(step.x)
                return lambda n, _: ranks.gather(x[:n], out[:n])
            case op.RmsNorm(_, _, epsilon):
                x, weight = memory_of(step.x), self._place(step.weight.float())
                return lambda n, _: rowwise.normalise(x[:n], weight, epsilon, out[:n])
            case op.Normalise(_, _, epsilon):
                weight, bias = self._place(step.weight.float()), self._floats(step.bias)
                return lambda n, _: rowwise.normalise(out[:n], weight, epsilon, out[:n], bias)
            case op.Product(_, _, _, add):
                x, [matrix], bias = memory_of(step.x), self._matrices(step.weight), self._floats(step.bias)
                return lambda n, _: product.multiply(x[:n], matrix, out[:n], add=add, bias=bias)
            case op.HeadProduct():
                x, [matrix] = memory_of(step.x), self._matrices(step.weight)
                return lambda n, _: product.multiply(x[:n], matrix, out[:n])
            case op.GatedProduct():
                x, (gate, up) = memory_of(step.x), self._matrices(step.gate, step.up)
                return lambda n, _: product.multiply(x[:n], gate, out[:n], up=up)
            case op.Experts():
                return self._experts(step, out)
            case op.StoreKv(_, _, heads, layer, _, epsilon, group):
                turns, norms = self._floats(step.rotations), self._floats(step.norms)
                return lambda n, s: rowwise.store_kv(
                    out[:n], turns, norms, epsilon, heads, s.pools[group][:, layer], s.batch, group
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
        """Every row is aligned alike, since alignment decides the order in which torch sums one."""
        if buffer not in self._buffers:
            shape = self._bounds.max_rows, triton.cdiv(buffer.width, 64) * 64
            self._buffers[buffer] = torch.zeros(shape, dtype=buffer.dtype, device=self._device)[:, : buffer.width]
        return self._buffers[buffer]

    def _attention(self, step: op.Attend, out: Tensor) -> Launch:
        qkv, (_, heads, layer, scale, _, window, group, _) = self.memory_of(step.qkv), step
        if heads.size > attention.MAX_HEAD_SIZE or heads.query // heads.kv > QUERY_ROWS:
            raise Unsupported(
                f"The Triton kernels take heads of up to {attention.MAX_HEAD_SIZE} numbers and {QUERY_ROWS} "
                f"query heads to a KV head, and this model has {heads.size} and {heads.query // heads.kv}."
            )
        return lambda _, s: attention.attend(
            qkv, heads, scale, window, s.pools[group][:, layer], s.batch, out, s.parts, group
        )

    def _latent_attention(self, step: op.AttendLatent, out: Tensor) -> Launch:
        if (rank := step.heads.rank) > latent.MAX_RANK:
            raise Unsupported(f"The Triton kernels take a kv_lora_rank of up to {latent.MAX_RANK}, and this is {rank}.")
        chosen = self.memory_of(step.chosen) if step.chosen else None
        inputs = self.memory_of(step.queries), self.memory_of(step.rotated), step.heads, step.scale, chosen
        return lambda n, s: latent.attend(*inputs, s.pools[0][..., step.offset :], s.batch, out[:n])

    def _experts(self, step: op.Experts, out: Tensor) -> Launch:
        if step.up is None:
            raise Unsupported("The Triton kernels have no experts without a gate.")
        x, logits, bias = self.memory_of(step.x), self.memory_of(step.logits), self._floats(step.bias)
        (gate, up), [down] = self._matrices(step.gate, step.up), self._matrices(step.down, choices=step.routing.chosen)
        if (sizes := (step.routing, down.shape[2], step.out.width)) not in self._mixtures:
            self._mixtures[sizes] = ExpertBuffers(step.routing, down.shape[2], step.ranks, x, out)
        mixture = self._mixtures[sizes]
        return lambda n, _: mixture.add(x[:n], logits, bias, gate, up, down, out[:n])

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
