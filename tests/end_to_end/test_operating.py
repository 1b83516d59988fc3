"""Telemetry, TLS and backups, on a real server process."""

import json
import shutil
import signal
import socket
import subprocess
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2 as httpx
import openai
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.certificates import write_certificate
from tests.support.processes import TENURE, environment
from tests.support.system import wait_for

MARKER = "Zebulon48213"
TRACE = "ab" * 16


@pytest.fixture
def receiver():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies[self.path].append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies = defaultdict(list)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_request_can_be_followed_everywhere_and_its_text_is_nowhere(launch, tenure, tiny_model, receiver):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    monitor = tenure.json("admins", "create", "eye", "--role", "monitor")["api_key"]
    server = launch("--model", tiny_model, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{receiver.server_port}")
    marked = {"messages": [{"role": "user", "content": MARKER}], "stop": MARKER, "user": MARKER, "max_tokens": 5}
    with server.sdk(key) as sdk:
        parent = {"traceparent": f"00-{TRACE}-{'cd' * 8}-01"}
        reply = sdk.chat.completions.create(model=str(tiny_model), extra_headers=parent, seed=0, **marked)
        for wrong in ({"model": MARKER}, {"model": str(tiny_model), "temperature": MARKER}):
            with pytest.raises(openai.APIStatusError):
                sdk.chat.completions.create(**marked, **wrong)
    scraped = httpx.get(f"{server.printed('admin')}/metrics", headers={"x-api-key": monitor}, trust_env=False).content
    assert server.stop() == 0

    batches = map(ExportTraceServiceRequest.FromString, receiver.bodies["/v1/traces"])
    *stages, root = [s for b in batches for s in b.resource_spans[0].scope_spans[0].spans if s.trace_id.hex() == TRACE]
    assert [span.name for span in stages] == ["queue", "prefill", "transfer", "log", "decode"]
    assert ({span.parent_span_id for span in stages}, root.parent_span_id.hex()) == ({root.span_id}, "cd" * 8)
    attributes = {item.key: item.value for item in root.attributes}
    assert attributes["gen_ai.response.id"].string_value == reply.id
    assert attributes["gen_ai.usage.input_tokens"].int_value == reply.usage.prompt_tokens

    exported = ExportMetricsServiceRequest.FromString(receiver.bodies["/v1/metrics"][-1])
    names = {metric.name for metric in exported.resource_metrics[0].scope_metrics[0].metrics}
    assert names > {"gen_ai.server.request.duration", "gen_ai.server.time_to_first_token", "tenure.pages"}
    lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
    assert [line["request_id"] for line in lines if line.get("trace_id") == TRACE] == [reply.id]
    assert [row["request_id"] for row in tenure.json("audit", "find", "--trace-id", TRACE)["requests"]] == [reply.id]

    stored = [file.read_bytes() for file in tenure.data_dir.rglob("*") if file.is_file()]
    everything = b"".join([scraped, server.output.encode(), *stored, *map(b"".join, receiver.bodies.values())])
    assert everything.count(reply.id.encode()) >= 3
    assert MARKER.encode() not in everything
    assert key.encode() not in everything


@pytest.mark.long
def test_a_collector_that_never_answers_and_a_log_that_nobody_reads_stop_nothing(tenure, tiny_model):
    key = tenure.json("tenants", "create", "x" * 100)["api_key"]
    command = [
        TENURE,
        "serve",
        "--model",
        tiny_model,
        "--data-dir",
        tenure.data_dir,
        "--port",
        "0",
        "--admin-port",
        "0",
    ]
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        variables = environment(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_TIMEOUT="9999")
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=variables
        ) as server:
            try:
                url = next(line for line in server.stdout if "ready at" in line).split()[-1]
                with httpx.Client(headers={"x-api-key": key}, trust_env=False, timeout=60) as client:
                    for _ in range(500):  # more than a pipe and the exporter's queue hold
                        client.post(f"{url}/v1/completions", json={"prompt": [1], "max_tokens": 1}).raise_for_status()
                server.terminate()
                assert server.wait(60) == 0
            finally:
                server.kill()


