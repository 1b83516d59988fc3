"""Reads the items of a Responses request's `input` as the turns of a conversation."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tenure.gateway.chat.conversation import Call, Turn
from tenure.gateway.http.body import Body
from tenure.gateway.protocols.content import Arguments, Result, Text, as_json, described, essentials
from tenure.gateway.protocols.openai.tools import OpenAITools, offers_of, qualified

_NEEDS = {"message": {"role", "content"}, "function_call": {"name"}, "custom_tool_call": {"name"}}
_REFUSED = {
    "item_reference": "refers to stored content, and Tenure stores none. Set `store` to false, so that the client "
    "sends whole items",
    "compaction": "can be read only by the provider that encrypted it. Start a new conversation",
    "compaction_trigger": "is not supported. Ask the model for a summary instead",
}
_ANSWERED_BY_PROVIDER = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)


class Effort(Body):
    effort: str | None = None


class Item(Body):
    model_config = ConfigDict(extra="allow")  # an item of any other type is shown to the model as it is

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Arguments = Field(default_factory=dict)
    output: Result = ""
    tools: OpenAITools = Field(default_factory=list)
    reasoning: Effort = Effort()

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type") or ("item_reference" if fields.keys() <= {"id", "type"} and fields else "message")
        if isinstance(kind, str) and kind in _REFUSED:
            raise ValueError(f"an item of type {kind} {_REFUSED[kind]}")
        if kind == "reasoning":  # another provider's thinking is encrypted, and only its summary can be read
            parts = fields.get("content") or fields.get("summary")
            listed = parts if isinstance(parts, list) else []
            return {"type": kind, "content": [part.get("text", "") for part in listed if isinstance(part, dict)]}
        if kind == "configuration_update" and (fields.get("text") or fields.get("tools")):
            raise ValueError(
                "a configuration_update may change only `reasoning`. Set `text` and `tools` in the request"
            )
        if kind in _ANSWERED_BY_PROVIDER:
            shown = fields | {"result": None} if kind == "image_generation_call" else fields
            return {"role": "assistant", "content": described(shown)}
        return fields

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needs = {"output"} if self.type == "function_call_output" else _NEEDS.get(self.type, set())
        if missing := needs - self.model_fields_set:
            raise ValueError(f"an item of type {self.type} needs `{min(missing)}`")
        return self

    @property
    def call(self) -> Call:
        if self.type in ("function_call", "custom_tool_call"):
            arguments = self.arguments if self.type == "function_call" else {"input": self._others.get("input", "")}
            return Call(self.call_id, qualified(self.namespace, self.name), arguments)
        others = self._others
        given = self.arguments or others.get("action") or others.get("operation") or essentials(others)
        return Call(self.call_id, self.type.removesuffix("_call"), given if isinstance(given, dict) else as_json(given))

    @property
    def result(self) -> Turn:
        found = [as_json(offer.tool._asdict()) for offer in offers_of(self.tools)]
        text = "\n".join(filter(None, [self.output, *found])) or str(self._others.get("status", ""))
        return Turn("tool", text, answers=self.call_id or str(self._others.get("id")))

    @property
    def note(self) -> Turn:
        given = self.model_dump(exclude_unset=True)
        return Turn("user" if self.type == "mcp_approval_response" else "system", described(given))

    @property
    def _others(self) -> dict[str, Any]:
        return self.model_extra or {}


def turns_of(items: Iterable[Item]) -> list[Turn]:
    """One turn of the assistant is several items: its thinking, its text, and each of its calls."""
    turns: list[Turn] = []
    for item in items:
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if item.type == "reasoning":
            turns += [Turn("assistant", "", thinking=item.content)] if item.content else []
        elif item.type == "message":
            if item.role == "assistant" and last and not last.text and (last.thinking or last.calls):
                turns[-1] = last._replace(text=item.content)
            else:
                turns.append(Turn("system" if item.role == "developer" else item.role or "", item.content))
        elif item.type.endswith("_call"):
            if last and isinstance(last.calls, list):
                last.calls.append(item.call)
            else:
                turns[len(turns) - bool(last) :] = [(last or Turn("assistant", ""))._replace(calls=[item.call])]
        elif item.type.endswith("_call_output") or item.type == "tool_search_output":
            turns.append(item.result)
        elif item.type not in ("additional_tools", "configuration_update"):  # the request itself takes these
            turns.append(item.note)
    return turns
