"""The options and arguments that several commands share."""

import datetime
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

_PANEL = "Where"


@dataclass(frozen=True)
class Setup:
    """The options of a command that works on local files and needs no server."""

    config: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The config file.", show_default="./pilothouse.toml", rich_help_panel=_PANEL
        ),
    ] = None
    data_dir: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Where sessions and keys are stored.",
            show_default="./.pilothouse",
            rich_help_panel=_PANEL,
        ),
    ] = None
    database_url: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="A PostgreSQL database for the sessions, or sqlite:// for the data folder. "
            "Put one with a password in PILOTHOUSE_DATABASE_URL instead.",
            show_default="the one that the data folder was last served with",
            rich_help_panel=_PANEL,
        ),
    ] = None
    workspace: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="The folder that tools work in. Sessions do not remember it.",
            show_default="this folder",
            rich_help_panel=_PANEL,
        ),
    ] = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Log in detail, to stderr.")] = False


@dataclass(frozen=True)
class Target(Setup):
    """The options of a command that uses a running server, or else starts its own runtime."""

    server: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Use a running server. The key comes from PILOTHOUSE_API_KEY or the data folder.",
            rich_help_panel=_PANEL,
        ),
    ] = None


SessionName = Annotated[str, Argument(metavar="SESSION", help="A session's name or id.")]
Message = Annotated[str, Argument(metavar="TEXT", help="The text, or - to read it from stdin.")]
Encoding = Annotated[
    str,
    Option(metavar="NAME", help="The encoding of stdin or a file with no byte-order mark, such as cp1252."),
]
TurnId = Annotated[
    str, Option("--turn", metavar="ID", help="The turn's id.", show_default="the current turn")
]
Agent = Annotated[
    str, Option(metavar="NAME", help="The agent of a new session.", show_default="the first in the config")
]
Reason = Annotated[
    str, Option(metavar="TEXT", help="The reason, which is kept in the log.", show_default=False)
]
Supersede = Annotated[
    bool,
    Option(
        "--supersede", help="Cancel a failed, interrupted or suspended turn instead of queuing behind it."
    ),
]
IdempotencyKey = Annotated[
    str,
    Option(
        "--idempotency-key",
        metavar="KEY",
        help="Makes a retry safe: a repeat with this key changes nothing.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AsEvents = Annotated[bool, Option("--json", help="Print the events as JSON, one a line.")]
MaxRounds = Annotated[
    int | None,
    Option(metavar="N", min=1, max=10_000, help="The most turns to spend on the goal.", show_default="20"),
]
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
Since = Annotated[
    str,
    Option(
        metavar="WHEN",
        help="Only decisions since then: an age such as 30m, 12h or 7d, or an ISO date.",
        show_default=False,
    ),
]
Until = Annotated[
    str, Option(metavar="WHEN", help="Only before then: an age or an ISO date.", show_default=False)
]
OnlyUser = Annotated[str | None, Option("--user", metavar="USER", help="Only this user's.")]
OnlyAgent = Annotated[str, Option("--agent", metavar="NAME", help="Only this agent's.", show_default=False)]
OnBehalfOf = Annotated[
    str, Option(metavar="NAME", help="The person who decided, for the log.", show_default=False)
]


def parse_time(when: str, option: str = "--since") -> datetime.datetime | None:
    if not when:
        return None
    try:
        if age := re.fullmatch(r"(\d+)([mhdw])", when):
            return datetime.datetime.now(datetime.UTC) - datetime.timedelta(**{_UNITS[age[2]]: int(age[1])})
        return datetime.datetime.fromisoformat(when).astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        raise BadParameter(
            f"{when!r} is neither an age such as 12h nor a date such as 2026-01-31", param_hint=option
        ) from None


def parse_delay(delay: str) -> datetime.timedelta | None:
    if not delay:
        return None
    units = _UNITS | {"s": "seconds"}
    if not re.fullmatch(r"([0-9]{1,7}[smhdw])+", delay):
        raise BadParameter(f"{delay!r} is not a delay such as 90s, 1h30m or 3d", param_hint="--after")
    parts = re.findall(r"([0-9]+)(.)", delay)
    return sum(
        (datetime.timedelta(**{units[unit]: int(count)}) for count, unit in parts), datetime.timedelta()
    )


def parse_moment(when: str) -> datetime.datetime | None:
    """One with no offset is in this machine's time zone."""
    try:
        return datetime.datetime.fromisoformat(when).astimezone(datetime.UTC) if when else None
    except (ValueError, OverflowError):
        raise BadParameter(f"{when!r} is not a time such as 2030-01-31T09:00", param_hint="--at") from None
