"""How inputs, turns, runs and calls open and close. Every command is built from these moves.

`advance` runs after each command. It is what starts the next turn and gives a runner its lease.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pilothouse._log.conversation import READ_TOOL
from pilothouse._log.events import SKILL_TOOL, enum_word
from pilothouse.errors import Refused
from pilothouse.v1 import errors_pb2
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse_session.core import budgets, goals, parking, queries, views
from pilothouse_session.core.change import StateChange, timestamp
from pilothouse_session.core.refusals import TurnNotLive, stale_lease, wrong_status
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.state_pb2 import OpenCall

_HOW_TO_MAKE_ROOM = {
    ev.INPUT_KIND_REQUEST: "wait for queued turns to run, or cancel some",
    ev.INPUT_KIND_STEER: "wait for the turn's next step",
    ev.INPUT_KIND_INJECT: "submit a turn, whose first step takes them",
}

_RESTORED = (
    "the store was restored or copied, so this turn may have gone on since. "
    "Check what its tools have done, then resume or cancel it"
)


def advance(change: StateChange) -> None:
    """Suspends, resumes or starts a turn if the state calls for it, so that no further command is needed."""
    state, turn = change.state, change.state.turn
    if state.parked_calls:
        parking.drop_with_ended_turns(change)
    if turn.run_id:
        return
    wish = state.agenda.obeyed.wish
    if wish == st.WISH_GO and _may_go_on(change):
        change.emit(turn_resume=ev.TurnResume())
    pending = queries.pending_actions(state) and not queries.workflow_has_work(state)
    if turn.status == ev.TURN_STATUS_RUNNING and pending:
        change.emit(turn_hold=ev.TurnHold(status=ev.TURN_STATUS_SUSPENDED))
    elif turn.status == ev.TURN_STATUS_SUSPENDED and not pending:
        change.emit(turn_resume=ev.TurnResume())
    if turn.status == ev.TURN_STATUS_RUNNING:
        if wish == st.WISH_STOP:
            hold_for_parent(change, "its parent's turn was stopped")
        elif _children_have_halted(state):
            stop_if_spent(change)
    goals.pursue(change)
    if state.gaps and not turn.turn_id:
        _hold_the_next_if_restored(change)
    # A batch turn goes through the queue, so that it takes no slot ahead of a turn that waits there.
    may_start = queries.wants_runner(state) and (change.is_dispatch or not queries.is_batch(state))
    if may_start and (runner := change.context.find_runner()):
        if not turn.turn_id:
            change.emit_outside(queries.queue(state)[0].turn_id, turn_start=ev.TurnStart(agent=state.agent))
        change.emit_outside(
            state.turn.turn_id,
            run_id=change.context.mint("run"),
            run_start=ev.RunStart(epoch=state.epoch + 1, worker_id=runner),
        )
        state.lease_until_ms = change.context.lease_until_ms


def _hold_the_next_if_restored(change: StateChange) -> None:
    """Only a turn that has started can be held, so a queue is held one turn at a time."""
    for item in queries.queue(change.state)[:1]:
        if item.restored and not item.manual:
            change.emit_outside(item.turn_id, turn_start=ev.TurnStart(agent=change.state.agent))
            hold_for_restore(change)


def hold_for_restore(change: StateChange, note: str = "") -> None:
    reason = f"{_RESTORED}. {note}" if note else _RESTORED
    change.emit(
        turn_hold=ev.TurnHold(status=ev.TURN_STATUS_INTERRUPTED, source=ev.STOP_SOURCE_RESTORE, reason=reason)
    )


def _may_go_on(change: StateChange) -> bool:
    return (
        queries.is_held_by_parent(change.state)
        and not must_be_answered_first(change.state)
        and not budgets.allowance_is_spent(change)
    )


def must_be_answered_first(state: st.State) -> list[OpenCall]:
    """The calls that keep a held turn from resuming.

    After a restore it is the other way round: an approval waits for the resume. A workflow can wait again.
    """
    return (
        []
        if queries.is_held_by_restore(state) or queries.is_awaiting(state)
        else queries.pending_calls(state)
    )


def _children_have_halted(state: st.State) -> bool:
    statuses = {child.report.status for child in state.children}
    return statuses == {ev.TURN_STATUS_INTERRUPTED} and not queries.running_calls(state)


def stop_if_spent(change: StateChange, measures: Collection[str] = budgets.MEASURES) -> bool:
    """A session fails on a limit of its own. On an ancestor's it only halts, and that ancestor fails."""
    if limit := budgets.reached(change, measures):
        _halt(change, ev.TurnHold(status=ev.TURN_STATUS_FAILED, failure=budgets.failure(change.state, limit)))
    elif budgets.allowance_is_spent(change, measures):
        hold_for_parent(change, "an ancestor's budget is used up")
    else:
        return False
    return True


def hold_for_parent(change: StateChange, reason: str) -> None:
    _halt(change, ev.TurnHold(status=ev.TURN_STATUS_INTERRUPTED, source=ev.STOP_SOURCE_PARENT, reason=reason))


