"""The tools that OpenAI and Anthropic define, and that the client runs.

A request gives only their type, since those providers' models know the rest. Any other model must be told it.
"""

from typing import Any

from tenure.gateway.chat.conversation import Tool

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _taking(required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required.split()}


def _editing(*commands: str, **more: Any) -> dict[str, Any]:
    places = {"view_range": {"type": "array", "items": _INTEGER}, "insert_line": _INTEGER}
    texts = dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT)
    return _taking(
        "command", command={"enum": ["view", "create", "str_replace", "insert", *commands]}, **texts, **places, **more
    )


OPENAI = {
    "shell": Tool("shell", "Runs shell commands, in order.", _taking("commands", commands=_TEXTS, timeout_ms=_INTEGER)),
    "local_shell": Tool(
        "local_shell",
        "Runs a program with its arguments.",
        _taking("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_INTEGER),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Creates, changes or deletes a file. A diff's lines begin with +, - or a space, and its hunks with @@.",
        _taking("type path diff", type={"enum": ["create_file", "update_file", "delete_file"]}, path=_TEXT, diff=_TEXT),
    ),
}

# Anthropic's types end with a date, which is left out here.
ANTHROPIC = {
    "bash": Tool("bash", "Runs a command in a shell.", _taking("", command=_TEXT, restart={"type": "boolean"})),
    "text_editor": Tool("text_editor", "Shows, creates or edits a text file.", _editing()),
    "memory": Tool(
        "memory",
        "Keeps notes between conversations, as files under /memories.",
        _editing("delete", "rename", old_path=_TEXT, new_path=_TEXT),
    ),
}

# The provider runs these, or they need a model that sees images. Each is the start of some types' names.
LEFT_OUT = (
    *("web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "image_generation", "mcp"),
    *("tool_search", "programmatic_tool_calling", "advisor", "clock", "wait"),
    *("shell", "computer", "browser", "video_read"),
)


def not_offered(what: str) -> str:
    return (
        f"tool_choice demands {what[:100]}, which this server cannot run. It offers only the tools that the client runs"
    )
