"""The lines of docs/api.md#clients, run with each maker's own package."""

import asyncio
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from tenure.engine.api import Sample
from tests.gateway.test_embeddings import EMBEDDER, RERANKER, of_tokens, score, tokenizer
from tests.support.pages import section
from tests.support.servers import END_TOKEN
from tests.support.system import free_port, require

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("clients")]  # so that the clients are installed once

PAGE = section("api.md", "Clients")
EXAMPLES = {title: (kind, code) for title, kind, code in re.findall(r"## (.*)\n\n```(\w+)\n([^`]*)```", PAGE)}
PYTHON_PACKAGES = "openai-agents", "anthropic", "pydantic-ai-slim[openai]", "langchain-openai", "cohere"
LLAMA_INDEX_PACKAGES = "llama-index-llms-openai-like", "llama-index-embeddings-openai"
NODE_PACKAGES = "@openai/codex", "@anthropic-ai/claude-code", "ai", "@ai-sdk/openai-compatible", "zod"
NOTE, ANSWER = "The heron is called Quill.", "They are about a heron."
READING = {
    "Codex": lambda notes: {"name": "exec_command", "arguments": {"cmd": f"cat {notes}"}},
    "Claude Code": lambda notes: {"name": "Read", "arguments": {"file_path": str(notes)}},
    "OpenAI's Agents SDK": lambda notes: {"name": "read_notes", "arguments": {"file_name": notes.name}},
}
VECTOR_CLIENTS = {"LangChain's embeddings": EMBEDDER, "LlamaIndex's embeddings": EMBEDDER, "Cohere's SDK": RERANKER}
TRAINED = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONVERSATION = '''
import asyncio, json, os, sys
import agents
from openai import AsyncOpenAI

agents.set_default_openai_client(AsyncOpenAI())
agents.set_default_openai_api(sys.argv[1])
agents.set_tracing_disabled(True)
asked = []

@agents.function_tool
def get_weather(city: str) -> str:
    """Gets the current weather in a city."""
    asked.append(city)
    return json.dumps({"celsius": {"Oslo": 17, "Rome": 29}[city]})

async def main():
    settings, history = agents.ModelSettings(temperature=0, max_tokens=100), []
    agent = agents.Agent("Forecaster", model=os.environ["MODEL"], tools=[get_weather], model_settings=settings)
    for city in ("Oslo", "Rome"):
        question = {"role": "user", "content": f"What is the current weather in {city}?"}
        run = agents.Runner.run_streamed(agent, [*history, question], max_turns=4)
        async for _ in run.stream_events():
            pass
        history = run.to_input_list()
        print(json.dumps([asked, run.final_output]))

asyncio.run(main())
'''


@pytest.fixture(scope="session")
def installed():
    """The folder is kept between runs. Delete it to try the newest versions."""
    folder = platformdirs.user_cache_path("tenure-test-clients")
    done, wanted = folder / "done", repr([PYTHON_PACKAGES, LLAMA_INDEX_PACKAGES, NODE_PACKAGES])
    if not done.exists() or done.read_text() != wanted:
        for name, packages in (("python", PYTHON_PACKAGES), ("llama-index", LLAMA_INDEX_PACKAGES)):
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-qU", "--target", folder / name, *packages], check=True
            )
        subprocess.run([require(shutil.which("npm"), "npm"), "install", "--prefix", folder, *NODE_PACKAGES], check=True)
        done.write_text(wanted)
    return folder


class Dialogue:
    """A model that says the next of its answers for each new request."""

    def __init__(self, vocabulary, answers):
        self._answers = (vocabulary.encode(answer, add_special=False) for answer in answers)
        self._vocabulary, self._said, self.prompts = vocabulary, {}, []

    def run(self, runs):
        samples = {}
        for run in (run for run in runs if run.sample_for):
            if (request := run.holder.request) not in self._said:
                self._said[request] = [*next(self._answers), END_TOKEN]
                self.prompts.append(b"".join(map(self._vocabulary.spelling, run.sample_for.prompt)).decode())
            samples[run.holder] = [Sample(self._said[request][run.end - len(run.sample_for.prompt)])]
        return samples


