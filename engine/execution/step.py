"""What passes between a scheduler, which plans and applies a step, and the executor, which runs it in between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tenure.engine.api import Adapter, Failure, Holder, Preempted, Sample
from tenure.engine.guards.admission import Admitted
from tenure.engine.kv.tables import Access, AdapterWrite, Holding, PageRef, PageTables, StateCopy, StepFacts
from tenure.engine.kv.transfer import Manifest, PageFrame

# A run is preempted if another's error may have spoilt its state, which must then be computed again.
RunResult = list[Sample] | Failure | Preempted

# Turns an adapter's stored bytes into a payload for each page, or raises if they do not have its digest.
AdapterPacker = Callable[[bytes, Adapter], Sequence[bytes]]


class Memo:
    """Holds the model runner's state for one sequence from step to step. It is dropped with the sequence (G8)."""

    tables: PageTables = ()
    pages: Any = ()  # the same tables, as the kernels take them
    processors: Any = None
    hidden: Any = None  # the last layer's output for the latest token, from which a next-token layer drafts


@dataclass(slots=True)
class Run(Access):
    """One sequence's tokens in a step, with the slots that they touch."""

    end: int = field(init=False)
    tokens: Sequence[int]
    sample_for: Admitted | None  # the request to sample a token for, or None for a chunk in the middle of a prompt
    generated: Sequence[int] = ()  # the sequence's output so far, for penalties and grammars
    score_for: Admitted | None = None  # set while a prompt's own log-probabilities are wanted
    memo: Memo | None = None
    by_model: int = field(default=0, kw_only=True)  # how many more tokens follow `tokens`, for the draft model to write
    # In a recheck, how many of the last tokens are output. The position before each is sampled again, as for a draft.
    resampled: int = field(default=0, kw_only=True)
    # Set if the run was planned ahead. Its one token is then the previous step's sample, which the executor fills in,
    # and this is that token's index in the output. The scheduler may add it to `generated` at any moment.
    follows: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.end = self.start + len(self.tokens) + self.by_model

    @property
    def guesses(self) -> int:
        """How many of the last tokens are compared with what the model samples for their positions."""
        return self.tentative + self.resampled

    @property
    def output_length(self) -> int:
        return len(self.generated) if self.follows is None else self.follows + 1

    def output_from(self, index: int) -> Sequence[int]:
        if self.follows is None:
            return self.generated[index:]
        return [*self.generated[index : self.follows], *self.tokens] if index <= self.follows else []

    def drafts_kept(self, results: Mapping[Holder, RunResult]) -> int:
        samples = results.get(self.holder) if self.tentative else None
        return len(samples) - 1 if isinstance(samples, list) else 0


class Departure(NamedTuple):
    """A page to copy out into a frame."""

    transfer: int
    manifest: Manifest
    group: int
    ref: PageRef
    position: int
    slots: int


class Arrival(NamedTuple):
    """A checked frame to copy into a page."""

    holder: Holder
    ref: PageRef
    position: int
    frame: PageFrame


@dataclass(frozen=True, slots=True)
class AdapterRead:
    """What came of reading an adapter for the pages of that generation. It never leaves its worker's process."""

    generation: int
    payloads: Sequence[bytes] = field(default=(), repr=False)  # one for each page, or none if it could not be read
    is_removed: bool = False


@dataclass(slots=True)
class Step:
    """The parts are executed in this order."""

    offloads: list[Departure] = field(default_factory=list)  # evicted pages, on their way to a tier
    scrubs: list[Holding] = field(default_factory=list)
    loads: list[tuple[AdapterWrite, bytes]] = field(default_factory=list, repr=False)
    arrivals: list[Arrival] = field(default_factory=list)
    copies: list[StateCopy] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    end_tokens: frozenset[int] = frozenset()  # a run that was planned ahead is left out if it would follow one of these
    state_groups: frozenset[int] = frozenset()  # their pages are read back after a scrub

    def __bool__(self) -> bool:
        moves = self.offloads or self.loads or self.arrivals or self.copies or self.departures
        return bool(self.runs or self.scrubs or moves)


@dataclass(slots=True)
class StepResult:
    facts: StepFacts
    samples: dict[Holder, list[Sample]]  # one for each run that asked, and one more for each draft that was kept
    frames: list[PageFrame]
    errors: dict[Holder, Failure | Preempted]
    offloaded: list[PageFrame]
