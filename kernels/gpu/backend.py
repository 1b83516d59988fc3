"""The Triton kernels behind the common interface."""

import functools
import gc
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
from torch import Tensor

from tenure.kernels import torch_logits
from tenure.kernels.bounds import Bounds
from tenure.kernels.gpu import attention, sampling
from tenure.kernels.gpu.batch import QUERY_ROWS, Batch
from tenure.kernels.gpu.memory import DeviceMemory
from tenure.kernels.gpu.translation import GpuTranslator, Launch, LaunchInputs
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

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "GpuProgram":
        return GpuProgram(self.device, ops, dtype, max_rows)

    def memory(self, pages: int, page_size: int, layout: KvLayout) -> DeviceMemory:
        return DeviceMemory(pages, page_size, layout, self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return sampling.sample(logits, draws)


class GpuProgram:
    def __init__(self, device: torch.device, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        self._bounds = bounds = Bounds(dtype, max_rows)
        self._translator = GpuTranslator(device, bounds)
        self._graphs: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}
        self._only = functools.cache(lambda page: PageList([page]))
        self._launches: list[tuple[Launch, bool]] = []  # each with whether it comes after the pick
        for op in ops:
            bounds.admit(op)
            self._launches.append((self._translator.translate(op), bounds.picks))
            self._result = self.memory_of(op.out)
        heads = bounds.heads
        self._batch = Batch(max_rows, bounds.positions, device, bounds.groups)
        self._tile_tokens = QUERY_ROWS * heads.kv // heads.query if heads.query else 1
        parts = min(_MOST_PARTS, max_rows * self._batch.max_splits)
        self._parts = torch.empty(parts, heads.query, attention.part_width(heads), device=device)

    def memory_of(self, buffer: Buffer) -> Tensor:
        return self._translator.memory_of(buffer)

    def run(self, spans: Sequence[Span], pools: Sequence[Tensor]) -> Tensor:
        self._bounds.check(spans, [kv[:-1] for kv in pools])  # each pool's last page is scratch, for padding rows
        wanted = sum(span.outputs if self._bounds.picks else len(span.tokens) for span in spans)
        if decoding := all(len(span.tokens) == span.outputs <= _SHORT_SPAN for span in spans):
            # A row stores its KV before any row attends, so drafted tokens can be rows of a captured decode step.
            if wanted > len(spans):
                spans = [Span([token], s.start + i, s.tables, 1) for s in spans for i, token in enumerate(s.tokens)]
            rows = min(_graph_rows(len(spans)), self._bounds.max_rows)
            padding = Span([0], 0, [self._only(len(kv) - 1) for kv in pools], 1)
            spans = [*spans, *[padding] * (rows - len(spans))]
        pages = self._batch.pages
        self._batch.load(spans, self._tile_tokens)
        if self._batch.pages is not pages:
            self._graphs.clear()

        spread = decoding and (self._batch.part_count <= len(self._parts) or not self._bounds.heads.query)
        with _collector_paused():
            if spread and pools[0].is_cuda:
                self._replay(pools)
            else:
                self._launch(pools, spread)
        return self._result[:wanted]

    def settle(self, spans: Sequence[Span], kept: Sequence[int], pools: Sequence[Tensor]) -> None:
        """No program has a state."""

    def _replay(self, pools: Sequence[Tensor]) -> None:
        key = self._batch.rows, *((kv.data_ptr(), kv.shape) for kv in pools)
        if graph := self._graphs.get(key):
            graph.replay()
            return
        self._launch(pools, True)  # this is the step, and it compiles whatever the capture will need
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(pools, True)
            finally:
                graph.capture_end()
        self._graphs[key] = graph

    def _launch(self, pools: Sequence[Tensor], spread: bool) -> None:
        step = LaunchInputs(pools, self._batch, self._parts if spread else None)
        for launch, picked in self._launches:
            if rows := self._batch.pick_count if picked else self._batch.rows:
                launch(rows, step)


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


def _graph_rows(rows: int) -> int:
    return int(triton.next_power_of_2(rows) if rows <= 32 else triton.cdiv(rows, 32) * 32)
