"""Tells whose token ids an embedding request has: the model's own, or OpenAI's, which LangChain sends by default.

Either kind would give a wrong vector if it were taken for the other. Most requests fit only one reading: their ids are
in its vocabulary, and are exactly what its tokenizer makes of their text. A short one can fit both. Then the reading
that is more like prose wins, by a margin that depends on who may have sent it, and a close call is refused.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from tenure.gateway.errors import ApiError
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.text import openai_tokens

Input = str | list[int]

_MOST_CHARACTERS = 4 << 20  # as many as a body could hold as text
_BEYOND_CHANCE = 32  # so many ids seldom fit a tokenizer that did not make them
_COMMON_IDS = 900  # OpenAI's ids below this are bytes and the commonest words, which few texts go without
_UNCOMMON_RUN = 8  # and hardly any text of so many tokens does
_JUDGED_TOKENS = 64  # of each input
_PLAIN = re.compile(rb" [A-Za-z]+|[ .,?!]|\d+")  # most tokens of prose, but only half of a vocabulary


def as_meant(inputs: list[Input], model: ServedModel, *, is_flat: bool, names_format: bool) -> list[Input]:
    """Returns `inputs` itself if its ids are the model's, or else with texts in the place of OpenAI's ids.

    LangChain always sends a list of lists, through an SDK that always names the `encoding_format`.
    """
    lists = {index: each for index, each in enumerate(inputs) if each and isinstance(each, list)}
    texts = _texts(lists)
    only_openais = [lists[index] for index in texts if not _spells_own_text(lists[index], model)]
    is_beyond_chance = sum(map(len, only_openais)) >= _BEYOND_CHANCE
    if not texts or len(texts) < len(lists):
        if is_beyond_chance:
            _refuse()
        return inputs

    is_like_langchain = names_format and not is_flat
    are_whole = all(map(model.inputs.is_whole, lists.values()))
    if are_whole and model.inputs.special_tokens > 1:  # text hardly ever spells them on both of its sides
        if only_openais and is_like_langchain:
            _refuse()
        return inputs
    decoded = [texts.get(index, each) for index, each in enumerate(inputs)]
    is_outside = max(map(max, lists.values())) >= len(model.vocabulary)
    if is_outside or is_beyond_chance or (only_openais and is_like_langchain):
        return decoded

    judged = [tokens[:_JUDGED_TOKENS] for tokens in lists.values()]
    count = sum(map(len, judged))
    # Ids that spell no text of the model's may still be its own, and count as ids that were picked by chance.
    own_oddity = count // 2 if only_openais else sum(_own_oddity(tokens, model) for tokens in judged)
    own_lead = sum(_oddity(map(openai_tokens.spelling, tokens)) for tokens in judged) - own_oddity
    if not is_like_langchain:
        is_own, is_openais = (own_lead >= 0, own_lead <= -2) if is_flat else (own_lead >= 1, own_lead <= -1)
    elif not are_whole and min(map(min, judged)) >= _COMMON_IDS:
        is_own, is_openais = own_lead >= 4 or count >= _UNCOMMON_RUN, own_lead <= (1 if count < 3 else 0)
    else:  # OpenAI's reading may be code or another language, so the model's can win only as prose
        is_prose = own_lead >= 2 and own_oddity <= count / 5
        is_own, is_openais = (is_prose, own_lead <= -1) if are_whole else (False, not is_prose)
    if is_own == is_openais:
        _refuse()
    return inputs if is_own else decoded


def _texts(lists: Mapping[int, list[int]]) -> dict[int, str]:
    """Of those lists that could be OpenAI's."""
    texts, characters = {}, 0
    for index, tokens in lists.items():
        if (text := openai_tokens.text_of(tokens)) is None:
            continue
        if (characters := characters + len(text)) > _MOST_CHARACTERS:
            raise ApiError(
                413, "request_too_large", f"The ids spell more than the limit of {_MOST_CHARACTERS} characters."
            )
        texts[index] = text
    return texts


def _spells_own_text(tokens: Sequence[int], model: ServedModel) -> bool:
    vocabulary, inside = model.vocabulary, model.inputs.inside(tokens)
    return max(tokens) < len(vocabulary) and vocabulary.encode(vocabulary.decode(inside), add_special=False) == inside


def _own_oddity(tokens: Sequence[int], model: ServedModel) -> int:
    vocabulary, inside = model.vocabulary, model.inputs.inside(tokens)
    return _oddity([vocabulary.first_spelling(inside[0]), *map(vocabulary.spelling, inside[1:])]) if inside else 0


def _oddity(spellings: Iterable[bytes]) -> int:
    """Counts the tokens that prose seldom has, such as parts of words and symbols. A first space counts twice."""
    first, *others = spellings
    return first.startswith(b" ") + sum(not _PLAIN.fullmatch(spelling) for spelling in (b" " + first, *others))


def _refuse() -> NoReturn:
    message = (
        f"These token ids could be this model's, or those of OpenAI's {openai_tokens.ENCODING}. Send text, as "
        "LangChain does with check_embedding_ctx_length=False. If they are this model's, send add_special_tokens: true."
    )
    raise ApiError(400, "invalid_token_id", message, param="input")
