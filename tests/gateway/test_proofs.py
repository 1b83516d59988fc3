"""A tenant's proofs, over HTTP."""

import msgspec

from tenure.verify.checkpoints import InclusionProof, Policy, TreeHead
from tenure.verify.entries import receipt_hash
from tenure.verify.excerpts import Excerpt, proven, sampled
from tenure.verify.notes import SignedNote


async def test_a_receipt_is_in_the_next_checkpoint(server):
    name = (await server.complete(max_tokens=3)).json["id"]
    reply = await server.call("GET", f"/v1/receipts/{name}/proof")
    assert reply.status == 200, reply.text
    proof = InclusionProof.parse(reply.text)
    receipt = (await server.call("GET", f"/v1/receipts/{name}")).json
    head = Policy(server.service.audit.log_key.verifier).open(proof.checkpoint).head
    excerpt = msgspec.json.decode(proof.extra, type=Excerpt)
    excerpt.leaves[0].path.extend(proof.path)
    [entry] = proven(excerpt, head, tenant=receipt["tenant"], period=range(2**50), leaves=[head.size - 1]).entries
    assert (entry.request_id, entry.verdict, entry.receipt) == (name, "clean", receipt_hash(receipt))


def proof_in(statement, server):
    head = Policy(server.service.audit.log_key.verifier).open(statement["proof"]["checkpoint"]).head
    excerpt = msgspec.convert(statement["proof"]["excerpt"], Excerpt)
    return proven(excerpt, head, tenant=statement["tenant"], period=range(2**53), leaves=sampled(head.size))


async def test_a_statement_waits_for_the_responses_that_have_just_ended(server):
    names = [(await server.complete(max_tokens=3)).json["id"] for _ in range(2)]
    statement = (await server.call("GET", "/v1/statement")).json
    assert [entry.request_id for entry in proof_in(statement, server).entries] == names
    size = len(statement["proof"]["excerpt"]["leaves"])
    head = TreeHead.parse(SignedNote.parse(statement["proof"]["checkpoint"]).text)
    for since, period, listed in (("", range(0), []), ("0", range(2**53), names)):
        reply = await server.call("GET", f"/v1/log/entries?size={size}&from=0&to={size}&since={since}")
        excerpt = msgspec.convert(reply.json["excerpt"], Excerpt)
        found = proven(excerpt, head, tenant=reply.json["tenant"], period=period, leaves=range(size))
        assert [entry.request_id for entry in found.entries] == listed
