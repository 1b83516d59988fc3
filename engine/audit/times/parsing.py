"""Parses times as people type them. A time with no zone is UTC, and an ambiguous time is refused.

dateutil does the parsing. It guesses where it is unsure, so the code here is mostly about catching its guesses.
"""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

from tenure.engine.audit.errors import BadQuestion, blaming
from tenure.engine.audit.times.clock import EPOCH, iso
from tenure.engine.audit.times.period import Period

_MILLISECOND = timedelta(milliseconds=1)
_UNITS = {
    r"s(ec(ond)?s?)?": timedelta(seconds=1),
    r"m(in(ute)?s?)?": timedelta(minutes=1),
    r"h(rs?|ours?)?": timedelta(hours=1),
    r"d(ays?)?": timedelta(days=1),
    r"w(ks?|eeks?)?": timedelta(weeks=1),
}
_MONTHS = {r"mo(s|nths?)?": 1, r"y(rs?|ears?)?": 12}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+)"
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAYS = "mon", "tue", "wed", "thu", "fri", "sat", "sun"
_DEFAULTS = datetime(2004, 1, 1, 1, tzinfo=UTC), datetime(2008, 3, 13, 3, tzinfo=UTC)

# Spellings that dateutil misreads or does not know, and what to give it in their place. They apply in this order.
_RESPELLINGS = [
    (r"([+-]\d\d:?\d\d|utc|gmt) ?\([a-z ]+\)$", r"\1"),  # the comment that ends a mail's Date header
    (r"\((utc|gmt)\)$", r"\1"),
    (r"( [+-]\d{4}) [a-z]{3,5}$", r"\1"),  # Go names the zone after its offset
    (r"\b(\d{4})\.(\d\d?)\.(\d\d?)(?!\d)", r"\1-\2-\3"),
    (r"(?<![^t ])(\d\d?)[.h](\d\d)(?![\d.])", r"\1:\2"),  # dateutil reads 17.38 and 17h38 as fractions of an hour
    (r"(:\d\d(?:\.\d+)?|utc|gmt) (\d\d:\d\d|0\d{3}|1[0-4][034][05])$", r"\1+\2"),  # a URL turns a plus into a space
    (r"(?:utc|gmt) ?(?=[+-]\d)", ""),  # dateutil inverts the sign of UTC+1, as POSIX does
    (r"(?<=\d)t(?=\d)", "T"),
    (r"(?<![a-z])(?:utc|gmt|ut|z)\b", " UTC"),
    (r"\bnoon\b", "12:00"),
    (r"([ap])\.m\.?", r"\1m"),
]


class _Ambiguous(ValueError):
    """A time has several readings. The message says why, and is shown to the user."""


def parse_period(since: str | None, until: str | None, now: int) -> Period:
    """If `until` is a date with no time of day, the period includes that whole day."""
    with blaming("since"):
        start = None if since is None else moment(since, now)
    with blaming("until"):
        end = None if until is None else moment(until, now, end=True)
    if start is not None and start > now:
        raise BadQuestion(f"The period begins at {iso(start)}, in the future. A time with no zone is UTC.", "since")
    if start is not None and end is not None and start >= end:
        raise BadQuestion(f"The period from {iso(start)} to {iso(end)} is empty.", "until")
    return Period(start, end)


def moment(text: str, now: int, *, end: bool = False, ahead: bool = False) -> int:
    """Returns the time in the log's milliseconds. A bare span such as 24h lies before `now`, or after it if `ahead`.

    A date with no time of day stands for its start, or with `end` for the start of the next day.
    """
    typed, present = " ".join(text.split()), EPOCH + now * _MILLISECOND
    try:
        found = _from_span(typed, present, ahead) or _from_calendar(typed.lower(), present, end)
        return (found.astimezone(UTC) - EPOCH) // _MILLISECOND
    except (ValueError, ArithmeticError) as error:
        reason = f" {error}" if isinstance(error, _Ambiguous) else ""
        raise BadQuestion(
            f"{text[:100]!r} is not a time that can be read in only one way.{reason} Use a date (2026-08-27), a date "
            "and time (2026-08-27 09:30, which is UTC unless it has a zone), or a span (90m, 1h30m, 7d, 1mo)."
        ) from error


def _second_reading(text: str) -> str | None:
    """Says what else a span could mean, or returns None. A question may guess, but nothing is deleted on a guess."""
    typed = " ".join(text.lower().split())
    if re.search(r"(?<![\d.])[1-9]\d{0,2}\.\d{3} ?[a-z]", typed) and ":" not in typed:
        return "The point could mark a fraction or the thousands, so write a whole number without one."
    units = [unit[0] if unit.startswith(("h", "s")) else unit for _, unit in re.findall(_AMOUNT, typed)]
    if "m" in units and not {"h", "s"}.intersection(units):
        return "m could stand for months or for minutes, so write mo or min."
    return None


