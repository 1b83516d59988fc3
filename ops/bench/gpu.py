"""Each Triton kernel beside torch's own, and beside the card's measured limits. It needs only torch and Triton."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import triton.testing
from torch import Tensor
from torch.nn import functional

from tenure.engine.models.architecture import Architecture
from tenure.engine.models.decoder import kv_layouts
from tenure.engine.models.parts.attention import Attention
from tenure.engine.models.parts.feed_forward import Dense
from tenure.engine.models.parts.recurrent import DeltaRule
from tenure.engine.models.rope import Rope
from tenure.kernels.bounds import Unsupported
from tenure.kernels.choice import choose_kernels
from tenure.kernels.gpu import attention, product, recurrent, rowwise
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.interface import Draw, Kernels, KvLayout, Pages, Span
from tenure.kernels.loading import rotations
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import SILU, Heads, Recurrence
from tenure.ops.bench.figure import Figure
from tenure.ops.bench.random_models import SHAPES, random_program

_DTYPE = torch.bfloat16
_PAGE_SIZE = 32
_LARGEST_HEADS = Heads(32, 4, 512)
_MAMBA = Recurrence(128, 8, 128, 64, delta_rule=False)

Work = Callable[[], object]


@dataclass
class Bench:
    kernels: Kernels
    seconds: Callable[[Work], float]
    prompt: int = 2048  # tokens in a prefill step, and in each decoding row's past
    batch: int = 64
    limit_side: int = 8192

    def random(self, *shape: int, dtype: torch.dtype = _DTYPE) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.kernels.device)

    @functools.cached_property
    def bandwidth(self) -> float:
        """Bytes read and written a second, by a large copy."""
        source = self.random(8 * self.limit_side**2)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @functools.cached_property
    def arithmetic(self) -> float:
        square = self.random(self.limit_side, self.limit_side)
        return 2 * self.limit_side**3 / self.seconds(lambda: square @ square.T)

    def figures(self, shape: Architecture, targets: bool) -> Iterator[Figure]:
        parts = [self._products(shape), self._steps(shape)]
        if attentions := shape.each(Attention):
            heads = attentions[0].heads
            parts[1:1] = self.attention(heads), self._small_kernels(shape, heads)
        if scanners := shape.each(DeltaRule):
            state = kv_layouts(shape, _DTYPE)[-1]
            parts[-1:-1] = self.recurrence(scanners[0].shape), self._moves("state", self.kernels.memory(1, 1, state))
        yield from (figure if targets else figure._replace(at_least=None) for part in parts for figure in part)

    def _race(
        self,
        name: str,
        ours: Work,
        torchs: Work | None,
        moved: float,
        flops: float = 0,
        *,
        of_torch: float | None = None,
        of_limit: float | None = None,
    ) -> Iterator[Figure]:
        taken, least = self.seconds(ours), max(moved / self.bandwidth, flops / self.arithmetic)
        yield Figure(name, 1e6 * taken, "us")
        if torchs:
            yield Figure("  of torch's speed", 100 * self.seconds(torchs) / taken, "%", of_torch)
        yield Figure("  of the card's limit", 100 * least / taken, "%", of_limit)

    def _products(self, shape: Architecture) -> Iterator[Figure]:
        size = shape.each(Dense)[0].inner
        down, gate, up = self.random(shape.width, size), *self.random(2, size, shape.width)
        for rows in (1, self.batch, self.prompt):
            x, inner = self.random(rows, shape.width), self.random(rows, size)
            out, flops = self.random(rows, shape.width, dtype=torch.float32), 2 * rows * down.numel()
            ours = functools.partial(product.multiply, inner, down, out)
            torchs = functools.partial(functional.linear, inner, down)
            yield from self._race(f"product, {rows} rows", ours, torchs, down.nbytes, flops, of_torch=80)

            def gated(x: Tensor = x) -> object:
                return functional.silu(x @ gate.T) * (x @ up.T)

            ours = functools.partial(product.multiply, x, gate, inner, activation=SILU, up=up)
            yield from self._race(f"gated product, {rows} rows", ours, gated, 2 * gate.nbytes, 2 * flops, of_torch=80)

    def attention(self, heads: Heads) -> Iterator[Figure]:
        memory, spans = self._decoding(KvLayout((1, 2, heads.kv), heads.size, _DTYPE), self.batch)
        for name, step in (("decode", spans), ("prefill", [spans[0]._replace(tokens=[0] * self.prompt, start=0)])):
            batch = self._batch(step, attention.tile_tokens(heads, _DTYPE))
            qkv = self.random(batch.rows, (heads.query + 2 * heads.kv) * heads.size, dtype=torch.float32)
            out, decoding = self.random(batch.rows, heads.query * heads.size), name == "decode"
            parts = qkv.new_empty(batch.part_count, attention.part_width(heads)) if decoding else None
            queries = self.random(len(step), heads.query, len(step[0].tokens), heads.size)
            keys, values = self.random(2, len(step), heads.kv, self.prompt, heads.size)
            dense = functional.scaled_dot_product_attention
            yield from self._race(
                f"{name} attention, {len(step)} x {self.prompt} tokens",
                functools.partial(
                    attention.attend, qkv, heads, heads.size**-0.5, None, memory.kv[:, 0], batch, out, parts
                ),
                functools.partial(dense, queries, keys, values, is_causal=not decoding, enable_gqa=True),
                2 * keys.nbytes,
                (4 if decoding else 2) * queries.numel() * self.prompt,
                of_torch=None if decoding else 80,
                of_limit=80 if decoding else None,
            )

    def recurrence(self, shape: Recurrence) -> Iterator[Figure]:
        wide, values = torch.float32, shape.heads * shape.value_size
        width = 2 * shape.key_heads * shape.key_size + values
        weight, constants = self.random(4, width, dtype=wide), self.random(3, shape.heads, dtype=wide).abs()
        states = self.random(self.batch, shape.state_width + 3 * width, dtype=wide)
        for spans, tokens in ((1, 1), (self.batch, 1), (1, self.prompt)):
            batch, size = self._batch([Span([0] * tokens, 0, [[n]], 1) for n in range(spans)], 1), f"{spans} x {tokens}"
            x, convolved = self.random(2, batch.rows, width, dtype=wide)
            gates, out = (self.random(batch.rows, n, dtype=wide) for n in (2 * shape.heads, values))
            tails = states[:, shape.state_width :]
            convolve = functools.partial(recurrent.convolve, weight, None, SILU, x, tails, batch, 0, convolved)
            yield from self._race(f"convolution, {size} tokens", convolve, None, 2 * (x.nbytes + tails[:spans].nbytes))
            scan = functools.partial(
                recurrent.scan, shape, constants, 1, (0, math.inf), x, gates, states, batch, 0, out
            )
            moved = x.nbytes + out.nbytes + 2 * spans * shape.state_width * wide.itemsize
            yield from self._race(f"scan, {size} tokens", scan, None, moved)

    def _moves(self, name: str, memory: Pages) -> Iterator[Figure]:
        page, slots = memory.kv[0], memory.page_size
        payload, copy = memory.gather(0, slots), page.clone()
        yield from self._race(f"{name} gather", lambda: memory.gather(0, slots), page.clone, 2 * page.nbytes)
        scatters = lambda: memory.scatter(0, slots, payload), lambda: page.copy_(copy)
        yield from self._race(f"{name} scatter", *scatters, 2 * page.nbytes)
        yield from self._race(f"{name} scrub", lambda: memory.zero(0), page.zero_, page.nbytes)
        if not isinstance(payload, bytes):
            yield from self._race(f"{name} checksum", payload.crc32c, None, page.nbytes)

    def _small_kernels(self, shape: Architecture, heads: Heads) -> Iterator[Figure]:
        width, rows, wide = shape.width, self.prompt, torch.float32
        x, weight, out = self.random(rows, width, dtype=wide), self.random(width, dtype=wide), self.random(rows, width)
        norms = (
            lambda: rowwise.normalise(x, weight, 1e-6, out),
            lambda: functional.rms_norm(x, [width], weight).to(_DTYPE),
        )
        yield from self._race(f"RMS norm, {rows} rows", *norms, x.nbytes + out.nbytes)
        times = torch.rand_like(x)
        gates = lambda: rowwise.activate(x, out, SILU, times), lambda: (functional.silu(x) * times).to(_DTYPE)
        yield from self._race(f"gate, {rows} rows", *gates, 2 * x.nbytes + out.nbytes)

        memory, [span] = self._decoding(kv_layouts(shape, _DTYPE)[0], 1)
        batch = self._batch([span._replace(tokens=[0] * rows, start=0)], 1)
        qkv = self.random(rows, (heads.query + 2 * heads.kv) * heads.size, dtype=wide)
        turns = rotations(Rope(heads.size).frequencies, rows, 1).to(qkv.device)
        store = functools.partial(rowwise.store_kv, qkv, turns, None, 0, heads, memory.kv[:, 0], batch)
        yield from self._race(f"rotation and KV write, {rows} rows", store, None, 2 * qkv.nbytes)

        yield from self._moves("page", memory)

        logits, draws = self.random(self.batch, shape.vocabulary, dtype=wide), [Draw(0.7, 0, 0.9, 0, 0.5)] * self.batch
        samplers = lambda: self.kernels.sample(logits, draws), lambda: logits.softmax(1).sort(1).values.cumsum(1)
        yield from self._race(f"top-p sampling, {self.batch} rows", *samplers, logits.nbytes)

    def _steps(self, shape: Architecture) -> Iterator[Figure]:
        program = random_program(shape, self.kernels, _DTYPE, max(self.prompt, self.batch))
        layout, *state_layouts = kv_layouts(shape, _DTYPE)
        read = shape.active_weights + shape.vocabulary * shape.width
        least_bytes = shape.step_bytes(_DTYPE.itemsize)
        memory, spans = self._decoding(layout, self.batch)
        pools = [memory.kv, *(self.kernels.memory(self.batch, 1, own).kv for own in state_layouts)]
        spans = [span._replace(tables=[*span.tables, PageList([n])]) for n, span in enumerate(spans)]
        sequence_bytes = self.prompt * layout.token_bytes + 2 * sum(own.token_bytes for own in state_layouts)
        for rows in (1, self.batch):

            def step(rows: int = rows) -> None:
                self.kernels.sample(program.run(spans[:rows], pools), [Draw(0, 0, 1, 0, 0)] * rows)

            moved = least_bytes + rows * sequence_bytes
            yield from self._race(f"decode step, {rows} rows", step, None, moved, 2 * rows * read, of_limit=70)
        prefill = functools.partial(program.run, [spans[0]._replace(tokens=[0] * self.prompt, start=0)], pools)
        flops = 2 * self.prompt * shape.active_weights
        yield from self._race(f"prefill step, {self.prompt} tokens", prefill, None, 0, flops)

    def _decoding(self, layout: KvLayout, rows: int) -> tuple[Pages, list[Span]]:
        """Each row's pages are scattered through the pool."""
        pages = -(-self.prompt // _PAGE_SIZE)
        memory = self.kernels.memory(rows * pages, _PAGE_SIZE, layout)
        memory.kv.normal_()
        tables = torch.randperm(rows * pages).view(rows, -1).tolist()
        return memory, [Span([0], self.prompt - 1, [PageList(table)], 1) for table in tables]

    def _batch(self, spans: list[Span], tile_tokens: int) -> Batch:
        batch = Batch(max(self.prompt, self.batch), self.prompt, self.kernels.device)
        batch.load(spans, [tile_tokens])
        return batch


def main() -> None:
    try:
        kernels = choose_kernels("cuda", "triton", 1)
    except Unsupported as error:
        sys.exit(f"The benchmarks need a GPU. {error}")
    bench = Bench(kernels, lambda work: triton.testing.do_bench(work, return_mode="median") / 1000)
    print(kernels.name, Figure("copy bandwidth", bench.bandwidth / 1e9, "GB/s"), sep="\n")
    print(Figure("bfloat16 products", bench.arithmetic / 1e12, "TFLOP/s"))
    print("\nAttention with heads of 512, and Mamba-2.")
    for figure in (*bench.attention(_LARGEST_HEADS), *bench.recurrence(_MAMBA)):
        print(figure._replace(at_least=None))
    for name, shape in SHAPES.items():
        print(f"\nIn the shape of {name}. Torch's attention has its keys in one piece, not in pages.")
        try:
            for figure in bench.figures(shape, targets="8B" in name):
                print(figure, flush=True)
        except torch.OutOfMemoryError:
            print("The rest does not fit this card.")


if __name__ == "__main__":
    main()
