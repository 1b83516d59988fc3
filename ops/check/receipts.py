"""Checks the receipts of a Tenure server."""

import json
from dataclasses import dataclass

from tenure.engine.audit.errors import BadKey, BadSignature
from tenure.engine.audit.receipts.documents import Receipt
from tenure.engine.audit.records.signing import PublicKeys, check_signature, parse_public_keys
from tenure.ops.check.client import Client, HttpError
from tenure.ops.check.findings import CheckFailed, Result, ResultKind

_VERDICTS = {"exposed": ResultKind.LEAK, "crossed": ResultKind.LEAK, "blank": ResultKind.PROMPT_NOT_READ}


@dataclass(frozen=True)
class ReceiptCheck:
    _keys: PublicKeys

    @classmethod
    async def of(cls, client: Client) -> "ReceiptCheck":
        try:
            pem = (await client.call("/v1/signing-keys")).text
            return cls(parse_public_keys(pem.encode(), "The answer of /v1/signing-keys"))
        except BadKey as error:
            detail = f"{client.url} gave no signing key, so its receipts cannot be checked."
            raise CheckFailed(detail, ResultKind.BAD_RECEIPT) from error

    async def require_clean(self, request_id: str, client: Client) -> str:
        """Checks that the request's receipt is signed and says `clean`. Returns the tenant that it names."""
        subject = f"the receipt of {request_id}"
        try:
            signed = (await client.call(f"/v1/receipts/{request_id}")).json()
            receipt = check_signature(json.dumps(signed), self._keys, Receipt)
        except (BadSignature, HttpError) as error:
            raise CheckFailed(f"{subject} cannot be trusted: {error}", ResultKind.BAD_RECEIPT) from error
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
