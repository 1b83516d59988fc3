"""/v1/embeddings."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from msgspec import Raw
from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, model_validator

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
from tenure.verify.canonical import canonical_event

_FLOAT_BYTES = 4


class EmbeddingRequest(InputsRequest):
    REFUSED: ClassVar = {
        **InputsRequest.REFUSED,
        **refusing("embed_dtype output_dtype", "a vector is always in float32", "float32", "float"),
        **refusing("endianness", "a vector is always little-endian", "little", "native"),
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension"))
    prompt_name: str | None = Field(None, description="Which of the checkpoint's prompts to put before each text.")
    input_type: str | None = Field(None, description="As `prompt_name`, but the checkpoint need not have that prompt.")
    normalize: bool | None = Field(None, description="It must agree with the checkpoint.")
    add_special_tokens: bool | None = Field(None, description="Given with token ids, it says they are the model's.")
    _is_flat: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _with_shape(cls, document: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(document)
        if len(body.input) > MAX_INPUTS:
            raise ValueError(f"{len(body.input)} inputs are more than the limit of {MAX_INPUTS}")
        body._is_flat = body.input[0] == document["input"]
        return body

    @property
    def is_flat(self) -> bool:
        """Whether the one input came by itself, and not in a list."""
        return self._is_flat


async def translate(exchange: Exchange, body: EmbeddingRequest) -> tuple[Generation, WholeReply]:
    model = exchange.model
    if body.dimensions and body.dimensions > model.dimensions:
        message = f"dimensions: {body.dimensions} is more than the {model.dimensions} that this model's vectors have."
        raise ApiError(400, "invalid_parameter", message, param="dimensions")
    if body.normalize not in (None, model.is_normalized):
        message = f"normalize: this checkpoint's vectors are {'always' if model.is_normalized else 'never'} normalised."
        raise ApiError(400, "invalid_parameter", message, param="normalize")

    def encode() -> tuple[list[Sequence[int]], bool]:
        inputs, names_format = body.input, "encoding_format" in body.model_fields_set
        if body.add_special_tokens is None:
            inputs = as_meant(inputs, model, is_flat=body.is_flat, names_format=names_format)
        return _encoded(inputs, body, model, exchange.window), inputs is not body.input

    is_small = sum(len(each) + 20 for each in body.input) <= INLINE_CHARACTERS
    prompts, was_decoded = await exchange.budget.run(encode, inline=is_small)
    return body.generation(prompts), EmbeddingReply(exchange, body, was_decoded=was_decoded)


def _encoded(inputs: list[Input], body: EmbeddingRequest, model: ServedModel, window: int) -> list[Sequence[int]]:
    encoder, prompt = model.inputs, _prompt(model, body)
    cut = body.cut(window, encoder.special_tokens, model.vocabulary)
    texts = [prompt + each for each in inputs if isinstance(each, str)]
    is_raw = body.add_special_tokens is False  # the caller writes the whole input, with any control tokens
    of_texts = iter(model.vocabulary.encode_all(texts) if is_raw else encoder.tokens_of(texts))
    prompts = []
    for index, each in enumerate(inputs):
        param = f"input[{index}]"
        tokens: Sequence[int] = next(of_texts) if isinstance(each, str) else _known(each, body, model, param)
        if isinstance(each, str) and not is_raw:
            tokens = encoder.single(tokens, cut)
        elif not is_raw or encoder.is_whole(tokens):
            tokens = encoder.single(encoder.inside(tokens), cut)
        elif cut:
            tokens = cut.part(tokens, cut.tokens)
        prompts.append(fitting(tokens, window, param))
    return prompts


def _prompt(model: ServedModel, body: EmbeddingRequest) -> str:
    prompts, name = model.vocabulary.prompts, body.prompt_name
    if name is None and body.input_type in prompts:
        name = body.input_type
    if name is not None and name not in prompts:
        known = ", ".join(repr(name) for name in prompts if name is not None) or "none"
        message = f"prompt_name: this model has no prompt of that name. It has {known}."
        raise ApiError(400, "invalid_parameter", message, param="prompt_name")
    return prompts.get(name, "")


def _known(tokens: list[int], body: EmbeddingRequest, model: ServedModel, param: str) -> list[int]:
    if not tokens:
        raise ApiError(400, "empty_prompt", f"{param} is an empty list. Give a text, or some token ids.", param=param)
    if min(tokens) < 0 or max(tokens) >= len(model.vocabulary):
        message = f"{param} has an id outside this model's vocabulary, whose ids are 0 to {len(model.vocabulary) - 1}."
        raise ApiError(400, "invalid_token_id", message, param=param)
    if body.prompt_name is not None:
        message = f"prompt_name: a prompt goes only before a text, and {param} has this model's token ids."
        raise ApiError(400, "invalid_parameter", message, param="prompt_name")
    if body.add_special_tokens is not False and model.inputs.is_padded(tokens):
        message = (
            f'{param} seems to be padded. Remove the padding, or send "add_special_tokens": false to embed it too.'
        )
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
