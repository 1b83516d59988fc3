"""The `tenure` command, run as a user runs it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import pytest

from tests.support.forks import Fork
from tests.support.system import wait_for

TENURE = str(Path(sys.executable).with_name("tenure"))
DEFAULT_PROGRAM = None
READ_LATE = "TENURE_", "OTEL_", "HF_"  # variables that none of the template's imports read


def environment(**extra):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("TENURE_", "OTEL_"))}
    return own | {"TENURE_RECHECK_SHARE": "0"} | extra


def start(words, *, program, variables, cwd, stdout, stderr):
    """Forks the template, unless there is a `program` to run, or a variable that an import might read."""
    words, options = list(map(str, words)), {"env": environment(**variables), "cwd": cwd}
    with stdout.open("a") as printed, stderr.open("a") as errors:
        if (program := program or DEFAULT_PROGRAM) or not all(name.startswith(READ_LATE) for name in variables):
            return subprocess.Popen([*(program or [TENURE]), *words], stdout=printed, stderr=errors, **options)
        return Fork(words, stdout=stdout, stderr=stderr, **options)


class Command:
    def __init__(self, data_dir):
        self.data_dir = data_dir

    def __call__(self, *words, status=0, **variables):
        words = [*words, "--data-dir", self.data_dir]
        with tempfile.TemporaryDirectory() as folder:
            stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
            process = start(words, program=None, variables=variables, cwd=Path.cwd(), stdout=stdout, stderr=stderr)
            try:
                result = subprocess.CompletedProcess(words, process.wait(), stdout.read_text(), stderr.read_text())
            finally:
                process.kill()
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)


class ServerProcess:
    def __init__(self, words, log, variables, program=None):
        self._log = log
        log.write_text("")
        self.process = start(words, program=program, variables=variables, cwd=log.parent, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_ready(self):
        wait_for(lambda: "ready at" in self.output or self.process.poll() is not None, seconds=200)
        assert self.process.poll() is None, self.output
        self.url = self.printed("Tenure is ready at")
        return self

    def printed(self, label):
        return re.search(rf"^ *{label} +(\S.*)$", self.output, re.MULTILINE)[1]

    def sdk(self, key, strict=True):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=strict)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def tenure(tmp_path):
    return Command(tmp_path / "data")


@pytest.fixture
def launch(tmp_path):
    servers = []

    def serve(*flags, program=None, **variables):
        places = ["--data-dir", tmp_path / "data", "--port", 0, "--admin-port", 0]
        pools = ["--prefill-pool-tokens", 2048, "--decode-pool-tokens", 4096]
        variables = {"TENURE_THREADS": "1"} | variables  # tests run side by side, so a second thread would mostly spin
        log = tmp_path / f"server-{len(servers)}.log"
        servers.append(ServerProcess(["serve", *places, *pools, *flags], log, variables, program))
        return servers[-1].wait_until_ready()

    yield serve
    for server in servers:
        server.kill()
