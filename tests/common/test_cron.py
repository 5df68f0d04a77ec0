"""Due times, above all when the clocks change."""

import itertools
from datetime import UTC, datetime

import pytest

from pilothouse._common.cron import Cron, CronError, check_cron

BERLIN = "Europe/Berlin"


def ms(text):
    return int(datetime.fromisoformat(text).timestamp()) * 1000


def utc(times):
    return [
        f"{datetime.fromtimestamp(each // 1000, UTC):%m-%d %H:%M:%S}".removesuffix(":00") for each in times
    ]


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        # On 31 October, 02:00 to 03:00 comes twice: at 00:00 and at 01:00 in UTC.
        ("30 2 * * *", "2027-10-30T12:00Z", ["10-31 00:30", "11-01 01:30"]),
        ("30 2 * * *", "2027-10-31T01:10Z", ["11-01 01:30", "11-02 01:30"]),
        ("15 30 2 * * *", "2027-10-30T12:00Z", ["10-31 00:30:15", "11-01 01:30:15"]),
        ("30 * * * *", "2027-10-31T00:00Z", ["10-31 00:30", "10-31 01:30", "10-31 02:30"]),
        # On 28 March it does not come at all.
        ("30 2 * * *", "2027-03-27T12:00Z", ["03-28 01:00", "03-29 00:30"]),
        ("0,30 2,3 * * *", "2027-03-27T12:00Z", ["03-28 01:00", "03-28 01:30", "03-29 00:00"]),
        ("30 * * * *", "2027-03-28T00:00Z", ["03-28 00:30", "03-28 01:30", "03-28 02:30"]),
        ("0 9 * * mon-fri", "2027-03-26T07:59:59Z", ["03-26 08:00", "03-29 07:00"]),
        (" @Monthly ", "2027-01-01T00:00Z", ["01-31 23:00", "02-28 23:00", "03-31 22:00"]),
        ("0 12 L * *", "2027-02-01T00:00Z", ["02-28 11:00", "03-31 10:00"]),
        ("*/20 * * * * *", "2027-01-01T00:00:20Z", ["01-01 00:00:40", "01-01 00:01", "01-01 00:01:20"]),
    ],
)
def test_due_times(expression, after, expected):
    times = Cron(expression, BERLIN).times_after(ms(after))

    assert utc(itertools.islice(times, len(expected))) == expected


@pytest.mark.parametrize("expression", ["30 2 * * *", "0,45 0-3 * * *", "*/30 * * * *", "15 */2 * * *"])
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        (BERLIN, "2027-03-28T01:00Z"),
        (BERLIN, "2027-10-31T01:00Z"),
        # At midnight.
        ("America/Havana", "2027-03-14T05:00Z"),
        ("America/Havana", "2027-11-07T05:00Z"),
    ],
)
def test_the_due_times_are_the_same_from_wherever_they_are_counted(expression, zone, change):
    """Or a restart at the wrong moment would add a firing, or lose one."""
    cron, start = Cron(expression, zone), ms(change) - 30 * 3_600_000
    times = list(itertools.islice(cron.times_after(start), 80))

    for moment in range(ms(change) - 7_200_000, ms(change) + 7_200_000, 450_000):
        assert cron.next_after(moment) == min(each for each in times if each > moment)
        assert cron.last_between(start, moment) == max(each for each in times if each <= moment)


@pytest.mark.parametrize(
    ("expression", "zone", "said"),
    [
        ("every day", "UTC", "does not have five fields"),
        ("", "UTC", "does not have five fields"),
        ("0 24 * * *", "UTC", "the hour in .* 0 to 23"),
        ("0 9 * * FRI-MON", "UTC", "the day-of-week in .* rising ranges"),
        ("0 9 ? * *", "UTC", "the day-of-month in"),
        ("0 0 30 2 *", "UTC", "within the month's length"),
        ("0 0 */20 * 1#2", "UTC", "is never due"),
        ("0 0 9 * * *", "UTC", "has six fields.*cron_seconds"),
        ("1," * 200 + "1 * * * *", "UTC", "over 200 characters"),
        ("0 9 * * *", "Berlin", "'Berlin' is not a time zone"),
        ("0 9 * * *", "localtime", "'localtime' is not a time zone"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(expression, zone, said):
    with pytest.raises(CronError, match=said):
        check_cron(expression, zone, ms("2027-01-01T00:00Z"), allows_seconds=False)
