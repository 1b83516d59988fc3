"""/v1/embeddings and /v1/rerank, on weightless models whose vector is a hash of the tokens that were read."""

import base64
import functools
import gzip
import hashlib
import random
import shutil
import struct
from decimal import Decimal, localcontext

import pytest
import rfc8785
from openai.types import EmbeddingCreateParams
from tokenizers import Tokenizer

from tenure.engine.models.files import ModelFiles
from tenure.gateway.protocols.openai.embeddings import EmbeddingRequest, shortened
from tenure.gateway.text import openai_tokens
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.verify.canonical import canonical_event
from tests.support.rig import expected_vector
from tests.support.vector_models import REAL_EMBEDDER, write_json

EMBEDDER, RERANKER = "weightless-embedder", "weightless-reranker"
UNKNOWN, CLS, SEP, WINDOW = 100, 101, 102, 64
HELLO_WORLD = [CLS, 7592, 2088, SEP]
BY_SDK = {"encoding_format": "float"}
LONG = " ".join(f"word {number}" for number in range(80))


@functools.cache
def tokenizer(most=None, direction="right"):
    """The library's own way with special tokens, pairs and cutting."""
    own = Tokenizer.from_file(str(ModelFiles.locate(REAL_EMBEDDER).file("tokenizer.json")))
    own.no_padding()
    own.enable_truncation(most or 10**6, direction=direction)
    return own


def numbers(vector):
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


def vectors(reply):
    assert reply.status == 200, reply.text
    assert [item["index"] for item in reply.json["data"]] == list(range(len(reply.json["data"])))
    return [item["embedding"] for item in reply.json["data"]]


def of_tokens(*inputs):
    return [numbers(expected_vector(tokens)) for tokens in inputs]


def score(encoding):
    return numbers(expected_vector(encoding.ids, 1, second_text=encoding.type_ids.index(1)))[0]


@pytest.fixture
async def embedder(serve):
    return await serve(model=EMBEDDER)


async def test_each_form_of_input_gives_the_vector_of_the_models_own_tokens(embedder):
    texts = ["Hello world", "", "  ", "Héron 🪶 鷺"]
    encoded = [each.ids for each in tokenizer().encode_batch(texts)]
    reply = await embedder.sdk().embeddings.with_raw_response.create(
        input=texts, model=EMBEDDER, encoding_format="float"
    )
    answer, tokens = reply.parse(), sum(map(len, encoded))
    assert [item.embedding for item in answer.data] == of_tokens(*encoded)
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (EMBEDDER, tokens, tokens)

    for given in ("Hello world", HELLO_WORLD, [HELLO_WORLD]):
        assert vectors(await embedder.embed(given)) == of_tokens(HELLO_WORLD)
    for given in ([7592, 2088], HELLO_WORLD):
        assert vectors(await embedder.embed(given, add_special_tokens=True)) == of_tokens(HELLO_WORLD)
    assert vectors(await embedder.embed([7592, 2088], add_special_tokens=False)) == of_tokens([7592, 2088])
    [packed] = vectors(await embedder.embed("Hello world", encoding_format="base64"))
    assert base64.b64decode(packed) == expected_vector(HELLO_WORLD)
    assert EmbeddingCreateParams.__annotations__.keys() <= EmbeddingRequest.model_fields.keys()
    counted = await embedder.call("POST", "/tokenize", json={"prompt": "Hello world"})
    assert (counted.json["tokens"], counted.json["max_model_len"]) == (HELLO_WORLD, WINDOW)

    # A control token is text, unless the caller writes the whole input.
    spelt = [CLS, *tokenizer().encode("a [ sep ] 🪶", add_special_tokens=False).ids, SEP]
    assert (vectors(await embedder.embed("a [SEP] 🪶")), spelt.count(SEP), UNKNOWN in spelt) == (
        of_tokens(spelt),
        1,
        True,
    )
    assert vectors(await embedder.embed("[CLS] hello world [SEP]", add_special_tokens=False)) == of_tokens(HELLO_WORLD)


