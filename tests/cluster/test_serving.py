import asyncio
import json
import ssl
import threading
from collections import Counter
from contextlib import closing

import pytest

from tenure.engine.api import Sampling, State
from tenure.engine.audit.log import switch
from tenure.engine.audit.log.writer import LogWriter
from tenure.engine.cluster import roster
from tenure.engine.cluster.connection import Connection
from tenure.engine.cluster.trust import Trust
from tenure.engine.kv.transfer import Seal
from tenure.engine.offload.disk import DiskStore
from tenure.engine.offload.folder import OwnFolder
from tenure.engine.offload.tier import Tier
from tenure.engine.protocol.channel import NetworkChannel
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.outlet import unrendered
from tenure.gateway.generation.request import Generation
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.controls import Caller
from tenure.ops.loading.models import load
from tests.support.rig import expected_output
from tests.support.system import eventually

PROMPT = list(range(100, 300))


async def generate(server, prompt=PROMPT, count=8, tenant="acme", then=None):
    """Requires the weightless model's one right answer. `then` is awaited after the third token."""
    tokens = []
    with Exchange(server.service, Caller("key", tenant), "chat", {}) as exchange:
        await exchange.admit(Generation([prompt], count, Sampling()))
        async for burst in exchange.outlet.stream(unrendered):
            for delta in burst:
                tokens += [sample.token for _, sample in delta.samples]
                if then and len(tokens) == 3:
                    await then(exchange)
    assert tokens == expected_output(prompt, count)
    return exchange


def hold(cluster, name, after_steps):
    """Stops a worker's model after so many steps, until the event that it returns is set."""
    executor = cluster.runtimes[name].executors[name.partition("-")[0]]
    run, gate = executor.runner.run, threading.Event()
    gate.steps = 0

    def held(runs):
        gate.steps += 1
        if gate.steps > after_steps:
            gate.wait(20)
        return run(runs)

    executor.runner.run = held
    return gate


def workers_of(cluster, exchange):
    return {w for (w,) in cluster.sql("SELECT worker FROM page_events WHERE request_id = :id", id=exchange.id)}


async def assert_sound(cluster, server):
    """Every response is clean, every page was scrubbed or lost with its worker, and the log verifies."""
    await server.settle()
    open_pages = """SELECT boot, page, generation FROM page_events WHERE kind IN ('allocate', 'scrub', 'lost')
                    GROUP BY 1, 2, 3 HAVING count(*) <> 2"""
    await eventually(lambda: server.idle() and not cluster.sql(open_pages))
    await server.service.audit.auditor.next_round()
    assert cluster.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)]
    assert (await asyncio.to_thread(server.service.audit.inquiry.verify))["problems"] == []


@pytest.fixture
async def pair(cluster):
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    return await cluster.gateway()


async def test_usage_counts_cached_tokens_even_if_the_first_token_overtakes_prefills_news(cluster):
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    follow, late = server.engine._follow, (State.PREFILLING, State.TRANSFERRING)
    server.engine._follow = lambda *given: getattr(given[-1], "state", None) in late or follow(*given)
    assert [(await generate(server)).choices.cached_tokens for _ in range(2)] == [0, 192]


async def test_load_is_spread_and_a_tenant_returns_to_its_own_cached_prefix(cluster):
    for pool in ("prefill", "decode") * 2:
        await cluster.add(pool)
    server = await cluster.gateway()
    crowd = await asyncio.gather(*(generate(server, [n] * 90, 120) for n in range(16)))
    assert len(set().union(*(workers_of(cluster, exchange) for exchange in crowd))) == 4
    assert cluster.sql("SELECT max(attempt) > 0 FROM page_events") == [(True,)]

    turns = [await generate(server, PROMPT + [7] * n) for n in range(4)]
    stranger = await generate(server, tenant="other")
    assert [exchange.choices.cached_tokens for exchange in (*turns, stranger)] == [0, 192, 192, 192, 0]
    await assert_sound(cluster, server)

    told = (await server.ask("GET", f"/admin/audit/request/{turns[1].id}")).json
    events = [entry["event"] for entry in told["timeline"]]
    assert events.index("share") < events.index("send") < events.index("receive") < events.index("delivery began")
    assert (told["evidence"]["caveats"], len(told["server"]["workers"])) == ([], 2)


