"""A tenant's proofs, over HTTP."""

import asyncio
import re

import msgspec
import pytest

from tenure.engine.audit.receipts.case import find_cases, record_difference
from tenure.gateway.watchdog.canaries import Canaries
from tenure.verify.checkpoints import InclusionProof, Policy
from tenure.verify.entries import receipt_hash
from tenure.verify.excerpts import Excerpt, proven, sampled
from tests.support.entries import EVER, entered
from tests.support.incidents import tamper
from tests.support.servers import WEIGHTLESS_ENCODERS

NO_KEY = {"authorization": ""}


def head_of(server, checkpoint):
    return Policy(server.service.audit.log_key.verifier).open(checkpoint).head


async def grow(server):
    await server.service.audit.log.settled()
    await server.service.audit.auditor.next_round()
    await asyncio.to_thread(server.service.audit.tree.grow, even_if_early=True)


async def proven_entries(server, name):
    reply = await server.call("GET", f"/v1/receipts/{name}/proof")
    assert reply.status == 200, reply.text
    proof = InclusionProof.parse(reply.text)
    head, excerpt = head_of(server, proof.checkpoint), msgspec.json.decode(proof.extra, type=Excerpt)
    excerpt.leaves[0].path.extend(proof.path)
    return proven(excerpt, head, tenant="acme", period=EVER, leaves=[head.size - 1]).entries


async def test_a_receipts_proof_waits_for_the_checkpoint_that_has_its_present_verdict(server):
    name = (await server.complete(max_tokens=3)).request_id
    await grow(server)
    [entry], receipt = await proven_entries(server, name), (await server.call("GET", f"/v1/receipts/{name}")).json
    assert (entry.request_id, entry.verdict, entry.receipt) == (name, "clean", receipt_hash(receipt))
    assert (await server.call("GET", f"/v1/receipts/{name}/proof", key=server.tenant("other"))).status == 404

    inquiry = server.service.audit.inquiry
    await asyncio.to_thread(lambda: record_difference(inquiry, *find_cases(inquiry, [name])))
    assert [(each.verdict, each.differed) for each in await proven_entries(server, name)] == [
        ("clean", False),
        ("unknown", True),
    ]


async def test_a_statement_waits_for_the_responses_that_have_just_ended_and_a_watcher_sees_them(server):
    names = [(await server.complete(max_tokens=3)).request_id for _ in range(2)]
    proof = (await server.call("GET", "/v1/statement")).json["proof"]
    head, excerpt = head_of(server, proof["checkpoint"]), msgspec.convert(proof["excerpt"], Excerpt)
    found = proven(excerpt, head, tenant="acme", period=EVER, leaves=sampled(head.size))
    assert [entry.request_id for entry in found.entries] == names
    for since, period, listed in (("", range(0), []), ("0", EVER, names)):
        reply = await server.call("GET", f"/v1/log/entries?size={head.size}&from=0&to={head.size}&since={since}")
        excerpt = msgspec.convert(reply.json["excerpt"], Excerpt)
        found = proven(excerpt, head, tenant=reply.json["tenant"], period=period, leaves=range(head.size))
        assert [entry.request_id for entry in found.entries] == listed


async def test_a_statement_waits_for_no_other_tenant_and_says_why_it_has_no_proof(server, monkeypatch):
    await server.complete(max_tokens=3)
    await grow(server)
    await server.complete(max_tokens=3, key=server.tenant("other"))
    monkeypatch.setattr(server.service.audit.tree, "next_checkpoint", None)
    assert (await server.call("GET", "/v1/statement")).json["proof"]
    monkeypatch.setattr("tenure.engine.audit.receipts.proofs.MOST_RESPONSES", 0)
    statement = (await server.call("GET", "/v1/statement")).json
    assert (statement["proof"], "shorter period" in statement["proof_omitted"]) == (None, True)


async def test_a_response_has_one_entry_however_it_ended(serve):
    server = await serve()
    await server.complete(max_tokens=3)
    await server.complete(max_tokens="many")
    async with server.open(
        "POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 900, "stream": True}
    ) as reply:
        await reply.content.readany()
    await Canaries(server.service, server.service.models.find()).round()
    await server.settle()
    for _ in range(2):
        await grow(server)
    entries = entered(server.parts.settings, "acme").entries
    assert [entry.outcome for entry in entries] == ["completed", "rejected", "cancelled"]
    logged = server.sql(
        "SELECT request_id, verdict, delivered_tokens FROM responses WHERE tenant = 'acme' ORDER BY started_at"
    )
    assert [(entry.request_id, entry.verdict, entry.delivered_tokens) for entry in entries] == logged
    counted = "SELECT (SELECT count(*) FROM tree_entries), (SELECT count(*) FROM tree_waiting), count(*) FROM responses"
    assert server.sql(counted) == [(3, 0, 5)]  # the canaries have none


async def test_embeddings_have_entries(serve):
    server = await serve(model=next(iter(WEIGHTLESS_ENCODERS)))
    name = (await server.embed()).request_id
    await grow(server)
    assert [(entry.request_id, entry.verdict) for entry in await proven_entries(server, name)] == [(name, "clean")]


async def test_the_checkpoint_and_its_consistency_need_no_key_and_nothing_else_is_open(server):
    await grow(server)
    size = head_of(server, (await server.call("GET", "/v1/log/checkpoint", headers=NO_KEY)).text).size
    for path, status in {
        f"consistency?from=1&to={size}": 200,
        "consistency?from=2&to=1": 400,
        f"consistency?from=1&to={10**30}": 400,
        "entries?size=1&from=0&to=1": 401,
    }.items():
        assert (await server.call("GET", f"/v1/log/{path}", headers=NO_KEY)).status == status, path
    for query in ("size=999&from=0&to=1", "size=999&from=0&to=257", "size=2&from=2&to=1", "size=0&from=0&to=0"):
        assert (await server.call("GET", f"/v1/log/entries?{query}")).status == 400, query


@pytest.mark.parametrize("edit", ["DELETE FROM tree_state", "UPDATE tree_leaves SET time = 'x'"])
async def test_a_damaged_tree_stops_no_request_and_grows_again_once_it_is_mended(server, edit):
    folder, tree, table = server.parts.settings.data_dir, server.service.audit.tree, re.search(r"tree_\w+", edit)[0]
    await grow(server)
    tamper(folder, f"CREATE TABLE kept AS SELECT * FROM {table}; {edit};", stealthily=True)
    assert (await server.call("GET", "/v1/statement")).json["proof_omitted"]
    name = (await server.complete(max_tokens=3)).request_id
    await grow(server)
    assert tree.problem
    tamper(folder, f"DELETE FROM {table}; INSERT INTO {table} SELECT * FROM kept;", stealthily=True)
    await grow(server)
    assert (tree.problem, len(await proven_entries(server, name))) == (None, 1)