async def run_example(server, installed, home, title, answers):
    dialogue = Dialogue(server.service.models.find().vocabulary, answers)
    for executor in server.runtime.executors.values():
        executor.runner = dialogue
    assert ANSWER in await output_of(server, installed, home, title)
    return dialogue.prompts


async def output_of(server, installed, home, title):
    kind, code = EXAMPLES[title]
    code = code.replace("http://127.0.0.1:8000", server.url)
    commands = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"], "js": ["node", "--input-type=module", "-e"]}
    (home / "node_modules").symlink_to(installed / "node_modules")
    # Nothing listens on the proxy's port, so a client that tried to call its maker would reach nobody.
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"http://127.0.0.1:{free_port()}")
    claude = next(installed.glob("node_modules/@anthropic-ai/claude-code-*"))  # its program for this platform
    environment = {
        "HOME": str(home),
        "PATH": f"{claude}:{installed}/node_modules/.bin:{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        "PYTHONPATH": str(installed / ("llama-index" if "LlamaIndex" in title else "python")),
        "TENURE_API_KEY": server.key,
        "MODEL": server.service.models.find().name,
        "TIKTOKEN_CACHE_DIR": str(installed / "llama-index/llama_index/core/_static/tiktoken_cache"),
        "NO_PROXY": "127.0.0.1",
    }
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300, "cwd": home}
    result = await asyncio.to_thread(subprocess.run, [*commands[kind], code], env=environment | proxies, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    await server.settle()
    assert server.sql("SELECT DISTINCT outcome, code FROM responses") == [("completed", None)]
    return result.stdout


@pytest.mark.parametrize("title", [title for title in EXAMPLES if title not in READING | VECTOR_CLIENTS])
async def test_a_library_gets_its_answer(server, installed, tmp_path, title):
    await run_example(server, installed, tmp_path, title, [ANSWER])


@pytest.mark.parametrize("title", VECTOR_CLIENTS)
async def test_a_library_gets_the_vectors_or_scores_of_its_own_texts(serve, installed, tmp_path, title):
    server, texts = await serve(model=VECTOR_CLIENTS[title]), ["Hello", "A héron's nest"]
    if VECTOR_CLIENTS[title] == EMBEDDER:
        expected = of_tokens(*(tokenizer().encode(text).ids for text in texts))
    else:
        expected = sorted((score(tokenizer().encode("heron", text)) for text in texts), reverse=True)
    assert json.loads(await output_of(server, installed, tmp_path, title)) == expected


@pytest.mark.parametrize("title", READING)
async def test_an_agent_runs_a_loop_of_tool_calls_from_the_prefix_cache(serve, installed, tmp_path, title):
    server = await serve(prefill_pool_tokens=1 << 17, decode_pool_tokens=1 << 17, chunk_tokens=4096)
    (home := tmp_path / "home").mkdir()
    for name in ("notes.txt", "notes-1.txt", "notes-2.txt"):
        (home / name).write_text(NOTE)
    calls = [f"<tool_call>\n{json.dumps(READING[title](notes))}\n</tool_call>" for notes in sorted(home.iterdir())]
    answer = json.dumps({"text": ANSWER}) if "SDK" in title else ANSWER
    prompts = await run_example(server, installed, home, title, [*calls, answer])

    assert [prompt.count(NOTE) for prompt in prompts] == [0, 1, 2, 3]
    turns = server.sql("SELECT prompt_tokens, cached_tokens FROM responses ORDER BY started_at")
    print(title, turns)
    assert all(cached >= 0.9 * before for (before, _), (_, cached) in itertools.pairwise(turns)), turns


async def test_a_trained_model_runs_a_loop_of_strict_calls_through_the_agents_sdk(serve, installed):
    server = await serve(model=TRAINED)
    environment = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": server.key, "MODEL": f"openai/{TRAINED}"}
    options = {"env": environment | {"PYTHONPATH": str(installed / "python")}, "capture_output": True, "text": True}
    for protocol in ("responses", "chat_completions"):
        result = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", CONVERSATION, protocol], **options)
        print(result.stdout)
        assert result.returncode == 0, result.stderr
        (_, first), (asked, second) = map(json.loads, result.stdout.splitlines())
        assert (asked, "17" in first, "29" in second) == (["Oslo", "Rome"], True, True)
