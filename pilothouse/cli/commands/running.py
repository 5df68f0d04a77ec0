"""The commands that run a turn to its next stop, and show it."""

import sys
from typing import Annotated

from typer import Argument, Option

from pilothouse.cli import ways_out
from pilothouse.cli.attending import Attendant
from pilothouse.cli.budgeting import Limits
from pilothouse.cli.chat import Opening, converse
from pilothouse.cli.connecting import OpenSession, any_session, existing_session
from pilothouse.cli.exits import Exit
from pilothouse.cli.keyboard import message_from, text_or_stdin
from pilothouse.cli.options import (
    Agent,
    AsEvents,
    IdempotencyKey,
    MaxRounds,
    RequestId,
    SessionName,
    Supersede,
    Target,
    TurnId,
)
from pilothouse.cli.output import Output
from pilothouse.cli.requesting import Extras
from pilothouse.errors import Refused, invalid
from pilothouse.log.events import FINAL, enum_word
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api

SessionOption = Annotated[
    str,
    Option(
        "--session",
        metavar="NAME",
        help="The session to continue, by name or id. A new name creates one.",
        show_default=False,
    ),
]
Goal = Annotated[
    str | None,
    Option(metavar="TEXT", help="What to work toward, turn after turn, until the model says it is met."),
]
Result = Annotated[
    str | None, Option(metavar="TEXT", help="What the model reads as the call's result; - reads stdin.")
]
IsError = Annotated[bool, Option("--error", help="The call failed, and the result says how.")]
DenialReason = Annotated[
    str, Option(metavar="TEXT", help="Why. The model reads the reason for a denial.", show_default=False)
]

_OPENED_BY = {
    api.ACTION_KIND_APPROVAL: "approval_asked",
    api.ACTION_KIND_EXTERNAL: "tool_dispatch",
    api.ACTION_KIND_RECONCILE: "tool_lost",
}


async def run(
    target: Target,
    extras: Extras,
    limits: Limits,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The request, or - to read it from stdin.")
    ] = None,
    agent: Agent = "",
    name: SessionOption = "",
    goal: Goal = None,
    max_rounds: MaxRounds = None,
    as_json: AsEvents = False,
    supersede: Supersede = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Run one turn and print its answer, or with --goal run turns until the goal ends.

    Exits 0 if it completed or the goal is met, 3 if it waits for a person, 2 for bad usage, else 1.
    """
    if max_rounds and goal is None:
        raise invalid("--max-rounds counts the rounds of a goal", "add --goal, or leave it out")
    objective = None if goal is None else await message_from(goal)
    only_goal = objective and prompt is None and extras.request is None
    if only_goal and (supersede or extras != Extras()):
        raise invalid("--context, --image, --answer-schema and --supersede go with a prompt", "give one too")
    given = None if only_goal else await extras.with_text(prompt)
    async with any_session(target, name, agent, idempotency_key=key, run_turns=True) as session:
        client, attendant, turn_id = session.client, Attendant(session, as_json=as_json), ""
        await limits.apply(session, key=key and f"{key}:budget")
        if given:
            turn_id = (
                await client.submit(session.id, supersede=supersede, idempotency_key=key, **given)
            ).turn_id
        if objective:
            await client.set_goal(
                session.id, objective, max_rounds=max_rounds or 0, idempotency_key=key and f"{key}:goal"
            )
        code = await (attendant.goal(turn_id) if objective else attendant.new_turn(turn_id))
        if code is Exit.OK and not (name or as_json) and sys.stderr.isatty():
            Output().notice(f"To go on, add --session {session.id}")
        return code


async def chat(
    target: Target,
    extras: Extras,
    limits: Limits,
    agent: Agent = "",
    name: SessionOption = "",
    goal: Goal = None,
    max_rounds: MaxRounds = None,
) -> Exit:
    """Talk to an agent. Typing during a turn steers it, and Ctrl-C interrupts it."""
    opening = Opening(
        await extras.read(), None if goal is None else await message_from(goal), max_rounds or 0
    )
    async with any_session(target, name, agent, run_turns=True) as session:
        await limits.apply(session)
        return await converse(session, opening)


async def resume(
    target: Target,
    name: SessionName,
    limits: Limits,
    turn: TurnId = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Continue a turn that was interrupted, failed or left unfinished, after setting any limits given."""
    async with existing_session(target, name, run_turns=True) as session:
        found = await session.client.get_turn(session.id, session.turn_id(turn))
        await limits.apply(session, key=key and f"{key}:budget")
        unfinished = session.is_embedded and found.status in (ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_QUEUED)
        if not (unfinished or found.status == ev.TURN_STATUS_SUSPENDED):
            await _resume(session, found, key)
        return await _carry_on(session, found.turn_id, as_json)


