"""What each operation means, in plain torch and for one row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, silu, softplus

from tenure.kernels import interface as op
from tenure.kernels.bounds import Unsupported
from tenure.kernels.integers import Integers
from tenure.kernels.interface import Buffer, Matrix, Op
from tenure.kernels.page_list import PageList
from tenure.kernels.shapes import Activation, Routing
from tenure.kernels.weights import dense


class ReferenceRow(NamedTuple):
    token: int
    position: int
    tables: Sequence[PageList]
    picked: bool
    span: int
    is_tentative: bool
    values: dict[Buffer, Tensor]
    whole: op.Span
    adapter: Sequence[Tensor] = ()  # its pages


def evaluate(step: Op, row: ReferenceRow, pools: Sequence[Tensor]) -> Tensor:
    values, kv = row.values, pools[0]  # latent attention has one cache group
    match step:
        case op.Embed(table, _, scale):
            return table[row.token].float() * scale
        case op.EmbedPlaces():
            return _embed_places(step, row)
        case op.RmsNorm(x, weight, epsilon, out, parts, add):
            normed = _normalised(values[x].view(parts, -1), weight.view(parts, -1), epsilon).flatten()
            return values[out] + normed if add else normed
        case op.Activate(x, activation, out, times, scale, add):
            result = (_activated(activation, values[x]) * (values[times] if times else 1) * scale).expand(out.width)
            return values[out] + result if add else result
        case op.Copy(x, columns, out, at):
            result = values.get(out, torch.zeros(out.width)).clone()
            result[at : at + len(columns)] = values[x][columns.start : columns.stop]
            return result
        case op.Product(x, matrix, out, add, bias):
            product = _adapted(_times(matrix, values[x]), step, row) + (0 if bias is None else bias)
            return values[out] + product if add else product
        case op.GatedProduct(x, gate, up, _, activation):
            both = torch.cat([_times(gate, values[x]), _times(up, values[x])])
            return _gated(activation, *_adapted(both, step, row).chunk(2))
        case op.HeadProduct(x, matrices):
            return _adapted((dense(matrices) @ values[x].view(matrices.shape[0], -1, 1)).flatten(), step, row)
        case op.Experts():
            return (values[step.out] if step.add else 0) + _experts(step, values[step.x], values[step.logits])
        case op.StoreKv():
            return _store_kv(step, row, pools)
        case op.Attend():
            return _attend(step, row, pools[step.group])
        case op.Normalise(x, weight, epsilon, bias):
            part, rest = values[x][: len(weight)], values[x][len(weight) :]
            if bias is None:
                return torch.cat([_normalised(part, weight, epsilon), rest])
            return torch.cat([layer_norm(part, part.shape, weight.float(), bias.float(), epsilon), rest])
        case op.Rotate(x, rotations, heads, first, interleaved):
            rotated, turned = values[x].view(heads, -1).clone(), slice(first, first + 2 * rotations.shape[2])
            rotated[:, turned] = _rotated(rotated[:, turned], rotations[row.position], interleaved=interleaved)
            return rotated.flatten()
        case op.StoreRow(x, offset):
            index, slot = divmod(row.position, kv.shape[1])
            kv[row.tables[0][index], slot, offset : offset + x.width] = values[x].to(kv.dtype)
            return values[x]
        case op.ChooseKeys(queries, weights, indexer, offset):
            keys = _slots(row.tables[0], kv[..., offset : offset + indexer.size], torch.arange(row.position + 1))
            scores = values[weights] @ (values[queries].view(indexer.heads, -1) @ keys.T).relu()
            return _best(scores, indexer.top_k).sort().values
        case op.AttendLatent():
            return _attend_latent(step, row, kv)
        case op.Gather():
            raise Unsupported("The reference kernels cannot be split, since torch's bits depend on a matrix's shape.")
    raise TypeError(f"{type(step).__name__} needs more than one row.")


def pick(step: op.Pick, row: ReferenceRow, rows: Sequence[ReferenceRow]) -> Tensor:
    if step.take == "own":
        return row.values[step.x]
    own = torch.stack([other.values[step.x] for other in rows if other.span == row.span])
    return own[0] if step.take == "first" else own.mean(0)


def _embed_places(step: op.EmbedPlaces, row: ReferenceRow) -> Tensor:
    span, position = row.whole, row.position
    is_second = span.second_text is not None and position >= span.second_text
    if row.token == step.padding:
        position = step.padding
    elif step.padding is not None:
        position += step.padding + 1 - list(span.tokens[: position - span.start]).count(step.padding)
    return row.values[step.out] + (0 if step.types is None else step.types[int(is_second)]) + step.positions[position]


def _adapted(sums: Tensor, step: op.Adaptable, row: ReferenceRow) -> Tensor:
    for page in row.adapter:
        vectors = page.view(-1, op.LORA_RANK)
        for flag, a, inputs, b, at in step.lora:
            if page[flag]:
                low = row.values[step.x][inputs.start : inputs.stop] @ vectors[a : a + len(inputs)].float()
                sums[at : at + len(b)] += vectors[list(b)].float() @ low.to(page.dtype).float()
    return sums


def _activated(activation: Activation, x: Tensor) -> Tensor:
    function, limit, slope = activation
    match function:
        case "identity":
            return x
        case "silu":
            return silu(x)
        case "sigmoid":
            return x.sigmoid()
        case "gelu":
            return gelu(x, approximate="tanh")
        case "erf_gelu":
            return gelu(x)
        case "relu_squared":
            return x.relu().square()
        case "clamped_silu":
            return x.clamp(max=limit) * (x.clamp(max=limit) * slope).sigmoid()
        case "soft_cap":
            return (x / limit).tanh() * limit


def _gated(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation.function == "clamped_silu":
        up = up.clamp(-activation.limit, activation.limit) + 1
    return _activated(activation, gate) * up


def convolve(step: op.Convolve, row: ReferenceRow, state: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the next state."""
    taps, width = step.weight.shape
    inputs = torch.cat([state[: (taps - 1) * width], row.values[step.x]]).view(taps, width)
    result = (inputs * step.weight).sum(0) + (0 if step.bias is None else step.bias)
    return _activated(step.activation, result), inputs[1:].flatten()


