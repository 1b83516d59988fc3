"""Turns the content of messages, tool calls and tool results into text, in the forms that clients really send."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import from_json

from tenure.gateway.http.body import Body

_TEXT_PARTS = "text", "input_text", "output_text", "refusal"
_MEDIA_PARTS = "image", "audio", "video", "file", "document", "screenshot"  # a word in the type of each such part
_BOOKKEEPING = {"type", "id", "call_id", "tool_use_id", "status", "cache_control", "caller", "signature", "citations"}


class TextPart(Body):
    type: str = "text"
    text: str


def text_of_part(part: Any) -> str:
    kind = part.get("type", _kind_by_field(part)) if isinstance(part, dict) else "text"
    if kind not in _TEXT_PARTS:
        return _text_of_document(kind, part)
    text = part.get("refusal" if kind == "refusal" else "text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError('each part should look like {"type": "text", "text": "..."}')
    return text


def _kind_by_field(part: dict[str, Any]) -> str:
    """vLLM lets a part leave out its type."""
    return next((name for name in part if any(word in name for word in _MEDIA_PARTS)), "text")


def _text_of_document(kind: object, part: dict[str, Any]) -> str:
    source = part.get("source")
    if kind == "search_result":
        pieces = [part.get("title"), source, _joined(part.get("content"))]
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        pieces = [part.get("title"), part.get("context"), source.get("data") or _joined(source.get("content"))]
    else:
        raise ValueError(f"parts of type {str(kind)[:50]!r} are not supported, because this server reads only text")
    return "\n".join(text_of_part(piece) for piece in pieces if piece)


def _joined(content: Any) -> Any:
    return "\n".join(map(text_of_part, content)) if isinstance(content, list) else content


def text_of_result(output: Any) -> str:
    """A tool's result is never refused, since its agent could not take it back and would be stuck for good."""
    if isinstance(output, list):
        return "\n".join(map(text_of_result, output))
    if not isinstance(output, dict) or "type" not in output:
        return output if isinstance(output, str) else as_json(output)
    try:
        return text_of_part(output)
    except ValueError:
        if any(word in str(output["type"]) for word in _MEDIA_PARTS):
            return f"[A part of type {output['type']} was left out, because this model reads only text.]"
        return described(output)


def described(item: dict[str, Any]) -> str:
    """Shows the model an item that has no place in a chat template, such as another provider's web search."""
    return f"[{item.get('type')}] {as_json(essentials(item))}"


def essentials(item: dict[str, Any]) -> dict[str, Any]:
    return {name: _legible(value) for name, value in item.items() if name not in _BOOKKEEPING and value is not None}


def _legible(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _legible(member) for name, member in value.items() if not name.startswith("encrypted_")}
    return list(map(_legible, value)) if isinstance(value, list) else value


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def arguments_of(given: Any) -> dict[str, Any] | str:
    """Chat templates need a call's arguments as an object. If a model wrote anything else, that stays text."""
    try:
        parsed = from_json(given.strip() or "{}", allow_inf_nan=False) if isinstance(given, str) else given
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else given if isinstance(given, str) else as_json(given)


Text = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[TextPart])]
Result = Annotated[str, BeforeValidator(text_of_result, json_schema_input_type=Any)]
Arguments = Annotated[dict[str, Any] | str, BeforeValidator(arguments_of, json_schema_input_type=Any)]
