"""Receipts as `tenure reproduce` reads them, as an operator who lies might write them, and what a difference
leaves behind.
"""

import asyncio
import csv
import json

from tenure.ops.loading.models import load
from tenure.ops.reproduce.reading import read_claim, read_receipt
from tenure.ops.reproduce.rerun import fresh_server, settings_for
from tenure.ops.settings import Settings
from tenure.verify.canonical import LinesDigest, canonical_event
from tests.support.bodies import Served, receipt_of

ANOTHER_SET = "baseline"  # servers take the fastest instruction set


def claim_of(receipt, one):
    """The request is given with its keys in another order than they were sent in."""
    request = json.dumps(one.request, sort_keys=True).encode()
    return read_claim(read_receipt(json.dumps(receipt).encode(), {}), request, one.text.encode())


async def reproduced(server, responses, loaded=None):
    """From their receipts, on another instruction set unless a model is given."""
    await server.settle()
    claims = [claim_of(await receipt_of(server, one.id, one.key), one) for one in responses]
    [own] = [own for own in server.parts.settings.each_model().values() if own.names[0] == claims[0].receipt.model]
    settings = Settings(model=own.model, instruction_set=ANOTHER_SET)
    if not loaded:
        loaded = load(settings := settings_for(max(claims, key=lambda claim: claim.longest_sequence), settings))
    async with fresh_server(settings, loaded) as fresh:
        return [await fresh.rerun(claim) for claim in claims]


def kinds(results):
    return [result["result"] for result in results]


def edited(receipt, **changes):
    """Each change goes to whichever part of the receipt has a field of that name."""
    parts = {part: dict(receipt[part]) for part in ("computed_with", "conditions")}
    receipt = receipt | parts
    for name, value in changes.items():
        next((part for part in parts.values() if name in part), receipt)[name] = value
    return receipt


def binding(receipt, one, events, **changes):
    """A receipt that binds other events than were computed, and the response that has them."""
    digest = LinesDigest(bytes.fromhex(receipt["salt"]), map(canonical_event, events)).value().hex()
    return edited(receipt, response_digest=digest, **changes), Served(one.id, one.request, json.dumps(events))


async def expect_difference_everywhere(server, tenure, request_id):
    """It must be the only one of its tenant's responses that differed."""

    async def admin(path):
        return await server.ask("GET", f"/admin/audit/{path}")

    async def printed(*words, status):
        return (await asyncio.to_thread(tenure, "audit", *words, status=status)).stdout

    events = map(json.loads, (await printed("export", status=0)).splitlines())
    listings = {
        "receipt": [await receipt_of(server, request_id)],
        "receipts": (await server.call("GET", "/v1/receipts")).json["data"],
        "request": [(await admin(f"request/{request_id}")).json],
        "find": (await admin("find")).json["requests"],
        "csv": list(csv.DictReader((await admin("find?format=csv")).text.splitlines())),
        "view": [row._asdict() for row in server.sql("SELECT * FROM responses")],
        "export": [event for event in events if event["kind"] == "response"],
    }
    for name, rows in listings.items():
        differed = [(row["request_id"], row["verdict"]) for row in rows if row["recheck"] == "differed"]
        assert (name, differed) == (name, [(request_id, "unknown")])
    for account in ((await server.call("GET", "/v1/statement")).json, (await admin("report/acme")).json):
        assert (account["status"], account["verdicts"]["clean"]) == ("undetermined", 0)
        assert account["differed_request_ids"] == [request_id]
    notice = (await admin("report/acme?format=markdown")).text
    assert all(words in notice for words in ("**Some responses to you differed", request_id))
    assert any(request_id in line and "differed" in line for line in (await printed("find", status=1)).splitlines())
    await server.service.audit.auditor.next_round()
    assert (await server.ask("GET", "/admin/workers")).json["verdicts"]["clean"] == 0
