"""Tells whose token ids an embedding request has: the model's own, or OpenAI's, which LangChain sends by default.

Either kind would give a wrong vector if it were taken for the other. The model's own have its special tokens around
them, if it has any. OpenAI's have none, and are exactly what OpenAI's tokenizer makes of their text.
"""

from collections.abc import Mapping
from typing import NoReturn

from tenure.gateway.errors import ApiError
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.text.openai_tokens import ENCODING, text_of

Input = str | list[int]

_MOST_CHARACTERS = 4 << 20  # as many as a body could hold as text


def as_meant(inputs: list[Input], model: ServedModel) -> list[Input]:
    """Returns `inputs` itself if its ids are the model's, or else with texts in the place of OpenAI's ids."""
    lists = {index: each for index, each in enumerate(inputs) if each and isinstance(each, list)}
    are_whole = all(map(model.inputs.is_whole, lists.values()))
    if not (texts := _texts(lists)):
        if not are_whole:
            _refuse(f"they lack this model's special tokens, and are not those of OpenAI's {ENCODING}")
        return inputs
    if are_whole:
        # Text hardly ever spells a model's special tokens on both of its sides. With fewer, both readings are likely.
        spell_own_text = all(_spells_own_text(tokens, model) for tokens in lists.values())
        if spell_own_text != (model.inputs.special_tokens > 1):
            _refuse(f"they could be this model's, or those of OpenAI's {ENCODING}")
        if spell_own_text:
            return inputs
    return [texts.get(index, each) for index, each in enumerate(inputs)]


def _texts(lists: Mapping[int, list[int]]) -> dict[int, str]:
    """It is empty unless every list could be OpenAI's."""
    texts, characters = {}, 0
    for index, tokens in lists.items():
        if (text := text_of(tokens)) is None:
            return {}
        if (characters := characters + len(text)) > _MOST_CHARACTERS:
            raise ApiError(
                413, "request_too_large", f"The ids spell more than the limit of {_MOST_CHARACTERS} characters."
            )
        texts[index] = text
    return texts


def _spells_own_text(whole: list[int], model: ServedModel) -> bool:
    vocabulary, tokens = model.vocabulary, model.inputs.inside(whole)
    return max(whole) < len(vocabulary) and vocabulary.encode(vocabulary.decode(tokens), add_special=False) == tokens


def _refuse(problem: str) -> NoReturn:
    message = (
        f"It is not clear whose token ids these are: {problem}. Send text, as LangChain does with "
        "check_embedding_ctx_length=False. If they are this model's ids, say so with `add_special_tokens`."
    )
    raise ApiError(400, "invalid_token_id", message, param="input")
