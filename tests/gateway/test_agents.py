"""The tools and the histories that agents send, on scripted output and through the SDKs' strict validation."""

import json

import pytest

from tests.support.servers import HELLO

MODEL = {"model": "weightless"}
LOOK_UP = {"type": "function", "name": "look_up", "parameters": {"type": "object", "properties": {}}}
CRM = {"type": "namespace", "name": "crm", "description": "Our customers.", "tools": [LOOK_UP]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK\nHUNK: /.+/"},
}
HOSTED = [{"type": "web_search"}, {"type": "mcp", "server_label": "docs"}, {"type": "tool_search"}]
CLIENTS_OWN = [{"type": kind} for kind in ("shell", "local_shell", "apply_patch")]
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def calling(*calls):
    return "".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
    )


@pytest.fixture
async def server(serve):
    server = await serve(prefill_pool_tokens=4096, decode_pool_tokens=4096)
    server.script = server.says("Done.")
    return server


def prompt_of(server):
    return b"".join(map(server.service.models.find().vocabulary.spelling, server.script.prompt)).decode()


def missing(server, *texts):
    return [text for text in texts if text not in prompt_of(server)]


async def test_each_tool_that_the_client_runs_is_offered_and_comes_back_as_its_own_item(server):
    operation = {"type": "create_file", "path": "a.txt", "diff": "+Heron"}
    calls = [("crm__look_up", {"id": 7}), ("patch", {"input": "*** Begin"}), ("shell", {"commands": ["ls -a"]})]
    calls += [("local_shell", {"command": ["pwd"]}), ("apply_patch", operation), ("tool_search", {"query": "mail"})]
    server.script, tools = server.says(calling(*calls)), [CRM, PATCH, *HOSTED, *CLIENTS_OWN, SEARCH]
    async with server.sdk() as sdk:
        whole = await sdk.responses.create(**MODEL, input="Hello", tools=tools)
        assert not missing(server, "Our customers.", "start: HUNK", "Finds tools.", *(name for name, _ in calls))
        assert missing(server, "web_search", "docs") == ["web_search", "docs"]
        events = [event async for event in await sdk.responses.create(**MODEL, input="Hello", tools=tools, stream=True)]
        assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == [
            "*** Begin"
        ]
        for function, custom, shell, local, patch, search in (whole.output, events[-1].response.output):
            assert (function.namespace, function.name, function.arguments) == ("crm", "look_up", '{"id": 7}')
            assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "*** Begin")
            assert (shell.action.commands, local.action.command) == (["ls -a"], ["pwd"])
            assert (patch.operation.to_dict(), search.arguments) == (operation, {"query": "mail"})

        outputs = [
            {"type": f"{call.type}_output", "call_id": call.call_id, "output": f"Result {n}"}
            for n, call in enumerate(whole.output[:5])
        ]
        outputs[2]["output"] = [{"stdout": "Result 2", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
        found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [LOOK_UP | {"name": "send_mail"}]}
        first, server.script = prompt_of(server), server.says(calling(("send_mail", {})))
        again = await sdk.responses.create(**MODEL, input=[*HELLO, *whole.output, *outputs, found], tools=tools)
    assert prompt_of(server).startswith(first)
    assert not missing(
        server, calling(calls[0]), calling(calls[1]), "ls -a", "+Heron", *(f"Result {n}" for n in range(5))
    )
    assert again.output[0].name == "send_mail"


async def test_chat_completions_take_custom_tools_and_allowed_tools(server):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "function", "function": {"name": "other"}}]
    server.script = server.says(calling(("patch", {"input": "Hunk"})))
    async with server.sdk() as sdk:
        message = (await sdk.chat.completions.create(**MODEL, messages=HELLO, tools=tools)).choices[0].message
        assert (message.tool_calls[0].custom.name, message.tool_calls[0].custom.input) == ("patch", "Hunk")
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
        barred = await sdk.chat.completions.create(
            **MODEL, messages=[*HELLO, message, *HELLO], tools=tools, tool_choice=choice
        )
    assert barred.choices[0].message.tool_calls is None
    assert not missing(server, calling(("patch", {"input": "Hunk"})))


