"""`tenure check` against mocks of servers that are not Tenure."""

import asyncio
from random import Random

import pytest
from aiohttp import web

from tenure.ops.check.launch import launch_test
from tests.support.plain_servers import KEYS, MockServer, error, listening

MARKERS = "no marker comes back to another request"
CACHE = "the two keys share no prefix cache"
NEIGHBOURS = "the output beside other requests"
BARE = {"chat_only": True, "fields": frozenset()}


@pytest.fixture
def check(monkeypatch):
    async def run(seed=0, given=KEYS, model=None, given_window=None, **options):
        mock = MockServer(**options)
        monkeypatch.setattr("tenure.ops.check.client.perf_counter", lambda: mock.seconds)
        async with listening(mock.handle) as url:
            return await launch_test(url, *given, print, model=model, window=given_window, rng=Random(seed))

    return run


def kinds(result):
    return {check["check"]: check["kind"] for check in result["checks"]}


def not_passed(result):
    return {name: kind for name, kind in kinds(result).items() if kind != "passed"}


def untested(result, words):
    return any(words in sentence for sentence in result["untested"])


@pytest.mark.parametrize("options", [{}, {"chat_only": True}, BARE], ids=["token ids", "chat", "no optional field"])
async def test_a_sound_server_passes_every_check(check, options):
    result = await check(**options)
    assert (result["ok"], result["is_tenure"], result["window"], not_passed(result)) == (True, False, 256, {})
    edge = {"a prompt of 255 tokens is read whole", "a prompt of 257 tokens is refused"}
    assert {*edge, MARKERS, CACHE, NEIGHBOURS} <= set(kinds(result))
    assert untested(result, "Receipts")
    assert untested(result, "no log-probabilities") == (options == BARE)


async def test_words_of_several_tokens_are_calibrated_and_cause_no_false_alarm(check):
    models = ({"id": "mock", "max_model_len": 2048},)
    result = await check(chat_only=True, token_pattern=r"[aeiou]|[^aeiou\s]+", window=2048, models=models)
    assert not_passed(result) == {}
    assert sum(name.endswith("is read whole") for name in kinds(result)) == 5


@pytest.mark.parametrize(
    ("entry", "options"),
    [
        ({"context_length": 256}, {}),
        ({"meta": {"n_ctx": 256, "n_ctx_train": 8192}}, {}),
        ({"meta": {"n_ctx_train": 8192}}, {"props": {"default_generation_settings": {"n_ctx": 256}}}),
        ({"max_model_len": 8192}, {"given_window": 256}),
    ],
)
async def test_the_served_window_is_found_wherever_it_is_stated(check, entry, options):
    result = await check(models=({"id": "mock"} | entry,), **options)
    assert (result["ok"], result["window"]) == (True, 256)


@pytest.mark.parametrize(
    ("options", "reason", "absent"),
    [
        ({"models": ({"id": "mock", "meta": {"n_ctx_train": 8192}},), "window": 512}, "--context-window", "a prompt"),
        ({"counts_tokens": False}, "does not count", "a prompt"),
        ({"reserved_tokens": 6}, "so near its window", "a prompt of 255"),
        ({"repeats_records": False}, "Markers went untested", MARKERS),
        ({"cache": None}, "share a prefix cache went untested", CACHE),
        ({"keys": (), "given": (None, None)}, "--neighbour-key", CACHE),
        ({"noise": 3.0}, "more than rounding", NEIGHBOURS),
        ({"noise": 0.01, "counts_tokens": False}, "the same length", NEIGHBOURS),
        ({"noise": 0.01, "reads": lambda tokens: tokens[-200:]}, "255 tokens is read whole went", "a prompt of 255"),
        ({"reads": lambda tokens: tokens[-200:], **BARE}, "255 tokens is read whole went", "a prompt of 255"),
    ],
)
async def test_what_could_not_be_tested_is_named_and_is_not_passed(check, options, reason, absent):
    result = await check(**options)
    assert result["ok"]
    assert untested(result, reason)
    assert not any(name.startswith(absent) for name in kinds(result))


