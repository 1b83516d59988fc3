"""Executes a step on the model thread, and reports what it really did (A2).

Nothing else touches a pool's memory.
"""

import logging
import traceback
from collections.abc import Sequence
from typing import Protocol

from tenure.engine.api import Sample
from tenure.engine.audit.facts import Holder
from tenure.engine.audit.recorder import Access, Move, StepFacts
from tenure.engine.frames import PageFrame, checksum
from tenure.engine.step import Run, Step, StepResult

log = logging.getLogger(__name__)


class Memory(Protocol):
    @property
    def pages(self) -> int: ...

    @property
    def page_size(self) -> int: ...

    def gather(self, page: int, slots: int) -> bytes: ...

    def scatter(self, page: int, slots: int, payload: bytes) -> None: ...

    def zero(self, page: int) -> None: ...


class Runner(Protocol):
    def run(self, runs: Sequence[Run]) -> dict[Holder, Sample]:
        """A sample for each run that asks for one, unless its logits are no distribution."""


class Executor:
    def __init__(self, memory: Memory, runner: Runner) -> None:
        self.memory = memory
        self.runner = runner

    def execute(self, step: Step) -> StepResult:
        for holding in step.scrubs:
            for ref in holding.table:
                self.memory.zero(ref.page)

        received = []
        for holder, ref, position, frame in step.arrivals:
            self.memory.scatter(ref.page, frame.slots, frame.payload)
            received.append(Move(holder, ref, frame.slots, position, frame.transfer, frame.position))

        samples, errors = self._run(step.runs) if step.runs else ({}, {})
        accessed = [Access(run.holder, run.table, run.start, len(run.tokens)) for run in step.runs]

        frames, sent = [], []
        for transfer, manifest, ref, position, slots in step.departures:
            if manifest.holder not in errors:
                payload = self.memory.gather(ref.page, slots)
                frames.append(
                    PageFrame(transfer, manifest, position, slots, payload, checksum(payload, transfer, position))
                )
                sent.append(Move(manifest.holder, ref, slots, position, transfer))
        return StepResult(StepFacts(step.scrubs, received, accessed, sent), samples, frames, errors)

    def _run(self, runs: Sequence[Run]) -> tuple[dict[Holder, Sample], dict[Holder, str]]:
        try:
            samples = self.runner.run(runs)
        except Exception as error:
            if len(runs) == 1:
                # An exception's message may quote tokens (A5). Its type and place cannot.
                log.error("%s in a step:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
                return {}, {runs[0].holder: f"the model raised {type(error).__name__}"}
            # Alone, each run writes the same bits again (G8), and only the culprit fails.
            results = [self._run([run]) for run in runs]
            return (
                {holder: sample for samples, _ in results for holder, sample in samples.items()},
                {holder: problem for _, errors in results for holder, problem in errors.items()},
            )
        unanswered = [run.holder for run in runs if (run.sample_for or run.score_for) and run.holder not in samples]
        return samples, dict.fromkeys(unanswered, "its logits are not finite, or its grammar cannot go on")
