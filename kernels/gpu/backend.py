"""The Triton kernels behind the common interface."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
import triton
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tenure.kernels.bounds import Bounds, Unsupported
from tenure.kernels.gpu import attention, product, rowwise, sampling
from tenure.kernels.gpu.batch import QUERY_ROWS, Batch
from tenure.kernels.gpu.memory import DeviceMemory
from tenure.kernels.interface import (
    Attend,
    Buffer,
    Draw,
    Embed,
    GatedProduct,
    KvLayout,
    Op,
    Pick,
    Product,
    RmsNorm,
    Span,
    StoreKv,
)

_MOST_PARTS = 8192  # a decode step with more splits than this runs as a prompt would, to the same bits
_FIRST_PAGES = 1 << 16

Launch = Callable[[int, Tensor, bool], None]  # rows, the pool, and whether attention is spread over splits


class GpuKernels:
    dtypes = torch.bfloat16, torch.float16, torch.float32

    def __init__(self, device: torch.device) -> None:
        self.device = device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreted"
        source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
        self.name = f"triton ({card})"
        self.build = f"triton-{triton.__version__}/{card}/{source.hexdigest()[:16]}"

    def compile(self, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> "GpuProgram":
        return GpuProgram(self.device, ops, dtype, max_rows)

    def memory(self, pages: int, page_size: int, layout: KvLayout) -> DeviceMemory:
        return DeviceMemory(pages, page_size, layout, self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int | None]:
        return sampling.sample(logits, draws)


class GpuProgram:
    def __init__(self, device: torch.device, ops: Iterable[Op], dtype: torch.dtype, max_rows: int) -> None:
        self._device = device
        self._bounds = bounds = Bounds(dtype, max_rows)
        self._placed = WeakIdKeyDictionary()
        self._buffers: dict[Buffer, Tensor] = {}
        self._graphs: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}
        self._launches: list[tuple[Launch, bool]] = []  # each with whether it comes after the pick
        for op in ops:
            bounds.admit(op)
            self._launches.append((self._translate(op), bounds.picks))
        heads = bounds.heads
        self._batch = Batch(max_rows, _FIRST_PAGES, bounds.positions, device)
        self._tile_tokens = QUERY_ROWS * heads.kv // heads.query
        parts = min(_MOST_PARTS, max_rows * self._batch.max_splits)
        self._parts = torch.empty(parts, heads.query, attention.part_width(heads), device=device)

    def run(self, spans: Sequence[Span], kv: Tensor) -> Tensor:
        scratch = len(kv) - 1
        self._bounds.check(spans, kv[:scratch])
        wanted = sum(span.outputs if self._bounds.picks else len(span.tokens) for span in spans)
        if decoding := all(len(span.tokens) == span.outputs == 1 for span in spans):
            rows = min(_graph_rows(len(spans)), self._bounds.max_rows)
            spans = [*spans, *[Span([0], 0, [scratch], 1)] * (rows - len(spans))]
        if (pages := sum(len(span.pages) for span in spans)) > self._batch.max_pages:
            self._graphs.clear()
            self._batch = Batch(self._bounds.max_rows, 2 * pages, self._bounds.positions, self._device)
        self._batch.load(spans, self._tile_tokens)

        spread = decoding and self._batch.part_count <= len(self._parts)
        if spread and kv.is_cuda:
            self._replay(kv)
        else:
            self._launch(kv, spread)
        return self._result[:wanted]

    def _replay(self, kv: Tensor) -> None:
        key = self._batch.rows, kv.data_ptr(), kv.shape
        if graph := self._graphs.get(key):
            graph.replay()
            return
        self._launch(kv, True)  # this is the step, and it compiles whatever the capture will need
        torch.cuda.current_stream().synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch(kv, True)
            finally:
                graph.capture_end()
        self._graphs[key] = graph

    def _launch(self, kv: Tensor, spread: bool) -> None:
        for launch, picked in self._launches:
            if rows := self._batch.pick_count if picked else self._batch.rows:
                launch(rows, kv, spread)

    def _translate(self, op: Op) -> Launch:
        out = self._result = self._buffer(op.qkv if isinstance(op, StoreKv) else op.out)
        match op:
            case Embed():
                table = self._place(op.table)
                return lambda n, *_: rowwise.take_rows(table, self._batch.tokens, out[:n])
            case Pick():
                x = self._buffer(op.x)
                return lambda n, *_: rowwise.take_rows(x, self._batch.picks, out[:n])
            case RmsNorm():
                x, weight, epsilon = self._buffer(op.x), self._place(op.weight.float()), op.epsilon
                return lambda n, *_: rowwise.rms_norm(x[:n], weight, epsilon, out[:n])
            case Product():
                x, weight, add = self._buffer(op.x), self._place(op.weight), op.add
                bias = None if op.bias is None else self._place(op.bias.float())
                return lambda n, *_: product.multiply(x[:n], weight, out[:n], add=add, bias=bias)
            case GatedProduct():
                x, gate, up = self._buffer(op.x), self._place(op.gate), self._place(op.up)
                return lambda n, *_: product.multiply(x[:n], gate, out[:n], up=up)
            case StoreKv(_, _, heads, layer, _, epsilon):
                turns, norms = self._place(op.rotations), None if op.norms is None else self._place(op.norms.float())
                return lambda n, kv, _: rowwise.store_kv(
                    out[:n], turns, norms, epsilon, heads, kv[:, layer], self._batch
                )
            case Attend(_, heads, layer):
                if heads.size > attention.MAX_HEAD_SIZE or heads.query // heads.kv > QUERY_ROWS:
                    raise Unsupported(
                        f"The Triton kernels take heads of up to {attention.MAX_HEAD_SIZE} numbers and {QUERY_ROWS} "
                        f"query heads to a KV head, and this model has {heads.size} and {heads.query // heads.kv}."
                    )
                qkv = self._buffer(op.qkv)
                return lambda n, kv, spread: attention.attend(
                    qkv, heads, kv[:, layer], self._batch, out, self._parts if spread else None
                )

    def _place(self, values: Tensor) -> Tensor:
        """Once only, so that tied embeddings and the rotations are shared."""
        if values not in self._placed:
            self._placed[values] = values.to(self._device).contiguous()
        placed: Tensor = self._placed[values]
        return placed

    def _buffer(self, buffer: Buffer) -> Tensor:
        """Every row is aligned alike, since alignment decides the order in which torch sums one."""
        if buffer not in self._buffers:
            shape = self._bounds.max_rows, triton.cdiv(buffer.width, 64) * 64
            self._buffers[buffer] = torch.zeros(shape, dtype=buffer.dtype, device=self._device)[:, : buffer.width]
        return self._buffers[buffer]


def _graph_rows(rows: int) -> int:
    return int(triton.next_power_of_2(rows) if rows <= 32 else triton.cdiv(rows, 32) * 32)
