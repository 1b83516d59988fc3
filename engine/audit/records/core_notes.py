"""The notes that the engine's core writes. It must run on a GPU machine without msgspec, so they are dataclasses."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, Self

from tenure.engine.audit.records.facts import Rule


@dataclass(frozen=True, kw_only=True)
class CoreNote:
    kind: ClassVar[str]
    version: Literal[1] = 1

    def fields(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises TypeError or ValueError for a version or a field that is not known, and for a wrong type."""
        import msgspec

        return msgspec.convert(cls(**json.loads(text)).fields(), cls)


@dataclass(frozen=True)
class PoolDeclared(CoreNote):
    """Which cache group a pool holds. It is the record that follows the pool's PoolFact."""

    kind = "cache_group"
    pool: int
    name: str
    rule: Rule
    window: int = 0


@dataclass(frozen=True)
class RankDigests(CoreNote):
    """One digest for each rank of a worker, of all that it has done up to this step."""

    kind = "ranks"
    worker: int
    step: int
    digests: Sequence[str]
