"""What OpenAI's two completion routes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import AliasChoices, Field, model_validator

from tenure.engine.api import Sampling
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.http.body import Body
from tenure.gateway.protocols.answering import Json
from tenure.gateway.protocols.fields import Generating, Limit, Stops, User, most_tokens

MAX_CHOICES = 128

Alternatives = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Body):
    include_usage: bool = False


class Completing(Generating):
    max_tokens: Limit | None = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    max_completion_tokens: Limit | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    stop: Stops = Field(default_factory=list)
    stream_options: StreamOptions = StreamOptions()
    user: User | None = None
    safety_identifier: User | None = None

    @model_validator(mode="after")
    def _no_ranking(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("`best_of` is not supported, unless it equals `n`")
        return self

    def generation(self, prompts: Sequence[Sequence[int]], sampling: Sampling, default_limit: int | None) -> Generation:
        limit = most_tokens(self.max_tokens, self.max_completion_tokens, default=default_limit)
        return Generation(
            prompts, limit, sampling, self.stop, self.user or self.safety_identifier, self.cache_salt, self.n
        )


class ChoicesReply(ABC):
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, exchange: Exchange, body: Completing) -> None:
        self._vocabulary = exchange.model.vocabulary
        self._exchange = exchange
        self._include_usage = body.stream_options.include_usage
        self._envelope = {"id": exchange.id, "created": exchange.started // 1000, "model": exchange.model.reply_name}
        self._begun: set[int] = set()

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, first=True, streamed=False) for delta in deltas]
        return {**self._envelope, "object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta, *, last: bool) -> list[Json]:
        choice = self._choice(delta, first=delta.choice not in self._begun, streamed=True)
        self._begun.add(delta.choice)
        events: list[Json] = [{**self._envelope, "object": self.CHUNK, "choices": [choice]}] if choice else []
        if last and self._include_usage:
            events.append({**self._envelope, "object": self.CHUNK, "choices": [], "usage": self._usage()})
        return events

    @abstractmethod
    def _choice(self, delta: Delta, *, first: bool, streamed: bool) -> Json | None:
        """Renders one entry of `choices`. Returns None if a streamed delta is empty, as when its text is held back."""

    def _usage(self) -> Json:
        prompt, completion = self._exchange.choices.prompt_tokens, self._exchange.choices.generated_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {
            "prompt_tokens_details": {"cached_tokens": self._exchange.choices.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._exchange.choices.thinking_tokens},
        }

    def _name(self, token: int) -> str:
        """Returns the token's text. If that is only part of a character, returns its escaped bytes, as OpenAI does."""
        spelling = self._vocabulary.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
