"""The internal form of a request, to which every API is translated, and the sequences that the engine runs for it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenure.engine.api import Adapter, Sampling, Submission
from tenure.engine.audit.receipts.bindings import ChoiceTrail, SamplingDefaults
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.identity import Identity
from tenure.gateway.chat.formats import BARE_JSON
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.errors import ApiError
from tenure.gateway.tenancy.accounts import UserCaches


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
    second_texts: Sequence[int | None] = ()  # for a reranker: where each prompt's tokens of the second type begin


class FirstRun(NamedTuple):
    """All that an earlier response depended on besides its request, for an exchange that reproduces it."""

    model: str  # the name that the reply gave
    started: int  # a chat template may show the date
    window: int  # a reply may say that it was reached
    seed: int
    choices: Sequence[ChoiceTrail]
    sampling_defaults: SamplingDefaults  # the checkpoint's file or the server's setting may have changed since
    adapter: Adapter | None = None

    def limited(self, submissions: Sequence[Submission]) -> list[Submission]:
        """Each may go one token further than it was served, which shows whether it really ended there.

        The exception is a choice that the tenant's limits ended. They end only those that have no `max_tokens`.
        """
        if len(submissions) != len(self.choices):
            message = f"It has {len(submissions)} choices, and the receipt lists {len(self.choices)}."
            raise ApiError(400, "invalid_parameter", message)
        limited = []
        for submission, served in zip(submissions, self.choices, strict=True):
            most, room = submission.max_tokens, max(0, self.window - len(submission.prompt))
            if most is None:
                most = max(1, served.tokens) if served.hit_limit else room
            limited.append(dataclasses.replace(submission, max_tokens=min(most, room, served.tokens + 1)))
        return limited


def cache_salt(generation: Generation, caches: UserCaches, identity: Identity, digests: Digests) -> str | None:
    """Names the part of its tenant's prefix cache that the request may use. None keeps it out of the cache."""
    if generation.cache_salt is None or (caches is UserCaches.ISOLATED and not generation.user):
        return None
    if caches is UserCaches.SHARED:
        user = "everyone"
    else:
        user = digests.user(identity.salt, generation.user) if generation.user else "nobody"
    # The pseudonym keeps a new tenant away from the cached pages of an erased one that had the same name.
    return f"{identity.pseudonym} {user} {generation.cache_salt}"


def submissions_of(
    generation: Generation,
    request: int,
    *,
    tenant: str,
    salt: str | None,
    seed: int,
    may_speculate: bool,
    adapter: Adapter | None,
) -> Iterator[Submission]:
    """One for each choice. A minted seed grows by one from prompt to prompt, so that equal prompts can differ."""
    asked, sequences = generation.sampling, itertools.count()
    for number, prompt in enumerate(map(tuple, generation.prompts)):
        own_seed = seed + number if asked.seed is None else asked.seed
        sampling = dataclasses.replace(asked, seed=own_seed, speculate=asked.speculate and may_speculate)
        for choice in range(generation.choices):
            yield Submission(
                request,
                tenant,
                prompt,
                generation.max_tokens,
                sampling,
                salt,
                next(sequences),
                choice,
                adapter=adapter,
                second_text=generation.second_texts[number] if generation.second_texts else None,
            )
