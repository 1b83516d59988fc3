"""The test that a back end takes before it may serve. It has the model's own operations, dtype and page size."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from tenure.kernels.bounds import Unsupported
from tenure.kernels.interface import Draw, Kernels, KvLayout, Op, Pages, Program, Span
from tenure.kernels.quantising import with_integers
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import Precision, Storage
from tenure.kernels.trial_model import PAST, TOKENS, TrialModel

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # the results' spread is about 1
_INTEGER_TOLERANCE = 0.1  # more, since a last bit can decide which integer an activation is rounded to
_SMALL_UPDATE = 2**-10  # every number in the rehearsal's adapter


def try_kernels(
    kernels: Kernels,
    model: TrialModel,
    page_size: int,
    quantize: Precision | None = None,
    storage: Storage | None = None,
) -> None:
    """Raises unless they agree with the reference, keep G8, and move, scrub and sample as they should."""
    ops, tokens = list(with_integers(model.forward(), quantize, storage)), list(range(TOKENS))
    pasts = list(map(model.random_kv, model.kv_layouts))
    ours, reference = (_Runner(owner, model, ops, pasts, page_size) for owner in (kernels, ReferenceKernels()))

    # A step that wants all of its logits is decoding, so this one leaves out the first token's.
    together, expected = (runner.run(tokens, PAST, TOKENS - 1) for runner in (ours, reference))
    loose = _TOLERANCE[model.dtype] + _INTEGER_TOLERANCE * bool(quantize or (storage and storage.integer_products))
    checks = [(one.operation, loose if one.is_rounded else _TOLERANCE[torch.float32]) for one in model.outcomes]
    for (name, tolerance), got, wanted in zip([*checks, ("Pick", loose)], together, expected, strict=True):
        _demand(kernels, torch.allclose(got, wanted, tolerance / 4, tolerance), f"differ from the reference in {name}")
    for own, other in zip(ours.kv, reference.kv, strict=True):
        is_close = torch.allclose(own.kv[: own.pages].cpu(), other.kv, 0, _TOLERANCE[model.dtype], equal_nan=True)
        _demand(kernels, is_close, "differ from the reference in the KV that they store")

    if not model.is_bidirectional:  # an encoder never decodes, and takes no adapters
        _try_decoding(kernels, ours, together)
    if not model.is_bidirectional and model.adapted:
        _try_adapter(kernels, model, ours, ops, loose)

    logits = torch.randn(5, 112, generator=torch.Generator().manual_seed(0))
    draws = [Draw(n / 2, 9 * (n % 2), 1 - n / 10, n / 50, 0.4) for n in range(len(logits))]
    chosen = kernels.sample(logits.to(kernels.device), draws)
    _demand(kernels, chosen == ReferenceKernels().sample(logits, draws), "sample other tokens than the reference")

    if not isinstance(payload := ours.kv[0].gather(ours.tables[0][0], 1), bytes):
        _demand(kernels, payload.crc32c() == _crc32c(bytes(payload)), "get a checksum wrong")
    for memory, table in zip([*ours.kv, *ours.states], ours.tables, strict=True):
        _try_moving(kernels, memory, source=table[0], target=memory.pages - 1)


def _try_decoding(kernels: Kernels, ours: "_Runner", together: Sequence[Tensor]) -> None:
    ours.restart()
    drafted = ours.run([0, 1, 0], PAST, 3, rejected=1)
    steps = [[rows[1:2] for rows in drafted], *(ours.run([token], PAST + token, 1) for token in range(2, TOKENS))]
    is_same = all(map(torch.equal, map(torch.cat, zip(*steps, strict=True)), together))
    _demand(kernels, is_same, "give a token other bits when decoding than in a prompt")


def _try_adapter(kernels: Kernels, model: TrialModel, ours: "_Runner", ops: Sequence[Op], tolerance: float) -> None:
    """The reference is slow, so it repeats only the operations that the adapter changes."""
    reference, changed = ReferenceKernels(), {step.out for step in model.adapted}
    program = reference.compile([step for step in ops if step.out in changed], model.dtype, TOKENS)
    expected = {one: program.memory_of(one.buffer)[1:] for one in model.outcomes if one.buffer in changed}
    span = Span(range(TOKENS), 0, [], TOKENS, adapter=model.adapter.pages)
    program.run([span], [torch.empty(0)], model.adapter.pool(reference, model.dtype))

    ours.restart()
    ours.adapter, ours.adapters = model.adapter.pages, model.adapter.pool(kernels, model.dtype)
    together = ours.run(list(range(TOKENS)), PAST, TOKENS - 1)
    for one, got in zip(model.outcomes, together, strict=False):
        is_close = one not in expected or torch.allclose(got, expected[one], tolerance / 4, tolerance)
        _demand(kernels, is_close, f"differ from the reference in an adapter's update to {one.operation}")
    _try_decoding(kernels, ours, together)


class _Runner:
    """The trial model on one back end, with one sequence. Whatever that has not written is NaN."""

    def __init__(
        self, kernels: Kernels, model: TrialModel, ops: Sequence[Op], pasts: Sequence[Tensor], page_size: int
    ) -> None:
        count = -(-(PAST + TOKENS) // page_size)
        self.kv = [kernels.memory(count + 1, page_size, layout) for layout in model.kv_layouts]
        self.states = [kernels.memory(3, 1, layout) for layout in model.state_layouts]
        self.tables = [random.Random(n).sample(range(count), count) for n in range(len(self.kv))]
        self.tables += [[1]] * len(self.states)
        self.adapter: Sequence[int] = ()
        self.adapters: Tensor | None = None
        self._pasts = pasts
        self._program = kernels.compile(ops, model.dtype, TOKENS)
        self._outcomes = [self._program.memory_of(one.buffer)[:, : one.width] for one in model.outcomes]
        self.restart()

    def restart(self) -> None:
        positions = torch.arange(PAST)
        for memory, table, past in zip(self.kv, self.tables, self._pasts, strict=False):
            filled = torch.full(memory.kv.shape, torch.nan, dtype=past.dtype)
            filled[torch.tensor(table)[positions // memory.page_size], ..., positions % memory.page_size, :] = past
            memory.kv.copy_(filled)
        for memory in self.states:
            memory.kv[: memory.pages] = torch.nan
            memory.kv[1] = 0

    def run(self, tokens: Sequence[int], start: int, outputs: int, rejected: int = 0) -> list[Tensor]:
        """Each outcome of the last few tokens, and the program's result. One draft stands before any `rejected`."""
        span = Span(tokens, start, self.tables, outputs, tentative=rejected and rejected + 1, second_text=PAST + 2)
        pools = [memory.kv for memory in (*self.kv, *self.states)]
        result = self._program.run([span._replace(adapter=self.adapter)], pools, self.adapters)
        outcomes = [rows[len(tokens) - outputs : len(tokens)] for rows in self._outcomes]
        copies = [rows.to("cpu", copy=True) for rows in (*outcomes, result)]
        if rejected:
            self._program.settle([span], [1], pools)
        return copies


