"""/v1/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from tenure.engine.api import Sample
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.protocols.answering import ApiReply, Json
from tenure.gateway.protocols.fields import Prompts
from tenure.gateway.protocols.openai.common import Alternatives, ChoicesReply, Completing
from tenure.gateway.protocols.refused import refusing
from tenure.gateway.text.transcript import Transcript

MAX_SEQUENCES = 512  # prompts times choices
MAX_SCORES = 500_000

_DEFAULT_TOKENS = 16  # OpenAI's default `max_tokens` for this route
_INLINE_CHARACTERS = 1000


class CompletionRequest(Completing):
    REFUSED: ClassVar = {
        **Completing.REFUSED,
        **refusing("suffix", "the model cannot fill in a middle", ""),
        **refusing("response_format", "use /v1/chat/completions", {"type": "text"}),
    }

    prompt: Prompts
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda value: None if value is False else value)] = None
    echo: bool = Field(False, description="With `logprobs`, the prompt is scored too.")
    add_special_tokens: bool = Field(True, description="Whether the tokenizer adds its own, such as BOS, to a text.")

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if len(self.prompt) * self.n > MAX_SEQUENCES:
            raise ValueError(f"{len(self.prompt)} prompts with n = {self.n} are more than the limit of {MAX_SEQUENCES}")
        return self


async def translate(exchange: Exchange, body: CompletionRequest) -> tuple[Generation, ApiReply]:
    model, lengths = exchange.model, [len(prompt) for prompt in body.prompt if isinstance(prompt, str)]

    def encode() -> list[list[int]]:
        tokens_of = partial(model.vocabulary.encode, add_special=body.add_special_tokens)
        return [tokens_of(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompt]

    model.require_chance_to_fit(max(lengths, default=0))
    prompts = await exchange.budget.run(encode, inline=sum(length + 20 for length in lengths) <= _INLINE_CHARACTERS)
    sampling = body.sampling(body.logprobs, score_prompt=body.echo and body.logprobs is not None)
    if structured := body.structured_outputs:
        sampling = await exchange.budget.run(partial(model.prompter.constrained, sampling, structured.enforced))
    if sampling.score_prompt and (scores := sum(map(len, prompts)) * body.n * (1 + (body.logprobs or 0))) > MAX_SCORES:
        message = f"Scoring these prompts would give {scores} log-probabilities, more than the limit of {MAX_SCORES}."
        raise ApiError(400, "invalid_parameter", message, param="echo")
    generation = body.generation(prompts, sampling, _DEFAULT_TOKENS)._replace(echo=body.echo)
    return generation, CompletionReply(exchange, body, prompts)


class CompletionReply(ChoicesReply):
    WHOLE = CHUNK = "text_completion"

    def __init__(self, exchange: Exchange, body: CompletionRequest, prompts: Sequence[list[int]]) -> None:
        super().__init__(exchange, body)
        self._body = body
        self._prompts = prompts
        self._echoed: dict[int, int] = {}  # for each choice, the length in characters of its echoed prompt

    def _choice(self, delta: Delta, *, first: bool, streamed: bool) -> Json | None:
        text, samples = self._echo(delta) if first and self._body.echo else ("", [])
        shift = self._echoed.setdefault(delta.choice, len(text))
        text, samples = text + delta.text, samples + [(offset + shift, sample) for offset, sample in delta.samples]
        logprobs = None if self._body.logprobs is None else self._logprobs(samples)
        if not (text or first or logprobs or delta.finish):
            return None
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _echo(self, delta: Delta) -> tuple[str, list[tuple[int, Sample]]]:
        given, tokens = self._body.prompt[delta.choice // self._body.n], self._prompts[delta.choice // self._body.n]
        transcript, parts, offsets = Transcript(()), [], []
        for number, token in enumerate(tokens, 1):
            offsets.append(transcript.length)
            parts.append(transcript.add(self._vocabulary.spelling(token), last=number == len(tokens)))
        samples = [Sample(tokens[0]), *delta.scores]  # the first token has no score, because nothing precedes it
        return given if isinstance(given, str) else "".join(parts), list(zip(offsets, samples, strict=False))

    def _logprobs(self, samples: Sequence[tuple[int, Sample]]) -> Json:
        def top(sample: Sample) -> Json:
            return {self._name(token): logprob for token, logprob in (*sample.alternatives, sample[:2])}

        return {
            "tokens": [self._name(sample.token) for _, sample in samples],
            "token_logprobs": [sample.logprob for _, sample in samples],
            "top_logprobs": [None if sample.logprob is None else top(sample) for _, sample in samples],
            "text_offset": [offset for offset, _ in samples],
        }
