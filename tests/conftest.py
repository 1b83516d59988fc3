import gc
import logging
import os
import sys
from pathlib import Path

import psutil
import pytest
from aiohttp import web_app
from hypothesis import HealthCheck, settings

# `python -m pytest` puts the root on the path, where our kernels/ would hide the package that transformers needs.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]

# Tests run side by side, and these libraries' idle threads would spin on each other's cores.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
os.environ.update(RAY_worker_niceness="0")  # at Ray's usual 15, the other tests would starve its workers
gc.disable()  # until the tests are collected, because imports make many objects and little garbage
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

COLLECTED_AT = pytest.StashKey[int]()  # the memory in use after the last collection

pytest_plugins = [
    "tests.support.models",
    "tests.support.shortcuts",
    "tests.support.chance",
    "tests.support.forks",
    "tests.support.families",
    "tests.support.vector_models",
    "tests.support.databases",
    "tests.support.servers",
    "tests.support.witnesses",
    "tests.support.chat",
    "tests.support.processes",
    "tests.support.verifying",
    "tests.support.incidents",
    "tests.support.archives",
    "tests.support.deployment",
    "tests.support.browser",
    "tests.support.cluster",
    "tests.support.hosts",
    "tests.support.containers",
]


def pytest_collection_finish():
    """Tunes memory as a server does. Otherwise each full collection would walk all of torch and transformers."""
    from tenure.ops import host

    host.keep_freed_memory()
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def patience_with_a_busy_disk():
    """A commit can take seconds on a shared machine, and a server would rightly answer 503 meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tenure.engine.audit.log.writer._STALL_SECONDS", 30)
        yield


@pytest.fixture(autouse=True)
def log_levels_as_they_were():
    """Some commands quieten these loggers, and tests run commands in this process."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("tenure", "tenure.engine.guards"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


def pytest_runtest_setup(item):
    """Frees the weights and pools of stopped servers. aiohttp keeps their applications, and they are in cycles too."""
    web_app._cached_build_middleware.cache_clear()
    used, stash = psutil.Process().memory_info, item.config.stash
    if used().rss > stash.get(COLLECTED_AT, 0) + (1 << 30):  # a collection takes longer than most tests
        gc.collect()
        stash[COLLECTED_AT] = used().rss
