"""The request fields for tools and output formats, which chat completions and the Responses API share.

Chat completions nests a function's fields under `function`, and a schema's under `json_schema`. Responses does not nest
them. Both routes accept both forms. The model is shown every tool as a function, whatever its type.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from tenure.gateway.chat.conversation import INPUT, MAX_TOOLS, Conversation, Language, Schema, Tool
from tenure.gateway.chat.languages import GrammarText
from tenure.gateway.errors import ApiError
from tenure.gateway.http.body import Body
from tenure.gateway.protocols import client_tools
from tenure.gateway.protocols.fields import Chatting, Name

_NAMED_TYPES = "function", "custom", "namespace"


def unwrapped(fields: Any) -> Any:
    """Lifts the fields that are nested under the name of the object's type."""
    inner = fields.get(str(fields.get("type") or "function")) if isinstance(fields, dict) else None
    return fields | inner if isinstance(inner, dict) else fields


def qualified(namespace: str | None, name: str) -> str:
    """The name under which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Offer(NamedTuple):
    """A tool as the model is shown it, and what the client calls it."""

    tool: Tool
    type: str
    name: str
    namespace: str | None = None
    is_strict: bool = False
    grammar: Language | None = None  # of a custom tool's input

    @property
    def aliases(self) -> set[tuple[str, str | None, str | None]]:
        """The ways in which `tool_choice` can name it, each as a type, a namespace and a name."""
        by_name = {(self.type, namespace, self.name) for namespace in (self.namespace, None)}
        return {*by_name, ("namespace", None, self.namespace)}


class InputFormat(Body):
    syntax: Literal["lark", "regex"] | None = None
    definition: GrammarText = ""


class OpenAITool(Body):
    type: str = "function"
    name: Name | None = None
    description: str = ""
    parameters: Schema = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    format: Annotated[InputFormat, BeforeValidator(unwrapped)] = InputFormat()
    tools: list["OpenAITool"] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    execution: str = "server"
    environment: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, fields: Any) -> Any:
        return unwrapped(fields)

    @model_validator(mode="after")
    def _known(self) -> Self:
        if self.type in _NAMED_TYPES and not self.name:
            raise ValueError(f"a tool of type {self.type} needs `name`")
        if not (self.type in (*_NAMED_TYPES, *client_tools.OPENAI) or self.type.startswith(client_tools.LEFT_OUT)):
            raise ValueError(f"tools of type {self.type[:50]!r} are not supported")
        return self

    def offers(self, namespace: str | None = None) -> Iterator[Offer]:
        name, shown = self.name or self.type, qualified(namespace, self.name or self.type)
        if self.type == "namespace":
            for number, offer in enumerate(offer for inner in self.tools for offer in inner.offers(name)):
                description = "\n\n".join(filter(None, [self.description * (not number), offer.tool.description]))
                yield offer._replace(tool=offer.tool._replace(description=description))
        elif self.type == "custom":
            syntax, tool = self.format.syntax, Tool(shown, self.description, self._custom_parameters())
            grammar = Language("grammar", [self.format.definition]) if syntax == "lark" else None
            yield Offer(tool, self.type, name, namespace, syntax == "regex", grammar)
        elif self.type == "function" or (self.type == "tool_search" and self.execution == "client"):
            yield Offer(Tool(shown, self.description, self.parameters), self.type, name, namespace, self.strict)
        elif self.type in client_tools.OPENAI and self.environment.get("type", "local") == "local":
            yield Offer(client_tools.OPENAI[self.type], self.type, name)

    def _custom_parameters(self) -> Schema:
        text: Schema = {"type": "string"}
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


OpenAITools = Annotated[list[OpenAITool], Field(max_length=MAX_TOOLS, fail_fast=True)]


def offers_of(definitions: Iterable[OpenAITool]) -> list[Offer]:
    return [offer for definition in definitions for offer in definition.offers()]


class OpenAIToolChoice(Body):
    """One of the three modes, or `allowed_tools`, or the type of the tool that must be called."""

    type: str
    name: Name | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated["OpenAIToolChoice", BeforeValidator(unwrapped)]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type in _NAMED_TYPES and not self.name:
            raise ValueError(f"a choice of type {self.type} needs `name`")
        if self.type in ("none", "auto", "required") and self.name:
            raise ValueError(f"a choice of type {self.type} has no name")
        return self

    @property
    def use(self) -> Literal["none", "auto", "required"]:
        if self.type == "allowed_tools":
            return self.mode
        return "none" if self.type == "none" else "auto" if self.type == "auto" else "required"

    def allowed(self, offers: Sequence[Offer]) -> frozenset[str] | None:
        """The names that the model may call, or None if it may call any."""
        if self.type in ("none", "auto", "required"):
            return None
        wanted = {(one.type, one.namespace, one.name or one.type) for one in self.tools or [self]}
        return frozenset(offer.tool.name for offer in offers if wanted & offer.aliases)


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Schema | None = Field(None, alias="schema")

    @property
    def enforced(self) -> Schema | None:
        return None if self.type == "text" else {"type": "object"} if self.definition is None else self.definition


def _choice(choice: Any) -> Any:
    """Mistral's clients write `any` for `required`."""
    return {"type": "required" if choice == "any" else choice} if isinstance(choice, str) else unwrapped(choice)


AnyFormat = Annotated[ResponseFormat, BeforeValidator(unwrapped)]


class WithTools(Chatting):
    tools: OpenAITools = Field(default_factory=list)
    tool_choice: Annotated[
        OpenAIToolChoice,
        BeforeValidator(_choice, json_schema_input_type=Literal["none", "auto", "required"] | OpenAIToolChoice),
    ] = OpenAIToolChoice(type="auto")
    parallel_tool_calls: bool = True

    def with_tools(
        self, conversation: Conversation, listed: Sequence[Offer], found: Sequence[Offer] = ()
    ) -> Conversation:
        """`found` are the tools whose definitions stand in the conversation itself."""
        choice, offers = self.tool_choice, [*listed, *found]
        if len(offers) > MAX_TOOLS:
            message = f"There are more than the limit of {MAX_TOOLS} tools."
            raise ApiError(400, "invalid_parameter", message, param="tools")
        only = choice.allowed(offers)
        if choice.use == "required" and not (only or (only is None and listed)):
            raise ApiError(400, "invalid_parameter", f"{self._why_nothing_can_be_called()}.", param="tool_choice")
        return conversation._replace(
            tools=[offer.tool for offer in listed],
            unlisted=[offer.tool for offer in found],
            use=choice.use,
            only=only,
            one_call=not self.parallel_tool_calls,
            strict=frozenset(offer.tool.name for offer in offers if offer.is_strict),
            inputs={offer.tool.name: offer.grammar for offer in offers if offer.grammar},
        )

    def _why_nothing_can_be_called(self) -> str:
        choice = self.tool_choice
        demanded = self.tools if choice.type == "required" else choice.tools or [choice]
        if hosted := [one.type for one in demanded if one.type.startswith(client_tools.LEFT_OUT)]:
            return client_tools.not_offered(f"a tool of type {hosted[0]}")
        wanted = f"the tool {(demanded[0].name or demanded[0].type)[:100]!r}" if demanded else "a tool"
        return f"tool_choice needs {wanted}, which `tools` lacks"
