"""Requests that exercise drafts, and a way to make drafts worth using on any machine."""

import asyncio

from tenure.ops.loading import drafting
from tests.support.forward import random_tokens

PROMPT = random_tokens(20) * 3
OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "n": 3},
    {"temperature": 0.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "repetition_penalty": 1.2},
    {"temperature": 0.7, "logit_bias": {"50": 6, "51": 6}, "stop": ["AB"], "echo": True},
]


def make_drafts_pay(monkeypatch):
    """As on a machine where rows and a drafter's steps cost next to nothing."""

    def timed(model, page_size, most_rows):
        is_drafter = model.architecture.quantize or len(model.architecture.layers) == 1
        return [0.001 if is_drafter else 1 + rows / 1000 for rows in range(most_rows + 1)], 0

    monkeypatch.setattr(drafting, "_timed", timed)
    monkeypatch.setattr(drafting, "_LEAST_COPIED_BYTES", 0)


async def answers(server, tokens=70, **more):
    common = {"seed": 7, "logprobs": 3, "max_tokens": tokens, "ignore_eos": True} | more
    alone = [await server.complete(PROMPT, **common | options) for options in OPTIONS]
    together = await asyncio.gather(*(server.complete(PROMPT, **common | options) for options in OPTIONS))
    return [reply.json["choices"] for reply in alone + together]


async def counted(server):
    """Drafted tokens that were kept, and those that were not."""
    await server.settle()
    lines = (await server.ask("GET", "/metrics")).text.splitlines()
    found = {
        outcome: [line for line in lines if line.startswith("tenure_drafts") and outcome in line]
        for outcome in ("kept", "rejected")
    }
    return [sum(float(line.split()[-1]) for line in own) for own in found.values()]
