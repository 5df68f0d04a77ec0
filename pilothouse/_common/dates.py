"""Dates as values, time zones by their IANA names, and the zone that a request's context carries."""

import re
from collections.abc import Mapping
from datetime import date, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

TIME_ZONE_KEY = "time_zone"
ZONE_ADVICE = "give an IANA time zone, such as Europe/Berlin"


def iso_date(value: object) -> date | None:
    """Only in the form 2027-06-10."""
    try:
        day = date.fromisoformat(str(value))
    except ValueError:
        return None
    return day if day.isoformat() == value else None


def zone_named(name: object) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if isinstance(name, str) and len(name) <= 64 else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


def zone_in(context: Mapping[str, object], default: str) -> ZoneInfo:
    """Raises ValueError if the context names an unknown one."""
    name = context.get(TIME_ZONE_KEY)
    if (zone := zone_named(default if name is None else name)) is None:
        raise ValueError(f"the context's {TIME_ZONE_KEY}, {name!r:.80}, is not a time zone")
    return zone


def time_note(time_ms: int, zone: str) -> str:
    local = datetime.fromtimestamp(time_ms // 1000, ZoneInfo(zone))
    return f"[The time is {local:%A} {local.isoformat()}, in {zone}.]"


def time_in_note(note: str) -> int | None:
    """In milliseconds, if `time_note` wrote it."""
    told = re.match(r"\[The time is \w+ (\S+), in ", note)
    try:
        return int(datetime.fromisoformat(told[1]).timestamp()) * 1000 if told else None
    except ValueError:
        return None


def wait_note(wait_ms: int) -> str:
    """Negative if the message was sent before the reply."""
    return f"[The message came {wait_ms} ms after the last reply.]"


def wait_in_note(note: str) -> int | None:
    """If `wait_note` wrote its end."""
    told = re.search(r"\[The message came (-?\d+) ms after the last reply\.]\Z", note)
    return int(told[1]) if told else None
