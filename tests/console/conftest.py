import functools
from types import SimpleNamespace

import httpx2 as httpx
import pytest

from tenure.engine.audit.log import control
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.keys import Role
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tests.support.certificates import write_certificate


@pytest.fixture
def deploy(launch, tiny_model, tmp_path):
    """Starts a server process, with an admin of each role. With a `database_url`, it also speaks TLS."""

    def start(*flags, database_url=None):
        settings, trust = Settings(data_dir=tmp_path / "data", database_url=database_url), False

        def change(action, *arguments):
            with open_database(settings, create=True) as database, control.change(database, "test") as transaction:
                return action(transaction, *arguments)

        keys = {role.value: change(accounts.create_admin, f"the {role}", role).api_key for role in Role}
        flags = flags or ("--model", tiny_model, "--served-model-name", "tiny")
        if database_url:
            trust = write_certificate(tmp_path)
            flags += "--database-url", database_url, "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key"
        server = launch(*flags)
        console = server.printed("console")
        send = functools.partial(httpx.request, verify=trust, trust_env=False, timeout=60)

        def complete(key, headers=(), **body):
            body = {"prompt": [5] * 99, "max_tokens": 1} | body
            return send("POST", f"{server.url}/v1/completions", json=body, headers={"x-api-key": key, **dict(headers)})

        def ask(method, path, **body):
            url = console.removesuffix("/console") + path
            return (
                send(method, url, json=body or None, headers={"x-api-key": keys["operator"]}).raise_for_status().json()
            )

        return SimpleNamespace(server=server, console=console, keys=keys, change=change, complete=complete, ask=ask)

    return start
