"""The test that a back end takes before it may serve. It has the model's own features, dtype and page size."""

import random
from collections.abc import Sequence

import torch

from tenure.kernels.bounds import Unsupported
from tenure.kernels.interface import Draw, Kernels, KvLayout, Pages, Program, Span
from tenure.kernels.quantising import with_integers
from tenure.kernels.reference import ReferenceKernels
from tenure.kernels.shapes import Features
from tenure.kernels.trial_model import TrialModel

_PAST, _TOKENS = 509, 5  # so that the tokens straddle the edge of a block and of a split
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # the outputs' spread is about 1
_INTEGER_TOLERANCE = 0.1  # more, since a last bit can decide which integer an activation is rounded to


def try_kernels(kernels: Kernels, features: Features, dtype: torch.dtype, page_size: int) -> None:
    """Raises unless they agree with the reference, keep G8, and move, scrub and sample as they should."""
    model = TrialModel(features, dtype, _PAST + _TOKENS)
    ops, layout, past = list(with_integers(model.forward(), features)), model.layout, model.random_kv(_PAST)
    count = -(-(_PAST + _TOKENS) // page_size)
    table, tokens = random.Random(0).sample(range(count), count), list(range(_TOKENS))

    def pool(owner: Kernels) -> Pages:
        memory, positions = owner.memory(count + 1, page_size, layout), torch.arange(_PAST)
        filled = torch.full(memory.kv.shape, torch.nan, dtype=dtype)
        filled[torch.tensor(table)[positions // page_size], ..., positions % page_size, :] = past
        memory.kv.copy_(filled)
        return memory

    reference, whole = ReferenceKernels(), [Span(tokens, _PAST, [table], _TOKENS)]
    expected = reference.compile(ops, dtype, _TOKENS).run(whole, [pool(reference).kv])
    program, memory = kernels.compile(ops, dtype, _TOKENS), pool(kernels)
    together = program.run(whole, [memory.kv]).clone()
    tolerance = _TOLERANCE[dtype] + _INTEGER_TOLERANCE * features.multiplies_integers
    _demand(kernels, torch.allclose(together.cpu(), expected, 0, tolerance), "differ from the reference")
    last = program.run([Span(tokens[-1:], _PAST + _TOKENS - 1, [table], 1)], [memory.kv])
    _demand(kernels, torch.equal(last, together[-1:]), "give a token other bits when decoding than in a prompt")

    draws = [Draw(n / 2, 9 * (n % 2), 1 - n / 10, n / 50, 0.4) for n in range(_TOKENS)]
    chosen = kernels.sample(expected.to(kernels.device), draws)
    _demand(kernels, chosen == reference.sample(expected, draws), "sample other tokens than the reference")

    original = memory.kv[table[0], ..., :1, :].cpu().clone()
    payload = memory.gather(table[0], 1)
    memory.zero(table[0])
    memory.scatter(count, 1, payload)
    _demand(kernels, torch.equal(memory.kv[count, ..., :1, :].cpu(), original), "do not copy a page faithfully")
    _demand(kernels, not memory.kv[table[0]].any(), "do not scrub a page")
    if not isinstance(payload, bytes):
        _demand(kernels, payload.crc32c() == _crc32c(bytes(payload)), "get a checksum wrong")


def rehearse(kernels: Kernels, program: Program, layouts: Sequence[KvLayout], page_size: int, max_rows: int) -> None:
    """Runs the real model at every size of step, on a pool of its own.

    All is then compiled and allocated, so the memory that is left is really free. And since a GPU's
    tiles depend on a step's size, this is where they must show that its bits do not.
    """
    pages = -(-max_rows // page_size)
    kv = [kernels.memory(pages + 1, page_size, layout).kv for layout in layouts]
    probe = Span([1], 0, [[pages]] * len(kv), 1)
    expected = program.run([probe], kv).clone()
    _demand(kernels, bool(expected.isfinite().all()), f"give logits that are not finite in {kv[0].dtype}")
    for rows in sorted({min(rows, max_rows) for rows in (2, *range(33, max_rows + 32, 32))} - {1}):
        logits = program.run([probe, Span([2] * (rows - 1), 0, [range(pages)] * len(kv), rows - 1)], kv)
        _demand(kernels, torch.equal(logits[:1], expected), f"give a token other bits among {rows} rows than alone")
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
