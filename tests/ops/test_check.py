import asyncio

import pytest

from tenure.ops.check import launch_test
from tenure.ops.drill import broken


def failures(result):
    return {check["check"]: check["detail"] for check in result["checks"] if not check["ok"]}


async def test_a_sound_server_passes_and_the_result_says_what_went_untested(serve, tiny_model, tenure):
    server = await serve(model=str(tiny_model), prefill_pool_tokens=256)
    flags = ["check", "--url", f"{server.url}/v1/", "--api-key", server.key]
    alone = await asyncio.to_thread(tenure, *flags)
    assert "a prompt of 255 tokens" in alone.stdout
    assert "Isolation between tenants went untested" in alone.stdout

    result = await asyncio.to_thread(tenure.json, *flags, "--neighbour-key", server.tenant("other"))
    assert (result["ok"], result["window"], result["untested"]) == (True, 256, [])
    assert "same tenant" in (await asyncio.to_thread(tenure, *flags, "--neighbour-key", server.key, status=1)).stdout
    assert "HTTP 401" in (await asyncio.to_thread(tenure, *flags[:-1], "wrong", status=1)).stdout


@pytest.mark.parametrize("guards", [(), ("G5",)], ids=["no guard", "scrubbing alone"])
async def test_the_drills_broken_engine_fails_on_its_output_though_every_status_is_200(serve, tiny_model, guards):
    parts = {"guards": broken.only(*guards), "auditor": broken.Asleep}
    server = await serve(
        parts, model=str(tiny_model), context_window=256, prefill_pool_tokens=160, prefix_cache_seconds=0
    )
    judge = server.service.inquiry.update_verdicts
    server.service.auditor.judge = judge  # receipts come, and the switch stays asleep

    found = failures(await launch_test(server.url, server.key, server.tenant("other"), print))
    assert {f"a prompt of {n} tokens" for n in (192, 244, 255)} <= set(found)
    assert not {f"a prompt of {n} tokens" for n in (32, 64, 128)} & set(found)
    assert not any("HTTP" in detail for detail in found.values())
