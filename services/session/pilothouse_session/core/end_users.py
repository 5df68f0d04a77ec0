"""When an end user may not stop or resume a turn. That changes by the moment, so each command checks it.

A user who could stop a payment halfway, and dismiss the question of whether it went through, could then ask
for it again.
"""

from collections.abc import Iterable

from pilothouse._common.identity import forbidden
from pilothouse.errors import Refused
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1.errors_pb2 import REFUSAL_REASON_ACTIONS_PENDING, REFUSAL_REASON_BODY_RUNNING
from pilothouse_session.core import queries
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import State


def check_for_end_user(before: State, events: Iterable[ev.Event]) -> None:
    """Goes by what a command does, since a cancel, a supersede and a removed request all end a turn."""
    for event in events:
        if event.turn_id != before.turn.turn_id:
            continue
        if event.HasField("turn_end") or event.turn_hold.source == ev.STOP_SOURCE_USER:
            _check_stop(before)
        elif event.turn_resume.renews_step_limit and before.turn.source not in (0, ev.STOP_SOURCE_USER):
            raise _paused()


def _check_stop(state: State) -> None:
    if queries.is_held_by_restore(state):
        raise _paused()
    stages = {call.stage for call in state.calls if call.HasField("dispatch") and not call.dispatch.read_only}
    if stages - {st.CALL_STAGE_RUNNING, st.CALL_STAGE_CHILD}:
        raise Refused(
            REFUSAL_REASON_ACTIONS_PENDING,
            "a user token cannot stop a turn with a call that may have taken effect",
            "wait until the application has said how the call ended",
        )
    if stages or state.children:
        raise Refused(
            REFUSAL_REASON_BODY_RUNNING,
            "a user token cannot stop a turn while a subagent or a tool with side effects is at work",
            "try again when the call has its result",
        )


def _paused() -> Refused:
    return forbidden("the turn was paused for the application to look at", "wait until it has done so")
