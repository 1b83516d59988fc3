"""Each way of installing gives a server that runs from anywhere. These build the last commit, not the working tree."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.processes import environment
from tests.support.system import ROOT


@pytest.mark.parametrize(
    ("source", "kernels"),
    [
        ("wheel", "native"),
        pytest.param("git", "native", marks=pytest.mark.long),
        pytest.param("no compiler", "reference", marks=pytest.mark.long),
    ],
)
def test_an_installed_tenure_serves_from_another_directory(launch, monkeypatch, tmp_path, tiny_model, source, kernels):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it might lead to this checkout
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        # Optimising the kernels takes a minute, and is left to the install from git.
        (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0 -g0\n')
        compiler.chmod(0o755)
        monkeypatch.setenv("CC", str(compiler))
        # It is built by way of an sdist. Only the other two sources download the build's requirements.
        subprocess.run(
            [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, tmp_path / "clone"], check=True
        )
        [target] = tmp_path.glob("*.whl")

    # The new environment borrows the dependencies, but not the .pth file that leads to this checkout.
    venv.create(tmp_path / "venv", symlinks=True)
    variables = environment(CC="/nonexistent/cc") if source == "no compiler" else environment()
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv"]
    subprocess.run([*pip, "install", "--no-deps", "--no-cache-dir", target], check=True, env=variables)
    [site] = (tmp_path / "venv/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    server = launch("--model", tiny_model, "--quickstart", program=(tmp_path / "venv/bin/tenure",))
    assert server.printed("kernels").startswith(kernels)
    subprocess.run([tmp_path / "venv/bin/tenure-verify", "--help"], check=True)
    static = ROOT / "gateway/console/static"
    for file in static.rglob("*.*"):
        assert (site / "tenure/gateway/console/static" / file.relative_to(static)).is_file()
    with server.sdk(server.printed("tenant key")) as sdk:
        assert (
            sdk.completions.create(model=str(tiny_model), prompt="Hi", max_tokens=3, seed=1).usage.completion_tokens
            == 3
        )
