"""Planning a step while the one before it runs, as a GPU's worker does, changes no answer."""

import asyncio
import dataclasses

from tenure.engine.scheduling.decode import DecodeScheduler
from tenure.ops.loading.models import load
from tests.support import servers
from tests.support.models import REAL_MODEL
from tests.support.system import eventually

SCHEMA = {"type": "object", "properties": {"river": {"enum": ["Seine", "Po"]}}, "required": ["river"]}
OPTIONS = [
    {"temperature": 0},
    {"frequency_penalty": 0.8, "repetition_penalty": 1.3, "n": 2},
    {"stop": " is"},
    {"max_tokens": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}},
]


async def answers(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    common = {"seed": 3, "logprobs": True, "top_logprobs": 2, "max_tokens": 24}
    replies = await asyncio.gather(*(server.chat(question, **common | options) for options in OPTIONS))
    return [(reply.json["choices"], reply.json["usage"]["completion_tokens"]) for reply in replies]


async def test_end_tokens_stops_penalties_and_grammars_are_as_without_it(serve, monkeypatch, tmp_path):
    plain = await serve(model=REAL_MODEL, speculate="off", data_dir=tmp_path / "plain")
    expected = await answers(plain)
    assert {choice["finish_reason"] for choices, _ in expected for choice in choices} == {"stop", "length"}

    def load_planning_ahead(settings):
        loaded = load(settings)
        return dataclasses.replace(loaded, runtime=dataclasses.replace(loaded.runtime, plans_ahead=True))

    looks, look_past = [], DecodeScheduler.look_past
    monkeypatch.setattr(servers, "load", load_planning_ahead)
    monkeypatch.setattr(DecodeScheduler, "look_past", lambda *own: looks.append(look_past(*own)) or looks[-1])
    server = await serve(model=REAL_MODEL, speculate="off", page_size=4)
    assert await answers(server) == expected
    assert looks.count(True) > 10

    await server.settle()
    await eventually(lambda: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])
    assert not server.runtime.executors["decode"].memories[0].kv.any()
