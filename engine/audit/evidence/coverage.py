"""The one rule for how far an answer may reach (A8): what period the evidence covers, and where it has gaps.

A checkpoint is a server's signed statement that all it had delivered by then is in the log. So the evidence reaches
from the log's first record to the last moment for which every server has signed. Nothing else moves those ends: not the
clock, not the question, and not a record that was added later, such as the record of a question.

A page lives no longer than its boot (one run of a server or worker). So damage to a boot's chain makes a gap of that
boot's whole life, since a missing read could have been of anything that the boot held, and makes no gap elsewhere.
A fault that the log cannot show makes a gap of the life of every boot that it puts in doubt.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tenure.engine.audit.evidence.holders import NameHistory
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.log.control import Registration
from tenure.engine.audit.log.faults import Fault
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

# These reasons go into tenants' notices, so they name no boot, no request and no count.
_BEFORE = "The log had not begun."
_AFTER = "The evidence ends before this."
_DAMAGED = "Part of the log for this time is missing, or could not be verified."
_UNSIGNED = "No signed checkpoint vouches for the log of this time."
_UNCLOSED = (
    "A server never closed its log, and did not answer for it. It crashed, or the log was cut or copied while it ran. "
    "Its last responses may be missing, and those could have read anything that it had served."
)
_CUT_COPY = "This copy held later evidence when it was made."
_RESTORED = (
    "The log was restored from a backup or a copy, or cut back. Whatever was served after its new end is missing."
)
_LOST = "The log of this time was lost."
_EXPIRED = "The log of this time has expired, and was deleted."
_FAULTY = (
    "A response came out differently when it was computed again. So the server may have read other memory than its "
    "log shows."
)
_OTHER_HOLDER: dict[bool | None, str] = {
    True: "This tenant did not exist yet. Its name had an earlier holder, of whom this answer says nothing.",
    None: "This tenant did not exist yet. Its name may have had an earlier holder, of whom this answer says nothing.",
}
_SPLIT = "This tenant was erased, so its records from before and after the upgrade to format 2 cannot be joined."

_STEP_NOTICED_MS = 10_000  # a server records a jump of its clock well within this time


class Gap(NamedTuple):
    """A time for which nobody can be cleared."""

    period: Period
    reason: str
    hides_responses: bool = True  # if False, the log appears whole for this time, but no signature proves it

    def shown(self) -> dict[str, Any]:
        return {**self.period.shown(), "reason": self.reason, "responses_may_be_missing": self.hides_responses}


@dataclass(frozen=True)
class Coverage:
    began: int | None  # the time of the log's first record
    signed: Period | None  # the period that the signatures reach, if there are any
    gaps: tuple[Gap, ...]
    crashes: tuple[Period, ...]  # from a crashed server's last checkpoint until its successor closed its chain

    @classmethod
    def of(cls, found: Survey, *, live: bool) -> "Coverage":
        """`live` says that every server whose chain is open has just signed a new checkpoint."""
        servers = found.servers
        unsigned = [boot for boot in servers if found.chains[boot.chain].is_unsigned]
        signed_control = max((checkpoint.control_seq for checkpoint in found.checkpoints), default=0)
        unfinished = [
            boot for boot in servers if not boot.closed_by or (boot.closed_by > signed_control and boot not in unsigned)
        ]
        signed = _signed_period(found, servers, unfinished)
        through = _last_moment(signed)

        gaps = [Gap(Period(), _UNSIGNED, hides_responses=False)] if not signed else []
        for boot in unsigned if signed else ():
            successor = next((b.opened for b in servers if boot.closed_by and b.chain > boot.closed_by), None)
            gaps.append(Gap(Period(boot.opened, successor), _UNSIGNED, hides_responses=False))
        if found.label and (found.label.time or 0) > (through or 0):
            gaps.append(Gap(Period(signed and signed.until), _CUT_COPY, hides_responses=bool(signed)))
        if not (live or (found.is_whole_copy and found.label and found.label.time == through)):
            gaps += [Gap(Period(life(found, boot.chain).since), _UNCLOSED) for boot in unfinished]
        gaps += [*_restores(found), *_losses(found), *_expiries(found, servers)]
        doubted = {chain for fault in found.faults for chain in fault.boots}
        gaps += [Gap(life(found, chain), _FAULTY) for chain in doubted]
        return cls(found.began, signed, tuple(gaps), tuple(_crashes(found, servers)))

    @property
    def through(self) -> int | None:
        return _last_moment(self.signed)

    @property
    def has_whole_end(self) -> bool:
        """Whether the evidence ends because every server had stopped or has just answered, and for no other reason."""
        return not any(gap.reason in (_UNCLOSED, _CUT_COPY) for gap in self.gaps)

    def less(self, gaps: Iterable[Gap]) -> "Coverage":
        return replace(self, gaps=(*self.gaps, *gaps))

    def less_damaged(self, found: Survey, chains: Collection[int]) -> "Coverage":
        return self.less(Gap(life(found, chain), _DAMAGED) for chain in sorted(chains))

    def for_holder(self, name: NameHistory) -> "Coverage":
        """A question that names a tenant is answered only for the time in which the name meant that tenant."""
        if name.is_split:
            return self.less([Gap(Period(), _SPLIT)])
        if name.since is None:
            return self
        return self.less([Gap(Period(None, name.since), _OTHER_HOLDER[name.had_earlier_holder], hides_responses=False)])

    def is_damaged(self, time: int) -> bool:
        return any(gap.reason == _DAMAGED and gap.period.overlaps(time, time) for gap in self.gaps)

    def admits_loss_of(self, period: Period) -> bool:
        """Whether a recorded restore or loss already leaves all of the period uncovered."""
        return any(gap.reason in (_RESTORED, _LOST) and not period.without(gap.period) for gap in self.gaps)

    def unexpired(self, period: Period, time: int) -> Period:
        """Leaves out the start of `period`, as far as the log had expired by `time`."""
        ends = [gap.period.until or 0 for gap in self.gaps if gap.reason == _EXPIRED]
        return period.within(Period(max((end for end in ends if end <= time), default=None))) or period

    def uncovered(self, period: Period) -> list[Gap]:
        """The parts of `period` for which nobody can be cleared. An open bound means that end of the evidence."""
        gaps, end = list(self.gaps), self.signed and self.signed.until
        if self.began and (_is_before(period.since, self.began) or _is_before(period.until, self.began + 1)):
            gaps.append(Gap(Period(None, self.began), _BEFORE, hides_responses=False))
        if end and (_is_before(end, period.until) or _is_before(end - 1, period.since)):
            gaps.append(Gap(Period(end, None), _AFTER))
        inside = (gap._replace(period=part) for gap in gaps if (part := gap.period.within(period)))
        return sorted(set(inside), key=lambda gap: (gap.period.since or 0, gap.reason))

    def covered(self, period: Period) -> list[Period]:
        """The parts of `period` that the signatures reach and that lie in no gap."""
        parts = [part] if self.signed and (part := self.signed.within(period)) else []
        for gap in self.gaps:
            parts = [rest for part in parts for rest in part.without(gap.period)]
        return parts

    def is_complete(self, period: Period, *, clears: bool) -> bool:
        """Whether the evidence suffices for an answer about `period`. `clears` says that the answer found nothing.

        A finding may rest on unsigned records, as long as none is missing. An all-clear needs proof for every moment.
        """
        return not any(clears or gap.hides_responses for gap in self.uncovered(period))

    def shown(self, period: Period) -> dict[str, Any]:
        covers = self.signed
        for gap in self.gaps:
            if covers and gap.reason == _EXPIRED and gap.period.overlaps(covers.since or 0, covers.since):
                covers = covers.within(Period(gap.period.until))
        return {
            "covers": inclusive(covers) if covers else {"from": None, "through": None},
            "uncovered": [gap.shown() for gap in self.uncovered(period)],
            "crashes": [crash.shown() for crash in self.crashes if _is_before(period.since or 0, crash.until)],
        }


def inclusive(period: Period) -> dict[str, str]:
    """The first and the last millisecond of a period that has both bounds."""
    return {"from": iso(period.since or 0), "through": iso((period.until or 0) - 1)}


def life(found: Survey, chain: int) -> Period:
    """The period in which the chain's pools held pages: the whole cluster's, or all time for the control chain."""
    boot = found.chains[chain].registration if chain in found.chains else None
    if not boot:
        return Period()
    cluster = boot.detail.cluster
    boots = [other for other in found.boots if other.detail.cluster == cluster] if cluster else [boot]
    # If the clock was set back during a boot, some of its records have times before it opened or after it closed.
    times = [time for other in boots for time in (other.opened, other.closed) if time is not None]
    for step in found.clock_steps:
        if any(other.chain == step.detail.chain for other in boots):
            times += [step.time - _STEP_NOTICED_MS, step.time + abs(step.detail.milliseconds)]
    return Period(min(times), max(times) + 1 if all(other.closed is not None for other in boots) else None)


def after_parting(found: Survey, parted_after: tuple[int, int] | None, until: int | None) -> Period:
    """The time for which another history of the log may hold responses that this one lacks.

    It begins with the boots that were running when the two parted. If no cosignature shows when that was, an accepted
    restore is taken for it, and otherwise the log's start.
    """
    if not parted_after:
        return Period(next((gap.period.since for gap in _restores(found)), None), until)
    time, seq = parted_after
    running = [boot for boot in found.boots if boot.chain <= seq < (boot.closed_by or seq + 1)]
    return Period(min([time, *(life(found, boot.chain).since or 0 for boot in running)]), until)


def admitted_losses(found: Survey) -> list[Period]:
    """The periods whose records a recorded restore or loss has given up."""
    return [gap.period for gap in (*_restores(found), *_losses(found))]


def faults_in(found: Survey, period: Period) -> list[Fault]:
    """The faults that may have been at work in the period."""
    return [fault for fault in found.faults if any(life(found, chain).within(period) for chain in fault.boots)]


def _signed_period(found: Survey, servers: list[Registration], unfinished: list[Registration]) -> Period | None:
    if not found.checkpoints or found.began is None:
        return None
    # Pick the newest checkpoint by its place in the log and not by its time, since the clock may have been set back.
    newest = max(found.checkpoints, key=lambda checkpoint: (checkpoint.control_seq, checkpoint.time))
    # A server that may have kept running is covered only up to its own last checkpoint, however far the others got.
    limits = [last.time if (last := found.chains[boot.chain].checkpoint) else boot.opened for boot in unfinished]
    first_signed = next((boot for boot in servers if found.chains[boot.chain].checkpoint), None)
    lost_start = first_signed and any(
        found.chains[boot.chain].is_unsigned for boot in servers if boot.chain < first_signed.chain
    )
    since = first_signed.opened if first_signed and lost_start else found.began
    return Period(since, min([newest.time, *limits]) + 1).within(Period())


def _restores(found: Survey) -> Iterator[Gap]:
    """A restore's gap begins when the boots running at the backup began, since their pages could be read after it."""
    for restore in (each for each in found.restores if not each.accepted.nothing_ran):
        running = [boot for boot in found.boots if boot.chain < restore.seq < (boot.closed_by or restore.seq + 1)]
        through = restore.accepted.through
        starts = [0 if through is None else through + 1, *(life(found, b.chain).since or 0 for b in running)]
        yield Gap(Period(min(starts) or None, restore.time), _RESTORED)


