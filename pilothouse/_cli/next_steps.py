"""Says where a turn stands, with the exact commands that take it further."""

from pilothouse._cli import exits
from pilothouse._cli.budget import raised_limits
from pilothouse._cli.connection import OpenSession
from pilothouse._cli.exits import Exit
from pilothouse._cli.render import describe
from pilothouse._cli.render.output import Output
from pilothouse._log.events import FINAL, HELD
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api


async def report(session: OpenSession, out: Output, turn: api.Turn) -> Exit:
    """Prints how the turn stands, unless it completed, and returns the exit code for that."""
    awaits_start = await session.awaits_start(turn)
    moves = await commands(session, turn)
    if turn.held_turn_id:
        held = await session.client.get_turn(session.id, turn.held_turn_id)
        behind = (
            f"Your request is stored, behind turn {held.turn_id}, which is {describe.status(held.status)}."
        )
        out.notice(behind, "yellow")
        await _list_actions(session, out)
        out.notice("\n  ".join(["Yours runs once that turn has completed or is cancelled:", *moves]), "")
    elif turn.status == ev.TURN_STATUS_SUSPENDED:
        out.notice(f"Turn {turn.turn_id} is suspended, and waits for an answer.", "yellow")
        await _list_actions(session, out)
    elif turn.status in HELD:
        await _list_actions(session, out)
        out.error(f"{describe.ending(turn).rstrip('.')}. To resume: {moves[0]}")
    elif awaits_start:
        out.notice(f'Your request is stored, and dispatch is "manual". To run it: {moves[0]}', "yellow")
    elif turn.status not in FINAL:
        verb = "run it" if session.is_embedded else "wait for it"
        standing = "is queued" if turn.status == ev.TURN_STATUS_QUEUED else "has not finished"
        out.notice(f"Turn {turn.turn_id} {standing}. To {verb}: {moves[0]}", "yellow")
    elif turn.status != ev.TURN_STATUS_COMPLETED:
        out.error(describe.ending(turn))
    elif (await session.state()).pending_actions:
        # Parked calls, which outlast their turn.
        await _list_actions(session, out)
    return exits.for_turn(turn, awaits_start=awaits_start)


async def report_goal(session: OpenSession, out: Output, own_turn_id: str = "") -> Exit:
    """Reports on an unfinished turn if there is one, and otherwise says how to continue the goal."""
    state = await session.state()
    if state.turn_id and state.turn_status not in FINAL:
        turn_id = own_turn_id if own_turn_id in state.queued_turn_ids else state.turn_id
        return await report(session, out, await session.client.get_turn(session.id, turn_id))
    if state.goal.status in (ev.GOAL_STATUS_BLOCKED, ev.GOAL_STATUS_OUT_OF_ROUNDS):
        reply = ["REPLY"] if state.goal.status == ev.GOAL_STATUS_BLOCKED else []
        again = session.command("run", *reply, f"--goal={state.goal.objective}", "--session", session.label)
        out.notice(f"To go on: {again}", "")
    return exits.for_goal(state.goal.status)


async def report_stored(session: OpenSession, turn_id: str) -> None:
    """Reports on a stored turn, unless a server will run it with no further command."""
    turn = await session.client.get_turn(session.id, turn_id)
    if session.is_embedded or turn.held_turn_id or await session.awaits_start(turn):
        await report(session, Output(), turn)


async def commands(session: OpenSession, turn: api.Turn) -> list[str]:
    """The commands that move the turn on, leaving out the answers to pending actions."""
    if turn.held_turn_id:
        return await commands(session, await session.client.get_turn(session.id, turn.held_turn_id))
    if turn.status in (ev.TURN_STATUS_INTERRUPTED, ev.TURN_STATUS_FAILED):
        limits = await raised_limits(session, turn)
        options = [word for name, limit in limits.items() for word in (f"--{name}", limit)]
        return [session.command("resume", session.label, *options), session.command("cancel", session.label)]
    if turn.status == ev.TURN_STATUS_SUSPENDED:
        return [session.command("cancel", session.label)]
    if turn.status in FINAL:
        return []
    if await session.awaits_start(turn) or (session.is_embedded and turn.status == ev.TURN_STATUS_QUEUED):
        return [session.command("start", session.label)]
    if session.is_embedded:
        return [session.command("resume", session.label)]
    return [session.command("await", session.label, "--turn", turn.turn_id)]


_ANSWERS = {
    api.ACTION_KIND_APPROVAL: [["approve"], ["deny"]],
    api.ACTION_KIND_EXTERNAL: [["respond", "--result", "RESULT"]],
    api.ACTION_KIND_RECONCILE: [
        ["reconcile", "--result", "RESULT", "--reason", "REASON"],
        ["reconcile", "--run-again", "--reason", "REASON"],
    ],
}


def answer_commands(session: OpenSession, action: api.PendingAction) -> list[str]:
    return [
        session.command(name, session.label, action.request_id, *options)
        for name, *options in _ANSWERS[action.kind]
    ]


async def action_and_answers(session: OpenSession, action: api.PendingAction) -> str:
    return "\n  ".join(
        [describe.action(action, await session.child_agent(action)), *answer_commands(session, action)]
    )


async def _list_actions(session: OpenSession, out: Output) -> None:
    for action in await session.client.pending(session.id):
        out.notice(await action_and_answers(session, action), "")
