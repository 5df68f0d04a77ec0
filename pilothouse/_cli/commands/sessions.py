"""The commands that change or copy a session. They never start a model or a tool."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pilothouse._cli import bulk, next_steps
from pilothouse._cli.budget import Limits, write_budget
from pilothouse._cli.connection import (
    OpenSession,
    connect,
    existing_session,
    find_or_create_session,
    is_empty,
)
from pilothouse._cli.exits import Exit
from pilothouse._cli.inputs import OwnerOptions, RequestOptions, message_from
from pilothouse._cli.options import (
    Agent,
    AsJson,
    Encoding,
    IdempotencyKey,
    MaxRounds,
    Message,
    Reason,
    SessionName,
    Supersede,
    Target,
    TurnId,
    parse_delay,
    parse_moment,
)
from pilothouse._cli.render import describe, listings
from pilothouse._cli.render.output import Output
from pilothouse._common.decoding import UTF8
from pilothouse._common.ids import is_session_id
from pilothouse._log.events import HELD, readable
from pilothouse.errors import invalid
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

RunId = Annotated[
    str,
    Option("--run", metavar="ID", help="Interrupt only if this is still the turn's run.", show_default=False),
]
After = Annotated[
    str,
    Option(metavar="DELAY", help="Queue it after this long, such as 90s, 1h30m or 3d.", show_default=False),
]
At = Annotated[
    str,
    Option(
        metavar="TIME",
        help="Queue it at this ISO time, which is local unless it has an offset.",
        show_default=False,
    ),
]
NewName = Annotated[str, Option("--name", metavar="NAME", help="The new session's name.", show_default=False)]
Seq = Annotated[
    int, Argument(metavar="SEQ", min=1, max=2**32 - 1, help="The input's number, from `queue list`.")
]


async def submit(
    target: Target,
    name: SessionName,
    options: RequestOptions,
    owner: OwnerOptions,
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="The text, or - to read it from stdin.")
    ] = None,
    agent: Agent = "",
    supersede: Supersede = False,
    after: After = "",
    at: At = "",
    as_json: AsJson = False,
    key: IdempotencyKey = "",
) -> None:
    """Queue a turn and print its id, without waiting for it. A new name creates a session.

    Without --server, the turn stays queued until `start` or `up`. With --after or --at, it sets a timer and
    prints the timer's id.
    """
    delay, moment = parse_delay(after), parse_moment(at)
    given = await options.with_text(text)
    out = Output()
    async with find_or_create_session(target, name, agent, **owner.read(), idempotency_key=key) as session:
        receipt = await session.client.submit(
            session.id, supersede=supersede, after=delay, at=moment, idempotency_key=key, **given
        )
        if as_json:
            out.json({"sessionId": session.id, **readable(receipt)})
        elif receipt.timer_id:
            out.line(receipt.timer_id)
            needs = " It runs only while `pilothouse up` does." if session.is_embedded else ""
            out.notice(f"Its turn is due at {listings.due(receipt.due_time)}.{needs}")
        else:
            out.line(receipt.turn_id)
            await next_steps.report_stored(session, receipt.turn_id)


async def steer(
    target: Target,
    name: SessionName,
    text: Message,
    turn: TurnId = "",
    as_json: AsJson = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> None:
    """Send a correction to a running turn. The model sees it at its next step.

    To steer a `run` from another terminal, try it without --server: the error gives the address to use.
    """
    text = await message_from(text, encoding)
    async with existing_session(target, name) as session:
        receipt = await session.client.steer(session.id, session.turn_id(turn), text, idempotency_key=key)
        if as_json:
            Output().json(readable(receipt))
        else:
            Output().notice("Stored. The turn's next step applies it.")


async def inject(
    target: Target,
    owner: OwnerOptions,
    name: SessionName,
    text: Message,
    agent: Agent = "",
    as_json: AsJson = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> None:
    """Add reference material for the next step, without starting a turn.

    A new name creates a session.
    """
    text = await message_from(text, encoding)
    async with find_or_create_session(target, name, agent, **owner.read(), idempotency_key=key) as session:
        receipt = await session.client.inject(session.id, text, idempotency_key=key)
        if as_json:
            Output().json({"sessionId": session.id, **readable(receipt)})
        else:
            Output().notice(f"Stored. The next step of session {session.label} applies it.")


async def interrupt(
    target: Target,
    name: SessionName,
    turn: TurnId = "",
    run: RunId = "",
    reason: Reason = "",
    key: IdempotencyKey = "",
) -> None:
    """Stop a running turn. `resume` continues it."""
    async with existing_session(target, name) as session:
        turn_id = session.turn_id(turn)
        await session.client.interrupt(session.id, turn_id, run_id=run, reason=reason, idempotency_key=key)
        Output().notice(f"Interrupted {turn_id}. To resume: {session.command('resume', session.label)}")


async def cancel(
    target: Target,
    selection: bulk.CancelSelection,
    name: bulk.SessionOrAll = "",
    turn: TurnId = "",
    reason: Reason = "",
    as_json: Annotated[bool, Option("--json", help="With --all, print the result as JSON.")] = False,
    key: IdempotencyKey = "",
) -> Exit:
    """End an unfinished turn for good.

    With --all, it counts the failed turns, asks, and cancels them. It exits 1 if it had to skip any, and
    says why.
    """
    if selection.is_wanted(name, {"--turn": turn}, {"--json": as_json}):
        return await bulk.cancel_all(target, selection, reason, as_json=as_json, key=key)
    async with existing_session(target, name) as session:
        turn_id = session.turn_id(turn)
        await session.client.cancel(session.id, turn_id, reason=reason, idempotency_key=key)
        Output().notice(f"Cancelled {turn_id}.")
        for queued_id in (await session.state()).queued_turn_ids[:1]:
            await next_steps.report_stored(session, queued_id)
    return Exit.OK


async def delete(target: Target, name: SessionName, key: IdempotencyKey = "") -> None:
    """Delete a session and its log, without asking."""
    if is_session_id(name) and not is_empty(target):
        # With no look-up first, a repeat with the same key succeeds though the session is gone.
        async with connect(target) as deployment:
            await deployment.client.delete_session(name, idempotency_key=key)
    else:
        async with existing_session(target, name) as session:
            await session.client.delete_session(session.id, idempotency_key=key)
    Output().notice(f"Deleted {name}.")


async def budget(
    target: Target,
    name: SessionName,
    limits: Limits,
    reset: Annotated[
        bool, Option("--reset", help="First go back to the limits in the agent's config.")
    ] = False,
    as_json: AsJson = False,
    key: IdempotencyKey = "",
) -> None:
    """Show what a session has spent and its limits, or change the limits."""
    async with existing_session(target, name) as session:
        await limits.apply(session, reset=reset, key=key)
        if as_json:
            now = await session.state()
            Output().json({"budget": readable(now.budget), "spent": readable(now.spent)})
        else:
            await write_budget(Output(), session)


# `queue`


async def list_inputs(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """List the inputs that no model has seen yet, in order."""
    async with existing_session(target, name) as session:
        inputs = await session.client.inputs(session.id)
    if as_json:
        Output().json(readable(api.ListInputsResponse(inputs=inputs)))
    else:
        listings.write_inputs(Output(), inputs)


async def edit_input(
    target: Target,
    name: SessionName,
    seq: Seq,
    text: Message,
    as_json: AsJson = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> None:
    """Change the text of a queued input. It keeps its place, and gets a new number."""
    text = await message_from(text, encoding)
    async with existing_session(target, name) as session:
        new_seq = await session.client.edit_input(session.id, seq, text, idempotency_key=key)
    if as_json:
        Output().json(readable(api.EditInputResponse(input_seq=new_seq)))
    else:
        Output().notice(f"Changed. It keeps its place, and is now {new_seq}.")


async def remove_input(target: Target, name: SessionName, seq: Seq, key: IdempotencyKey = "") -> None:
    """Remove a queued input. Removing a request cancels its turn."""
    async with existing_session(target, name) as session:
        await session.client.remove_input(session.id, seq, idempotency_key=key)
    Output().notice("Removed.")


# `goal`


async def set_goal(
    target: Target,
    owner: OwnerOptions,
    name: SessionName,
    text: Message,
    max_rounds: MaxRounds = None,
    agent: Agent = "",
    as_json: AsJson = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> None:
    """Give a session a goal, in place of any other. A new name creates a session.

    A server starts on the goal at once. Without --server, `start` does.
    """
    text = await message_from(text, encoding)
    async with find_or_create_session(target, name, agent, **owner.read(), idempotency_key=key) as session:
        goal = await session.client.set_goal(
            session.id, text, max_rounds=max_rounds or 0, idempotency_key=key
        )
        if as_json:
            Output().json({"sessionId": session.id, "goal": readable(goal)})
        else:
            Output().notice(describe.goal(goal))
            await next_steps.report_stored(session, (await session.state()).turn_id)


async def show_goal(target: Target, name: SessionName, as_json: AsJson = False) -> None:
    """Show the latest goal and its status."""
    async with existing_session(target, name) as session:
        goal = session.initial.goal
    if as_json:
        Output().json(readable(goal))
    else:
        Output().line(describe.goal(goal))


async def clear_goal(
    target: Target, name: SessionName, reason: Reason = "", key: IdempotencyKey = ""
) -> None:
    """End the goal. A turn that has already started goes on."""
    async with existing_session(target, name) as session:
        await session.client.clear_goal(session.id, reason=reason, idempotency_key=key)
    Output().notice(
        "Cleared." if session.initial.goal.status == ev.GOAL_STATUS_ACTIVE else "No goal is active."
    )


# Copies


async def fork(
    target: Target,
    name: SessionName,
    new_name: NewName = "",
    turn: Annotated[str, Option(metavar="ID", help="The last turn to copy.", show_default="the latest")] = "",
    step: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=2**32 - 1,
            help="The last step of that turn to copy.",
            show_default="the last that finished",
        ),
    ] = None,
    as_json: AsJson = False,
    key: IdempotencyKey = "",
) -> None:
    """Copy a session up to a finished step, and print the copy's id."""
    async with existing_session(target, name) as session:
        turn_id = session.turn_id(turn) if step else turn
        copy_id = await session.client.fork_session(
            session.id, turn_id=turn_id, step=step or 0, name=new_name, idempotency_key=key
        )
        _announce(await session.other(copy_id), as_json)


