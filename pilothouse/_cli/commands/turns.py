"""The commands that start or continue a turn, and follow it to its next stop."""

import sys
from typing import Annotated

from typer import Argument, Option

from pilothouse._cli import bulk, next_steps
from pilothouse._cli.budget import Limits
from pilothouse._cli.connection import OpenSession, existing_session, find_or_create_session
from pilothouse._cli.exits import Exit
from pilothouse._cli.follow import TurnFollower
from pilothouse._cli.inputs import OwnerOptions, RequestOptions, json_object, message_from, text_or_stdin
from pilothouse._cli.options import (
    Agent,
    AsEvents,
    Encoding,
    IdempotencyKey,
    MaxRounds,
    OnBehalfOf,
    SessionName,
    Supersede,
    Target,
    TurnId,
)
from pilothouse._cli.render.output import Output
from pilothouse._common.decoding import UTF8
from pilothouse._log.events import FINAL, enum_word
from pilothouse.errors import Refused, invalid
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
    Option(
        metavar="TEXT", help="A goal to work toward, turn after turn, until the model says that it is met."
    ),
]
RequestId = Annotated[
    str, Argument(metavar="REQUEST", help="The id that `pending` shows.", show_default="the only one pending")
]
Result = Annotated[
    str | None, Option(metavar="TEXT", help="The call's result, for the model; - reads stdin.")
]
IsError = Annotated[bool, Option("--error", help="The call failed, and --result is its error.")]
DenialReason = Annotated[
    str,
    Option(metavar="TEXT", help="The reason. The model sees it if the call is denied.", show_default=False),
]
Arguments = Annotated[
    str | None,
    Option(metavar="JSON|FILE", help="Approve the call with this JSON object in place of all its arguments."),
]
_OPENED_BY = {
    api.ACTION_KIND_APPROVAL: "approval_asked",
    api.ACTION_KIND_EXTERNAL: "tool_dispatch",
    api.ACTION_KIND_RECONCILE: "tool_lost",
}


