"""What can be shown of the GPU path with no GPU, beyond tests/gpu."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.devices import triton_kernels
from tests.support.models import with_tokenizer, write_random_model
from tests.support.processes import environment
from tests.support.system import ROOT

# The most shared memory that one block may have, by compute capability: A100, A10, L40S, H100, B200 and RTX 5090.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(capability, dtype, tmp_path):
    triton_kernels()
    command = [sys.executable, ROOT / "tests/kernels/compile_triton.py", str(capability), dtype]
    made = json.loads(
        subprocess.check_output(command, env=environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))
    )

    source = "".join(path.read_text() for path in (ROOT / "kernels/gpu").glob("*.py"))
    launched = {name for name in re.findall(r"def (_\w+)\(", source) if re.search(rf"\b{name}\[", source)}
    assert {name for name, _, _ in made} == launched
    assert [kernel for kernel in made if kernel[1] > SHARED_BYTES[capability] or not kernel[2]] == []


def test_the_gpu_check_needs_only_torch_triton_numpy_and_pytest():
    triton_kernels()
    absent = [
        "aiohttp",
        "cryptography",
        "hypothesis",
        "msgspec",
        "opentelemetry",
        "pydantic",
        "safetensors",
        "sqlalchemy",
        "xxhash",
    ]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    chosen = ["-c", "tests/gpu/pytest.ini", "tests/gpu", "-k", "benchmark or between_the_pools"]
    subprocess.run(
        [sys.executable, "-P", "-c", script, *chosen],
        cwd=ROOT,
        check=True,
        env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
    )


@pytest.mark.long
async def test_a_whole_server_generates_on_the_triton_kernels(serve, tmp_path, real_checkpoint):
    triton_kernels()
    folder = with_tokenizer(
        write_random_model(tmp_path / "model", "qwen3", num_hidden_layers=1).folder, real_checkpoint
    )
    answers = []
    for kernels in ("triton", "reference"):
        server = await serve(model=str(folder), kernels=kernels, dtype="float32", data_dir=tmp_path / kernels)
        reply = await server.complete(list(range(5, 25)), max_tokens=3, seed=1, logprobs=0, ignore_eos=True)
        assert (await server.call("GET", f"/v1/receipts/{reply.request_id}")).json["verdict"] == "clean"
        answers.append(reply.json["choices"][0]["logprobs"])
    assert answers[0]["tokens"] == answers[1]["tokens"]
    assert answers[0]["token_logprobs"] == pytest.approx(answers[1]["token_logprobs"], abs=1e-4)