async def test_a_forced_call_keeps_to_the_allowed_tools_and_to_a_custom_tools_pattern(serve, tiny_model):
    server = await serve(model=str(tiny_model))
    code = {"type": "custom", "name": "code", "format": {"type": "grammar", "syntax": "regex", "definition": "A7|A7"}}
    for choice, field, expected in [
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "look_up"}]},
            "namespace",
            "crm",
        ),
        ({"type": "custom", "name": "code"}, "input", "A7"),
    ]:
        body = {"input": "Hello", "tools": [code, CRM, *HOSTED], "tool_choice": choice, "max_output_tokens": 200}
        assert (await server.call("POST", "/v1/responses", json=body)).json["output"][0][field] == expected


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (
            "responses",
            {"tools": [LOOK_UP, *HOSTED], "tool_choice": {"type": "web_search"}},
            "web_search, which this server cannot run",
        ),
        ("responses", {"tools": HOSTED, "tool_choice": "required"}, "cannot run"),
        (
            "responses",
            {"tools": [LOOK_UP], "tool_choice": {"type": "function", "name": "x"}},
            "'x', which `tools` lacks",
        ),
        ("responses", {"tools": [{"type": "fucntion", "name": "x"}]}, "'fucntion'"),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, "Set `store` to false"),
        ("responses", {"input": [{"id": "msg_1"}]}, "Set `store` to false"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        (
            "messages",
            {
                "tools": [{"type": "web_search_20250305", "name": "search"}],
                "tool_choice": {"type": "tool", "name": "search"},
            },
            "search, which this server cannot run",
        ),
    ],
)
async def test_what_cannot_be_done_is_refused_with_the_reason(server, route, body, named):
    reply = await server.call("POST", f"/v1/{route}", json={"input": "Hello", "messages": HELLO} | body)
    assert (reply.status, named in reply.error["message"]) == (400, True), reply.text


async def test_an_image_a_sound_or_a_file_is_refused_with_its_type_and_place(server):
    def from_user(part):
        return {"role": "user", "content": [part]}

    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    for route, message, named in [
        ("v1/chat/completions", from_user({"type": "input_audio", "input_audio": {}}), "'input_audio'"),
        ("v1/chat/completions", from_user({"image_url": "data:,"}), "'image_url'"),
        ("v1/chat/completions", {"role": "system", "content": [{"type": "file", "file": {}}]}, "'file'"),
        ("v1/chat/completions", {"role": "assistant", "audio": {"id": "a"}}, "`audio`"),
        ("v1/chat/completions", HELLO[0] | {"images": ["AAAA"]}, "`images`"),
        ("tokenize", from_user({"type": "video_url"}), "'video_url'"),
        ("v1/responses", from_user({"type": "input_image", "image_url": "data:,"}), "'input_image'"),
        ("v1/messages", from_user(pdf), "'document'"),
        ("v1/messages/count_tokens", from_user(pdf | {"source": {"type": "content", "content": [IMAGE]}}), "'image'"),
    ]:
        field = "input" if route == "v1/responses" else "messages"
        reply = await server.call("POST", f"/{route}", json={field: [*HELLO, message]})
        said = reply.error["message"]
        assert (reply.status, said.startswith(f"{field}[1]"), named in said) == (400, True, True), said


async def test_no_text_in_a_responses_history_is_dropped(server):
    items = [
        *HELLO,
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        {
            "type": "web_search_call",
            "id": "ws_1",
            "status": "completed",
            "action": {"type": "search", "query": "Text 1"},
        },
        {"type": "mcp_call", "id": "1", "name": "f", "arguments": "{}", "server_label": "s", "output": "Text 2"},
        {"type": "mcp_list_tools", "id": "2", "server_label": "s", "tools": [{"name": "Text 3", "input_schema": {}}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"cut": "Text 4'},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Text 5"}]},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [{"type": "input_image"}, {"type": "input_text", "text": "Text 6"}],
        },
        {"type": "current_time_reminder", "id": "3", "current_time": "Text 7"},
        {"type": "additional_tools", "role": "developer", "tools": [LOOK_UP | {"description": "Text 8"}]},
    ]
    assert (await server.call("POST", "/v1/responses", json={"input": items})).status == 200
    assert not missing(server, "input_image was left out", *(f"Text {n}" for n in range(1, 9)))
    assert "gAAAA" not in prompt_of(server)


