"""Times, as people type them. One with no zone is UTC."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from tenure.engine.audit.clock import EPOCH, iso

_UNITS = {"s(ec(ond)?s?)?": 1, "m(in(ute)?s?)?": 60, "h(rs?|ours?)?": 3600, "d(ays?)?": 86_400, "w(eeks?)?": 604_800}
_DAY, _MILLISECOND = timedelta(days=1), timedelta(milliseconds=1)


class BadQuestion(Exception):
    pass


class Period(NamedTuple):
    """From `since` up to but not including `until`, in the log's milliseconds. None is no bound."""

    since: int | None = None
    until: int | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None, now: int) -> "Period":
        """A date as the end takes in that whole day."""
        period = cls(
            None if since is None else moment(since, now), None if until is None else moment(until, now, end=True)
        )
        if period.since is not None and period.since > now:
            raise BadQuestion(f"The period begins at {iso(period.since)}, in the future. A time with no zone is UTC.")
        if period.since is not None and period.until is not None and period.since >= period.until:
            raise BadQuestion(f"The period from {iso(period.since)} to {iso(period.until)} is empty.")
        return period

    def overlaps(self, start: int, end: int | None) -> bool:
        return (self.until is None or start < self.until) and (self.since is None or end is None or end >= self.since)

    def shown(self) -> dict[str, str | None]:
        return {name: None if value is None else iso(value) for name, value in self._asdict().items()}


def moment(text: str, now: int, *, end: bool = False, ahead: bool = False) -> int:
    """A bare span such as 24h lies behind `now`, or `ahead` of it."""
    try:
        return (_parse(text.strip().lower(), EPOCH + now * _MILLISECOND, end, ahead) - EPOCH) // _MILLISECOND
    except (ValueError, OverflowError) as error:
        raise BadQuestion(
            f"{text[:100]!r} is not a time that can be read in only one way. Use a date (2026-08-27), "
            "ISO 8601 (2026-08-27T09:30, UTC unless it has a zone), or a span (90m, 24h, 7d)."
        ) from error


def _parse(text: str, now: datetime, end: bool, ahead: bool) -> datetime:
    if text == "now":
        return now
    for unit, seconds in _UNITS.items():
        if span := re.fullmatch(rf"-?(\d+(?:\.\d+)?) ?{unit}( ago)?", text):
            later = ahead and not (text.startswith("-") or text.endswith("ago"))
            return now + timedelta(seconds=float(span[1]) * (seconds if later else -seconds))

    day = {"today": now.date(), "yesterday": now.date() - _DAY}.get(text)
    if numbers := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text) or re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text):
        day = date(*map(int, numbers.groups()))
    if day:
        return datetime.combine(day + _DAY * end, time(), UTC)

    if not re.match(r"\d{4}-?\d\d-?\d\d[t ]\d", text):
        raise ValueError(text)
    text = re.sub(r" ?(utc|gmt|z)$", "+00:00", text)
    text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text)  # a URL turns the zone's plus into a space
    parsed = datetime.fromisoformat(re.sub(r" (?=[+-])", "", re.sub(r"(?<=[t ])(\d:)", r"0\1", text, count=1)))
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
