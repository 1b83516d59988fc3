"""Replay's state and findings as JSON. Expiry signs both, and they are then all that is left of the expired records.

So they have a version, and a field that is not known is an error. To change a class of state.py, raise the version
here, and convert the one before it in records/older.py.
"""

import json
from typing import Literal, TypeVar

from pydantic import BaseModel

from tenure.engine.audit.records.older import versioned_replay
from tenure.engine.audit.replay.provenance import Findings
from tenure.engine.audit.replay.state import ReplayState


class _Versioned(BaseModel, extra="forbid", defer_build=True):
    version: Literal[2]


class StoredState(_Versioned):
    state: ReplayState


class StoredFindings(_Versioned):
    findings: Findings


_Stored = TypeVar("_Stored", bound=_Versioned)


def dump_state(state: ReplayState) -> str:
    return StoredState.model_construct(version=2, state=state).model_dump_json()


def parse_state(text: str) -> ReplayState:
    """Raises ValueError if the text is not a state."""
    return _parsed(StoredState, text).state


def dump_findings(findings: Findings) -> str:
    return StoredFindings.model_construct(version=2, findings=findings).model_dump_json()


def parse_findings(text: str) -> Findings:
    return _parsed(StoredFindings, text).findings


def _parsed(kind: type[_Stored], text: str) -> _Stored:
    if text.startswith('{"version":'):
        return kind.model_validate_json(text)
    try:
        return kind.model_validate(versioned_replay(json.loads(text)))
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("The text is neither replay's state nor its findings, in any version.") from error
