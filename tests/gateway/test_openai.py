"""The wire protocol, on a model that says what it is told to."""

import asyncio
import gzip
import json
import threading

import openai
import pytest

from tests.support.servers import HELLO

TEXT = "Grüße 😀 from the server. The END is near."


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}


def chained(links, nesting=0):
    definitions = {str(links): {"type": "integer"}}
    for n in range(links):
        definitions[str(n)] = {"$ref": f"#/$defs/{n + 1}"}
        for _ in range(nesting):
            definitions[str(n)] = {"items": definitions[str(n)]}
    return {"$defs": definitions, "$ref": "#/$defs/0"}


def joined(reply):
    choices = [choice for frame in reply.frames[:-1] for choice in frame["choices"]]
    return "".join(choice["delta"]["content"] for choice in choices), choices[-1]["finish_reason"]


async def test_the_sdk_reads_every_reply_strictly(server):
    tokens = len(server.says(TEXT).tokens) + 1
    async with server.sdk() as sdk:
        [model] = (await sdk.models.list()).data
        assert (await sdk.models.retrieve(model.id)).max_model_len == 1024

        raw = await sdk.chat.completions.with_raw_response.create(model=model.id, messages=HELLO, logprobs=True)
        chat = raw.parse()
        assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == (TEXT, "stop")
        assert chat.id == raw.headers["x-request-id"]
        assert chat.usage.completion_tokens == tokens == chat.usage.total_tokens - chat.usage.prompt_tokens
        assert bytes(byte for entry in chat.choices[0].logprobs.content[:-1] for byte in entry.bytes).decode() == TEXT

        async with sdk.chat.completions.stream(
            model=model.id, messages=HELLO, stream_options={"include_usage": True}
        ) as stream:
            streamed = await stream.get_final_completion()
        assert (streamed.choices[0].message.content, streamed.usage.total_tokens) == (TEXT, chat.usage.total_tokens)

        completion = await sdk.completions.create(model=model.id, prompt=[5, 6, 7], max_tokens=99, logprobs=0)
        assert (completion.choices[0].text, completion.usage.prompt_tokens) == (TEXT, 3)
        logprobs = completion.choices[0].logprobs
        assert logprobs.text_offset[logprobs.tokens.index(" server")] == TEXT.index(" server")

        with pytest.raises(openai.NotFoundError, match="not served here") as refusal:
            await sdk.completions.create(model="gpt-4", prompt="Hi")
        assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("options", "text", "finish"),
    [
        ({}, TEXT, "stop"),
        ({"stop": "erver. Th"}, "Grüße 😀 from the s", "stop"),
        ({"stop": ["nowhere", "", "😀"]}, "Grüße ", "stop"),
        ({"stop": "near. Or not"}, TEXT, "stop"),
        ({"max_tokens": 1}, "Gr", "length"),
        ({"max_tokens": None, "max_completion_tokens": 1}, "Gr", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"ignore_eos": True}, TEXT, "length"),
    ],
)
async def test_streamed_and_whole_replies_say_the_same(server, options, text, finish):
    server.says(TEXT)
    [choice] = (await server.chat(**options)).json["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, finish)

    stream = await server.chat(stream=True, **options)
    assert joined(stream) == (text, finish)
    assert stream.frames[-1] == "[DONE]"
    assert not any("usage" in frame for frame in stream.frames[:-1])


async def test_completions_stream_text_and_stop_at_sixteen_tokens_by_default(server):
    server.says(" a" * 30)
    *chunks, usage, _ = (await server.complete(stream=True, stream_options={"include_usage": True})).frames
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " a" * 16
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 16)