def scan(step: op.Scan, row: ReferenceRow, state: Tensor) -> tuple[Tensor, Tensor]:
    heads, key_heads, key_size, value_size, delta_rule = step.shape
    both, values = row.values[step.x].split([2 * key_heads * key_size, heads * value_size])
    both, values = both.view(2, key_heads, 1, key_size), values.view(heads, 1, value_size)
    if delta_rule:
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // key_heads, dim=1)
    gates, (rates, biases, skips) = row.values[step.gates].view(-1, heads, 1, 1), step.constants.view(3, heads, 1, 1)
    steps = softplus(gates[0] + biases).clamp(*step.step_limits)

    state = state[: heads * key_size * value_size].view(heads, key_size, value_size) * (-rates * steps).exp()
    state = state + keys.mT * ((values - keys @ state) * gates[1].sigmoid() if delta_rule else values * steps)
    return ((queries * step.scale) @ state + skips * values).flatten(), state.flatten()


def _times(matrix: Matrix, x: Tensor) -> Tensor:
    return matrix.times(x) if isinstance(matrix, Integers) else dense(matrix).float() @ x


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _rotated(heads: Tensor, rotation: Tensor, *, interleaved: bool = False) -> Tensor:
    cos, sin = rotation
    first, second = (heads[:, 0::2], heads[:, 1::2]) if interleaved else heads.chunk(2, dim=1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2 if interleaved else 1).flatten(1)


def _best(scores: Tensor, count: int) -> Tensor:
    """The indices of the highest, best first. Unlike `topk`, a stable sort gives ties to the lowest index."""
    return scores.sort(descending=True, stable=True).indices[:count]


