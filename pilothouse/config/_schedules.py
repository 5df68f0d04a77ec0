"""[schedules.NAME]. A schedule that comes through the API passes the same checks."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, JsonValue

from pilothouse._common.clock import now_ms
from pilothouse._common.cron import CronError, check_cron
from pilothouse._common.identity import DEFAULT_TENANT, checked_tenant
from pilothouse._common.ids import SESSION_PREFIX, is_session_id
from pilothouse._common.limits import KIB, MAX_METADATA_BYTES, MAX_NAME_LENGTH, check_size
from pilothouse.config._deployment import AccessConfig, LimitsConfig
from pilothouse.config._section import Section, TimeZone
from pilothouse.errors import Refused, invalid
from pilothouse.v1.schedules_pb2 import Schedule

SCHEDULE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# The first of each is the default.
OVERLAP_POLICIES = ("skip", "allow", "replace")
MISSED_POLICIES = ("once", "skip", "all")
_MAX_TEXT_BYTES = 64 * KIB


class ScheduleConfig(Section):
    """Submits a text at the times of a cron expression."""

    # Minute, hour, day of the month, month and day of the week, such as `"0 9 * * MON-FRI"`.
    cron: str
    # What each firing submits.
    text: str
    # An IANA name, such as `"Europe/Berlin"`.
    time_zone: TimeZone = "UTC"
    # Without it, the standing session's agent, or else the first.
    agent: str = ""
    # The name of a standing session for all firings. Without it, each gets a new session.
    session: str = ""
    # The user of its sessions.
    user: str = ""
    # For the sessions that it creates.
    metadata: dict[str, JsonValue] = {}
    # What a firing does while the last turn is under way.
    overlap: Literal["skip", "allow", "replace"] = "skip"
    # What becomes of the firings that fell in an outage.
    missed: Literal["once", "skip", "all"] = "once"
    # Whose schedule it is.
    tenant: Annotated[str, AfterValidator(checked_tenant)] = DEFAULT_TENANT


def declared_schedules(tables: Mapping[str, ScheduleConfig]) -> dict[tuple[str, str], Schedule]:
    """By tenant and name."""
    return {
        (declared.tenant, name): Schedule(
            name=name,
            from_config=True,
            metadata=json.dumps(declared.metadata, ensure_ascii=False).encode() if declared.metadata else b"",
            **declared.model_dump(exclude={"metadata", "tenant"}),
        )
        for name, declared in tables.items()
    }


def check_schedules(
    tables: Mapping[str, ScheduleConfig], agents: Collection[str], limits: LimitsConfig, access: AccessConfig
) -> None:
    """Raises ValueError."""
    for (tenant, name), schedule in declared_schedules(tables).items():
        key = f"schedules.{name}" if name.isprintable() else f"schedules.{name!r}"
        try:
            check_schedule(schedule, limits)
        except Refused as refused:
            raise ValueError(f"{key}: {refused}") from None
        if schedule.agent and schedule.agent not in agents:
            raise ValueError(
                f"{key}.agent is {schedule.agent!r}, which is not defined; use one of: {', '.join(agents)}"
            )
        if tenant != DEFAULT_TENANT and not access.multi_tenant:
            raise ValueError(f"{key}.tenant is {tenant!r}; set [access] multi_tenant = true, or remove it")


def check_schedule(schedule: Schedule, limits: LimitsConfig) -> None:
    """All that needs neither the agents nor the store. Raises Refused."""
    if not SCHEDULE_NAME.fullmatch(schedule.name):
        raise invalid(f"{schedule.name!r:.80} cannot name a schedule", "use 1 to 64 letters, digits, _ and -")
    try:
        check_cron(schedule.cron, schedule.time_zone, now_ms(), allows_seconds=limits.cron_seconds)
    except CronError as error:
        raise invalid(error.cause, error.way_out) from None
    if not schedule.text.strip():
        raise invalid("the text is blank", "say what each firing should submit")
    check_size("text", schedule.text, min(_MAX_TEXT_BYTES, limits.input_bytes))
    check_size("metadata", schedule.metadata, MAX_METADATA_BYTES)
    for field, value in (("session", schedule.session), ("user", schedule.user)):
        if len(value) > MAX_NAME_LENGTH or not value.isprintable():
            raise invalid(f"the {field} is not valid", f"use at most {MAX_NAME_LENGTH} printable characters")
    if schedule.session.startswith(SESSION_PREFIX) and not is_session_id(schedule.session):
        raise invalid(f"only ids start with {SESSION_PREFIX}", "give the session's whole id, or a name")
    for field, known in (("overlap", OVERLAP_POLICIES), ("missed", MISSED_POLICIES)):
        if (value := getattr(schedule, field)) not in known:
            raise invalid(f"{field} is {value!r:.40}", f"use one of {', '.join(known)}")
    if schedule.missed == "all" and schedule.overlap != "allow":
        raise invalid(
            f"missed is all and overlap is {schedule.overlap}, so the late firings would stop each other",
            "set overlap to allow, or missed to once",
        )
