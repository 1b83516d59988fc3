"""The lines of docs/migrating.md#behind-litellm, run with a real LiteLLM proxy in front of the server."""

import asyncio
import json
import re
import secrets
import shlex
import socket
import subprocess
import sys

import platformdirs
import pytest
import yaml

from tests.releases.surface import run
from tests.support.bodies import Served, receipt_of
from tests.support.pages import section
from tests.support.servers import Reply
from tests.support.system import eventually, free_port

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("litellm")]  # so that LiteLLM is installed once

PAGE = section("migrating.md", "Behind LiteLLM")
CREATE_TENANT, CONFIG, HOOK, START = re.findall(r"```\w+\n([^`]*)```", PAGE)
CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
CALLS = [(route, stream) for route in ROUTES for stream in (False, True)]
ANSWER = "Quill"
# LiteLLM's own keys need PostgreSQL and a database engine that it downloads, so this tells it who owns each key.
KEY_OWNERS = """
from litellm.proxy._types import UserAPIKeyAuth

async def look_up(request, api_key):
    owners = {"sk-ann": "ann", "sk-bob": "bob", "sk-nobody": None, "sk-nobody-else": None}
    return UserAPIKeyAuth(api_key=api_key, user_id=owners[api_key])
"""
# Each of these is a file that LiteLLM would otherwise fetch from its maker.
LOCAL_FILES = "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"


@pytest.fixture(scope="session")
def installed():
    """The folder is kept between runs. Delete it to try the newest version."""
    folder = platformdirs.user_cache_path("tenure-test-litellm")
    if not (folder / "done").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-qU", "--target", folder, "litellm[proxy]"], check=True
        )
        (folder / "done").touch()
    return folder


def body_for(route, prompt, **fields):
    conversation = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 20}
    own = {COMPLETIONS: {"prompt": prompt}, RESPONSES: {"input": prompt}}.get(route, conversation)
    return {"model": "tenure"} | own | fields


def claiming(route, user):
    return {"metadata": {"user_id": user}} if route == MESSAGES else {"user": user}


def new_prompt():
    return secrets.token_hex(60)


class Proxy:
    def __init__(self, server, url, tenant_key):
        self.server, self.url, self.tenant_key = server, url, tenant_key

    async def post(self, caller, route, body):
        headers = {"authorization": f"Bearer sk-{caller}"}
        async with self.server.http.post(self.url + route, json=body, headers=headers) as response:
            return Reply(response.status, response.headers, await response.text())

    async def logged(self):
        """The id and the cached tokens of each request that Tenure has answered, oldest first."""
        await eventually(lambda: not self.server.service.intake.in_flight)
        await self.server.service.audit.log.durable(self.server.service.audit.log.last_seq)
        return self.server.sql("SELECT request_id, cached_tokens FROM responses ORDER BY started_at")

    async def hits(self, caller, route, body):
        """Whether Tenure took any of the prompt from its prefix cache."""
        before = len(await self.logged())
        reply = await self.post(caller, route, body)
        assert reply.status == 200, reply.text
        [(_, cached_tokens)] = (await self.logged())[before:]
        return cached_tokens > 0

    async def requests_of(self, user):
        usage = await self.server.call("GET", f"/v1/usage?user={user}", key=self.tenant_key)
        return sum(row["requests"] for row in usage.json["rows"])

    async def refusals(self):
        metrics = (await self.server.ask("GET", "/metrics")).text
        return float(re.search(r'tenure_refusals_total{code="rate_limit_exceeded",tenant="litellm"} (.*)', metrics)[1])

    async def update_tenant(self, **changes):
        assert (await self.server.ask("PATCH", "/admin/tenants/litellm", **changes)).status == 200


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
async def start_proxy(server, installed, tmp_path):
    """Follows the guide. `without` names lines to leave out of its config, and `settings` adds to litellm_settings."""
    processes = []

    async def start(without=(), **settings):
        server.says(ANSWER)
        words = *shlex.split(CREATE_TENANT)[1:], "--data-dir", tmp_path / "data"
        tenant_key = (await asyncio.to_thread(run, *words))[1]["api_key"]
        await server.service.controls.reloaded()

        text = "\n".join(line for line in CONFIG.splitlines() if line.split(":")[0].strip() not in without)
        text = text.replace("http://127.0.0.1:8000", server.url)
        config = yaml.safe_load(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "weightless"))
        config = {section: values or {} for section, values in config.items()}
        config["general_settings"]["custom_auth"] = "key_owners.look_up"
        config["litellm_settings"] |= {"telemetry": False} | settings
        (home := tmp_path / "home").mkdir()
        for name, content in ("config.yaml", yaml.dump(config)), ("set_user.py", HOOK), ("key_owners.py", KEY_OWNERS):
            (home / name).write_text(content)

        port, output = free_port(), tmp_path / "litellm.log"
        environment = {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "PYTHONPATH": str(installed),
            "TENURE_API_KEY": tenant_key,
            "LITELLM_MASTER_KEY": f"sk-{secrets.token_hex(24)}",
            "NO_PROXY": "127.0.0.1",
            # Nothing listens on this port, so a call to any other host would reach nobody.
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"http://127.0.0.1:{free_port()}"),
            **{f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_FILES},
        }
        program, *flags = shlex.split(START.replace("4000", str(port)))
        command = [sys.executable, "-S", installed / "bin" / program, *flags]  # -S hides Tenure's own packages
        with output.open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *command, cwd=home, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        processes.append(process)
        await eventually(lambda: process.returncode is not None or listens(port), seconds=300)
        assert process.returncode is None, output.read_text()
        return Proxy(server, f"http://127.0.0.1:{port}", tenant_key)

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_each_user_has_a_cache_of_its_own_on_every_route_whatever_a_caller_claims(start_proxy):
    proxy = await start_proxy()
    for route, stream in CALLS:
        await proxy.server.settle()  # empties the cache, which holds the chat template's opening
        body = body_for(route, new_prompt(), stream=stream)
        hits = [await proxy.hits(caller, route, body) for caller in ("ann", "bob", "ann", "bob", "nobody", "nobody")]
        assert hits == [False, False, True, True, False, False], (route, stream)
    assert [await proxy.requests_of(user) for user in ("ann", "bob")] == [2 * len(CALLS)] * 2

    for route in ROUTES:
        body, claim = body_for(route, new_prompt()), claiming(route, "ann")
        for fields in (claim, {"safety_identifier": "ann"}, {"extra_body": claim}):
            await proxy.server.settle()
            await proxy.hits("ann", route, body)
            hits = [await proxy.hits(caller, route, body | fields) for caller in ("bob", "nobody")]
            assert hits == [False, False], (route, fields)

    # Tenure refuses min_tokens, and LiteLLM would then send the request again with the fallback's fields.
    fallback = {"model": "tenure", "user": "ann", "min_tokens": 0}
    assert (await proxy.post("bob", CHAT, body_for(CHAT, "Hello", min_tokens=3, fallbacks=[fallback]))).status == 400