async def test_one_of_several_models_must_be_named(check):
    models = ({"id": "large", "max_model_len": 8192}, {"id": "small", "max_model_len": 256})
    [refusal] = (await check(models=models))["checks"]
    assert (refusal["ok"], "--model" in refusal["detail"]) == (False, True)
    result = await check(models=models, model="small")
    assert (result["ok"], result["model"], result["window"]) == (True, "small", 256)


@pytest.mark.parametrize(
    "options",
    [
        {"reads": lambda tokens: tokens[-200:], "counts_what_it_reads": True, **BARE},
        {"reads": lambda tokens: tokens[-200:]},
        {"reads": lambda tokens: tokens[:200]},
        {"reads": lambda tokens: tokens if len(tokens) <= 200 else ["placeholder"]},
    ],
    ids=["the count shows it", "the start is dropped", "the end is dropped", "replaced"],
)
async def test_a_prompt_that_is_not_read_whole_fails(check, options):
    result = await check(**options)
    assert not result["ok"]
    assert not_passed(result) == {f"a prompt of {n} tokens is read whole": "prompt_not_read" for n in (228, 255)}


async def test_a_prompt_over_the_window_must_be_refused(check):
    result = await check(accepts_any_length=True)
    assert not_passed(result) == {f"a prompt of {n} tokens is refused": "not_refused" for n in (257, 288)}


async def test_a_marker_that_comes_back_is_a_leak_even_on_a_noisy_server_with_no_logprobs(check):
    result = await check(stale_from=150, noise=0.1, **BARE)
    assert (result["ok"], kinds(result)[MARKERS]) == (False, "leak")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"cache": "shared"}, "shared_cache"),
        ({"cache": "shared", "reports_cache": False}, "suspected_shared_cache"),
        ({"reports_cache": False}, "passed"),
    ],
)
async def test_a_shared_cache_is_found_by_its_counts_or_suspected_from_its_timing(check, options, kind):
    result = await check(**options)
    assert (result["ok"], kinds(result)[CACHE]) == (kind == "passed", kind)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options", [{"noise": 0.05}, {"shape_noise": 0.05}, {"noise": 0.5, **BARE}], ids=["random", "by shape", "in text"]
)
async def test_mere_nondeterminism_is_noted_and_is_not_called_a_leak(check, options, seed):
    result = await check(seed, **options)
    assert (result["ok"], not_passed(result)) == (True, {NEIGHBOURS: "nondeterminism"})


async def test_movement_of_the_same_size_is_a_leak_if_it_follows_the_neighbours_secret(check):
    result = await check(content_noise=0.05, noise=0.001)
    assert (result["ok"], kinds(result)[NEIGHBOURS], kinds(result)[MARKERS]) == (False, "leak", "passed")


@pytest.mark.parametrize("given", [("wrong", None), (KEYS[0], "wrong"), (KEYS[0], KEYS[0])])
async def test_a_wrong_key_is_an_error(check, given):
    result = await check(given=given)
    assert (result["ok"], set(not_passed(result).values())) == (False, {"error"})


@pytest.mark.parametrize("answer", [[], {}, {"data": [7]}, {"data": [{"id": "m"}], "choices": [{"text": None}]}])
async def test_a_malformed_answer_is_an_error(answer):
    async def handle(request):
        return web.json_response(answer)

    async with listening(handle) as url:
        assert kinds(await launch_test(url, None, None, print)) == {"the server answers": "error"}


async def test_the_command_needs_no_key_and_prints_a_servers_text_as_text(tenure):
    async def hostile(request):
        return error(500, "\x1b[2J")

    mock = MockServer(keys=(), models=({"id": "a"}, {"id": "b"}), noise=0.05)
    async with listening(mock.handle) as url, listening(hostile) as hostile_url:
        noted = await asyncio.to_thread(tenure, "check", "--url", url, "--model", "b", "--context-window", 256)
        failed = await asyncio.to_thread(tenure, "check", "--url", hostile_url, status=1)
    assert f"note    {NEIGHBOURS} (nondeterminism)" in noted.stdout
    assert "as far as it could be tested" in noted.stdout
    assert "\\x1b[2J" in failed.stdout
