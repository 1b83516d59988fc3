"""The Dockerfile, the Compose file and the systemd unit, as far as they can be checked without a container engine."""

import json
import os
import shutil
import subprocess
import sys
import urllib.parse
import zipfile
from pathlib import Path

import httpx2
import pytest

from tests.support.containers import COMMAND, DOCKER, ENTRYPOINT, IMAGE, INSTRUCTIONS
from tests.support.databases import running_postgres
from tests.support.processes import TENURE
from tests.support.system import ROOT, require

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("containers")]  # so that the tools are installed once

# A password with these characters would break a URL or an SQL string that it was pasted into.
PASSWORDS = {f"{name}_PASSWORD": f"{name} @/'%" for name in ("OWNER", "SERVING", "FORENSIC", "GRAFANA")}


def compose(tools, *files, **variables):
    command = [tools / "conda/bin/docker-compose", "--env-file", os.devnull, *(f"--file={DOCKER / f}" for f in files)]
    return subprocess.run([*command, "config", "--format=json"], env=variables, capture_output=True, text=True)


def services(tools, *files, **variables):
    result = compose(tools, "compose.yaml", *files, **PASSWORDS, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_the_files_that_the_builder_is_sent_make_a_wheel_with_the_native_kernels(tmp_path):
    for line in (DOCKER / "Dockerfile.dockerignore").read_text().splitlines():
        if line.startswith("!"):
            subprocess.run(["cp", "-a", "--parents", line[1:], tmp_path], cwd=ROOT, check=True)
        elif not line.startswith(("#", "*")) or line.startswith("**/"):
            subprocess.run(["rm", "-rf", *tmp_path.glob(line)], check=True)
    assert not list(tmp_path.rglob("*.so"))

    [step] = [text for kind, text in INSTRUCTIONS if kind == "RUN" and "pip wheel" in text]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-c", step], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"tenure/kernels/cpu/_native.abi3.so", "tenure/ops/__main__.py"} <= set(archive.namelist())


@pytest.mark.parametrize("missing", PASSWORDS)
def test_compose_has_no_default_password(tools, missing):
    result = compose(tools, "compose.yaml", **{name: "x" for name in PASSWORDS if name != missing})
    assert (result.returncode != 0, missing in result.stderr) == (True, True)


@pytest.mark.parametrize(("files", "arguments"), [((), None), (("compose.cuda.yaml",), {"DEVICE": "cuda"})])
def test_compose_publishes_only_on_loopback_and_mounts_files_that_exist(tools, files, arguments):
    found = services(tools, *files)
    published = {(port["host_ip"], port["target"]) for service in found.values() for port in service.get("ports", ())}
    assert published == {("127.0.0.1", port) for port in (8000, 8001, 9090, 3000)}
    mounts = [mount for service in found.values() for mount in service["volumes"] if mount["type"] == "bind"]
    assert {(Path(mount["source"]).exists(), mount["read_only"]) for mount in mounts} == {(True, True)}
    build = found["tenure"]["build"]
    assert (Path(build["context"], build["dockerfile"]), build.get("args")) == (DOCKER / "Dockerfile", arguments)


def test_the_compose_services_serve_with_a_limited_role_and_prometheus_scrapes_them(tools, engine):
    found = services(tools, TENURE_MODEL="/models/tiny")
    engine.names |= dict.fromkeys(found, "127.0.0.1")

    def start(name, command, **options):
        mounts = [(engine.volume(f"{name}-tmp"), target, False) for target in found[name].get("tmpfs", ())]
        for mount in found[name]["volumes"]:
            source = mount["source"] if mount["type"] == "bind" else engine.volume(mount["source"])
            mounts.append((source, mount["target"], mount.get("read_only", False)))
        return engine.start(command, found[name].get("environment", {}) | {"PGPORT": port}, mounts, **options)

    def scraped():
        try:
            return httpx2.get("http://127.0.0.1:9090/api/v1/query?query=tenure_ready", trust_env=False).json()["data"]
        except (httpx2.TransportError, ValueError):
            return {"result": []}

    with running_postgres() as postgres:
        # These are the steps that PostgreSQL's image takes on a new volume.
        port, given = str(urllib.parse.urlsplit(postgres()).port), found["postgres"]["environment"]
        password = given["POSTGRES_PASSWORD"].replace("'", "''")
        postgres.execute(f"CREATE ROLE {given['POSTGRES_USER']} SUPERUSER LOGIN PASSWORD '{password}'")
        postgres.execute(f"CREATE DATABASE {given['POSTGRES_DB']} OWNER {given['POSTGRES_USER']}")
        psql = ["psql", "-v", "ON_ERROR_STOP=1", "-h", "127.0.0.1", "-U", given["POSTGRES_USER"], given["POSTGRES_DB"]]
        variables = os.environ | given | {"PGPORT": port}
        subprocess.run([*psql, "-f", DOCKER / "roles.sql"], env=variables, check=True)
        postgres.require_passwords()
        subprocess.run(found["postgres"]["healthcheck"]["test"][1:], env=variables, check=True)

        for _ in range(2):  # Compose runs this service again at every `up`.
            start("setup", found["setup"]["entrypoint"]).finish()
        server = start("tenure", [*ENTRYPOINT, *COMMAND])
        health_check = json.loads(IMAGE["HEALTHCHECK"].partition("CMD")[2])
        server.wait_until(lambda: server.exec(*health_check).returncode == 0)
        assert [admin["role"] for admin in server.tenure("admins", "list")["admins"]] == ["monitor"]

        engine.volume("prometheus").chmod(0o777)
        flags = "--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"
        prometheus = start("prometheus", [require(shutil.which("prometheus"), "prometheus"), *flags], user=65534)
        prometheus.wait_until(lambda: scraped()["result"])
        assert scraped()["result"][0]["value"][1] == "1"

        key = server.tenure("tenants", "create", "acme")["api_key"]
        body, headers = {"model": "/models/tiny", "prompt": "Hi", "max_tokens": 3}, {"x-api-key": key}
        url = "http://127.0.0.1:8000/v1/completions"
        server.wait_until(lambda: httpx2.post(url, json=body, headers=headers, trust_env=False).status_code == 200)
        forensic = "TENURE_DATABASE_URL=postgresql://tenure_audit@postgres/tenure"
        verify = server.exec(
            "env", forensic, f"PGPASSWORD={PASSWORDS['FORENSIC_PASSWORD']}", "tenure", "audit", "verify"
        )
        assert verify.returncode == 0, verify.stdout + verify.stderr

        server.tenure("models", "disable")
        server.wait_until(lambda: server.exec(*health_check).returncode == 1)
        server.terminate()
        server.finish()


def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    unit = tmp_path / "tenure.service"
    unit.write_text((ROOT / "ops/deploy/tenure.service").read_text().replace("/opt/tenure/bin/tenure", TENURE))
    analyze = require(shutil.which("systemd-analyze"), "systemd-analyze")
    result = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    # A misspelt key is only a warning, which does not change the exit status.
    assert (result.returncode, [line for line in result.stderr.splitlines() if "tenure" in line]) == (0, [])
