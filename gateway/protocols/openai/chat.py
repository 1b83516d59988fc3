"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tenure.gateway.chat.conversation import MAX_MESSAGES, Call, Conversation, Turn
from tenure.gateway.chat.parsing.prose import OutputPart
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.http.body import Body
from tenure.gateway.protocols.answering import ApiReply, Json
from tenure.gateway.protocols.content import Arguments, Text, text_of_result
from tenure.gateway.protocols.openai.common import Alternatives, ChoicesReply, Completing
from tenure.gateway.protocols.openai.custom_input import custom_input
from tenure.gateway.protocols.openai.tools import AnyFormat, Offer, ResponseFormat, WithTools, offers_of, unwrapped
from tenure.gateway.protocols.parts import PartReader, text_of
from tenure.gateway.protocols.refused import allowing, refusing


class ToolCall(Body):
    id: str = ""
    type: str = "function"
    name: str
    arguments: Arguments = Field(default_factory=dict)
    input: str = ""

    @property
    def call(self) -> Call:
        return Call(self.id, self.name, {"input": self.input} if self.type == "custom" else self.arguments)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text = ""
    refusal: str = ""
    tool_calls: list[Annotated[ToolCall, BeforeValidator(unwrapped)]] = Field(default_factory=list, fail_fast=True)
    function_call: ToolCall | None = None
    tool_call_id: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if media := next(filter(fields.get, ("audio", "images")), None):  # OpenAI's field, and Ollama's
            raise ValueError(f"`{media}` is not supported, because this server reads only text")
        if fields.get("role") not in ("tool", "function"):
            return fields
        return fields | {"content": "" if fields.get("content") is None else text_of_result(fields["content"])}

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self

    def turn(self) -> Turn:
        calls = [call.call for call in (*self.tool_calls, self.function_call) if call]
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        text = "\n".join(filter(None, [self.content, self.refusal]))
        return Turn(role, text, calls, self.tool_call_id, self.reasoning_content or self.reasoning)


class ChatRequest(Completing, WithTools):
    REFUSED: ClassVar = {
        **allowing("continue_final_message add_generation_prompt", WithTools.REFUSED),
        **refusing("functions", "use `tools`", []),
        **refusing("function_call", "use `tool_choice`", "none", "auto"),
        **refusing("modalities audio", "the model writes only text", ["text"]),
        **refusing("web_search_options", "this server contacts nothing"),
        **refusing("echo", "use /v1/completions", False),
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: AnyFormat = ResponseFormat()
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(None, description="By default, true unless a message is continued.")

    @model_validator(mode="after")
    def _can_continue(self) -> Self:
        if not (self.continue_final_message and self.messages):
            return self
        if self.add_generation_prompt:
            raise ValueError("`continue_final_message` and `add_generation_prompt` cannot both be true")
        final = self.messages[-1].turn()
        if final.role != "assistant" or final.calls or len(self.messages) == 1:
            raise ValueError(
                "`continue_final_message` needs a last message that is the assistant's, has no tool calls, "
                "and follows another message"
            )
        return self

    def conversation(self) -> Conversation:
        turns = [message.turn() for message in self.messages]
        opening = turns.pop().text if self.continue_final_message else ""
        conversation = self.conversation_of(turns, self.reasoning_effort)._replace(
            opening=opening,
            # The generation prompt is what opens the message that is continued.
            add_generation_prompt=self.continue_final_message or self.add_generation_prompt is not False,
        )
        return self.with_tools(self.with_schema(conversation, self.response_format.enforced), offers_of(self.tools))


async def translate(exchange: Exchange, body: ChatRequest) -> tuple[Generation, ApiReply]:
    offers, conversation = offers_of(body.tools), body.conversation()
    logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
    prompt, sampling, style = await exchange.prepare(conversation, body.sampling(logprobs))
    generation = body.generation([prompt], sampling, None)._replace(style=style)
    return generation, ChatReply(exchange, body, style, offers)


class ChatReply(ChoicesReply):
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: ChatRequest, style: Style, offers: Sequence[Offer]) -> None:
        super().__init__(exchange, body)
        self._custom = {offer.tool.name for offer in offers if offer.type == "custom"}
        self._with_logprobs = body.logprobs or body.top_logprobs
        streamed = style.tools.keys() - self._custom if body.stream else ()  # a chunk has no place for part of an input
        self._readers = defaultdict[int, PartReader](lambda: PartReader(style, streamed))
        self._call_numbers = defaultdict[int, dict[str, int]](dict)  # for each choice, by id

    def _choice(self, delta: Delta, *, first: bool, streamed: bool) -> Json | None:
        reader = self._readers[delta.choice]
        parts = reader.read(delta)
        if not (parts or first or delta.finish or self._with_logprobs):
            return None

        text, thinking = text_of(parts, "text"), text_of(parts, "thinking")
        message: Json = {"role": "assistant", "content": text} if first else {"content": text}
        if thinking:
            message["reasoning_content"] = thinking
        if calls := [part for part in parts if part.kind == "call"]:
            listed = [self._call_delta(delta.choice, part) if streamed else self._call(part) for part in calls]
            message |= {"content": text or None, "tool_calls": listed}
        finish = reader.finish(delta)
        return {
            "index": delta.choice,
            "delta" if streamed else "message": message,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": "tool_calls" if finish == "stop" and reader.has_called else finish,
        }

    def _call(self, part: OutputPart) -> Json:
        if part.name in self._custom:
            return {"id": part.id, "type": "custom", "custom": {"name": part.name, "input": custom_input(part.text)}}
        return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text}}

    def _call_delta(self, choice: int, part: OutputPart) -> Json:
        if part.id in (numbers := self._call_numbers[choice]):
            return {"index": numbers[part.id], "function": {"arguments": part.text}}
        return self._call(part) | {"index": numbers.setdefault(part.id, len(numbers))}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(sample.token, sample.logprob)
            | {"top_logprobs": [self._entry(*other) for other in sample.alternatives]}
            for _, sample in delta.samples
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._vocabulary.spelling(token))}
