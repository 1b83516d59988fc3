"""Scoring, penalties, choices and grammars, on real forward passes."""

import asyncio
import json
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM

from tenure.gateway.chat.grammar import Matcher
from tests.support.models import REAL_MODEL

PROMPT = list(range(1000, 1050))


class Place(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class Trip(BaseModel):
    to: Place
    days: int = Field(ge=1, le=9)


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
async def tiny(serve, tiny_model):
    return await serve(
        model=str(tiny_model), dtype="float32", prefill_pool_tokens=128, decode_pool_tokens=128, chunk_tokens=19
    )


async def choices(server, prompt=PROMPT, **options):
    reply = await server.complete(prompt, **{"ignore_eos": True, "logprobs": 0} | options)
    assert reply.status == 200, reply.text
    return reply.json["choices"]


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt_as_transformers_does_even_when_it_is_cached_or_fills_the_window(
    tiny, oracle, max_tokens
):
    prompt = (PROMPT * 3)[: 128 - max_tokens]
    logprobs = oracle(torch.tensor([prompt])).logits[0, :-1, :49152].log_softmax(1)
    for _ in range(2):
        [choice, _] = await choices(tiny, [prompt, PROMPT], echo=True, logprobs=1, max_tokens=max_tokens)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (first, choice["logprobs"]["top_logprobs"][0], len(scores)) == (None, None, 127)
        assert scores[: len(prompt) - 1] == pytest.approx(
            logprobs[range(len(prompt) - 1), prompt[1:]].tolist(), abs=1e-3
        )
    [choice] = await choices(tiny, "Grüße 😀", echo=True, logprobs=None, max_tokens=0)
    assert choice["text"] == "Grüße 😀"


async def test_penalties_and_biases_follow_their_formulas(tiny, oracle, vocabulary):
    tokens, bias = list(PROMPT), {1003: 4.5, 2000: 5.0}
    for _ in range(20):
        logits, output = oracle(torch.tensor([tokens])).logits[0, -1, :49152], tokens[len(PROMPT) :]
        for token in set(tokens):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
            logits[token] -= 0.4 * output.count(token) - 0.2 * (token in output)
        logits[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int(logits.argmax()))
    assert len(set(tokens[50:])) > 2 < tokens[50:].count(2000) + tokens[50:].count(1003)

    steering = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2, "logit_bias": bias}
    [choice] = await choices(tiny, max_tokens=20, temperature=0, **steering)
    assert choice["text"] == b"".join(map(vocabulary.spelling, tokens[50:])).decode(errors="replace")


async def test_choices_differ_from_each_other_and_repeat_with_their_seed_through_preemption(tiny):
    options = {"seed": 3, "max_tokens": 60, "frequency_penalty": 1.0}
    [alone], three = await choices(tiny, [7], **options), await choices(tiny, [7], n=3, **options)
    assert (three[0], len({choice["text"] for choice in three})) == (alone, 3)
    assert three == await choices(tiny, [7], n=3, **options)
    await tiny.settle()
    assert tiny.sql("SELECT max(attempt) > 0 FROM page_events") == [(True,)]


async def test_a_grammar_holds_on_random_weights_beside_other_grammars_and_through_preemption(serve, tiny_model):
    server = await serve(model=str(tiny_model), prefill_pool_tokens=160, decode_pool_tokens=160, page_size=4)

    async def ask(n):
        schema = {"type": "array", "items": {"enum": [n, -n]}, "minItems": 12, "maxItems": 12}
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        [choice] = (await server.chat(response_format=form, seed=n, max_tokens=None)).json["choices"]
        assert list(map(abs, json.loads(choice["message"]["content"]))) == [n] * 12

    await asyncio.gather(*map(ask, range(11, 17)))
    await server.settle()
    assert server.sql("SELECT max(attempt) > 0 FROM page_events") == [(True,)]


async def test_a_grammar_takes_in_each_token_once_on_each_worker(tiny, monkeypatch):
    consumed, advance = [], Matcher.advance
    monkeypatch.setattr(Matcher, "advance", lambda self, tokens: (consumed.extend(tokens), advance(self, tokens)))
    schema = {"type": "array", "items": {"enum": [1]}, "minItems": 999}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    usage = (await tiny.chat(response_format=form, max_tokens=60)).json["usage"]
    assert (usage["completion_tokens"], len(consumed)) == (60, 59)


async def test_the_default_model_gives_structured_output_and_forced_calls_in_every_protocol(serve):
    server, schema = await serve(model=REAL_MODEL, speculate="off"), Trip.model_json_schema()
    question = [{"role": "user", "content": "Plan a short trip to Paris, as JSON."}]
    common = {"model": REAL_MODEL, "extra_body": {"temperature": 0}}
    functions = [
        {"name": "nothing", "parameters": {"additionalProperties": False}},
        {"name": "book", "parameters": schema},
    ]
    tools = [{"type": "function", "function": function} for function in functions]

    async with server.sdk() as oai, server.anthropic() as claude:
        chat, as_object, named, required, response, message, used = await asyncio.gather(
            oai.chat.completions.parse(**common, messages=question, response_format=Trip),
            oai.chat.completions.create(
                **common, messages=question, response_format={"type": "json_object"}, max_tokens=4
            ),
            oai.chat.completions.create(
                **common, messages=question, tools=tools, tool_choice={"type": "function", "function": {"name": "book"}}
            ),
            oai.chat.completions.create(**common, messages=question, tools=tools, tool_choice="required"),
            oai.responses.parse(**common, input=question, text_format=Trip),
            claude.messages.create(
                **common,
                messages=question,
                max_tokens=99,
                output_config={"format": {"type": "json_schema", "schema": schema}},
            ),
            claude.messages.create(
                **common,
                messages=question,
                max_tokens=99,
                tools=[{"name": "book", "input_schema": schema}],
                tool_choice={"type": "any"},
            ),
        )
    assert type(chat.choices[0].message.parsed) is type(response.output_parsed) is Trip
    assert as_object.choices[0].message.content.startswith("{")
    assert named.choices[0].finish_reason == required.choices[0].finish_reason == "tool_calls"
    Trip.model_validate_json(named.choices[0].message.tool_calls[0].function.arguments)
    Trip.model_validate_json(message.content[0].text)
    Trip.model_validate(used.content[0].input)
