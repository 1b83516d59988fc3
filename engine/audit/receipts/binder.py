"""Takes the digests that make up a response's binding, as the response is sent."""

import hashlib
import secrets
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tenure.engine.audit.receipts.bindings import MARK_BYTES, Binding, ChoiceTrail, SamplingDefaults
from tenure.engine.audit.receipts.key_order import key_order
from tenure.verify.canonical import DIGEST_BYTES, LinesDigest, canonical_request


class Trail:
    """One choice's delivered tokens, each with a digest of all tokens up to it."""

    def __init__(self, key: bytes, *, with_logprobs: bool) -> None:
        self.tokens = array("i")
        self.hit_limit = False
        self.has_scores = False  # of the prompt, or else its vector
        self._digests = bytearray()
        self._state = hashlib.blake2b(key=key, digest_size=DIGEST_BYTES)
        self._with_logprobs = with_logprobs

    def add(self, samples: Iterable[Sequence[Any]], prompt_scores: object, *, hit_limit: bool) -> None:
        """Each sample begins with its token, that token's log-probability, and the alternatives to it."""
        self.hit_limit = hit_limit
        if prompt_scores:
            self.has_scores = True
            self._state.update(msgspec.msgpack.encode(prompt_scores))
        for sample in samples:
            self._state.update(msgspec.msgpack.encode(sample[:3] if self._with_logprobs else sample[0]))
            self._digests += self._state.digest()
            self.tokens.append(sample[0])

    def summary(self) -> ChoiceTrail:
        marks = (self._digests[start : start + MARK_BYTES] for start in range(0, len(self._digests), DIGEST_BYTES))
        return ChoiceTrail(b"".join(marks), self._state.digest(), self.hit_limit)

    def first_difference(self, served: ChoiceTrail) -> int | None:
        """The index of the first token that is not as it was served. This trail may go on beyond that one."""
        length = served.tokens
        for index in range(length):
            mark = served.marks[index * MARK_BYTES : (index + 1) * MARK_BYTES]
            if not self._digests.startswith(mark, index * DIGEST_BYTES):
                return index
        if (
            not length
        ):  # either the prompt was only scored or embedded, or the stream was cut before this choice's first token
            return 0 if served.hit_limit and self._state.digest() != served.digest else None
        return None if self._digests[: length * DIGEST_BYTES].endswith(served.digest) else length - 1


class Binder:
    """Building one takes time in proportion to the body's size.

    A digest of each token or event would let whoever has the salt recover the output, by guessing one token at a time.
    So those digests also depend on the request's whole body. Whoever has that can compute the output anyway.
    """

    def __init__(self, route: str, body: dict[str, Any], salt: bytes | None, *, streamed: bool) -> None:
        self.trails: list[Trail] = []
        self.input_digest = b""
        self.events = 0
        self.adapter: str | None = None  # its digest
        self._route = route
        self._streamed = streamed
        self._salt = salt or secrets.token_bytes(DIGEST_BYTES)
        self._key_order = key_order(body)
        request = canonical_request(body)
        self._so_far = LinesDigest(self._salt, [request])
        self._request_digest = self._so_far.value()
        self._trail_key = LinesDigest(self._salt, [b"tokens", request]).value()
        self._response = LinesDigest(self._salt)
        self._prefixes = bytearray()

    def begin(
        self, given: object, fingerprint: str, seed: int, defaults: SamplingDefaults, *, choices: int, logprobs: bool
    ) -> None:
        """`given` is all that the model is given. `logprobs` says that the client is sent log-probabilities."""
        self._fingerprint, self._seed, self._defaults = fingerprint, seed, defaults
        self.input_digest = LinesDigest(self._salt, [b"input", msgspec.msgpack.encode(given)]).value()
        self.trails = [Trail(self._trail_key + number.to_bytes(4), with_logprobs=logprobs) for number in range(choices)]

    def add(self, events: Iterable[bytes]) -> None:
        """Notes the canonical forms of events that are about to be sent. Their tokens are added to `trails`."""
        for event in events:
            self.events += 1
            self._response.add(event)
            self._so_far.add(event)
            self._prefixes += self._so_far.value()

    def binding(self, *, completed: bool) -> Binding:
        starts = range(0, len(self._prefixes) if self._streamed and not completed else 0, DIGEST_BYTES)
        return Binding(
            self._route,
            self._fingerprint,
            self._seed,
            self._salt,
            self._request_digest,
            self._response.value() if self.events else None,
            self.events if self._streamed else None,
            [bytes(self._prefixes[start : start + DIGEST_BYTES]) for start in starts],
            self._key_order,
            self.input_digest,
            [trail.summary() for trail in self.trails],
            self._defaults,
            self.adapter,
        )
