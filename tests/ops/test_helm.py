"""The Helm chart, under Helm and Kubernetes' schemas, and its pods' commands and probes against real servers."""

import itertools
import json
import secrets
import shutil
import socket
import subprocess
import sys
import urllib.parse
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest
import yaml

import tenure
from tenure.ops.settings import Settings
from tenure.ops.settings.sources import load_settings
from tests.support.containers import ENTRYPOINT, IMAGE_USER
from tests.support.databases import running_postgres
from tests.support.hosts import ip
from tests.support.system import ROOT, wait_for

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("containers")]  # so that the tools are installed once

CHART = ROOT / "ops/deploy/helm"
PROMETHEUS = {"podSelector": {"matchLabels": {"app": "prometheus"}}}
CLUSTER = {"cluster": {"enabled": True}, "secrets": {"database": "db", "databaseOwner": "owner", "ray": "ray"}}
EVERYTHING = {
    "image": {"repository": "registry.example/tenure", "tag": "cuda", "pullSecrets": [{"name": "registry"}]},
    "settings": {"model": "org/name", "archive_after": "7d"},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "tenure"}],
    "secrets": CLUSTER["secrets"] | {"keys": "keys", "huggingFace": "hub", "tls": "tls"},
    "volumes": {"checkpoints": {"storageClass": "locked"}, "models": {"existingClaim": "weights"}},
    "server": {"nodeSelector": {"kind": "cpu"}, "tolerations": [{"operator": "Exists"}]},
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}},
    "networkPolicy": {"adminsFrom": [PROMETHEUS], "tenantsFrom": [{"podSelector": {"matchLabels": {"app": "web"}}}]},
    "cluster": {"enabled": True, "decode": {"workers": 3, "ranks": 2, "resources": {"limits": {"nvidia.com/gpu": 2}}}},
}


