"""Records a release. Check its commit out, install it, and run as root: python -m tests.releases.record FOLDER

The log keeps settings and user names. So this runs in namespaces of its own, under a made-up host name and user, with
its data in a /srv that only it can see, and with no network but loopback. The default model must be downloaded already.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx2 as httpx

from tenure.engine.audit.times.clock import from_iso, iso
from tests.releases.surface import HELLO, VIEWS, Tour, key_paths, run
from tests.support.databases import running_postgres
from tests.support.processes import TENURE, ServerProcess

HOME = Path("/srv/tenure")
_OTHER_QUESTIONS = (
    *("audit verify", "audit affected", "audit find", "usage", "tenants list", "keys list", "admins list"),
    *("audit segments", "audit holds"),
)


def serve(data_dir, *flags):
    sizes = "--prefill-pool-tokens", 2048, "--decode-pool-tokens", 4096, "--port", 0, "--admin-port", 0
    words = ["serve", "--data-dir", data_dir, *sizes, *flags]
    return ServerProcess(words, HOME / "server.log", {}, program=[TENURE]).wait_until_ready()


def create_accounts(*where):
    keys = {
        name: run("tenants", "create", name, "--monthly-tokens", "1M", *where)[1] for name in ("acme", "Zoë's shop")
    }
    keys |= {role: run("admins", "create", role, "--role", role, *where)[1] for role in ("auditor", "operator")}
    keys["revoked"] = run("keys", "create", "acme", *where)[1]
    run("keys", "revoke", keys["revoked"]["key_id"], *where)
    return {name: key["api_key"] for name, key in keys.items()}


def client(server, key):
    return httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=120, trust_env=False)


def send_traffic(server, keys, tenants=("acme", "Zoë's shop")):
    """Cache hits, several choices and a rejection. Returns the receipts, and the bodies that each of them binds."""
    receipts, bodies, story = [], {}, [{"role": "user", "content": "Tell me a story about a lighthouse. " * 8}]
    for tenant in tenants:
        with client(server, keys[tenant]) as http:
            for body in ({"messages": story, "user": "ann"}, {"messages": story, "n": 2}, {"messages": []}):
                reply = http.post("/v1/chat/completions", json=(body := body | {"max_tokens": 40}))
                receipts.append(http.get(f"/v1/receipts/{reply.headers['x-request-id']}").json())
                if reply.is_success:
                    bodies[reply.headers["x-request-id"]] = {"request": body, "response": reply.json()}
    return {"receipts": receipts, "bodies": bodies}


def joined(earlier, later):
    return {"receipts": earlier["receipts"] + later["receipts"], "bodies": earlier["bodies"] | later["bodies"]}


def record_served(folder):
    """One deployment at four moments: just after kill -9, as a snapshot, as a backup, and stopped."""
    data_dir = HOME / "served"
    where = "--data-dir", data_dir
    keys = create_accounts(*where) | {"leaver": run("tenants", "create", "leaver", *where)[1]["api_key"]}
    server = serve(data_dir)
    traffic = send_traffic(server, keys)
    endless = {"messages": HELLO, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with client(server, keys["acme"]) as http, http.stream("POST", "/v1/chat/completions", json=endless) as reply:
        lines = reply.iter_lines()
        next(lines)
        server.kill()
    shutil.copytree(data_dir, HOME / "crashed")
    save(folder, "crashed", keys=keys, **traffic)
    expired = [receipt["request_id"] for receipt in traffic["receipts"]]

    server = serve(data_dir)
    run("audit", "archive", "--before", "0s", *where)
    run("audit", "rotate-key", *where)
    traffic = joined(traffic, send_traffic(server, keys))
    send_traffic(server, keys, ["leaver"])
    run("audit", "snapshot", HOME / "snapshot", *where)
    save(folder, "snapshot", **traffic)
    server.stop()

    server = serve(data_dir)
    second_start = run("audit", "affected", *where)[1]["boots"][1]["started_at"]
    assert run("audit", "archive", "--before", "0s", *where)[1]["segments"]
    assert run("audit", "expire", "--before", after(second_start), "--yes", *where)[1]["segments"] == 1
    assert run("tenants", "erase", "leaver", *where)[1]["files_rewritten"]
    run("audit", "hold", "case 7", "--since", after(second_start), "--reason", "A court's order", *where)
    run("tenants", "create", "paused", *where), run("tenants", "suspend", "paused", *where)
    traffic = joined(traffic, send_traffic(server, keys))
    run("backup", HOME / "backup", *where)
    save(folder, "backup", keys=keys, expired=expired, **traffic)
    server.stop()
    save(folder, "served", keys=keys, expired=expired, **traffic)


def after(time):
    return iso(from_iso(time) + 1)


def record_cluster(folder):
    with running_postgres() as postgres:
        url, data_dir = postgres(), HOME / "cluster"
        keys = create_accounts("--data-dir", data_dir, "--database-url", url)
        server = serve(data_dir, "--database-url", url, "--ray", "local", "--decode-workers", 2)
        traffic = send_traffic(server, keys)
        server.stop()
        shutil.rmtree(data_dir / "ray")
        subprocess.run(["pg_dump", "--no-owner", "--file", data_dir / "dump.sql", url], check=True)
        save(folder, "cluster", "--database-url", url, keys=keys, **traffic)


def record_drill_and_surface(folder):
    drill = run("drill", "--leaks", 8, "--data-dir", HOME / "drill")[1]
    save(folder, "drill", leaks=drill["source_tenants"])
    (folder / "drill.json").write_text(json.dumps(sorted(key_paths(drill | {"source_tenants": {}})), indent=0) + "\n")

    where = "--data-dir", shutil.copytree(HOME / "drill", HOME / "expired_drill")
    run("audit", "archive", "--before", "0s", *where)
    run("tenants", "erase", min(name for names in drill["source_tenants"].values() for name in names), *where)
    run("audit", "expire", "--before", "0s", "--yes", *where)
    leaks = run("audit", "affected", *where)[1]["responses"]
    save(folder, "expired_drill", leaks={leak["request_id"]: leak["source_tenants"] for leak in leaks})

    server = serve(HOME / "tour", "--context-window", 256)
    surface = Tour(HOME / "tour", server.url, server.printed("admin"), HOME / "drill", HOME / "tour").take()
    server.stop()
    (folder / "surface.json").write_text(json.dumps(surface, indent=0) + "\n")


def save(folder, name, *flags, **known):
    """Archives a data directory, with what is known of it and with this release's answers about it."""
    data_dir, asked = HOME / name, HOME / "asked"
    shutil.copytree(data_dir, asked)  # a question is added to the log that it is put to
    answers = []

    def ask(*words):
        status, answer = run(*words, "--data-dir", asked, *flags)
        answers.append({"command": words, "status": status, "answer": answer})
        return answer

    _, affected, found, _, tenants, *_ = [ask(*question.split()) for question in _OTHER_QUESTIONS]
    for tenant in tenants["tenants"]:
        ask("audit", "report", tenant["tenant"]), ask("audit", "reached", tenant["tenant"])
    for response in found["requests"][2:5] + found["requests"][-1:] + affected["responses"][-2:]:
        ask("audit", "request", response["request_id"])
    ask("audit", "page", "decode-0", "0")
    if (data_dir / "secrets").exists():
        ask("audit", "find", "--user", "user-3" if name.endswith("drill") else "ann")
    for view in VIEWS:
        columns = run("audit", "sql", f"SELECT * FROM {view} LIMIT 0", "--data-dir", asked, *flags)[1]["columns"]
        order = ", ".join(str(place) for place in range(1, len(columns) + 1))
        ask("audit", "sql", f"SELECT {', '.join(columns)} FROM {view} ORDER BY {order}")
    shutil.rmtree(asked)

    expected = HOME / "expected.json"
    expected.write_text(json.dumps(known | {"answers": answers}, indent=1))
    with tarfile.open(folder / f"{name}.tar.xz", "w:xz") as archive:
        for path, place in ((data_dir, "data"), (expected, expected.name)):
            archive.add(path, place, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


def main(folder):
    if socket.gethostname() != "tenure-host":
        setup = 'hostname tenure-host && mount -t tmpfs tmpfs /srv && ip link set lo up && exec "$@"'
        again = sys.executable, "-m", __spec__.name, folder
        variables = os.environ | {"LOGNAME": "operator", "HF_HUB_OFFLINE": "1"}
        os.execvpe("unshare", ["unshare", "--mount", "--uts", "--net", "sh", "-c", setup, "sh", *again], variables)
    HOME.mkdir()
    folder.mkdir()
    for record in (record_served, record_cluster, record_drill_and_surface):
        record(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
