from datetime import UTC, datetime

import pytest

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.times.parsing import moment, parse_period

NOW = int(datetime(2026, 9, 9, 12, tzinfo=UTC).timestamp() * 1000)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(text, "08-27T00:00") for text in ("2026-08-27", " 2026/8/27 ", "20260827", "2026-08-27T00:00")],
        *[
            (f"2026-08-27{time}", "08-27T09:30")
            for time in ("T09:30", " 9:30", " 09:30:00.000Z", " 09:30 UTC", "t09:30z")
        ],
        *[
            (f"2026-08-27{time}", "08-27T09:30")
            for time in ("T11:30+02:00", "T11:30:00 02:00", " 04:30:00 -0500", "T15:00+0530")
        ],
        *[(text, "09-08T12:00") for text in ("24h", "1d", "24 hours ago", "1440m", "-24H")],
        ("1.5h", "09-09T10:30"),
        ("yesterday", "09-08T00:00"),
        *[
            (f"2026-08-27{time}", "08-27T17:38")
            for time in (" 17.38", "T17.38", "  17:38", " 5:38 pm", " 17h38", " 5.38pm")
        ],
        *[(text, "08-27T09:00") for text in ("2026-08-27T09", "2026-08-27 09", "20260827T0900", "2026.08.27 9am")],
        *[(text, "09-09T11:37") for text in ("11:37", "today 11:37", "11:37 am", "11.37", "Today at 11:37", "11:37Z")],
        *[
            (text, "09-09T10:37")
            for text in ("11:37 UTC+1", "11:37 GMT+01:00", "11:37+01", "5:37 utc-5", "11:37 UTC 01:00")
        ],
        *[(text, "09-08T17:37") for text in ("yesterday 5:37 pm", "17:37 yesterday", "yesterday 5:37 P.M.")],
        ("1:00 UTC+13", "09-09T12:00"),  # where it is already the tenth
        ("yesterday noon", "09-08T12:00"),
        *[
            (text, "08-27T00:00")
            for text in ("27 Aug 2026", "August 27, 2026", "27th August 2026", "27 aug", "27/08/2026", "8/27/2026")
        ],
        *[(text, "08-27T00:00") for text in ("27.08.2026", "27-Aug-2026", "Thursday 27 August 2026", "2026.8.27")],
        ("2026-05-06", "05-06T00:00"),
        ("6 May 2026", "05-06T00:00"),
        *[
            (text, "08-27T09:30")
            for text in (
                "Thu, 27 Aug 2026 11:30:00 +0200",
                "Thu, 27 Aug 2026 04:30:00 -0500 (CDT)",
                "Thu, 27 Aug 2026 09:30:00 GMT",
                "Thu Aug 27 09:30:00 UTC 2026",
                "Thu Aug 27 09:30:00 2026",
                "2026-08-27 09:30 (UTC)",
                "2026-08-27 11:30:00 +0200 CEST",
                "2026-08-27 4:30am-05:00",
                "Thu Aug 27 2026 11:30:00 GMT+0200 (Central European Summer Time)",
                "2026-08-27 09:30:00,000",
                "Aug 27, 2026, 9:30 AM",
            )
        ],
        *[(text, "09-09T10:30") for text in ("1h30m", "1h 30m", "1 hour and 30 minutes ago", "now-90m", "1H30M")],
        *[(text, "08-09T12:00") for text in ("1mo", "1 month ago", "last 31 days")],
    ],
)
def test_times_are_read_as_people_type_them(typed, meant):
    assert parse_period(typed, None, NOW).shown() == {"since": f"2026-{meant}:00.000Z", "until": None}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("2026-08-27", "08-28T00"), ("27 Aug 2026", "08-28T00"), ("today", "09-10T00"), ("27 Aug 2026 00:00", "08-27T00")],
)
def test_a_date_as_the_end_takes_in_that_day_unless_it_has_a_time(typed, meant):
    assert parse_period(None, typed, NOW).shown()["until"] == f"2026-{meant}:00:00.000Z"


def test_the_last_date_that_can_be_written_is_an_end():
    assert parse_period(None, "9999-12-31", NOW).shown()["until"].startswith("9999-12-31")


@pytest.mark.parametrize(("typed", "hours"), [("1h30m", 1.5), ("in 2 days", 48), ("1y", 365 * 24), ("2h ago", -2)])
def test_a_span_lies_ahead_where_a_future_time_is_asked_for(typed, hours):
    assert moment(typed, NOW, ahead=True) == NOW + hours * 3_600_000


@pytest.mark.parametrize(
    "typed",
    [
        *["01/02/2026", "05/06/2026 17:37", "5.6.2026", "05-06-2026", "5/6", "27/08/26", "26-08-27", "27 Aug 26"],
        *[
            "2026-13-01",
            "2026-02-30",
            "2026-08-27 25:00",
            "2026-08",
            "August",
            "2026",
            "Mon, 27 Aug 2026",
            "monday 9:00",
        ],
        *["soon", "", "24", "1787823000", "1M", "3M ago", "1.5mo", "9" * 20 + "d", "today 27 Aug", "1h30", "27 Aug 17"],
        *["2026-08-27 09:30 EST", "09:30 CET", "2026-08-27 17.5", "2026-08-27 17:38.5", "2026-08-27 17,38", "1.5"],
        *[f"2026-08-27 09:30 {zone}" for zone in ("(PST)", "(Berlin time)", "CET+1", "EST-5", "EST-05:00")],
        *["1M2d", "2d 1M", "2026-08-27 09:00-17:00", "2026-08-27 -05:00"],
    ],
)
def test_a_time_that_could_be_misread_is_refused(typed):
    with pytest.raises(BadQuestion, match="Use a date"):
        parse_period(typed, None, NOW)


@pytest.mark.parametrize(("since", "until"), [("1h", "2h"), ("2026-09-09T14:00", None)])
def test_a_period_that_could_only_give_an_all_clear_is_refused(since, until):
    with pytest.raises(BadQuestion):
        parse_period(since, until, NOW)
