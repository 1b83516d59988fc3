"""The default model's answers are reproduced from their receipts with other kernels, from another compiler.

Set OTHER_TORCH_PYTHON to a Python that has Tenure's dependencies and another release of torch, to use that too.
"""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tenure.ops.loading.build import build_id
from tests.support.bodies import WEATHER, cut_stream, receipt_of, served
from tests.support.models import FASTEST, NATIVE, REAL_MODEL
from tests.support.system import ROOT, require

CHAT = "/v1/chat/completions"
TOPICS = "a heron", "the tides", "Grüße aus Köln", "sorting a list in Python", "17 times 23", "the weather in Oslo"

# It does what the command does for each folder, but loads the model only once.
TENANT = """
import asyncio, json, sys, torch
from pathlib import Path
from tenure.engine.audit.records.signing import parse_public_keys
from tenure.ops.loading.build import build_id
from tenure.ops.loading.models import load
from tenure.ops.reproduce.reading import read_claim, read_receipt
from tenure.ops.reproduce.rerun import fresh_server, settings_for
from tenure.ops.settings import Settings

keys, claims = parse_public_keys(Path("keys.pem").read_bytes(), "keys.pem"), []
for folder in sorted(Path("answers").iterdir()):
    receipt, *bodies = ((folder / name).read_bytes() for name in ("receipt.json", "request.json", "response.txt"))
    claims.append(read_claim(read_receipt(receipt, keys), *bodies))
longest = max(claims, key=lambda claim: claim.longest_sequence)
loaded = load(settings := settings_for(longest, Settings(instruction_set=sys.argv[1])))

async def main():
    async with fresh_server(settings, loaded) as server:
        return [await server.rerun(claim) for claim in claims]

used = {"build": build_id(), "kernels": loaded.kernel_build, "torch": torch.__version__}
print(json.dumps(used | {"results": asyncio.run(main())}))
"""


def sampled_request(chance):
    text, most = f"Tell me about {chance.choice(TOPICS)}.", chance.randint(6, 16)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
    tool = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
    anthropic_tool = {"tools": [{"name": "weather", "input_schema": WEATHER}], "tool_choice": {"type": "any"}}
    route, body = chance.choice(
        [
            ("/v1/completions", {"prompt": text, "max_tokens": most, "logprobs": 3, "echo": True}),
            ("/v1/completions", {"prompt": [text, "Once"], "max_tokens": most, "stop": ["."]}),
            (CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 5}),
            (CHAT, chat | {"logprobs": True, "structured_outputs": {"regex": "[A-Z][a-z ]{20,60}"}}),
            (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}}}),
            (CHAT, chat | {"max_tokens": 32, "tools": [tool], "tool_choice": "required"}),
            ("/v1/responses", {"input": text, "max_output_tokens": most}),
            ("/v1/messages", chat),
            ("/v1/messages", chat | {"max_tokens": 32} | anthropic_tool),
        ]
    )
    options = {
        "stream": [False, True],
        "temperature": [0.6, 1, 1.4],
        "top_p": [1, 0.9],
        "top_k": [0, 40],
        "min_p": [0, 0.02],
        "repetition_penalty": [1, 1.2],
        "frequency_penalty": [0, 0.7],
        "presence_penalty": [0, -0.5],
        "seed": [chance.getrandbits(64)],
    }
    return route, body | {name: chance.choice(values) for name, values in options.items()}


def another_build(folder):
    """A copy of Tenure whose source differs by a comment, and whose kernels Clang has built."""
    require(shutil.which("clang"), "Clang")
    package = shutil.copytree(
        ROOT / "src/tenure", folder / "src/tenure", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    with (package / "ops/cli.py").open("a") as file:
        file.write("# A later release.\n")
    build = [sys.executable, ROOT / "setup.py", "-q", "build_ext", "--build-lib", "src", "--build-temp", "objects"]
    subprocess.run(build, cwd=folder, env=os.environ | {"CC": "clang"}, check=True)
    [library] = package.glob("kernels/cpu/*.so")
    assert b"clang version" in library.read_bytes()
    return package.parent


@pytest.mark.long
async def test_a_hundred_sampled_answers_are_identical_on_other_kernels_from_another_compiler(serve, tmp_path):
    other_set = require(NATIVE[1:], "two instruction sets")[-2:][0]  # the baseline is slow, so only if it must be
    source, python = await asyncio.to_thread(another_build, tmp_path), os.environ.get("OTHER_TORCH_PYTHON")
    pools = {"prefill_pool_tokens": 4096, "decode_pool_tokens": 8192}
    server, chance = await serve(model=REAL_MODEL, instruction_set=FASTEST, **pools), random.Random(0)
    responses = []
    for _ in range(9):
        responses += await asyncio.gather(*(served(server, *sampled_request(chance)) for _ in range(11)))
    responses.append(await cut_stream(server, "/v1/completions", {"prompt": "Once", "seed": 0}, 4))
    (tmp_path / "keys.pem").write_text((await server.call("GET", "/v1/signing-keys")).text)
    for number, one in enumerate(responses):
        (folder := tmp_path / f"answers/{number:02}").mkdir(parents=True)
        (folder / "receipt.json").write_text(json.dumps(await receipt_of(server, one.id)))
        bodies = one.save(folder)

    async def as_the_tenant(*words):
        variables = os.environ | {"PYTHONPATH": str(source)}
        options = {"cwd": tmp_path, "env": variables, "check": True, "stdout": subprocess.PIPE}
        return json.loads(
            (await asyncio.to_thread(subprocess.run, [python or sys.executable, *words], **options)).stdout
        )

    found = await as_the_tenant("-c", TENANT, other_set)
    assert Counter(result["result"] for result in found.pop("results")) == {"identical": 100}
    assert found["build"] != build_id()
    assert f"/{other_set}/" in found["kernels"]
    assert (found["torch"] != torch.__version__) == bool(python)
    flags = "--receipt", folder / "receipt.json", *bodies, "--instruction-set", "baseline", "--json"
    by_command = await as_the_tenant("-m", "tenure.ops", "reproduce", *flags)
    assert f"{REAL_MODEL} at the commit {server.parts.loaded[0].commit}" in by_command["explanation"]
    print(f"Served on {server.parts.loaded[0].kernel_build} with torch {torch.__version__}. Reproduced on {found}.")