async def test_a_conversation_returns_to_the_worker_that_has_offloaded_it(cluster, tmp_path):
    await cluster.add("decode")
    with closing(DiskStore(OwnFolder(tmp_path))) as one, closing(DiskStore(OwnFolder(tmp_path))) as other:
        names = [await cluster.add("prefill", pages=16, tiers=[Tier("disk", 10**6, store)]) for store in (one, other)]
        server = await cluster.gateway()
        chats = [[number, *PROMPT] for number in range(7)]
        turns = [await generate(server, chat) for chat in [*chats, *chats]]
        assert [exchange.choices.cached_tokens for exchange in turns] == [0] * 7 + [192] * 7
        await assert_sound(cluster, server)
        await eventually(
            lambda: sum(bool(w.tiers and w.tiers["disk"].pages["loaded"]) for w in server.engine.workers()) == 2
        )
        await server.ask("POST", f"/admin/roster/{names[0]}/drain")
        await cluster.tasks[names[0]]
    ends = "SELECT count(*) FROM page_events WHERE worker = :name AND kind = :kind"
    allocated, scrubbed = (cluster.sql(ends, name=f"{names[0]}-disk", kind=kind) for kind in ("allocate", "scrub"))
    assert allocated == scrubbed != [(0,)]


@pytest.mark.parametrize("pool", ["prefill", "decode"])
async def test_when_a_worker_dies_the_stream_goes_on_with_no_gap_repeat_or_change(cluster, pair, pool):
    name, prompt = f"{pool}-0", list(range(700))
    gate = hold(cluster, name, after_steps=1 if pool == "prefill" else 20)
    asking = asyncio.create_task(generate(pair, prompt, 60))
    await eventually(lambda: gate.steps > (1 if pool == "prefill" else 20))
    await eventually(lambda: cluster.sql("SELECT 1 FROM page_events WHERE kind = 'receive'"))
    asyncio.get_running_loop().call_soon(gate.set)
    await cluster.kill(name)
    await eventually(lambda: pair.engine.obstacle())
    assert (await pair.call("GET", "/ready")).status == 503

    await cluster.start(name)
    await asking
    assert cluster.sql("SELECT DISTINCT worker FROM page_events WHERE kind = 'lost'") == [(name,)]
    await assert_sound(cluster, pair)


async def test_a_connection_that_breaks_in_mid_transfer_costs_only_an_attempt(cluster, pair, monkeypatch):
    send, broken = NetworkChannel.send, []

    def lose_the_first_seal(channel, messages):
        if not broken and any(isinstance(message, Seal) for message in messages):
            broken.append(channel.close())
        send(channel, messages)

    monkeypatch.setattr(NetworkChannel, "send", lose_the_first_seal)
    await generate(pair, list(range(700)))
    assert cluster.sql("SELECT max(attempt) FROM page_events") == [(1,)]
    assert not +pair.service.metrics.guard_trips
    await assert_sound(cluster, pair)


async def test_with_no_worker_to_go_to_a_request_gets_a_clear_error_and_the_dead_one_is_fenced(
    cluster, pair, monkeypatch
):
    monkeypatch.setattr("tenure.engine.scheduling.dispatcher._PATIENCE_SECONDS", 1)
    await generate(pair)
    await cluster.kill("prefill-0")
    reply = await pair.complete(PROMPT)
    assert (reply.status, reply.error["code"]) == (503, "worker_unavailable")

    monkeypatch.setattr("tenure.engine.cluster.membership.LEASE_ROUNDS", 10**6)
    membership = pair.transport._membership
    membership.fence_the_silent(10**6)
    await cluster.add("prefill")
    await eventually(lambda: not pair.engine.obstacle())
    await generate(pair)  # which moves every living chain on
    membership.fence_the_silent(10**6)
    assert cluster.sql("SELECT DISTINCT worker FROM page_events WHERE kind = 'lost'") == [("prefill-0",)]
    await assert_sound(cluster, pair)


