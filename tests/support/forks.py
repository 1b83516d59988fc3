"""The `tenure` command as a process that is forked from a template, which has done the seconds of imports already."""

import multiprocessing.forkserver
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest

from tenure.engine.models.files import ModelFiles
from tenure.ops.storage import spread
from tests.support.models import REAL_MODEL
from tests.support.system import ROOT

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.template", "tests.support.forks"])
FIRST_VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("TENURE_", "OTEL_"))}


def run_in_template(*arguments):
    from tests.support import template

    multiprocessing.forkserver._forkserver.ensure_running = lambda: None  # its own template is running
    with patch.object(spread, "ProcessPoolExecutor", forked_pool):
        template.run(*arguments)


def start_template():
    """It outlives the test that starts it, so it must not take that test's folder or variables."""
    tokenizer = ModelFiles.locate(REAL_MODEL).folder
    with chdir(ROOT), patch.dict(os.environ, FIRST_VARIABLES, clear=True, TOKENIZER_FOLDER=str(tokenizer)):
        multiprocessing.forkserver.ensure_running()


def forked_pool(size, context, prepare):
    """Replay's processes come from the template too. Those of a command that starts cold are still spawned."""
    return ProcessPoolExecutor(size, CONTEXT, _prepare_like, (dict(os.environ), Path.cwd(), prepare))


def _prepare_like(variables, folder, prepare):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    prepare()


@pytest.fixture(scope="session", autouse=True)
def replay_in_forks():
    def pool(*arguments):
        start_template()
        return forked_pool(*arguments)

    with patch.object(spread, "ProcessPoolExecutor", pool):
        yield


class Fork:
    """Has the methods of `subprocess.Popen` that the tests use. Its output is appended to files that must exist."""

    def __init__(self, words, *, env, cwd, stdout, stderr):
        start_template()
        self._words = words
        self._process = CONTEXT.Process(target=run_in_template, args=(words, env, cwd, stdout, stderr))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._words, timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
