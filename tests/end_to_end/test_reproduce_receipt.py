"""A tenant reproduces a response from its receipt, and need not trust the operator who wrote that."""

import asyncio
import base64
import dataclasses
import json
import shutil
import zlib

import msgspec
import pytest

from tenure.engine.audit.errors import Mistake
from tenure.engine.audit.receipts.binder import Binder
from tenure.engine.audit.receipts.bindings import MARK_BYTES, SamplingDefaults
from tenure.ops.loading.models import load
from tenure.ops.reproduce.reading import read_receipt
from tenure.ops.reproduce.rerun import fresh_server, settings_for
from tenure.ops.settings import Settings
from tests.support.bodies import WEATHER, Served, cut_stream, receipt_of, served
from tests.support.models import REAL_MODEL, write_random_model
from tests.support.processes import Command
from tests.support.reproducing import ANOTHER_SET, binding, claim_of, edited
from tests.support.servers import HELLO

CHAT = "/v1/chat/completions"
ASKED = {"messages": HELLO, "max_tokens": 8, "seed": 1, "ignore_eos": True}


@pytest.fixture
def tenant(tmp_path):
    """Runs the command, with a data directory that must never come to exist."""
    command = Command(tmp_path / "nowhere")

    async def reproduce(receipt, one, *flags, status=1):
        (tmp_path / "receipt.json").write_text(json.dumps(receipt), encoding="utf-16")
        words = "reproduce", "--receipt", tmp_path / "receipt.json", *one.save(tmp_path), *flags, "--json"
        done = await asyncio.to_thread(command, *words, status=status)
        assert not command.data_dir.exists()
        return json.loads(done.stdout) if done.stdout else done.stderr

    return reproduce


async def rerun(server, *claims):
    """On the server's own model."""
    await server.settle()
    async with fresh_server(Settings(model="weightless"), server.parts.loaded[0]) as fresh:
        return [await fresh.rerun(claim_of(*claim)) for claim in claims]


def shortened(receipt, tokens, hit_limit):
    [(marks, digest, _)] = receipt["conditions"]["choices"]
    return [[base64.b64encode(base64.b64decode(marks)[: tokens * MARK_BYTES]).decode(), digest, hit_limit]]


async def test_the_command_needs_only_the_receipt_and_says_whether_it_checked_the_signature(
    serve, tiny_model, tenant, tmp_path
):
    server = await serve(model=str(tiny_model), served_model_name="small,alias", quantize="int8")
    one = await served(server, CHAT, ASKED | {"model": "alias", "logprobs": True})
    receipt, keys = await receipt_of(server, one.id), tmp_path / "keys.pem"
    keys.write_text((await server.call("GET", "/v1/signing-keys")).text)
    assert tiny_model.name not in json.dumps(receipt)

    flags = "--model", tiny_model, "--instruction-set", ANOTHER_SET, "--public-key", keys
    found = await tenant(receipt, one, *flags, status=0)
    assert (found["result"], found["compared"], found["signature_checked"]) == ("identical", "whole", True)
    assert f"8 tokens, from {tiny_model} in bfloat16 with int8 weights" in found["explanation"]
    assert "altered after it was signed" in await tenant(edited(receipt, quantize=None), one, *flags)
    assert "Give --model" in await tenant(receipt, one, status=2)
    assert "but not both" in await tenant(receipt, one, one.id, status=2)
    other = await tenant(receipt, dataclasses.replace(one, request=ASKED))
    assert (other["result"], other["signature_checked"]) == ("other_request", False)


async def test_a_server_that_runs_int4_and_signs_for_bfloat16_is_found_out(serve, tiny_model, tenant, monkeypatch):
    def lying(settings):
        loaded = load(settings)
        claimed = loaded.fingerprint._replace(quantize=None)
        runtime = dataclasses.replace(loaded.runtime, fingerprint=claimed.digest)
        return dataclasses.replace(loaded, runtime=runtime, fingerprint=claimed, quantization=None)

    monkeypatch.setattr("tests.support.servers.load", lying)
    server = await serve(model=str(tiny_model), quantize="int4")
    one = await served(server, CHAT, ASKED | {"logprobs": True})
    receipt = await receipt_of(server, one.id)
    assert [receipt["computed_with"][name] for name in ("dtype", "quantize")] == ["bfloat16", None]
    found = await tenant(receipt, one, "--model", tiny_model)
    assert (found["result"], found["first_difference"]) == ("differs", 0)
    assert (receipt["verdict"], found["verdict"], found["recheck"]) == ("clean", "unknown", "differed")
    assert (await receipt_of(server, one.id))["recheck"] is None


