"""Work that a server does once as it starts, and that hundreds of servers in the tests' own process would repeat."""

import functools

import pytest
from llguidance import LLTokenizer

from tenure.gateway.chat import grammar


@pytest.fixture(scope="session", autouse=True)
def each_vocabulary_is_indexed_once():
    @functools.lru_cache(8)
    def index(definition, size, end_tokens):
        return LLTokenizer(definition, size, list(end_tokens) or None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar, "LLTokenizer", lambda definition, size, ends: index(definition, size, tuple(ends or ())))
        yield