async def test_openais_token_ids_are_read_as_their_text_and_unclear_ones_are_refused(embedder):
    table = hashlib.sha256(gzip.decompress(openai_tokens.TABLE.read_bytes())).hexdigest()
    assert table == "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"  # from tiktoken's source
    by_tiktoken = {"Hello world": [9906, 1917], "tiktoken is great!": [83, 1609, 5963, 374, 2294, 0]}
    reply = await embedder.embed(list(by_tiktoken.values()))
    assert (vectors(reply), reply.json["decoded_from"]) == (
        vectors(await embedder.embed([*by_tiktoken])),
        "cl100k_base",
    )
    assert "decoded_from" not in (await embedder.embed(HELLO_WORLD)).json

    for text in ("鷺🪶 waits. " * 9, " " * 5000 + "a", "heron " * 60):  # of which only the start is checked
        ids = openai_tokens.tokenizer().tokenize_str(text)
        assert vectors(await embedder.embed(ids)) == vectors(await embedder.embed(text))
    assert (await embedder.embed([[58040] * 8000] * 5)).status == 413  # each of these is 128 spaces

    split = openai_tokens.tokenizer().tokenize_str("鷺🪶 waits by the river 鷺")[1:-1]  # as LangChain splits a text
    assert (await embedder.embed([split], **BY_SDK)).json["decoded_from"] == "cl100k_base"

    openais = openai_tokens.tokenizer().tokenize_str("It is one of the birds. " * 6)
    for unclear, fields in [
        ([[7592, 2088]], BY_SDK),
        ([9906, 1917], {}),
        ([openais, HELLO_WORLD], {}),
        ([*HELLO_WORLD, 0, 0], {}),
        ([-1], {}),
        ([2**70], {}),
        ([CLS, 30522, SEP], {}),
    ]:
        refusal = await embedder.embed(unclear, **fields)
        assert (refusal.status, refusal.error["code"]) == (400, "invalid_token_id"), unclear


async def test_the_models_own_ids_give_their_texts_vector_with_or_without_special_tokens(embedder):
    for text in (
        "hello world",
        "The grey heron stands in the river and waits for a fish.",
        "how do i reset my password",
    ):
        whole = tokenizer().encode(text).ids
        for ids in (whole, whole[1:], whole[:-1], whole[1:-1]):
            for given, fields in [(ids, {}), (ids, BY_SDK), ([ids], {}), *[([ids], BY_SDK)] * (len(ids) > 3)]:
                assert vectors(await embedder.embed(given, **fields)) == of_tokens(whole), (given, fields)
    for ids in ([1, 2, 3], [10, 20, 30], [400, 500, 600]):  # they spell no text
        assert vectors(await embedder.embed(ids)) == of_tokens([CLS, *ids, SEP])
    for text in ("Hello", "Hello world", "cat", "2+2", "machine learning", "getUserName"):  # as LangChain sends them
        ids = openai_tokens.tokenizer().tokenize_str(text)
        assert vectors(await embedder.embed([ids], **BY_SDK)) == of_tokens(tokenizer().encode(text).ids), text


async def test_a_long_input_is_refused_by_its_place_unless_the_caller_has_it_cut(embedder):
    error = (await embedder.embed(["short", LONG])).error
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    assert "it has 162 tokens, and this model's maximum context length is 64" in error["message"]
    assert vectors(await embedder.embed("a " * (WINDOW - 2)))
    assert (await embedder.embed("a " * (WINDOW - 1))).status == 400

    for asked, most, side in [
        ({"truncate_prompt_tokens": -1}, WINDOW, "right"),
        ({"truncate_prompt_tokens": 8191}, WINDOW, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
        ({"truncate": True}, WINDOW, "right"),
        ({"truncate": "START"}, WINDOW, "left"),
    ]:
        expected = of_tokens(tokenizer(most, side).encode(LONG).ids)
        assert vectors(await embedder.embed([LONG, tokenizer().encode(LONG).ids], **asked)) == expected * 2

    for bad, param in [
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"dimensions": 9}, "dimensions"),
        ({"dimensions": 0}, "dimensions"),
        ({"output_dimension": 9}, "dimensions"),
        ({"prompt_name": "query"}, "prompt_name"),
        ({"normalize": False}, "normalize"),
        ({"input": []}, "input[0]"),
        ({"input": ["a", None]}, "input"),
        ({"input": ["a"] * 2049}, None),
        ({"stream": True}, None),
    ]:
        refusal = await embedder.embed(**bad)
        assert (refusal.status, refusal.error["param"]) == (400, param), bad

    [short] = vectors(await embedder.embed("Hello world", dimensions=3, normalize=True, use_activation=True))
    with localcontext(prec=50):
        first = [Decimal(number) for number in of_tokens(HELLO_WORLD)[0][:3]]
        exact = [float(number / sum(each * each for each in first).sqrt()) for number in first]
    assert short == numbers(struct.pack("<3f", *exact))