def _losses(found: Survey) -> Iterator[Gap]:
    for loss in found.losses:
        if loss.detail.what == "database":
            since = loss.detail.since
            yield Gap(Period(since if isinstance(since, int) else None, loss.time), _LOST)


def _expiries(found: Survey, servers: list[Registration]) -> Iterator[Gap]:
    """Each group's expired segments make one gap. The gaps that come before all that is kept are joined into one."""
    periods, kept_since = [], {boot.chain: boot.opened for boot in servers}
    for segments in found.catalog.groups.values():
        if expired := [segment for segment in segments if segment.remainder]:
            until, ends = max(segment.until for segment in expired), expired[-1].ends
            for boot in servers:
                if boot.end and boot.end.seq == ends.get(boot.chain):
                    del kept_since[boot.chain]
                elif boot.chain in ends:
                    kept_since[boot.chain] = until
            periods.append((min(segment.first_time for segment in expired), until))
    first_kept = min(kept_since.values(), default=None)
    leading = [until for _, until in periods if first_kept is None or until <= first_kept]
    if leading:
        since = min(found.began or 0, *(since for since, _ in periods))
        yield Gap(Period(since, max(leading)), _EXPIRED)
    yield from (Gap(Period(since, until), _EXPIRED) for since, until in periods if until not in leading)


def _crashes(found: Survey, servers: list[Registration]) -> Iterator[Period]:
    for boot in servers:
        if boot.fenced and (last := found.chains[boot.chain].checkpoint):
            yield Period(last.time, boot.closed)


def _last_moment(period: Period | None) -> int | None:
    return period.until - 1 if period and period.until else None


def _is_before(time: int | None, other: int | None) -> bool:
    return time is not None and other is not None and time < other
