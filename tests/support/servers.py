"""A whole server inside the test's process, on real sockets and a real database."""

import asyncio
import dataclasses
import functools
import json
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import aiohttp
import anthropic
import openai
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from tenure.engine.api import Sample
from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit.log import control
from tenure.engine.models.files import ModelFiles
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.keys import Role
from tenure.gateway.text.template import ChatTemplate
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.models import load
from tenure.ops.loading.offload import opened_tiers
from tenure.ops.process.listening import listening
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import Settings
from tenure.ops.storage.opening import open_database
from tenure.ops.telemetry.export import Telemetry
from tests.support.databases import query
from tests.support.rig import encoder_runtime, plain_runtime
from tests.support.system import eventually
from tests.support.vector_models import REAL_EMBEDDER

END_TOKEN = 2
HELLO = [{"role": "user", "content": "Hello"}]
WEIGHTLESS_ENCODERS = {"weightless-embedder": "embed", "weightless-reranker": "rerank"}


@functools.cache
def bert_text():
    """Its tokenizer.json switches truncation and padding on."""
    vocabulary = Vocabulary(files := ModelFiles.locate(REAL_EMBEDDER))
    return vocabulary, ChatTemplate(files, vocabulary)


class Script:
    """Stands in for a model's choices: says `tokens`, then the end token. It can be paused, and keeps the prompt."""

    def __init__(self, tokens):
        self.tokens = tokens
        self.allowed = threading.Event()
        self.allowed.set()

    def run(self, runs):
        self.allowed.wait()
        self.prompt = next((run.sample_for.prompt for run in runs if run.sample_for), None)
        said = {run.holder: run.end - run.tentative - len(run.sample_for.prompt) for run in runs if run.sample_for}
        return {h: [Sample(self.tokens[n] if n < len(self.tokens) else END_TOKEN, -1.0)] for h, n in said.items()}


@dataclasses.dataclass
class Reply:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def frames(self):
        data = [frame.removeprefix("data: ") for frame in self.text.split("\n\n") if frame and frame[0] != ":"]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    @property
    def request_id(self):
        return self.headers["x-request-id"]


class Server:
    def __init__(self, parts, service, url, admin_url, http, spans):
        self.parts, self.service, self.url, self.admin_url = parts, service, url, admin_url
        self.database, self.runtime, self.http, self.spans = parts.database, parts.loaded[0].runtime, http, spans
        self.engine = service.models.find().engine
        known = self.sql("SELECT 1 FROM tenants WHERE name = 'acme'")
        self.key, self.operator = (
            self.change(accounts.create_key if known else accounts.create_tenant, "acme").api_key,
            None,
        )

    def change(self, action, *arguments, **options):
        with control.change(self.database, "test") as change:
            return action(change, *arguments, **options)

    def tenant(self, name, models=None, **limits):
        return self.change(accounts.create_tenant, name, limits, models=models).api_key

    def admin(self, role):
        return self.change(accounts.create_admin, f"the {role}", Role(role)).api_key

    def sdk(self):
        return openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, _strict_response_validation=True
        )

    def anthropic(self):
        return anthropic.AsyncAnthropic(
            base_url=self.url, api_key=self.key, max_retries=0, _strict_response_validation=True
        )

    def says(self, text_or_tokens):
        is_text = isinstance(text_or_tokens, str)
        script = Script(
            self.service.models.find().vocabulary.encode(text_or_tokens, add_special=False)
            if is_text
            else text_or_tokens
        )
        self.runtime.executors["prefill"].runner = self.runtime.executors["decode"].runner = script
        return script

    def open(self, method, path, key=None, headers=None, **options):
        base = self.admin_url if path.startswith(("/admin", "/metrics")) else self.url
        headers = {"authorization": f"Bearer {key or self.key}"} | (headers or {})
        return self.http.request(method, base + path, headers=headers, **options)

    async def ask(self, method, path, **body):
        """As an operator."""
        self.operator = self.operator or self.admin("operator")
        return await self.call(method, path, key=self.operator, json=body or None)

    async def call(self, method, path, **options):
        async with self.open(method, path, **options) as response:
            return Reply(response.status, response.headers, await response.text())

    async def complete(self, prompt="Hello", key=None, headers=None, **body):
        return await self.call("POST", "/v1/completions", key=key, headers=headers, json={"prompt": prompt} | body)

    async def chat(self, messages=HELLO, **body):
        return await self.call("POST", "/v1/chat/completions", json={"messages": messages, "max_tokens": 50} | body)

    async def embed(self, inputs="Hello", key=None, **body):
        return await self.call("POST", "/v1/embeddings", key=key, json={"input": inputs} | body)

    async def rerank(self, documents, query="heron", key=None, **body):
        return await self.call("POST", "/v1/rerank", key=key, json={"query": query, "documents": documents} | body)

    def sql(self, statement, **parameters):
        return query(self.database, statement, **parameters)

    def outcome(self, request_id):
        sql = """SELECT outcome, code, generated_tokens, delivered_tokens
                 FROM audit_outcomes JOIN audit_requests USING (request) WHERE request_id = :id"""
        return self.sql(sql, id=request_id)[0]

    def idle(self):
        for model in self.service.models:
            model.engine.purge()
        workers = [worker for model in self.service.models for worker in model.engine.workers()]
        return not self.service.intake.in_flight and all(w.pages["free"] == sum(w.pages.values()) for w in workers)

    async def settle(self):
        """Waits until nothing is running, the cache is emptied, every page is free, and the log has it all."""
        await eventually(self.idle)
        await self.service.audit.log.durable(self.service.audit.log.last_seq)


