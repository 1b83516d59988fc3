"""What can be shown of the GPU path with no GPU, beyond tests/gpu."""

import ast
import hashlib
import json
import re
import subprocess
import sys

import pytest
import torch

from tenure.ops.loading import sizing
from tests.support.devices import triton_kernels
from tests.support.models import with_tokenizer, write_random_model
from tests.support.processes import environment
from tests.support.system import ROOT

# The most shared memory that one block may have, by compute capability: A100, A10, L40S, H100, B200 and RTX 5090.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}

# The version of the GPU's arithmetic, and a digest of the code that was last known to give that version's bits.
REVIEWED = 1, "5b5399a322f3b284"
DECIDING_NO_BIT = "backend.py", "checksum.py", "memory.py", "tables.py"


def code_of(node):
    """Without comments, docstrings or layout, and without the empty fields that each release of Python adds."""
    if isinstance(node, list):
        return [code_of(one) for one in node if not (isinstance(one, ast.Expr) and isinstance(one.value, ast.Constant))]
    if isinstance(node, ast.AST):
        fields = {name: code_of(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        return [type(node).__name__, fields]
    return repr(node)


def digest_of(sources):
    code = [code_of(ast.parse(source).body) for source in sources]
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()[:16]


def test_the_kernels_do_not_change_without_a_look_at_their_arithmetics_version():
    folder = ROOT / "kernels/gpu"
    version = int(re.search(r"^ARITHMETIC_VERSION = (\d+)", (folder / "backend.py").read_text(), re.MULTILINE)[1])
    paths = [*sorted(folder.glob("*.py")), ROOT / "kernels/torch_logits.py"]
    digest = digest_of(path.read_text() for path in paths if path.name not in DECIDING_NO_BIT)
    assert (version, digest) == REVIEWED, (
        "The GPU's kernels have changed. Unless you are sure that no bit of any result has, raise ARITHMETIC_VERSION "
        "in kernels/gpu/backend.py and say in CHANGELOG.md that GPUs' fingerprints change. Otherwise canaries will "
        f"raise false alarms after an upgrade. Either way, set REVIEWED in this file to that version and {digest!r}."
    )


def test_only_code_counts_as_a_change_of_a_kernel():
    plain, worded = "def f(x):\n return x*2+1", '"""A file."""\ndef f(x):\n    """Why."""\n    return x * 2 + 1  # how'
    assert digest_of([plain]) == digest_of([worded]) != digest_of([plain.replace("2", "2.0")])


def test_a_gpus_arithmetic_names_what_decides_its_bits_and_no_build(monkeypatch):
    kernels, triton = type(triton_kernels()), sys.modules["triton"]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu128")
    assert kernels(torch.device("cuda")).arithmetic == f"gpu-{REVIEWED[0]}/NVIDIA H100/triton-3.6.0/torch-2.11.0+cu128"


def test_there_is_room_for_the_drafts_of_any_step_that_is_planned():
    triton_kernels()
    from tenure.kernels.gpu.translation import MOST_TENTATIVE

    assert 2 * sizing.GPU.free_rows <= MOST_TENTATIVE


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(capability, dtype, tmp_path):
    triton_kernels()
    command = [sys.executable, "-m", "tests.kernels.compile_triton", str(capability), dtype]
    made = json.loads(
        subprocess.check_output(
            command, cwd=ROOT, env=environment(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
        )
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