@pytest.fixture
def helm(tools, tmp_path):
    def run(words, values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        command = [tools / "conda/bin/helm", *words, CHART, "--values", tmp_path / "values.json"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture
def render(helm):
    def run(values, release="tenure"):
        result = helm(["template", release], values)
        assert result.returncode == 0, result.stderr
        return [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest]

    return run


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def pods_of(manifests):
    """Returns the pod templates by their component label."""
    owners = [deployment["spec"] for deployment in of_kind(manifests, "Deployment")]
    for cluster in of_kind(manifests, "RayCluster"):
        owners += [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    return {one["template"]["metadata"]["labels"]["app.kubernetes.io/component"]: one["template"] for one in owners}


@pytest.mark.parametrize("values", [{}, CLUSTER, EVERYTHING], ids=["default", "cluster", "everything"])
def test_helm_and_the_schemas_of_kubernetes_accept_the_chart(helm, render, tools, tmp_path, values):
    lint = helm(["lint", "--strict"], values)
    assert lint.returncode == 0, lint.stdout + lint.stderr

    # RayCluster is not one of Kubernetes' own kinds, so only its pods can be checked.
    manifests = render(values)
    checked = [manifest for manifest in manifests if manifest["kind"] != "RayCluster"]
    for name, pod in pods_of(manifests).items():
        checked.append({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}, "template": pod})
    (tmp_path / "manifests.yaml").write_text(yaml.safe_dump_all(checked))
    for version in ("1.30", "1.37"):
        command = [sys.executable, "-m", "kubernetes_validate", "--strict", "-k", version, tmp_path / "manifests.yaml"]
        result = subprocess.run(command, env={"PYTHONPATH": str(tools / "python")}, capture_output=True, text=True)
        assert result.stdout.count(" passed for ") == len(checked), result.stdout + result.stderr


def test_several_models_reach_the_server(render, monkeypatch):
    models = [{"model": "a", "aliases": ["x", "y"], "context_window": 1000000}, {"model": "b", "name": "c"}]
    [container] = pods_of(render({"settings": {"models": models}}))["server"]["spec"]["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    each = load_settings(dict.fromkeys(Settings.model_fields), None).each_model().values()
    assert [(own.names, own.context_window) for own in each] == [(("a", "x", "y"), 1000000), (("c",), None)]


def test_the_default_image_has_this_version(render):
    [container] = pods_of(render({}))["server"]["spec"]["containers"]
    assert container["image"] == f"tenure:{tenure.__version__}"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cluster": {"enabled": True}, "secrets": {"ray": "ray"}}, "needs secrets.database"),
        ({"cluster": {"enabled": True}, "secrets": {"database": "db"}}, "needs secrets.ray"),
        ({"settings": {"database_url": "postgresql://a:b@c/d"}}, "Give secrets.database instead"),
        ({"settings": {"port": 9000}}, "Remove settings.port"),
        (CLUSTER | {"settings": {"threads": 8}}, "Give cluster.threads instead"),
        ({"networkPolicy": {"adminFrom": []}}, "adminFrom"),
    ],
)
def test_values_that_cannot_work_are_refused(helm, values, message):
    result = helm(["template", "tenure"], values)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_only_a_change_that_workers_depend_on_replaces_the_ray_cluster(render):
    def name(**changes):
        return of_kind(render(CLUSTER | changes, release="a" * 53), "RayCluster")[0]["metadata"]["name"]

    assert name(cluster={"enabled": True, "gateways": 5, "decode": {"workers": 9}}) == name()
    assert len({name(), name(image={"tag": "next"}), name(settings={"model": "org/other"})}) == 3
    assert len(f"{name()}-head-svc") <= 50


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, {(peer, "server", 8000) for peer in ("web", "prometheus")}),
        (CLUSTER, {(peer, "server", 8000) for peer in ("web", "prometheus")}),
        (EVERYTHING, {("web", "server", 8000), ("prometheus", "server", 8001)}),
    ],
)
def test_the_network_policies_open_only_the_ports_that_were_asked_for(render, values, expected):
    manifests = render(values)
    pods = {name: pod["metadata"]["labels"] for name, pod in pods_of(manifests).items()}

    def selects(holder, labels):
        return holder["podSelector"]["matchLabels"].items() <= labels.items()

    def allowed(source, target, port):
        policies = [one["spec"] for one in of_kind(manifests, "NetworkPolicy") if selects(one["spec"], pods[target])]
        return not policies or any(
            (not rule.get("from") or any(selects(peer, source) for peer in rule["from"]))
            and (not rule.get("ports") or {"port": port} in rule["ports"])
            for policy in policies
            for rule in policy.get("ingress", ())
        )

    attempts = itertools.product(("web", "prometheus"), pods, (6379, 8000, 8001, 40000))
    assert {(peer, pod, port) for peer, pod, port in attempts if allowed({"app": peer}, pod, port)} == expected
    assert all(allowed(pods[source], target, 40000) for source, target in itertools.permutations(pods, 2))