async def test_no_token_leaves_before_the_prefill_workers_facts_are_durable(cluster, pair, monkeypatch):
    [(chain,)], commit, stalled = (
        cluster.sql("SELECT chain FROM audit_workers WHERE pool = 'prefill'"),
        LogWriter._commit,
        threading.Event(),
    )

    def slow(writer, batch):
        if writer.head.chain == chain:
            stalled.wait(20)
        return commit(writer, batch)

    monkeypatch.setattr(LogWriter, "_commit", slow)
    asking = asyncio.create_task(generate(pair))
    await eventually(lambda: pair.engine.workers()[0].pages["cached"])
    assert (asking.done(), cluster.sql("SELECT * FROM audit_deliveries")) == (False, [])
    stalled.set()
    await asking


@pytest.mark.parametrize(
    ("flaw", "named"), [({"pages": 8}, "holds only 128"), ({"fingerprint": "other"}, "fingerprint")]
)
async def test_a_worker_that_is_too_small_or_different_is_refused_when_it_joins(cluster, pair, flaw, named):
    name = await cluster.add("decode", **flaw)
    await eventually(lambda: pair.transport.view.refused)
    row = (await pair.ask("GET", "/admin/roster")).json["workers"][-1]
    assert (row["name"], row["state"], named in row["problem"]) == (name, "refused", True)
    await asyncio.gather(*(generate(pair, [n]) for n in range(4)))
    assert cluster.sql("SELECT 1 FROM page_events WHERE worker = :name", name=name) == []
    assert (await cluster.gateway()).engine.window == 1024

    await pair.ask("POST", f"/admin/roster/{name}/drain")
    await cluster.tasks[name]


async def test_the_window_is_what_the_smallest_pool_holds(cluster):
    for pool, pages in (("prefill", 64), ("decode", 64), ("decode", 20)):
        await cluster.add(pool, pages=pages)
    assert (await (await cluster.gateway()).call("GET", "/v1/models")).json["data"][0]["max_model_len"] == 320


async def test_a_worker_is_added_and_another_drained_under_a_running_stream(cluster, pair):
    gate = hold(cluster, "decode-0", after_steps=5)

    async def swap(_):
        await cluster.add("decode")
        cluster.change(roster.drain, "decode-0")
        await eventually(
            lambda: [p.status.summary.name for p in pair.engine.router.open_to(None, "decode")] == ["decode-1"]
        )
        gate.set()

    await generate(pair, count=40, then=swap)
    await cluster.tasks["decode-0"]
    assert not cluster.runtimes["decode-0"].executors["decode"].memories[0].kv.any()
    assert workers_of(cluster, await generate(pair)) == {"prefill-0", "decode-1"}
    assert cluster.sql("SELECT 1 FROM page_events WHERE kind = 'lost'") == []
    await assert_sound(cluster, pair)


async def test_dedicated_workers_hold_one_tenant_and_its_receipts_say_so(cluster, pair, monkeypatch):
    bank = pair.tenant("bank")

    async def dedicated(key):
        reply = await pair.complete(PROMPT, key=key)
        return (await pair.call("GET", f"/v1/receipts/{reply.request_id}", key=key)).json["dedicated"]

    for count, pool in enumerate(("prefill", "decode"), 3):
        assert not await dedicated(bank)
        await cluster.add(pool, "bank")
        await eventually(lambda count=count: len(pair.engine.workers()) == count)
    assert [await dedicated(key) for key in (bank, pair.key, pair.key)] == [True, False, False]
    assert cluster.sql("SELECT DISTINCT tenant FROM page_events WHERE worker LIKE '%-1'") == [("bank",)]

    peers = pair.engine.router
    await cluster.kill("decode-1")
    await eventually(lambda: len(pair.engine.workers()) == 3)
    assert peers.open_to("bank", "decode") == []

    open_to = peers.open_to  # and if routing went wrong, the worker itself would refuse
    monkeypatch.setattr(peers, "open_to", lambda _, pool: open_to("bank" if pool == "prefill" else None, pool))
    assert (await pair.complete(PROMPT)).error["code"] == "isolation_guard"


