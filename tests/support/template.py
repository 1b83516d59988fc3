"""What the fork server of `tests.support.forks` prepares once, and what each of its children then runs."""

import gc
import importlib
import io
import os
import pkgutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tenure.engine.models.files import ModelFiles
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops import cli, loading, process
from tenure.ops.__main__ import main
from tests.support import chance, shortcuts
from tests.support.models import with_tokenizer

IMPORTED_ON_DEMAND = [
    "cryptography.x509",
    "psycopg",
    "pyarrow.parquet",
    "sqlalchemy.dialects.postgresql",
    *(one.name for part in (loading, process) for one in pkgutil.walk_packages(part.__path__, f"{part.__name__}.")),
]


def warm_up(folder):
    """Fills the shortcuts with the common queries and the tiny model's tokenizer. It leaves no file open."""
    for words in ("tenants create acme", "audit verify", "audit affected"):
        with redirect_stdout(io.StringIO()):
            cli.app([*words.split(), "--data-dir", str(folder / "data")], standalone_mode=False)

    with_tokenizer(folder, ModelFiles("real", Path(os.environ["TOKENIZER_FOLDER"])))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    files = ModelFiles("tiny", folder)
    ChatTemplate(files, vocabulary := Vocabulary(files))
    assert Grammars(vocabulary, files.end_tokens()).tokenizer


def run(words, variables, folder, stdout, stderr):
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv = ["tenure", *words]
    chance.seed_everything(pytest.MonkeyPatch())
    main()


gc.disable()
for name in IMPORTED_ON_DEMAND:
    importlib.import_module(name)
shortcuts.remember_results(pytest.MonkeyPatch())
with tempfile.TemporaryDirectory() as scratch:
    warm_up(Path(scratch))
gc.freeze()  # a collection in a child would copy every page that holds an object
gc.enable()
