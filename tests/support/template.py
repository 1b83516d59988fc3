"""What the fork server of `tests.support.forks` imports once, and what each of its children then runs."""

import gc
import importlib
import os
import pkgutil
import sys

from tenure.ops import cli, serving  # noqa: F401
from tenure.ops.__main__ import main

IMPORTED_ON_DEMAND = [
    "alembic.command",
    "alembic.config",
    "cryptography.x509",
    "psycopg",
    "pyarrow.parquet",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    *(module.name for module in pkgutil.walk_packages(serving.__path__, f"{serving.__name__}.")),
]

gc.disable()
for name in IMPORTED_ON_DEMAND:
    importlib.import_module(name)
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
