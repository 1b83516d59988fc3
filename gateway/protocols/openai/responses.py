"""/v1/responses, stateless."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from tenure.gateway.chat.conversation import MAX_MESSAGES, Turn
from tenure.gateway.chat.parsing.prose import OutputPart
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.http.body import Body
from tenure.gateway.protocols.answering import ApiReply, Json
from tenure.gateway.protocols.fields import Limit, Stops, User, most_tokens
from tenure.gateway.protocols.openai.custom_input import InputStream, custom_input
from tenure.gateway.protocols.openai.items import Effort, Item, turns_of
from tenure.gateway.protocols.openai.tools import AnyFormat, Offer, ResponseFormat, WithTools, offers_of
from tenure.gateway.protocols.parts import Blocks, Change
from tenure.gateway.protocols.refused import STATELESS, refusing

# For the tools that are not functions: the field of a call's item that holds its arguments, and their defaults.
_ARGUMENTS: dict[str, tuple[str, Json]] = {
    "shell": ("action", {"commands": []}),
    "local_shell": ("action", {"type": "exec", "command": [], "env": {}}),
    "apply_patch": ("operation", {"type": "update_file", "path": "", "diff": ""}),
    "tool_search": ("arguments", {}),
}


class TextOptions(Body):
    format: AnyFormat = ResponseFormat()


class CacheOptions(Body):
    prewarm: Literal[False] = False


class ResponseRequest(WithTools):
    REFUSED: ClassVar = {
        **WithTools.REFUSED,
        **refusing("previous_response_id conversation prompt", STATELESS),
        **refusing("background", "Tenure stores no content, so there would be nothing to come back for", False),
        **refusing("truncation context_management", "a prompt is never shortened", "disabled", []),
        **refusing("top_logprobs", "use /v1/chat/completions", 0),
        **refusing("previous_input_messages enable_response_messages", "they belong to another chat format", False, []),
    }

    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | list[Item],
        ),
    ]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    stop: Stops = Field(default_factory=list)
    text: TextOptions = TextOptions()
    reasoning: Effort = Effort()
    include: list[str] = Field(default_factory=list, max_length=100)
    prompt_cache_options: CacheOptions = CacheOptions()
    user: User | None = None
    safety_identifier: User | None = None

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("log-probabilities are not supported here, so use /v1/chat/completions")
        return include

    def offers_in(self, kind: str) -> list[Offer]:
        return offers_of(definition for item in self.input if item.type == kind for definition in item.tools)


async def translate(exchange: Exchange, body: ResponseRequest) -> tuple[Generation, ApiReply]:
    turns = [Turn("system", body.instructions)] if body.instructions else []
    effort = next(filter(None, (item.reasoning.effort for item in reversed(body.input))), body.reasoning.effort)
    conversation = body.conversation_of(turns + turns_of(body.input), effort)
    conversation = body.with_schema(conversation, body.text.format.enforced)
    listed, found = offers_of(body.tools) + body.offers_in("additional_tools"), body.offers_in("tool_search_output")
    prompt, sampling, style = await exchange.prepare(body.with_tools(conversation, listed, found), body.sampling())
    limit, user = most_tokens(body.max_output_tokens), body.user or body.safety_identifier
    generation = Generation([prompt], limit, sampling, body.stop, user, body.cache_salt, style=style)
    return generation, ResponseReply(exchange, body, style, [*listed, *found])


class ResponseReply:
    def __init__(self, exchange: Exchange, body: ResponseRequest, style: Style, offers: Sequence[Offer]) -> None:
        self._exchange = exchange
        self._offers = {offer.tool.name: offer for offer in offers}
        streamed = {name for name, offer in self._offers.items() if body.stream and offer.type not in _ARGUMENTS}
        self._blocks = Blocks(style, streamed)
        self._inputs = defaultdict[str, InputStream](InputStream)  # for each long call of a custom tool, by id
        self._numbers = itertools.count()
        self._begun = False
        choice = body.tool_choice
        functions = [offer.tool for offer in offers if offer.type == "function" and not offer.namespace]
        self._fixed = body.model_dump(include={"instructions", "max_output_tokens", "temperature", "top_p"}) | {
            "tools": [{"type": "function", **tool._asdict()} for tool in functions],
            "id": exchange.id,
            "object": "response",
            "created_at": exchange.started // 1000,
            "model": exchange.model.reply_name,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": {"type": choice.type, "name": choice.name} if choice.name else choice.use,
            "store": False,
            "error": None,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        list(self._blocks.add(deltas[0]))
        return self._final(deltas[0])

    def events(self, delta: Delta, *, last: bool) -> list[Json]:
        events: list[Json] = []
        if not self._begun:
            self._begun, begun = True, self._fixed | {"status": "in_progress", "output": []}
            events += [{"type": f"response.{stage}", "response": begun} for stage in ("created", "in_progress")]
        events += [event for change in self._blocks.add(delta) for event in self._events(change)]
        if last:
            final = self._final(delta)
            events.append({"type": f"response.{final['status']}", "response": final})
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _final(self, delta: Delta) -> Json:
        choices = self._exchange.choices
        is_complete = self._blocks.reader.finish(delta) == "stop"
        return self._fixed | {
            "status": "completed" if is_complete else "incomplete",
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "output": [self._item(index, part) for index, part in enumerate(self._blocks.closed)],
            "usage": {
                "input_tokens": choices.prompt_tokens,
                "input_tokens_details": {"cached_tokens": choices.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": choices.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": choices.thinking_tokens},
                "total_tokens": choices.prompt_tokens + choices.generated_tokens,
            },
        }

    def _item(self, index: int, part: OutputPart) -> Json:
        common = {"id": f"{self._exchange.id}_{index}", "status": part.status}
        if part.kind == "call":
            return {**common, "call_id": part.id, **self._call(part)}
        content = [] if part.status == "in_progress" else [_content(part)]
        if part.kind == "thinking":
            return {**common, "type": "reasoning", "summary": [], "content": content}
        return {**common, "type": "message", "role": "assistant", "content": content}

    def _call(self, part: OutputPart) -> Json:
        offer = self._offers[part.name]
        if offer.type in _ARGUMENTS:
            field, defaults = _ARGUMENTS[offer.type]
            runner = {"execution": "client"} if offer.type == "tool_search" else {}
            return {"type": f"{offer.type}_call", field: defaults | json.loads(part.text or "{}"), **runner}
        names = {"name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
        if offer.type != "custom":
            return {"type": "function_call", **names, "arguments": part.text}
        text = custom_input(part.text) if part.status == "completed" else "".join(self._inputs[part.id].sent)
        return {"type": "custom_tool_call", **names, "input": text}

    def _events(self, change: Change) -> Iterator[Json]:
        action, index, part = change
        place = {"output_index": index, "item_id": f"{self._exchange.id}_{index}"}
        if action == "open":
            yield {"type": "response.output_item.added", "output_index": index, "item": self._item(index, part)}
        events = self._call_events(action, part) if part.kind == "call" else _text_events(change)
        yield from (event | place for event in events)
        if action == "close":
            yield {"type": "response.output_item.done", "output_index": index, "item": self._item(index, part)}

    def _call_events(self, action: str, part: OutputPart) -> Iterator[Json]:
        """A call that was never completed gets no event that says that its arguments are done."""
        offer = self._offers[part.name]
        if offer.type in _ARGUMENTS:
            return
        kind, field = ("custom_tool_call", "input") if offer.type == "custom" else ("function_call", "arguments")
        stream = f"response.{kind}_{field}"
        if action == "add" and (delta := self._input(part) if offer.type == "custom" else part.text):
            yield {"type": f"{stream}.delta", "delta": delta}
        elif action == "close" and part.status == "completed":
            yield {"type": f"{stream}.done", "name": offer.name, field: self._call(part)[field]}

    def _input(self, part: OutputPart) -> str:
        is_whole = part.status == "completed" and self._inputs[part.id].is_unused
        return custom_input(part.text) if is_whole else self._inputs[part.id].add(part.text)


def _text_events(change: Change) -> Iterator[Json]:
    action, _, part = change
    stream = "response.output_text" if part.kind == "text" else "response.reasoning_text"
    place: Json = {"content_index": 0, "logprobs": []} if part.kind == "text" else {"content_index": 0}
    if action == "add":
        yield {"type": f"{stream}.delta", **place, "delta": part.text}
        return
    if action == "close":
        yield {"type": f"{stream}.done", **place, "text": part.text}
    stage = "added" if action == "open" else "done"
    yield {"type": f"response.content_part.{stage}", "content_index": 0, "part": _content(part)}


def _content(part: OutputPart) -> Json:
    if part.kind == "thinking":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}
