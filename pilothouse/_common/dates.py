"""Dates as values, time zones by their IANA names, and the zone that a request's context carries."""

from collections.abc import Mapping
from datetime import date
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
