"""The kernels give the golden vectors on Arm: cross-compiled, and run under qemu."""

import functools
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.arithmetic import golden
from tests.arithmetic.extension import described
from tests.support.models import kernels_named
from tests.support.system import ROOT, require

native = pytest.importorskip("tenure.kernels.cpu._native")
emulating = pytest.importorskip("tests.arithmetic.arm.emulator").emulating
pytestmark = pytest.mark.skipif(platform.machine() in ("aarch64", "arm64"), reason="the vectors run natively here")

HARNESS = Path(__file__).with_name("arm")
COMPILERS = {"gcc": ["aarch64-linux-gnu-gcc"], "clang": ["clang", "--target=aarch64-linux-gnu"]}
# Each instruction set runs on an early processor that has it, where a later instruction would be illegal.
PROCESSORS = {"neon-dotprod": "neoverse-n1", "neon": "cortex-a53", "baseline": "cortex-a53"}
VECTORS = golden.read()
QUICK = ["llama-float32-140", "llama-bfloat16-int4-100", "qwen3_moe-w4a16-bfloat16-24", "deepseek_v3-bfloat16-int8-24"]
QUICK += ["qwen3_next-bfloat16-60", "llama-gptq-by-row-bfloat16-12", "qwen3_moe-mxfp4-bfloat16-24", "bert-bfloat16-24"]
QUICK += ["deepseek_v3-lora-bfloat16-24"]
each_compiler = pytest.mark.parametrize(
    "compiler", [pytest.param(name, marks=pytest.mark.xdist_group(f"arm-{name}")) for name in COMPILERS]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Builds the extension as setup.py describes it, but for the level, into a program. Any warning fails the build."""

    @functools.cache
    def built(compiler, level):
        require(shutil.which("qemu-aarch64"), "qemu-user")
        require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
        require(shutil.which(COMPILERS[compiler][0]), compiler)
        extension, program = described(), tmp_path_factory.mktemp("arm") / "server"
        flags = [*extension.extra_compile_args, level, "-Wall", "-Werror", "-static", f"-I{HARNESS}"]
        sources = [*extension.sources, HARNESS / "server.c"]
        subprocess.run([*COMPILERS[compiler], *flags, *sources, "-lm", "-o", program], check=True, cwd=ROOT)
        return program

    return built


def check(server, instruction_set, vector, folder):
    with emulating(server, PROCESSORS[instruction_set]):
        found = vector.by_engine(vector.files(folder), kernels_named(instruction_set, threads=3))
    assert found == VECTORS[vector], f"{vector} on {instruction_set}"


def test_a_processor_gets_its_instruction_sets_and_they_give_a_vector_of_each_width(server, tmp_path):
    """This is one test, so that one worker builds the program. Optimising it would take ten times as long."""
    for processor, expected in [("max", list(PROCESSORS)), ("cortex-a53", ["neon", "baseline"])]:
        with emulating(server("gcc", "-O0"), processor):
            assert native.instruction_sets() == expected
    by_name = {str(vector): vector for vector in VECTORS}
    for name in QUICK:
        for instruction_set in ("neon-dotprod", "neon"):
            check(server("gcc", "-O0"), instruction_set, by_name[name], tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("instruction_set", PROCESSORS)
@each_compiler
def test_an_optimised_build_gives_every_vector(server, compiler, instruction_set, tmp_path):
    """A published model takes minutes, so only the instruction set of Macs and Graviton runs it."""
    for vector in VECTORS:
        if vector.model not in golden.PUBLISHED or instruction_set == "neon-dotprod":
            check(server(compiler, "-O3"), instruction_set, vector, tmp_path)


@pytest.mark.long
@each_compiler
def test_an_optimised_build_passes_the_tests_of_awkward_numbers(server, compiler):
    files = [HARNESS.with_name(f"test_{name}.py") for name in ("functions", "operations", "sampling", "models")]
    plugin = ["-p", "tests.arithmetic.arm.plugin", f"--arm-server={server(compiler, '-O3')}"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *plugin, *files], check=True, cwd=ROOT)
