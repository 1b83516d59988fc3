"""Runs sequences through a compiled model, over scattered pages that hold NaN wherever a step may not read."""

import random
from functools import partial
from itertools import chain

import torch

from tenure.kernels.interface import Span
from tenure.kernels.page_list import PageList


def logits_of(model, sequences, page_size=16, chunks=(37,), seed=0, ranks=1, adapters=()):
    """Every position's logits, for each sequence. They share each step, in a new order, cut by `chunks` in turn.

    `adapters` has a stored adapter for each, or None.
    """
    chance = random.Random(seed)
    counts = [-(-len(tokens) // page_size) for tokens in sequences]
    size = sum(counts) + 3
    groups = model.architecture.cache_groups(1, page_size)
    pools = [
        model.kernels.memory(size, group.slots, layout.of_one(ranks)).kv.fill_(torch.nan)
        for group, layout in zip(groups, model.layouts, strict=True)
    ]
    free = [chance.sample(range(size), size) for _ in pools]
    tables = [[[own.pop() for _ in range(count)] for own in free] for count in counts]

    adapter_pool, adapter_pages = _adapter_pool(model, adapters, chance) if adapters else (None, [()] * len(sequences))

    rows, turn = [[] for _ in sequences], 0
    while live := [i for i, tokens in enumerate(sequences) if len(rows[i]) < len(tokens)]:
        chance.shuffle(live)
        spans = []
        for i in live:
            start, turn = len(rows[i]), turn + 1
            tokens = sequences[i][start : start + chunks[turn % len(chunks)]]
            kept = map(partial(_from_window, start), pools, tables[i], groups)
            spans.append(Span(tokens, start, list(kept), len(tokens), adapter=adapter_pages[i]))
        logits = model.program.run(spans, pools, adapter_pool).cpu().clone().split([span.outputs for span in spans])
        for i, part in zip(live, logits, strict=True):
            rows[i] += part
    return [torch.stack(sequence) for sequence in rows]


def _adapter_pool(model, adapters, chance):
    payloads = [model.adapters.pack(one.data, one.digest) if one else [] for one in adapters]
    size = sum(map(len, payloads)) + 2
    memory, free = model.kernels.memory(size, 1, model.adapters.page), chance.sample(range(size), size)
    memory.kv.fill_(torch.nan)
    pages = [[free.pop() for _ in own] for own in payloads]
    for page, payload in zip(chain(*pages), chain(*payloads), strict=True):
        memory.scatter(page, 1, payload)
    return memory.kv, pages


def _from_window(start, kv, table, group):
    """The table without the pages behind the window. Every slot behind it becomes NaN. A state starts as zeros."""
    if group.is_state:
        if not start:
            kv[table[0]] = 0
        return table[:1]
    first, slots = divmod(max(0, start + 1 - group.window) if group.window else 0, kv.shape[-2])
    kv[table[:first]] = kv[table[first], ..., :slots, :] = torch.nan
    return PageList(table[first:], first)


def oracle(name, dtype, tokens):
    """What transformers makes of the tokens."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")  # takes odd sizes
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


def random_tokens(count, vocabulary=211, seed=0):
    return random.Random(seed).choices(range(vocabulary), k=count)
