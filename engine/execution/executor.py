"""Executes a step on the model thread, and reports what it really did (A2). Nothing else touches a pool's memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tenure.engine.api import Holder
from tenure.engine.execution.culprits import failing_only_culprits
from tenure.engine.execution.step import Departure, Run, RunResult, Step, StepResult
from tenure.engine.kv.tables import Holding, Move, StepFacts
from tenure.engine.kv.transfer import PageFrame, checksum
from tenure.engine.ranks.group import RankGroup
from tenure.kernels.pool import Memory, Payload


class Runner(Protocol):
    on_launch: Callable[[], None]  # a runner with a device calls this once that has been given the forward pass

    def run(self, runs: Sequence[Run]) -> Mapping[Holder, RunResult]:
        """A result for each run that asks for a sample or for scores.

        A run with guesses gets a sample for each of their positions, up to the first that differs from its guess.
        States take in only the tokens that stand, so a rejected draft leaves nothing in them. If this raises for
        several runs, no state has changed, and each can be run again. That writes the same KV again (G8).
        """


class Executor:
    def __init__(
        self,
        memories: Sequence[Memory],
        runner: Runner,
        rank_group: RankGroup | None = None,
        *,
        frames_leave: bool = False,
        adapter_memory: Memory | None = None,
    ) -> None:
        """`frames_leave` says that frames go to another process, so their payloads must be copied off the device."""
        self._frames_leave = frames_leave
        self.memories = list(memories)  # one for each cache group
        self.adapter_memory = adapter_memory
        self.runner = runner
        self.rank_group = rank_group  # given if the memories and the model are split over several ranks

    def execute(self, step: Step, previous: StepResult | None = None) -> StepResult:
        """`previous` is the result of the step before, if this one was planned while that ran."""
        runs = _with_their_tokens(step, previous) if previous else step.runs
        memories = [*self.memories, self.adapter_memory] if self.adapter_memory else self.memories
        # One page at a time is copied off the device, which may have no room for all of them.
        offloaded = [_frame(one, bytes(memories[one.group].gather(one.ref.page, one.slots))) for one in step.offloads]
        for holding in step.scrubs:
            for ref in holding.pages:
                memories[holding.group].zero(ref.page)
        for write, part in step.loads:
            memories[len(self.memories)].scatter(write.ref.page, 1, part)

        received = []
        for holder, ref, position, frame in step.arrivals:
            memories[frame.group].scatter(ref.page, frame.slots, frame.payload)
            received.append(Move(holder, frame.group, ref, frame.slots, position, frame.transfer, frame.position))
        for _, group, source, target, _ in step.copies:
            memories[group].scatter(target.page, 1, memories[group].gather(source.page, 1))

        results = failing_only_culprits(self.runner.run, runs) if runs else {}
        samples = {holder: result for holder, result in results.items() if isinstance(result, list)}
        errors = {holder: result for holder, result in results.items() if not isinstance(result, list)}

        rejected = {run.holder: run.tentative - run.drafts_kept(results) for run in runs if run.tentative}

        # All are copied out before any is read, so that a GPU is waited for once and not once for each page.
        leaving = [one for one in step.departures if one.manifest.holder not in errors]
        copies = [memories[one.group].gather(one.ref.page, one.slots) for one in leaving]
        frames = list(map(_frame, leaving, map(bytes, copies) if self._frames_leave else copies))
        sent = list(map(_move, leaving))
        scrubbed, unscrubbed = self._read_back(step)
        # Finishing waits for a device or for other ranks, so a step that changes no adapter's page spares that pool.
        changes_adapters = step.loads or any(holding.group == len(self.memories) for holding in step.scrubs)
        for memory in memories if changes_adapters else self.memories:
            memory.finish()
        ranks = self.rank_group.digests if self.rank_group else ()
        loaded = [write for write, _ in step.loads]
        facts = StepFacts(scrubbed, received, step.copies, runs, sent, rejected, ranks, unscrubbed, loaded)
        if offloaded:
            facts = facts._replace(offloaded=list(map(_move, step.offloads)))
        return StepResult(facts, samples, frames, errors, offloaded)

    def _read_back(self, step: Step) -> tuple[list[Holding], list[Holding]]:
        """The step's scrubs that worked, and those that did not. Only a state is read before it is written (G5)."""
        scrubbed, unscrubbed = list[Holding](), list[Holding]()
        for holding in step.scrubs:
            if holding.group not in step.state_groups:
                scrubbed.append(holding)
                continue
            for ref in holding.pages:
                is_zero = self.memories[holding.group].is_zero(ref.page)
                (scrubbed if is_zero else unscrubbed).append(holding._replace(pages=(ref,)))
        return scrubbed, unscrubbed


def _frame(departure: Departure, payload: Payload) -> PageFrame:
    transfer, manifest, group, _, position, slots = departure
    return PageFrame(transfer, manifest, group, position, slots, payload, checksum(payload, transfer, group, position))


def _move(departure: Departure) -> Move:
    transfer, manifest, group, ref, position, slots = departure
    return Move(manifest.holder, group, ref, slots, position, transfer)


def _with_their_tokens(step: Step, previous: StepResult) -> list[Run]:
    """Leaves out the runs whose sequences have failed or ended in the previous step."""
    runs = []
    for run in step.runs:
        if run.follows is not None:
            if not (samples := previous.samples.get(run.holder)):
                continue
            run.tokens = [token := samples[0].token]
            if token in step.end_tokens and run.sample_for and not run.sample_for.sampling.ignore_eos:
                continue
        runs.append(run)
    return runs