class Pod:
    """Does the kubelet's part: it fills in variables, mounts volumes, starts containers in order, and probes them."""

    def __init__(self, engine, template, stored_secrets, address="127.0.0.1"):
        self._engine, self._secrets, self._address, self.spec = engine, stored_secrets, address, template["spec"]
        assert self.spec["securityContext"]["runAsUser"] == IMAGE_USER
        self._volumes = {volume["name"]: self._volume(volume) for volume in self.spec["volumes"]}
        self.sidecars = []
        for spec in self.spec.get("initContainers", ()):
            container = self._start(spec)
            if spec.get("restartPolicy") == "Always":
                container.wait_until(lambda: self._probe(container, spec, "startupProbe"))  # noqa: B023
                self.sidecars.append(container)
            else:
                container.finish()
        self.main = self._start(self.spec["containers"][0])

    def passes(self, probe):
        return self._probe(self.main, self.spec["containers"][0], probe)

    def wait_until_ready(self):
        self.main.wait_until(lambda: self.passes("readinessProbe"))
        assert self.passes("livenessProbe")
        return self

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._engine.volume(claim["claimName"].removeprefix("tenure-"))
        folder = self._engine.volume(secrets.token_hex(4))
        if secret := volume.get("secret"):
            for name, content in self._secrets[secret["secretName"]].items():
                (folder / name).write_bytes(content)
                (folder / name).chmod(secret["defaultMode"])
                shutil.chown(folder / name, 0, self.spec["securityContext"]["fsGroup"])
        return folder

    def _start(self, spec):
        variables = {}
        for variable in spec["env"]:
            match variable:
                case {"value": str(value)}:
                    variables[variable["name"]] = value
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    variables[variable["name"]] = self._secrets[secret][key]
                case _:
                    assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
                    variables[variable["name"]] = self._address
        words = [word.replace("$(POD_IP)", variables.get("POD_IP", "$(POD_IP)")) for word in spec["args"]]
        mounts = [(self._volumes[m["name"]], m["mountPath"], m.get("readOnly", False)) for m in spec["volumeMounts"]]
        sidecar = self.sidecars[0] if self.sidecars and self.spec.get("shareProcessNamespace") else None
        return self._engine.start([*ENTRYPOINT, *words], variables, mounts, share_processes_with=sidecar)

    def _probe(self, container, spec, name):
        probe = spec[name]
        if "exec" in probe:
            return container.exec(*probe["exec"]["command"]).returncode == 0
        if "tcpSocket" in probe:
            with suppress(OSError), socket.create_connection((self._address, probe["tcpSocket"]["port"])):
                return True
            return False
        get = probe["httpGet"]
        [port] = [port["containerPort"] for port in spec["ports"] if port["name"] == get["port"]]
        with suppress(httpx2.TransportError):  # The kubelet does not verify certificates either.
            url = f"{get['scheme'].lower()}://{self._address}:{port}{get['path']}"
            return httpx2.get(url, verify=False, trust_env=False).status_code == 200
        return False


def delete(*pods):
    """Stops the pods as the kubelet does: sidecars go last, and whatever outlasts the grace period is killed."""
    grace = max(pod.spec.get("terminationGracePeriodSeconds", 30) for pod in pods)
    for containers in ([pod.main for pod in pods], [sidecar for pod in pods for sidecar in pod.sidecars]):
        processes = [container.first_process() for container in containers]
        for process in processes:
            process.terminate()
        for process in psutil.wait_procs(processes, grace)[1]:
            process.kill()
        for container in containers:
            container.process.wait(60)


def completion(tokens=8, **fields):
    return {"model": "/models/tiny", "prompt": "Hi", "seed": 1, "max_tokens": tokens, "ignore_eos": True} | fields


@contextmanager
def client_of(pod, url):
    key = pod.main.tenure("tenants", "create", secrets.token_hex(4))["api_key"]
    with httpx2.Client(base_url=url, headers={"x-api-key": key}, verify=False, trust_env=False, timeout=120) as client:
        wait_for(lambda: client.get("/v1/models").status_code == 200)
        yield client


