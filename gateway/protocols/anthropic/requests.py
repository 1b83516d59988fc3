"""The body of Anthropic's requests."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tenure.gateway.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Call, Conversation, Schema, Tool, Turn
from tenure.gateway.errors import ApiError
from tenure.gateway.http.body import Body
from tenure.gateway.protocols import client_tools
from tenure.gateway.protocols.content import Arguments, Result, Text, as_json, described, text_of_part
from tenure.gateway.protocols.fields import Chatting, Limit, Name, Stops, User
from tenure.gateway.protocols.refused import STATELESS, refusing

_OWN_BLOCKS = "tool_use", "tool_result", "thinking", "redacted_thinking", "tool_addition", "tool_removal"
_PROVIDERS_BLOCKS = "_tool_use", "_tool_result", "mcp_tool_listing", "fallback"  # the ends of their types


class AnthropicTool(Body):
    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: Schema | None = None
    input_examples: list[Schema] = Field(default_factory=list)
    defer_loading: bool = False
    strict: bool = False

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.type == "custom" and not (self.name and self.input_schema is not None):
            raise ValueError("a tool needs `name` and `input_schema`")
        if not (self.tool or self.type.startswith(client_tools.LEFT_OUT)):
            raise ValueError(f"tools of type {self.type[:50]!r} are not supported")
        return self

    @property
    def tool(self) -> Tool | None:
        """None for a tool that the client does not run."""
        if self.type == "custom":
            examples = [f"An example of its input: {as_json(example)}" for example in self.input_examples]
            return Tool(self.name or "", "\n".join([self.description, *examples]), self.input_schema or {})
        known = client_tools.ANTHROPIC.get(re.sub(r"_\d{8}$", "", self.type))
        return known and known._replace(name=self.name or known.name)


class ToolChange(Body):
    name: str = ""
    definition: AnthropicTool | None = None


class Block(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Result = ""
    is_error: bool = False
    found: list[str] = Field(default_factory=list)  # the tools that a result refers to, by name
    tool: ToolChange = ToolChange()

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kind, parts = fields.get("type"), fields.get("content")
        if kind == "tool_result" and isinstance(parts, list):
            references = (part for part in parts if isinstance(part, dict) and part.get("type") == "tool_reference")
            return fields | {"found": [part.get("tool_name") for part in references]}
        if kind in _OWN_BLOCKS:
            return fields
        if kind == "compaction":
            return {"type": "text", "text": parts or ""}
        text = described(fields) if str(kind).endswith(_PROVIDERS_BLOCKS) else text_of_part(fields)
        return {"type": "text", "text": text}

    @property
    def shown_tools(self) -> list[str]:
        """The tools whose definitions the model is shown at this place."""
        added = self.tool.definition.name if self.tool.definition else self.tool.name
        return [added or ""] if self.type == "tool_addition" else self.found

    def as_text(self, tools: dict[str, Tool]) -> str:
        if self.type == "tool_removal":
            return f"The tool {self.tool.name} can no longer be called."
        text = f"Error: {self.content}" if self.is_error else self.content or self.text
        shown = [f"You can now call {as_json(tools[name]._asdict())}" for name in self.shown_tools if name in tools]
        return "\n".join(filter(None, [text, *shown]))


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(fail_fast=True),
        BeforeValidator(
            lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given,
            json_schema_input_type=str | list[Block],
        ),
    ] = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "system":
            raise ValueError(f"a {self.role} message needs `content`")
        return self

    def turns(self, tools: dict[str, Tool]) -> Iterator[Turn]:
        results = [
            Turn("tool", b.as_text(tools), answers=b.tool_use_id) for b in self.content if b.type == "tool_result"
        ]
        texts = [b.as_text(tools) for b in self.content if b.type in ("text", "tool_addition", "tool_removal")]
        calls = [Call(block.id, block.name, block.input) for block in self.content if block.type == "tool_use"]
        yield from results
        if texts or calls or not (results or self.role == "system"):
            yield Turn(self.role, "\n".join(texts), calls, thinking="".join(block.thinking for block in self.content))


class AnthropicToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _named(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("a choice of type `tool`, and no other, has a name")
        return self


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    definition: Schema = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class Thinking(Body):
    type: str = "disabled"


class Metadata(Body):
    user_id: User | None = None


class MessagesRequest(Chatting):
    REFUSED: ClassVar = {
        **Chatting.REFUSED,
        **refusing("mcp_servers", "this server contacts nothing", []),
        **refusing("container", "this server runs no code"),
        **refusing("compaction", "ask the model for a summary instead"),
        **refusing("thread resumption", STATELESS, {"type": "disabled"}),
    }

    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Text = ""
    max_tokens: Limit | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: list[AnthropicTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The earlier name of `output_config.format`.")
    thinking: Thinking = Thinking()
    metadata: Metadata = Metadata()

    def conversation(self) -> Conversation:
        blocks = [block for message in self.messages for block in message.content]
        added = [block.tool.definition for block in blocks if block.tool.definition]
        tools = {tool.name: tool for definition in (*self.tools, *added) if (tool := definition.tool)}
        turns = self._turns(tools)
        unfinished = len(turns) > 1 and turns[-1].role == "assistant" and not turns[-1].calls
        effort, thinking = self.output_config.effort, self.thinking.type != "disabled"
        conversation = self.conversation_of(turns[:-1] if unfinished else turns, effort, thinking)

        # A tool that was found later stays out of the prompt's start, so that the prefix cache still holds that.
        shown = {name for block in blocks for name in block.shown_tools}
        listed = [one.tool for one in self.tools if one.tool and not (one.defer_loading and one.name in shown)]
        choice, output = self.tool_choice, self.output_config.format or self.output_format
        return self.with_schema(conversation, output.definition if output else None)._replace(
            tools=listed or list(tools.values()),
            unlisted=[tools[name] for name in sorted(shown & tools.keys())],
            use="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            only=self._allowed(tools, blocks),
            one_call=choice.disable_parallel_tool_use,
            strict=frozenset(one.tool.name for one in (*self.tools, *added) if one.tool and one.strict),
            opening=turns[-1].text if unfinished else "",
        )

    def _turns(self, tools: dict[str, Tool]) -> list[Turn]:
        turns = [Turn("system", self.system)] if self.system else []
        last_user = max((number for number, message in enumerate(self.messages) if message.role == "user"), default=0)
        for number, message in enumerate(self.messages):
            if message.clear_at == "never" or number >= last_user:
                turns += message.turns(tools)
        return turns

    def _allowed(self, tools: dict[str, Tool], blocks: list[Block]) -> frozenset[str]:
        names, choice = set(tools), self.tool_choice
        for block in blocks:
            if block.type == "tool_removal":
                names.discard(block.tool.name)
            names.update(name for name in block.shown_tools if name in tools)
        allowed = frozenset(name for name in names if choice.name in (None, name))
        if choice.type in ("any", "tool") and not allowed:
            hosted = [one.name or one.type for one in self.tools if not one.tool and choice.name in (None, one.name)]
            wanted = f"the tool {choice.name[:100]!r}" if choice.name else "a tool"
            problem = (
                client_tools.not_offered(hosted[0]) if hosted else f"tool_choice needs {wanted}, which `tools` lacks"
            )
            raise ApiError(400, "invalid_parameter", f"{problem}.", param="tool_choice")
        return allowed