def require_one_reading(text: str | None, param: str) -> None:
    """For a time that decides what is deleted, or what a hold keeps."""
    if text and (doubt := _second_reading(text)):
        raise BadQuestion(f"{text[:100]!r} has two readings, and it decides what is deleted. {doubt}", param)


def is_age(text: str) -> bool:
    """Whether the text is a span, such as 30d, that leads back from the present."""
    present = datetime.now(UTC)
    try:
        return (_from_span(" ".join(text.split()), present, ahead=False) or present) < present
    except (ValueError, ArithmeticError):
        return False


def _from_span(typed: str, now: datetime, ahead: bool) -> datetime | None:
    """None if the text is not a span."""
    if typed.lower() == "now":
        return now
    shape = re.fullmatch(rf"(-|now ?- ?|last |in |)((?:{_AMOUNT}(?:,? and |, | )?)+?)( ago|)", typed.lower())
    if not shape:
        return None
    span = relativedelta()
    for amount, unit in re.findall(_AMOUNT, shape[2]):
        if months := next((count for name, count in _MONTHS.items() if re.fullmatch(name, unit)), None):
            span += relativedelta(months=int(amount) * months)
        elif length := next((length for name, length in _UNITS.items() if re.fullmatch(name, unit)), None):
            span += length * float(amount)
        else:
            return None  # such as 5pm, or 25 Dec
    if re.search(r"\d ?M\b|\dM\d", typed) and not re.search(r"\d ?[hH] ?[\d.]+ ?M", typed):
        raise _Ambiguous("M stands for months in some programs and for minutes in others, so write mo or min.")
    backwards = shape[5] or shape[1] not in ("", "in ")
    return now + span if not backwards and (ahead or shape[1] == "in ") else now - span


def _from_calendar(text: str, now: datetime, end: bool) -> datetime:
    if text in _DAYS_AHEAD:
        return _midnight(now) + timedelta(days=_DAYS_AHEAD[text] + end)
    if re.fullmatch(r"\d+ ?h ?\d+", text):
        raise _Ambiguous("It could be a span or a time of day.")
    word = next((word for word in _DAYS_AHEAD if word in text), "")
    text = text.replace(word, "").strip()
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    if "(" in text or (re.search(r"(?<![a-z])(?![ap]m)(?!UTC)[a-z]{2,5}[+-]\d\d?(:?\d\d)?$", text) and ":" in text):
        raise _Ambiguous("Give a zone by its offset alone, as in +01:00.")
    if re.search(r"^[\d/-]+ [+-]", text):
        raise _Ambiguous("An offset needs a time of day before it.")
    if text.isdigit() and len(text) != len("20260827"):
        raise _Ambiguous("A bare number has no unit.")
    if re.search(r"\d[.,]\d", re.sub(r"(:\d\d:\d\d|T\d{6})[.,]\d+|\d\d?\.\d\d?\.\d{4}|,\d{4}", "", text)):
        raise _Ambiguous("Only seconds may have a fraction.")

    def read(default: datetime, *, dayfirst: bool = False) -> datetime:
        return parser.parse(text.upper(), default=default, dayfirst=dayfirst, tzinfos=_zone)

    # What was typed comes out the same against two different defaults, and what was left out does not.
    first, second = map(read, _DEFAULTS)
    given = {name for name in ("year", "month", "day", "hour") if getattr(first, name) == getattr(second, name)}
    if "year" in given and f"{first.year:04}" not in text:
        raise _Ambiguous("Write the year with four digits.")
    if given != {"hour"} and (word or not given >= {"month", "day"}):
        raise _Ambiguous("It does not name one day.")
    if not re.match(r"\d{4}", text) and read(_DEFAULTS[0], dayfirst=True) != first:
        raise _Ambiguous("It could begin with the day or with the month.")

    found = read(_midnight(now.astimezone(first.tzinfo))) + timedelta(days=_DAYS_AHEAD.get(word, 0))
    weekday = re.search(rf"\b({'|'.join(_WEEKDAYS)})", text)
    if weekday and ("day" not in given or _WEEKDAYS[found.weekday()] != weekday[1]):
        raise _Ambiguous("A day of the week needs a date that falls on it.")
    is_whole_day = end and "hour" not in given and found.date() < date.max
    return found + timedelta(days=is_whole_day)


def _midnight(time: datetime) -> datetime:
    return time.replace(hour=0, minute=0, second=0, microsecond=0)


def _zone(name: str | None, offset: int | None) -> tzinfo:
    if offset is None and name is not None:
        raise _Ambiguous(
            f"A zone's abbreviation, such as {name}, can stand for several. Give its offset, as in +01:00."
        )
    if not -12 * 3600 <= (offset or 0) <= 14 * 3600:
        raise _Ambiguous("No zone has that offset. For a range, give its two ends separately.")
    return tz.tzoffset(None, offset or 0)
