"""The bodies of OpenAI's requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from tenure.engine.api import Sampling
from tenure.gateway.body import Body

MAX_ALTERNATIVES = 20

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=1000)]


class StreamOptions(Body):
    include_usage: bool = False


class Common(Body):
    # Fields that would change the answer and are not implemented, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "best_of": [1],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "logit_bias": [{}],
        "echo": [False],
        "suffix": [""],
        "response_format": [{"type": "text"}],
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
    }

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[Stop] = Field([], max_length=64)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    cache_salt: str = Field("", max_length=1000)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.UNSUPPORTED.items():
            if fields.get(name) is not None and fields[name] not in harmless:
                raise ValueError(f"`{name}` is not supported by this server")
        return fields

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("user", mode="before")
    @classmethod
    def _number_or_text(cls, user: Any) -> Any:
        return str(user) if type(user) is int else user

    @property
    def output_limit(self) -> int | None:
        return min((n for n in (self.max_tokens, self.max_completion_tokens) if n is not None), default=None)

    @property
    def alternatives(self) -> int | None:
        """None if no log-probabilities are wanted."""
        raise NotImplementedError

    def sampling(self) -> Sampling:
        top_k = self.top_k if 0 < self.top_k < 2**31 else 0
        return Sampling(self.temperature, top_k, self.top_p, self.min_p, self.seed, self.alternatives, self.ignore_eos)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[Any, ...] = ()

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.tool_calls:
            raise ValueError("`tool_calls` is not supported by this server")
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        return self

    def for_template(self) -> dict[str, str]:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class ChatRequest(Common):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class CompletionRequest(Common):
    prompt: str | list[StrictInt]
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("a list of several prompts is not supported by this server")
            prompt = prompt[0]
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))):
            raise ValueError("Input should be a string or a list of token ids")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def output_limit(self) -> int:
        limit = super().output_limit
        return 16 if limit is None else limit  # this route's default at OpenAI

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal", None):
        raise ValueError(f"parts of type {str(kind)[:50]!r} are not supported, because this model reads only text")
    text = part.get(kind or "text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError('each part should look like {"type": "text", "text": "..."}')
    return text
