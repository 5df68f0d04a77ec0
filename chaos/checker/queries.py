"""Ways to look through the records, which the rules share."""

from collections.abc import Iterator

from chaos.records import Command, Records
from pilothouse.v1.events_pb2 import Event


def logged(records: Records, *kinds: str) -> Iterator[Event]:
    return (event for log in records.logs.values() for event in log if event.WhichOneof("body") in kinds)


def sent(records: Records, *methods: str) -> Iterator[Command]:
    return (command for command in records.commands if command.method in methods)


def timers_set(records: Records) -> Iterator[Command]:
    return (each for each in sent(records, "Submit") if each.receipts and each.receipts[0].timer_id)


def triggered(records: Records) -> Iterator[Event]:
    """The requests that timers and schedules sent."""
    return (e for e in logged(records, "inbox_spliced") if e.inbox_spliced.accepted.HasField("trigger"))


def scheduled_sessions(records: Records) -> dict[str, str]:
    """The tenant of each session that a schedule made."""
    names = {e.session_id: e.inbox_spliced.accepted.trigger.schedule for e in triggered(records)}
    return {each: records.schedules[name].tenant for each, name in names.items() if name in records.schedules}


def calls_to(records: Records, *tools: str) -> set[str]:
    return {e.tool_call.call_id for e in logged(records, "tool_call") if e.tool_call.name in tools}


def parents(records: Records) -> dict[str, str]:
    """By child, as the parents' logs have it."""
    return {event.child_start.session_id: event.session_id for event in logged(records, "child_start")}


def sessions_of(records: Records, agent: str) -> set[str]:
    return {session_id for session_id, session in records.sessions.items() if session.agent == agent}


def failures(records: Records, kind: int | None = None) -> list[Event]:
    held = (event for event in logged(records, "turn_hold") if event.turn_hold.HasField("failure"))
    return [event for event in held if kind in (None, event.turn_hold.failure.kind)]


def may_have_counted(command: Command) -> bool:
    """False only if its one attempt was refused."""
    return bool(command.receipts or command.unanswered)


def place(event: Event) -> str:
    return f"{event.session_id} seq {event.seq}"
