"""Receipts bind the bodies, and a tenant can list them and ask for a statement."""

import asyncio
import base64
import hashlib
import json
import re

import pytest
import rfc8785
from cryptography.exceptions import InvalidSignature
from hypothesis import given
from hypothesis import strategies as st

from tenure.engine.audit.log import switch
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.receipts.key_order import in_key_order, key_order
from tenure.engine.audit.records.signing import check_signature, parse_public_keys
from tenure.ops.drill import broken
from tenure.ops.drill.traffic import SMALL, Traffic
from tenure.verify.canonical import canonical_event, canonical_request
from tenure.verify.documents import SignedReceipt, read_as
from tenure.verify.errors import OtherRequest, OtherResponse
from tenure.verify.transcripts import checked_request, checked_response
from tests.support.bodies import ROUTES, Served, cut_stream, receipt_of, served
from tests.support.processes import Command
from tests.support.servers import HELLO
from tests.support.system import ROOT, eventually

DOCUMENTED = {}
exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/receipts.md").read_text(), re.DOTALL)[1], DOCUMENTED)

KEYS = st.text(max_size=3) | st.sampled_from(["input", "\ufe0f", "🌍"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, JSON))
def test_the_canonical_form_is_the_documented_one_and_a_bodys_key_order_can_be_restored(body):
    assert canonical_request(body) == rfc8785.dumps(DOCUMENTED["plain"](body, True))
    assert canonical_event(body) == rfc8785.dumps(DOCUMENTED["plain"](body, False))
    resorted = json.loads(json.dumps(body, sort_keys=True))
    assert json.dumps(in_key_order(resorted, key_order(body))) == json.dumps(body)


def accepts(receipt, one):
    try:
        checked_response(
            read_as(SignedReceipt, receipt),
            one.text.encode(),
            checked_request(read_as(SignedReceipt, receipt), json.dumps(one.request).encode()),
        )
    except (OtherRequest, OtherResponse):
        return False
    return True


def with_each_value_changed(value):
    if isinstance(value, dict):
        yield from (value | {name: new} for name in value for new in with_each_value_changed(value[name]))
    elif isinstance(value, list):
        yield value[:-1] if value else [0]
        for index, item in enumerate(value):
            yield from ([*value[:index], new, *value[index + 1 :]] for new in with_each_value_changed(item))
    else:
        yield value + "x" if isinstance(value, str) else 1 if value is None else value - 1


async def public_key(server):
    return (await server.call("GET", "/v1/signing-keys")).text.encode()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_both_verifiers_accept_the_bodies_of_every_route_and_no_change_of_any_value(server, stream):
    key = await public_key(server)
    for route, body in ROUTES.items():
        one = await served(server, route, body | {"stream": stream})
        receipt = await receipt_of(server, one.id)
        assert (receipt["route"], receipt["fingerprint"], receipt["verdict"]) == (route, "weightless", "clean")
        assert accepts(receipt, one)
        assert DOCUMENTED["verify"](receipt, key, one.request, one.events)
        for request in with_each_value_changed(one.request):
            assert not accepts(receipt, Served(one.id, request, one.text)), request
            assert not DOCUMENTED["verify"](receipt, key, request, one.events)
        for events in with_each_value_changed(one.events if len(one.events) < 9 else one.events[:2]):
            events += one.events[2:] * (len(one.events) >= 9)
            assert not accepts(receipt, Served(one.id, one.request, json.dumps(events)))
            assert not DOCUMENTED["verify"](receipt, key, one.request, events)
        with pytest.raises(InvalidSignature):
            DOCUMENTED["verify"](receipt | {"seed": 1}, key, one.request, one.events)


async def test_what_the_sdks_write_out_verifies(server):
    asked = {"model": "weightless", "messages": HELLO, "max_tokens": 5}
    for create in (server.sdk().chat.completions.create, server.anthropic().messages.create):
        whole = await create(**asked)
        assert accepts(await receipt_of(server, whole.id), Served(whole.id, asked, whole.model_dump_json()))
        events = [event.model_dump() async for event in await create(**asked, stream=True)]
        one = Served(events[0].get("message", events[0])["id"], asked | {"stream": True}, json.dumps(events))
        assert accepts(await receipt_of(server, one.id), one)