async def test_ids_receipts_fields_and_errors_come_through_as_the_guide_says(start_proxy, tmp_path):
    proxy = await start_proxy()
    server = proxy.server
    (keys := tmp_path / "keys.pem").write_text((await server.call("GET", "/v1/signing-keys")).text)
    for route, stream in CALLS:
        body = body_for(route, "Hello", stream=stream, seed=7)
        reply = await proxy.post("ann", route, body)
        request_id, _ = (await proxy.logged())[-1]
        served = Served(request_id, body, reply.text)
        if route == RESPONSES:
            assert served.events[0].get("response", served.events[0])["id"].startswith("resp_")
            assert reply.headers["llm_provider-x-request-id"] == request_id
        else:
            assert served.events[0].get("message", served.events[0])["id"] == request_id

        receipt = await receipt_of(server, request_id, proxy.tenant_key)
        assert (receipt["verdict"], receipt["seed"] == 7) == ("clean", route in (CHAT, COMPLETIONS)), route
        (file := tmp_path / "receipt.json").write_text(json.dumps(receipt))
        verify = "audit", "verify-receipt", file, "--public-key", keys
        assert (run(*verify)[0], run(*verify, *served.save(tmp_path))[0]) == (0, 1)
    async with server.http.get(
        f"{proxy.url}/v1/receipts/{request_id}", headers={"authorization": "Bearer sk-ann"}
    ) as got:
        assert got.status == 404

    for route in ROUTES:
        await server.settle()
        body = body_for(route, new_prompt())
        hits = [await proxy.hits("ann", route, body | {"cache_salt": salt}) for salt in ("one", "another")]
        assert hits == [False, route in (RESPONSES, MESSAGES)], route
        too_long = await proxy.post("ann", route, body_for(route, "1" * 5000))
        assert (too_long.status, "The prompt is too long" in too_long.error["message"]) == (400, True)
    thinking = await proxy.post("ann", RESPONSES, body_for(RESPONSES, "Hello", reasoning={"effort": "low"}))
    assert thinking.status == 200, thinking.text

    await proxy.update_tenant(rpm=1)
    for route, stream in CALLS:
        reply = await proxy.post("bob", route, body_for(route, "Hello", stream=stream))
        assert (reply.status, "Try again in" in reply.error["message"]) == (429, True)
        assert "retry-after" not in reply.headers
        assert ("llm_provider-retry-after" in reply.headers) == (route in (CHAT, RESPONSES))
    assert await proxy.refusals() == len(CALLS)  # none was sent twice


async def test_without_the_hook_the_user_that_an_application_names_reaches_tenure_on_every_route(start_proxy):
    proxy = await start_proxy(without=("callbacks",))
    for route, stream in CALLS:
        await proxy.server.settle()
        body = body_for(route, new_prompt(), stream=stream)
        claims = claiming(route, "cat"), claiming(route, "dan"), claiming(route, "cat"), {}, {}
        hits = [await proxy.hits("ann", route, body | claim) for claim in claims]
        assert hits == [False, False, True, False, False], (route, stream)
    assert [await proxy.requests_of(user) for user in ("cat", "dan", "ann")] == [2 * len(CALLS), len(CALLS), 0]


async def test_without_the_guides_lines_chat_loses_its_user_a_caller_picks_a_cache_and_a_429_is_held(start_proxy):
    proxy = await start_proxy(without=("allowed_openai_params", "callbacks", "num_retries"))
    body = body_for(CHAT, new_prompt(), user="ann")
    assert [await proxy.hits("ann", CHAT, body) for _ in range(2)] == [False, False]
    assert await proxy.requests_of("ann") == 0

    body = body_for(RESPONSES, new_prompt(), user="ann")
    assert [await proxy.hits(caller, RESPONSES, body) for caller in ("ann", "bob")] == [False, True]

    await proxy.update_tenant(rpm=1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(proxy.post("ann", CHAT, body_for(CHAT, "Hello")), 10)
    assert await proxy.refusals() == 1


async def test_litellms_response_cache_answers_without_tenure_and_is_shared_by_keys_with_no_user(start_proxy):
    proxy = await start_proxy(cache=True, cache_params={"type": "local"})
    body, ids = body_for(CHAT, new_prompt()), []
    for caller in ("nobody", "nobody-else"):
        ids.append((await proxy.post(caller, CHAT, body)).json["id"])
        await asyncio.sleep(1)  # LiteLLM stores an answer after it has sent it
    assert ids == [request_id for request_id, _ in await proxy.logged()] * 2
