"""Turns a command into events. Every change to a session goes through `decide`.

The commands of an ordinary turn follow it, in the order in which they come: a client submits, the runner
appends its steps, and the tools service dispatches each call. The protos call a running tool a "body".
"""

import copy
from typing import assert_never

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from pilothouse._common.identity import DEFAULT_TENANT
from pilothouse._log.awaits import SLEEP, WAIT_FOR_INPUT
from pilothouse._log.events import HELD
from pilothouse._log.timers import is_timer
from pilothouse.errors import invalid, unavailable
from pilothouse.v1 import events_pb2 as ev
from pilothouse.v1 import session_pb2 as api
from pilothouse.v1 import worker_pb2 as wk
from pilothouse.v1.crashes_pb2 import Isolate
from pilothouse_session.core import (
    approvals,
    budgets,
    children,
    goals,
    lifecycle,
    parking,
    queries,
    recovery,
    restores,
    steering,
    timers,
    waits,
)
from pilothouse_session.core.change import Decision, DecisionContext, StateChange, convert
from pilothouse_session.core.end_users import check_for_end_user
from pilothouse_session.core.lifecycle import accept_input, require_lease, require_status
from pilothouse_session.core.recovery import Repair, repair
from pilothouse_session.v1 import state_pb2 as st
from pilothouse_session.v1.commands_pb2 import EditInputRequest
from pilothouse_session.v1.state_pb2 import State

ClientCommand = (
    api.SubmitRequest
    | api.SteerRequest
    | api.InjectRequest
    | api.InterruptRequest
    | api.ResumeRequest
    | api.RespondRequest
    | api.ReconcileRequest
    | api.CancelRequest
    | api.StartRequest
    | EditInputRequest
    | api.RemoveInputRequest
    | api.CompactRequest
    | api.SetGoalRequest
    | api.ClearGoalRequest
    | api.SetBudgetRequest
    | api.CancelTimerRequest
)
WorkerCommand = (
    wk.Append | wk.RenewRun | wk.Dispatch | wk.RenewBody | wk.FinishBody | wk.RecordShadow | Isolate
)
ChildCommand = children.ApplyOrder | children.ApplyReport | children.Delivered | children.Forwarded
Command = (
    ClientCommand | WorkerCommand | ChildCommand | Repair | lifecycle.Wake | restores.Restored | timers.Fire
)

_UNANSWERED = (st.STEP_STAGE_ASKING, st.STEP_STAGE_STREAMING)


def decide(state: State, command: Command, context: DecisionContext) -> Decision:
    """Returns the events that the command causes and the state after them, or raises Refused."""
    change = StateChange(state, context)
    if state.HasField("parent") and _is_only_for_roots(command):
        raise children.not_for_a_child(state)
    reply = _handle(change, command)
    if context.from_user:
        check_for_end_user(state, change.batch.events)
    recovery.note_progress(change)
    lifecycle.advance(change)
    budgets.note_deadline(change)
    children.update_messages(change)
    if change.state.generation:
        for order in change.state.agenda.orders:
            order.generation = change.state.generation
    return Decision(change.state, change.batch, change.ended_turns, reply)


def _is_only_for_roots(command: Command) -> bool:
    """A child has one turn, whose request is its parent's and which only its parent resumes."""
    return isinstance(
        command, api.SubmitRequest | api.CompactRequest | api.SetGoalRequest | api.ResumeRequest
    )


