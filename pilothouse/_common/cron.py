"""The due times of a cron expression in a time zone, as Unix milliseconds."""

import bisect
import functools
from collections.abc import Iterator
from datetime import datetime

from cronsim import CronSim, CronSimError

from pilothouse._common.dates import ZONE_ADVICE, zone_named

_MAX_LENGTH = 200
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORMAT = "write the minute, hour, day of the month, month and day of the week, such as 0 9 * * MON-FRI"
_RANGES = {
    "second": "0 to 59",
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day-of-month": "1 to 31 or L, within the month's length",
    "month": "1 to 12 or JAN to DEC",
    "day-of-week": "0 to 7 or SUN to SAT, where 0 and 7 are Sunday",
}


class CronError(ValueError):
    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"{cause}; {way_out}")
        self.cause, self.way_out = cause, way_out


class Cron:
    """A sixth field, in front, has the seconds."""

    def __init__(self, expression: str, time_zone: str) -> None:
        # Some machines have a file of that name. With it, replicas could disagree on the due times.
        if time_zone == "localtime" or (zone := zone_named(time_zone)) is None:
            raise CronError(f"{time_zone!r:.80} is not a time zone", ZONE_ADVICE)
        if len(expression) > _MAX_LENGTH:
            raise CronError(f"the cron expression is over {_MAX_LENGTH} characters", "use ranges and steps")
        fields = _SHORTHANDS.get(expression.strip().lower(), expression).split()
        if len(fields) not in (5, 6):
            raise CronError(f"the cron expression {expression!r} does not have five fields", _FORMAT)
        try:
            parsed = CronSim(" ".join(fields), datetime.min)
        except CronSimError as error:
            field = str(error).removeprefix("Bad ")
            raise CronError(
                f"the {field} in the cron expression {expression!r} is not valid",
                f"use *, or values, lists and rising ranges of {_RANGES[field]}",
            ) from None
        self.has_seconds = len(fields) == 6
        self.description = parsed.explain()
        self._zone = zone
        # cronsim allows for changes of the clock only in an expression with no seconds.
        self._minutes, self._seconds = " ".join(fields[-5:]), sorted(parsed.seconds)

    def times_after(self, after_ms: int) -> Iterator[int]:
        latest = after_ms // 1000
        for minute in CronSim(self._minutes, datetime.fromtimestamp(latest - 60, self._zone)):
            start = int(minute.timestamp())
            # Started in an hour that is repeated, cronsim first gives times of the earlier one.
            for second in self._seconds:
                if start + second > latest:
                    latest = start + second
                    yield latest * 1000

    def next_after(self, after_ms: int) -> int | None:
        return next(self.times_after(after_ms), None)

    def last_between(self, after_ms: int, until_ms: int) -> int | None:
        """By bisection, so that a long outage costs little. cronsim's reverse order has other rules."""
        seconds = range(after_ms // 1000, until_ms // 1000 + 1)
        place = bisect.bisect(seconds, until_ms, key=lambda each: self.next_after(each * 1000) or 2**62)
        return seconds[place] * 1000 if place else None


cron_of = functools.lru_cache(maxsize=1024)(Cron)


def check_cron(expression: str, time_zone: str, now_ms: int, *, allows_seconds: bool) -> None:
    """Raises CronError."""
    cron = cron_of(expression, time_zone)
    if cron.has_seconds and not allows_seconds:
        raise CronError(
            f"the cron expression {expression!r} has six fields",
            f"{_FORMAT}; or to put seconds in front, set [limits] cron_seconds = true",
        )
    if cron.next_after(now_ms) is None:
        raise CronError(f"the cron expression {expression!r} is never due", "correct its days or months")
