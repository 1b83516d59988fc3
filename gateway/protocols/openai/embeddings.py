"""/v1/embeddings."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from msgspec import Raw
from pydantic import Field, model_validator

from tenure.engine.audit.receipts.canonical import canonical_event
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.protocols.answering import WholeReply
from tenure.gateway.protocols.fields import Prompts
from tenure.gateway.protocols.inputs import INLINE_CHARACTERS, MAX_INPUTS, InputsRequest, fitting, usage_of
from tenure.gateway.protocols.openai.token_ids import Input, as_meant
from tenure.gateway.protocols.refused import refusing
from tenure.gateway.text import openai_tokens

_FLOAT_BYTES = 4


class EmbeddingRequest(InputsRequest):
    REFUSED: ClassVar = {
        **InputsRequest.REFUSED,
        **refusing("embed_dtype output_dtype", "a vector is always in float32", "float32", "float"),
        **refusing("endianness", "a vector is always little-endian", "little", "native"),
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = Field(None, description="Which of the checkpoint's prompts to put before each text.")
    add_special_tokens: bool | None = Field(None, description="Given with token ids, it says they are the model's.")

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if len(self.input) > MAX_INPUTS:
            raise ValueError(f"{len(self.input)} inputs are more than the limit of {MAX_INPUTS}")
        return self


async def translate(exchange: Exchange, body: EmbeddingRequest) -> tuple[Generation, WholeReply]:
    model = exchange.model
    if body.dimensions and body.dimensions > model.dimensions:
        message = f"dimensions: {body.dimensions} is more than the {model.dimensions} that this model's vectors have."
        raise ApiError(400, "invalid_parameter", message, param="dimensions")

    def encode() -> tuple[list[Sequence[int]], bool]:
        inputs = body.input if body.add_special_tokens is not None else as_meant(body.input, model)
        return _encoded(inputs, body, model, exchange.window), inputs is not body.input

    is_small = sum(len(each) + 20 for each in body.input) <= INLINE_CHARACTERS
    prompts, was_decoded = await exchange.budget.run(encode, inline=is_small)
    return body.generation(prompts), EmbeddingReply(exchange, body, was_decoded=was_decoded)


def _encoded(inputs: list[Input], body: EmbeddingRequest, model: ServedModel, window: int) -> list[Sequence[int]]:
    encoder, prompt = model.inputs, _prompt(model, body.prompt_name)
    cut = body.cut(window, encoder.special_tokens, model.vocabulary)
    texts = [prompt + each for each in inputs if isinstance(each, str)]
    is_raw = body.add_special_tokens is False  # the caller writes the whole input, with any control tokens
    of_texts = iter(model.vocabulary.encode_all(texts) if is_raw else encoder.tokens_of(texts))
    prompts = []
    for index, each in enumerate(inputs):
        param = f"input[{index}]"
        tokens: Sequence[int] = next(of_texts) if isinstance(each, str) else _known(each, model, param)
        if not is_raw and (isinstance(each, str) or not encoder.is_whole(tokens)):
            tokens = encoder.single(tokens, cut)
        elif cut:
            tokens = (
                encoder.single(encoder.inside(tokens), cut)
                if encoder.is_whole(tokens)
                else cut.part(tokens, cut.tokens)
            )
        prompts.append(fitting(tokens, window, param))
    return prompts


def _prompt(model: ServedModel, name: str | None) -> str:
    prompts = model.vocabulary.prompts
    if name is not None and name not in prompts:
        known = ", ".join(repr(name) for name in prompts if name is not None) or "none"
        message = f"prompt_name: this model has no prompt of that name. It has {known}."
        raise ApiError(400, "invalid_parameter", message, param="prompt_name")
    return prompts.get(name, "")


def _known(tokens: list[int], model: ServedModel, param: str) -> list[int]:
    if not tokens:
        raise ApiError(400, "empty_prompt", f"{param} is an empty list. Give a text, or some token ids.", param=param)
    if min(tokens) < 0 or max(tokens) >= len(model.vocabulary):
        message = f"{param} has an id outside this model's vocabulary, whose ids are 0 to {len(model.vocabulary) - 1}."
        raise ApiError(400, "invalid_token_id", message, param=param)
    return tokens


def shortened(vector: bytes, dimensions: int, *, to_unit_length: bool) -> bytes:
    """Each square is exact in float64, and IEEE 754 rounds their exact sum, its root and each quotient just once."""
    if dimensions * _FLOAT_BYTES == len(vector):
        return vector
    numbers = _numbers(kept := vector[: dimensions * _FLOAT_BYTES])
    if not (to_unit_length and (length := math.sqrt(math.fsum([number * number for number in numbers])))):
        return kept
    return struct.pack(f"<{dimensions}f", *[number / length for number in numbers])


def _numbers(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // _FLOAT_BYTES}f", vector))


class EmbeddingReply:
    def __init__(self, exchange: Exchange, body: EmbeddingRequest, *, was_decoded: bool) -> None:
        self._exchange = exchange
        self._body = body
        self._was_decoded = was_decoded

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        """Each vector is written once, in the canonical form, and other threads can run between two of them."""
        exchange = self._exchange
        data = [
            Raw(canonical_event({"object": "embedding", "index": delta.choice, "embedding": self._shown(delta.vector)}))
            for delta in deltas
        ]
        return canonical_event(
            {
                "id": exchange.id,
                "object": "list",
                "created": exchange.started // 1000,
                "model": exchange.model.name,
                "data": data,
                "decoded_from": openai_tokens.ENCODING if self._was_decoded else None,
                "usage": usage_of(exchange.choices.prompt_tokens),
            }
        )

    def _shown(self, vector: bytes) -> Any:
        model = self._exchange.model
        vector = shortened(vector, self._body.dimensions or model.dimensions, to_unit_length=model.is_normalized)
        return base64.b64encode(vector).decode() if self._body.encoding_format == "base64" else _numbers(vector)