async def test_no_text_in_a_chat_history_is_dropped(server):
    calls = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": given}}
        for given in ("Text 1", '["Text 2"]')
    ]
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "refusal": "Text 3", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": {"result": "Text 4"}},
        {"role": "tool", "tool_call_id": "a", "content": None},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": "Text 5"}'}},
        {"role": "function", "name": "f", "content": "Text 6"},
    ]
    assert (await server.chat(messages)).status == 200
    assert not missing(server, *(f"Text {n}" for n in range(1, 7)))


async def test_no_text_in_an_anthropic_history_is_dropped(server):
    document = {
        "type": "document",
        "title": "Text 1",
        "source": {"type": "text", "media_type": "text/plain", "data": "Text 2"},
    }
    hit = {"type": "search_result", "title": "Hit", "source": "Text 3", "content": [{"type": "text", "text": "Text 4"}]}
    page = {"type": "web_search_result", "title": "Text 6", "url": "u", "encrypted_content": "EqgfCi"}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Text 5"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "compaction", "content": "Text 7"},
        {"type": "tool_use", "id": "t", "name": "f", "input": "{Text 8"},
    ]
    failed = {
        "type": "tool_result",
        "tool_use_id": "t",
        "is_error": True,
        "content": [{"type": "text", "text": "Text 9"}, IMAGE],
    }
    messages = [
        {"role": "user", "content": [document, hit]},
        {"role": "system", "content": "For one turn", "clear_at": "next_user_message"},
        {"role": "assistant", "content": searched},
        {"role": "user", "content": [failed]},
    ]
    assert (await server.call("POST", "/v1/messages", json={"messages": messages})).status == 200
    assert not missing(server, "Error: Text 9", "image was left out", *(f"Text {n}" for n in range(1, 9)))
    assert missing(server, "EqgfCi", "For one turn") == ["EqgfCi", "For one turn"]


async def test_anthropics_own_tools_and_a_tool_that_was_found_can_be_called(server):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    mail = {"name": "mail", "description": "Sends mail.", "input_schema": {"type": "object"}, "defer_loading": True}
    server.script = server.says(calling(("bash", {"command": "ls"}), ("mail", {})))
    first = (await server.call("POST", "/v1/messages", json={"messages": HELLO, "tools": tools})).json["content"]
    before = prompt_of(server)
    assert ([block["type"] for block in first], "web_search" in before) == (["tool_use", "text"], False)

    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "mail"}]}
    messages = [*HELLO, {"role": "assistant", "content": first[:1]}, {"role": "user", "content": [result]}]
    second = (await server.call("POST", "/v1/messages", json={"messages": messages, "tools": [*tools, mail]})).json
    assert [block["name"] for block in second["content"]] == ["bash", "mail"]
    assert (prompt_of(server).startswith(before), missing(server, "Sends mail.")) == (True, [])


@pytest.mark.parametrize("route", ["messages", "chat/completions", "responses"])
async def test_claude_codes_billing_header_is_no_part_of_the_prompt(server, route):
    prompts = []
    for header in ([], [{"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.9; cch=3f0a1;"}]):
        system = [*header, {"type": "text", "text": "Be brief."}]
        messages = HELLO if route == "messages" else [{"role": "system", "content": system}, *HELLO]
        await server.call("POST", f"/v1/{route}", json={"system": system, "messages": messages, "input": messages})
        prompts.append(prompt_of(server))
    assert prompts[0] == prompts[1]
    assert "Be brief." in prompts[0]
