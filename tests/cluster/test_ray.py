"""Real Ray, in network namespaces from which nothing else can be reached."""

import random
import re
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.cluster import roster
from tests.support.databases import query, running_postgres
from tests.support.hosts import ADDRESSES, inside, ip
from tests.support.models import FASTEST, NATIVE
from tests.support.processes import TENURE, environment
from tests.support.ranks import followers_of
from tests.support.system import ROOT, require, wait_for


@pytest.fixture
def ray_folder():
    """Short, because Ray puts sockets in it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder}


def start_node(tenure, hosts, index, output, variables, *flags):
    command = [TENURE, "node", "--data-dir", tenure.data_dir, "--address", ADDRESSES[index], *flags]
    with inside(hosts[index]), output.open("w") as file:
        subprocess.Popen(command, stdout=file, stderr=file, env=environment(**variables) | {"PYTHONUNBUFFERED": "1"})
    wait_for(lambda: "runtime started" in output.read_text())


def answer(sdk, model, seed, length=None, tokens=40):
    """The SDK must not be strict, since its own type for this stream has no room for OpenAI's null finish_reason."""
    chance = random.Random(seed)
    prompt = chance.choices(range(3, 9999), k=length or chance.randint(1, 200))
    options = {"max_tokens": tokens, "seed": seed, "logprobs": 2, "stream": True, "extra_body": {"ignore_eos": True}}
    chunks = [chunk.choices[0] for chunk in sdk.completions.create(model=str(model), prompt=prompt, **options)]
    return [(chunk.text, chunk.logprobs.token_logprobs, chunk.logprobs.top_logprobs) for chunk in chunks]


def model_in_receipts(server):
    [receipt] = server.sdk(server.printed("tenant key"), strict=False).get("/receipts?limit=1", cast_to=object)["data"]
    assert receipt["computed_with"]["arithmetic"] == "1"
    return receipt["computed_with"]


@pytest.mark.parametrize(("size", "each"), [("tiny", 1), pytest.param("real", 2, marks=pytest.mark.long)])
def test_workers_give_the_single_process_bits_and_ray_reaches_for_nothing_outside(
    hosts, launch, tenure, tiny_model, real_checkpoint, ray_folder, tmp_path, size, each
):
    model, trace = tiny_model if size == "tiny" else real_checkpoint.folder, tmp_path / "trace"
    real_checkpoint.weight_files()
    strace = [require(shutil.which("strace"), "strace"), "-Dfqq", "--seccomp-bpf", "-e", "connect", "-o", trace, TENURE]
    with inside(hosts[0]), running_postgres() as postgres:
        single = launch("--model", model, "--quickstart", "--data-dir", tmp_path / "single")
        expected = [answer(single.sdk(single.printed("tenant key"), strict=False), model, seed) for seed in range(8)]
        named = model_in_receipts(single)
        single.kill()

        database = "--database-url", postgres()
        cluster = "--ray", "local", "--prefill-workers", each, "--decode-workers", each
        server = launch("--model", model, "--quickstart", *database, *cluster, program=strace, **ray_folder)
        with ThreadPoolExecutor(8) as pool:
            sdk = server.sdk(server.printed("tenant key"), strict=False)
            assert list(pool.map(lambda seed: answer(sdk, model, seed), range(8))) == expected
        assert model_in_receipts(server) == named

        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server.stop() == 0
        assert psutil.wait_procs(family, 30)[1] == []
        found = tenure.json("audit", "affected", *database)
        assert (found["complete"], found["evidence"]["open_boots"]) == (True, [])
        assert found["verdicts"]["clean"] == found["responses_checked"] == 10
        assert [boot["crashed"] for boot in found["boots"]] == [False] * (1 + 2 * each)
        used = tenure.json("audit", "sql", "SELECT DISTINCT worker FROM page_events", *database)["rows"]
        assert (len(used), tenure.json("audit", "verify", *database)["ok"]) == (2 * each, True)
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in reached <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.long
def test_ray_places_groups_of_different_sizes_and_restarts_one_whose_rank_dies(
    hosts, launch, tenure, tiny_model, ray_folder, tmp_path
):
    with inside(hosts[0]), running_postgres() as postgres:
        single = launch("--model", tiny_model, "--quickstart", "--data-dir", tmp_path / "single")
        expected = answer(single.sdk(single.printed("tenant key"), strict=False), tiny_model, 1)
        single.kill()

        database = "--database-url", postgres()
        cluster = "--ray", "local", "--decode-tensor-parallel", 2
        server = launch("--model", tiny_model, "--quickstart", *database, *cluster, **ray_folder)
        sdk = server.sdk(server.printed("tenant key"), strict=False)
        assert answer(sdk, tiny_model, 1) == expected
        assert {one["pool"]: one["ranks"] for one in tenure.json("workers", "list", *database)["workers"]} == {
            "prefill": 1,
            "decode": 2,
        }

        [follower] = followers_of(server.process.pid)
        follower.kill()
        assert answer(sdk, tiny_model, 1) == expected
        assert server.stop() == 0
        found = tenure.json("audit", "affected", *database)
        assert (found["complete"], found["verdicts"]["clean"]) == (True, found["responses_checked"])