async def run(
    target: Target,
    options: RequestOptions,
    limits: Limits,
    owner: OwnerOptions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="The request, or - to read it from stdin.")
    ] = None,
    agent: Agent = "",
    name: SessionOption = "",
    goal: Goal = None,
    max_rounds: MaxRounds = None,
    as_json: AsEvents = False,
    supersede: Supersede = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Run one turn and print its answer. With --goal, run turns until the goal ends.

    The answer goes to stdout, and tool activity to stderr. On a terminal it asks you for approvals;
    otherwise it prints the commands that answer them. Ctrl-C interrupts the turn, and `resume` continues
    it. Budget limits stay with the session until you change them.

    It exits 0 if the turn completed or the goal is met, 3 if it waits for a person, 2 for bad usage or
    config, and 1 otherwise.
    """
    if max_rounds and goal is None:
        raise invalid("--max-rounds counts the rounds of a goal", "add --goal, or leave it out")
    objective = None if goal is None else await message_from(goal, options.encoding)
    only_goal = objective and prompt is None and options.request is None
    if only_goal and (supersede or options != RequestOptions()):
        raise invalid("--context, --image, --answer-schema and --supersede go with a prompt", "give one too")
    given = None if only_goal else await options.with_text(prompt)
    async with find_or_create_session(
        target, name, agent, **owner.read(), idempotency_key=key, run_turns=True
    ) as session:
        client, follower, turn_id = session.client, TurnFollower(session, as_json=as_json), ""
        await limits.apply(session, key=key and f"{key}:budget")
        if given:
            turn_id = (
                await client.submit(session.id, supersede=supersede, idempotency_key=key, **given)
            ).turn_id
        if objective:
            await client.set_goal(
                session.id, objective, max_rounds=max_rounds or 0, idempotency_key=key and f"{key}:goal"
            )
        code = await (follower.goal(turn_id) if objective else follower.new_turn(turn_id))
        if code is Exit.OK and not (name or as_json) and sys.stderr.isatty():
            Output().notice(f"To go on, add --session {session.id}")
        return code


async def chat(
    target: Target,
    options: RequestOptions,
    limits: Limits,
    owner: OwnerOptions,
    agent: Agent = "",
    name: SessionOption = "",
    goal: Goal = None,
    max_rounds: MaxRounds = None,
) -> Exit:
    """Talk to an agent. Typing during a turn steers it, and Ctrl-C interrupts it.

    /help lists the slash commands, Alt-Enter adds a line, and Ctrl-D leaves. Without --server, leaving
    interrupts a running turn. --image goes with the first message, and --context and --answer-schema with
    every one.

    With piped stdin, each line is sent when the turn before it has stopped.
    """
    from pilothouse._cli.chat import ChatOptions, run_chat

    chat_options = ChatOptions(
        await options.read(),
        None if goal is None else await message_from(goal, options.encoding),
        max_rounds or 0,
        options.encoding,
    )
    async with find_or_create_session(target, name, agent, **owner.read(), run_turns=True) as session:
        await limits.apply(session)
        return await run_chat(session, chat_options)


async def compact(
    target: Target,
    name: SessionName,
    focus: Annotated[
        str, Argument(metavar="FOCUS", help="What the summary should keep.", show_default=False)
    ] = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> Exit:
    """Summarise a session's history now, to free the model's context. The log keeps everything."""
    focus = await text_or_stdin(focus, encoding)
    async with existing_session(target, name, run_turns=True) as session:
        turn_id = await session.client.compact(session.id, focus, idempotency_key=key)
        return await TurnFollower(session, as_json=as_json).new_turn(turn_id)


async def approve(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    arguments: Arguments = None,
    on_behalf_of: OnBehalfOf = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> Exit:
    """Approve a tool call, and continue its turn."""
    return await respond(
        target,
        name,
        request,
        approved=True,
        arguments=arguments,
        on_behalf_of=on_behalf_of,
        as_json=as_json,
        key=key,
        encoding=encoding,
    )


async def deny(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    reason: DenialReason = "",
    on_behalf_of: OnBehalfOf = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Deny a tool call, and continue its turn."""
    return await respond(
        target,
        name,
        request,
        approved=False,
        reason=reason,
        on_behalf_of=on_behalf_of,
        as_json=as_json,
        key=key,
    )