def _halt(change: StateChange, hold: ev.TurnHold) -> None:
    """Between runs the step is left as it is, so that a call that was just approved still runs later."""
    if change.state.turn.run_id:
        _close_step(change, hold.source or ev.STOP_SOURCE_DISPOSE, keep_text=True)
        end_run(change, ev.RUN_OUTCOME_INTERRUPTED if hold.source else ev.RUN_OUTCOME_FAILED)
    change.emit(turn_hold=hold)


def end_run(
    change: StateChange,
    outcome: ev.RunOutcome.ValueType,
    wait: ev.ModelWait | None = None,
    *,
    is_behind: bool = False,
) -> None:
    if change.state.turn.run_id:
        _lose_quick_reads(change)
        usage = change.state.attempt_usage if change.state.HasField("attempt_usage") else None
        change.emit(run_end=ev.RunEnd(outcome=outcome, usage=usage, wait=wait, is_behind=is_behind))


def end_turn(change: StateChange, end: ev.TurnEnd) -> None:
    end.usage.CopyFrom(change.state.turn.usage)
    change.emit(turn_end=end)


def interrupt(change: StateChange, source: ev.StopSource.ValueType, reason: str) -> None:
    _close_step(change, source, keep_text=True)
    end_run(change, ev.RUN_OUTCOME_INTERRUPTED)
    change.emit(turn_hold=ev.TurnHold(status=ev.TURN_STATUS_INTERRUPTED, source=source, reason=reason))


def fail(change: StateChange, failure: ev.Failure) -> None:
    _close_step(change, ev.STOP_SOURCE_DISPOSE, keep_text=False)
    end_run(change, ev.RUN_OUTCOME_FAILED)
    change.emit(turn_hold=ev.TurnHold(status=ev.TURN_STATUS_FAILED, failure=failure))


def cancel(change: StateChange, source: ev.StopSource.ValueType, reason: str) -> None:
    _lose_quick_reads(change)
    for call in list(change.state.calls):
        if call.dispatch.HasField("wait"):
            continue
        if call.stage in (st.CALL_STAGE_RUNNING, st.CALL_STAGE_EXTERNAL, st.CALL_STAGE_UNKNOWN):
            text = "Outcome unknown: the turn was cancelled during this call. It may have taken effect."
            close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_UNKNOWN, text=text, source=source))
        elif call.stage == st.CALL_STAGE_CHILD:
            text = "Aborted: the turn was cancelled while an agent worked on this. Part of it may be done."
            close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_ABORTED, text=text, source=source))
    _close_step(change, source, keep_text=True, is_final=True)
    discard(change, queries.unapplied_inputs(change.state), "the turn was cancelled")
    end_run(change, ev.RUN_OUTCOME_CANCELLED)
    who = change.context.caller if source == ev.STOP_SOURCE_USER else ""
    end_turn(
        change, ev.TurnEnd(status=ev.TURN_STATUS_CANCELLED, source=source, reason=reason, cancelled_by=who)
    )


def accept_input(change: StateChange, turn_id: str, accepted: ev.Input) -> int:
    waiting = sum(
        item.kind == accepted.kind and not (item.goal_round or item.HasField("timer"))
        for item in change.state.inbox
    )
    if waiting >= change.context.max_waiting_inputs:
        raise Refused(
            errors_pb2.REFUSAL_REASON_INBOX_FULL,
            f"{waiting} {enum_word(ev.InputKind, accepted.kind)}s are already waiting",
            _HOW_TO_MAKE_ROOM[accepted.kind],
        )
    accepted.from_user = change.context.from_user
    return change.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(accepted=accepted)).seq


def discard(change: StateChange, seqs: Sequence[int], reason: str) -> None:
    if seqs:
        change.emit(inbox_spliced=ev.InboxSpliced(discarded_seqs=seqs, reason=reason))


def close_call(change: StateChange, call: OpenCall, result: ev.ToolResult) -> None:
    if call.stage == st.CALL_STAGE_ASKED:
        cancelled = ev.ApprovalDecided(
            request_id=call.request_id, call_id=call.call_id, outcome=ev.APPROVAL_OUTCOME_CANCELLED
        )
        change.emit(approval_decided=cancelled)
    for report in [child.report for child in change.state.children if child.report.call_id == call.call_id]:
        end = ev.ChildEnd(
            call_id=call.call_id,
            session_id=report.session_id,
            status=ev.TURN_STATUS_CANCELLED,
            spent=report.spent,
        )
        change.emit(child_end=end)
    change.emit(tool_result=result_for(call, result))


def result_for(call: OpenCall, result: ev.ToolResult) -> ev.ToolResult:
    """A copy, since `result` may be part of a command."""
    named = ev.ToolResult()
    named.CopyFrom(result)
    named.call_id = call.call_id
    # A skill is instructions, and the result that the model reads on in may be a hidden one.
    named.internal |= call.name in (SKILL_TOOL, READ_TOOL) or (
        call.awaited and not call.dispatch.wait.for_user
    )
    return named


