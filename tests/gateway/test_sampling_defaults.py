"""A checkpoint's sampling defaults apply where a request is silent, and its responses still reproduce."""

import json
import shutil

import msgspec
import pytest

from tenure.engine.audit.receipts.bindings import Binding, SamplingDefaults
from tenure.engine.models.files import ModelFiles
from tenure.gateway.watchdog.canaries import Canaries
from tenure.ops.loading.models import load
from tenure.ops.loading.sampling_defaults import read_sampling_defaults
from tenure.ops.reproduce.rerun import fresh_server, settings_for
from tenure.ops.settings import Settings
from tests.support.bodies import receipt_of, served
from tests.support.reproducing import claim_of, edited, kinds
from tests.support.servers import HELLO

OWN = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
SILENT = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
}


@pytest.mark.parametrize(
    ("given", "meant", "warns"),
    [
        (OWN | {"do_sample": False, "max_new_tokens": 5}, OWN, False),
        ({"temperature": None, "top_k": -1}, {}, False),
        ({"temperature": 0, "top_k": 20.0, "top_p": "0.9"}, {"temperature": 0, "top_k": 20, "top_p": 0.9}, False),
        ({"top_k": 10**30}, {}, False),
        ({"top_k": True, "min_p": 0.1}, {"min_p": 0.1}, True),
        ({"temperature": float("nan"), "top_p": 95, "top_k": 0.5, "min_p": [0.1], "repetition_penalty": 0}, {}, True),
        ({"temperature": 10**400, "top_p": "0,9"}, {}, True),
    ],
)
def test_odd_values_are_read_rightly_or_left_out_with_a_warning(tmp_path, caplog, given, meant, warns):
    (tmp_path / "generation_config.json").write_text(json.dumps(given))
    files = ModelFiles("made up", tmp_path)
    assert msgspec.structs.asdict(read_sampling_defaults(Settings(), files)) == NEUTRAL | meant
    assert ("is ignored" in caplog.text) == warns
    assert read_sampling_defaults(Settings(generation_config="off"), files) == SamplingDefaults(**NEUTRAL)


def test_a_binding_of_an_earlier_format_has_no_defaults():
    stored = msgspec.msgpack.encode(["/v1/completions", "f", 1, b"", b"", None, None, [], b"", b"", []])
    assert msgspec.msgpack.decode(stored, type=Binding).sampling_defaults == SamplingDefaults(**NEUTRAL)


async def test_defaults_fill_what_is_left_out_and_responses_outlive_a_change(serve, tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(OWN))
    server = await serve(model=str(folder), speculate="off")
    model, used = server.service.models.find(), []
    submit = model.engine.submit

    def noting(submissions, *more):
        used.append({name: getattr(submissions[0].sampling, name) for name in OWN})
        return submit(submissions, *more)

    monkeypatch.setattr(model.engine, "submit", noting)
    responses = []
    for route, body in SILENT.items():
        for fields in ({}, dict.fromkeys(OWN), NEUTRAL, {"temperature": 0, "repeat_penalty": 2}):
            responses.append(await served(server, route, body | fields))
        assert used[-4:] == [OWN, OWN, NEUTRAL, OWN | {"temperature": 0, "repetition_penalty": 2}]
    echoed = [(one.events[0]["temperature"], one.events[0]["top_p"]) for one in responses[-4:]]
    assert echoed == [(0.6, 0.9), (0.6, 0.9), (1, 1), (0, 0.9)]
    await Canaries(server.service, model).round()
    assert used[-1] == NEUTRAL | {"temperature": 0}

    (folder / "generation_config.json").write_text(json.dumps({"temperature": 2, "repetition_penalty": 5}))
    await server.settle()
    silent = responses[::4]
    receipts = [await receipt_of(server, one.id) for one in silent]
    claims = [*map(claim_of, receipts, silent), claim_of(edited(receipts[-1], sampling_defaults={}), silent[-1])]
    settings = settings_for(max(claims, key=lambda claim: claim.longest_sequence), Settings(model=str(folder)))
    async with fresh_server(settings, load(settings)) as fresh:
        assert kinds([await fresh.rerun(claim) for claim in claims]) == ["identical"] * len(silent) + ["differs"]