async def test_limits_budgets_keys_and_the_kill_switch_hold_across_gateways(cluster, pair):
    one, two = pair, await cluster.gateway()
    key, gate = one.tenant("t", max_concurrent=1, monthly_tokens=500), hold(cluster, "decode-0", after_steps=0)
    asking = asyncio.create_task(one.complete(PROMPT, key=key, max_tokens=50))
    await eventually(lambda: two.service.meter.accounts["t"].running)
    assert (await two.complete(PROMPT, key=key)).error["code"] == "rate_limit_exceeded"
    gate.set()
    await asking
    await eventually(lambda: not two.service.meter.accounts["t"].running)
    assert (await two.complete(PROMPT, key=key, max_tokens=50)).status == 200
    await eventually(lambda: one.service.meter.this_month("t").tokens == 500)
    assert (await one.complete([1], key=key)).error["code"] == "insufficient_quota"

    cluster.change(accounts.set_suspended, "t", True)
    cluster.change(switch.disable, None, "test")
    await eventually(lambda: all(server.service.models.find().switch.reason for server in (one, two)))
    assert Counter([(await s.complete(key=k)).status for s in (one, two) for k in (key, None)]) == {403: 2, 503: 2}
    await assert_sound(cluster, two)


async def test_only_holders_of_the_secret_are_heard_and_nonsense_harms_nobody(cluster, pair, caplog):
    address = pair.engine.router.open_to(None, "decode")[0].address[1:]
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    pickled = bytes(8) + b"\x05\x0e\0\0\0\0\0\0\0" + b"cos\nabort\n(tR."
    for context in (None, anonymous, Trust.of(b"x" * 32).client, pair.transport._trust.client):
        assert "malformed" not in caplog.text
        try:
            reader, writer = await asyncio.open_connection(*address, ssl=context)
            writer.write(pickled + b" ")
            await reader.read()
            writer.close()
        except OSError:
            pass
    assert "malformed" in caplog.text
    await generate(pair)


async def test_a_schema_is_enforced_and_a_prompt_scored_by_workers_elsewhere(cluster, tiny_model):
    small = {"model": str(tiny_model), "prefill_pool_tokens": 256, "decode_pool_tokens": 256}
    for pool in ("prefill", "decode"):
        await cluster.add(pool, runtime=load(cluster.settings.model_copy(update=small), [pool]).runtime)
    server = await cluster.gateway()
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [["yes", 1]]}}}
    reply = await server.chat(response_format=schema, seed=2**64 - 1, logit_bias={"5": 1}, n=2)
    assert [json.loads(choice["message"]["content"]) for choice in reply.json["choices"]] == [["yes", 1]] * 2
    scored = (await server.complete([5, 6, 7], echo=True, logprobs=2, max_tokens=0)).json["choices"][0]["logprobs"]
    assert [value is None for value in scored["token_logprobs"]] == [True, False, False]


async def test_a_tenant_that_waits_for_its_own_prefill_worker_holds_no_shared_pages(cluster, pair):
    pair.tenant("bank")
    await pair.service.controls.reloaded()
    name = cluster.change(roster.add, "prefill", "bank")
    await eventually(lambda: name in pair.transport.view.entries)
    waiting = asyncio.create_task(generate(pair, list(range(900)), tenant="bank"))
    await generate(pair)
    assert not waiting.done()
    await cluster.start(name)
    await waiting