async def test_bodies_as_real_clients_write_them_are_read_alike(server):
    plain = {"messages": [{"role": "system", "content": "a\nb"}, {"role": "user", "content": "é"}], "max_tokens": 5}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    dressed = plain | {"messages": [{"role": "developer", "content": parts, "name": None}, plain["messages"][1]]}
    dressed |= dict.fromkeys(["temperature", "stop", "seed", "n", "tools", "stream", "stream_options", "logprobs"])
    dressed |= {"user": 7, "metadata": {}, "store": False, "presence_penalty": 0.0, "top_k": -1, "not_yet_invented": 1}
    text = json.dumps(plain, ensure_ascii=False)

    replies = [
        await server.call("POST", "/v1/chat/completions", data=data, headers=headers)
        for data, headers in [
            (text.encode(), {"content-type": "application/x-www-form-urlencoded"}),
            (text.encode("utf-8-sig"), {}),
            (text.encode("utf-16"), {}),
            (gzip.compress(text.encode()), {"content-encoding": "gzip"}),
            (json.dumps(dressed), {}),
        ]
    ]
    assert [reply.status for reply in replies] == [200] * 5
    assert len({reply.json["choices"][0]["message"]["content"] for reply in replies}) == 1


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("completions", b"", "not valid JSON"),
        ("completions", b'{"prompt": "a",}', "trailing comma"),
        ("completions", b'{"prompt": "\xff"}', "UTF-8"),
        ("completions", b'{"prompt": "\\ud800"}', "not valid JSON"),
        ("completions", b"[" * 5000, "limit of 200"),
        ("completions", b"[]", "JSON object"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        ("completions", {}, "prompt: Field required"),
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": [1.5]}, "list of token ids"),
        ("completions", {"prompt": [1, 10**30]}, "Token 1 of the prompt"),
        ("completions", {"prompt": "a", "top_p": 1.1}, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": -3}, "max_tokens"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "a", "suffix": "b"}, "`suffix` is not supported"),
        ("completions", {"prompt": "a", "n": 129}, "128"),
        ("completions", {"prompt": ["a"] * 300, "n": 2}, "limit of 512"),
        ("completions", {"prompt": ["a", ""]}, "empty"),
        ("completions", {"prompt": "a", "stop": ["a"] * 65}, "at most 64"),
        ("completions", {"prompt": "a", "logit_bias": {"49152": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("chat/completions", {"messages": HELLO * 10_001}, "at most 10000"),
        ("chat/completions", {"messages": HELLO, "tools": [{"name": "f"}] * 513}, "at most 512"),
        (
            "chat/completions",
            {"messages": HELLO, "tools": [{"type": "telepathy"}]},
            "tools[0]: tools of type 'telepathy'",
        ),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, "`tools` lacks"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": schema({"$ref": "#/nowhere"})},
            "cannot be enforced",
        ),
        ("chat/completions", {"messages": HELLO, "response_format": schema({"uniqueItems": True})}, "uniqueItems"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": schema({"const": "x" * 300_000})},
            "limit of 256000",
        ),
        ("chat/completions", {"messages": HELLO, "response_format": schema(chained(900))}, "limit of 4000"),
        ("chat/completions", {"messages": HELLO, "response_format": schema(chained(3000))}, "limit of 1000"),
        ("chat/completions", {"messages": HELLO, "guided_choice": ["a"]}, "`guided_choice` is not supported"),
        (
            "chat/completions",
            {"messages": HELLO, "tools": [{"name": "f", "parameters": {"type": "string"}}], "tool_choice": "required"},
            "`object`",
        ),
        ("chat/completions", {"messages": [{"role": "user", "content": "a " * 10**6}]}, "at least"),
        ("completions", {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 5}, "limit of 500000"),
        ("responses", b'{"input": "a", "tools": [{"name": "f", "parameters": {"maximum": 1e999}}]}', "parameters"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "stores no content"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "needs `content`"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_a_400_that_names_the_cause(server, route, body, named):
    reply = await server.call("POST", f"/v1/{route}", data=body if isinstance(body, bytes) else json.dumps(body))
    assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")
    assert named in reply.error["message"]
    await server.settle()
    assert server.outcome(reply.request_id)[:2] == ("rejected", reply.error["code"])


async def test_the_routers_own_errors_have_the_same_shape(server):
    replies = [
        await server.call("GET", "/v1/nothing"),
        await server.call("GET", "/v1/completions"),
        await server.call(
            "POST", "/v1/completions", data=gzip.compress(b" " * 10**7), headers={"content-encoding": "gzip"}
        ),
        await server.call("POST", "/v1/completions", data=b"not gzip", headers={"content-encoding": "gzip"}),
    ]
    expected = [(404, "not_found"), (405, "method_not_allowed"), (413, "request_too_large"), (400, "invalid_body")]
    assert [(reply.status, reply.error["code"]) for reply in replies] == expected


async def test_a_list_of_prompts_gets_n_choices_each_in_order_and_each_prompt_is_computed_and_counted_once(server):
    prompts = [[5] * 40, [6] * 70]
    alone = [(await server.complete(prompt, cache_salt="alone")).json["choices"][0]["text"] for prompt in prompts]
    reply = await server.complete(prompts, n=3)
    assert [(choice["index"], choice["text"]) for choice in reply.json["choices"]] == [
        (i, alone[i // 3]) for i in range(6)
    ]
    assert list(reply.json["usage"].values()) == [110, 96, 206, {"cached_tokens": 0}, {"reasoning_tokens": 0}]

    texts = [""] * 6
    for chunk in (await server.complete(prompts, n=3, stream=True)).frames[:-1]:
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [alone[i // 3] for i in range(6)]

    await server.settle()
    shared = "SELECT sequence, sum(slot_count) FROM page_events WHERE request_id = :id AND kind = 'share' GROUP BY 1"
    assert server.sql(shared, id=reply.request_id) == [(1, 32), (2, 32), (4, 64), (5, 64)]
    assert (await server.call("GET", f"/v1/receipts/{reply.request_id}")).json["verdict"] == "clean"


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n{}content-length: 9\r\n\r\n["]
)
async def test_a_half_open_or_very_slow_connection_is_closed(serve, sent):
    server = await serve(client_timeout_seconds=0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
    writer.write(sent.replace(b"{}", f"x-api-key: {server.key}\r\n".encode()))
    assert (await reader.readline())[:12] == (b"HTTP/1.1 408" if sent.endswith(b"[") else b"")
    writer.close()


@pytest.mark.parametrize(
    ("definition", "statuses"),
    [
        (chained(790), {200}),
        (chained(30, nesting=115), {200, 400}),
        ({"type": "object", "required": ["b"], "anyOf": [{"properties": {"a": {"type": "integer"}}}]}, {200}),
        ({"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(1000)}}, {200}),
        ({"anyOf": [{"properties": {f"p{m}_{n}": {"type": "integer"} for n in range(50)}} for m in range(40)]}, {400}),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, {400}),
    ],
    ids=["long", "deep", "in parts", "widest", "too wide", "endless"],
)
async def test_a_schema_at_the_limits_is_enforced_or_refused_and_never_a_server_error(
    serve, tiny_model, definition, statuses
):
    server = await serve(model=str(tiny_model))
    reply = await server.chat(response_format=schema(definition), seed=0)
    assert reply.status in statuses, reply.text
    assert reply.status == 200 or reply.error["code"] == "unsupported_schema"


async def test_a_tenants_slow_work_holds_up_only_its_own(server):
    other, release = server.tenant("other"), threading.Event()
    backlog = [asyncio.create_task(server.service.budgets.of("acme").run(release.wait)) for _ in range(50)]
    try:
        assert (await server.complete("a " * 600, key=other)).status == 200
    finally:
        release.set()
    await asyncio.gather(*backlog)