def lose_call(change: StateChange, call: OpenCall, cause: ev.LossCause.ValueType) -> None:
    """Its tool will not report. It runs again only if that is harmless; otherwise a person must say."""
    request_id = "" if call.dispatch.repeatable else change.context.mint("req")
    crashed = cause == ev.LOSS_CAUSE_CRASH
    change.emit(
        tool_lost=ev.ToolLost(call_id=call.call_id, request_id=request_id, crashed=crashed, cause=cause)
    )


def _lose_quick_reads(change: StateChange) -> None:
    """Only the run that logged their dispatch had their results, so nobody will report them."""
    for call in queries.running_calls(change.state):
        if not call.lease_until_ms:
            lose_call(change, call, ev.LOSS_CAUSE_UNSPECIFIED)


def _close_step(
    change: StateChange, source: ev.StopSource.ValueType, *, keep_text: bool, is_final: bool = False
) -> None:
    """Closes the calls that have not started. The others stay open until their outcome is known.

    A model decides again after a stop. A workflow would make the same calls, so they wait for its resume.
    """
    state = change.state
    _lose_quick_reads(change)
    # Nobody resumes a child that stopped by itself.
    is_final = is_final or (state.HasField("parent") and source != ev.STOP_SOURCE_PARENT)
    if queries.is_awaiting(state) and not is_final:
        return
    for call in list(state.calls):
        if call.dispatch.HasField("wait"):
            text = "The turn stopped during this wait."
            close_call(change, call, ev.ToolResult(status=ev.RESULT_STATUS_ABORTED, text=text, source=source))
        elif call.stage in (st.CALL_STAGE_READY, st.CALL_STAGE_ASKED):
            if call.HasField("dispatch") and call.dispatch.repeatable:
                status, text = (
                    ev.RESULT_STATUS_ABORTED,
                    "Aborted: this call was cut short, and the turn stopped.",
                )
            else:
                status, text = (
                    ev.RESULT_STATUS_NOT_STARTED,
                    "Not run: the turn stopped before this call started.",
                )
            close_call(change, call, ev.ToolResult(status=status, text=text, source=source))
    if state.step_stage and not state.calls:
        change.emit(step_end=ev.StepEnd(partial=keep_text and state.step_stage == st.STEP_STAGE_STREAMING))


def require_lease(change: StateChange, epoch: int) -> None:
    if not queries.holds_lease(change.state, epoch):
        raise stale_lease()


def require_status(change: StateChange, turn_id: str, *allowed: ev.TurnStatus.ValueType) -> None:
    status = require_live_turn(change, turn_id).status
    if status not in allowed:
        refused = wrong_status(turn_id, status)
        if turn_id == change.state.turn.turn_id and queries.is_held_by_restore(change.state):
            raise Refused(refused.reason, f"{refused.message}, since the store was restored", refused.way_out)
        raise refused


def require_live_turn(change: StateChange, turn_id: str) -> api.Turn:
    turn = views.live_turn(change.state, turn_id)
    if turn is None:
        raise TurnNotLive(turn_id)
    return turn


# A running turn that waits for a model or a tool worker, with no runner.


@dataclass(frozen=True, slots=True)
class Wake:
    """One of the models that the turn waits for has room, or a worker of its tool has."""


def park(change: StateChange, request: wk.WaitForModel, *, is_behind: bool = False) -> None:
    """Ends the run. The turn fails instead if it has waited long enough."""
    now_ms, wait = change.context.now_ms, ev.ModelWait()
    wait.CopyFrom(request.wait)
    if wait.tools:
        wait.start_time.CopyFrom(timestamp(now_ms))
        # A call that was sent twice may have found a worker through another replica.
        is_needed = wait.undeclared or any(call.stage == st.CALL_STAGE_READY for call in change.state.calls)
        end_run(change, ev.RUN_OUTCOME_WAITING, wait if is_needed else None, is_behind=is_behind)
        return
    start_ms = min(change.state.wait_start_ms or now_ms, now_ms)
    deadline_ms = max(start_ms, request.answered_ms) + request.max_wait_ms
    if not wait.HasField("failure"):
        deadline_ms = now_ms + request.max_wait_ms
    elif now_ms >= deadline_ms:
        wait.failure.message += (
            f"; the turn has waited its max_wait of {request.max_wait_ms / 1000:g} s, "
            "so resume it when the model is back"
        )
        fail(change, wait.failure)
        return
    wait.start_time.CopyFrom(timestamp(start_ms))
    wait.deadline.CopyFrom(timestamp(deadline_ms))
    if request.delay_ms:
        wait.retry_time.CopyFrom(timestamp(min(now_ms + request.delay_ms, deadline_ms)))
    end_run(change, ev.RUN_OUTCOME_WAITING, wait)


def wake_if_due(change: StateChange) -> None:
    """At the deadline too, since only a run can tell whether the model is still down."""
    state = change.state
    if state.parked and not state.turn.wait.tools and queries.wake_ms(state) <= change.context.now_ms:
        wake(change)


def wake(change: StateChange) -> None:
    change.state.parked = False
