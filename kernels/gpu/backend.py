"""The Triton kernels behind the common interface."""

import functools
import gc
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
from torch import Tensor

from tenure.kernels import torch_logits
from tenure.kernels.bounds import Bounds, require
from tenure.kernels.gpu import attention, sampling
from tenure.kernels.gpu.batch import Batch
from tenure.kernels.gpu.memory import DeviceMemory
from tenure.kernels.gpu.translation import MOST_TENTATIVE, GpuTranslator, Launch, LaunchInputs
from tenure.kernels.interface import Buffer, Draw, KvLayout, Op, Span
from tenure.kernels.page_list import PageList

# Raise this with any change that could alter a bit of a GPU's results. Old canary baselines would raise false alarms.
ARITHMETIC_VERSION = 1

_MOST_PARTS = 8192  # a decode step with more splits than this runs as a prompt would, to the same bits
_SHORT_SPAN = 16  # tokens


class GpuKernels:
    instruction_set: str | None = None
    dtypes: Sequence[torch.dtype] = torch.bfloat16, torch.float16, torch.float32
    penalise = staticmethod(torch_logits.penalise)
    logprobs = staticmethod(torch_logits.logprobs)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreted"
        source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
        self.name = f"triton ({card})"
        self.build = f"triton-{triton.__version__}/{card}/{source.hexdigest()[:16]}"
        # Triton's compiler orders the sums inside a tile, and torch computes log-probabilities and penalties.
        self.arithmetic = f"gpu-{ARITHMETIC_VERSION}/{card}/triton-{triton.__version__}/torch-{torch.__version__}"

    def arrange_lora(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a, b

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "GpuProgram":
        return GpuProgram(self.device, ops, dtype, max_rows)

    def memory(self, pages: int, page_size: int, layout: KvLayout) -> DeviceMemory:
        return DeviceMemory(pages, page_size, layout, self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return sampling.sample(logits, draws)


class GpuProgram:
    def __init__(self, device: torch.device, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        self._bounds = bounds = Bounds(dtype, max_rows)
        self._translator = GpuTranslator(device, dtype, bounds)
        self._graphs: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}
        self._no_adapters = torch.empty(0, 1, 0, dtype=dtype, device=device)
        self._only = functools.cache(lambda page: PageList([page]))
        self._launches: list[tuple[Launch, bool]] = []  # each with whether it comes after the pick
        for op in ops:
            bounds.admit(op)
            self._launches.append((self._translator.translate(op), bounds.picks))
            self._result = self.memory_of(op.out)
        self._batch, heads = Batch(max_rows, bounds.positions, device, bounds.groups), bounds.group_heads
        self._tile_tokens = [attention.tile_tokens(heads[n], dtype) if n in heads else 1 for n in range(bounds.groups)]
        parts = min(_MOST_PARTS, max_rows * self._batch.max_splits)
        self._parts = torch.empty(parts, max(map(attention.part_width, heads.values()), default=0), device=device)

    def memory_of(self, buffer: Buffer) -> Tensor:
        return self._translator.memory_of(buffer)

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor], adapters: Tensor | None = None) -> Tensor:
        if adapters is None or not any(span.adapter for span in spans):
            adapters = self._no_adapters
        # Each pool's last page is scratch, for padding rows.
        self._bounds.check(spans, [kv[:-1] for kv in pools], adapters[:-1])
        batch, has_states, rows = self._batch, bool(self._translator.settling), sum(len(span.tokens) for span in spans)
        if has_states:
            require(sum(span.tentative for span in spans) <= MOST_TENTATIVE, "a step has too many tentative tokens")
        wanted = sum(span.outputs for span in spans) if self._bounds.picks else rows
        row_spans = self._translator.row_spans  # an encoder has them, and it never decodes
        if decoding := not row_spans and all(len(span.tokens) == span.outputs <= _SHORT_SPAN for span in spans):
            # A row stores its KV before any row attends, so a drafted token can be a tile of attention by itself, as in
            # any captured decode step. Its span stays whole, since a state takes in its tokens in order.
            padding, size = Span([0], 0, [self._only(len(kv) - 1) for kv in pools], 1), self._graph_size(rows)
            self._load([*spans, *[padding] * (size - rows)], [1] * len(pools), size)
        else:
            self._load(spans, self._tile_tokens)
        if row_spans:
            row_spans.load(spans)

        spread = decoding and (batch.part_count <= len(self._parts) or not self._bounds.group_heads)
        step = LaunchInputs(pools, batch, self._parts if spread else None, adapters)
        most_pages = self._load_adapters(spans, adapters, least_tiles=batch.rows if spread else 0)

        def launch_all() -> None:
            for launch, picked in self._launches:
                if count := batch.pick_count if picked else batch.rows:
                    launch(count, step)

        kind = "drafts" if has_states and batch.tentative_count else "decode"
        self._launch(launch_all, [*pools, adapters], (kind, batch.rows, most_pages) if spread else None)
        return self._result[:wanted]

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        if not (self._translator.settling and any(kept)):
            return
        rests = [span.rest(count) for span, count in zip(spans, kept, strict=True) if span.tentative]
        self._bounds.check(rests, [kv[:-1] for kv in pools])
        self._load(rests, self._tile_tokens, size := self._graph_size(len(rests)))
        step = LaunchInputs(pools, self._batch, None, self._no_adapters)

        def launch_all() -> None:
            for launch in self._translator.settling:
                launch(size, step)

        self._launch(launch_all, pools, ("settle", size))

    def _graph_size(self, count: int) -> int:
        """Steps are rounded up to a few sizes, so that there are few graphs."""
        size = triton.next_power_of_2(count) if count <= 32 else triton.cdiv(count, 32) * 32
        return min(int(size), self._bounds.max_rows)

    def _load(self, spans: Sequence[Span], tile_tokens: Sequence[int], span_count: int = 0) -> None:
        pages = self._batch.pages
        self._batch.load(spans, tile_tokens, span_count)
        if self._batch.pages is not pages:
            self._graphs.clear()

    def _load_adapters(self, spans: Sequence[Span], pool: Tensor, *, least_tiles: int) -> int:
        """Returns the most pages that a tile may have. A graph has a tile for each row, and some stay empty."""
        tiles, picked_tiles = self._translator.tiles, self._translator.picked_tiles
        if pool is self._no_adapters:
            tiles.clear()
            picked_tiles.clear()
        else:
            adapters = [span.adapter for span in spans]
            tiles.load(adapters, [len(span.tokens) for span in spans], least_tiles)
            picked_tiles.load(adapters, [span.outputs for span in spans], least_tiles)
        return tiles.most_pages

    def _launch(self, launch_all: Callable[[], None], pools: Sequence[Tensor], form: tuple[object, ...] | None) -> None:
        """Steps of one `form` must make the very same launches, which are then replayed from a graph."""
        with _collector_paused():
            if form and pools[0].is_cuda:
                self._replay(launch_all, (*form, *((kv.data_ptr(), kv.shape) for kv in pools)))
            else:
                launch_all()

    def _replay(self, launch_all: Callable[[], None], key: tuple[object, ...]) -> None:
        if graph := self._graphs.get(key):
            graph.replay()
            return
        launch_all()  # this is the step, and it compiles whatever the capture will need
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch_all()  # a capture runs nothing, so no state takes in a token twice
            finally:
                graph.capture_end()
        self._graphs[key] = graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could free a tensor or a graph, which would spoil a capture. Between launches it would also leave
    the device idle. One that falls due now runs afterwards, while the device works.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
