from datetime import UTC, datetime

import pytest

from tenure.engine.audit.questions.period import BadQuestion, Period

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
    ],
)
def test_times_are_read_as_people_type_them(typed, meant):
    assert Period.parse(typed, None, NOW).shown() == {"since": f"2026-{meant}:00.000Z", "until": None}


def test_a_date_as_the_end_takes_in_that_day():
    assert Period.parse("2026-08-27", "2026-08-27", NOW).shown()["until"] == "2026-08-28T00:00:00.000Z"


@pytest.mark.parametrize(
    "typed", ["01/02/2026", "2026-13-01", "soon", "", "24", "2026-08-27 09:30 EST", "9" * 20 + "d"]
)
def test_a_time_that_could_be_misread_is_refused(typed):
    with pytest.raises(BadQuestion, match="Use a date"):
        Period.parse(typed, None, NOW)


@pytest.mark.parametrize(("since", "until"), [("1h", "2h"), ("2026-09-09T14:00", None)])
def test_a_period_that_could_only_give_an_all_clear_is_refused(since, until):
    with pytest.raises(BadQuestion):
        Period.parse(since, until, NOW)
