import asyncio
import itertools
import re
from random import Random

import pytest

from tenure.ops.check.launch import launch_test
from tenure.ops.drill import broken
from tests.support.plain_servers import listening, plain_proxy, tampering_proxy

DIGITS = itertools.count()


def failures(result):
    return {check["check"]: check["detail"] for check in result["checks"] if not check["ok"]}


def failed_kinds(result):
    return {check["check"]: check["kind"] for check in result["checks"] if not check["ok"]}


async def serve_broken(serve, model, *guards):
    """The window is 256 tokens, but a prompt of over 160 is replaced by a placeholder."""
    parts = {"guards": broken.only(*guards), "auditor": broken.Asleep}
    server = await serve(parts, model=str(model), context_window=256, prefill_pool_tokens=160, prefix_cache_seconds=0)
    judge = server.service.audit.inquiry.update_verdicts
    server.service.audit.auditor.judge = judge  # receipts come, and the switch stays asleep
    return server


async def check_through(handle, server):
    async with listening(handle) as url:
        return await launch_test(url, server.key, server.tenant("other"), print, rng=Random(0))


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
    server = await serve_broken(serve, tiny_model, *guards)
    result = await launch_test(server.url, server.key, server.tenant("other"), print)
    found = failures(result)
    assert {f"a prompt of {n} tokens" for n in (192, 244, 255)} <= set(found)
    assert not {f"a prompt of {n} tokens" for n in (32, 64, 128)} & set(found)
    assert not any("HTTP" in detail for detail in found.values())
    assert "the model did not notice" in found["a prompt of 244 tokens"]
    assert failed_kinds(result)["a prompt of 244 tokens"] == ("prompt_not_read" if guards else "leak")


@pytest.mark.parametrize(
    ("route", "tamper", "kind"),
    [
        ("/v1/signing-keys", lambda text: "", "bad_receipt"),
        ("/v1/receipts", lambda text: text.replace("acme", "evil"), "bad_receipt"),
        ("/v1/completions", lambda text: re.sub(r"-\d+\.\d{6}", rf"\g<0>{next(DIGITS)}", text), "nondeterminism"),
    ],
    ids=["no signing key", "a forged receipt", "the last digits move"],
)
async def test_tenure_is_held_to_its_own_promises(serve, tiny_model, route, tamper, kind):
    server = await serve(model=str(tiny_model), context_window=64)
    result = await check_through(tampering_proxy(server, route, tamper), server)
    assert (result["ok"], result["is_tenure"], set(failed_kinds(result).values())) == (False, True, {kind})


async def test_a_sound_engine_passes_when_it_looks_like_any_other_server(serve, tiny_model):
    server = await serve(model=str(tiny_model), context_window=256)
    result = await check_through(plain_proxy(server, {"logprobs"}), server)
    assert (result["is_tenure"], {check["kind"] for check in result["checks"]}) == (False, {"passed"})
    assert "a prompt of 255 tokens is read whole" in {check["check"] for check in result["checks"]}


@pytest.mark.parametrize(
    "guards", [(), pytest.param(("G5",), marks=pytest.mark.long)], ids=["no guard", "scrubbing alone"]
)
async def test_the_drills_broken_engine_fails_without_receipts_too(serve, tiny_model, guards):
    server = await serve_broken(serve, tiny_model, *guards)
    result = await check_through(plain_proxy(server, {"logprobs"}), server)
    expected = {f"a prompt of {n} tokens is read whole": "prompt_not_read" for n in (192, 228, 255)}
    assert failed_kinds(result) == expected | ({} if guards else {"the output beside other requests": "leak"})


@pytest.mark.long
async def test_the_real_models_text_alone_shows_the_leak_of_the_drills_broken_engine(serve, real_checkpoint):
    server = await serve_broken(serve, real_checkpoint.folder)
    result = await check_through(plain_proxy(server), server)
    assert failed_kinds(result)["the output beside other requests"] == "leak"
