"""Turns each operation of the interface into one or more for the C kernels, and owns the memory that they point to."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tenure.kernels.cpu._native as native
from tenure.kernels import interface as op
from tenure.kernels.bounds import MOST_ADAPTER_PAGES, Unsupported, require
from tenure.kernels.cpu.lora import placed
from tenure.kernels.cpu.packing import Arena, padded
from tenure.kernels.cpu.structs import Choices, Function, NativeOp, Rows
from tenure.kernels.integers import Integers
from tenure.kernels.interface import Buffer, Matrix, Op
from tenure.kernels.ranks import Ranks
from tenure.kernels.shapes import GROUP, Activation, Routing
from tenure.kernels.weights import Scaled

# At most this many heads read a latent vector together, so that one token keeps several cores busy.
_LATENT_SHARING = 32
# `enum function` and `enum take`
_FUNCTIONS = "identity", "silu", "sigmoid", "gelu", "relu_squared", "clamped_silu", "soft_cap", "erf_gelu"
_TAKES = "own", "first", "mean"


class RankExchange(NamedTuple):
    """A gather among the ranks. It is made in Python, between two calls of the C kernels."""

    ranks: Ranks
    part: Tensor
    whole: Tensor
    rows_for_a_token: int

    def make(self, tokens: int) -> None:
        if rows := tokens * self.rows_for_a_token:
            self.ranks.gather(self.part[:rows], self.whole[:rows])


class CpuTranslator:
    def __init__(self, dtype: torch.dtype, max_rows: int, *, multiplies_pairs: bool, signed_weights: bool) -> None:
        self._dtype = dtype
        self._max_rows = max_rows
        self._operands = dtype if multiplies_pairs else torch.float32
        self._weights = Arena(signed_weights=signed_weights)
        self._activations = Arena()
        self.settling: list[NativeOp] = []  # the operations on states again, for the rows that were set aside
        self._aside = Arena()
        self._buffers: dict[Buffer, Tensor] = {}
        self._for_experts = functools.cache(self._allocate_for_experts)  # all layers share these
        self._rounded = functools.cache(self._allocate_rounded)
        self._reordered = functools.cache(self._allocate_reordered)
        self._adaptations = Arena()
        self._for_updates = functools.cache(self._allocate_for_updates)
        self._has_picked = False

    def translate(self, step: Op) -> Iterator[NativeOp | RankExchange]:
        wide, narrow, floats = self._wide, self._narrow, self._weights.floats
        match step:
            case op.Embed(table, out, scale):
                yield NativeOp(native.EMBED, out=wide(out), weight=self._weights.matrices(table).address, scale=scale)
            case op.EmbedPlaces(out, positions, types, padding):
                places = {"weight": floats(positions), "bias": floats(types)}
                token = native.NO_TOKEN if padding is None else padding
                yield NativeOp(native.EMBED_PLACES, out=wide(out), padding=token, **places)
            case op.RmsNorm(x, weight, epsilon, out, parts, add):
                norm = {"weight": floats(weight), "epsilon": epsilon, "width": x.width // parts}
                yield NativeOp(native.RMS_NORM, wide(x), **self._output(out, add), **norm)
            case op.Activate(x, activation, out, times, scale, add):
                function = {"activation": _function(activation), "second": wide(times) if times else Rows()}
                yield NativeOp(native.ACTIVATE, wide(x), **self._output(out, add), **function, scale=scale)
            case op.Copy(x, columns, out, at):
                yield NativeOp(native.COPY, _from(wide(x), columns.start), _from(wide(out), at), width=len(columns))
            case op.Convolve() | op.Scan():
                yield from self._recurrent(step)
            case op.Product(x, matrix, out, add, bias):
                yield from self._product(native.PRODUCT, narrow(x), *self._either(out), matrix, lora=step.lora, add=add)
                if bias is not None:
                    yield NativeOp(native.ADD_BIAS, wide(out), bias=floats(bias))
            case op.GatedProduct(x, gate, up, out, activation):
                gating: dict[str, Any] = {"activation": _function(activation), "lora": step.lora}
                yield from self._product(native.PRODUCT, narrow(x), *self._either(out), gate, up, **gating)
            case op.HeadProduct(x, matrices, out):
                if isinstance(matrices, Scaled) and matrices.order is not None:  # REORDER knows nothing of heads
                    matrices = matrices.dense()
                yield from self._product(native.PRODUCT, narrow(x), *self._either(out), matrices, lora=step.lora)
            case op.Experts():
                yield from self._experts(step)
            case op.Pick(x, out, take):
                self._has_picked = True
                yield NativeOp(native.PICK, wide(x), wide(out), take=_TAKES.index(take))
            case op.Gather(x, ranks, out):
                yield self._exchange(ranks, x, out)
            case op.StoreKv(qkv, rotations, (query, kv, size), layer, norms, epsilon, group, query_scales):
                heads = {"query_heads": query, "kv_heads": kv, "head_size": size, "layer": layer}
                if norms is not None:
                    norm = {"weight": floats(norms), "epsilon": epsilon, "normed_heads": query + (len(norms) - 1) * kv}
                    yield NativeOp(native.HEAD_NORM, wide(qkv), **norm, **heads)
                tables = {"weight": floats(rotations), "factors": floats(query_scales)}
                turned = 0 if rotations is None else 2 * rotations.shape[2]
                yield NativeOp(native.STORE_KV, wide(qkv), width=turned, cache_group=group, **tables, **heads)
            case op.Attend(qkv, (query, kv, size), layer, scale, out, sliding_window, group, sinks):
                more = {"value_size": size, "layer": layer, "scale": scale, "sliding_window": sliding_window or 0}
                heads = _heads(query, kv, size) | {"bidirectional": step.bidirectional}
                output = self._output(out, add=False)
                yield NativeOp(
                    native.ATTEND, wide(qkv), bias=floats(sinks), cache_group=group, **output, **heads, **more
                )
            case op.Normalise(x, weight, epsilon, bias):
                norm = {"weight": floats(weight), "bias": floats(bias), "width": len(weight), "epsilon": epsilon}
                yield NativeOp(native.NORMALISE, out=wide(x), **norm)
            case op.Rotate(x, rotations, count, first, interleaved):
                part = {"offset": first, "width": 2 * rotations.shape[2], "interleaved": interleaved}
                heads = {"query_heads": count, "head_size": x.width // count}
                yield NativeOp(native.ROTATE, out=wide(x), weight=floats(rotations), **heads, **part)
            case op.StoreRow(x, offset):
                yield NativeOp(native.STORE_ROW, out=wide(x), offset=offset)
            case op.ChooseKeys(queries, weights, (count, size, _), offset, out):
                buffers = wide(queries), self._rows(out, torch.int32), wide(weights)
                yield NativeOp(native.CHOOSE_KEYS, *buffers, offset=offset, **_heads(count, 1, size))
            case op.AttendLatent(queries, rotated, (count, rank, rest), offset, scale, chosen, out):
                sharing = max(n for n in range(1, _LATENT_SHARING + 1) if count % n == 0)
                inputs = wide(rotated), self._rows(chosen, torch.int32) if chosen else Rows()
                more = {"value_size": rank, "offset": offset, "scale": scale}
                heads = _heads(count, count // sharing, rank + rest)
                yield NativeOp(native.ATTEND_LATENT, wide(queries), narrow(out), *inputs, narrow=True, **heads, **more)

    def memory_of(self, buffer: Buffer, rows_for_a_token: int = 1) -> Tensor:
        if buffer not in self._buffers:
            stored = self._operands if buffer.dtype == self._dtype else buffer.dtype
            shape = self._max_rows * rows_for_a_token, padded(buffer.width)
            self._buffers[buffer] = self._activations.zeros(*shape, dtype=stored)
        return self._buffers[buffer]

    def _product(
        self, kind: int, x: Rows, out: Rows, narrow: bool, weight: Matrix, up: Matrix | None = None, **more: Any
    ) -> Iterator[NativeOp]:
        address, matrices, order = self._weights.matrices(weight, up)
        if updates := more.pop("lora", None):
            results = self._for_updates(out.width * (1 + matrices.gated), len(updates))
            more["lora"] = placed(self._adaptations, updates, results, picked=self._has_picked)
            yield NativeOp(native.LORA, x, lora=more["lora"])
        if order:
            routing, gathers = more.get("routing", Choices()), more.pop("gathers", False)
            ordered = self._reordered(x.width, routing.chosen or 1)
            yield NativeOp(native.REORDER, x, ordered, weight=order, routing=routing, gathers=gathers)
            x = ordered
        if matrices.integers:
            # An experts' product that does not gather its rows has one for each choice.
            choices = more["routing"] if kind == native.EXPERT_PRODUCT and not more.get("gathers") else Choices()
            rounded = self._rounded(x.width, choices.chosen or 1)
            balance = self._weights.floats(weight.balance) if isinstance(weight, Integers) else None
            yield NativeOp(native.ROUND, x, rounded, weight=balance, matrices=matrices, routing=choices)
            x = rounded
        yield NativeOp(kind, x, out, weight=address, matrices=matrices, narrow=narrow, **more)

    def _allocate_rounded(self, width: int, rows_for_a_token: int) -> Rows:
        row_bytes = padded(-(-width // GROUP) * native.ROUNDED_GROUP_BYTES)
        memory = self._activations.zeros(self._max_rows * rows_for_a_token, row_bytes, dtype=torch.uint8)
        return Rows(memory.data_ptr(), width, row_bytes)

    def _allocate_for_updates(self, columns: int, updates: int) -> Rows:
        width = padded(columns) + native.PANEL  # so that a whole panel can be read from any column
        room = width + MOST_ADAPTER_PAGES * updates * op.LORA_RANK + op.LORA_RANK  # an odd number of cache lines
        return Rows(self._adaptations.zeros(self._max_rows, room, dtype=torch.float32).data_ptr(), width, 4 * room)

    def _allocate_reordered(self, width: int, rows_for_a_token: int) -> Rows:
        self.memory_of(buffer := Buffer(width, self._dtype), rows_for_a_token)
        return self._narrow(buffer)

    def _exchange(self, ranks: Ranks, part: Buffer, whole: Buffer, rows_for_a_token: int = 1) -> RankExchange:
        own, everyones = (self.memory_of(buffer)[:, : buffer.width] for buffer in (part, whole))
        return RankExchange(ranks, own, everyones, rows_for_a_token)

    def _experts(self, step: op.Experts) -> Iterator[NativeOp | RankExchange]:
        """Every rank routes alike, so a choice's row is the same one on all of them."""
        narrow, wide, bias = self._narrow, self._wide, self._weights.floats(step.bias)
        sizes = step.gate.shape[1], step.down.shape[2], step.out.width
        routing, own, gated, results = self._for_experts(step.routing, *sizes)
        product = functools.partial(self._product, native.EXPERT_PRODUCT, routing=routing)
        weighting = {
            "scale": step.routing.scale,
            "epsilon": step.routing.epsilon,
            "factors": self._weights.floats(step.scales),
        }
        yield NativeOp(native.ROUTE, wide(step.logits), bias=bias, routing=routing, **weighting)
        yield NativeOp(native.GROUP_BY_EXPERT, routing=routing)
        first = step.biases and self._weights.biases(*step.biases[: 1 if step.up is None else 2])
        gating = {"activation": _function(step.activation), "gathers": True, "bias": first}
        yield from product(narrow(step.x), narrow(own), True, step.gate, step.up, **gating)
        if step.ranks.count > 1:
            yield self._exchange(step.ranks, own, gated, step.routing.chosen)
        second = step.biases and self._weights.biases(step.biases.down)
        yield from product(narrow(gated), wide(results), False, step.down, bias=second)
        yield NativeOp(native.ADD_EXPERTS, wide(results), wide(step.out), routing=routing, add=step.add)

    def _recurrent(self, step: op.Convolve | op.Scan) -> Iterator[NativeOp]:
        floats, fields = self._weights.floats, dict[str, Any](cache_group=step.group, offset=step.offset)
        if isinstance(step, op.Convolve):
            if (taps := len(step.weight)) > native.MAX_TAPS:
                raise Unsupported(f"The native kernels convolve up to {native.MAX_TAPS} tokens, and this has {taps}.")
            inputs = {"x": step.x}
            fields |= {"kind": native.CONVOLVE, "weight": floats(step.weight), "bias": floats(step.bias)}
            fields |= {"taps": taps, "activation": _function(step.activation)}
        else:
            heads, key_heads, key_size, value_size, delta_rule = step.shape
            if (side := max(key_size, value_size)) > native.MAX_STATE_SIDE:
                raise Unsupported(
                    f"The native kernels take states of {native.MAX_STATE_SIDE} a side, and this has {side}."
                )
            inputs = {"x": step.x, "second": step.gates}
            fields |= {"kind": native.SCAN, "weight": floats(step.constants), "scale": step.scale}
            fields |= {"query_heads": heads, "kv_heads": key_heads, "head_size": key_size, "value_size": value_size}
            fields |= {"delta_rule": delta_rule, "least_step": step.step_limits[0], "most_step": step.step_limits[1]}

        rows = {name: self._wide(buffer) for name, buffer in inputs.items()}
        yield NativeOp(out=self._wide(step.out), **rows, **fields)
        for name, own in rows.items():
            memory = self._aside.zeros(self._max_rows, own.row_bytes, dtype=torch.uint8)
            fields[name] = Rows(memory.data_ptr(), own.width, own.row_bytes)
            yield NativeOp(native.SET_ASIDE, own, fields[name])
        self.settling.append(NativeOp(**fields))

    def _allocate_for_experts(
        self, routing: Routing, own_inner: int, inner: int, width: int
    ) -> tuple[Choices, Buffer, Buffer, Buffer]:
        if routing.experts > native.MAX_EXPERTS:
            raise Unsupported(f"The native kernels take {native.MAX_EXPERTS} experts, and this has {routing.experts}.")
        choices = self._max_rows * routing.chosen
        lists = [self._activations.zeros(choices, n, dtype=torch.int64).data_ptr() for n in (1, 1, 1, 1, 3)]
        flags = routing.scoring == "sigmoid", routing.normalise
        gated, results = Buffer(inner, self._dtype), Buffer(width)
        own = gated if own_inner == inner else Buffer(own_inner, self._dtype)
        for buffer in (own, gated, results):
            self.memory_of(buffer, routing.chosen)
        counts = routing.experts, routing.chosen, routing.groups, routing.chosen_groups
        return Choices(*counts, *flags, *lists), own, gated, results

    def _output(self, buffer: Buffer, add: bool) -> dict[str, Any]:
        out, narrow = self._either(buffer)
        return {"out": out, "narrow": narrow, "add": add}

    def _either(self, buffer: Buffer) -> tuple[Rows, bool]:
        """The rows, and whether they are narrower than float32."""
        return (self._wide(buffer), False) if buffer.dtype == torch.float32 else (self._narrow(buffer), True)

    def _wide(self, buffer: Buffer) -> Rows:
        return self._rows(buffer, torch.float32)

    def _narrow(self, buffer: Buffer) -> Rows:
        return self._rows(buffer, self._dtype)

    def _rows(self, buffer: Buffer, dtype: torch.dtype) -> Rows:
        require(buffer.dtype == dtype, f"a buffer is {buffer.dtype}, where {dtype} is needed")
        memory = self.memory_of(buffer)
        return Rows(memory.data_ptr(), buffer.width, memory.stride(0) * memory.itemsize)


def _function(activation: Activation) -> Function:
    return Function(_FUNCTIONS.index(activation.function), activation.limit, activation.slope)


def _from(rows: Rows, column: int) -> Rows:
    return Rows(rows.data + 4 * column, rows.width - column, rows.row_bytes)


def _heads(query: int, kv: int, size: int) -> dict[str, int]:
    if size > native.MAX_HEAD_SIZE or query // kv > native.QUERY_ROWS:
        raise Unsupported(
            f"The native kernels take keys of up to {native.MAX_HEAD_SIZE} numbers, each for up to {native.QUERY_ROWS} "
            f"query heads, and this model has {size} and {query // kv}."
        )
    return {"query_heads": query, "kv_heads": kv, "head_size": size}