@pytest.mark.long
def test_two_cells_on_one_ray_cluster_give_the_same_bits_from_their_own_workers(
    hosts, launch, tenure, tiny_model, ray_folder, tmp_path
):
    with inside(hosts[0]), running_postgres(ADDRESSES[0]) as postgres:
        start_node(tenure, hosts, 0, tmp_path / "node.log", ray_folder, "--cpus", "4", "--head")
        database = "--database-url", postgres()
        key = tenure.json("tenants", "create", "acme", *database)["api_key"]
        flags = "--model", tiny_model, "--ray", f"{ADDRESSES[0]}:6379", "--threads", 1, *database
        gateways = [launch(*flags, "--cell", cell, **ray_folder) for cell in ("east", "west")]
        east, west = (answer(gateway.sdk(key, strict=False), tiny_model, 1) for gateway in gateways)
        assert east == west

        cell_of = {row["name"]: row["cell"] for row in tenure.json("workers", "list", *database)["workers"]}
        used = "SELECT DISTINCT request_id, worker FROM page_events WHERE tenant = 'acme'"
        rows = tenure.json("audit", "sql", used, *database)["rows"]
        assert (len(rows), len({(row["request_id"], cell_of[row["worker"]]) for row in rows})) == (4, 2)
        assert {cell_of[row["worker"]] for row in rows} == {"east", "west"}
        assert tenure.json("audit", "report", "acme", *database)["status"] == "not_affected"


@pytest.mark.long
def test_nodes_with_two_instruction_sets_give_the_single_process_bits(
    hosts, launch, tenure, tiny_model, ray_folder, tmp_path
):
    require(NATIVE[1:], "a processor with two instruction sets")
    head = f"{ADDRESSES[0]}:6379"
    with inside(hosts[0]), running_postgres(ADDRESSES[0]) as postgres:
        single = launch("--model", tiny_model, "--quickstart", "--data-dir", tmp_path / "single")
        expected = answer(single.sdk(single.printed("tenant key"), strict=False), tiny_model, 1)
        single.kill()

        own = "--instruction-set", FASTEST
        for index, role in enumerate([("--head", "--pool", "prefill"), ("--join", head, "--pool", "decode", *own)]):
            start_node(tenure, hosts, index, tmp_path / f"node-{index}.log", ray_folder, "--cpus", "1", *role)
        database = "--database-url", postgres()
        flags = "--ray", head, "--threads", 1, "--instruction-set", "baseline", *database
        server = launch("--model", tiny_model, "--quickstart", *flags, **ray_folder)
        assert answer(server.sdk(server.printed("tenant key"), strict=False), tiny_model, 1) == expected
        workers = tenure.json("workers", "list", *database)["workers"]
        assert {one["pool"]: one["instruction_set"] for one in workers} == {"prefill": "baseline", "decode": FASTEST}


@pytest.mark.long
def test_ray_gives_each_model_its_own_workers(hosts, launch, tenure, tiny_model, ray_folder, tmp_path):
    table = f"[[models]]\nmodel = '{tiny_model}'\n"
    (file := tmp_path / "tenure.toml").write_text(f"{table}name = 'plain'\n{table}name = 'int8'\nquantize = 'int8'\n")
    key = tenure.json("tenants", "create", "acme")["api_key"]
    with inside(hosts[0]):
        answers = []
        for flags in ([], ["--ray", "local"]):
            server = launch("--config", file, *flags, **ray_folder)
            answers.append([answer(server.sdk(key, strict=False), name, 1) for name in ("plain", "int8")])
            workers = tenure.json("workers", "list")["workers"]
            assert server.stop() == 0
    assert (answers[0] == answers[1], answers[0][0] == answers[0][1]) == (True, False)
    assert [worker["model"] for worker in workers] == ["plain", "plain", "int8", "int8"]
    assert tenure.json("audit", "report", "acme")["status"] == "not_affected"


