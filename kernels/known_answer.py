"""A small computation whose bits docs/arithmetic.md fixes.

A compiler or a processor that nobody has tried could get them wrong. Its kernels must then not serve, nor reproduce an
answer, since they would accuse a sound server of a difference.
"""

import hashlib
from array import array
from collections.abc import Iterator

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels import loading
from tenure.kernels.bounds import Unsupported
from tenure.kernels.interface import Buffer, Draw, Kernels, KvLayout, Op, Penalties, Span
from tenure.kernels.quantising import with_integers
from tenure.kernels.shapes import Heads, Precision

_DIGEST = "e785d68e38e215ed"
_WIDTH, _TOKENS, _HEADS = 72, 140, Heads(2, 1, 36)
_WIDTHS: list[tuple[torch.dtype, Precision | None]] = [
    (torch.float32, None),
    (torch.bfloat16, None),
    (torch.bfloat16, "int4"),  # its head is int8
]


def require_known_answer(kernels: Kernels) -> None:
    digest = hashlib.sha256()
    penalties = Penalties(1.3, 0.1, 0.2, array("q", [3]), array("q", [2]), array("q", [5]), array("d", [0.7]))
    for dtype, quantize in _WIDTHS:
        program = kernels.compile(with_integers(_forward(dtype), quantize), dtype, _TOKENS)
        pool = kernels.memory(1, _TOKENS, KvLayout((1, 2, _HEADS.kv), _HEADS.size, dtype))
        logits = program.run([Span(range(_TOKENS), 0, [[0]], 1)], [pool.kv])
        kernels.penalise(logits[0], penalties)
        token = kernels.sample(logits, [Draw(0.9, 100, 0.9, 0.001, 0.6)])
        digest.update(repr((logits.tolist(), token, tuple(kernels.logprobs(logits[0], 0, 2)))).encode())
    if not digest.hexdigest().startswith(_DIGEST):
        raise Unsupported(
            f"The kernels, {kernels.name}, do not give the bits that arithmetic {kernels.arithmetic} defines. "
            "Please report this, and name your compiler. Another compiler or --instruction-set may give them."
        )


def _forward(dtype: torch.dtype) -> Iterator[Op]:
    hidden, picked, qkv = Buffer(_WIDTH), Buffer(_WIDTH), Buffer(2 * _WIDTH)
    normed, attended, gated = (Buffer(_WIDTH, dtype) for _ in range(3))
    rotations = loading.rotations([1 / (1 + pair) for pair in range(_HEADS.size // 2)], _TOKENS, 1)
    yield op.Embed(_matrix("embedding", _TOKENS, dtype), hidden)
    yield op.RmsNorm(hidden, _matrix("norm", 1, torch.float32)[0], 1e-5, normed)
    yield op.Product(normed, _matrix("attention", qkv.width, dtype), qkv)
    yield op.StoreKv(qkv, rotations, _HEADS, 0)
    yield op.Attend(qkv, _HEADS, 0, 0.3, attended)
    yield op.Product(attended, _matrix("output", _WIDTH, dtype), hidden, add=True)
    yield op.Pick(hidden, picked)
    yield op.RmsNorm(picked, _matrix("last norm", 1, torch.float32)[0], 1e-5, normed)
    yield op.GatedProduct(normed, _matrix("gate", _WIDTH, dtype), _matrix("up", _WIDTH, dtype), gated)
    yield op.Product(gated, _matrix("head", _TOKENS, dtype), Buffer(_TOKENS), least_bits=8)


def _matrix(name: str, rows: int, dtype: torch.dtype) -> Tensor:
    """The numbers come from a hash, since torch's generator may change from one release to the next."""
    numbers = torch.frombuffer(bytearray(hashlib.shake_128(name.encode()).digest(2 * rows * _WIDTH)), dtype=torch.int16)
    return loading.rounded(numbers.view(rows, _WIDTH) / 65536, dtype)