def _handle(change: StateChange, command: Command) -> Message:
    match command:
        case api.SubmitRequest():
            return submit(change, command)
        case wk.Append():
            return append(change, command)
        case wk.RenewRun():
            return renew_run(change, command)
        case wk.RecordShadow():
            return record_shadow(change, command)
        case wk.Dispatch():
            return dispatch(change, command)
        case wk.RenewBody():
            return renew_body(change, command)
        case wk.FinishBody():
            return finish_body(change, command)
        case Isolate():
            return recovery.isolate(change, command)
        case api.SteerRequest():
            return steering.steer(change, command)
        case api.InjectRequest():
            return steering.inject(change, command)
        case api.InterruptRequest():
            return steering.interrupt(change, command)
        case api.ResumeRequest():
            return steering.resume(change, command)
        case api.CancelRequest():
            return steering.cancel(change, command)
        case api.StartRequest():
            return steering.start(change)
        case api.RespondRequest():
            return steering.respond(change, command)
        case api.ReconcileRequest():
            return steering.reconcile(change, command)
        case EditInputRequest():
            return steering.edit_input(change, command)
        case api.RemoveInputRequest():
            return steering.remove_input(change, command)
        case api.CompactRequest():
            return steering.compact(change, command)
        case api.SetGoalRequest():
            return goals.set_goal(change, command)
        case api.ClearGoalRequest():
            return goals.clear_goal(change, command)
        case api.SetBudgetRequest():
            return budgets.set_budget(change, command)
        case api.CancelTimerRequest():
            return timers.cancel_for_client(change, command)
        case timers.Fire():
            timers.fire(change, command)
        case Repair():
            repair(change, command)
            lifecycle.wake_if_due(change)
            change.is_dispatch = True
        case lifecycle.Wake():
            lifecycle.wake(change)
            change.is_dispatch = True
        case restores.Restored():
            restores.hold(change, command)
        case children.ApplyOrder() if command.order.generation != change.state.generation:
            raise unavailable("the store was restored while a parent's order was on its way", "try again")
        case children.ApplyOrder():
            children.apply_order(change, command)
        case children.ApplyReport():
            children.apply_report(change, command)
        case children.Delivered():
            children.mark_delivered(change, command)
        case children.Forwarded():
            return children.reply_to_forwarded(change, command)
        case _:
            assert_never(command)
    return Empty()


# A client starts a turn.


def submit(change: StateChange, request: api.SubmitRequest) -> api.SubmitResponse:
    """Puts the request in the inbox. Its turn starts in the same commit if a runner is free."""
    state = change.state
    accepted = convert(
        request,
        ev.Input,
        kind=ev.INPUT_KIND_REQUEST,
        text=request.text if request.text.strip() else "",
        manual=change.context.manual_dispatch,
        goes_first=bool(request.replaces_turn_id),
        priority="batch" if request.priority == "batch" else "",
    )
    if is_timer(request):
        return timers.set_for_client(change, request, accepted)
    turn_id = change.context.mint("turn")
    if request.replaces_turn_id:
        require_status(change, request.replaces_turn_id, *HELD)
    if (request.supersede or request.replaces_turn_id) and queries.held_turn_id(state):
        lifecycle.cancel(change, ev.STOP_SOURCE_USER, f"superseded by {turn_id}")
    receipt = api.SubmitResponse(turn_id=turn_id, input_seq=accept_input(change, turn_id, accepted))
    lifecycle.advance(change)
    if state.turn.turn_id == turn_id:
        receipt.status = ev.TURN_STATUS_RUNNING
        receipt.run_id = state.turn.run_id
    else:
        receipt.status = ev.TURN_STATUS_QUEUED
        if queries.held_turn_id(state):
            receipt.held_turn_id = state.turn.turn_id
            receipt.held_turn_status = state.turn.status
    return receipt


# The runner's writes. Each needs the lease, except a shadow decision.


def append(change: StateChange, request: wk.Append) -> wk.WorkerReply:
    """Logs a runner's events, and then begins its next step or ends its run, if it asks to."""
    require_lease(change, request.epoch)
    # A lower number repeats an append whose reply was lost.
    if request.number > change.state.appends:
        change.state.appends = request.number
        if request.HasField("attempt_usage"):
            change.state.attempt_usage.CopyFrom(request.attempt_usage)
        else:
            change.state.ClearField("attempt_usage")
        for event in request.events:
            # Within a step, a summary is part of that step. A turn that only compacts takes none.
            starts_work = event.HasField("compaction_start") and not change.state.step_stage
            if starts_work and lifecycle.stop_if_spent(change, ["tokens", "cost", "seconds"]):
                return wk.WorkerReply()
            _append_event(change, event)
            if change.state.unread_seq and not change.state.turn.run_id:
                return wk.WorkerReply()
        for steer in request.steers:
            _accept_from_hook(change, change.state.turn.turn_id, ev.INPUT_KIND_STEER, steer)
        if request.HasField("begin_step"):
            _begin_step(change, request.begin_step)
        elif request.HasField("end_run"):
            _end_run(change, request.end_run)
    return wk.WorkerReply()


