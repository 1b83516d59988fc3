"""Work that a server does once, and that the hundreds of servers in the tests would each repeat."""

import functools
import os
import sqlite3
from pathlib import Path

import pytest
import typer
from llguidance import LLTokenizer
from sqlalchemy import Engine, create_engine, event
from sqlalchemy.util import LRUCache

from tenure.engine.audit.log import sqlite_file
from tenure.engine.models import files
from tenure.gateway.chat import grammar
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.migrations import schema
from tests.support.models import REAL_MODEL
from tests.support.vector_models import REAL_EMBEDDER


@pytest.fixture(scope="session", autouse=True)
def remembered_results():
    """A command in a process of its own still asks the hub and runs the migrations."""
    with pytest.MonkeyPatch.context() as patch:
        remember_results(patch)
        ask_the_hub_once(patch)
        migrate_an_empty_sqlite_file_once(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell the difference. A command or server in a process of its own does wait."""
    configure = sqlite_file.configure

    @functools.wraps(configure)
    def configure_without_syncing(connection, record):
        connection.execute("PRAGMA synchronous = OFF")
        configure(connection, record)
        connection.execute("PRAGMA synchronous = OFF")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite_file, "configure", configure_without_syncing)
        patch.setattr(os, "fsync", os.fstat)
        yield


def remember_results(patch):
    """Each of these keeps a result of the real code, and hands it out again for the same input."""
    load_each_vocabulary_once(patch)
    index_each_vocabulary_once(patch)
    compile_each_statement_once()
    patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))


def ask_the_hub_once(patch):
    download = files._download
    remembered = functools.cache(download)

    def download_once(name, patterns, revision):
        return (remembered if name in (REAL_MODEL, REAL_EMBEDDER) else download)(name, tuple(patterns), revision)

    patch.setattr(files, "_download", download_once)


def load_each_vocabulary_once(patch):
    load, make_encoder = Vocabulary.__init__, Vocabulary.literal_encoder
    vocabularies, encoders = LRUCache(8), LRUCache(8)

    def load_once(vocabulary, checkpoint):
        family = checkpoint.read_json("config.json", required=False).get("model_type")
        sources = sorted(
            filter(Path.is_file, [*checkpoint.folder.glob("*token*"), *checkpoint.folder.glob("*sentence*")])
        )
        key = family, *((file.name, file.read_bytes()) for file in sources)
        if key not in vocabularies:
            load(vocabulary, checkpoint)
            vocabularies[key] = dict(vars(vocabulary))
        vars(vocabulary).update(vocabularies[key])

    def make_encoder_once(vocabulary, tags):
        if (key := (vocabulary.definition, frozenset(tags))) not in encoders:
            encoders[key] = make_encoder(vocabulary, tags)
        return encoders[key]

    patch.setattr(Vocabulary, "__init__", load_once)
    patch.setattr(Vocabulary, "literal_encoder", make_encoder_once)


def index_each_vocabulary_once(patch):
    @functools.lru_cache(8)
    def index(definition, size, end_tokens):
        return LLTokenizer(definition, size, list(end_tokens) or None)

    patch.setattr(grammar, "LLTokenizer", lambda definition, size, ends: index(definition, size, tuple(ends or ())))


def migrate_an_empty_sqlite_file_once(patch):
    upgrade = schema.upgrade

    @functools.cache
    def statements():
        driver = sqlite3.connect(":memory:")
        with create_engine("sqlite://", creator=lambda: driver).begin() as connection:
            upgrade(connection)
        script = []
        for kind, name, sql in driver.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"):
            script.append((sql, ()))
            if kind == "table" and (rows := driver.execute(f"SELECT * FROM {name}").fetchall()):
                script.append((f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows))
        return script

    def upgrade_quickly(connection):
        if connection.dialect.name != "sqlite" or connection.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
            upgrade(connection)
            return
        for statement, rows in statements():
            connection.exec_driver_sql(statement, rows)

    patch.setattr(schema, "upgrade", upgrade_quickly)


class SharedStatements(LRUCache):
    """SQLAlchemy's key begins with an engine's own dialect object. Here the dialect's name stands in for that."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


def compile_each_statement_once():
    shared = SharedStatements(2000)
    event.listen(Engine, "engine_connect", lambda connection: connection.execution_options(compiled_cache=shared))
