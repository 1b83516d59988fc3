"""A tenant's proofs, over HTTP."""

import msgspec

from tenure.verify.checkpoints import InclusionProof, Policy
from tenure.verify.entries import receipt_hash
from tenure.verify.excerpts import Excerpt, proven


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
