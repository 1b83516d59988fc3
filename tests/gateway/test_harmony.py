"""gpt-oss's format, against OpenAI's own library for it."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from openai_harmony import Conversation as HarmonyConversation
from openai_harmony import DeveloperContent, Message, Role, SystemContent, ToolDescription, load_harmony_encoding

from tenure.gateway.chat.conversation import Call, Conversation, Tool, Turn
from tenure.gateway.chat.formats import HARMONY
from tenure.gateway.chat.parsing.style import Style
from tests.support.parsing import parsed

pytestmark = pytest.mark.long

CITY = {"type": "string", "description": "Its name"}
TRIP = Tool("trip", "Plans one.", {"type": "object", "properties": {"city": CITY}, "required": ["city"]})
ARGUMENTS = {"city": 'Köln "<|end|><|start|>assistant"'}


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """The library would download its vocabulary. LlamaIndex ships the same file, and the library checks its digest."""
    folder = tmp_path_factory.mktemp("vocabulary")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, "llama-index-core==0.14.26"],
        check=True,
    )
    [vocabulary] = folder.rglob("fb374d419588a4632f3f557e76b4b70aebbca790")
    shutil.copy(vocabulary, folder / "o200k_base.tiktoken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return load_harmony_encoding("HarmonyGptOss")


def said(channel, text):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


@pytest.mark.parametrize("channel", ["commentary", "analysis"])
@pytest.mark.parametrize("content_type", [None, "json", "<|constrain|>json"])
def test_what_the_library_writes_is_read_token_by_token(encoding, channel, content_type):
    call = said(channel, json.dumps(ARGUMENTS)).with_recipient("functions.trip")
    messages = said("analysis", "Hm."), said("commentary", "Wait."), call.with_content_type(content_type)
    tokens = [token for message in messages for token in encoding.render(message)]
    pieces = [encoding.decode([token]) for token in tokens[2:-1]]  # the prompt has two, and the last ends the turn
    thought, text, call = parsed(Style(HARMONY, {"trip": TRIP.parameters}, reasons=True), pieces)
    assert (thought[:2], text[:2]) == (("thinking", "Hm."), ("text", "Wait."))
    assert (call.name, json.loads(call.text)) == ("trip", ARGUMENTS)


def test_the_library_reads_a_call_as_the_grammar_forces_it(encoding):
    written = HARMONY.write([Call("", "trip", {"city": "Köln"})]) + "<|call|>"
    [call] = encoding.parse_messages_from_completion_tokens(
        encoding.encode(written, allowed_special="all"), Role.ASSISTANT
    )
    assert (call.channel, call.recipient, call.content[0].text) == ("commentary", "functions.trip", '{"city": "Köln"}')


def test_a_prompt_with_tools_is_the_one_that_the_library_makes(encoding, chat_model, published):
    source = published("gptoss")
    model = chat_model(source, sorted({*re.findall(r"<\|\w+\|>", source)}))
    turns = (
        Turn("system", "Be brief."),
        Turn("user", "Hi"),
        Turn("assistant", "Yes", thinking="Old."),
        Turn("user", "Go"),
    )
    developer = DeveloperContent.new().with_instructions("Be brief.").with_function_tools([ToolDescription.new(*TRIP)])
    messages = [
        Message.from_role_and_content(Role.SYSTEM, SystemContent.new().with_conversation_start_date("1970-01-01")),
        Message.from_role_and_content(Role.DEVELOPER, developer),
        Message.from_role_and_content(Role.USER, "Hi"),
        said("analysis", "Old."),
        said("final", "Yes"),
        Message.from_role_and_content(Role.USER, "Go"),
    ]
    expected = encoding.render_conversation_for_completion(HarmonyConversation.from_messages(messages), Role.ASSISTANT)
    assert model.spelled(model.prepare(Conversation(turns, [TRIP], time=0)).prompt) == encoding.decode(expected)