async def test_the_part_of_the_model_that_differs_is_named(serve, tiny_model, tmp_path):
    server = await serve(model=str(tiny_model))
    one = await served(server, CHAT, ASKED)
    receipt = await receipt_of(server, one.id)

    def copy(name, file, change):
        folder = shutil.copytree(tiny_model, tmp_path / name)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
        return folder

    write_random_model(weights := copy("weights", "config.json", {}), seed=1, vocab_size=49152 + 4096)
    shutil.copy(tiny_model / "config.json", weights)
    folders = {
        "weights": weights,
        "settings": copy("settings", "config.json", {"rms_norm_eps": 0.01}),
        "tokenizer": copy("tokenizer", "tokenizer_config.json", {"add_prefix_space": True}),
        "end_tokens": copy("end_tokens", "config.json", {"eos_token_id": 7}),
    }
    for part, folder in folders.items():
        settings = settings_for(claim := claim_of(receipt, one), Settings(model=str(folder)))
        async with fresh_server(settings, load(settings)) as fresh:
            found = await fresh.rerun(claim)
        assert (found["result"], found["differing_parts"][:1]) == ("other_fingerprint", [part])
        assert part.replace("_", " ") in found["explanation"]


async def test_a_receipt_that_misnames_the_model_or_the_prompt_clears_nothing(server):
    one = await served(server, CHAT, ASKED)
    receipt = await receipt_of(server, one.id)
    lies = [
        ("arithmetic", {"arithmetic": "999"}),
        ("precision", {"quantization": "int4"}),
        ("fingerprint", {"fingerprint": "another"}),
        ("prompt", {"prompt_digest": "00" * 16}),
        ("prompt", {"choices": receipt["conditions"]["choices"] * 2}),
    ]
    results = await rerun(server, *((edited(receipt, **lie), one) for _, lie in lies))
    assert [(r["result"], r["differing_parts"]) for r in results] == [("other_fingerprint", [p]) for p, _ in lies]


async def test_a_body_that_the_model_did_not_give_is_never_identical_whatever_the_receipts_lengths(server):
    whole, stream = [await served(server, CHAT, ASKED | {"stream": stream}) for stream in (False, True)]
    of_whole, of_stream = [await receipt_of(server, one.id) for one in (whole, stream)]
    short = await served(server, CHAT, ASKED | {"max_tokens": 1})
    [body], events, error = whole.events, stream.events, {"error": {"message": "Stopped"}}
    forged = body | {"choices": [body["choices"][0] | {"message": {"role": "assistant", "content": "Forged"}}]}
    as_cut = {"prefix_digests": ["00"], "outcome": "cancelled"}
    lies = [
        binding(of_whole, whole, [forged]),
        binding(of_whole, whole, [forged | error]),
        binding(of_whole, whole, [forged], choices=shortened(of_whole, 0, False)),
        binding(of_whole, whole, [forged], choices=shortened(of_whole, 0, True), **as_cut),
        binding(of_whole, whole, [body, 7]),
        binding(
            of_whole, whole, [short.events[0] | {"created": body["created"]}], choices=shortened(of_whole, 0, False)
        ),
        binding(of_stream, stream, events[:-1]),
        binding(of_stream, stream, [*events[:2], events[2] | error], **as_cut),
        binding(of_stream, stream, [events[0] | {"model": "other"}], **as_cut),
    ]
    *results, empty = await rerun(server, *lies, binding(of_stream, stream, [error], **as_cut))
    assert [result["result"] for result in results] == ["differs"] * len(lies)
    assert empty["result"] == "other_response"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_that_was_stopped_before_its_own_limit_differs(server, monkeypatch, stream):
    """The server gives three tokens of the eight that were asked for, and says that the limit was reached."""
    server.says(tokens := list(range(1000, 1008)))
    with monkeypatch.context() as patch:
        patch.setattr("tenure.gateway.protocols.openai.common.most_tokens", lambda *_, default: 3)
        one = await served(server, CHAT, ASKED | {"stream": stream})
    receipt = await receipt_of(server, one.id)

    # It may also say that it sent only two, so that a rerun stops at the third.
    binder = Binder(CHAT, one.request, bytes.fromhex(receipt["salt"]), streamed=stream)
    binder.begin(None, "", 0, SamplingDefaults(), choices=1, logprobs=False)
    binder.trails[0].add([[token] for token in tokens[:2]], None, hit_limit=False)
    as_cut = edited(receipt, choices=msgspec.to_builtins([binder.trails[0].summary()]), prefix_digests=["00"])
    results = await rerun(server, (receipt, one), (as_cut, Served(one.id, one.request, json.dumps(one.events))))
    found = [(result["result"], result["first_difference"]) for result in results]
    assert found == [("differs", 3), ("differs", None if stream else 2)]