def _try_moving(kernels: Kernels, memory: Pages, *, source: int, target: int) -> None:
    original = memory.kv[source, ..., :1, :].to("cpu", copy=True)
    payload = memory.gather(source, 1)
    memory.zero(source)
    memory.scatter(target, 1, payload)
    _demand(kernels, torch.equal(memory.kv[target, ..., :1, :].cpu(), original), "do not copy a page faithfully")
    _demand(kernels, not memory.kv[source].any(), "do not scrub a page")


def rehearse(
    kernels: Kernels,
    program: Program,
    layouts: Sequence[KvLayout],
    page_size: int,
    max_rows: int,
    adapter_page: KvLayout | None = None,
) -> None:
    """Runs the real model at every size of step, on pools of its own.

    All is then compiled and allocated, so the memory that is left is really free. And since a GPU's
    tiles depend on a step's size, this is where they must show that its bits do not.
    """
    pages = -(-max_rows // page_size)
    # A latent vector has no planes either, but its group is the first.
    of_kv = [layout for group, layout in enumerate(layouts) if layout.planes or not group]
    kv = [kernels.memory(pages + 1, page_size, layout).kv for layout in of_kv]
    states = [kernels.memory(2, 1, layout).kv for layout in layouts[len(of_kv) :]]

    adapters = kernels.memory(1, 1, adapter_page).kv.fill_(_SMALL_UPDATE) if adapter_page else None

    def probe_among(rows: int, *, own: Sequence[int] = (), theirs: Sequence[int] = ()) -> Tensor:
        """`own` and `theirs` are the pages of the probe's adapter, and of the other rows'."""
        for pool in states:
            pool.zero_()
        probe = Span([1], 0, [[pages]] * len(kv) + [[1]] * len(states), 1)
        others = Span([2] * (rows - 1), 0, [range(pages)] * len(kv) + [range(1)] * len(states), rows - 1)
        spans = [probe._replace(adapter=own), others._replace(adapter=theirs)]
        return program.run(spans[:rows], [*kv, *states], adapters)[:1].clone()

    expected, adapted = probe_among(1), probe_among(1, own=[0]) if adapter_page else None
    _demand(kernels, bool(expected.isfinite().all()), f"give logits that are not finite in {kv[0].dtype}")
    for rows in sorted({min(rows, max_rows) for rows in (2, *range(33, max_rows + 32, 32))} - {1}):
        _demand(
            kernels, torch.equal(probe_among(rows), expected), f"give a token other bits among {rows} rows than alone"
        )
        if adapted is not None:
            is_same = torch.equal(probe_among(rows, theirs=[0]), expected)
            is_same &= torch.equal(probe_among(rows, own=[0]), adapted)
            _demand(kernels, is_same, f"give a token other bits among {rows} rows with adapters than alone")
    kernels.sample(expected, [Draw(1, 2, 0.5, 0, 0)])


def _demand(kernels: Kernels, passed: bool, fault: str) -> None:
    if not passed:
        raise Unsupported(
            f"The kernels, {kernels.name}, failed their start-up test: they {fault}. Please report this. "
            "Another --instruction-set, --dtype, --device or --kernels may pass."
        )


def _crc32c(data: bytes) -> int:
    register = 0xFFFFFFFF
    for byte in data:
        register ^= byte
        for _ in range(8):
            register = register >> 1 ^ 0x82F63B78 * (register & 1)
    return register ^ 0xFFFFFFFF