async def test_any_start_of_a_cut_stream_verifies_but_only_with_its_request(serve):
    server = await serve(prefill_pool_tokens=1 << 16, decode_pool_tokens=1 << 16)
    one = await cut_stream(server, "/v1/chat/completions", {"messages": HELLO}, events=4)
    receipt, key = await receipt_of(server, one.id), await public_key(server)
    for count in range(1, 4):
        assert accepts(receipt, Served(one.id, one.request, json.dumps(one.events[:count])))
        assert DOCUMENTED["verify"](receipt, key, one.request, one.events[:count])
    assert accepts(receipt, one)
    for tail in ("data: [DONE]\n\n", 'data: {"choices": [{"delta": {"content": "I confess'):
        assert not accepts(receipt, Served(one.id, one.request, one.text + tail))
    for events in ([], one.events[1:], one.events[::-1]):
        assert not accepts(receipt, Served(one.id, one.request, json.dumps(events)))
    with pytest.raises(OtherResponse, match="only together with its request"):
        checked_response(read_as(SignedReceipt, receipt), json.dumps(one.events[:2]).encode(), None)


async def test_a_stream_that_ends_in_an_error_verifies_and_a_refusal_binds_nothing(serve):
    server = await serve(prefill_pool_tokens=1 << 16, decode_pool_tokens=1 << 16)
    refused = await server.complete([])
    with pytest.raises(OtherRequest, match="binds no request"):
        checked_request(Receipt.of(await receipt_of(server, refused.request_id)), b'{"prompt": []}')

    body = {"messages": HELLO, "stream": True, "ignore_eos": True}
    async with server.open("POST", "/v1/messages", json=body) as response:
        server.change(switch.disable, None, "a test")
        one = Served(response.headers["x-request-id"], body, await response.text())
    assert one.events[-1]["error"]["code"] == "model_disabled"
    assert accepts(await receipt_of(server, one.id), one)


async def test_the_command_checks_offline_and_a_snapshot_holds_nothing_to_test_a_guess_with(server, tenure, tmp_path):
    one = await served(server, "/v1/completions", {"prompt": "Heron", "stream": True, "seed": 123456789012})
    receipt, offline = await receipt_of(server, one.id), Command(tmp_path / "nowhere")
    (tmp_path / "keys.pem").write_bytes(await public_key(server))
    (tmp_path / "receipt.json").write_text(json.dumps(receipt))
    verify = "audit", "verify-receipt", tmp_path / "receipt.json", "--public-key", tmp_path / "keys.pem"
    assert "The response is the one that was sent" in offline(*verify, *one.save(tmp_path)).stdout
    shortened = Served(one.id, one.request, json.dumps(one.events[:3])).save(tmp_path)
    assert "It has 3 whole events" in offline.json(*verify, *shortened, status=1)["problem"]

    await asyncio.to_thread(tenure, "audit", "snapshot", tmp_path / "snapshot")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "snapshot").rglob("*") if file.is_file())
    [(sealed,)] = server.sql("SELECT detail FROM audit_notes WHERE kind = 'binding'")
    stored += base64.b64decode(json.loads(sealed)["sealed"])
    secrets = [bytes.fromhex(receipt[name]) for name in ("salt", "request_digest", "response_digest")]
    secrets.append(hashlib.sha256(canonical_request(one.request)).digest()[:8])
    assert sealed.encode() in stored
    assert not any(form in stored for secret in secrets for form in (secret, secret.hex().encode()))
    assert b"123456789012" not in stored
    again = await receipt_of(server, (await served(server, "/v1/completions", one.request)).id)
    assert again["request_digest"] != receipt["request_digest"]


async def test_the_minted_seed_gives_the_same_answer_again(serve, tiny_model):
    server = await serve(model=str(tiny_model))
    first = await server.complete(["Hello", "Hello"])
    seed, texts = (await receipt_of(server, first.request_id))["seed"], [c["text"] for c in first.json["choices"]]
    assert texts[0] != texts[1]
    assert [(await server.complete(seed=seed + n)).json["choices"][0]["text"] for n in range(2)] == texts