async def test_the_checkpoints_prompts_and_lower_case_apply_as_in_sentence_transformers(serve, tiny_embedder, tmp_path):
    files = ModelFiles("prompted", shutil.copytree(tiny_embedder, tmp_path / "prompted"))
    prompts = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
    write_json(files, "config_sentence_transformers.json", prompts)
    write_json(files, "tokenizer_config.json", files.read_json("tokenizer_config.json") | {"do_lower_case": False})
    assert Vocabulary(files).encode("Hello", add_special=False) == [UNKNOWN]
    write_json(files, "sentence_bert_config.json", {"do_lower_case": True})
    server = await serve(model=str(files.folder))
    for fields, text in [
        ({}, "query: hello"),
        ({"prompt_name": "document"}, "hello"),
        ({"input_type": "document"}, "hello"),
        ({"input_type": "other"}, "query: hello"),
    ]:
        assert vectors(await server.embed("Hello", **fields)) == vectors(
            await server.embed(tokenizer().encode(text).ids)
        )
    assert (await server.embed(HELLO_WORLD, prompt_name="query")).error["param"] == "prompt_name"


def test_a_vectors_numbers_are_written_as_rfc_8785_has_them():
    chance = random.Random(0)
    exact = [chance.uniform(-1, 1) * 10 ** chance.randint(-8, 1) for _ in range(5000)]
    vector = [*numbers(struct.pack("<5000f", *exact)), *exact, 0.0, -0.0, 1.0, -1.0, 0.5, 1e-4]
    assert canonical_event(vector) == rfc8785.dumps(vector)


def test_only_a_normalised_vector_is_normalised_again_and_zeros_stay_zeros():
    vector = struct.pack("<3f", 3, -4, 12)
    assert shortened(vector, 2, to_unit_length=True).hex() == "9a99193fcdcc4cbf"  # 0.6 and -0.8
    assert shortened(vector, 2, to_unit_length=False) == vector[:8]
    assert shortened(bytes(12), 2, to_unit_length=True) == bytes(8)


async def test_documents_are_ranked_by_the_score_of_each_pair_with_ties_to_the_first(serve):
    server = await serve(model=RERANKER)
    texts = ["A heron.", "A stork.", "", "A heron.", "a [ sep ] b"]
    pairs = tokenizer().encode_batch([("heron", text) for text in texts])
    scores = list(map(score, pairs))
    documents = [texts[0], {"text": texts[1], "id": 7}, *texts[2:4], "a [SEP] b"]
    answer = (await server.rerank(documents)).json
    order = [result["index"] for result in answer["results"]]
    assert [result["relevance_score"] for result in answer["results"]] == sorted(scores, reverse=True)
    assert ([scores[index] for index in order], order.index(3) - order.index(0)) == (sorted(scores, reverse=True), 1)
    assert [answer["results"][order.index(index)]["document"] for index in (0, 1)] == [{"text": texts[0]}, documents[1]]
    assert answer["usage"]["total_tokens"] == answer["meta"]["billed_units"]["input_tokens"] == sum(map(len, pairs))

    body = {"query": "heron", "documents": documents, "top_n": 2, "return_documents": False}
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        best = (await server.call("POST", path, json=body)).json["results"]
        assert best == [{"index": index, "relevance_score": scores[index]} for index in order[:2]]

    assert len((await server.rerank(documents, top_k=1)).json["results"]) == 1
    endless = await server.call("POST", "/v1/rerank", data=b'{"query": "a", "documents": [{"text": "a", "x": 1e999}]}')
    assert (endless.status, endless.error["param"]) == (400, "documents")

    async def only(document, query="heron", **fields):
        return (await server.rerank([document], query, **fields)).json["results"][0]["relevance_score"]

    assert await only({"title": "A", "body": "stork."}, rank_fields=["title", "body"]) == scores[1]
    assert await only(LONG, max_tokens_per_doc=4) == await only("word 0 word 1")
    assert await only(LONG, max_tokens_per_doc=4096) == score(tokenizer(WINDOW).encode("heron", LONG))
    for first, second in [(3, 90), (90, 3), (90, 90), (90, 80), (80, 90), (31, 31), (30, 40), (31, 30)]:
        pair = " ".join(LONG.split()[:first]), " ".join(LONG.split()[-second:])
        assert await only(pair[1], pair[0], truncate_prompt_tokens=-1) == score(tokenizer(WINDOW).encode(*pair))
    for bad, param in [(["a", LONG], "documents[1]"), ([{"title": "a"}], "documents[0]"), ([], "documents")]:
        refusal = await server.rerank(bad)
        assert (refusal.status, refusal.error["param"]) == (400, param)