@pytest.mark.long
def test_another_build_takes_over_under_load_and_no_request_fails(
    hosts, launch, tenure, tiny_model, ray_folder, tmp_path
):
    shutil.copytree(ROOT / "src", tmp_path / "newer")
    with (tmp_path / "newer/tenure/engine/api.py").open("a") as source:
        source.write("# A newer build.\n")
    behind_the_balancer, results, stop = [], [], threading.Event()

    def start_cell(index, cell, **variables):
        variables |= {"RAY_TMPDIR": f"{ray_folder['RAY_TMPDIR']}/{index}"}
        start_node(tenure, hosts, index, tmp_path / f"{cell}.log", variables, "--cpus", "2", "--head")
        flags = "--ray", f"{ADDRESSES[index]}:6379", "--cell", cell, "--host", ADDRESSES[index], "--threads", 1
        with inside(hosts[index]):
            gateway = launch("--model", tiny_model, *flags, *database, **variables)
        behind_the_balancer.append(gateway.sdk(key, strict=False))
        return gateway

    def keep_asking():
        while not stop.wait(0.3):
            results.append(answer(random.choice(behind_the_balancer), tiny_model, 1))

    def more_answers():
        enough = len(results) + 10
        wait_for(lambda: len(results) >= enough or any(client.done() for client in clients))

    def builds():
        return {worker["build"] for worker in tenure.json("workers", "list", *database)["workers"]}

    with inside(hosts[0]), running_postgres(ADDRESSES[0]) as postgres, ThreadPoolExecutor() as pool:
        database = "--database-url", postgres()
        key = tenure.json("tenants", "create", "acme", *database)["api_key"]
        old = start_cell(0, "old")
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            new = start_cell(1, "new", PYTHONPATH=str(tmp_path / "newer"))
            more_answers()
            assert len(builds()) == 2
            del behind_the_balancer[0]
            more_answers()
            assert old.stop() == 0
            tenure("workers", "retire", "old", *database)
            wait_for(lambda: len(builds()) == 1)
            more_answers()
        finally:
            stop.set()
        assert ([client.result() for client in clients], results.count(results[0])) == ([None, None], len(results))
        assert new.stop() == 0
        found = tenure.json("audit", "affected", "--tenant", "acme", *database)
        assert (found["complete"], found["verdicts"]["clean"]) == (True, len(results))
        assert not any(boot["crashed"] for boot in found["boots"])


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_two_hosts_under_load_survive_dead_workers_a_cut_link_and_a_database_restart(
    hosts, launch, tenure, tiny_model, ray_folder, tmp_path
):
    rounds = 5
    head, results = f"{ADDRESSES[0]}:6379", []

    with inside(hosts[0]), running_postgres(ADDRESSES[0]) as postgres, closing(Database(url := postgres())) as database:
        for index, role in enumerate([("--head", "--pool", "prefill"), ("--join", head, "--pool", "decode")]):
            start_node(tenure, hosts, index, tmp_path / f"node-{index}.log", ray_folder, "--cpus", "2", *role)
        flags = "--database-url", url, "--ray", head, "--chunk-tokens", 16, "--threads", 1, "--prefix-cache-seconds", 0
        server = launch("--model", tiny_model, "--quickstart", *flags, **ray_folder)
        sdk, stop = server.sdk(server.printed("tenant key"), strict=False), threading.Event()
        expected = {seed: answer(sdk, tiny_model, seed) for seed in range(6)}
        long_answer = answer(sdk, tiny_model, 99, 2000)

        def keep_asking(seed):
            while not stop.wait(0.3):
                try:
                    results.append(answer(sdk, tiny_model, seed) == expected[seed])
                except openai.APIStatusError as error:
                    results.append(error.code)

        def serves_again():
            before = results.count(True)
            wait_for(lambda: results.count(True) >= before + 12, seconds=120)

        def worker_process(pool):
            with database.read() as connection:
                [member] = [
                    m for m in roster.members_of(control.registrations(connection), None).values() if m.pool == pool
                ]
            assert member.host == ADDRESSES[pool == "decode"]
            sockets = ["ip", "netns", "exec", hosts[pool == "decode"], "ss", "-Hltnp", f"sport = {member.port}"]
            return psutil.Process(int(re.search(r"pid=(\d+)", subprocess.check_output(sockets, text=True))[1]))

        def in_mid_transfer(fault):
            received = """SELECT count(*) FROM audit_pages p JOIN audit_requests r USING (request)
                          WHERE kind = 8 AND prompt_tokens = 2000"""
            before, asking = query(database, received), pool.submit(answer, sdk, tiny_model, 99, 2000)
            wait_for(lambda: query(database, received) != before)
            fault()
            assert asking.result() == long_answer
            serves_again()

        def cut_and_heal():
            ip("-n", hosts[1], "link", "set", "wire", "down")
            wait_for(lambda: server.output.count("Lost the worker decode") > losses)
            ip("-n", hosts[1], "link", "set", "wire", "up")

        with ThreadPoolExecutor(7) as pool:
            clients = [pool.submit(keep_asking, seed) for seed in expected]
            try:
                for _ in range(rounds):
                    for kind in ("prefill", "decode"):
                        in_mid_transfer(worker_process(kind).kill)
                    losses = server.output.count("Lost the worker decode")
                    in_mid_transfer(cut_and_heal)
                    postgres.crash()
                    time.sleep(1)
                    postgres.start()
                    serves_again()
            finally:
                stop.set()
            for client in clients:
                client.result()
        assert set(results) <= {True, "audit_log_unavailable", "database_unavailable"}

        unended = """SELECT boot, page, generation FROM page_events WHERE kind IN ('allocate', 'scrub', 'lost')
                     GROUP BY 1, 2, 3 HAVING count(*) <> 2"""
        wait_for(lambda: not query(database, unended))
        moved = "SELECT count(DISTINCT request) FROM audit_pages JOIN audit_requests USING (request) WHERE attempt > 0"
        assert query(database, f"{moved} AND prompt_tokens = 2000") == [(3 * rounds,)]
        found = tenure.json("audit", "affected", "--database-url", url)
        assert (found["complete"], found["verdicts"]["clean"]) == (True, found["responses_checked"])
        assert tenure.json("audit", "verify", "--database-url", url)["ok"]
