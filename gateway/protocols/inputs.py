"""What the embedding and reranking routes share: their fields, and the refusal of an input that is too long."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tenure.engine.api import Sampling
from tenure.gateway.errors import ApiError
from tenure.gateway.generation.request import Generation
from tenure.gateway.protocols.fields import ModelRequest, User
from tenure.gateway.protocols.refused import refusing
from tenure.gateway.text.inputs import Cut
from tenure.gateway.text.vocabulary import Vocabulary

MAX_INPUTS = 2048
INLINE_CHARACTERS = 1000  # longer inputs are worth a thread
_SIDES = {"START": "left", "END": "right"}


def _as_cohere_writes(truncate: object) -> object:
    if isinstance(truncate, bool):
        return "END" if truncate else "NONE"
    return truncate.upper() if isinstance(truncate, str) else truncate


class InputsRequest(ModelRequest):
    REFUSED: ClassVar = {
        **refusing("stream", "vectors and scores are sent all at once", False),
        **refusing("use_activation activation", "the checkpoint's own activation always applies", True),
        **refusing("instruction chat_template chat_template_kwargs", "write it into the text itself", "", {}),
    }

    user: User | None = None
    cache_salt: str = Field("", max_length=1000)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="Cuts each input to this many tokens, or with -1 to the context window."
    )
    truncation_side: Literal["left", "right"] | None = None
    truncate: Annotated[
        Literal["NONE", "START", "END"],
        BeforeValidator(_as_cohere_writes, json_schema_input_type=bool | Literal["NONE", "START", "END"]),
    ] = Field("NONE", description="The side on which an input is cut, if it does not fit the context window.")

    @property
    def asks_for_cut(self) -> bool:
        return self.truncate_prompt_tokens is not None or self.truncate != "NONE"

    def cut(self, window: int, special_tokens: int, vocabulary: Vocabulary) -> Cut | None:
        if not self.asks_for_cut:
            return None
        asked = self.truncate_prompt_tokens
        if (most := window if asked is None or asked == -1 else asked) <= special_tokens:
            message = f"truncate_prompt_tokens: {most} leaves no room beside the {special_tokens} special tokens."
            raise ApiError(400, "invalid_parameter", message, param="truncate_prompt_tokens")
        side = self.truncation_side or _SIDES.get(self.truncate) or vocabulary.truncation_side
        return Cut(min(most, window), keeps_end=side == "left")

    def generation(self, prompts: Sequence[Sequence[int]], second_texts: Sequence[int | None] = ()) -> Generation:
        return Generation(prompts, 0, Sampling(), user=self.user, cache_salt=self.cache_salt, second_texts=second_texts)


def fitting(tokens: Sequence[int], window: int, param: str, described: str = "it has") -> Sequence[int]:
    """Returns the tokens of the input that `param` names, or raises if the model cannot take them."""
    if not tokens:
        raise ApiError(400, "empty_prompt", f"{param} is empty, and this model needs at least one token.", param=param)
    if len(tokens) > window:
        message = (
            f"{param} is too long: {described} {len(tokens)} tokens, and this model's maximum context length is "
            f'{window} tokens. Shorten it, or send "truncate_prompt_tokens": -1 to have it cut.'
        )
        raise ApiError(400, "context_length_exceeded", message, param=param)
    return tokens


def usage_of(prompt_tokens: int) -> dict[str, int]:
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
