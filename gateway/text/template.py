"""The model's own chat template, in Jinja's sandbox, with the helpers that transformers gives it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tenure.engine.models.files import ModelError, ModelFiles
from tenure.gateway.errors import ApiError
from tenure.gateway.text.escaping import ControlTokens
from tenure.gateway.text.vocabulary import Vocabulary

_CONFIGS = "tokenizer_config.json", "chat_template.json", "processor_config.json"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Scope:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    def __init__(self, files: ModelFiles, vocabulary: Vocabulary) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = _to_json
        tokens = files.special_tokens()
        self._fixed = environment.globals | tokens | {"raise_exception": _refuse}
        sources = {name: text for name, text in _sources(files).items() if name in ("default", "tool_use") and text}
        if (
            not sources and "｜DSML｜" in vocabulary.added_tokens
        ):  # DeepSeek V3.2 comes with a script, which is never run
            sources = {"default": Path(__file__).with_name("deepseek_v32.jinja").read_text(encoding="utf-8")}
        self.source = "\n".join(sources.values())
        self.digest = hashlib.sha256(self.source.encode(errors="surrogatepass")).hexdigest()[:32]
        try:
            self._templates = {name: environment.from_string(text) for name, text in sources.items()}
        except TemplateError as error:
            raise ModelError(f"The chat template of {files.name} does not compile: {error}") from error
        listed = files.read_json("tokenizer_config.json", required=False).get("chat_control_tokens") or []
        self._vocabulary, self._placed = vocabulary, [self.source, *tokens.values(), *listed, *self._samples()]

    def control_tokens(self, tags: Iterable[str]) -> ControlTokens:
        """`tags` are those of the chat format, which a model may know although its template never writes them."""
        return ControlTokens(self._vocabulary, "\0".join([*self._placed, *tags]))

    def render(self, variables: dict[str, Any], time: int | None = None) -> str:
        """The prompt for the next turn. What a client wrote must first have passed through an escaper.

        `variables` cannot replace a helper or a special token. `time` is what the template takes for the present, in
        milliseconds since 1970.
        """
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ApiError(400, "no_chat_template", "This model has no chat template. Use /v1/completions.")
        now = datetime.now(UTC) if time is None else datetime.fromtimestamp(time / 1000, UTC)
        given = {"tools": None, "documents": None, "add_generation_prompt": True} | variables | self._fixed
        try:
            return self._templates[name].render(given, strftime_now=now.strftime)
        except Exception as error:  # a template is a program, so an unexpected value can make it raise anything
            message = f"The model's chat template refused these messages: {error}"
            raise ApiError(400, "invalid_parameter", message, param="messages") from error

    def _samples(self) -> Iterator[str]:
        """Prompts with every role. They show the tags that a template builds from parts, as in `'<|' + role + '|>'`."""
        for roles in ("user", "user assistant user", "system user", "user assistant tool"):
            for content in ("Hello", [{"type": "text", "text": "Hello"}]):
                with suppress(ApiError):
                    yield self.render({"messages": [{"role": role, "content": content} for role in roles.split()]})


def _sources(files: ModelFiles) -> dict[str, str]:
    """The checkpoint's templates by name. As in transformers, any in files of their own replace all in the config."""
    paths = {path.stem: path for path in files.folder.glob("additional_chat_templates/*.jinja")}
    if (default := files.folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in sorted(paths.items())}
    configs = (files.read_json(name, required=False) for name in _CONFIGS)
    given: Any = next(filter(None, (config.get("chat_template") for config in configs)), {})
    if isinstance(given, list):
        return {named["name"]: named["template"] for named in given}
    return given if isinstance(given, dict) else {"default": given}


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