async def test_a_decode_worker_that_prefill_cannot_reach_holds_up_no_other_and_is_avoided(cluster, pair, monkeypatch):
    await cluster.add("decode")
    await eventually(lambda: len(pair.engine.workers()) == 3)
    [(unreachable,)], connect, given_up = (
        cluster.sql("SELECT max(chain) FROM audit_workers"),
        Connection.connect,
        asyncio.Event(),
    )

    async def hang(connection, address, trust):
        if address.worker != unreachable:
            return await connect(connection, address, trust)
        await given_up.wait()
        return connection.channel.close()

    monkeypatch.setattr(Connection, "connect", hang)  # the gateway has its own connection already
    await generate(pair)
    stuck = asyncio.create_task(generate(pair))
    await eventually(lambda: cluster.sql("SELECT 1 FROM page_events WHERE worker = 'decode-1'"))
    await generate(pair)
    given_up.set()
    await stuck
    assert [workers_of(cluster, await generate(pair)) for _ in range(2)] == [{"prefill-0", "decode-0"}] * 2


async def test_a_worker_whose_step_hangs_ends_itself_and_its_request_moves(cluster, pair, monkeypatch):
    monkeypatch.setattr("tenure.engine.cluster.worker_side._LONGEST_STEP_SECONDS", 1)
    gate = hold(cluster, "decode-0", after_steps=4)
    await generate(pair, then=lambda _: cluster.add("decode"))
    assert cluster.tasks["decode-0"].exception().subgroup(TimeoutError)
    gate.set()


async def test_a_refused_worker_does_not_shrink_the_window_at_the_next_start(cluster, pair):
    await cluster.add("decode", pages=8)
    await eventually(lambda: pair.transport.view.refused)
    await cluster.stop_gateways()
    server = await cluster.gateway()
    assert server.engine.window == 1024
    assert (await server.ask("POST", "/admin/roster/prefill-0/drain")).status == 409


async def test_a_grammar_is_compiled_once_on_each_worker_however_many_choices_there_are(cluster, monkeypatch):
    compiled, from_source = [], Grammars.from_source
    monkeypatch.setattr(Grammars, "from_source", lambda *given: compiled.append(given[1]) or from_source(*given))
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    compiled.clear()
    assert (await server.chat(response_format={"type": "json_object"}, n=8, max_tokens=2)).status == 200
    assert len(compiled) == 3  # the gateway's own is the third


async def test_a_recheck_runs_on_another_worker_and_finds_a_fault_of_the_first(cluster):
    cluster.settings = cluster.settings.model_copy(update={"recheck_share": 1})
    for pool in ("prefill", "prefill", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    results = server.service.metrics.recheck_results
    await eventually(lambda: len(server.engine.workers()) == 3)
    first = await server.complete(PROMPT)
    await eventually(lambda: results["matched"])
    await assert_sound(cluster, server)
    used = "SELECT DISTINCT attempt, worker FROM page_events WHERE pool = 'prefill' AND request_id = :id"
    workers = dict(cluster.sql(used, id=first.request_id))
    assert {workers[0], workers[-1]} == {"prefill-0", "prefill-1"}

    memory = cluster.runtimes["prefill-0"].executors["prefill"].memories[0]
    memory.gather = lambda page, slots: (memory.kv[page, :slots] ^ 1).tobytes()  # before the checksum is taken
    await asyncio.gather(*(server.complete([n, *PROMPT]) for n in range(2)))
    await eventually(lambda: server.service.models.find().switch.reason)
    affected = (await server.ask("GET", "/admin/audit/affected")).json
    assert (affected["complete"], affected["verdicts"]["unknown"], affected["verdicts"]["clean"]) == (False, 3, 0)
    assert (await server.ask("GET", "/admin/audit/verify")).json["ok"]


async def test_a_recheck_of_a_tenant_with_its_own_worker_stays_on_that_worker(cluster):
    cluster.settings = cluster.settings.model_copy(update={"recheck_share": 1})
    key = cluster.change(accounts.create_tenant, "bank").api_key
    own = await cluster.add("prefill", "bank")
    for pool in ("prefill", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    await server.complete(PROMPT, key=key)
    await eventually(lambda: server.service.metrics.recheck_results["matched"])
    await assert_sound(cluster, server)
    assert cluster.sql("SELECT DISTINCT worker FROM page_events WHERE attempt < 0") == [(own,)]