def _append_event(change: StateChange, event: ev.Event) -> None:
    state = change.state
    kind = event.WhichOneof("body")
    match kind:
        case "request_header" if queries.is_awaiting(state):
            pass  # For the calls that may yet join the step.
        case "request_header" | "assistant_chunk" | "llm_retry" | "assistant_message":
            _expect(state.step_stage in _UNANSWERED, kind)
        case "judge_progress" | "llm_request" | "llm_answer":
            _expect(state.step_stage in _UNANSWERED, kind)
            change.emit(ignorable=True, **{kind: getattr(event, kind)})
            return
        case "tool_call" if event.tool_call.joins_step:
            if not _may_join_step(change, event.tool_call):
                return
        case "tool_call":
            # Calls commit with their message, so that a half-streamed one is never logged.
            follows = change.batch.events[-1].WhichOneof("body") if change.batch.events else None
            _expect(follows in ("assistant_message", "tool_call"), kind)
            _expect(queries.find_call(state, event.tool_call.call_id) is None, kind)
            _expect(not event.tool_call.parked_call_id, kind)
        case "tool_dispatch":
            call = queries.find_call(state, event.tool_dispatch.call_id)
            if call is None or call.stage != st.CALL_STAGE_READY:
                return
            if event.tool_dispatch.HasField("wait"):
                _expect(call.awaited and call.name in (SLEEP, WAIT_FOR_INPUT), kind)
                waits.start(change, call, event.tool_dispatch.wait)
                return
            quick_read = event.tool_dispatch.repeatable and not event.tool_dispatch.request_id
            _expect(quick_read and queries.may_call(state, call.name), kind)
        case "tool_result":
            # Tools may have committed the result already.
            if call := queries.find_call(state, event.tool_result.call_id):
                if call.awaited and event.tool_result.source == ev.STOP_SOURCE_WORKFLOW:
                    waits.withdraw(change, call)
                else:
                    lifecycle.close_call(change, call, event.tool_result)
            return
        case "approval_asked":
            call = queries.find_call(state, event.approval_asked.call_id)
            # Another tools replica may have dispatched it.
            if call and call.stage == st.CALL_STAGE_READY:
                _expect(call.approved, kind)
                approvals.ask_again(change, call, event.approval_asked.reason)
            return
        case "approval_decided":
            _expect(event.approval_decided.outcome == ev.APPROVAL_OUTCOME_WITHDRAWN, kind)
            parking.withdraw(change, event.approval_decided.call_id)
            return
        case "judge_decision":
            _expect(event.judge_decision.gate != ev.GATE_GUARD, "a guard's decision")
            change.emit(ignorable=True, judge_decision=event.judge_decision)
            return
        case "compaction_start" | "compaction_end":
            _expect(state.step_stage != st.STEP_STAGE_ANSWERED, kind)
            if event.compaction_end.input_seq not in (0, *queries.unapplied_inputs(state)):
                # A client has edited the request meanwhile, so it still waits.
                event = copy.deepcopy(event)
                event.compaction_end.input_seq = 0
        case "goal_end":
            goals.end_from_runner(change, event.goal_end)
            return
        case "timer_set":
            _expect(state.step_stage == st.STEP_STAGE_ANSWERED and not state.HasField("parent"), kind)
            timers.set_for_agent(change, event.timer_set.input)
            return
        case "timer_end":
            timers.cancel_for_agent(change, event.timer_end.timer_id)
            return
        case "step_end":
            _expect(state.step_stage == st.STEP_STAGE_ANSWERED and not state.calls, kind)
        case _:
            _expect(False, str(kind))
    change.emit_copy(event)


def _may_join_step(change: StateChange, call: ev.ToolCall) -> bool:
    """A budget that is used up ends the run, but first lets the tools that have started finish."""
    state = change.state
    _expect(state.step_stage == st.STEP_STAGE_ANSWERED and bool(call.await_number), "tool_call")
    _expect(queries.find_call(state, call.call_id) is None and not call.parked_call_id, "tool_call")
    if queries.running_calls(state):
        return not (budgets.reached(change) or budgets.allowance_is_spent(change))
    return not lifecycle.stop_if_spent(change)


def _begin_step(change: StateChange, begin: wk.BeginStep) -> None:
    _expect(not change.state.step_stage, "step_start")
    claimed = list(begin.claimed_seqs)
    if lifecycle.stop_if_spent(change) or claimed != queries.next_step_inputs(change.state):
        return
    claimed += [_accept_from_hook(change, "", ev.INPUT_KIND_INJECT, context) for context in begin.context]
    change.emit(step_start=ev.StepStart())
    for seq in claimed:
        change.emit(user_message=ev.UserMessage(input_seq=seq))
    if begin.HasField("header"):
        change.emit(request_header=begin.header)
    if change.state.parked_calls:
        parking.make_approved_call(change, begin.approved_arguments)