def _route(routing: Routing, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The chosen experts, and their weights."""
    scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(0)
    ranks = (scores if routing.scoring == "sigmoid" else logits) + (0 if bias is None else bias)
    if routing.chosen_groups < routing.groups:
        grouped = ranks.view(routing.groups, -1)
        kept = _best(grouped.topk(2).values.sum(1), routing.chosen_groups)
        ranks = torch.full_like(grouped, -torch.inf).index_copy(0, kept, grouped[kept]).flatten()
    weights = scores[chosen := _best(ranks, routing.chosen)]
    return chosen, (weights / (weights.sum() + routing.epsilon) if routing.normalise else weights) * routing.scale


def _experts(step: op.Experts, x: Tensor, logits: Tensor) -> Tensor:
    total = torch.zeros(step.out.width)
    for expert, weight in zip(*_route(step.routing, logits, step.bias), strict=True):
        gate_bias, up_bias, down_bias = [bias[expert] for bias in step.biases] if step.biases else (0, 0, 0)
        inner = _times(step.gate[int(expert)], x) + gate_bias
        if step.up is None:
            inner = _activated(step.activation, inner)
        else:
            inner = _gated(step.activation, inner, _times(step.up[int(expert)], x) + up_bias)
        result = _times(step.down[int(expert)], inner.to(step.x.dtype).float()) + down_bias
        total += weight * (1 if step.scales is None else step.scales[expert]) * result
    return total


def _slots(table: PageList, pool: Tensor, positions: Tensor) -> Tensor:
    """What those positions of a sequence hold. `pool` is [pages, ..., slots, width]."""
    page_size = pool.shape[-2]
    pages = torch.tensor(list(table)).index_select(0, positions // page_size - table.first)
    return pool.movedim(-2, 1)[pages, positions % page_size].float()


def _store_kv(step: op.StoreKv, row: ReferenceRow, pools: Sequence[Tensor]) -> Tensor:
    query, kv, size = step.heads
    heads = row.values[step.out].view(-1, size).clone()
    for part, weight in zip(heads.split([query, kv, kv]), () if step.norms is None else step.norms, strict=False):
        part[:] = _normalised(part, weight, step.epsilon)
    if step.rotations is not None:
        turning = heads[: query + kv, : 2 * step.rotations.shape[2]]
        turning[:] = _rotated(turning, step.rotations[row.position])
    if step.query_scales is not None:
        heads[:query] *= step.query_scales[row.position]
    if kv:
        pool, table = pools[step.group], row.tables[step.group]
        index, slot = divmod(row.position, pool.shape[4])
        pool[table[index - table.first], step.layer, :, :, slot] = heads[query:].view(2, kv, size).to(pool.dtype)
    return heads.flatten()


def _attend(step: op.Attend, row: ReferenceRow, kv: Tensor) -> Tensor:
    heads, end = step.heads, row.whole.start + len(row.whole.tokens) if step.bidirectional else row.position + 1
    queries = row.values[step.qkv][: heads.query * heads.size].view(heads.kv, -1, heads.size)
    positions = torch.arange(max(0, end - (step.sliding_window or end)), end)
    stored = _slots(row.tables[step.group], kv[:, step.layer], positions)
    keys, values = stored.permute(1, 2, 0, 3)  # [kv heads, positions, head size]
    scores = queries @ keys.mT * step.scale
    if step.sinks is not None:
        scores = torch.cat([scores, step.sinks.view(heads.kv, -1, 1)], dim=-1)
    return torch.flatten(scores.softmax(-1)[..., : len(positions)] @ values)


def _attend_latent(step: op.AttendLatent, row: ReferenceRow, kv: Tensor) -> Tensor:
    heads = step.heads
    queries = torch.cat([row.values[part].view(heads.query, -1) for part in (step.queries, step.rotated)], dim=1)
    positions = row.values[step.chosen].long() if step.chosen else torch.arange(row.position + 1)
    keys = _slots(row.tables[0], kv[..., step.offset : step.offset + heads.rank + heads.rotated], positions)
    return torch.flatten(torch.softmax(queries @ keys.T * step.scale, dim=-1) @ keys[:, : heads.rank])