@asynccontextmanager
async def serving(settings, loaded, **replacements):
    spans, tracing = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    registry = CollectorRegistry()
    metering = MeterProvider(
        [PrometheusMetricReader(scope_info_enabled=False, registry=registry)], shutdown_on_exit=False
    )
    telemetry = Telemetry(tracing.get_tracer("tenure"), metering.get_meter("tenure"), registry)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    urls = [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    here = [one.runtime for one in loaded if isinstance(one.runtime, ModelRuntime)]
    with (
        open_database(settings, create=True) as database,
        opened_tiers(settings, here) if here else nullcontext([]) as tiers,
    ):
        parts = Parts(settings, loaded, database, telemetry, tiers=tiers, **replacements)
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
            running(parts) as service,
            listening(parts, service, *listeners),
        ):
            server = Server(parts, service, *urls, http, spans)
            await service.controls.reloaded()  # some tests make an exchange directly, with no key to cause this
            yield server


@pytest.fixture
async def serve(tmp_path, vocabulary, template):
    """Starts a server: on a weightless model with the real tokenizer, unless `model` names one."""
    stop, tasks = asyncio.Event(), []

    async def keep(started, *arguments, **replacements):  # a task group must be left by the task that entered it
        async with AsyncExitStack() as stack:
            started.set_result(await stack.enter_async_context(serving(*arguments, **replacements)))
            await stop.wait()

    async def start(parts=None, template=template, vocabulary=vocabulary, **options):
        defaults = {
            "data_dir": tmp_path / "data",
            "prefill_pool_tokens": 1024,
            "decode_pool_tokens": 2048,
            "page_size": 16,
            "drain_seconds": 0,
            "threads": 1,  # tests run side by side, so a second thread would mostly spin
            "recheck_share": 0,  # one by chance would add page events that a test does not expect
        }
        settings = Settings(**defaults | ({} if "models" in options else {"model": "weightless"}) | options)

        def load_one(own):
            if own.model not in ("weightless", *WEIGHTLESS_ENCODERS):
                return load(own)
            pages = [tokens // own.page_size for tokens in (own.prefill_pool_tokens, own.decode_pool_tokens)]
            if own.model in WEIGHTLESS_ENCODERS:
                runtime = encoder_runtime(pages[0], own.page_size, 64, WEIGHTLESS_ENCODERS[own.model])
                runtime = dataclasses.replace(runtime, is_normalized=True)
                return Loaded(runtime, *bert_text(), "none", "none", "none")
            runtime = plain_runtime(*pages, own.page_size, 1 << 20, len(vocabulary))
            runtime = dataclasses.replace(runtime, end_tokens=frozenset({END_TOKEN}))
            return Loaded(runtime, vocabulary, template, "none", "none", "none")

        loaded = list(map(load_one, settings.each_model().values()))
        started = asyncio.get_running_loop().create_future()
        tasks.append(asyncio.create_task(keep(started, settings, loaded, **parts or {})))
        await asyncio.wait([started, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
        return started.result() if started.done() else tasks.pop().result()

    yield start
    stop.set()
    await asyncio.gather(*tasks)


@pytest.fixture
async def server(serve):
    return await serve()