async def export(
    target: Target,
    name: SessionName,
    file: Annotated[
        str,
        Argument(
            metavar="FILE",
            help="Where to write it. A folder, such as golden/, also gets its subagents' sessions.",
            show_default="stdout",
        ),
    ] = "-",
) -> None:
    """Write a session as JSONL, to a file or a pipe."""
    async with existing_session(target, name) as session:
        if file != "-" and (file.endswith("/") or Path(file).expanduser().is_dir()):
            await _export_with_descendants(session, Path(file).expanduser())
        elif file != "-":
            await session.client.export_session(session.id, file)
            Output().notice(f"Exported to {file}.")
        elif sys.stdout.isatty():
            # Its exact text must be kept, and that may act on a terminal.
            raise invalid("an export is not written to a terminal", "name a file, or redirect the output")
        else:
            await session.client.export_session(session.id, sys.stdout.buffer)


async def _export_with_descendants(session: OpenSession, folder: Path) -> None:
    client = session.client
    name = (await client.get_session(session.id)).name
    # A name may be any text.
    stem = name if re.fullmatch(r"\w[\w-]{0,49}", name) else session.id
    folder.mkdir(parents=True, exist_ok=True)
    family = [session.id]
    for each in family:
        path = folder / (f"{stem}.jsonl" if each == session.id else f"{stem}.{each}.jsonl")
        await client.export_session(each, path)
        Output().notice(f"Exported to {path}.")
        family += [child.session_id async for child in client.list_children(each)]


