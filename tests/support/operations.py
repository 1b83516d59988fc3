"""The operations that only some families have, in one small program."""

import itertools

import torch

from tenure.kernels import interface as op
from tenure.kernels import loading
from tenure.kernels.interface import Buffer, KvLayout, Span
from tenure.kernels.quantising import with_integers
from tenure.kernels.shapes import IDENTITY, SILU, Activation, Heads, Recurrence, Routing

WIDTH, LENGTH, PAGE = 40, 45, 8
HEADS = Heads(4, 2, 12), Heads(2, 1, 20)
SCANS = Recurrence(4, 2, 10, 36, delta_rule=True), Recurrence(2, 1, 18, 6, delta_rule=False)
STATE = 20_000
TOKENS = [7 * n % 50 for n in range(LENGTH)]


def forward(dtype):
    generator = torch.Generator().manual_seed(0)

    def random(*shape, spread=1):
        return torch.randn(shape, generator=generator) * spread

    def matrix(*shape):
        return random(*shape, spread=shape[-1] ** -0.5).to(dtype)

    hidden, normed, offset = Buffer(WIDTH), Buffer(WIDTH, dtype), 0
    yield op.Embed(random(50, WIDTH).to(dtype), hidden)
    yield op.RmsNorm(hidden, 1 + random(WIDTH, spread=0.2), 1e-5, normed)

    for shape in SCANS:
        values = shape.heads * shape.value_size
        x, convolved = (Buffer(2 * shape.key_heads * shape.key_size + values) for _ in range(2))
        gates, scanned, result = Buffer(shape.heads * (1 + shape.delta_rule)), Buffer(values), Buffer(values, dtype)
        yield from (op.Product(normed, matrix(out.width, WIDTH), out) for out in (x, gates))
        yield op.Convolve(x, random(4, x.width, spread=0.5), random(x.width), convolved, 2, offset, SILU)
        constants = torch.stack([random(shape.heads).abs() / 4, *random(2, shape.heads)])
        yield op.Scan(convolved, gates, shape, constants, scanned, 2, offset + 3 * x.width, 0.7, (0.1, 2))
        offset += 3 * x.width + shape.state_width
        yield op.RmsNorm(scanned, 1 + random(values, spread=0.2), 1e-5, result, parts=shape.heads)
        yield op.Product(result, matrix(WIDTH, values), hidden, add=True)

    for group, heads in enumerate(HEADS):
        qkv, attended = Buffer((heads.query + 2 * heads.kv) * heads.size), Buffer(heads.query * heads.size)
        queries, result = Buffer(attended.width), Buffer(attended.width, dtype)
        rotations, norms = loading.rotations([1, 0.3, 0.1], LENGTH, 1), 1 + random(3, heads.size, spread=0.2)
        yield op.Product(normed, matrix(qkv.width, WIDTH), qkv)
        yield op.Copy(qkv, range(3, 3 + queries.width), queries)
        yield op.StoreKv(qkv, rotations, heads, 0, norms, 1e-5, group, 1 + random(LENGTH, spread=0.2))
        yield op.StoreKv(queries, rotations, heads._replace(kv=0), 0, norms[:2], 1e-5, group)
        for source in (qkv, queries):
            yield op.Attend(source, heads, 0, 0.3, attended, group=group, sinks=random(heads.query))
            yield op.Activate(queries, Activation("sigmoid"), result, times=attended)
            yield op.Product(result, matrix(WIDTH, result.width), hidden, add=True)

    router, mixed, one = Buffer(3), Buffer(WIDTH), Buffer(1)
    routing, biases = Routing(3, 3, epsilon=0.01), op.ExpertBiases(random(3, 70), random(3, 70), random(3, WIDTH))
    yield from (op.Product(normed, matrix(out.width, WIDTH), out) for out in (router, one))
    for up, activation in (
        (matrix(3, 70, WIDTH), Activation("clamped_silu", 1, 1.7)),
        (None, Activation("relu_squared")),
    ):
        matrices = matrix(3, 70, WIDTH), up, matrix(3, WIDTH, 70)
        more = {"activation": activation, "biases": biases, "scales": random(3), "add": False}
        yield op.Experts(normed, router, routing, None, *matrices, mixed, **more)
        yield op.RmsNorm(mixed, random(WIDTH), 1e-5, hidden, add=True)
    yield op.GatedProduct(normed, matrix(WIDTH, WIDTH), matrix(WIDTH, WIDTH), mixed, Activation("gelu"))
    yield op.Activate(one, IDENTITY, hidden, times=mixed, scale=0.5, add=True)
    yield op.Activate(hidden, Activation("soft_cap", 4), hidden)


def compiled(kernels, dtype, quantize=None):
    return kernels.compile(with_integers(forward(dtype), quantize), dtype, 128)


def pools_of(kernels, dtype):
    kv = [kernels.memory(13, PAGE, KvLayout((1, 2, heads.kv), heads.size, dtype)).kv for heads in HEADS]
    return [*kv, kernels.memory(3, 1, KvLayout((), STATE, torch.float32)).kv]


def span(tokens, start, sequence=0, tentative=0):
    pages = range(6 * sequence, 6 * sequence + 6)
    return Span(tokens, start, [pages, pages, [1 - sequence]], len(tokens), tentative)


def whole(kernels, dtype, quantize=None, length=LENGTH):
    return compiled(kernels, dtype, quantize).run([span(TOKENS[:length], 0)], pools_of(kernels, dtype)).clone().cpu()


def in_steps(kernels, dtype):
    """The same results, beside another sequence."""
    program, pools, results, done = compiled(kernels, dtype), pools_of(kernels, dtype), [], 0
    # Each step has some sure tokens, then some right drafts, and then some wrong ones.
    steps = (1, 0, 0), (2, 0, 3), (1, 2, 1), (0, 0, 2), (30, 4, 2), (0, 3, 0), (2, 0, 0)
    for number, (sure, right, wrong) in enumerate(steps):
        tokens = [*TOKENS[done : done + sure + right], *itertools.repeat(49, wrong)]
        spans = [span([1, 2], number, 1, tentative=2), span(tokens, done, tentative=right + wrong)]
        results.append(program.run(spans, pools)[2 : 2 + sure + right].clone().cpu())
        program.settle(spans, [1, right], pools)
        done += sure + right
    return torch.cat(results)
