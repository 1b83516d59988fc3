"""Real databases: SQLite files, and a PostgreSQL server of the tests' own."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text

from tenure.engine.audit import control
from tenure.engine.audit.store import append_facts
from tenure.ops.data_dir import DataDir
from tenure.ops.settings import Settings
from tests.support.system import free_port, require


def query(database, sql, **parameters):
    with database.read() as connection:
        return connection.execute(text(sql), parameters).all()


def store_chain(database, facts, instance="here"):
    with control.change(database, "test") as change:
        return append_facts(change.connection, control.open_chain(change, instance=instance).chain, facts)


@pytest.fixture(scope="session")
def postgres():
    """A function that makes a new, empty database and returns its URL."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    programs = Path(require(initdb, "PostgreSQL's server programs")).parent
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    port, numbers = free_port(), itertools.count()

    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        def new_database():
            name = f"test{next(numbers)}"
            with admin.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {name}")
            return f"postgresql://tenure@127.0.0.1:{port}/{name}"

        run("initdb", "--username=tenure", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "-l", f"{folder}/log", "-o", f"-p {port} -h 127.0.0.1 -k {folder} -F")
        admin = create_engine(f"postgresql+psycopg://tenure@127.0.0.1:{port}/postgres", isolation_level="AUTOCOMMIT")
        try:
            yield new_database
        finally:
            admin.dispose()
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return request.getfixturevalue("postgres")() if request.param == "postgresql" else None


@pytest.fixture
def any_database(tmp_path, database_url):
    with DataDir(Settings(data_dir=tmp_path, database_url=database_url)).database(create=True) as database:
        yield database


@pytest.fixture
def database(tmp_path):
    with DataDir(Settings(data_dir=tmp_path)).database(create=True) as database:
        yield database
