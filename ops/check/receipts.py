"""Checks the receipts of a Tenure server."""

import json
from dataclasses import dataclass

from tenure.ops.check.client import Client, HttpError
from tenure.ops.check.findings import CheckFailed, Result, ResultKind
from tenure.verify.documents import SignedReceipt, opened, read_as
from tenure.verify.errors import Refused
from tenure.verify.signatures import PublicKeys, pem_keys

_VERDICTS = {"exposed": ResultKind.LEAK, "crossed": ResultKind.LEAK, "blank": ResultKind.PROMPT_NOT_READ}


@dataclass(frozen=True)
class ReceiptCheck:
    _keys: PublicKeys

    @classmethod
    async def of(cls, client: Client) -> "ReceiptCheck":
        try:
            pem = (await client.call("/v1/signing-keys")).text
            return cls(pem_keys(pem.encode(), "The answer of /v1/signing-keys"))
        except Refused as error:
            detail = f"{client.url} gave no signing key, so its receipts cannot be checked."
            raise CheckFailed(detail, ResultKind.BAD_RECEIPT) from error

    async def require_clean(self, request_id: str, client: Client) -> str:
        """Checks that the request's receipt is signed and says `clean`. Returns the tenant that it names."""
        subject = f"the receipt of {request_id}"
        try:
            signed = (await client.call(f"/v1/receipts/{request_id}")).json()
            receipt = read_as(SignedReceipt, opened(json.dumps(signed), self._keys, "receipt"))
        except (Refused, HttpError) as error:
            raise CheckFailed(f"{subject} does not verify. {error}", ResultKind.BAD_RECEIPT) from error
        if receipt.request_id != request_id:
            raise CheckFailed(f"{subject} is about another request", ResultKind.BAD_RECEIPT)
        if (verdict := receipt.verdict) != "clean":
            raise CheckFailed(f"{subject} says {verdict}", _VERDICTS.get(verdict, ResultKind.BAD_RECEIPT))
        return receipt.tenant

    async def is_private(self, *, mine: str, theirs: str, own: Client, neighbour: Client) -> Result:
        """`mine` and `theirs` are the ids of one response to each of the clients."""
        if await self.require_clean(mine, own) == await self.require_clean(theirs, neighbour):
            raise CheckFailed("both keys are the same tenant's. --neighbour-key must be another's")
        if (status := (await neighbour.call(f"/v1/receipts/{mine}")).status) != 404:
            kind = ResultKind.LEAK if status == 200 else ResultKind.ERROR
            return Result(kind, f"the neighbour got HTTP {status} for the receipt of {mine}, and should get 404")
        return Result()