def test_the_one_server_passes_its_probes_drains_and_finds_its_log_again(render, engine):
    def openssl(*words):
        return subprocess.check_output(["openssl", *words], stderr=subprocess.DEVNULL)

    pair = openssl("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", "-subj", "/CN=tenure")
    stored = {
        "tls": {"tls.crt": pair, "tls.key": pair},
        "keys": {"digest.key": openssl("rand", "32"), "signing.key": openssl("genpkey", "-algorithm", "ed25519")},
    }
    origins = ["https://a.example", "https://b.example"]
    settings = {"model": "/models/tiny", "max_requests": 1_000_000, "cors_origins": origins, "speculate": False}
    values = {"settings": settings, "secrets": {"tls": "tls", "keys": "keys"}, "server": {"drainSeconds": 100}}
    template = pods_of(render(values))["server"]

    pod = Pod(engine, template, stored)
    assert not pod.passes("startupProbe")
    assert pod.wait_until_ready().passes("startupProbe")
    with client_of(pod, "https://127.0.0.1:8000") as client:
        reply = client.post("/v1/completions", json=completion(), headers={"Origin": origins[1]})
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, origins[1])

        # A disabled model takes the pod out of its Service, but must not get it restarted.
        pod.main.tenure("models", "disable")
        wait_for(lambda: not pod.passes("readinessProbe"))
        assert pod.passes("livenessProbe")
        pod.main.tenure("models", "enable")
        pod.wait_until_ready()

        with client.stream("POST", "/v1/completions", json=completion(1000, stream=True)) as stream:
            next(lines := stream.iter_lines())
            pod.main.terminate()
            wait_for(lambda: not pod.passes("readinessProbe"))
            *_, last, done = filter(None, lines)
        assert ('"finish_reason":"length"' in last.replace(" ", ""), done) == (True, "data: [DONE]")
        pod.main.finish()
    assert "Shutting down, with 1 requests to finish." in pod.main.output
    assert pod.spec["terminationGracePeriodSeconds"] > 100 + 5 + 10

    found = Pod(engine, template, stored).wait_until_ready().main.tenure("audit", "affected")
    assert [boot["crashed"] for boot in found["boots"]] == [False, False]
    assert list(engine.volume("checkpoints").glob("*.jsonl"))
    assert not (engine.volume("data") / "checkpoints").exists()


@pytest.mark.timeout(1500)
def test_a_cluster_gives_the_same_answer_after_losing_a_worker_or_its_gateway_and_after_an_upgrade(render, engine):
    # Each pod has a loopback address. A gateway takes its own to be the one from which it reaches the head.
    ip("route", "add", "local", "127.0.0.2", "dev", "lo", "src", "127.0.0.9", "table", "local")
    addresses = {"head": "127.0.0.2", "prefill": "127.0.0.3", "decode": "127.0.0.4", "server": "127.0.0.9"}

    def start(template, address):
        pod = Pod(engine, template, stored, address).wait_until_ready()
        pod.main.wait_until(lambda: "runtime started" in pod.main.output or "is ready at" in pod.main.output)
        return pod

    def install(**settings):
        values = {"cluster": {"enabled": True, "threads": 1}, "settings": {"model": "/models/tiny", **settings}}
        manifests = render(CLUSTER | values)
        engine.names[of_kind(manifests, "RayCluster")[0]["metadata"]["name"] + "-head-svc"] = addresses["head"]
        templates = pods_of(manifests)
        return templates, {name: start(templates[name], address) for name, address in addresses.items()}

    with running_postgres() as postgres:
        owner = urllib.parse.urlsplit(postgres())
        for role in ("tenure_serve", "tenure_audit"):
            postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'secret'")
        postgres.require_passwords()
        stored = {
            "owner": {"url": owner.geturl()},
            "db": {"url": f"postgresql://tenure_serve:secret@127.0.0.1:{owner.port}{owner.path}"},
            "ray": {"token": secrets.token_hex(32)},
        }
        templates, pods = install()
        # KubeRay holds each worker's pod back until this command succeeds with the worker's variables.
        assert pods["decode"].main.exec("ray", "health-check", "--address", "127.0.0.2:6379").returncode == 0

        with client_of(pods["server"], "http://127.0.0.9:8000") as client:
            expected = client.post("/v1/completions", json=completion()).json()["choices"]
            for name, address in (("decode", "127.0.0.5"), ("server", addresses["server"])):
                delete(pods[name])
                pods[name] = start(templates[name], address)
                pods["server"].wait_until_ready()
                assert client.post("/v1/completions", json=completion()).json()["choices"] == expected

            delete(server := pods.pop("server"))
            server.main.finish()
            delete(*pods.values())
            _, pods = install(max_batch=8)
            assert client.post("/v1/completions", json=completion()).json()["choices"] == expected
        assert pods["server"].main.tenure("audit", "verify")["ok"]