def _accept_from_hook(
    change: StateChange, turn_id: str, kind: ev.InputKind.ValueType, added: ev.Input
) -> int:
    accepted = ev.Input(kind=kind, text=added.text, plugin=added.plugin)
    return change.emit_outside(turn_id, inbox_spliced=ev.InboxSpliced(accepted=accepted)).seq


def _end_run(change: StateChange, end: wk.EndRun) -> None:
    match end.outcome:
        case ev.RUN_OUTCOME_COMPLETED:
            _expect(not change.state.step_stage, "turn_end")
            if not queries.unapplied_inputs(change.state):
                lifecycle.end_run(change, end.outcome)
                cut = change.state.turn.answer_cut
                lifecycle.end_turn(change, ev.TurnEnd(status=ev.TURN_STATUS_COMPLETED, answer_cut=cut))
        case ev.RUN_OUTCOME_WAITING if end.HasField("wait"):
            lifecycle.park(change, end.wait, is_behind=change.state.unread_seq > end.read_seq)
        case ev.RUN_OUTCOME_WAITING:
            lifecycle.end_run(change, end.outcome, is_behind=change.state.unread_seq > end.read_seq)
        case ev.RUN_OUTCOME_DRAINED:
            lifecycle.end_run(change, end.outcome)
        case ev.RUN_OUTCOME_INTERRUPTED:
            lifecycle.interrupt(change, ev.STOP_SOURCE_HOOK, end.reason)
        case ev.RUN_OUTCOME_FAILED:
            lifecycle.fail(change, end.failure)
        case ev.RUN_OUTCOME_REJECTED:
            _reject(change, end)
        case _:
            _expect(False, "run_end")


def _reject(change: StateChange, end: wk.EndRun) -> None:
    """Rejected inputs are discarded, injected ones too: left waiting, they would stop every later step."""
    state = change.state
    # A request to compact is settled without a step, so it may be gone by now.
    request_waits = state.turn.input_seq in queries.unapplied_inputs(state)
    if request_waits and end.rejected_seqs and state.turn.input_seq not in end.rejected_seqs:
        # The request has been edited since, so a new run must judge it.
        lifecycle.end_run(change, ev.RUN_OUTCOME_DRAINED)
        return
    rejected = set(end.rejected_seqs)
    if not state.turn.steps:
        rejected.update(queries.unapplied_inputs(state))
    lifecycle.discard(change, [seq for seq in queries.next_step_inputs(state) if seq in rejected], end.reason)
    if state.turn.steps:
        lifecycle.interrupt(change, ev.STOP_SOURCE_HOOK, end.reason)
    else:
        lifecycle.end_run(change, end.outcome)
        ended = ev.TurnEnd(status=ev.TURN_STATUS_REJECTED, source=ev.STOP_SOURCE_HOOK, reason=end.reason)
        lifecycle.end_turn(change, ended)


def _expect(condition: bool, kind: str) -> None:
    if not condition:
        raise invalid(f"a runner cannot write {kind} at this point", "run one version of all the services")


def renew_run(change: StateChange, request: wk.RenewRun) -> wk.WorkerReply:
    require_lease(change, request.epoch)
    change.state.lease_until_ms = change.context.lease_until_ms
    return wk.WorkerReply()


def record_shadow(change: StateChange, request: wk.RecordShadow) -> wk.WorkerReply:
    decision = request.decision
    if decision.mode != ev.GATE_MODE_SHADOW or decision.applied:
        raise invalid(
            "only a shadow decision can be logged without the lease", "send it with its run's writes"
        )
    if decision.decision_id not in change.state.shadow_ids:
        change.emit_outside(request.turn_id, ignorable=True, judge_decision=decision)
    return wk.WorkerReply()


# The tools service's writes: it wins the right to run a tool, renews that lease, and reports the result.


