"""A stretch of the log's time."""

from typing import NamedTuple

from tenure.engine.audit.times.clock import iso


class Period(NamedTuple):
    """From `since` up to but not including `until`, in the log's milliseconds. None is no bound."""

    since: int | None = None
    until: int | None = None

    def overlaps(self, start: int, end: int | None) -> bool:
        return (self.until is None or start < self.until) and (self.since is None or end is None or end >= self.since)

    def within(self, other: "Period") -> "Period | None":
        """The time that is in both, or None if there is none."""
        since = max((time for time in (self.since, other.since) if time is not None), default=None)
        until = min((time for time in (self.until, other.until) if time is not None), default=None)
        return Period(since, until) if since is None or until is None or since < until else None

    def without(self, other: "Period") -> list["Period"]:
        before = other.since is not None and self.within(Period(None, other.since))
        after = other.until is not None and self.within(Period(other.until, None))
        return [part for part in (before, after) if part]

    def shown(self) -> dict[str, str | None]:
        return {name: None if value is None else iso(value) for name, value in self._asdict().items()}
