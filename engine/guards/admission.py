"""G2, final rejection: a request is admitted whole or not at all.

A rejection is an exception, not a mark on the request, so no queue can mistake a rejected request for a live one.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tenure.engine.api import ADAPTER_PAGE_RANK, Adapter, Holder, Rejected, Sampling, Submission, pages_for
from tenure.engine.guards import GuardTripped
from tenure.engine.kv.transfer import Manifest


@dataclass(frozen=True, slots=True)
class Admitted:
    request: int
    tenant: str
    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling
    seed: int
    cache_salt: str | None
    sequence: int
    choice: int
    is_watched: bool = False  # it will be rechecked
    model: str | None = None  # set if the server has several
    adapter: Adapter | None = None
    second_text: int | None = None

    @property
    def adapter_digest(self) -> str | None:
        return self.adapter.digest if self.adapter else None

    @property
    def ends_at_prefill(self) -> bool:
        """It generates nothing, so it needs no decode worker and no transfer. Its one output describes the prompt."""
        return not self.max_tokens


@dataclass(frozen=True, slots=True)
class Assignment:
    """One attempt at an admitted request. It is the only thing that a queue takes."""

    request: Admitted
    attempt: int
    transfer: int
    generated: tuple[int, ...] = ()  # the tokens that earlier attempts generated
    is_recheck: bool = False

    def __post_init__(self) -> None:
        if type(self.request) is not Admitted:
            raise GuardTripped("G2", f"a {type(self.request).__name__} was queued without admission")

    @property
    def holder(self) -> Holder:
        return Holder(self.request.request, self.request.sequence, self.attempt, self.is_recheck)

    @property
    def context(self) -> tuple[int, ...]:
        """What prefill must compute."""
        return self.request.prompt + self.generated

    @property
    def tokens(self) -> int:
        return len(self.request.prompt) + len(self.generated)

    def manifest(self, fingerprint: str) -> Manifest:
        digest = hashlib.blake2b(array("i", self.context), digest_size=16).digest()
        return Manifest(self.request.tenant, self.holder, fingerprint, self.tokens, digest, self.request.adapter_digest)


class Admission:
    def __init__(self, window: int, vocabulary: int, mint_seed: Callable[[], int], model: str | None = None) -> None:
        self.window = window
        self.model = model
        self._vocabulary = vocabulary
        self._mint_seed = mint_seed

    def admit_all(self, submissions: Iterable[Submission]) -> list[Admitted]:
        """The choices for one prompt differ only in their numbers, so the prompt is checked once for all of them."""
        admitted: list[Admitted] = []
        previous = None
        for submission in submissions:
            sequence, choice = submission.sequence, submission.choice
            if previous and choice and submission == replace(previous, sequence=sequence, choice=choice):
                admitted.append(replace(admitted[-1], sequence=sequence, choice=choice))
            else:
                admitted.append(self.admit(submission))
            previous = submission
        return admitted

    def admit(self, submission: Submission) -> Admitted:
        prompt, wanted, sampling = tuple(submission.prompt), submission.max_tokens, submission.sampling
        if not prompt:
            raise Rejected("empty_prompt", "The prompt is empty. It needs at least one token.")
        room = self.window - len(prompt)
        if room < (0 if wanted == 0 else 1):
            raise Rejected(
                "context_length_exceeded",
                f"The prompt is too long: it has {len(prompt)} tokens, and this model's maximum context length is "
                f"{self.window} tokens, for prompt and output together. Shorten the prompt.",
            )
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            index = next(i for i, token in enumerate(prompt) if not 0 <= token < self._vocabulary)
            raise Rejected(
                "invalid_token_id",
                f"Token {index} of the prompt is outside the vocabulary, whose ids are 0 to {self._vocabulary - 1}.",
            )
        if any(not 0 <= token < self._vocabulary for token, _ in sampling.logit_bias):
            raise Rejected(
                "invalid_token_id", f"logit_bias has an id outside the vocabulary, 0 to {self._vocabulary - 1}."
            )
        max_tokens = room if wanted is None else min(wanted, room)
        seed = self._mint_seed() if sampling.seed is None else sampling.seed
        return Admitted(
            request=submission.request,
            tenant=submission.tenant,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            seed=seed,
            cache_salt=submission.cache_salt,
            sequence=submission.sequence,
            choice=submission.choice,
            model=self.model,
            adapter=submission.adapter,
            second_text=submission.second_text,
        )

    def check_adapter(self, adapter: Adapter, tenant: str, pool_pages: int) -> None:
        """The dispatcher checks this against the smallest pool of adapters, and each worker against its own."""
        if adapter.tenant not in (None, tenant):
            raise Rejected("model_not_found", "There is no such adapter.")
        if pages_for(adapter.rank) > pool_pages:
            raise Rejected(
                "adapter_too_large",
                f"The adapter has rank {adapter.rank}, and this server has room for ranks up to "
                f"{pool_pages * ADAPTER_PAGE_RANK}. Its operator can raise --adapter-pages.",
            )

    def confirm(self, assignment: Assignment, pool_tokens: int) -> Assignment:
        """A worker's own check that the request is for its model and fits its pool. Failing it is final."""
        if assignment.request.model != self.model:
            raise GuardTripped("G2", f"a request for {assignment.request.model} reached a worker of {self.model}")
        if (tokens := assignment.tokens) > pool_tokens:
            raise GuardTripped("G2", f"a context of {tokens} tokens reached a pool of {pool_tokens}")
        return assignment
