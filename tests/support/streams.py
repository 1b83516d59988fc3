"""Each protocol's stream, read to its end by its official SDK's helper. Each function returns the answer's text."""

import anthropic
import openai

from tests.support.servers import HELLO

MODEL = "weightless"


def _openai(url, key):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


async def chat(url, key):
    async with _openai(url, key) as client, client.chat.completions.stream(model=MODEL, messages=HELLO, n=2) as stream:
        [text] = {choice.message.content for choice in (await stream.get_final_completion()).choices}
        return text


async def completions(url, key):
    """The SDK has no helper for this route, beyond the stream itself."""
    async with _openai(url, key) as client:
        stream = await client.completions.create(model=MODEL, prompt="Hello", stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])


async def responses(url, key):
    async with _openai(url, key) as client, client.responses.stream(model=MODEL, input="Hello") as stream:
        return (await stream.get_final_response()).output_text


async def messages(url, key):
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key=key, max_retries=0) as client,
        client.messages.stream(model=MODEL, messages=HELLO, max_tokens=50) as stream,
    ):
        return await stream.get_final_text()


HELPERS = chat, completions, responses, messages
