"""A server and its witnesses, honest or not."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey

from tenure.engine.audit import proving
from tenure.engine.audit.records.witnesses import Witness
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.gateway.watchdog.witnessing import Witnessing
from tenure.ops.witness.cosigner import NotCosigned
from tenure.verify.checkpoints import InclusionProof, Policy
from tenure.verify.notes import Algorithm, NoteSignature, SignedNote, VerifierKey
from tests.support.system import eventually
from tests.support.witnesses import log_verifier_key_of, wait_for_witnesses, witnessed


@pytest.fixture
def log(tmp_path):
    return log_verifier_key_of(tmp_path / "data")


def cosigners(checkpoint, log, *witnesses):
    return set(Policy(log, frozenset(each.key for each in witnesses)).open(checkpoint).witnesses)


def size_of(checkpoint):
    return int(checkpoint.split("\n")[1])


async def problems(server):
    return {each["name"]: each["problem"] for each in (await server.ask("GET", "/admin/workers")).json["witnesses"]}


async def test_a_proof_and_a_statement_have_every_witnesss_cosignature(serve, witness, log):
    both = [await witness(log), await witness(log)]
    server = await serve(witness=[each.address for each in both])
    name = (await server.complete(max_tokens=3)).json["id"]
    await server.call("GET", f"/v1/receipts/{name}")
    await witnessed(server)
    proof = InclusionProof.parse((await server.call("GET", f"/v1/receipts/{name}/proof")).text)
    vouched = Policy(log, frozenset(each.key for each in both), quorum=2).open(proof.checkpoint)
    assert all(each.head(log).size >= vouched.head.size > 1 for each in both)
    assert list((await problems(server)).values()) == [None, None]

    notice = (await server.ask("GET", "/admin/audit/report/acme")).json["evidence"]["witnessed"]
    assert {each["verifier_key"] for each in notice["witnesses"]} == {str(each.key) for each in both}
    assert all(each["through"] <= each["cosigned_at"] for each in notice["witnesses"])
    assert notice["through"]
    assert not notice["pinned"]
    assert (await server.ask("GET", "/admin/audit/verify")).json["problems"] == []


async def test_a_witness_may_have_an_ml_dsa_key(serve, witness, log):
    private = MLDSA44PrivateKey.generate()
    key = VerifierKey("quantum.example", Algorithm.ML_DSA_COSIGNATURE, private.public_key().public_bytes_raw())

    async def cosign(own, request):
        text, now = SignedNote.parse((await request.text()).partition("\n\n")[2]).text, int(time.time())
        signature = NoteSignature(key.name, key.id, now.to_bytes(8, "big") + private.sign(key.message(text, now)))
        return web.Response(text=f"{own.private.sign(text, now)}{signature}")

    server = await serve(witness=[f"{key}@{(await witness(handler=cosign)).url}"])
    checkpoint = await witnessed(server)
    assert checkpoint.count("—") == 2
    assert Policy(log, frozenset([key]), quorum=1).open(checkpoint).seconds


async def endless(_, request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b"x" * 50_000)


async def signs_another_text(own, _):
    return web.Response(text=str(own.private.sign("tenure/other\n1\nAAAA\n", int(time.time()))))


async def an_hour_ahead(own, request):
    note = SignedNote.parse((await request.text()).partition("\n\n")[2])
    return web.Response(text=str(own.private.sign(note.text, int(time.time()) + 3600)))


def answering(status, body=b"", **headers):
    async def handler(*_):
        return web.Response(status=status, body=body, headers=headers)

    return handler


async def test_a_lying_witness_raises_an_alert_and_harms_nothing(serve, witness, log, caplog):
    honest = await witness(log)
    lies = [
        ("no valid cosignature", answering(200, b"\xff\x00 garbage")),
        ("no valid cosignature", signs_another_text),
        ("longer than", endless),
        ("status 307", answering(307, location=f"{honest.url}/add-checkpoint")),
        ("status 409", answering(409, b"-1\n")),
        ("shows no proof", answering(409, b"999999999\n")),
        ("each size", answering(409, b"0\n")),
        ("first checkpoint", answering(422)),
        ("five minutes", an_hour_ahead),
    ]
    liars = [await witness(handler=handler) for _, handler in lies]
    stranger = await witness()
    addresses = [each.address.replace("//1", "//me:s3cret@1") + "/s3cret?s3cret" for each in liars]
    server = await serve(witness=[honest.address, stranger.address, *addresses])
    checkpoint = await witnessed(server)
    assert cosigners(checkpoint, log, honest, *liars[:-1]) == {honest.key}
    assert (await server.complete(max_tokens=2)).status == 200

    found = await problems(server)
    assert found[honest.key.name] is None
    assert "does not know this log" in found[stranger.key.name]
    for (expected, _), liar in zip(lies, liars, strict=True):
        assert expected in found[liar.key.name]
        assert f"The witness {liar.key.name} has a problem" in caplog.text
    metrics = (await server.ask("GET", "/metrics")).text
    assert f'tenure_witness_failing{{witness="{liars[0].key.name}"}} 1' in metrics
    assert f'tenure_witness_failing{{witness="{honest.key.name}"}} 0' in metrics

    answer = (await server.ask("GET", "/admin/audit/verify")).json
    assert (answer["problems"], answer["evidence"]["uncovered"]) == ([], [])
    assert any("999999999 leaves" in caveat for caveat in answer["evidence"]["caveats"])
    ahead = next(each for each in answer["evidence"]["witnessed"]["witnesses"] if each["name"] == liars[-1].key.name)
    assert ahead["through"] <= iso(now_ms()) < ahead["cosigned_at"]
    assert "s3cret" not in caplog.text + json.dumps([answer, found]) + str(server.sql("SELECT * FROM audit_notes"))


@pytest.mark.long
async def test_a_silent_witness_holds_back_one_checkpoint_only(serve, witness, log, monkeypatch):
    async def silent(*_):
        await asyncio.Event().wait()

    honest, slow = await witness(log), await witness(handler=silent)
    wait_for_witnesses(monkeypatch, 2)
    server = await serve(witness=[honest.address, slow.address])
    assert (await server.complete(max_tokens=2)).status == 200
    await witnessed(server)
    assert "slow to answer" in (await problems(server))[slow.key.name]
    assert cosigners(await witnessed(server), log, honest, slow) == {honest.key}


async def test_checkpoints_go_on_without_cosignatures_while_the_witness_is_down(serve, witness, log):
    only = await witness(log)
    server = await serve(witness=[only.address])
    before = await witnessed(server)
    await only.stop()
    during = await witnessed(server)
    assert size_of(during) > size_of(before)
    assert (cosigners(before, log, only), cosigners(during, log, only)) == ({only.key}, set())
    assert "cannot be reached" in (await problems(server))[only.key.name]

    await only.start()
    await witnessed(server)
    await eventually(lambda: not server.service.audit.witnessing.status()[0]["problem"])
    assert cosigners(await witnessed(server), log, only) == {only.key}


@pytest.mark.long
async def test_a_false_claim_clears_nobody_until_the_witness_takes_it_back(serve, witness, log):
    lying = False

    async def fickle(own, request):
        try:
            return (
                web.Response(status=422)
                if lying
                else web.Response(text=own.cosigner.add_checkpoint(await request.read()))
            )
        except NotCosigned as refusal:
            return web.Response(status=refusal.status, text=f"{refusal}\n")

    server = await serve(witness=[(await witness(log, handler=fickle)).address])
    await witnessed(server)
    lying = True
    await witnessed(server)
    assert "shows no signed proof" in (await server.ask("GET", "/admin/audit/verify")).json["problems"][0]
    assert (await server.ask("GET", "/admin/audit/report/acme")).json["status"] == "undetermined"

    lying = False
    await witnessed(server)
    await eventually(lambda: not server.service.audit.witnessing.status()[0]["problem"])
    await witnessed(server)
    assert (await server.ask("GET", "/admin/audit/report/acme")).json["status"] == "not_affected"
    assert not server.sql("SELECT 1 FROM audit_notes WHERE kind = 'fork_found'")


async def test_gateways_that_race_at_a_witness_publish_only_larger_cosigned_heads(serve, witness, log):
    only = await witness(log)
    server = await serve(witness=[only.address])
    audit = server.service.audit
    rivals = [Witnessing([Witness.parse(only.address)], audit.inquiry.home, audit.log_key, audit.tree) for _ in "ab"]
    seen = [await witnessed(server)]
    async with rivals[0].connected(), rivals[1].connected():
        for _ in range(4):
            *_, checkpoint = await asyncio.gather(rivals[0].offer(), rivals[1].offer(), witnessed(server))
            seen.append(checkpoint)
        assert [each.status()[0]["problem"] for each in (*rivals, audit.witnessing)] == [None] * 3
    with proving.cosigning(server.database) as connection:
        proving.publish(connection, audit.log_key, size=1)
        seen.append(str(proving.published_head(connection, audit.log_key)))
    assert list(map(size_of, seen)) == sorted(map(size_of, seen))
    assert all(cosigners(each, log, only) for each in seen)
