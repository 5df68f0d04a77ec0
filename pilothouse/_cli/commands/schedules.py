"""`pilothouse schedules`."""

from typing import Annotated, Literal

from google.protobuf.timestamp_pb2 import Timestamp
from typer import Argument, Option

from pilothouse._cli import next_steps
from pilothouse._cli.connection import Deployment, OpenSession, connect
from pilothouse._cli.inputs import OwnerOptions, message_from
from pilothouse._cli.options import AsJson, Encoding, IdempotencyKey, Message, OnlyUser, Target
from pilothouse._cli.render import describe
from pilothouse._cli.render.output import Output, brief
from pilothouse._common.dates import zone_named
from pilothouse._common.decoding import UTF8
from pilothouse._log.events import enum_word, readable
from pilothouse.v1 import schedules_pb2 as pb

_CRON = 'Minute, hour, day of the month, month and day of the week, in quotes: "0 9 * * MON-FRI".'
Name = Annotated[str, Argument(metavar="NAME", help="The schedule's name.")]
_ZONE = Option(metavar="NAME", help="An IANA time zone, such as Europe/Berlin.")
_AGENT = Option(metavar="NAME", help="The agent that gets the text.", show_default=False)
_SESSION = Option(
    metavar="NAME", help="A standing session, in place of a new one each time.", show_default=False
)
_OVERLAP = Option(help="What a firing does while the last turn is under way.")
_MISSED = Option(help="What becomes of the firings that fell in an outage.")


async def list_schedules(target: Target, user: OnlyUser = None, as_json: AsJson = False) -> None:
    """List the schedules, each with its next due time and its last firing."""
    async with connect(target) as deployment:
        found = [each async for each in deployment.client.list_schedules(user=user)]
    out = Output()
    if as_json:
        out.json({"schedules": [readable(each) for each in found]})
    elif not found:
        out.notice("There are no such schedules. Make one with `pilothouse schedules create`.")
    else:
        rows = [
            (
                each.name,
                brief(each.cron),
                each.time_zone,
                "paused" if each.paused else "".join(_time(each, time) for time in each.next_times[:1]),
                "".join(f"{_time(each, last.due_time)}, {_outcome(last)}" for last in each.firings),
            )
            for each in found
        ]
        out.table(("SCHEDULE", "CRON", "ZONE", "NEXT", "LAST"), rows, unwrapped=4)


async def show(target: Target, name: Name, as_json: AsJson = False) -> None:
    """Show a schedule with its next due times and recent firings, in its own time zone."""
    async with connect(target) as deployment:
        _write(await deployment.client.get_schedule(name), as_json)


async def create(
    target: Target,
    name: Name,
    cron: Annotated[str, Argument(metavar="CRON", help=_CRON)],
    text: Message,
    owner: OwnerOptions,
    time_zone: Annotated[str, _ZONE] = "UTC",
    agent: Annotated[str, _AGENT] = "",
    session: Annotated[str, _SESSION] = "",
    overlap: Annotated[Literal["skip", "allow", "replace"], _OVERLAP] = "skip",
    missed: Annotated[Literal["once", "skip", "all"], _MISSED] = "once",
    paused: Annotated[bool, Option("--paused", help="Create it paused.")] = False,
    as_json: AsJson = False,
    encoding: Encoding = UTF8,
) -> None:
    """Submit a text to an agent at the times of a cron expression.

    It fires while `up`, `serve` or your program runs.
    """
    text = await message_from(text, encoding)
    async with connect(target, needs_default=not agent) as deployment:
        schedule = await deployment.client.create_schedule(
            name,
            cron,
            text,
            time_zone=time_zone,
            agent=agent,
            session=session,
            overlap=overlap,
            missed=missed,
            paused=paused,
            **owner.read(),
        )
        _write(schedule, as_json)
        _say_if_idle(deployment)


async def update(
    target: Target,
    name: Name,
    cron: Annotated[str | None, Option("--cron", metavar="CRON", help=_CRON)] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="The text, or - for stdin.")] = None,
    time_zone: Annotated[str | None, _ZONE] = None,
    agent: Annotated[str | None, _AGENT] = None,
    session: Annotated[str | None, _SESSION] = None,
    overlap: Annotated[Literal["skip", "allow", "replace"] | None, _OVERLAP] = None,
    missed: Annotated[Literal["once", "skip", "all"] | None, _MISSED] = None,
    as_json: AsJson = False,
    encoding: Encoding = UTF8,
) -> None:
    """Change a schedule that is not from the config. New times count from now."""
    text = text and await message_from(text, encoding)
    async with connect(target) as deployment:
        schedule = await deployment.client.update_schedule(
            name,
            cron=cron,
            text=text,
            time_zone=time_zone,
            agent=agent,
            session=session,
            overlap=overlap,
            missed=missed,
        )
    _write(schedule, as_json)