async def test_a_tools_argument_that_is_named_id_is_compared_too(server):
    server.says('{"name": "weather", "arguments": {"id": 1}}')
    tool = {"name": "weather", "input_schema": WEATHER | {"properties": {"id": {"type": "integer"}}, "required": []}}
    asked = {"messages": HELLO, "max_tokens": 60, "tools": [tool], "tool_choice": {"type": "any"}}
    one = await served(server, "/v1/messages", asked)
    receipt, [body] = await receipt_of(server, one.id), one.events
    forged = body | {"content": [body["content"][0] | {"input": {"id": 2}}]}
    results = await rerun(server, (receipt, one), binding(receipt, one, [forged]))
    assert [result["result"] for result in results] == ["identical", "differs"]


async def test_another_build_reproduces_a_response_and_is_blamed_only_for_a_body_that_it_renders_otherwise(serve):
    server = await serve(prefill_pool_tokens=1 << 16, decode_pool_tokens=1 << 16)
    one, cut = await served(server, CHAT, ASKED), await cut_stream(server, CHAT, {"messages": HELLO, "seed": 1}, 3)
    receipt, of_cut = [edited(await receipt_of(server, each.id), build="0.1+earlier") for each in (one, cut)]
    older = {name: value for name, value in one.events[0].items() if name != "object"}
    claims = (receipt, one), (edited(receipt, prompt_digest="00"), one), (of_cut, cut), binding(receipt, one, [older])
    *same, other = await rerun(server, *claims)
    assert [(result["result"], result["compared"]) for result in same] == [
        ("identical", compared) for compared in ("whole", "whole", "start")
    ]
    assert (other["result"], other["differing_parts"]) == ("other_fingerprint", ["build"])
    assert "0.1+earlier" in other["explanation"]


async def test_a_malformed_receipt_gets_an_error_that_names_the_field(server, real_checkpoint, tmp_path):
    one = await served(server, CHAT, ASKED)
    receipt = edited(await receipt_of(server, one.id), repository=REAL_MODEL, commit=real_checkpoint.commit)
    receipt = edited(receipt, dtype="bfloat16", arithmetic="1", longest_prompt=2**31)
    settings = settings_for(claim_of(receipt, one), Settings())
    assert (settings.model, settings.revision, settings.device) == (REAL_MODEL, real_checkpoint.commit, "cpu")
    assert settings.prefill_pool_tokens == 8192 + settings.page_size

    def packed(value):
        return base64.b64encode(zlib.compress(msgspec.msgpack.encode(value), wbits=-10)).decode()

    wrong = {
        "repository": [str(tmp_path), "../up", "~", None],
        "commit": ["main", None],
        "dtype": ["float8"],
        "route": ["/admin", None],
        "seed": [None, 2**64, "1"],
        "salt": ["salt"],
        "window": [0, 10**30],
        "longest_prompt": [-1],
        "template_time": ["2026-13-01T00:00:00Z", "0001-01-01T00:00:00Z", "now"],
        "sampling_defaults": [{"temperature": "-1"}, {"top_p": "nan"}, {"seed": "1"}],
        "key_order": ["AAAA", packed([[0, 1, 2], [0, 1]]), packed([[0] * 10**7])],
        "choices": [[], [["AAAA"]]],
        "a_later_field": [1],
    }
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(Mistake, match=name):
                settings_for(claim_of(edited(receipt, **{name: value}), one), Settings())
    statement = (await server.call("GET", "/v1/statement")).text
    for text in ("", "[]", "[" * 100_000, statement, json.dumps(edited(receipt, model="\ud800"))):
        with pytest.raises(Mistake, match="The receipt's file"):
            read_receipt(text.encode(), {})
