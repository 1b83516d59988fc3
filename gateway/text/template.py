"""Turns a conversation into a prompt, with the model's own template in Jinja's sandbox."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tenure.engine.models.checkpoint import Checkpoint, ModelError
from tenure.gateway.errors import ApiError
from tenure.gateway.text.vocabulary import Vocabulary


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        longest_first = sorted(vocabulary.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        config = checkpoint.read_json("tokenizer_config.json", required=False)
        file = checkpoint.folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now(UTC).strftime(form)}
        try:
            self._template = environment.from_string(source, names | helpers) if source else None
        except TemplateError as error:
            raise ModelError(f"The chat template of {checkpoint.name} does not compile: {error}") from error

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template can place a control token. One typed in a message stays plain text."""
        stand_in = f"\ue000{secrets.token_hex(12)}"
        typed: dict[str, int] = {}

        def hide(match: re.Match[str]) -> str:
            return f"{stand_in}{typed.setdefault(match[0], len(typed))}\ue001"

        text = self._render([{key: self._control.sub(hide, value) for key, value in m.items()} for m in messages])
        if not typed:
            return self._vocabulary.encode(text, add_special=False)  # the template places any BOS itself

        originals, tokens = list(typed), []
        for index, part in enumerate(self._control.split(text)):
            if index % 2:
                tokens.append(self._vocabulary.control_tokens[part])
            elif part:
                tokens += self._vocabulary.encode_literally(
                    re.sub(rf"{stand_in}(\d+)\ue001", lambda m: originals[int(m[1])], part)
                )
        return tokens

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if self._template is None:
            raise ApiError(400, "no_chat_template", "This model has no chat template. Use /v1/completions.")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except TemplateError as error:
            message = f"The model's chat template refused these messages: {error}"
            raise ApiError(400, "invalid_parameter", message, param="messages") from error


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
