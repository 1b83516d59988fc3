"""What the fork server of `tests.support.forks` imports once, and what each of its children then runs."""

import functools
import gc
import importlib
import os
import pkgutil
import sys

import typer

from tenure.ops import cli, loading, process
from tenure.ops.__main__ import main

IMPORTED_ON_DEMAND = [
    "alembic.command",
    "alembic.config",
    "cryptography.x509",
    "psycopg",
    "pyarrow.parquet",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    *(one.name for part in (loading, process) for one in pkgutil.walk_packages(part.__path__, f"{part.__name__}.")),
]

gc.disable()
for name in IMPORTED_ON_DEMAND:
    importlib.import_module(name)
typer.main.get_command = functools.cache(typer.main.get_command)
typer.main.get_command(cli.app)
gc.freeze()  # a collection in a child would copy every page that holds an object
gc.enable()


def run(words, variables, folder, stdout, stderr):
    for descriptor, file in ((1, stdout), (2, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv = ["tenure", *words]
    main()
