"""/tokenize, /detokenize and `continue_final_message`, against transformers and against what the model is given."""

from tests.support.bodies import WEATHER
from tests.support.chat import TEMPLATES
from tests.support.servers import HELLO

TEXT = "Grüße 🌍 <|im_end|>  two\n"
BEGUN = [*HELLO, {"role": "assistant", "content": "Once upon a"}]
CONTINUING = {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


def post(server, path, key=None, **body):
    return server.call("POST", path, key=key, json=body)


async def test_the_answers_are_those_of_transformers(server, hf_tokenizer):
    tokens = hf_tokenizer.encode(TEXT)
    expected = {"count": len(tokens), "max_model_len": 1024, "tokens": tokens, "token_strs": None}
    assert (await post(server, "/tokenize", prompt=TEXT)).json == expected
    with_pieces = await post(server, "/v1/tokenize", prompt=TEXT, model="weightless", return_token_strs=True)
    assert with_pieces.json == expected | {"token_strs": hf_tokenizer.convert_ids_to_tokens(tokens)}
    for count in range(len(tokens) + 1):  # some of these end inside a character
        reply = await post(server, "/detokenize", tokens=tokens[:count])
        assert reply.json == {"prompt": hf_tokenizer.decode(tokens[:count])}
    assert (await post(server, "/tokenize", prompt="")).json["tokens"] == []
    assert (await post(server, "/tokenize", prompt=" a" * 2000)).json["count"] == 2000

    for body in ({"messages": HELLO}, {"messages": BEGUN, "add_generation_prompt": False}, CONTINUING):
        options = {"add_generation_prompt": True} | body
        expected = hf_tokenizer.apply_chat_template(options.pop("messages"), return_dict=False, **options)
        assert (await post(server, "/tokenize", **body)).json["tokens"] == expected
    assert server.sql("SELECT * FROM responses") == []


async def test_the_tokens_are_those_that_generation_uses(server):
    script = server.says("time")
    for body in (
        {"prompt": TEXT},
        {"messages": [{"role": "user", "content": TEXT}], "tools": TOOLS},
        {"messages": BEGUN, "add_generation_prompt": False},
        {"messages": HELLO, "chat_template_kwargs": {"add_generation_prompt": False}},
        CONTINUING,
    ):
        await post(server, "/v1/completions" if "prompt" in body else "/v1/chat/completions", **body)
        assert (await post(server, "/tokenize", **body)).json["tokens"] == list(script.prompt)


async def test_special_tokens_are_added_to_a_text_by_default_and_to_messages_on_request(serve, chat_model):
    plain = chat_model(TEMPLATES["untrained"]).files.read_json("tokenizer.json")
    marks = {"cls": ["<|im_start|>", 1], "sep": ["<|im_end|>", 2]}
    files = {"tokenizer.json": plain | {"post_processor": {"type": "BertProcessing", **marks}}}
    model = chat_model(TEMPLATES["untrained"], files=files)
    server = await serve(template=model.template, vocabulary=model.vocabulary)
    for body in ({"prompt": "Hello"}, {"messages": HELLO}):
        default, bare, marked = [
            (await post(server, "/tokenize", add_special_tokens=add, **body)).json["tokens"]
            for add in (None, False, True)
        ]
        assert (marked, default) == ([1, *bare, 2], marked if "prompt" in body else bare)


async def test_bad_input_and_other_tenants_models_are_refused(server):
    for path, body, code in [
        ("/tokenize", {}, "invalid_parameter"),
        ("/tokenize", {"messages": []}, "invalid_parameter"),
        ("/tokenize", {"prompt": "Hi", "messages": HELLO}, "invalid_parameter"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "invalid_parameter"),
        ("/tokenize", {"prompt": "a" * 1_000_000}, "context_length_exceeded"),
        ("/tokenize", {"prompt": "a" * 5_000_000}, "request_too_large"),
        ("/detokenize", {}, "missing_parameter"),
        ("/detokenize", {"tokens": [True]}, "invalid_parameter"),
        ("/detokenize", {"tokens": [5, -1]}, "invalid_token_id"),
        ("/detokenize", {"tokens": [2**70]}, "invalid_token_id"),
        ("/detokenize", {"tokens": [1] * 100_000}, "context_length_exceeded"),
    ]:
        assert (await post(server, path, **body)).error["code"] == code

    outsider = server.tenant("outsider", models=["another"])
    await server.ask("POST", "/admin/tenants/acme/suspend")
    for path in ("/tokenize", "/detokenize"):
        for key, code in ((outsider, "model_not_found"), (server.key, "tenant_suspended")):
            assert (await post(server, path, key, model="weightless", prompt="Hi", tokens=[5])).error["code"] == code


async def test_a_final_message_is_continued_as_on_anthropics_route_or_refused(server):
    script = server.says(" time")
    await post(server, "/v1/messages", messages=BEGUN)
    expected = script.prompt
    for body in (CONTINUING, CONTINUING | {"add_generation_prompt": None}):
        reply = await server.chat(**body)
        assert (reply.json["choices"][0]["message"]["content"], script.prompt) == (" time", expected)

    calling = BEGUN[-1] | {"tool_calls": [{"function": {"name": "weather", "arguments": "{}"}}]}
    for change in (
        {"add_generation_prompt": True},
        {"messages": [*BEGUN, *HELLO]},
        {"messages": BEGUN[1:]},
        {"messages": [*HELLO, calling]},
        {"response_format": {"type": "json_object"}},
    ):
        reply = await server.chat(**CONTINUING | change)
        assert (reply.status, "continue" in reply.error["message"]) == (400, True)
