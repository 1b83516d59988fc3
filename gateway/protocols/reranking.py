"""/v1/rerank, as Cohere and vLLM have it."""

import json
import struct
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from aiohttp import web
from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation

from tenure.gateway.errors import ApiError
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.protocols.answering import Json, Route, WholeReply, answer
from tenure.gateway.protocols.framing import CHUNKS
from tenure.gateway.protocols.inputs import INLINE_CHARACTERS, MAX_INPUTS, InputsRequest, fitting, usage_of
from tenure.gateway.protocols.openapi import takes
from tenure.gateway.protocols.refused import refusing

routes = web.RouteTableDef()

Document = str | dict[str, Any]


def _documents(documents: Any) -> list[Document]:
    if not (isinstance(documents, list) and all(isinstance(document, str | dict) for document in documents)):
        raise ValueError("Input should be a list of strings, or of objects that have a `text`")
    if len(documents) > MAX_INPUTS:
        raise ValueError(f"{len(documents)} documents are more than the limit of {MAX_INPUTS}")
    if not documents:
        raise ValueError("It needs at least one document")
    # A number such as 1e999 is read as infinity, which the reply could not repeat. This raises ValueError for it.
    json.dumps([document for document in documents if isinstance(document, dict)], allow_nan=False)
    return documents


class RerankRequest(InputsRequest):
    REFUSED: ClassVar = {
        **InputsRequest.REFUSED,
        **refusing("normalize", "the checkpoint's own files decide that"),
        **refusing("max_chunks_per_doc", "a document is never split. To cut it, use `max_tokens_per_doc`"),
        **refusing("relevant_spans", "the response would lack what it asks for"),
    }

    query: str
    documents: Annotated[
        SkipValidation[list[Document]], BeforeValidator(_documents, json_schema_input_type=list[Document])
    ]
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"), description="0 means all.")
    return_documents: bool = True
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=64, description="Of a document that is an object."
    )
    max_tokens_per_query: int = Field(0, ge=0, description="0 means no maximum.")
    max_tokens_per_doc: int = Field(0, ge=0, description="With it, a pair that is still too long is cut to fit.")

    @property
    def asks_for_cut(self) -> bool:
        return super().asks_for_cut or bool(self.max_tokens_per_doc)

    def text_of(self, index: int) -> str:
        if isinstance(document := self.documents[index], str):
            return document
        for name in self.rank_fields:
            if not isinstance(document.get(name), str):
                param = f"documents[{index}]"
                message = (
                    f"{param} has no string in {name[:40]!r}. Name the fields that hold its text in `rank_fields`."
                )
                raise ApiError(400, "invalid_parameter", message, param=param)
        return "\n".join(document[name] for name in self.rank_fields)


async def translate(exchange: Exchange, body: RerankRequest) -> tuple[Generation, WholeReply]:
    encoder, window = exchange.model.inputs, exchange.window
    cut = body.cut(window, encoder.special_tokens_of_pair, exchange.model.vocabulary)

    def encode() -> Generation:
        texts = map(body.text_of, range(len(body.documents)))
        query, *documents = encoder.tokens_of([exchange.model.vocabulary.prompts.get(None, "") + body.query, *texts])
        query = query[: body.max_tokens_per_query or None]
        prompts, second_texts = [], []
        for index, document in enumerate(documents):
            kept = cut.part(document, body.max_tokens_per_doc) if cut and body.max_tokens_per_doc else document
            tokens, second_text = encoder.pair(query, kept, cut)
            prompts.append(fitting(tokens, window, f"documents[{index}]", "with the query it has"))
            second_texts.append(second_text)
        return body.generation(prompts, second_texts)

    sizes = (
        len(body.query) + (len(each) + 20 if isinstance(each, str) else INLINE_CHARACTERS) for each in body.documents
    )
    return await exchange.budget.run(encode, inline=sum(sizes) <= INLINE_CHARACTERS), RerankReply(exchange, body)


class RerankReply:
    def __init__(self, exchange: Exchange, body: RerankRequest) -> None:
        self._exchange = exchange
        self._body = body

    def whole(self, deltas: Sequence[Delta]) -> Json:
        exchange, tokens = self._exchange, self._exchange.choices.prompt_tokens
        scores = [struct.unpack("<f", delta.vector)[0] for delta in deltas]
        best_first = sorted(range(len(scores)), key=lambda index: (-scores[index], index))[: self._body.top_n or None]
        return {
            "id": exchange.id,
            "model": exchange.model.name,
            "results": [self._result(index, scores[index]) for index in best_first],
            "usage": usage_of(tokens),
            "meta": {"billed_units": {"input_tokens": tokens}, "tokens": {"input_tokens": tokens}},
        }

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._body.return_documents:
            document = self._body.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result


RERANK = Route("/v1/rerank", "rerank", RerankRequest, translate, CHUNKS, task="rerank")


@routes.post(RERANK.path)
@takes(RerankRequest, "id", "model", "results", "usage", "meta")
async def rerank(request: web.Request) -> web.StreamResponse:
    """Scores documents against a query, and lists them best first."""
    return await answer(request, RERANK)


@routes.post("/v2/rerank")
@takes(RerankRequest, "id", "model", "results", "usage", "meta")
async def rerank_v2(request: web.Request) -> web.StreamResponse:
    """The same, where Cohere's newer client looks for it."""
    return await answer(request, RERANK)