async def import_(
    target: Target,
    file: Annotated[str, Argument(metavar="FILE", help="An export, or - to read it from stdin.")],
    new_name: NewName = "",
    agent: Annotated[
        str, Option(metavar="NAME", help="The agent to give it.", show_default="the export's")
    ] = "",
    as_json: AsJson = False,
    key: IdempotencyKey = "",
) -> None:
    """Store an export as a new session, and print its id."""
    try:
        # Not sys.stdin: Python aborts at exit if a thread is still waiting on that.
        source = open(0 if file == "-" else file, "rb")  # noqa: PTH123, SIM115
    except OSError as error:
        raise invalid(f"cannot read {file}: {error.strerror}", "name a file that `export` wrote") from None
    with source:
        async with connect(target) as deployment:
            client = deployment.client
            session_id = await client.import_session(source, name=new_name, agent=agent, idempotency_key=key)
            _announce(OpenSession(target, deployment, await client.get_session(session_id)), as_json)


def _announce(copy: OpenSession, as_json: bool) -> None:
    out = Output()
    if as_json:
        out.json({"sessionId": copy.id})
        return
    out.line(copy.id)
    if copy.initial.turn_status in HELD:
        out.notice(f"Its last turn had not ended. To resume: {copy.command('resume', copy.label)}")
    else:
        out.notice(f"To go on: {copy.command('chat', '--session', copy.label)}")
