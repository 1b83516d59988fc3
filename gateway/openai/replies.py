"""The bodies of OpenAI's responses, whole and in chunks."""

from abc import ABC, abstractmethod
from typing import Any

from tenure.gateway.exchange import Exchange, Piece
from tenure.gateway.service import Service

Json = dict[str, Any]


class Reply(ABC):
    WHOLE: str
    CHUNK: str

    def __init__(self, service: Service, exchange: Exchange, with_logprobs: bool) -> None:
        self._service = service
        self._exchange = exchange
        self._with_logprobs = with_logprobs

    def whole(self, piece: Piece) -> Json:
        return self._envelope(self.WHOLE, [self._choice(piece, self._content(piece.text))]) | self._usage()

    def chunk(self, piece: Piece, *, first: bool) -> Json | None:
        """None if the piece has nothing to say, as when its text is held back."""
        if not (piece.text or piece.finish or first or self._with_logprobs):
            return None
        return self._envelope(self.CHUNK, [self._choice(piece, self._delta(piece.text, first))])

    def usage_chunk(self) -> Json:
        return self._envelope(self.CHUNK, []) | self._usage()

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _delta(self, text: str, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        exchange = self._exchange
        return {
            "id": exchange.id,
            "object": kind,
            "created": exchange.started // 1000,
            "model": self._service.model,
            "choices": choices,
        }

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = self._logprobs(piece) if self._with_logprobs else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish}

    def _usage(self) -> Json:
        prompt, completion = self._exchange.prompt_tokens or 0, self._exchange.generated_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": self._exchange.cached_tokens}}}

    def _name(self, token: int) -> str:
        """A token that is only part of a character is shown as OpenAI shows it."""
        spelling = self._service.vocabulary.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatReply(Reply):
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in alternatives]}
            for _, (token, logprob, alternatives) in piece.samples
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._service.vocabulary.spelling(token))}


class CompletionReply(Reply):
    WHOLE = CHUNK = "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Json:
        samples = [sample for _, sample in piece.samples]
        return {
            "tokens": [self._name(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [
                {self._name(token): logprob for token, logprob in (*sample.alternatives, sample[:2])}
                for sample in samples
            ],
            "text_offset": [offset for offset, _ in piece.samples],
        }
