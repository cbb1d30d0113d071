import random
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from chordal import Refused
from chordal.maintenance.schedules.timetable import Timetable

ZONES = [
    "Europe/Paris",
    "America/New_York",
    "America/Santiago",  # Midnight is skipped.
    "America/Havana",  # Midnight is repeated.
    "Australia/Lord_Howe",  # By half an hour.
    "Pacific/Chatham",  # At a quarter to the hour.
    "Antarctica/Troll",  # By two hours.
]


def times(cron, zone, start, count):
    timetable, instant, found = Timetable(cron, zone), datetime.fromisoformat(start).timestamp(), []
    for _ in range(count):
        instant = timetable.after(instant)
        found.append(timetable.local(instant).strftime("%d %H:%M:%S%z"))
    return found


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 30 2 * * *"])
def test_a_time_that_the_clocks_skip_runs_when_they_change(cron):
    expected = ["27 02:30:00+0100", "28 03:00:00+0200", "29 02:30:00+0200"]
    assert times(cron, "Europe/Paris", "2027-03-27T00:00+01:00", 3) == expected


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 30 2 * * *"])
def test_a_time_that_the_clocks_repeat_runs_once(cron):
    assert times(cron, "Europe/Paris", "2027-10-31T00:00+02:00", 2) == [
        "31 02:30:00+0200",
        "01 02:30:00+0100",
    ]
    assert times(cron, "Europe/Paris", "2027-10-31T02:10+01:00", 1) == ["01 02:30:00+0100"]


def test_an_hourly_schedule_runs_in_every_real_hour():
    expected = ["31 02:00:00+0200", "31 02:00:00+0100", "31 03:00:00+0100"]
    assert times("@hourly", "Europe/Paris", "2027-10-31T01:00+02:00", 3) == expected


def changes(zone):
    hours = range(1798761600, 1830297600, 3600)
    offsets = [datetime.fromtimestamp(hour, ZoneInfo(zone)).utcoffset() for hour in hours]
    return [hour for hour, (a, b) in zip(hours, pairwise(offsets), strict=False) if a != b]


def by_watching_the_clock(minutes, hours, fixed, zone, start, end):
    """A fixed time fires when the wall clock first reaches it, and any other whenever the clock shows it."""
    found, reached = [], None
    for instant in range(start, end, 60):
        local = datetime.fromtimestamp(instant, ZoneInfo(zone))
        wall = (instant + int(local.utcoffset().total_seconds())) // 60
        passed = range(reached + 1, wall + 1) if fixed and reached else [wall]
        reached = max(reached or wall, wall)
        if any(each % 60 in minutes and each // 60 % 24 in hours for each in passed):
            found.append(instant)
    return found


@pytest.mark.long
@pytest.mark.parametrize("zone", ZONES)
def test_times_round_a_change_of_the_clocks_match_a_watch_on_the_clock(zone):
    chance = random.Random(zone)
    minute_fields = {"0": [0], "15,45": [15, 45], "50": [50], "*/20": [0, 20, 40], "*/59": [0, 59]}
    hour_fields = {
        "*": range(24),
        "*/2": range(0, 24, 2),
        "0": [0],
        "1": [1],
        "2": [2],
        "2,3": [2, 3],
        "23": [23],
    }
    spring, autumn = changes(zone)
    for change in (spring, autumn):
        start, end = change - 90_000, change + 90_000
        for minute, minutes in minute_fields.items():
            for hour, hours in hour_fields.items():
                timetable = Timetable(cron := f"{minute} {hour} * * *", zone)
                expected = by_watching_the_clock(minutes, hours, "*" not in minute + hour, zone, start, end)
                for earlier, later in pairwise(expected):
                    between = chance.uniform(earlier, later)
                    assert timetable.after(earlier) == timetable.after(between) == later, cron
                now = chance.uniform(expected[0], expected[-1])
                assert timetable.latest(expected[0], now) == max(t for t in expected if t <= now), cron


def test_the_latest_of_years_of_missed_seconds_is_found():
    assert Timetable("*/10 * * * * *", "UTC").latest(10**9, 1_800_000_007.5) == 1_800_000_000


@pytest.mark.parametrize(
    ("cron", "zone", "complaint"),
    [
        ("* * *", "UTC", "wrong number of fields"),
        ("61 * * * *", "UTC", "bad minute"),
        ("0 0 31 2 *", "UTC", "bad day-of-month"),
        ("*/0 * * * *", "UTC", "bad minute"),
        ("", "UTC", "wrong number of fields"),
        ("@daily", "Europe/Pariss", "no time zone 'Europe/Pariss'"),
        ("@daily", "Europe", "no time zone"),
        ("@daily", "../UTC", "no time zone"),
        ("@daily", "", "no time zone"),
    ],
)
def test_a_bad_expression_or_zone_is_refused_by_name(cron, zone, complaint):
    with pytest.raises(Refused, match=complaint):
        Timetable(cron, zone)
