"""Native code follows whatever shapes and indices it is given, so all of them are checked here first."""

import sys
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels.integers import Integers
from tenure.kernels.interface import LORA_RANK, Buffer, Matrix, Op, Span
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import GROUP, Heads
from tenure.kernels.weights import Scaled

MOST_ADAPTER_PAGES = 8  # of one span


class Unsupported(Exception):
    """A back end cannot run this model, or cannot run here."""


class Bounds:
    """What a program's operations allow a step to ask."""

    def __init__(self, dtype: torch.dtype, max_rows: int) -> None:
        self.max_rows = max_rows
        self.positions = sys.maxsize
        self.heads = Heads(0, 0, 0)
        self.picks = False
        self.group_heads: dict[int, Heads] = {}
        self.state_widths = Counter[int]()  # how far into each group's state the operations reach
        self._dtype = dtype
        self._vocabulary = sys.maxsize
        self._layers = Counter[int]()  # by cache group
        self._windows = Counter[int]()  # the most positions that any of a group's layers sees
        self._latent_width = 0  # how far into a token's vector the operations reach
        self._adapter_width = 0  # how far into an adapter's page they reach
        self._chosen_keys: set[Buffer] = set()

    def admit(self, step: Op) -> None:
        if isinstance(step, op.Adaptable):
            self._admit_lora(step.lora, step.x.width, step.out.width, halves=isinstance(step, op.GatedProduct))
        match step:
            case op.Embed(table, out):
                self._check_weight(table, len(table), out.width)
                self._vocabulary = min(self._vocabulary, len(table))
            case op.EmbedPlaces(out, positions, types, padding):
                fits = positions.shape[1:] == (out.width,) and (types is None or types.shape == (2, out.width))
                require(fits and not self.picks, "the places' tables do not fit their row, or come after the pick")
                require(padding is None or padding >= 0, "the padding token is negative")
                self.positions = min(self.positions, len(positions) - (0 if padding is None else padding + 1))
            case op.RmsNorm(x, weight, _, out, parts, add):
                require(weight.shape == (x.width,) == (out.width,), "a norm's widths differ")
                require(x.width % parts == 0 < parts, "a norm's parts do not divide its row")
                require(out.dtype == torch.float32 or not add, "sums are kept in float32")
            case op.Activate(x, _, out, times, _, add):
                require(
                    x.width in (1, out.width) and (times or out).width == out.width, "an activation's widths differ"
                )
                require(out.dtype == torch.float32 or not add, "sums are kept in float32")
            case op.Copy(x, columns, out, at):
                fits = 0 <= columns.start < columns.stop <= x.width and 0 <= at <= out.width - len(columns)
                require(fits and columns.step == 1 and x is not out, "a copy's columns are not in its two buffers")
            case op.Convolve(x, weight, bias, out, group, offset):
                require(
                    weight.shape[1:] == (x.width,) == (out.width,) and x is not out, "a convolution's widths differ"
                )
                require(
                    len(weight) > 0 and (bias is None or bias.shape == (x.width,)), "a convolution's weights do not fit"
                )
                self._use_state(group, offset, (len(weight) - 1) * x.width)
            case op.Scan(x, gates, (count, key_heads, key_size, value_size, delta_rule), constants, out, group, offset):
                widths = 2 * key_heads * key_size + count * value_size, count * (1 + delta_rule), count * value_size
                require((x.width, gates.width, out.width) == widths, "the buffers do not fit the scan's heads")
                require(constants.shape == (3, count) and count % key_heads == 0, "a scan's heads do not fit together")
                self._use_state(group, offset, step.shape.state_width)
            case op.Product(x, matrix, out, add, bias):
                self._check_weight(matrix, out.width, x.width)
                require(bias is None or bias.shape == (out.width,), "a bias does not fit its product")
                require(out.dtype == torch.float32 or (bias is None and not add), "sums are kept in float32")
            case op.GatedProduct(x, gate, up, out):
                self._check_gated(gate, up, out.width, x.width)
            case op.HeadProduct(x, matrices, out):
                self._check_weight(matrices, count := matrices.shape[0], out.width // count, x.width // count)
                require(x.width % (2 * count) == out.width % count == 0, "a product's heads do not divide its rows")
            case op.Experts():
                self._admit_experts(step)
            case op.Pick(x, out):
                require(x.width == out.width and x is not out, "a pick needs a second buffer of the same width")
                self.picks = True
            case op.Gather(x, ranks, out):
                require((x.width, x.dtype) == (len(ranks.part(out.width)), out.dtype), "a part does not fit its whole")
            case op.StoreKv():
                self._admit_store(step)
            case op.Attend(qkv, heads, layer, _, out, sliding_window, group, sinks):
                self._use_kv(heads, group, layer)
                require(qkv.width >= out.width, "the qkv buffer does not fit the heads")
                require(sinks is None or sinks.shape == (heads.query,), "the sinks do not fit the heads")
                self._windows[group] = max(self._windows[group], sliding_window or sys.maxsize)
                require(out.width == heads.query * heads.size, "attention's output does not fit the heads")
                require(sliding_window is None or sliding_window > 0, "a sliding window is empty")
                require(not (step.bidirectional and sliding_window), "a sliding window looks only backwards")
            case op.Normalise(x, weight, _, bias):
                require(weight.ndim == 1 and len(weight) <= x.width, "a norm is wider than its row")
                require(bias is None or bias.shape == weight.shape, "a bias does not fit its norm")
            case op.Rotate(x, rotations, count, first):
                fits = x.width % count == 0 <= first <= x.width // count - 2 * rotations.shape[2]
                require(fits and not self.picks, "the rotations do not fit the heads, or come after the pick")
                self.positions = min(self.positions, len(rotations))
            case op.StoreRow(x, offset):
                self._use_latent(offset, x.width)
            case op.ChooseKeys(queries, weights, (count, size, top_k), offset, out):
                self._use_latent(offset, size)
                widths = queries.width, weights.width, out.width
                require(widths == (count * size, count, top_k) and size % 2 == 0, "the buffers do not fit the indexer")
                require(out.dtype == torch.int32, "positions are int32")
                self._chosen_keys.add(out)
            case op.AttendLatent(queries, rotated, (count, rank, rest), offset, _, chosen, out):
                self._use_latent(offset, rank + rest)
                fits = queries.width == out.width == count * rank and rotated.width == count * rest
                require(fits and rank % 2 == rest % 2 == 0, "the buffers do not fit the latent heads")
                require(chosen is None or chosen in self._chosen_keys, "attention reads keys that nothing has chosen")

    @property
    def groups(self) -> int:
        return max((*self._layers, *self.state_widths), default=0) + 1

    def check(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> None:
        require(len(pools) == self.groups, "the program needs one pool for each of its cache groups")
        if adapter_pages := [page for span in spans for page in span.adapter]:
            self._check_adapters(adapter_pages, adapters)
            require(all(len(span.adapter) <= MOST_ADAPTER_PAGES for span in spans), "an adapter has too many pages")
        for own, start, _, outputs, tentative, *_ in spans:
            if not (0 <= outputs <= len(own) > 0 and 0 <= tentative <= len(own)):
                raise ValueError("a span needs tokens, and no more outputs or tentative tokens than tokens")
            if start < 0 or start + len(own) > self.positions:
                raise ValueError("a span is outside its page table or the model's positions")
        for group, kv in enumerate(pools):
            if group in self.state_widths:
                self._check_states(spans, group, kv)
            else:
                self._check_pool(spans, group, kv, page_size=pools[0].shape[-2])
        tokens = [token for span in spans for token in span.tokens]
        require(0 < len(tokens) <= self.max_rows, "a step has no rows, or more than the program was compiled for")
        require(min(tokens) >= 0 and max(tokens) < self._vocabulary, "a token is outside the vocabulary")

    def _check_adapters(self, pages: Sequence[int], pool: Tensor | None) -> None:
        if pool is None or not self._adapter_width:
            raise ValueError("a span has an adapter, and the program has no pool of them or no layer to adapt")
        fits = pool.ndim == 3 and pool.shape[1] == 1 and pool.shape[2] >= self._adapter_width
        require(fits and pool.dtype == self._dtype and pool.is_contiguous(), "the adapters are not this program's")
        require(min(pages) >= 0 and max(pages) < len(pool), "an adapter's page is outside the pool")

    def _check_states(self, spans: Sequence[Span], group: int, states: Tensor) -> None:
        fits = states.ndim == 3 and states.shape[1] == 1 and states.shape[2] >= self.state_widths[group]
        require(fits and states.dtype == torch.float32 and states.is_contiguous(), "the states are not this program's")
        tables = [PageList.of(span.tables[group]) for span in spans]
        require(all(len(table) == 1 and not table.first for table in tables), "a span has not exactly one state")
        require(all(0 <= table[0] < len(states) for table in tables), "a page is outside the pool")

    def _check_pool(self, spans: Sequence[Span], group: int, kv: Tensor, page_size: int) -> None:
        require(kv.dtype == self._dtype and kv.is_contiguous(), "the pool is not dense in the program's dtype")
        if self._latent_width:
            fits = kv.ndim == 3 and kv.shape[2] >= self._latent_width and not self._layers
        else:
            heads = self.group_heads.get(group, self.heads)
            fits = kv.shape[1] >= self._layers[group] and kv.shape[2:] == (2, heads.kv, page_size, heads.size)
        require(fits, "the pool's shape is not this program's")
        pages, window = len(kv), self._windows[group] or sys.maxsize
        for own, start, tables, *_ in spans:
            table = PageList.of(tables[group])
            is_late = table.first and table.first * page_size > start + 1 - window
            if is_late or start + len(own) > (table.first + len(table.numbers)) * page_size:
                raise ValueError("a span is outside its page table")
            if table.lowest < 0 or table.highest >= pages:
                raise ValueError("a page is outside the pool")

    def _check_weight(self, weight: Matrix, *shape: int) -> None:
        require(weight.shape == shape, f"a weight's shape is {tuple(weight.shape)}, where {shape} is needed")
        if isinstance(weight, Integers):
            groups, rotated = -(-weight.depth // GROUP), weight.balance is not None
            scales = (torch.bfloat16, groups) if rotated else (torch.float32, 1)
            fits = weight.scales.dtype == scales[0] and weight.scales.shape == (*shape[:-1], scales[1])
            require(fits and weight.numbers.shape[-1] == groups * GROUP, "a weight's scales do not fit its groups")
            require(weight.balance is None or weight.balance.shape == shape[-1:], "a balance does not fit its weight")
            return
        require(weight.dtype == self._dtype, f"a weight is {weight.dtype}, where {self._dtype} is needed")
        if isinstance(weight, Scaled):
            blocks = (-(-size // step) for size, step in zip(shape[-2:], weight.block, strict=True))
            require(weight.scales.shape == (*shape[:-2], *blocks), "a weight's scales do not fit its blocks")
            if (order := weight.order) is not None:
                fits = order.dtype == torch.int32 and order.shape == (*shape[:-2], shape[-1])
                require(fits and bool(((order >= 0) & (order < shape[-1])).all()), "an order does not fit its weight")

    def _check_gated(self, gate: Matrix, up: Matrix, *shape: int) -> None:
        self._check_weight(gate, *shape)
        self._check_weight(up, *shape)
        roundings = {(w.precision, id(w.balance)) if isinstance(w, Integers) else None for w in (gate, up)}
        require(len(roundings) == 1, "a gated product's two weights need their input rounded alike")

    def _admit_lora(self, updates: Sequence[op.Lora], depth: int, width: int, *, halves: bool) -> None:
        free = 0  # the first column that no earlier update has
        for flag, a, inputs, b, at in updates:
            end = 2 * width if halves and at >= width else width
            require(free == at < at + len(b) <= end, "an adapter's columns have a gap or an overlap, or are too many")
            fits = 0 <= inputs.start < inputs.stop <= depth and inputs.step == 1 and inputs.start % 2 == a % 2 == 0
            require(fits and min(flag, min(b), a) >= 0, "an adapter's inputs or vectors are outside their bounds")
            vectors = max(flag // LORA_RANK + 1, a + len(inputs), max(b) + 1)
            self._adapter_width = max(self._adapter_width, op.whole_blocks(vectors) * LORA_RANK)
            free = at + len(b)
        require(free in (0, width * (1 + halves)), "an adapter's updates leave out a product's last columns")

    def _admit_experts(self, step: op.Experts) -> None:
        routing, inner = step.routing, step.down.shape[2]
        own = routing.experts, len(step.ranks.part(inner))
        self._check_gated(step.gate, step.gate if step.up is None else step.up, *own, step.x.width)
        shapes = [own, own, (routing.experts, step.out.width)]
        require(
            not step.biases or [bias.shape for bias in step.biases] == shapes, "the experts' biases do not fit them"
        )
        require(step.scales is None or step.scales.shape == own[:1], "the experts' scales do not fit them")
        self._check_weight(step.down, routing.experts, step.out.width, inner)
        require(step.logits.width == routing.experts, "the router's logits do not fit the experts")
        require(step.bias is None or step.bias.shape == (routing.experts,), "the router's bias does not fit them")
        group, left_over = divmod(routing.experts, routing.groups)
        can_choose = 0 < routing.chosen <= group * routing.chosen_groups <= routing.experts
        require(can_choose and not left_over and (group > 1 or routing.groups == 1), f"{routing} is impossible")

    def _admit_store(self, step: op.StoreKv) -> None:
        qkv, rotations, heads, layer, norms, _, group, query_scales = step
        if heads.kv:
            self._use_kv(heads, group, layer)
        require(qkv.width == (heads.query + 2 * heads.kv) * heads.size, "the qkv buffer does not fit the heads")
        require(norms is None or norms.shape in [(2, heads.size), (3, heads.size)], "the heads' norms do not fit them")
        fits = rotations is None or (rotations.shape[1] == 2 and 2 * rotations.shape[2] <= heads.size)
        require(fits and not self.picks, "the rotations do not fit the heads, or come after the pick")
        self.positions = min(
            [self.positions, *(len(table) for table in (rotations, query_scales) if table is not None)]
        )

    def _use_kv(self, heads: Heads, group: int, layer: int) -> None:
        require(not self.picks, "KV is stored and read for every row, so before the pick")
        require(self.group_heads.setdefault(group, heads) == heads, "a cache group's layers must have the same heads")
        require(group not in self.state_widths, "a cache group holds KV or states, and not both")
        require(heads.size % 2 == heads.query % heads.kv == 0, f"{heads} cannot be rotated and grouped")
        self.heads, self._layers[group] = heads, max(self._layers[group], layer + 1)

    def _use_state(self, group: int, offset: int, width: int) -> None:
        require(not self.picks and offset >= 0, "a state takes in every row, so before the pick")
        require(group > 0 and group not in self._layers, "states need a cache group of their own, after the first")
        self.state_widths[group] = max(self.state_widths[group], offset + width)

    def _use_latent(self, offset: int, width: int) -> None:
        require(not self.picks and offset >= 0, "KV is stored and read for every row, so before the pick")
        self._latent_width = max(self._latent_width, offset + width)


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
