"""The internal form of a request, to which every API is translated."""

from collections.abc import Sequence
from typing import NamedTuple

from tenure.engine.api import Sampling
from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.gateway.chat.formats import BARE_JSON
from tenure.gateway.chat.parsing.style import Style


class Generation(NamedTuple):
    prompts: Sequence[Sequence[int]]
    max_tokens: int | None
    sampling: Sampling
    stops: Sequence[str] = ()
    user: str | None = None
    cache_salt: str | None = ""  # None bypasses the prefix cache
    choices: int = 1  # how many completions to generate for each prompt
    echo: bool = False  # the reply repeats the prompt in each choice
    style: Style = Style(BARE_JSON)  # how the output divides into parts. By default it is all text.


class FirstRun(NamedTuple):
    """All that an earlier response depended on besides its request, for an exchange that reproduces it."""

    started: int  # a chat template may show the date
    window: int  # a reply may say that it was reached
    seed: int
    max_tokens: Sequence[int]  # for each choice, since the tenant's limits or its client may have cut it short
    sampling_defaults: SamplingDefaults  # the checkpoint's file or the server's setting may have changed since