async def _resume(session: OpenSession, turn: api.Turn, key: str) -> None:
    try:
        await session.client.resume(session.id, turn.turn_id, idempotency_key=key)
    except Refused as refused:
        if refused.reason != errors_pb2.REFUSAL_REASON_OVER_BUDGET:
            raise
        command, _ = await ways_out.commands(session, turn)
        raise Refused(refused.reason, refused.message, f"to raise it and resume: {command}") from None


async def compact(
    target: Target,
    name: SessionName,
    focus: Annotated[
        str, Argument(metavar="[FOCUS]", help="What the summary should keep.", show_default=False)
    ] = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Summarise a session's history now. The log keeps all of it."""
    focus = await text_or_stdin(focus)
    async with existing_session(target, name, run_turns=True) as session:
        turn_id = await session.client.compact(session.id, focus, idempotency_key=key)
        return await Attendant(session, as_json=as_json).new_turn(turn_id)


async def start(
    target: Target, name: SessionName, as_json: AsEvents = False, key: IdempotencyKey = ""
) -> Exit:
    """Run a session's queued turns, releasing those that manual dispatch holds back."""
    async with existing_session(target, name, run_turns=True) as session:
        await session.client.start(session.id, idempotency_key=key)
        found = session.found
        if not found.turn_id or found.turn_status in FINAL:
            Output().notice("No turn is queued.")
            return Exit.OK
        return await Attendant(session, as_json=as_json).stored_turns(_with_the_queue(session, found.turn_id))


async def approve(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Let a call run, and continue its turn."""
    return await respond(target, name, request, approved=True, as_json=as_json, key=key)


async def deny(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    reason: DenialReason = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Refuse a call, and continue its turn."""
    return await respond(target, name, request, approved=False, reason=reason, as_json=as_json, key=key)


async def respond(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    result: Result = None,
    is_error: IsError = False,
    approved: Annotated[bool | None, Option("--approve/--deny", help="Answer an approval.")] = None,
    reason: DenialReason = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Give an external tool's result or answer an approval, and continue the turn."""
    if (approved is None) == (result is None):
        raise invalid("respond needs exactly one answer", "give --result, --approve or --deny")
    text = result and await text_or_stdin(result)
    async with existing_session(target, name, run_turns=True) as session:
        kind = api.ACTION_KIND_EXTERNAL if approved is None else api.ACTION_KIND_APPROVAL
        request = request or await _only_request(session, kind, key)
        if approved:
            await session.require_tool(request)
        reply = await session.client.respond(
            session.id,
            request,
            approved=approved,
            result=text,
            reason=reason,
            is_error=is_error,
            idempotency_key=key,
        )
        return await _carry_on(session, reply.turn_id, as_json)


async def reconcile(
    target: Target,
    name: SessionName,
    reason: Annotated[str, Option(metavar="TEXT", help="How you know.")],
    request: RequestId = "",
    result: Result = None,
    is_error: IsError = False,
    run_again: Annotated[bool, Option("--run-again", help="It did not take effect: run it.")] = False,
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Say what a call that was cut short did, and continue its turn."""
    if run_again == (result is not None):
        raise invalid("reconcile needs exactly one outcome", "give --result or --run-again")
    text = result and await text_or_stdin(result)
    async with existing_session(target, name, run_turns=True) as session:
        request = request or await _only_request(session, api.ACTION_KIND_RECONCILE, key)
        if run_again:
            await session.require_tool(request)
        reply = await session.client.reconcile(
            session.id,
            request,
            reason=reason,
            result=text,
            run_again=run_again,
            is_error=is_error,
            idempotency_key=key,
        )
        return await _carry_on(session, reply.turn_id, as_json)


async def _only_request(session: OpenSession, kind: api.ActionKind.ValueType, key: str) -> str:
    ids = [action.request_id for action in await session.client.pending(session.id) if action.kind == kind]
    if key and not ids:
        # This may repeat the command that answered the latest one.
        opened = (
            getattr(event, _OPENED_BY[kind]).request_id for event in await session.client.events(session.id)
        )
        ids = [request_id for request_id in opened if request_id][-1:]
    if len(ids) == 1:
        return ids[0]
    word, listing = enum_word(api.ActionKind, kind), session.command("pending", session.label)
    if ids:
        raise invalid(f"{len(ids)} {word} requests are pending", f"name one of those listed by: {listing}")
    raise Refused(
        errors_pb2.REFUSAL_REASON_UNKNOWN_REQUEST, f"no {word} request is pending", f"see: {listing}"
    )


async def _carry_on(session: OpenSession, turn_id: str, as_json: bool) -> Exit:
    # The turns behind it start in this process when it ends, so leaving then would cut them short.
    turn_ids = _with_the_queue(session, turn_id) if session.is_embedded else [turn_id]
    return await Attendant(session, as_json=as_json).stored_turns(turn_ids)


def _with_the_queue(session: OpenSession, turn_id: str) -> list[str]:
    return list(dict.fromkeys([turn_id, *session.found.queued_turn_ids]))
