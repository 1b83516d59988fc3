"""Turns a request into the sequences that the engine is given."""

import dataclasses
import itertools
from collections.abc import Iterator

from tenure.engine.api import Submission
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.identity import Identity
from tenure.gateway.generation.request import Generation
from tenure.gateway.tenancy.user_caches import UserCaches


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
    generation: Generation, request: int, *, tenant: str, salt: str | None, seed: int, may_speculate: bool
) -> Iterator[Submission]:
    """One for each choice. A minted seed grows by one from prompt to prompt, so that equal prompts can differ."""
    asked, sequences = generation.sampling, itertools.count()
    for number, prompt in enumerate(map(tuple, generation.prompts)):
        own_seed = seed + number if asked.seed is None else asked.seed
        sampling = dataclasses.replace(asked, seed=own_seed, speculate=asked.speculate and may_speculate)
        for choice in range(generation.choices):
            yield Submission(request, tenant, prompt, generation.max_tokens, sampling, salt, next(sequences), choice)
