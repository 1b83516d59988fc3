"""The verifier is a small distribution of its own."""

import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv

import pytest

import tenure
from tests.support.system import ROOT


def test_it_has_tenures_version_and_at_most_three_of_tenures_dependencies():
    own, whole = (tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in (ROOT / "verify", ROOT))
    assert own["version"] == tenure.__version__
    assert len(own["dependencies"]) <= 3
    assert set(own["dependencies"]) <= set(whole["dependencies"])


@pytest.mark.long
def test_installed_alone_it_checks_the_receipts_of_earlier_releases(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "verify", "source/verify", symlinks=True)
    shutil.copy(ROOT / "LICENSE", "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", "dist", "source/verify"], check=True)
    venv.create("venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", "venv"]
    subprocess.run([*pip, "install", "-c", ROOT / "constraints.txt", *tmp_path.glob("dist/*.whl")], check=True)
    installed = {each["name"] for each in json.loads(subprocess.check_output([*pip, "list", "--format", "json"]))}
    assert installed == {"tenure-verify", "cryptography", "msgspec", "rfc8785", "cffi", "pycparser"}
    [licence] = tmp_path.glob("venv/lib/*/site-packages/tenure_verify-*/licenses/LICENSE")
    assert licence.read_text() == (ROOT / "LICENSE").read_text()

    for release in ("format_1", "format_2"):
        with tarfile.open(ROOT / "tests/releases" / release / "served.tar.xz") as archive:
            archive.extractall(release, filter="data")
        keys = [f"--public-key={file}" for file in tmp_path.glob(f"{release}/data/checkpoints/keys/*.pem")]
        receipt = json.loads((tmp_path / release / "expected.json").read_text())["receipts"][0]
        for status, saved in enumerate([receipt, receipt | {"tenant": "someone else"}]):
            command = ["venv/bin/tenure-verify", "receipt", "-", *keys]
            assert subprocess.run(command, input=json.dumps(saved).encode(), check=False).returncode == status
