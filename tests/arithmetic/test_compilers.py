"""GCC and Clang give the same bits at every level of optimisation."""

import importlib.util
import shutil
import subprocess
import sysconfig

import pytest

from tests.arithmetic import golden
from tests.arithmetic.extension import described
from tests.arithmetic.models import MODELS
from tests.support.models import NATIVE_NAMES, kernels_named
from tests.support.system import ROOT, require

LEVELS = ["-O0", "-O1", "-O2", "-O3", "-Os", "-O3 -march=native"]


def built(compiler, level, library):
    """The extension as setup.py describes it, but for the level. Any warning fails the build."""
    extension = described()
    flags = [*extension.extra_compile_args, *level.split(), "-Wall", "-Werror", f"-I{sysconfig.get_path('include')}"]
    libraries = [f"-l{name}" for name in extension.libraries]
    command = [compiler, "-shared", "-fPIC", *flags, *extension.sources, *libraries, "-o", library]
    subprocess.run(command, check=True, cwd=ROOT)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(extension.name, library))


@pytest.mark.long
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_every_instruction_set_of_a_build_gives_the_small_vectors(compiler, level, tmp_path, monkeypatch):
    installed = pytest.importorskip("tenure.kernels.cpu._native")
    build = built(require(shutil.which(compiler), compiler), level, tmp_path / "_native.so")
    for name, value in vars(build).items():
        monkeypatch.setattr(installed, name, value)
    monkeypatch.setattr("tenure.kernels.cpu.packing.limit_weights", build.limit_weights)
    assert build.__file__ == str(tmp_path / "_native.so")
    assert build.instruction_sets() == NATIVE_NAMES

    for vector, digests in golden.read().items():
        if vector.model in MODELS:
            found = vector.by_each(vector.files(tmp_path), [kernels_named(name) for name in NATIVE_NAMES])
            assert dict(zip(NATIVE_NAMES, found, strict=True)) == dict.fromkeys(NATIVE_NAMES, digests), vector
