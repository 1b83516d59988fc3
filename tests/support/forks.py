"""The `tenure` command as a process that is forked from a template, which has done the seconds of imports already."""

import multiprocessing.forkserver
import os
import subprocess
from contextlib import chdir
from unittest.mock import patch

from tenure.engine.models.files import ModelFiles
from tests.support.models import REAL_MODEL
from tests.support.system import ROOT

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.template", "tests.support.forks"])
FIRST_VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("TENURE_", "OTEL_"))}


def run_in_template(*arguments):
    from tests.support import template

    template.run(*arguments)


class Fork:
    """Has the methods of `subprocess.Popen` that the tests use. Its output is appended to files that must exist."""

    def __init__(self, words, *, env, cwd, stdout, stderr):
        # The template outlives the test that starts it, so it must not take that test's folder or variables.
        tokenizer = ModelFiles.locate(REAL_MODEL).folder
        with chdir(ROOT), patch.dict(os.environ, FIRST_VARIABLES, clear=True, TOKENIZER_FOLDER=str(tokenizer)):
            multiprocessing.forkserver.ensure_running()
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