async def pause(target: Target, name: Name, as_json: AsJson = False) -> None:
    """Stop a schedule's firings. Turns that it has started go on."""
    async with connect(target) as deployment:
        schedule = await deployment.client.pause_schedule(name)
    if as_json:
        Output().json(readable(schedule))
    else:
        Output().notice(f"{name} is paused.")


async def resume(target: Target, name: Name, as_json: AsJson = False) -> None:
    """Let a schedule fire again. The due times in its pause are not made up."""
    async with connect(target) as deployment:
        schedule = await deployment.client.resume_schedule(name)
    if as_json:
        Output().json(readable(schedule))
        return
    for time in schedule.next_times[:1]:
        Output().notice(f"{name} is next due {_time(schedule, time)}, {schedule.time_zone} time.")
    _say_if_idle(deployment)


async def run(target: Target, name: Name, as_json: AsJson = False, key: IdempotencyKey = "") -> None:
    """Fire a schedule now, even a paused one, and print its session's id without waiting.

    Without --server, the turn stays queued until `start` or `up`.
    """
    async with connect(target, needs_default=True) as deployment:
        firing = await deployment.client.run_schedule(name, idempotency_key=key)
        if as_json:
            Output().json(readable(firing))
            return
        Output().line(firing.session_id)
        session = OpenSession(target, deployment, await deployment.client.get_session(firing.session_id))
        await next_steps.report_stored(session, firing.turn_id)


async def delete(target: Target, name: Name, key: IdempotencyKey = "") -> None:
    """Delete a schedule that is not from the config. Its sessions stay."""
    async with connect(target) as deployment:
        await deployment.client.delete_schedule(name, idempotency_key=key)
    Output().notice(f"{name} is deleted.")


def _say_if_idle(deployment: Deployment) -> None:
    if deployment.runtime:
        Output().notice("Schedules fire only while `pilothouse up` or your program runs.")


def _write(schedule: pb.Schedule, as_json: bool) -> None:
    out = Output()
    if as_json:
        out.json(readable(schedule))
        return
    facts = {
        "Schedule": schedule.name + " (from the config)" * schedule.from_config,
        "When": f"{schedule.description} ({brief(schedule.cron, 200)}), {schedule.time_zone} time",
        "Text": brief(schedule.text, 1000),
        "Agent": schedule.agent,
        "Session": schedule.session or "a new one for each firing",
        "User": schedule.user,
        "Metadata": brief(schedule.metadata.decode(), 1000),
        "Overlap": schedule.overlap,
        "Missed": schedule.missed,
        "Paused": schedule.pause_reason,
        "Next": f"\n{'':10}".join(_time(schedule, time) for time in schedule.next_times),
    }
    out.line("\n".join(f"{label:<9} {fact}" for label, fact in facts.items() if fact))
    if schedule.firings:
        out.line()
        rows = [
            (_span(schedule, each), _outcome(each), each.session_id or brief(each.reason, 400))
            for each in schedule.firings
        ]
        out.table(("DUE", "OUTCOME", "SESSION OR REASON"), rows, unwrapped=2)


def _time(schedule: pb.Schedule, time: Timestamp) -> str:
    local = time.ToDatetime(zone_named(schedule.time_zone))
    return f"{local:%a %Y-%m-%d %H:%M}" + (f":{local:%S}" if local.second else "")


def _span(schedule: pb.Schedule, firing: pb.Firing) -> str:
    last = f" to {_time(schedule, firing.last_due_time)}" if firing.HasField("last_due_time") else ""
    return _time(schedule, firing.due_time) + last


def _outcome(firing: pb.Firing) -> str:
    word = enum_word(pb.FiringOutcome, firing.outcome)
    if firing.turn_status:
        word = f"turn {describe.status(firing.turn_status)}"
    return f"{word} (run by {brief(firing.run_by)})" if firing.run_by else word