def test_both_ports_speak_only_tls_and_take_a_renewed_certificate(launch, tiny_model, tmp_path):
    trust = write_certificate(tmp_path)
    server = launch("--model", tiny_model, "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key")
    urls = f"{server.url}/ready", server.printed("console")

    def served(trust):
        with suppress(httpx.ConnectError):
            return all(httpx.get(url, verify=trust, trust_env=False).status_code == 200 for url in urls)

    assert served(trust)
    for url in urls:
        with pytest.raises(httpx.TransportError):
            httpx.get(url.replace("https:", "http:"), trust_env=False)

    write_certificate(tmp_path / "half")
    shutil.copy(tmp_path / "half/cert", tmp_path)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "not renewed" in server.output)
    assert served(trust)
    renewed = write_certificate(tmp_path)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: served(renewed))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TENURE_TLS_KEY": "{}/a/key"}, "no --tls-cert"),
        ({"TENURE_TLS_CERT": "{}/none"}, "none, which cannot be read"),
        ({"TENURE_TLS_CERT": "{}/a/cert", "TENURE_TLS_KEY": "{}/b/key"}, "not a certificate and its own private key"),
        ({"TENURE_TLS_CERT": "{}/locked/cert", "TENURE_TLS_KEY": "{}/locked/key"}, "has a passphrase"),
        (
            {"OTEL_EXPORTER_OTLP_ENDPOINT": "localhost:4318"},
            "OTEL_EXPORTER_OTLP_ENDPOINT is 'localhost:4318'. Use a URL",
        ),
        ({"OTEL_METRICS_EXPORTER": "statsd"}, "OTEL_METRICS_EXPORTER is 'statsd'. Use none or otlp or prometheus"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_model_is_loaded(tenure, tmp_path, variables, words):
    for name, passphrase in (("a", None), ("b", None), ("locked", b"secret")):
        write_certificate(tmp_path / name, passphrase)
    variables = {name: value.format(tmp_path) for name, value in variables.items()}
    assert words in tenure("serve", "--model", "/absent", status=2, **variables).stderr


def test_a_backup_of_a_running_server_restores_keys_budgets_and_evidence(
    launch, tenure, tiny_model, tmp_path, database_url
):
    source = ["--database-url", database_url] if database_url else []
    key = tenure.json("tenants", "create", "acme", "--monthly-tokens", "30", *source)["api_key"]
    server = launch("--model", tiny_model, "--checkpoint-dir", tmp_path / "elsewhere", *source)
    ask = {"model": str(tiny_model), "prompt": [5] * 19, "max_tokens": 1, "user": "ann"}
    reply = server.sdk(key).completions.create(**ask)
    wait_for(lambda: tenure.json("usage", *source)["rows"])
    tenure("backup", tmp_path / "backup", "--checkpoint-dir", tmp_path / "elsewhere", *source)
    server.kill()
    shutil.rmtree(tenure.data_dir)
    shutil.rmtree(tmp_path / "elsewhere")

    shutil.copytree(tmp_path / "backup", tenure.data_dir)
    verified = tenure.json("audit", "verify")
    assert (verified["ok"], bool(verified["evidence"]["last_checkpoint"])) == (True, True)
    assert "tenure audit accept-restore" in tenure("serve", "--model", tiny_model, status=1).stderr
    tenure("audit", "accept-restore", "--yes")
    server = launch("--model", tiny_model)
    with pytest.raises(openai.RateLimitError, match=r"30 tokens a month.* 10 are left"):
        server.sdk(key).completions.create(**ask)
    answer = tenure.json("audit", "find", "--user", "ann", status=1)
    [found], [gap] = answer["requests"], answer["evidence"]["uncovered"]
    assert "restored from a backup" in gap["reason"]
    assert (found["request_id"], found["verdict"]) == (reply.id, "clean")
    assert len(list(tenure.data_dir.rglob("*.pem"))) == 1
