"""The audit log as a running gateway has it."""

from dataclasses import dataclass
from typing import Any, Protocol

from tenure.engine.audit.custody import Signer
from tenure.engine.audit.proving import NoteKey, Sign
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.writing import LogWriter
from tenure.verify.notes import SignedNote


class LiveReplay(Protocol):
    """The part of the watchdog's Auditor that request handlers use."""

    problems: dict[str, str]
    verdicts: dict[str, int]

    @property
    def lag_seconds(self) -> float: ...

    async def next_round(self) -> None: ...


class LiveTree(Protocol):
    """The part of the watchdog's TreeKeeper that request handlers use."""

    problem: str | None
    checkpoint: SignedNote | None

    async def next_checkpoint(self) -> None: ...


class LiveWitnessing(Protocol):
    """The part of the watchdog's Witnessing that request handlers use."""

    is_forked: bool

    def status(self) -> list[dict[str, Any]]: ...


@dataclass(frozen=True)
class LiveAudit:
    log: LogWriter
    auditor: LiveReplay
    inquiry: Inquiry
    signer: Signer
    digests: Digests
    tree: LiveTree
    log_key: NoteKey
    witnessing: LiveWitnessing

    def sign_for_tenants(self) -> Sign:
        return self.signer.for_tenants(self.log_key.private)

    @property
    def is_failing(self) -> bool:
        return not self.log.accepting or bool(self.auditor.problems)