async def respond(
    target: Target,
    name: SessionName,
    request: RequestId = "",
    result: Result = None,
    is_error: IsError = False,
    approved: Annotated[bool | None, Option("--approve/--deny", help="Answer an approval.")] = None,
    arguments: Arguments = None,
    on_behalf_of: OnBehalfOf = "",
    reason: DenialReason = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> Exit:
    """Give an external tool's result or answer an approval, and continue the turn."""
    if (approved is None) == (result is None):
        raise invalid("respond needs exactly one answer", "give --result, --approve or --deny")
    edited = None if arguments is None else json_object("--arguments", arguments, encoding)
    text = result and await text_or_stdin(result, encoding)
    async with existing_session(target, name, run_turns=True) as session:
        kind = api.ACTION_KIND_EXTERNAL if approved is None else api.ACTION_KIND_APPROVAL
        request = request or await _only_request(session, kind, key)
        session = await session.root_if_embedded()
        if approved:
            await session.require_tool(request)
        reply = await session.client.respond(
            session.id,
            request,
            approved=approved,
            arguments=edited,
            on_behalf_of=on_behalf_of,
            result=text,
            reason=reason,
            is_error=is_error,
            idempotency_key=key,
        )
        return await _continue(session, reply.turn_id, as_json)


async def reconcile(
    target: Target,
    name: SessionName,
    reason: Annotated[str, Option(metavar="TEXT", help="How you know what happened. It is kept in the log.")],
    request: RequestId = "",
    result: Result = None,
    is_error: IsError = False,
    run_again: Annotated[
        bool, Option("--run-again", help="The call did not take effect, so run it again.")
    ] = False,
    on_behalf_of: OnBehalfOf = "",
    as_json: AsEvents = False,
    key: IdempotencyKey = "",
    encoding: Encoding = UTF8,
) -> Exit:
    """Say what happened to a tool call that a crash cut short, and continue its turn.

    Give --result if the call took effect, or --run-again if it did not.
    """
    if run_again == (result is not None):
        raise invalid("reconcile needs exactly one outcome", "give --result or --run-again")
    text = result and await text_or_stdin(result, encoding)
    async with existing_session(target, name, run_turns=True) as session:
        request = request or await _only_request(session, api.ACTION_KIND_RECONCILE, key)
        session = await session.root_if_embedded()
        if run_again:
            await session.require_tool(request)
        reply = await session.client.reconcile(
            session.id,
            request,
            reason=reason,
            result=text,
            run_again=run_again,
            on_behalf_of=on_behalf_of,
            is_error=is_error,
            idempotency_key=key,
        )
        return await _continue(session, reply.turn_id, as_json)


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


async def resume(
    target: Target,
    limits: Limits,
    selection: bulk.Selection,
    name: bulk.SessionOrAll = "",
    turn: TurnId = "",
    as_json: Annotated[
        bool, Option("--json", help="Print the events as JSON, one a line; with --all, the result.")
    ] = False,
    key: IdempotencyKey = "",
) -> Exit:
    """Continue a turn that failed, was interrupted, or was left unfinished by a crash.

    If the turn ran out of budget, give it a higher limit, such as --turn-steps 40.

    With --all, it resumes every failed turn and does not wait for them. Without --server, they run at the
    next `up`. It exits 1 if it had to skip any, and says why.
    """
    if selection.is_wanted(name, {"--turn": turn, **{f"--{limit}": True for limit in limits.named}}):
        return await bulk.resume_all(target, selection, as_json=as_json, key=key)
    async with existing_session(target, name, run_turns=True) as session:
        found = await session.client.get_turn(session.id, session.turn_id(turn))
        await limits.apply(session, key=key and f"{key}:budget")
        unfinished = session.is_embedded and found.status in (ev.TURN_STATUS_RUNNING, ev.TURN_STATUS_QUEUED)
        if not (unfinished or found.status == ev.TURN_STATUS_SUSPENDED):
            await _resume(session, found, key)
        return await _continue(session, found.turn_id, as_json)


async def _resume(session: OpenSession, turn: api.Turn, key: str) -> None:
    try:
        await session.client.resume(session.id, turn.turn_id, idempotency_key=key)
    except Refused as refused:
        if refused.reason != errors_pb2.REFUSAL_REASON_OVER_BUDGET:
            raise
        command, _ = await next_steps.commands(session, turn)
        raise Refused(refused.reason, refused.message, f"to raise it and resume: {command}") from None


async def start(
    target: Target, name: SessionName, as_json: AsEvents = False, key: IdempotencyKey = ""
) -> Exit:
    """Run a session's queued turns, including those that manual dispatch holds back."""
    async with existing_session(target, name, run_turns=True) as session:
        await session.client.start(session.id, idempotency_key=key)
        found = session.initial
        if not found.turn_id or found.turn_status in FINAL:
            Output().notice("No turn is queued.")
            return Exit.OK
        return await TurnFollower(session, as_json=as_json).stored_turns(
            _with_the_queue(session, found.turn_id)
        )


async def _continue(session: OpenSession, turn_id: str, as_json: bool) -> Exit:
    # The turns behind it start in this process when it ends, so leaving then would cut them short.
    turn_ids = _with_the_queue(session, turn_id) if session.is_embedded else [turn_id]
    return await TurnFollower(session, as_json=as_json).stored_turns(turn_ids)


def _with_the_queue(session: OpenSession, turn_id: str) -> list[str]:
    return list(dict.fromkeys([turn_id, *session.initial.queued_turn_ids]))
