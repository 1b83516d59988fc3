"""The client's side of c2sp.org/tlog-witness. It trusts nothing that a witness sends, and never quotes it."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from http import HTTPStatus
from typing import Self
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from tenure.engine.audit.records.witnesses import Witness
from tenure.verify.checkpoints import NUMBER
from tenure.verify.errors import Refused
from tenure.verify.notes import SignedNote, encoded

_PATIENCE_SECONDS = 10
_MOST_BYTES = 128 << 10  # an ML-DSA cosignature takes about 3,300
_LOOPBACK = "localhost", "127.0.0.1", "::1"
_MEANINGS: dict[int, str] = {
    HTTPStatus.NOT_FOUND: "It does not know this log. Check its URL, and give it the key from `tenure audit log-key`.",
    HTTPStatus.FORBIDDEN: "It refuses this log's signature. Give it the key from `tenure audit log-key`.",
}


class WitnessFailed(Exception):
    """The message is a sentence about the witness."""


class OtherSize(Exception):
    """The witness says that the last tree that it cosigned has this size."""

    def __init__(self, size: int) -> None:
        self.size = size


class Inconsistent(Exception):
    """The witness says that the tree does not extend the last one that it cosigned."""


class WitnessClient:
    def __init__(self, witness: Witness, patience_seconds: float = _PATIENCE_SECONDS) -> None:
        self._key = witness.key
        self._url = str(witness.url)
        self._patience_seconds = patience_seconds

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(self._patience_seconds),
            headers={"accept-encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=urlsplit(self._url).hostname not in _LOOPBACK,  # for HTTPS_PROXY
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def add_checkpoint(self, checkpoint: SignedNote, *, old_size: int, proof: Sequence[bytes]) -> SignedNote:
        """Returns the checkpoint with the witness's cosignature, which is valid."""
        body = "\n".join([f"old {old_size}", *map(encoded, proof), "", str(checkpoint)])
        status, text = await self._call("POST", "add-checkpoint", body.encode())
        if status == HTTPStatus.CONFLICT and re.fullmatch(NUMBER, text.strip()):
            raise OtherSize(int(text))
        if status == HTTPStatus.UNPROCESSABLE_ENTITY:
            raise Inconsistent
        if status != HTTPStatus.OK:
            raise WitnessFailed(_MEANINGS.get(status, f"It answers with the status {status}."))
        try:
            lines = SignedNote.parse(f"{checkpoint.text}\n{text}").signatures
            own = [each for each in lines if (each.name, each.key_id) == (self._key.name, self._key.id)]
            cosigned = SignedNote(checkpoint.text, (*checkpoint.signatures, *own[:1]))
            if cosigned.signed_at(self._key):
                return cosigned
        except Refused:
            pass
        raise WitnessFailed("Its answer has no valid cosignature under the key that --witness gives.")

    async def latest_checkpoint(self, origin: str) -> str | None:
        """It is not verified. A witness need not offer this, and may be an hour late with it."""
        status, text = await self._call("GET", f"{sha256(origin.encode()).hexdigest()}/checkpoint")
        return text if status == HTTPStatus.OK else None

    async def _call(self, method: str, path: str, body: bytes | None = None) -> tuple[int, str]:
        """A library's own message may hold the URL, so none is passed on."""
        try:
            url = URL(self._url).joinpath(path).with_query(URL(self._url).query)
            async with self._http.request(method, url, data=body, allow_redirects=False) as response:
                received = bytearray()
                async for chunk in response.content.iter_any():
                    if len(received := received + chunk) > _MOST_BYTES:
                        raise WitnessFailed(f"Its answer is longer than {_MOST_BYTES} bytes.")
                return response.status, received.decode(errors="replace")
        except TimeoutError:
            raise WitnessFailed(f"It does not answer within {self._patience_seconds} s.") from None
        except aiohttp.ClientSSLError:
            raise WitnessFailed("Its TLS certificate cannot be verified, or it does not speak TLS.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else type(error).__name__
            raise WitnessFailed(f"It cannot be reached: {cause}.") from None