async def test_receipts_are_listed_in_pages_to_their_own_tenant_alone(server):
    other = server.tenant("other")
    replies = await asyncio.gather(*(server.complete(key=other if n % 3 == 0 else None) for n in range(11)))
    await server.settle()
    keys, listed, after = parse_public_keys(await public_key(server), "keys"), [], ""
    for has_more in (True, True, False):
        page = (await server.call("GET", f"/v1/receipts?limit=3&after={after}")).json
        assert page["has_more"] is has_more
        listed += [check_signature(json.dumps(one), keys, Receipt).fields() for one in page["data"]]
        after = page["last_id"]
    assert sorted(r["request_id"] for r in listed) == sorted(r.request_id for n, r in enumerate(replies) if n % 3)
    assert [r["started_at"] for r in listed] == sorted(r["started_at"] for r in listed)
    assert (await server.call("GET", "/v1/receipts?since=2020-01-01&until=2020-02-01")).json["data"] == []

    unknown, foreign = [await server.call("GET", f"/v1/receipts?after={n}") for n in ("req_0", replies[0].request_id)]
    assert (unknown.status, unknown.text) == (400, foreign.text)
    for query in ("receipts?limit=0", "receipts?since=05/06/2026", "statement?until=soon", "statement?tenant=other"):
        assert (await server.call("GET", f"/v1/{query}")).error["code"] == "invalid_parameter"


async def test_a_statement_clears_only_the_time_that_the_evidence_covers(server, tenure, tmp_path):
    await asyncio.gather(server.complete(), server.complete(), server.complete(key=server.tenant("other")))
    await server.settle()
    month = (await server.call("GET", "/v1/statement")).json
    began = month["evidence"]["covers"]["from"]
    assert (month["since"][8:], month["responses"], month["verdicts"]["clean"]) == ("01T00:00:00.000Z", 2, 2)
    assert (month["status"], month["data_reached_others"], month["cleared"][0]["from"]) == ("undetermined", None, began)
    covered = (await server.call("GET", f"/v1/statement?since={began}")).json
    assert (covered["status"], covered["data_reached_others"]) == ("not_affected", False)
    future = (await server.call("GET", f"/v1/statement?since={began}&until=2999-01-01")).json
    assert (future["status"], future["data_reached_others"]) == ("undetermined", None)

    for status, changes in enumerate([{}, {"data_reached_others": False}]):
        (tmp_path / "statement.json").write_text(json.dumps(month | changes))
        shown = await asyncio.to_thread(tenure, "audit", "verify-receipt", tmp_path / "statement.json", status=status)
        assert ("altered" if status else "not known") in shown.stdout
    lately = server.service.meter.accounts["acme"].statements
    lately.add(server.service.meter.monotonic(), 57)
    assert (await server.call("GET", "/v1/statement")).status == 429


async def test_a_statement_tells_both_sides_of_a_leak_and_nothing_of_the_other(serve, vocabulary, verify):
    sizes = {"context_window": 256, "prefill_pool_tokens": 128, "decode_pool_tokens": 512, "prefix_cache_seconds": 0}
    server = await serve({"guards": broken.only()}, **sizes)
    keys, traffic = {name: server.tenant(name) for name in ("clinic", "bank")}, Traffic(vocabulary, SMALL, 0)
    source = await served(server, "/v1/completions", traffic.ordinary("clinic").body, keys["clinic"])
    leak = await served(server, "/v1/completions", traffic.over_long("bank").body, keys["bank"])
    await eventually(lambda: server.service.models.find().switch.reason)

    clinic, bank = [await server.call("GET", "/v1/statement", key=key) for key in keys.values()]
    assert (clinic.json["status"], clinic.json["data_reached_others"]) == ("affected", True)
    assert (clinic.json["disclosed_request_ids"], clinic.json["cleared"]) == ([source.id], [])
    assert (bank.json["status"], bank.json["verdicts"]["exposed"], bank.json["responses"]) == ("affected", 1, 1)
    assert not any(word in clinic.text for word in ("bank", leak.id))
    assert not any(word in bank.text for word in ("clinic", source.id))

    log = "--log", server.service.audit.log_key.verifier
    sides = (
        (source, clinic, f"The data of {source.id} reached another tenant."),
        (leak, bank, f"The verdict on {leak.id} is `exposed`."),
    )
    for one, statement, finding in sides:
        receipt = await receipt_of(server, one.id, one.key)
        proof = (await server.call("GET", f"/v1/receipts/{one.id}/proof", key=one.key)).text.encode()
        assert (await verify("receipt", receipt, "--proof", proof, *log))["findings"] == [finding]
        assert (await verify("statement", statement.json, "--receipts", receipt, *log))["findings"] == [finding]
