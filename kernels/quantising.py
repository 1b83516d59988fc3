"""Turns a model's operations into ones that multiply integers. It needs no sample text, so it can be done at load.

Each rank rounds only its own columns, and must get the very integers that a lone rank would. So the one sum that spans
columns is of integers.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tenure.kernels import interface as op
from tenure.kernels import loading
from tenure.kernels.bounds import Unsupported
from tenure.kernels.cpu.extension import IS_BUILT, REMEDY
from tenure.kernels.integers import Integers, in_groups
from tenure.kernels.interface import Buffer, Op
from tenure.kernels.ranks import ALONE, Ranks
from tenure.kernels.shapes import GROUP, WHOLE, Precision, Storage
from tenure.kernels.weights import Scaled, Weight, dense, in_equal_blocks

_CHUNK = 1 << 18  # numbers that one thread rounds at a time
_MOST_THREADS = 16  # more would only wait for Python's lock


def with_integers(
    ops: Iterable[Op], quantize: Precision | None, storage: Storage | None = None, ranks: Ranks = ALONE
) -> Iterator[Op]:
    """The operations as the model is served: quantised now, or as its checkpoint means them to be, or unchanged."""
    if quantize and not IS_BUILT:
        raise Unsupported(f"--quantize needs the native kernels, which were not built. {REMEDY}")
    if quantize:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            yield from map(_Quantiser(quantize, pool, ranks).convert, ops)
    else:
        yield from map(_adopted, ops) if storage and storage.integer_products else ops


def _adopted(step: Op) -> Op:
    """A checkpoint's own numbers and scales are multiplied as they are, unless the product must not be of integers."""
    if not isinstance(step, op.Product | op.GatedProduct | op.Experts) or getattr(step, "least_bits", 0) == 16:
        return step
    fields, changes = step._asdict(), dict[str, Any]()
    for names in (["weight"], ["gate"] if fields.get("up") is None else ["gate", "up"], ["down"]):
        if not all(isinstance(fields.get(name), Scaled) for name in names):
            continue
        for name, weight in zip(names, in_equal_blocks([fields[name] for name in names]), strict=False):
            if weight.encoding == "int8":
                numbers, scales = in_groups(weight.numbers).flatten(-2), weight.with_block(1, WHOLE).scales
                changes[name] = Integers("int8", numbers, scales, None, weight.shape[-1])
            elif _is_fast_as_integers(weight):
                changes[name] = dataclasses.replace(weight, integer_products=True)
    return step._replace(**changes)


def _is_fast_as_integers(weight: Scaled) -> bool:
    """Whoever asks for float32 wants the exact product, so then the weights are widened."""
    depth = weight.block[1]
    fits = {"uint4": depth == 32 or depth % GROUP == 0, "mxfp4": depth == 32, "nvfp4": depth == 16}
    return weight.dtype == torch.bfloat16 and fits.get(weight.encoding, False)


class _Quantiser:
    """A weight's error matters as much as the activation that it meets is large. How large each activation usually is,
    its spread, is estimated from the norms and matrices that made it.
    """

    def __init__(self, precision: Precision, pool: Executor, ranks: Ranks) -> None:
        self._precision, self._pool, self._ranks = precision, pool, ranks
        self._spreads: dict[Buffer, Tensor] = {}

    def convert(self, step: Op) -> Op:
        spread = self._spreads.get(step.x) if isinstance(step, op.Product | op.GatedProduct | op.Experts) else None
        self._spreads.pop(step.out, None)
        match step:
            case op.RmsNorm(_, weight, _, out, add=False):
                self._spreads[out] = weight
            case op.Gather(x, ranks, out) if x in self._spreads:
                self._spreads[out] = ranks.gathered(self._spreads[x], out.width)
            case op.Product(weight=Tensor() | Scaled() as weight, least_bits=4 | 8):
                [rounded], _ = self._rounded([weight], spread, "int8" if step.least_bits == 8 else None, step.repeated)
                return step._replace(weight=rounded)
            case op.GatedProduct(gate=Tensor() | Scaled() as gate, up=Tensor() | Scaled() as up):
                both, self._spreads[step.out] = self._rounded([gate, up], spread)
                return step._replace(gate=both[0], up=both[1])
            case op.Experts(gate=Tensor() | Scaled() as gate, up=up, down=Tensor() | Scaled() as down):
                (first, *others), _ = self._rounded([gate, up] if isinstance(up, Tensor | Scaled) else [gate], spread)
                return step._replace(gate=first, up=next(iter(others), None), down=self._rounded([down], None)[0][0])
        return step

    def _rounded(
        self, weights: Sequence[Weight], spread: Tensor | None, precision: Precision | None = None, repeated: int = 0
    ) -> tuple[list[Integers], Tensor]:
        """The weights of one product, and the spread of their outputs multiplied together."""
        (*outer, depth), precision = weights[0].shape, precision or self._precision
        matrices, length = [dense(weight).cpu().reshape(-1, depth) for weight in weights], max(1, _CHUNK // depth)
        counted = (rows for matrix in matrices for rows in matrix[: len(matrix) - repeated].split(length))
        squares = self._ranks.total(functools.reduce(torch.add, self._pool.map(loading.sums_of_squares, counted)))
        balance, groups = loading.balance_of(squares, spread), -(-depth // GROUP)

        results, output_spread = [], torch.ones(len(matrices[0]), dtype=torch.float32)
        for matrix in matrices:
            numbers = torch.empty(len(matrix), groups * GROUP, dtype=torch.int8)
            scales = torch.empty(len(matrix), groups, dtype=torch.bfloat16)
            chunks = (part.split(length) for part in (matrix, numbers, scales, output_spread))
            list(self._pool.map(functools.partial(loading.quantise, precision, balance), *chunks))
            results.append(Integers(precision, numbers.view(*outer, -1), scales.view(*outer, -1), balance, depth))
        return results, output_spread
