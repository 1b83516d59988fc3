"""Trained models that call tools and think, through the SDKs. They are downloads of up to 6 GB."""

import json

import pytest
import torch

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.model import load_model
from tests.support.forward import logits_of, oracle
from tests.support.models import FASTEST, kernels_named

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("trained")]  # so that one is in memory at a time

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets the current weather in a city.", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the current weather in Oslo?"}


@pytest.mark.parametrize("name", [GRANITE, "ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"])
def test_trained_logits_agree_with_transformers(name):
    tokens = list(range(5000, 5040))
    model = load_model(ModelFiles.locate(name), kernels_named(FASTEST), torch.float32, 64)
    torch.testing.assert_close(logits_of(model, [tokens])[0], oracle(name, torch.float32, tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("model", [GRANITE, SMOLLM3])
async def test_a_model_answers_calls_a_tool_and_uses_its_result(serve, model):
    server = await serve(model=model)
    options = {"model": model, "temperature": 0, "max_tokens": 120, "reasoning_effort": "none"}
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    async with server.sdk() as sdk:
        create = sdk.chat.completions.create
        [plain] = (await create(**options, messages=[{"role": "user", "content": "Name France's capital."}])).choices
        assert ("Paris" in plain.message.content, plain.finish_reason) == (True, "stop")

        async with sdk.chat.completions.stream(**options, messages=[QUESTION], tools=tools) as stream:
            [asked] = (await stream.get_final_completion()).choices
        [forced] = (await create(**options, messages=[QUESTION], tools=tools, tool_choice="required")).choices
        for choice in (asked, forced):
            [call] = choice.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
            assert choice.finish_reason == "tool_calls"

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "cloudy"}'}
        [answer] = (await create(**options, messages=[QUESTION, forced.message, result], tools=tools)).choices
        assert ("17" in answer.message.content, answer.message.tool_calls) == (True, None)


async def test_smollm3_thinks_before_it_answers(serve):
    server = await serve(model=SMOLLM3)
    request = {"model": SMOLLM3, "max_tokens": 600, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    request |= {
        "system": "Think in two sentences at most.",
        "messages": [{"role": "user", "content": "What is 6 * 7?"}],
    }
    schema = {"type": "object", "properties": {"product": {"type": "integer"}}, "required": ["product"]}
    async with server.anthropic() as sdk:
        async with sdk.messages.stream(**request, extra_body={"temperature": 0}) as stream:
            free = await stream.get_final_message()
        output = {"format": {"type": "json_schema", "schema": schema}}
        constrained = await sdk.messages.create(**request, extra_body={"temperature": 0, "output_config": output})
    for message in (free, constrained):
        thinking, text = message.content
        assert ("42" in thinking.thinking, "42" in text.text, "think>" in thinking.thinking + text.text) == (
            True,
            True,
            False,
        )
    assert json.loads(text.text) == {"product": 42}
