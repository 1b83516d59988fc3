"""An embedding model in a cluster."""

import asyncio

import pytest

from tenure.engine.cluster import roster
from tests.gateway.test_embeddings import of_tokens, vectors
from tests.support.bodies import receipt_of
from tests.support.rig import encoder_runtime
from tests.support.system import eventually


async def test_prefill_workers_alone_serve_it_and_one_that_is_lost_changes_no_bit(cluster):
    cluster.settings = cluster.settings.model_copy(update={"recheck_share": 1, "max_requests": 64})
    names = [await cluster.add("prefill", runtime=encoder_runtime(16, 16, 64)) for _ in range(2)]
    gateway = await cluster.gateway()
    await eventually(lambda: gateway.engine.obstacle() is None)
    with pytest.raises(roster.RosterError, match="needs no decode worker"):
        cluster.change(roster.add, "decode")

    first = await gateway.embed([[5, 6, 7]], add_special_tokens=False)
    await eventually(lambda: gateway.service.metrics.recheck_results["matched"])
    assert (await receipt_of(gateway, first.request_id))["verdict"] == "clean"

    inputs = [[number, *range(number % 60)] for number in range(100)]
    reply = asyncio.create_task(gateway.embed(inputs, add_special_tokens=False))
    await eventually(lambda: all(peer.tokens for peer in gateway.engine.router.peers.values()))
    await cluster.kill(names[0])
    assert vectors(await reply) == of_tokens(*inputs)
    assert gateway.service.metrics.restarts.total()
