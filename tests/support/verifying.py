"""Runs `tenure-verify` in the test's own process."""

import asyncio
import json

import pytest

from tenure.verify.command import main


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    """Returns the JSON that it prints. A word that is bytes or a dict is saved, and stands for its file."""
    monkeypatch.delenv("TENURE_API_KEY", raising=False)

    def saved(number, word):
        if not isinstance(word, bytes | dict):
            return str(word)
        (file := tmp_path / f"word-{number}").write_bytes(
            word if isinstance(word, bytes) else json.dumps(word).encode()
        )
        return str(file)

    async def run(*words, status=0, as_json=True):
        capsys.readouterr()
        got = await asyncio.to_thread(main, [*(saved(*each) for each in enumerate(words)), *["--json"] * as_json])
        printed = capsys.readouterr().out
        assert got == status, printed
        return json.loads(printed) if as_json else printed

    return run