def dispatch(change: StateChange, request: wk.Dispatch) -> wk.WorkerReply:
    """Only the attempt whose tool/dispatch is logged gets VERDICT_RUN, so no tool runs twice unasked."""
    _require_attempt(request.dispatch.attempt_id)
    state = change.state
    if (request.tenant or DEFAULT_TENANT) != queries.tenant(state):
        raise invalid(
            "the session is not of the tenant that the call names", "send the tenant of its assignment"
        )
    if request.anonymous and (state.user or state.metadata):
        raise invalid("the call was checked without the session's user", "send those of its assignment")
    call = queries.find_call(state, request.dispatch.call_id)
    if (
        call
        and call.stage == st.CALL_STAGE_RUNNING
        and call.dispatch.attempt_id == request.dispatch.attempt_id
    ):
        # The winner is asking again, because the reply was lost.
        call.lease_until_ms = change.context.lease_until_ms
        return wk.WorkerReply(verdict=wk.VERDICT_RUN)
    require_lease(change, request.epoch)
    if call is None or call.stage != st.CALL_STAGE_READY:
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if call.edited_seq and request.arguments_hash != call.arguments_hash:
        # It was sent before the approver changed the arguments. The next run sends those.
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if (request.agent, request.name, request.arguments_hash) != (state.agent, call.name, call.arguments_hash):
        raise invalid(
            f"call {call.call_id} differs from the one in the log", "send the call as it was logged"
        )
    # The model was offered a parked call's tool when it made the call, whatever this step shows.
    if not (call.was_parked or queries.may_call(state, call.name)):
        return wk.WorkerReply(verdict=wk.VERDICT_NOT_VISIBLE)
    if state.parked_calls and approvals.close_if_parked_already(change, call, request.arguments_key):
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if call.yields_to_steers and not call.HasField("dispatch") and queries.is_steered(state):
        text = "Not run: a steer arrived before this call started."
        result = ev.ToolResult(status=ev.RESULT_STATUS_NOT_STARTED, text=text, source=ev.STOP_SOURCE_USER)
        lifecycle.close_call(change, call, result)
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if request.HasField("guard") and not call.guard_verdict:
        _log_guard_verdict(change, call, request.guard)
    if call.guard_verdict == "deny":
        return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
    if request.approval_reason and not call.approved:
        approvals.ask(change, call, request)
    elif not request.check_only:
        dispatched = ev.ToolDispatch()
        dispatched.CopyFrom(request.dispatch)
        dispatched.request_id = change.context.mint("req") if request.external else ""
        recovery.note_dispatch(change, call, dispatched)
        if request.HasField("child"):
            # No tool runs, so there is no attempt for tools to renew or finish.
            dispatched.attempt_id = ""
            children.start_child(change, call, dispatched, request.child)
            return wk.WorkerReply(verdict=wk.VERDICT_WAIT)
        change.emit(tool_dispatch=dispatched)
        if not request.external:
            call.lease_until_ms = change.context.lease_until_ms
            return wk.WorkerReply(verdict=wk.VERDICT_RUN)
    return wk.WorkerReply(verdict=wk.VERDICT_WAIT)


def renew_body(change: StateChange, request: wk.RenewBody) -> wk.WorkerReply:
    _require_attempt(request.attempt_id)
    for call in change.state.calls:
        if call.dispatch.attempt_id == request.attempt_id:
            call.lease_until_ms = change.context.lease_until_ms
    return wk.WorkerReply(body_order=queries.body_order(change.state, request.attempt_id))


def finish_body(change: StateChange, request: wk.FinishBody) -> wk.WorkerReply:
    _require_attempt(request.attempt_id)
    reported = request.HasField("result")
    for call in list(change.state.calls):
        if call.dispatch.attempt_id != request.attempt_id:
            continue
        if reported and call.awaited and call.stopped_by and request.result.source:
            # A model could look into what an aborted call has done. A workflow needs its real result.
            if call.stage == st.CALL_STAGE_RUNNING:
                lifecycle.lose_call(change, call, ev.LOSS_CAUSE_INTERRUPT)
            continue
        if reported:
            lifecycle.close_call(change, call, request.result)
            continue
        if call.stage == st.CALL_STAGE_RUNNING:
            lifecycle.lose_call(change, call, request.cause)
        call.lease_until_ms = change.context.lease_until_ms if request.still_running else 0
    for call in list(change.state.abandoned):
        if reported and call.dispatch.attempt_id == request.attempt_id:
            change.emit_outside(
                call.turn_id, ignorable=True, tool_late=lifecycle.result_for(call, request.result)
            )
    return wk.WorkerReply()


def _require_attempt(attempt_id: str) -> None:
    """An empty id would match every call that has not been dispatched."""
    if not attempt_id:
        raise invalid("the attempt has no id", "mint one for each dispatch")


def _log_guard_verdict(change: StateChange, call: st.OpenCall, decision: ev.JudgeDecision) -> None:
    if (decision.gate, decision.mode, decision.call_id) != (
        ev.GATE_GUARD,
        ev.GATE_MODE_ENFORCE,
        call.call_id,
    ):
        raise invalid(f"the decision is not an enforcing guard's on {call.call_id}", "send the call's own")
    change.emit(ignorable=True, judge_decision=decision)
