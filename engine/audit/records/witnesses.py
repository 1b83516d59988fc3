"""A witness, as an operator names it and as a boot logs it: VERIFIER_KEY@URL."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from tenure.verify.errors import Refused
from tenure.verify.notes import Algorithm, VerifierKey

CLOCKS_MAY_DIFFER_SECONDS = 300  # a witness's and a server's

_FORM = "It should be VERIFIER_KEY@URL, as in witness.example+1a2b3c4d+BKey...@https://witness.example"


@dataclass(frozen=True)
class Witness:
    key: VerifierKey
    url: str | None = field(default=None, repr=False)  # it may hold a secret, so no message quotes it

    @classmethod
    def parse(cls, text: str) -> Self:
        """The URL may be left out. Raises ValueError."""
        if not (match := re.fullmatch(r"([^\s+]+\+[0-9a-f]{8}\+[\w+/=]+)(?:@(\S+))?", text.strip())):
            raise ValueError(_FORM)
        try:
            key = VerifierKey.parse(match[1])
        except Refused as error:
            raise ValueError(str(error).rstrip(".")) from error
        if key.algorithm is Algorithm.ED25519:
            raise ValueError(f"{key.name!r} has a log's key, and not a witness's. `tenure witness key` prints one")
        if match[2] and not _is_web_address(match[2]):
            raise ValueError(f"The URL of {key.name!r} should be http://HOST:PORT or https://HOST, and any path")
        return cls(key, match[2])

    @property
    def name(self) -> str:
        return self.key.name

    def logged(self) -> str:
        """It leaves out a URL that has a user, a path or a query, since any of those may be a secret."""
        is_bare = self.url and re.fullmatch(r"\w+://[^/?#@]+/?", self.url)
        return f"{self.key}@{self.url}" if is_bare else str(self.key)


def _is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
