"""Real databases: SQLite files, and a PostgreSQL server of the tests' own."""

import itertools
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import text

from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import append_facts
from tenure.engine.audit.records.actions import ChainOpened
from tenure.engine.audit.records.facts import Note
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tests.support.system import free_port, require


def query(database, sql, **parameters):
    with database.read() as connection:
        return connection.execute(text(sql), parameters).all()


def store_chain(database, facts, instance="here"):
    with control.change(database, "test") as change:
        return append_facts(change.connection, open_chain(change, instance=instance).chain, facts)


class Postgres:
    def __init__(self, folder, host, primary=None):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        self._programs = Path(require(initdb, "PostgreSQL's server programs")).resolve().parent
        self._folder, self._numbers, port = folder, itertools.count(), free_port()
        self._address = f"{host}:{port}"
        self._options = f"-p {port} -h {host} -k {folder} -F -c jit=off -c autovacuum=off"
        self._as_owner = []
        if os.geteuid() == 0:  # The server refuses to run as root.
            shutil.chown(folder, "postgres")
            # With `user=`, subprocess would fork, which fails once this process has mapped more than the machine holds.
            self._as_owner = ["setpriv", "--reuid=postgres"]
        if primary:
            source = f"--dbname={primary.url_of('postgres')}"
            self._run("pg_basebackup", source, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            return
        self._run("initdb", "--username=tenure", "--auth=trust", "--encoding=UTF8", "--no-sync")
        Path(folder, "data/pg_hba.conf").write_text("host all all samenet trust\nhost replication all samenet trust\n")

    def __call__(self):
        """Makes a new, empty database and returns its URL."""
        name = f"test{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url_of(name)

    def url_of(self, name):
        return f"postgresql://tenure@{self._address}/{name}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url_of(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def require_passwords(self):
        """Only the role that `execute` uses is still trusted."""
        rules = "host all tenure samenet trust\nhost all all samenet scram-sha-256\n"
        Path(self._folder, "data/pg_hba.conf").write_text(rules)
        self._run("pg_ctl", "reload")

    def start(self):
        self._run("pg_ctl", "start", "-l", f"{self._folder}/log", "-o", self._options)

    def promote(self):
        self._run("pg_ctl", "promote")

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    @property
    def is_running(self):
        return Path(self._folder, "data/postmaster.pid").exists()

    def _run(self, program, *arguments):
        command = [*self._as_owner, self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres(host="127.0.0.1", primary=None):
    """With a `primary`, the server is a standby of that one."""
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder, host, primary)
        server.start()
        try:
            yield server
        finally:
            if server.is_running:
                server.crash()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres")() if request.param == "postgresql" else None


@pytest.fixture
def any_database(tmp_path, database_url):
    with open_database(Settings(data_dir=tmp_path, database_url=database_url), create=True) as database:
        yield database


@pytest.fixture
def database(tmp_path):
    with open_database(Settings(data_dir=tmp_path), create=True) as database:
        yield database


def open_chain(change, instance="here", **fields):
    return change.open_chain(ChainOpened.of({"instance": instance, **fields}))


def made_up_note(kind, **detail):
    return Note(kind, None, None, json.dumps(detail))
