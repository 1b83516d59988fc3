"""Finds everything that is public, by using it: commands, flags, JSON keys, routes, error codes, metrics and views.

The result is a set of names for each kind. A release records it, and every later version must offer a superset,
but for the names in `WITHDRAWN`.
"""

import ast
import json
import re
from collections import defaultdict
from pathlib import Path

import httpx2 as httpx
import typer

import tenure
from tenure.ops import cli
from tenure.ops.bench.figure import Figure
from tenure.ops.settings import Settings
from tests.support.deployment import command
from tests.support.system import ROOT, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
VIEWS = "page_events", "responses", "exposures"
TOOL = {"name": "greet", "description": "Greets.", "parameters": {"type": "object", "properties": {}}}

# The public names that a release had and that were withdrawn on purpose. CHANGELOG.md gives the upgrade step for each.
WITHDRAWN = {"tenure bench --release"}


def run(*words):
    """Returns a command's exit status and JSON. It runs in this process, because a tour runs about a hundred."""
    result = command(*words, "--json")
    return result.status, result.json


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {
            found for name, item in value.items() for found in {f"{path}.{name}", *key_paths(item, f"{path}.{name}")}
        }
    return set()


class Tour:
    """`data_dir` is served at `url` and `admin_url`. `drill_dir` holds a drill's log, which it may change."""

    def __init__(self, data_dir, url, admin_url, drill_dir, scratch):
        self.data_dir, self.url, self.admin_url, self.drill_dir = data_dir, url, admin_url, drill_dir
        self.scratch, self.found = scratch, defaultdict(set)

    def take(self):
        self._flags(typer.main.get_command(cli.app), "tenure")
        self.found["variables"] |= {f"TENURE_{name.upper()}" for name in Settings.model_fields}
        self._account_commands()
        with httpx.Client(timeout=120, trust_env=False) as self.http:
            request_id = self._tenant_routes()
            self._admin_routes(request_id)
            self._errors()
            self._metrics()
        self._audit_commands()
        self.command("workers retire", "default")
        self.command("check", "--url", self.url, "--api-key", self.key)
        self.found["JSON keys"] |= {f"tenure bench: .figures[].{name}" for name in Figure._fields}  # too slow to run
        self._other_error_codes()
        return {kind: sorted(names) for kind, names in sorted(self.found.items())}

    def command(self, name, *arguments, data_dir=None):
        answer = run(*name.split(), *arguments, "--data-dir", data_dir or self.data_dir)[1]
        self.found["JSON keys"] |= {f"tenure {name}: {path}" for path in key_paths(answer)}
        return answer

    def call(self, route, body=None, *, key=None, query=None, headers=None, status=200, **parts):
        method, template = route.split()
        on_admin_port = template.startswith(("/admin", "/metrics", "/console"))
        reply = self.http.request(
            method,
            (self.admin_url if on_admin_port else self.url) + template.format(**parts),
            headers={"x-api-key": (self.operator if on_admin_port else self.key) if key is None else key}
            | (headers or {}),
            params=query,
            **{"content" if isinstance(body, bytes) else "json": body},
        )
        assert reply.status_code == status, (route, reply.text)
        kind = reply.headers["content-type"].partition(";")[0]
        if not reply.is_success:
            self.found["errors"].add(f"{route}: {status} {reply.json()['error']['code']}")
            self.found["JSON keys"] |= {f"{route} (error): {path}" for path in key_paths(reply.json())}
            return None
        self.found["routes"].add(f"{route}: {status} {kind}")
        self.found["headers"] |= {
            name for name in reply.headers if re.match(r"x-(ratelimit|request|tenure)|etag", name)
        }
        if kind == "text/event-stream":
            events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
            self.found["JSON keys"] |= {f"{route} (stream): {path}" for path in key_paths(events)}
        elif kind == "text/csv":
            self.found["CSV columns"] |= {f"{route}: {name}" for name in reply.text.splitlines()[0].split(",")}
        elif kind == "application/json" and template != "/openapi.json":
            self.found["JSON keys"] |= {f"{route}: {path}" for path in key_paths(reply.json())}
        return reply.json() if kind == "application/json" else reply.text

    def _flags(self, command, name):
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        self.found["commands"] |= {name, *(f"{name} ARGUMENT-{place}" for place in range(1, len(arguments) + 1))}
        for option in command.params:
            if option not in arguments:
                self.found["flags"] |= {f"{name} {flag}" for flag in option.opts + option.secondary_opts}
                self.found["variables"] |= {option.envvar} - {None}
        for word, child in getattr(command, "commands", {}).items():
            self._flags(child, f"{name} {word}")

    def _account_commands(self):
        limits = "--rpm", 1000, "--tpm", "1M", "--max-concurrent", 99, "--kv-tokens", "1M", "--monthly-tokens", "1M"
        self.key = self.command("tenants create", "tourist", *limits)["api_key"]
        self.operator = self.command("admins create", "guide", "--role", "operator")["api_key"]
        self.command("tenants update", "tourist", "--weight", 2)
        self.command("tenants defaults")
        self.command("tenants suspend", "tourist")
        self.command("tenants resume", "tourist")
        key_id = self.command("keys create", "tourist")["key_id"]
        self.command("keys expire", key_id, "--at", "30d")
        self.command("keys revoke", self.command("keys rotate", key_id)["key_id"])
        self.command("admins revoke", self.command("admins create", "guest", "--role", "monitor")["key_id"])
        self.command("workers add", "decode")
        self.command("workers drain", self.command("workers add", "decode")["name"])
        for name in ("tenants list", "keys list", "admins list", "workers list", "models disable", "models enable"):
            self.command(name)
        (self.scratch / "tenants.toml").write_text("[defaults]\nweight = 1\n[tenants.visitor]\nrpm = 5\n")
        self.command("tenants apply", self.scratch / "tenants.toml", "--create-keys")
        self.command("tenants close", "visitor")

    def _tenant_routes(self):
        self.call("POST /admin/models/enable")  # it returns once the server has seen all the commands' changes
        for route in ("GET /health", "GET /ready", "GET /v1/signing-keys", "GET /v1/usage"):
            self.call(route)
        self.model = self.call("GET /v1/models")["data"][0]["id"]
        self.call("GET /v1/models/{name}", name=self.model)
        description = self.call("GET /openapi.json")
        for name, schema in description["components"]["schemas"].items():
            if name.endswith("Request"):
                self.found["request fields"] |= {f"{name}.{field}" for field in schema["properties"]}

        brief = {"model": self.model, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
        calling = {"max_tokens": 100, "ignore_eos": False, "messages": HELLO}
        anthropic_tool = {"name": "greet", "input_schema": TOOL["parameters"]}
        for route, body in [
            ("POST /v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
            (
                "POST /v1/chat/completions",
                calling | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
            ),
            ("POST /v1/responses", {"input": "Hello", "max_output_tokens": 3}),
            ("POST /v1/messages", {"messages": HELLO}),
            ("POST /v1/messages", calling | {"tools": [anthropic_tool], "tool_choice": {"type": "any"}}),
            ("POST /v1/completions", {"prompt": "Hello", "user": "ann"}),
        ]:
            self.call(route, brief | body | {"stream": True, "stream_options": {"include_usage": True}})
            request_id = self.call(route, brief | body)["id"]
        self.call("POST /v1/messages/count_tokens", {"model": self.model, "messages": HELLO})
        tokens = self.call("POST /tokenize", {"messages": HELLO, "return_token_strs": True})["tokens"]
        self.call("POST /detokenize", {"tokens": tokens})
        receipt = self.scratch / "receipt.json"
        receipt.write_text(json.dumps(self.call("GET /v1/receipts/{id}", id=request_id)))
        self.command("audit verify-receipt", receipt)
        self.call("GET /v1/receipts")
        self.call("GET /v1/statement")
        for form in ("json", "csv"):
            self.call("GET /v1/usage", query={"since": "1d", "by": "day,model,key,user", "format": form})
        return request_id

    def _admin_routes(self, request_id):
        self.call("POST /admin/tenants", {"name": "other"}, status=201)
        self.call("PATCH /admin/tenants/{name}", {"rpm": 5}, name="other")
        self.call("PATCH /admin/defaults", {"weight": 1})
        for route in ("PATCH /admin/tenants/{name}", "PATCH /admin/defaults"):
            self.call(route, {"weight": 1}, name="other", headers={"if-match": '"stale"'}, status=412)
        self.call("POST /admin/tenants", {"name": "gone"}, status=201)
        self.call("POST /admin/tenants/{name}/close", name="gone")
        for route in (
            "GET /admin/tenants/{name}",
            *(f"POST /admin/tenants/{{name}}/{x}" for x in ("suspend", "resume")),
        ):
            self.call(route, name="other")
        key_id = self.call("POST /admin/keys", {"tenant": "other"}, status=201)["key_id"]
        self.call("POST /admin/keys/{id}/expire", {"at": "30d"}, id=key_id)
        key_id = self.call("POST /admin/keys/{id}/rotate", id=key_id, status=201)["key_id"]
        self.call("POST /admin/keys/{id}/revoke", id=key_id)
        key_id = self.call("POST /admin/admins", {"name": "eye", "role": "monitor"}, status=201)["key_id"]
        self.call("POST /admin/admins/{id}/revoke", id=key_id)
        worker = self.call("POST /admin/roster", {"pool": "decode"}, status=201)["name"]
        self.call("POST /admin/roster/{name}/drain", name=worker)
        wait_for(lambda: self.call("GET /admin/history")["seconds"])
        for name in ("tenants", "defaults", "keys", "admins", "roster", "workers", "models", "session", "usage"):
            self.call(f"GET /admin/{name}")
        for name in ("affected", "find", "verify", "request/{id}", "reached/{tenant}", "report/{tenant}"):
            self.call(f"GET /admin/audit/{name}", id=request_id, tenant="tourist")
        self.call("GET /admin/audit/page/{worker}/{page}", worker="decode-0", page=0)
        self.call("GET /admin/audit/report/{tenant}", tenant="tourist", query={"format": "markdown"})
        self.call("POST /admin/audit/sql", {"query": "SELECT 1 AS one"})
        self.call("GET /admin/audit/sql", query={"query": "SELECT 1 AS one", "format": "csv"})
        for name in ("usage", "audit/affected", "audit/find"):
            self.call(f"GET /admin/{name}", query={"format": "csv"})
        self.call("GET /admin/audit/snapshot")
        self.call("POST /admin/audit/holds", {"name": "case"}, status=201)
        for name in ("holds", "segments", "names"):
            self.call(f"GET /admin/audit/{name}")
        self.call("POST /admin/audit/holds/release", {"name": "case"})
        self.call("GET /console")

    def _errors(self):
        def complete(status, key=None, **body):
            self.call("POST /v1/completions", {"prompt": "Hello", "max_tokens": 1} | body, key=key, status=status)

        def tenant(name, **limits):
            return self.call("POST /admin/tenants", {"name": name, **limits}, status=201)["api_key"]

        for wrong in ({"prompt": []}, {"prompt": [10**8]}, {"prompt": [5] * 9000}, {"temperature": "warm"}):
            complete(400, **wrong)
        complete(400, prompt=["a"] * 9, n=100)
        complete(401, key=""), complete(401, key="tnr_wrong"), complete(404, model="other")
        complete(400, key=tenant("small", tpm=1))
        for limit, value in (("rpm", 1), ("monthly_tokens", 2)):
            complete(200, key=(key := tenant(limit, **{limit: value}))), complete(429, key=key)
        self.call("POST /admin/tenants/{name}/suspend", name="monthly_tokens"), complete(403, key=key)
        long = {"prompt": "Hello", "max_tokens": 250, "n": 8, "ignore_eos": True, "stream": True}
        with self.http.stream("POST", f"{self.url}/v1/completions", headers={"x-api-key": self.key}, json=long) as cut:
            self.call("POST /admin/models/disable")
            assert b"model_disabled" in cut.read()  # only a request that began to run gives its duration an error type
        complete(503), self.call("POST /admin/models/enable")
        for body, status in ((b"{", 400), (b"{}", 400), (b" " * (5 << 20), 413)):
            self.call("POST /v1/completions", body, status=status)
        self.call("POST /v1/messages", b"{", status=400)
        for schema in ({"type": "array", "uniqueItems": True}, {"description": "x" * 300_000}):
            form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
            self.call("POST /v1/chat/completions", {"messages": HELLO, "response_format": form}, status=400)
        self.call("GET /v1/receipts/{id}", id="req_0", status=404)
        self.call("GET /v1/nothing", status=404)
        self.call("PUT /v1/completions", status=405)

        monitor = self.call("POST /admin/admins", {"name": "eye", "role": "monitor"}, status=201)["api_key"]
        endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
        self.call("GET /admin/tenants", key=monitor, status=403)
        self.call("POST /admin/tenants", {"name": "other"}, status=409)
        self.call("GET /admin/audit/request/{id}", id="req_0", status=404)
        self.call("POST /admin/audit/sql", {"query": endless, "timeout": 0.01}, status=400)

    def _metrics(self):
        for line in self.call("GET /metrics").splitlines():
            if sample := re.match(r"((?:tenure|gen_ai)_\w+)(?:\{(.*)\})? ", line):
                labels = re.findall(r'(?:^|,)(\w+)="', sample[2] or "")
                self.found["metrics"] |= {sample[1], *(f"{sample[1]}{{{label}}}" for label in labels)}

    def _audit_commands(self):
        def audit(name, *arguments):
            return self.command(f"audit {name}", *arguments, data_dir=self.drill_dir)

        leak = audit("affected")["responses"][0]
        source = audit("request", leak["request_id"])["sources"][0]
        audit("request", source["source_request_id"])
        audit("find"), audit("page", "decode-0", 0), audit("reached", source["source_tenant"]), audit("verify")
        for tenant in (leak["tenant"], source["source_tenant"]):
            audit("report", tenant)
        audit("sql", "SELECT 1 AS one"), audit("snapshot", self.scratch / "snapshot"), audit("rotate-key")
        self.command("backup", self.scratch / "backup"), self.command("usage")
        self.command("audit accept-restore", "--yes", data_dir=self.scratch / "backup")
        audit("hold", "case"), audit("holds"), audit("release-hold", "case")
        audit("archive", "--before", "0s"), audit("segments")
        self.command("tenants erase", leak["tenant"], data_dir=self.drill_dir)
        audit("expire", "--before", "0s", "--yes")
        (self.drill_dir / "secrets/digest.key").unlink()
        audit("accept-loss", "digest.key")
        for form in ("jsonl", "ocsf"):
            lines = command("audit", "export", "--format", form, "--data-dir", self.drill_dir).printed.splitlines()
            paths = {path for path in key_paths(list(map(json.loads, lines))) if ".detail." not in path}
            self.found["JSON keys"] |= {f"tenure audit export --format {form}: {path}" for path in paths}
        for view in (*VIEWS, "admin_actions"):
            columns = run("audit", "sql", f"SELECT * FROM {view} LIMIT 0", "--data-dir", self.data_dir)[1]["columns"]
            self.found["view columns"] |= {f"{view}.{column}" for column in columns}

    def _other_error_codes(self):
        """Some errors need a fault that a tour cannot cause. Those must at least be both documented and in the code."""
        table = (ROOT / "docs/api.md").read_text().partition("| Status | `code` |")[2].partition("\n\n")[0]
        documented = {code for row in table.splitlines()[1:] for code in re.findall(r"`(\w+)`", row.split("|")[2])}
        sources = [file for name in ("gateway", "engine") for file in Path(tenure.__path__[0], name).rglob("*.py")]
        nodes = (node for file in sources for node in ast.walk(ast.parse(file.read_bytes())))
        self.found["error codes"] = documented & {node.value for node in nodes if isinstance(node, ast.Constant)}
